"""The ledger's tables in PostgreSQL.

A round trip for every claim would cost a step too much. So a process relies on one look at the doubts for a moment, and
an append that adds one is not finished until that moment has passed. A death waits for nobody, so each use of a look
also tests the other processes of this machine.
"""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

import msgspec

from outlast.core.ledger.claims import Claim
from outlast.errors import WriterDisplaced
from outlast.journal.ledger.looks import DOUBTS, Doubts
from outlast.journal.ledger.rows import LedgerChange, as_text
from outlast.journal.ledger.tables import Answer, Probe, Tables, Unread, doubted_since
from outlast.journal.postgres import processes
from outlast.journal.postgres.pipeline import Statement, execute
from outlast.journal.postgres.pool import Cursor, Row

Run = Callable[[Callable[[Cursor], Awaitable[Any]]], Awaitable[Any]]
_TRUSTED_SECONDS = 0.03
_MARK = "session_id, outlast.size_of(session_id), urgency"
_URGENT = f"""
    with silent as materialized ({processes.SILENT}),
        held as materialized (select id from outlast.trees where holder = any (array(select holder from silent)))
    select session_id, urgency from outlast.urgent
    union select session_id, urgency from outlast.unread
    where outlast.size_of(session_id) <> read_size and exists (select from silent) and session_id = any (array(
        select id from held
        union all select id from outlast.sessions where not is_root and root_id = any (array(select id from held))
        union all select id from outlast.sessions where position('"running_in":' in rest) > 0
            and exists (select from silent where strpos(encode(rest, 'escape'), 'postgres-' || holder) > 0)
    ))
"""
"""The view has the journals of processes that are gone. This adds those of the silent ones."""
_LOOK = f"""
    select exists ({_URGENT}),
        array(select array[given, validated] from ({DOUBTS.replace("$1", "$3")}) as doubts),
        array(select pid from outlast.processes where machine = $4 and not dead and pid <> $5)
"""
_NO_JIT = Statement("select set_config('jit', 'off', true)")
_answers = msgspec.json.Decoder(Answer)


async def let_looks_expire() -> None:
    await asyncio.sleep(_TRUSTED_SECONDS)


async def _without_jit(cursor: Cursor, query: str, *parameters: object) -> list[Row]:
    """The planner takes a third of all sessions for urgent, and would spend far longer compiling than searching."""
    return (await execute([_NO_JIT, Statement(query, *parameters)], cursor))[1]


class PostgresLook(NamedTuple):
    trusted_until: float
    has_urgent: bool
    doubts: Doubts
    neighbours: Sequence[int] = ()
    """The ids of the other processes of this machine."""

    def clears(self, claim: Claim) -> bool:
        return not (self.has_urgent or self.doubts.may_hold(claim))


class _LookUnderWay(NamedTuple):
    trusted_until: float
    since: int
    task: asyncio.Task[PostgresLook]


class PostgresLooks:
    def __init__(self) -> None:
        self._last = PostgresLook(0, True, Doubts(0, None))
        self._under_way: dict[asyncio.AbstractEventLoop, _LookUnderWay] = {}
        self._is_new = True

    async def take(self, run: Run, claim: Claim) -> PostgresLook:
        since = doubted_since(claim.at)
        return self._trusted(since) or await asyncio.shield(self._shared_look(run, since))

    def _shared_look(self, run: Run, since: int) -> asyncio.Task[PostgresLook]:
        """Whoever asks within a look's moment may rely on it, however late its answer comes."""
        loop, now = asyncio.get_running_loop(), time.monotonic()
        if (shared := self._under_way.get(loop)) and now < shared.trusted_until and since >= shared.since:
            return shared.task

        def finish(task: asyncio.Task[PostgresLook]) -> None:
            if not task.cancelled():
                task.exception()  # All who asked may have been cancelled.
            if self._under_way.get(loop) is started:
                del self._under_way[loop]

        task = asyncio.ensure_future(run(partial(self._look, since=since)))
        started = self._under_way[loop] = _LookUnderWay(now + _TRUSTED_SECONDS, since, task)
        task.add_done_callback(finish)
        return task

    def _trusted(self, since: int) -> PostgresLook | None:
        last = self._last
        is_recent = time.monotonic() < last.trusted_until and since >= last.doubts.since
        return last if is_recent and not any(map(processes.has_ended, last.neighbours)) else None

    async def _look(self, cursor: Cursor, since: int) -> PostgresLook:
        """Its moment begins only now, since in a busy process the wait for a connection would outlast it."""
        if look := self._trusted(since):
            return look
        began = time.monotonic()
        parameters = *processes.silent_parameters(cursor, []), since, processes.machine(), os.getpid()
        [(has_urgent, doubts, pids)] = await _without_jit(cursor, _LOOK, *parameters)
        if self._is_new and pids:  # Their looks may be older than this process, and would then miss its death.
            await let_looks_expire()
        self._is_new = False
        has_urgent = has_urgent or any(map(processes.has_ended, pids))
        look = PostgresLook(began + _TRUSTED_SECONDS, has_urgent, Doubts.of(since, doubts), pids)
        if not look.has_urgent:
            self._last = look
        return look


class PostgresTables(Tables):
    EACH = "select unnest(array(select json_array_elements_text($1::json)))"

    def __init__(self, run: Run) -> None:
        self._run = run
        self.has_urgent = True
        """False if a look has just shown none."""

    async def rows(self, query: str, *parameters: object) -> list[Any]:
        async def work(cursor: Cursor) -> list[Any]:
            return await (await cursor.execute(query, parameters)).fetchall()

        rows: list[Any] = await self._run(work)
        return rows

    async def urgent(self) -> list[Unread]:
        if not self.has_urgent:
            return []

        async def work(cursor: Cursor) -> list[Any]:
            parameters = processes.silent_parameters(cursor, await processes.mark_dead(cursor))
            return await _without_jit(cursor, f"select {_MARK} from ({_URGENT}) as urgent", *parameters)

        return _unread(await self._run(work))

    async def unread(self, among: Collection[str] | None = None) -> list[Unread]:
        if among is None:
            return _unread(await self.rows(f"select {_MARK} from outlast.unread"))
        return _unread(await self.rows(f"select {_MARK} from outlast.unread where session_id = any ($1)", list(among)))

    async def note_read(self, journal: Unread) -> None:
        await self.rows("select outlast.note_read($1, $2, $3)", journal.session_id, *journal.mark)

    async def save(self, change: LedgerChange) -> bool:
        return bool((await self.rows("select outlast.save_change($1::jsonb)", as_text(change)))[0][0])

    async def claim(self, probe: Probe, change: LedgerChange, writer: str | None) -> Answer:
        query = "select outlast.claim($1::jsonb, $2::jsonb, $3::uuid)"
        [(answer,)] = await self.rows(query, as_text(probe), as_text(change), writer)
        if answer is None:
            raise WriterDisplaced(f"Another writer took over session {probe.root_id!r}.")
        return _answers.decode(answer)

    async def with_words(self, checksums: list[str], most: int) -> list[str]:
        return [id for (id,) in await self.rows("select outlast.with_words($1, $2)", checksums, most)]

    async def is_writing(self, root_id: str, writer: str | None = None) -> bool:
        await self._run(processes.mark_dead)
        if writer:
            return not (await self.rows("select outlast.fence($1, $2)", root_id, UUID(writer)))[0][0]
        query = "select from outlast.trees where id = $1 and holder in (select holder from outlast.holders)"
        return bool(await self.rows(query, root_id))


def _unread(rows: list[Any]) -> list[Unread]:
    return [Unread(session_id, mark) for session_id, *mark in rows]
