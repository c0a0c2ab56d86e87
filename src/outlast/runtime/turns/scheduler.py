"""Running a turn's open calls side by side, each in a task of its own, for as long as it can move."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Iterable

from outlast.core.operations.operation import Operation
from outlast.errors import JournalWriteError, OutlastError, StoreError
from outlast.runtime import clock
from outlast.runtime.agent_run import AgentRun
from outlast.runtime.jobs import Wakeup
from outlast.runtime.operations.relations import RepeatFinder
from outlast.runtime.turns.calls import CallDriver
from outlast.runtime.turns.folder_order import FolderOrder


class Scheduler:
    def __init__(self, run: AgentRun, delegate: Callable[[CallDriver], Awaitable[None]]) -> None:
        self._run, self._tree, self._delegate = run, run.tree, delegate
        self._relations: dict[str, RepeatFinder] = {}
        self._order = FolderOrder(run.tool)
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._errors: list[OutlastError] = []
        self._changed = Wakeup()
        # A call sees the context variables of its turn, never those of whatever freed it.
        self._context = contextvars.copy_context()

    @property
    def busy(self) -> bool:
        return bool(self._tasks)

    def driver(self, call: Operation) -> CallDriver:
        if call.tool not in self._relations and (tool := self._run.tool(call.tool)):
            self._relations[call.tool] = RepeatFinder(self._run, tool)
        return CallDriver(self._run, call, self._relations.get(call.tool), self._delegate, self._order)

    async def work(self) -> None:
        """Move the open calls on, and return when the turn may have something new to decide."""
        calls = self._run.state.open_turn.open
        if len(calls) == 1 and not self._tasks:
            [call] = calls.values()
            tool = self._run.tool(call.tool)
            if not call.receipt and not (tool and tool.background):  # The usual case needs no task.
                self._tree.watchers.pop(self.start, None)  # Or a notification would give it a second driver.
                return await self.driver(call).drive()
        self.start()
        if self._tasks:
            await self._tree.sleep(self._changed)
        if self._errors:
            await self.finish()

    def start(self, only: Iterable[str] | None = None) -> None:
        """Give each call that can move a task, now and whenever one is freed. `only` may name other turns' calls."""
        run, tree = self._run, self._tree
        tree.watchers[self.start] = None
        if self._errors or not run.state.turn or (run.paused and not run.undoing):
            return
        now, calls = clock.now(), run.state.turn.open
        for call in tree.state.awake(run.state, calls, now) if only is None else filter(None, map(calls.get, only)):
            if call.id in self._tasks:
                continue
            if tree.state.blocked(run.state, call, now):
                tree.notify_at(tree.state.deadline(run.state, call))
            else:
                self._tasks[call.id] = asyncio.create_task(self._drive(call), context=self._context.copy())
        if only is None:
            tree.notify_at(tree.state.resting_until(run.state))

    async def _drive(self, call: Operation) -> None:
        run, tree = self._run, self._tree
        try:
            await self.driver(call).drive()
            tree.notify_at(tree.state.deadline(run.state, call))
        except BaseException as error:
            # One child's provider or toolset being down is no reason to leave its siblings' calls in doubt.
            if isinstance(error, OutlastError) and not isinstance(error, JournalWriteError | StoreError):
                self._errors.append(error)
            else:
                tree.fail(error)
        finally:
            del self._tasks[call.id]
            turn = run.state.turn
            if not self._tasks or (turn and turn.tasks):
                self._changed.wake()

    async def finish(self) -> None:
        """Start nothing more, and wait for the calls that are running. Raises the first error among them."""
        self._tree.watchers.pop(self.start, None)
        while self._tasks:
            await self._tree.sleep(self._changed)
        if self._errors:
            raise self._errors.pop(0)
