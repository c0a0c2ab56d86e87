"""The ledger's tables in the file store's database."""

import re
from collections.abc import Collection, Iterator
from functools import cache, partial
from sqlite3 import Connection
from typing import Any, TypeVar

from msgspec.structs import astuple

from outlast.journal.disk import FileSignature
from outlast.journal.folder_database import Work
from outlast.journal.folder_index import FolderIndex
from outlast.journal.ledger.rows import STILL_OPEN, EffectRow, LedgerChange, as_text
from outlast.journal.ledger.tables import Answer, CapWindow, Probe, Replaced, Tables, Unread

T = TypeVar("T")
_COLUMNS = EffectRow.__struct_fields__
_INSERT = f"insert into effects ({', '.join(_COLUMNS)}) values ({', '.join('?' * len(_COLUMNS))})"
_ALIKE = """
    select id from effects where given = ?1 and doubted > ?2 and root_id <> ?3
    union all select id from effects where validated = ?1 and doubted > ?2 and root_id <> ?3
"""
_WITH_IDENTITY = "select id, tool, root_id, ended from effects where identity = ? and ended > ? order by ended desc"
_SUM = """
    select coalesce(sum(amount / 1000000000), 0), coalesce(sum(amount % 1000000000), 0) from charges
    where counter = ? and tool = ? and at > ? and at <= ?
"""


@cache
def for_sqlite(query: str) -> str:
    return re.sub(r"\$(?=\d)", "?", query).replace("outlast.", "")


class FolderTables(Tables):
    """The database that has this token. `has_urgent` is as of a moment ago."""

    EACH = "select value from json_each($1)"

    def __init__(self, index: FolderIndex, token: int, has_urgent: bool = True) -> None:
        self._index, self._token, self._has_urgent = index, token, has_urgent

    async def _transact(self, work: Work[T], write: bool = True) -> T:
        def checked(db: Connection) -> tuple[T] | None:
            return (work(db),) if db.execute("select token from folder").fetchone()[0] == self._token else None

        if not (result := await self._index.database.transact(checked, write=write)):
            raise Replaced
        return result[0]

    async def rows(self, query: str, *parameters: object) -> list[Any]:
        return await self._transact(lambda db: db.execute(for_sqlite(query), parameters).fetchall(), write=False)

    def _marked(self, rows: list[tuple[str]]) -> list[Unread]:
        return [Unread(id, self._index.signature(id)) for (id,) in rows]

    async def urgent(self) -> list[Unread]:
        query = "select session_id from unread where urgent_until is not null"
        return self._marked(await self.rows(query)) if self._has_urgent else []

    async def unread(self, among: Collection[str] | None = None) -> list[Unread]:
        if among is None:
            await self._index.read_noted()
            return self._marked(await self.rows("select session_id from unread"))
        query = f"""
            select session_id from unread where session_id in ({self.EACH})
            union select id from notes where id in ({self.EACH})
        """
        return self._marked(await self.rows(query, as_text(list(among))))

    async def note_read(self, journal: Unread) -> None:
        await self._transact(partial(self._note_read, id=journal.session_id, then=journal.mark))

    def _note_read(self, db: Connection, id: str, then: FileSignature | None) -> None:
        if not (row := db.execute("select urgent_until from unread where session_id = ?", (id,)).fetchone()):
            return
        now, has_landed = self._index.signature(id), (then.size if then else 0) >= (row[0] or 0)
        if now == then and (has_landed or not self._index.may_change(db, id)):
            db.execute("delete from unread where session_id = ?", (id,))
        elif has_landed and now and then and now.inode == then.inode and now.size > then.size:
            # The lines that came meanwhile would have raised `urgent_until`, if they were urgent.
            db.execute("update unread set urgent_until = null where session_id = ?", (id,))

    async def save(self, change: LedgerChange) -> bool:
        def work(db: Connection) -> bool:
            for id, seen in change.seen_bookmarks.items():
                if _value(db, "select bookmark from bookmarks where session_id = ?", id) != seen:
                    return False
            if any(_changed(db, change)):
                return False
            _apply(db, change)
            return True

        return await self._transact(work)

    async def claim(self, probe: Probe, change: LedgerChange, writer: str | None) -> Answer:
        def work(db: Connection) -> Answer:
            if unseen := [*_changed(db, change), *(id for id in _found(db, probe) if id not in change.seen_entries)]:
                return Answer(unseen, {})
            excess = {}
            for index, window in enumerate(probe.windows):
                if (total := sum([_total(db, window, tool) for tool in probe.tools])) > window.room:
                    excess[index] = total - window.room
            if writer and not excess:
                db.execute("insert or ignore into claimants values (?, ?)", (probe.root_id, writer))
                _apply(db, change)
            return Answer([], excess)

        return await self._transact(work, write=bool(writer or probe.windows))

    async def with_words(self, checksums: list[str], most: int) -> list[str]:
        query = "select id from effects where number in (select rowid from search where search match $1 limit $2)"
        return [id for (id,) in await self.rows(query, " ".join(f'"{each}"' for each in checksums), most)]

    async def is_writing(self, root_id: str, writer: str | None = None) -> bool:
        if not self._index.has_writer(root_id):
            return False
        return not writer or (writer,) in await self.rows("select writer from claimants where root_id = $1", root_id)


def _value(db: Connection, query: str, *parameters: object) -> Any:
    row = db.execute(query, parameters).fetchone()
    return row[0] if row else None


def _changed(db: Connection, change: LedgerChange) -> Iterator[str]:
    query = "select entry from effects where id = ?"
    return (id for id, seen in change.seen_entries.items() if _value(db, query, id) != seen)


def _found(db: Connection, probe: Probe) -> Iterator[str]:
    for alike in probe.alike:
        yield from (id for (id,) in db.execute(_ALIKE, (alike, probe.doubted_since, probe.root_id)))
    if probe.identity is None:
        return
    wanted = {False, probe.own_tree}  # The newest success in another tree, and perhaps in its own.
    since = STILL_OPEN - 1 if probe.done_since is None else probe.done_since
    for id, tool, root_id, ended in db.execute(_WITH_IDENTITY, (probe.identity, since)):
        is_own = root_id == probe.root_id
        if tool not in probe.tools or is_own not in wanted:
            continue
        if ended == STILL_OPEN:
            yield id
        elif not (probe.series and root_id.startswith(probe.series)):
            yield id
            if not (wanted := wanted - {is_own}):
                return


def _total(db: Connection, window: CapWindow, tool: str) -> int:
    """Moving a window costs only the charges that enter or leave it."""
    key, since = (window.counter, tool, window.span), window.since
    query = "select since, high, low from totals where counter = ? and tool = ? and span = ?"
    kept_since, high, low = db.execute(query, key).fetchone() or (STILL_OPEN, 0, 0)
    high_part, low_part = db.execute(_SUM, (*key[:2], *sorted((since, kept_since)))).fetchone()
    if high_part or low_part:
        sign = 1 if since < kept_since else -1
        high, low = high + sign * high_part, low + sign * low_part
        db.execute("insert or replace into totals values (?, ?, ?, ?, ?, ?)", (*key, since, high, low))
    return int(high * 10**9 + low)


def _apply(db: Connection, change: LedgerChange) -> None:
    for table in ("effects", "charges") if change.removed else ():
        db.executemany(f"delete from {table} where id = ?", zip(change.removed, strict=True))
    db.executemany(_INSERT, map(astuple, change.rows))
    db.executemany("insert or replace into charges values (?, ?, ?, ?, ?)", change.charges)
    if change.quiet:
        db.executemany("update holds set watched = 0 where question = ? and root_id = ?", change.quiet)
    if bookmark := change.bookmark:
        id = bookmark.session_id
        db.execute("delete from bookmarks where session_id = ?", (id,))
        if bookmark.bookmark:
            db.execute("insert into bookmarks values (?, ?, ?, ?)", bookmark)
        for call in change.ended_holds:
            db.execute("delete from holds where session_id = ? and ? in (call, '*')", (id, call))
        for question in change.answered:
            db.execute("delete from holds where question = ? and root_id = ?", (question, id))
        db.executemany("insert or replace into holds values (?, ?, ?, ?, ?, ?, 1)", change.holds)
