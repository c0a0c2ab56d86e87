"""The `Store` over PostgreSQL, and the outbox that a fleet reads."""

import asyncio
import os
import re
import time
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from typing import TypeVar
from uuid import UUID, uuid4

import psycopg

from outlast.core.ids import check_session_id
from outlast.core.ledger.claims import Claim
from outlast.core.text import clip
from outlast.errors import SessionBusy, SessionExists, StoreError, UsageError
from outlast.events import FORMAT
from outlast.journal import data
from outlast.journal.ledger.store import LedgerStore
from outlast.journal.ledger.tables import Tables, is_urgent
from outlast.journal.postgres import lists, processes, writer
from outlast.journal.postgres.data import TreeData
from outlast.journal.postgres.group_commit import GroupCommit
from outlast.journal.postgres.ledger import PostgresLooks, PostgresTables, let_looks_expire
from outlast.journal.postgres.pool import RETRY_SECONDS, Cursor, Pool, Row, describe, parse_url, threads, value
from outlast.journal.postgres.presence import POLL_SECONDS, RELEASE, Lease, Presence
from outlast.journal.query import ListsById, Page, SessionQuery
from outlast.journal.store import KEEPS_ITS_WORK, ProcessState
from outlast.journal.summary import Closing, Summary, last_line, newest_format, read_closing

T = TypeVar("T")
_PAGE_BYTES = 1024 * 1024
_WAIT_SECONDS = 30
_READ = f"""
    select stop, lines from outlast.chunks where session_id = $1 and stop > $2::bigint and stop <= {_PAGE_BYTES} + (
        select min(stop) from outlast.chunks where session_id = $1 and stop > $2::bigint
    ) order by stop
"""
# Mail names no agent, so a root that its maker left unmade goes only to one that has the database to itself.
_OUTBOX = """
    from outlast.outbox where $1::text is null or $1 = (select agent from outlast.sessions where id = outbox.root_id)
    or root_id in (
        select id from outlast.unmade join outlast.trees using (id)
        where not exists (select from outlast.holders where holder = trees.holder)
    ) and not exists (select from outlast.sessions where is_root and agent <> $1)
"""
# The lock on the tree's row makes a writer that is arriving come wholly before this, or wholly after.
_GIVE_UP = """
    with tree as materialized (select holder, takeover from outlast.trees where id = $1 for share)
    update outlast.sessions set given_up = $2,
        rest = coalesce($3, rest), reason = coalesce($4, reason), settled = coalesce($5, settled)
    where id = $1
        and not exists (select from tree where takeover > $6 or holder in (select holder from outlast.holders))
        and ($3::bytea is not null or state = 'open' or runnable or wake_at is not null or outlast.has_mail(id))
    returning outlast.tell_followers(id)
"""
_WAKE_STRANDED = f"""
    select outlast.wake(id) from (
        select id from outlast.sessions
        where is_root and wake_at < $2 and agent = $1 and given_up is null and format <= {FORMAT}
            and not exists (select from outlast.outbox where root_id = sessions.id)
        order by id limit 100
    ) as stranded
"""

_stores: weakref.WeakSet["PostgresStore"] = weakref.WeakSet()


def _start_anew_in_child() -> None:
    for store in _stores:
        store._cleanup.detach()
        store._start()


os.register_at_fork(after_in_child=_start_anew_in_child)


def _close(*parts: Pool | Presence) -> None:
    for part in parts:
        part.close()


class PostgresStore(TreeData, ListsById, LedgerStore):
    """Journals in the schema `outlast` of one database, which is made or migrated on first use.

    Queries share up to `connections` connections. One more lasts while the process writes or follows, and up to two
    serve `create`. While it has a writer, the store waits `patience` seconds for a lost server; otherwise not at all.
    If this process loses its connection, others leave its sessions alone for `grace` seconds.
    """

    def __init__(self, url: str, *, connections: int = 8, patience: float = 30, grace: float = 30) -> None:
        if connections < 1:
            raise UsageError("A PostgreSQL store needs at least one connection.")
        if not 0 <= grace <= 86_400:
            raise UsageError(f"A PostgreSQL store's grace is 0 to 86,400 seconds, not {grace}.")
        self._arguments, self._name = parse_url(url)
        self._connections, self._patience, self._grace = connections, patience, grace
        self._start()
        _stores.add(self)

    def _start(self) -> None:
        self._pool = Pool(self._arguments, self._name, self._connections)
        self._group_commit = GroupCommit(self._pool)
        # `create` keeps its connection while its lines are read, perhaps from this very store.
        self._create_pool = Pool(self._arguments, self._name, 2)
        self._presence = Presence(self._arguments, self._grace)
        self._looks = PostgresLooks()
        self._writers: dict[str, UUID] = {}
        self._cleanup = weakref.finalize(self, _close, self._pool, self._create_pool, self._presence)

    def close(self) -> None:
        """Close the connections now, not at exit. Writers stop showing as alive, and any later use connects anew."""
        self._cleanup()
        self._start()

    def locate(self, session_id: str) -> str:
        return f"{self._name}#{check_session_id(session_id)}"

    async def read(self, session_id: str, offset: int = 0) -> bytes:
        rows = await self._grouped(_READ, check_session_id(session_id), offset)
        return b"".join(lines[max(0, len(lines) - (stop - offset)) :] for stop, lines in rows)

    async def wait(self, session_id: str, size: int) -> None:
        await self._wait(session_id, f"select ({writer.SIZE}) > $2", session_id, size)

    async def create(self, session_id: str, lines: AsyncIterable[bytes], replacing: int = 0) -> None:
        check_session_id(session_id)
        begun = has_effects = False
        ending: tuple[int, bytes] | None = None

        async def watched() -> AsyncIterator[bytes]:
            nonlocal has_effects
            async for piece in lines:
                has_effects = has_effects or is_urgent(piece) or b'"call_started"' in piece
                yield piece

        async def work(cursor: Cursor) -> None:
            nonlocal begun, ending
            async with cursor.connection.transaction():
                # On a second try, this waits until the first has committed or failed.
                claim = "insert into outlast.sessions values ($1, $1) on conflict do nothing"
                taken = not (await cursor.execute(claim, [session_id])).rowcount
                await cursor.execute("select from outlast.sessions where id = $1 for update", [session_id])
                made = "select lines = $3 from outlast.chunks where session_id = $1 and stop = $2"
                if taken and ending and await value(cursor, made, session_id, *ending):
                    return
                if taken and await value(cursor, writer.SIZE, session_id) > replacing:
                    raise SessionExists(f"Session {session_id!r} already exists in {self._name}.")
                if begun:
                    raise StoreError(f"The connection to {self._name} was lost, so {session_id!r} was not made.")
                begun = True
                await cursor.execute("delete from outlast.chunks where session_id = $1", [session_id])
                ending = await _fill(cursor, session_id, watched())

        await self._create_pool.run(work, self._current_patience())
        if has_effects:
            await let_looks_expire()

    async def acquire(self, root_id: str, takeover: int | None = None) -> writer.PostgresWriter:
        lease, presence = Lease(check_session_id(root_id)), await self._present()
        query = "select * from outlast.acquire($1, $2, $3, $4)"
        parameters = root_id, lease.epoch, presence.holder, None if takeover is None else Decimal(takeover)
        # A takeover that outlasted its cancelled caller could displace the next writer.
        ask = self._grouped if takeover is None else self._rows
        presence.leases[lease.epoch] = lease
        try:
            [(epoch, holder, seen, mail, size, tail)] = await ask(query, *parameters)
            if epoch != lease.epoch and await self._free_if_abandoned(root_id, epoch, holder):
                [(epoch, holder, seen, mail, size, tail)] = await ask(query, *parameters)
            if epoch != lease.epoch and takeover is not None:
                raise SessionBusy(f"Session {root_id!r} has seen takeover token {seen}, later than {takeover}.")
            if epoch != lease.epoch:
                raise SessionBusy(f"Another writer holds session {root_id!r}, or lost its connection a moment ago.")
        except BaseException:
            del presence.leases[lease.epoch]
            raise
        if mail:
            lease.expect_mail()
        lease.granted = True
        writers = self._writers
        writers[root_id] = lease.epoch

        def forget() -> None:
            presence.leases.pop(lease.epoch, None)
            if writers.get(root_id) == lease.epoch:
                del writers[root_id]

        return writer.PostgresWriter(self._run, self._grouped, lease, (size, tail), forget)

    async def _free_if_abandoned(self, root_id: str, epoch: UUID, holder: int) -> bool:
        """Returns whether it is worth asking for the tree again."""
        if holder != self._presence.holder:
            return await self._run(lambda cursor: processes.state(cursor, holder)) not in KEEPS_ITS_WORK
        if epoch in self._presence.leases:
            return False
        await self._run(lambda cursor: cursor.execute(RELEASE, [root_id, epoch]))  # Our release is late, or was lost.
        return True

    async def post(self, root_id: str, item: bytes, claim: str | None = None) -> bytes | None:
        encoded = None if claim is None else claim.encode(errors="surrogatepass")
        return await self._add("select outlast.post($1, $2, $3, $4)", root_id, uuid4(), encoded, item)

    async def inbox(self, root_id: str) -> list[bytes]:
        rows = await self._rows("select item from outlast.inbox where root_id = $1 order by position", root_id)
        return [item for (item,) in rows]

    async def summary(self, session_id: str) -> Summary | None:
        return await self._run(lambda cursor: lists.summary(cursor, session_id))

    async def sessions(self, query: SessionQuery) -> Page:
        return await self._run(lambda cursor: lists.sessions(cursor, query))

    # The ledger

    async def _ledger_tables(self, claim: Claim | None) -> Tables:
        tables = PostgresTables(self._run)
        tables.has_urgent = claim is None or (await self._looks.take(self._run, claim)).has_urgent
        return tables

    async def _is_clear(self, claim: Claim) -> bool:
        return (await self._looks.take(self._run, claim)).clears(claim)

    def _writer_of(self, root_id: str) -> str | None:
        return epoch.hex if (epoch := self._writers.get(root_id)) else None

    # Deletion

    async def delete(self, root_id: str, size: int | None = None) -> None:
        data.check_deletable(root_id, await self.summary(check_session_id(root_id)))
        holder = await self.acquire(root_id)
        try:
            summary = data.check_deletable(root_id, await self.summary(root_id))
            children = await self._rows("select id from outlast.sessions where root_id = $1 and not is_root", root_id)
            retained = [] if summary.state == "deleted" else await self._retained(root_id, [id for (id,) in children])
            await holder.delete_tree(size, data.tombstone(root_id, summary.agent, summary.created_by, retained))
        finally:
            await holder.release()
        await self._forget_deleted()

    async def finish_deletions(self) -> None:
        """A deletion is one transaction here, so none is ever unfinished."""
        await self._trim_tombstones()

    # Processes

    async def process_id(self) -> str:
        return f"postgres-{(await self._present()).holder}"

    async def process_state(self, process_id: str) -> ProcessState:
        if not (match := re.fullmatch(r"postgres-([0-9]{1,19})", process_id)) or (holder := int(match[1])) >> 63:
            return "lost"
        return await self._run(lambda cursor: processes.state(cursor, holder))

    # For a fleet

    async def identity(self) -> str:
        """A random name that the database got with its schema."""
        return str(await self._run(lambda cursor: value(cursor, "select identity from outlast.version")))

    async def wake(self, root_id: str) -> None:
        """Put a root in the outbox, as mail and unfinished work do."""
        await self._rows("select outlast.wake($1)", root_id)

    async def give_up(self, root_id: str, why: str, damaged: bool = False, takeover: int | None = None) -> bool:
        """Note why a root is no longer tried. A `damaged` journal cannot say so itself, so its listing does.

        It returns False and notes nothing if the failure may be out of date: the root has a writer, has no work left,
        or has seen a later token than `takeover`.
        """
        why = clip(why, 400).encode(errors="replace").decode()
        closing = writer.closing_columns(Closing("in_flight_end", "damaged", detail=why)) if damaged else (None,) * 3
        token = None if takeover is None else Decimal(takeover)
        return bool(await self._rows(_GIVE_UP, root_id, why.encode(), *closing, token))

    async def wake_stranded(self, agent: str, due_before: datetime) -> None:
        """Put in the outbox the agent's sleepers that are overdue, since Temporal may know nothing of them."""
        await self._rows(_WAKE_STRANDED, agent, due_before)

    async def given_up(self, root_id: str) -> str | None:
        """What `give_up` noted, unless the root has been woken or run since."""
        why = await self._run(lambda cur: value(cur, "select given_up from outlast.sessions where id = $1", root_id))
        return None if why is None else bytes(why).decode()

    async def outbox(self, limit: int = 100, agent: str | None = None) -> dict[str, int]:
        """The roots to wake, of one agent or of all, oldest first, each with the version to acknowledge."""
        return dict(await self._rows(f"select root_id, version {_OUTBOX} order by version limit $2", agent, limit))

    async def acknowledge(self, entries: Mapping[str, int]) -> None:
        """Remove entries whose roots were woken. One that was renewed since it was read stays."""
        query = "delete from outlast.outbox where version = any ($1::bigint[])"
        await self._run(lambda cursor: cursor.execute(query, [list(entries.values())]))

    async def wait_for_outbox(self, agent: str | None = None) -> None:
        """Return when the outbox may hold anything."""
        await self._wait(None, f"select exists (select {_OUTBOX})", agent)

    async def _wait(self, session_id: str | None, is_over: str, *parameters: object) -> None:
        """Listen first and look second, so that no notification is missed in between."""
        waiters, waiter = self._presence.waiters, Future[None]()
        waiters[waiter] = f"grew {session_id}" if session_id else "outbox"
        try:
            await self._follow(session_id)
            deadline = time.monotonic() + _WAIT_SECONDS
            while time.monotonic() < deadline and not await self._run(lambda cur: value(cur, is_over, *parameters)):
                if not self._presence.is_behind_pooler:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(asyncio.wrap_future(waiter), _WAIT_SECONDS)
                    return
                await asyncio.sleep(POLL_SECONDS)
        finally:
            del waiters[waiter]

    async def _present(self) -> Presence:
        if self._presence.connection is None or self._presence.connection.closed:
            await self._follow()
        return self._presence

    async def _follow(self, session_id: str | None = None) -> None:
        """This holds no connection of the pool while it waits, so a stuck lasting connection stalls no append."""
        deadline, first_try = time.monotonic() + self._current_patience(), True
        while True:
            if self._presence.connection is None or not first_try:
                await self._rows("select")  # The pool makes the schema, and waits for a lost server.
            try:
                return await threads.run(self._presence.follow, session_id)
            except psycopg.Error as error:
                if not isinstance(error, psycopg.OperationalError) or not (first_try or time.monotonic() < deadline):
                    raise describe(error, self._name) from error
            await asyncio.sleep(0 if first_try else RETRY_SECONDS)
            first_try = False

    def _current_patience(self) -> float:
        return self._patience if any(lease.granted for lease in self._presence.leases.copy().values()) else 0

    def _run(self, work: Callable[[Cursor], Awaitable[T]]) -> Awaitable[T]:
        return self._pool.run(work, self._current_patience())

    def _grouped(self, query: str, id: str, /, *parameters: object, patient: bool = True) -> Awaitable[list[Row]]:
        return self._group_commit.rows(self._current_patience() if patient else 0, query, id, *parameters)

    async def _rows(self, query: str, *parameters: object) -> list[Row]:
        async def work(cursor: Cursor) -> list[Row]:
            return await (await cursor.execute(query, parameters)).fetchall()

        return await self._pool.run(work, self._current_patience())


async def _fill(cursor: Cursor, session_id: str, lines: AsyncIterable[bytes]) -> tuple[int, bytes]:
    """Write a new session in pages of whole lines. Returns the last page with its end."""
    stop, page, first, format, pending = 0, b"", b"", 1, bytearray()

    async def flush() -> None:
        nonlocal stop, page, first, format
        page = bytes(pending)
        pending.clear()
        stop, first = stop + len(page), first or writer.first_line(page)
        format = max(format, newest_format(page))
        await cursor.execute("insert into outlast.chunks values ($1, $2, default, $3)", [session_id, stop, page])

    async for piece in lines:
        if piece and len(pending) >= _PAGE_BYTES and pending.endswith(b"\n"):
            await flush()
        pending += piece
    if not pending.endswith(b"\n"):
        raise UsageError(f"The lines for {session_id!r} are empty, or end without a line feed.")
    await flush()
    closing, (root_id, head) = read_closing(last_line(page)), writer.head_columns(session_id, first)
    await cursor.execute(
        "update outlast.sessions set (root_id, head, rest, reason, settled, format, given_up) "
        "= ($2, $3, $4, $5, $6, $7, null) where id = $1",
        [session_id, root_id, head, *writer.closing_columns(closing), format],
    )
    await cursor.execute("select outlast.tell_followers($1), outlast.urge(true, $1)", [session_id])
    if root_id == session_id and (closing is None or closing.runnable or closing.wake_at):
        await cursor.execute("select outlast.wake($1)", [root_id])
    return stop, page
