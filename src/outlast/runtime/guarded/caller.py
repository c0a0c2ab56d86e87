"""Running a host's call under the guard, from async code or from sync code."""

import difflib
import inspect
import signal
import traceback
from collections.abc import Awaitable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar

from outlast.errors import UsageError
from outlast.journal.disk import may_block
from outlast.runtime import event_loops
from outlast.runtime.claimants import running
from outlast.runtime.guarded.invocation import Handler, Invocation
from outlast.runtime.guarded.requests import HostCall, guarded_tool
from outlast.runtime.guarded.scopes import Scopes
from outlast.runtime.operations.attempt import Conventions
from outlast.toolsets.context import ToolContext
from outlast.toolsets.tool import AnyTool, ToolOptions

T = TypeVar("T")
KEPT_TOOLS = 512


class GuardedCaller:
    """A handler is a function of the arguments to run with. With no `conventions`, it is the tool's own function."""

    def __init__(
        self, scopes: Scopes, options: Mapping[str, ToolOptions], deps: Any, conventions: Conventions | None = None
    ) -> None:
        self.scopes, self.options, self.deps, self._conventions = scopes, options, deps, conventions
        self._tool = lru_cache(KEPT_TOOLS)(self._make_tool)
        self.known_names: set[str] = set()
        """The tools that a host has shown. An entry in `options` for one of these is not misspelt."""

    def _make_tool(self, name: str, definition: AnyTool | ToolOptions | None) -> AnyTool:
        made = guarded_tool(name, definition, self.options.get(name))
        if name not in self.options:
            unproved = {entry.lower(): entry for entry in self.options if entry not in self.known_names}
            if similar := difflib.get_close_matches(name.lower(), unproved, 1, cutoff=0.8):
                raise UsageError(
                    f"The guard has options for {unproved[similar[0]]!r}, but none for {name!r}. Correct the name in "
                    f"tools=, or add {name!r}: {{}} there if these are two tools."
                )
        return made

    def _tool_of(self, call: HostCall) -> AnyTool:
        return (self._make_tool if isinstance(call.definition, dict) else self._tool)(call.tool, call.definition)

    def _invocation(self, call: HostCall) -> tuple[Invocation, AnyTool]:
        tool = self._tool_of(call)
        return Invocation(self.scopes[call.scope], call.checked(tool), tool, self._conventions, self.deps), tool

    async def run(self, call: HostCall, handler: Handler, *, is_async: bool = True) -> Any:
        """The handler's own result or exception, or a `Recorded` if it is not to run. Raises `Held`."""
        invocation, _ = self._invocation(call)
        return await _run(invocation, handler, is_async)

    def run_sync(self, call: HostCall, handler: Handler) -> Any:
        """`run` for a plain handler. It runs in this thread and outside any event loop, unless it has a timeout."""
        invocation, tool = self._invocation(call)
        if tool.timeout is not None:
            return event_loops.run(_run(invocation, handler, is_async=False))
        try:
            while event_loops.run(_advance_alone(invocation)):
                with invocation.attempting(is_async=False) as attempt, _marking_interruptions():
                    value = handler(invocation.arguments)
                    attempt.value = event_loops.run(_awaited(value)) if inspect.isawaitable(value) else value
            return invocation.answer()
        except CallerInterrupted as interrupted:
            error = interrupted.args[0]
        finally:
            invocation.leave()
        raise error

    @staticmethod
    def context() -> ToolContext:
        """The context of the guarded call whose handler is running."""
        if not (calls := running.get()):
            raise UsageError("No guarded call is running here, so there is no key. A new thread does not inherit it.")
        return calls[-1]


def with_context(tool: AnyTool, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A `@tool` function's keyword arguments, for the guarded call that is running."""
    return {**arguments, **dict.fromkeys(tool.parameters.context_parameters, GuardedCaller.context())}


async def _run(invocation: Invocation, handler: Handler, is_async: bool) -> Any:
    try:
        while await invocation.advance():
            await invocation.call(handler, is_async)
    finally:
        invocation.leave()
    return invocation.answer()


async def _advance_alone(invocation: Invocation) -> bool:
    may_block.set(True)  # This runs in a copy of the caller's context.
    return await invocation.advance()


async def _awaited(value: Awaitable[T]) -> T:
    return await value


class CallerInterrupted(BaseException):
    """Stands for an exception that a signal handler raised in a tool. It proves nothing, and nothing is retried."""


@contextmanager
def _marking_interruptions() -> Iterator[None]:
    """Celery's soft time limit is an `Exception`, which would otherwise be judged as the tool's own."""
    try:
        yield
    except Exception as error:
        handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
        if any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise CallerInterrupted(error) from error
        raise
