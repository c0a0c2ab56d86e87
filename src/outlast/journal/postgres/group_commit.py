"""Group commit: the statements that an event loop has ready at once share a round trip and a transaction.

A group that fails is rolled back, and each of its statements is then run alone, so an error reaches only its own
caller. A group also fails if it has to wait long for a lock. So one stuck session holds up no other, and a deadlock
ends before the server would look for a victim.
"""

import asyncio
from contextlib import suppress
from functools import partial

from outlast.errors import StoreError
from outlast.journal.postgres.pipeline import Statement, execute
from outlast.journal.postgres.pool import Cursor, Pool, Row

_LARGEST_GROUP = 50
"""With several groups under way, this process and the server work at the same time. Also, each append takes an advisory
lock, and by default the server has room for 64 locks to a transaction."""
_GIVE_WAY = Statement("select set_config('lock_timeout', '50ms', true)")

Member = tuple[str, Statement, asyncio.Future[list[Row] | None]]
"""A session's id, its statement, and where its rows go. None there means that the group has failed."""


class _LoopQueue:
    def __init__(self) -> None:
        self.callers = 0
        self.unsent: list[Member] | None = None
        """The group that can still be joined."""


class GroupCommit:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._queues: dict[asyncio.AbstractEventLoop, _LoopQueue] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def rows(self, patience: float, query: str, session_id: str, *parameters: object) -> list[Row]:
        """Run a statement about one session, whose id is `$1`. It must be safe to repeat, and may outlast a cancel."""
        statement, loop = Statement(query, session_id, *parameters), asyncio.get_running_loop()
        queue = self._queues.get(loop) or self._queues.setdefault(loop, _LoopQueue())
        queue.callers += 1
        try:
            if queue.callers > 1:
                answer: asyncio.Future[list[Row] | None] = loop.create_future()
                self._join(queue, (session_id, statement, answer))
                if (rows := await answer) is not None:
                    return rows
            return (await self._pool.run(partial(execute, [statement]), patience))[0]
        finally:
            queue.callers -= 1
            if not queue.callers:
                del self._queues[loop]

    def _join(self, queue: _LoopQueue, member: Member) -> None:
        if queue.unsent is None or len(queue.unsent) >= _LARGEST_GROUP:
            group = queue.unsent = []

            def finish(task: asyncio.Task[None]) -> None:
                self._tasks.discard(task)
                if queue.unsent is group:
                    queue.unsent = None
                for _, _, answer in group:
                    if not answer.done():
                        answer.set_result(None)

            self._tasks.add(task := asyncio.Task(self._send(queue, group)))  # A task factory might start it at once.
            task.add_done_callback(finish)
        queue.unsent.append(member)

    async def _send(self, queue: _LoopQueue, group: list[Member]) -> None:
        async def work(cursor: Cursor) -> list[list[Row]]:
            if queue.unsent is group:  # It grew for as long as it waited for a connection.
                queue.unsent = None
            # Groups lock their sessions in one order.
            group[:] = sorted((member for member in group if not member[2].done()), key=lambda member: member[0])
            return await execute([_GIVE_WAY, *(statement for _, statement, _ in group)], cursor)

        with suppress(StoreError):
            _, *results = await self._pool.run(work, 0)
            for (_, _, answer), rows in zip(group, results, strict=True):
                if not answer.done():
                    answer.set_result(rows)
