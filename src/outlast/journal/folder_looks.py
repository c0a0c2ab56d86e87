"""Learning whether a claim has anything to read first. While nothing has been announced, that needs no transaction."""

from collections.abc import Awaitable, Callable
from functools import partial
from sqlite3 import Connection
from typing import NamedTuple

from outlast.core.ledger.claims import Claim
from outlast.journal.folder_index import FolderIndex
from outlast.journal.folder_ledger import for_sqlite
from outlast.journal.ledger.looks import DOUBTS, Doubts
from outlast.journal.ledger.tables import doubted_since
from outlast.journal.store import ProcessState

_NEVER = 2**62


class FolderLook(NamedTuple):
    version: object
    token: int
    processes: list[str]
    urgent: list[str]
    """No more than two of them."""
    doubts: Doubts

    def clears(self, claim: Claim) -> bool:
        """A tree's own doubts are no rivals of a claim with no identity."""
        return self.urgent in ([], [claim.root_id]) and not self.doubts.may_hold(claim)


class FolderLooks:
    def __init__(self, index: FolderIndex, state_of: Callable[[str], Awaitable[ProcessState]]) -> None:
        self._index, self._state_of = index, state_of
        self._last: FolderLook | None = None

    async def for_claim(self, claim: Claim, own: str, is_plain: bool) -> FolderLook:
        """The claimant's `own` process is noted, so that its death will be noticed."""
        last, since = self._last, doubted_since(claim.at)
        if (
            last
            and last.version == self._index.database.version()
            and since >= last.doubts.since
            and own in last.processes
            and (not last.urgent or (is_plain and last.clears(claim)))
            and (len(last.processes) == 1 or not await self._dead(last, own))
        ):
            return last
        self._last = await self.take(own, since)
        return self._last

    async def take(self, own: str | None = None, since: int = _NEVER) -> FolderLook:
        """Once every journal that claims must read has been marked so."""
        index, database, has_compared = self._index, self._index.database, False
        while True:
            work = partial(_look, version=database.version(), since=since)
            look, stamp, unexplained = await database.transact(work, write=False)
            if unexplained or (not has_compared and index.needs_comparing(None if own else stamp)):
                await index.compare(look.token)
                has_compared = True
            elif own and own not in look.processes:
                await database.transact(lambda db: db.execute("replace into processes values (?)", (own,)).close())
                database.announce()
            elif dead := await self._dead(look, own):
                await index.read_noted()
                await database.transact(partial(self._forget, dead=dead))
            else:
                return look

    async def _dead(self, look: FolderLook, own: str | None) -> list[str]:
        return [id for id in look.processes if id != own and await self._state_of(id) != "alive"]

    def _forget(self, db: Connection, dead: list[str]) -> None:
        self._index.urge_calls(db)
        db.executemany("delete from processes where id = ?", zip(dead, strict=True))


def _look(db: Connection, version: object, since: int) -> tuple[FolderLook, str | None, int]:
    token, stamp, unexplained = db.execute("select token, stamp, unexplained from folder").fetchone()
    processes = [id for (id,) in db.execute("select id from processes")]
    urgent = [id for (id,) in db.execute("select session_id from unread where urgent_until is not null limit 2")]
    doubts = Doubts.of(since, db.execute(for_sqlite(DOUBTS), (since,)).fetchall())
    return FolderLook(version, token, processes, urgent, doubts), stamp, unexplained
