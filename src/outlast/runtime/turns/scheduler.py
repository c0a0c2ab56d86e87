"""Running a turn's open calls side by side, each in a task of its own, for as long as it can move."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable

from outlast.core.operation import Operation
from outlast.errors import JournalWriteError, OutlastError, StoreError
from outlast.runtime import clock
from outlast.runtime.jobs import Bell
from outlast.runtime.operations.calls import CallDriver
from outlast.runtime.operations.relations import Relations
from outlast.runtime.scope import Scope


class Scheduler:
    def __init__(self, scope: Scope, delegate: Callable[[CallDriver], Awaitable[None]]) -> None:
        self._scope, self._tree, self._delegate = scope, scope.tree, delegate
        self._relations: dict[str, Relations] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._errors: list[OutlastError] = []
        self._changed = Bell()
        # A call sees the context variables of its turn, never those of whatever freed it.
        self._context = contextvars.copy_context()

    @property
    def busy(self) -> bool:
        return bool(self._tasks)

    def driver(self, call: Operation) -> CallDriver:
        if call.tool not in self._relations and (tool := self._scope.tool(call.tool)):
            self._relations[call.tool] = Relations(self._scope, tool)
        return CallDriver(self._scope, call, self._relations.get(call.tool), self._delegate)

    async def work(self) -> None:
        """Move the open calls on, and return when the turn may have something new to decide."""
        calls = self._scope.state.open_turn.open
        if len(calls) == 1 and not self._tasks:
            [call] = calls.values()
            tool = self._scope.tool(call.tool)
            if not call.receipt and not (tool and tool.background):  # The usual case needs no task.
                self._tree.watchers.pop(self.start, None)  # Or a notification would give it a second driver.
                return await self.driver(call).run()
        self.start()
        if self._tasks:
            await self._tree.sleep(self._changed)
        if self._errors:
            await self.finish()

    def start(self) -> None:
        """Give each call that can move a task, now and whenever one is freed."""
        scope, tree = self._scope, self._tree
        tree.watchers[self.start] = None
        if self._errors or not scope.state.turn or (scope.paused and not scope.undoing):
            return
        now = clock.now()
        for id, call in scope.state.turn.open.items():
            if id in self._tasks:
                continue
            if tree.family.blocked(scope.state, call, now):
                tree.notify_at(tree.family.deadline(scope.state, call))
            else:
                self._tasks[id] = asyncio.create_task(self._run(call), context=self._context.copy())

    async def _run(self, call: Operation) -> None:
        scope, tree = self._scope, self._tree
        try:
            await self.driver(call).run()
            tree.notify_at(tree.family.deadline(scope.state, call))
        except BaseException as error:
            # One child's provider or toolset being down is no reason to leave its siblings' calls in doubt.
            if isinstance(error, OutlastError) and not isinstance(error, JournalWriteError | StoreError):
                self._errors.append(error)
            else:
                tree.fail(error)
        finally:
            del self._tasks[call.id]
            turn = scope.state.turn
            if not self._tasks or (turn and turn.tasks):
                self._changed.ring()

    async def finish(self) -> None:
        """Start nothing more, and wait for the calls that are running. Raises the first error among them."""
        self._tree.watchers.pop(self.start, None)
        while self._tasks:
            await self._tree.sleep(self._changed)
        if self._errors:
            raise self._errors.pop(0)
