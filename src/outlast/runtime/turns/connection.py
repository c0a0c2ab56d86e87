"""An agent's tools for one run of a turn. Connecting to a toolset can be slow, so a stop must be able to end it."""

import asyncio
from contextlib import suppress

from outlast.runtime.builtin_tools import READ_RESULT, builtin, read_result
from outlast.runtime.hooks import turns
from outlast.runtime.jobs import Bell, Interrupted
from outlast.runtime.scope import Scope


class Connection:
    """A task of its own holds the toolsets open, since a toolset must be entered and left in the same task."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._task: asyncio.Task[None] | None = None
        self._open = self.ready = False
        self._changed, self._release = Bell(), asyncio.Event()

    async def open(self) -> bool:
        """Fill in `scope.tools`. False if the turn was paused first."""
        scope = self._scope
        if not self._open and (scope.parent or scope.agent.deps_from):
            await scope.journal.sync()
            await scope.make_deps()
        if not self._open and not scope.agent.toolsets:
            scope.tools, self._open = scope.agent.by_name(scope.agent.functions), True
        if not self._open:
            await scope.journal.sync()  # The prompt must not be lost with a server that hangs.
            self._task = self._task or asyncio.create_task(self._hold())
            while not (self._open or self._task.done() or (scope.paused and not scope.undoing)):
                await scope.tree.sleep(self._changed)
            if self._task.done():
                task, self._task = self._task, None
                task.result()
        if self._open and not self.ready:
            try:
                await turns.prepare(scope)
            except Interrupted:
                return False
            self.ready = True
            self.offer_read_result()
        return self._open

    def offer_read_result(self) -> None:
        """That tool is offered once there is something to read."""
        if self.ready and self._scope.state.has_cut_results:
            self._scope.tools.setdefault(READ_RESULT, builtin(read_result))

    async def _hold(self) -> None:
        try:
            async with self._scope.agent.connected() as self._scope.tools:
                self._open = True
                self._changed.ring()
                await self._release.wait()
        finally:
            self._changed.ring()

    async def close(self) -> None:
        if task := self._task:
            self._release.set()
            if not self._open:
                task.cancel()
            await asyncio.wait([task])
            with suppress(asyncio.CancelledError):
                task.result()
