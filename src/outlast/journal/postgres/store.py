"""The `Store` over PostgreSQL, and the outbox that a fleet reads."""

import asyncio
import os
import weakref
from collections.abc import AsyncIterable, Awaitable, Callable, Collection, Mapping
from concurrent.futures import Future
from contextlib import suppress
from datetime import UTC
from decimal import Decimal
from typing import Any
from uuid import uuid4

import psycopg

from outlast.core.ids import check_session_id
from outlast.core.text import clip
from outlast.errors import SessionBusy, SessionExists, StoreError, UsageError
from outlast.journal.postgres import writer
from outlast.journal.postgres.pool import Cursor, Pool, Row, parse_url, value
from outlast.journal.postgres.presence import RELEASE, Lease, Presence
from outlast.journal.store import Writer
from outlast.journal.summary import Rest, SessionState, Summary, read_head, read_rest, summarize

_PAGE_BYTES = 1024 * 1024
_WAIT_SECONDS = 30
_READ = f"""
    select stop, lines from outlast.chunks where session_id = $1 and stop > $2::bigint and stop <= {_PAGE_BYTES} + (
        select min(stop) from outlast.chunks where session_id = $1 and stop > $2::bigint
    ) order by stop
"""
_LIVE = """coalesce(
    (select holder from outlast.trees where trees.id = sessions.root_id) in (select holder from outlast.holders), false
)"""
_SUMMARY = f"""
    select id, head, rest, outlast.has_mail(id),
        coalesce(posted, (select written from outlast.chunks where session_id = id order by stop desc limit 1)),
        state = 'open' and {_LIVE}
    from (
        select id, root_id, is_root, head, rest, state, null::timestamptz as posted from outlast.sessions
        union all select id, id, true, '{{"agent":""}}', null, 'open', posted from outlast.unmade
    ) as sessions
"""
_UNSETTLED = """
    select id from outlast.sessions where is_root and (head is null or not settled)
    union select root_id from outlast.inbox
    where not exists (select from outlast.sessions where id = inbox.root_id and reason in ('ended', 'moved'))
"""
# Mail names no agent, so a root that its maker left unmade goes only to one that has the database to itself.
_OUTBOX = """
    from outlast.outbox where $1::text is null or $1 = (select agent from outlast.sessions where id = outbox.root_id)
    or root_id in (
        select id from outlast.unmade join outlast.trees using (id)
        where not exists (select from outlast.holders where holder = trees.holder)
    ) and not exists (select from outlast.sessions where is_root and agent <> $1)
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


class PostgresStore:
    """Journals in the schema `outlast` of one database, which is made on first use.

    Queries share up to `connections` connections. One more lasts while the process writes or follows, and up to two
    serve `create`. While it has a writer, the store waits `patience` seconds for a lost server; otherwise not at all.
    """

    def __init__(self, url: str, *, connections: int = 8, patience: float = 30) -> None:
        if connections < 1:
            raise UsageError("A PostgreSQL store needs at least one connection.")
        self._arguments, self._name = parse_url(url)
        self._connections, self._patience = connections, patience
        self._start()
        _stores.add(self)

    def _start(self) -> None:
        self._pool = Pool(self._arguments, self._name, self._connections)
        # `create` keeps its connection while its lines are read, perhaps from this very store.
        self._create_pool = Pool(self._arguments, self._name, 2)
        self._presence = Presence(self._arguments)
        self._cleanup = weakref.finalize(self, _close, self._pool, self._create_pool, self._presence)

    def close(self) -> None:
        """Close the connections now, not at exit. Writers stop showing as alive, and any later use connects anew."""
        self._cleanup()
        self._start()

    def locate(self, session_id: str) -> str:
        return f"{self._name}#{check_session_id(session_id)}"

    async def read(self, session_id: str, offset: int = 0) -> bytes:
        rows = await self._rows(_READ, check_session_id(session_id), offset)
        return b"".join(lines[max(0, len(lines) - (stop - offset)) :] for stop, lines in rows)

    async def wait(self, session_id: str, size: int) -> None:
        await self._wait(session_id, f"select ({writer.SIZE}) > $2", session_id, size)

    async def create(self, session_id: str, lines: AsyncIterable[bytes], replacing: int = 0) -> None:
        check_session_id(session_id)
        begun = False
        ending: tuple[int, bytes] | None = None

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
                ending = await _fill(cursor, session_id, lines)

        await self._create_pool.run(work, self._current_patience())

    async def acquire(self, root_id: str, takeover: int | None = None) -> Writer:
        presence, lease = self._presence, Lease(check_session_id(root_id))
        if presence.connection is None or presence.connection.closed:
            await self._follow()
        query = "select epoch, holder, takeover, outlast.has_mail($1) from outlast.acquire($1, $2, $3, $4)"
        parameters = root_id, lease.epoch, presence.holder, None if takeover is None else Decimal(takeover)
        presence.leases[lease.epoch] = lease
        try:
            [(epoch, holder, seen, mail)] = await self._rows(query, *parameters)
            if holder == presence.holder and epoch not in presence.leases:  # Its release is late, or was lost.
                await self._run(lambda cursor: cursor.execute(RELEASE, [root_id, epoch]))
                [(epoch, holder, seen, mail)] = await self._rows(query, *parameters)
            if epoch != lease.epoch and takeover is not None:
                raise SessionBusy(f"Session {root_id!r} has seen takeover token {seen}, later than {takeover}.")
            if epoch != lease.epoch:
                raise SessionBusy(f"Another writer holds session {root_id!r}.")
        except BaseException:
            del presence.leases[lease.epoch]
            raise
        if mail:
            lease.ring()
        lease.granted = True
        return writer.PostgresWriter(self._run, lease, lambda: presence.leases.pop(lease.epoch, None))

    async def post(self, root_id: str, item: bytes, claim: str | None = None) -> bytes | None:
        check_session_id(root_id)
        encoded = None if claim is None else claim.encode(errors="surrogatepass")
        rows = await self._rows("select outlast.post($1, $2, $3, $4)", root_id, uuid4(), encoded, item)
        earlier: bytes | None = rows[0][0]
        return earlier

    async def inbox(self, root_id: str) -> list[bytes]:
        rows = await self._rows("select item from outlast.inbox where root_id = $1 order by position", root_id)
        return [item for (item,) in rows]

    async def summary(self, session_id: str) -> Summary | None:
        rows = await self._rows(f"{_SUMMARY} where id = $1", session_id)
        return _summarize(rows[0]) if rows else None

    async def summaries(
        self,
        *,
        states: Collection[SessionState] = (),
        unsettled: bool = False,
        after: str = "",
        limit: int | None = None,
    ) -> list[Summary]:
        query, parameters = f"{_SUMMARY} where is_root and id > $1", list[object]((after, limit))
        if unsettled:
            query += f" and id = any (array({_UNSETTLED}))"
        if states:
            query += f" and state = any ($3) and (state <> 'open' or {_LIVE} = any ($4))"
            stored = {"open" if state in ("running", "crashed") else state for state in states}
            parameters += list(stored), [state == "running" for state in states if state in ("running", "crashed")]
        return [_summarize(row) for row in await self._rows(f"{query} order by id limit $2", *parameters)]

    # For a fleet

    async def identity(self) -> str:
        """A random name that the database got with its schema."""
        return str(await self._run(lambda cursor: value(cursor, "select identity from outlast.version")))

    async def wake(self, root_id: str) -> None:
        """Put a root in the outbox, as mail and unfinished work do."""
        await self._rows("select outlast.wake($1)", root_id)

    async def give_up(self, root_id: str, why: str, damaged: bool = False) -> None:
        """Note why a root is no longer tried. A `damaged` journal cannot say so itself, so its listing does."""
        why = clip(why, 400).encode(errors="replace").decode()
        rest = writer.rest_columns(Rest("in_flight_end", "damaged", detail=why)) if damaged else (None,) * 3
        query = """
            update outlast.sessions set given_up = $2,
                rest = coalesce($3, rest), reason = coalesce($4, reason), settled = coalesce($5, settled)
            where id = $1 returning outlast.tell_followers(id)
        """
        await self._rows(query, root_id, why.encode(), *rest)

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
        """Listen first and look second, so that nothing lands unheard in between."""
        waiters, waiter = self._presence.waiters, Future[None]()
        waiters[waiter] = f"grew {session_id}" if session_id else "outbox"
        try:
            await self._follow(session_id)
            if not await self._run(lambda cursor: value(cursor, is_over, *parameters)):
                with suppress(TimeoutError):
                    await asyncio.wait_for(asyncio.wrap_future(waiter), _WAIT_SECONDS)
        finally:
            del waiters[waiter]

    async def _follow(self, session_id: str | None = None) -> None:
        async def work(cursor: Cursor) -> None:
            try:
                await asyncio.to_thread(self._presence.follow, session_id)
            except psycopg.OperationalError:
                cursor.connection.pgconn.finish()  # Lost like the other, so the pool tries again.
                raise

        await self._run(work)  # Through the pool, which makes the schema and words the errors.

    def _current_patience(self) -> float:
        return self._patience if any(lease.granted for lease in self._presence.leases.copy().values()) else 0

    def _run(self, work: Callable[[Cursor], Awaitable[Any]], *, patient: bool = True) -> Awaitable[Any]:
        return self._pool.run(work, self._current_patience() if patient else 0)

    async def _rows(self, query: str, *parameters: object) -> list[Row]:
        async def work(cursor: Cursor) -> list[Row]:
            return await (await cursor.execute(query, parameters)).fetchall()

        return await self._pool.run(work, self._current_patience())


async def _fill(cursor: Cursor, session_id: str, lines: AsyncIterable[bytes]) -> tuple[int, bytes]:
    """Write a new session in pages of whole lines. Returns the last page with its end."""
    stop, page, first, pending = 0, b"", b"", bytearray()

    async def flush() -> None:
        nonlocal stop, page, first
        page = bytes(pending)
        pending.clear()
        stop, first = stop + len(page), first or writer.first_line(page)
        await cursor.execute("insert into outlast.chunks values ($1, $2, default, $3)", [session_id, stop, page])

    async for piece in lines:
        if piece and len(pending) >= _PAGE_BYTES and pending.endswith(b"\n"):
            await flush()
        pending += piece
    if not pending.endswith(b"\n"):
        raise UsageError(f"The lines for {session_id!r} are empty, or end without a line feed.")
    await flush()
    rest, (root_id, head) = read_rest(writer.last_line(page)), writer.head_columns(session_id, first)
    await cursor.execute(
        "update outlast.sessions set (root_id, head, rest, reason, settled, given_up) = ($2, $3, $4, $5, $6, null) "
        "where id = $1",
        [session_id, root_id, head, *writer.rest_columns(rest)],
    )
    await cursor.execute("select outlast.tell_followers($1)", [session_id])
    if root_id == session_id and (rest is None or rest.runnable):
        await cursor.execute("select outlast.wake($1)", [root_id])
    return stop, page


def _summarize(row: Row) -> Summary:
    session_id, head, rest, mail, updated, live = row
    head, rest = head and read_head(head), rest and read_rest(rest)
    return summarize(session_id, head, rest, updated.astimezone(UTC), live=live, mail=mail)
