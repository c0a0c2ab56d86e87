"""An agent's tools for one run of a turn. Connecting to a toolset can be slow, so a stop must be able to end it."""

import asyncio
from contextlib import suppress

from outlast.runtime.agent_run import AgentRun
from outlast.runtime.builtin_tools import READ_RESULT, TASK_TOOLS, builtin, read_result
from outlast.runtime.hooks import turns
from outlast.runtime.jobs import Interrupted, Wakeup


class ToolsetHolder:
    """A task of its own holds the toolsets open, since a toolset must be entered and left in the same task."""

    def __init__(self, run: AgentRun) -> None:
        self._run = run
        self._task: asyncio.Task[None] | None = None
        self._open = self.ready = False
        self._changed, self._release = Wakeup(), asyncio.Event()

    async def connect(self) -> bool:
        """Fill in `run.tools`. False if the run was paused first."""
        run = self._run
        if not self._open and (run.parent or run.agent.deps_from):
            await run.journal.sync()
            await run.make_deps()
        if not self._open and not run.agent.toolsets:
            run.tools, self._open = run.agent.by_name(run.agent.functions), True
        if not self._open:
            await run.journal.sync()  # The prompt must not be lost with a server that hangs.
            self._task = self._task or asyncio.create_task(self._hold())
            while not (self._open or self._task.done() or (run.paused and not run.undoing)):
                await run.tree.sleep(self._changed)
            if self._task.done():
                task, self._task = self._task, None
                task.result()
        return self._open

    async def open(self) -> bool:
        """Connect, and prepare the turn. False if it was paused first."""
        if await self.connect() and not self.ready:
            try:
                await turns.prepare(self._run)
            except Interrupted:
                return False
            self.ready = True
            self.offer_builtins()
        return self._open

    def offer_builtins(self) -> None:
        """These tools are offered once there is something to use them on."""
        if self.ready and self._run.state.has_cut_results:
            self._run.tools.setdefault(READ_RESULT, builtin(read_result))
        for function in TASK_TOOLS if self.ready and self._run.state.has_had_tasks else ():
            self._run.tools.setdefault(function.__name__, builtin(function))

    async def _hold(self) -> None:
        try:
            async with self._run.agent.connected() as self._run.tools:
                self._open = True
                self._changed.wake()
                await self._release.wait()
        finally:
            self._changed.wake()

    async def close(self) -> None:
        if task := self._task:
            self._release.set()
            if not self._open:
                task.cancel()
            await asyncio.wait([task])
            with suppress(asyncio.CancelledError):
                task.result()
