"""`Guard`: Outlast's guarantee for tool calls that another framework, or a loop of your own, makes."""

import asyncio
import concurrent.futures
import contextvars
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, TypeVar

from outlast.core.values import Happened, NotHappened, Pending
from outlast.errors import CallRefused, NotPending, UsageError
from outlast.journal import StoreLike, open_store
from outlast.journal.disk import may_block
from outlast.runtime import event_loops
from outlast.runtime.guarded import dangling
from outlast.runtime.guarded.invocation import Ending, Handler, Invocation, running
from outlast.runtime.guarded.requests import Conventions, Held, HostCall, Recorded, checked_ids, guarded_tool
from outlast.runtime.guarded.scopes import Scopes, calls_of, session_id
from outlast.session import Session
from outlast.toolsets.tool import AnyTool, Tool, ToolContext, ToolOptions
from outlast.toolsets.tool import tool as make_tool

__all__ = ["Guard", "Held", "Host", "HostCall", "Recorded", "blocking", "current_key"]

T = TypeVar("T")
_KEPT_TOOLS = 512


class Guard:
    """Runs tool calls so that a crash repeats none of them blindly. Any threads and processes may share a store.

    Args:
        store: A folder, a `postgresql://` URL or a `Store`. The default is `$OUTLAST_STORE`, else `./.outlast`.
        tools: `@tool` options by tool name. Each takes the place of the same option on the tool itself.
        deps: What tools and their `verify` get as `ctx.deps`.
    """

    def __init__(
        self, store: StoreLike = None, *, tools: Mapping[str, ToolOptions] | None = None, deps: Any = None
    ) -> None:
        self.store = open_store(store)
        self._tools, self._deps, self._scopes = _checked(tools), deps, Scopes(self.store)
        self._host = Host(self)
        self._tool_of = lru_cache(_KEPT_TOOLS)(make_tool)

    def session(self, scope: str) -> Session[str]:
        """The session that holds this scope's journal. Use it to read the scope and to answer what is pending."""
        return Session(session_id(scope), store=self.store)

    async def call(
        self,
        tool: Callable[..., Any],
        arguments: Mapping[str, Any] | None = None,
        *,
        scope: str,
        call_id: str | None = None,
        reply: str | None = None,
        seen: Sequence[str] | None = None,
    ) -> Any:
        """Call a tool or a plain function, sync or async, unless that might repeat an earlier call of the scope.

        A call that runs gives its own result or exception. One that is answered from the journal gives the JSON form
        of the earlier result. Raises `Held` if a person must decide, and `CallRefused` if it may not run.

        Args:
            scope: Any string that names the conversation or job. Calls are compared only within one scope.
            call_id: Your id for the call. The same id with the same arguments returns the recorded result.
            reply: An id for the model's reply that asked for the call. Calls of one reply never hold each other.
            seen: The call ids of the successful results that your saved history holds. With it, a result that you
                have lost answers or holds a repeat under any id.
        """
        made, call = self._request(tool, arguments, scope, call_id, reply, seen)
        return _value(await self._host.run(call, partial(_call_function, made), is_async=made.is_async))

    def call_sync(
        self,
        tool: Callable[..., Any],
        arguments: Mapping[str, Any] | None = None,
        *,
        scope: str,
        call_id: str | None = None,
        reply: str | None = None,
        seen: Sequence[str] | None = None,
    ) -> Any:
        """`call`, for code that is not async. A plain function runs in this thread, unless it has a `timeout`."""
        made, call = self._request(tool, arguments, scope, call_id, reply, seen)
        if made.is_async:
            return _value(blocking(self._host.run(call, partial(_call_function, made))))
        return _value(self._host.run_sync(call, partial(_call_function, made)))

    def _request(
        self, tool: Callable[..., Any], arguments: Mapping[str, Any] | None, scope: str, *ids: Any
    ) -> tuple[AnyTool, HostCall]:
        if not isinstance(tool, Tool):
            tool = self._tool_of(tool) if isinstance(tool, Hashable) else make_tool(tool)
        call_id, reply, seen = ids
        if seen is not None and not (call_id and reply):
            raise UsageError("With seen, also give call_id and reply. Without them a result could never be seen.")
        return tool, HostCall(scope, tool.name, {} if arguments is None else arguments, call_id, reply, seen, tool)


def _call_function(tool: AnyTool, arguments: dict[str, Any]) -> Any:
    return tool.function(**arguments, **dict.fromkeys(tool.parameters.context_parameters, Host.context()))


def _value(answer: Any) -> Any:
    if isinstance(answer, Recorded) and answer.is_error:
        raise CallRefused(answer.text)
    return answer.value if isinstance(answer, Recorded) else answer


def _checked(tools: Mapping[str, ToolOptions] | None) -> dict[str, ToolOptions]:
    if not isinstance(tools, Mapping | None):
        raise UsageError('tools maps a name to @tool options, as in {"refund": {"identity": ["order"]}}.')
    for name, options in (tools or {}).items():
        guarded_tool(name, None, options)
    return dict(tools or {})


def current_key() -> str:
    """The idempotency key of the guarded call that is running. Each attempt at one call has the same key."""
    return Host.context().idempotency_key


class Host:
    """A guard as Outlast's own plug-ins and proxy use it. It is not part of the public API.

    A handler is a function of the arguments to run with. `Conventions` explains the last three parameters.
    """

    def __init__(
        self,
        guard: Guard | None = None,
        tools: Mapping[str, ToolOptions] | None = None,
        *,
        passes: Sequence[type[BaseException]] = (),
        encode: Callable[[Any], Any] | None = None,
        error_of: Callable[[Any], BaseException | None] | None = None,
    ) -> None:
        if not isinstance(guard, Guard | None):
            raise UsageError(f"guard is a Guard, or None for the default store, not {type(guard).__name__}.")
        self.guard = guard or Guard()
        self._options = dict(self.guard._tools)
        for name, options in _checked(tools).items():
            self._options[name] = self._options.get(name, {}) | options
        self._conventions = Conventions(tuple(passes), encode, error_of)
        self._tool = lru_cache(_KEPT_TOOLS)(self._make_tool)

    def _make_tool(self, name: str, definition: AnyTool | ToolOptions | None) -> AnyTool:
        return guarded_tool(name, definition, self._options.get(name))

    def _invocation(self, call: HostCall) -> tuple[Invocation, AnyTool]:
        tool = (self._make_tool if isinstance(call.definition, dict) else self._tool)(call.tool, call.definition)
        guard = self.guard
        return Invocation(guard._scopes[call.scope], call.checked(), tool, self._conventions, guard._deps), tool

    async def run(self, call: HostCall, handler: Handler, *, is_async: bool = True) -> Any:
        """The handler's own result or exception, or a `Recorded` if it is not to run. Raises `Held`."""
        invocation, _ = self._invocation(call)
        return await _run(invocation, handler, is_async)

    def run_sync(self, call: HostCall, handler: Handler) -> Any:
        """`run` for a plain handler. It runs in this thread and outside any event loop, unless it has a timeout."""
        invocation, tool = self._invocation(call)
        if tool.timeout is not None:
            return blocking(_run(invocation, handler, is_async=False))
        try:
            while (ending := blocking(_advance_alone(invocation))) is None:
                with invocation.attempt() as attempt:
                    value = handler(invocation.decider.arguments)
                    attempt.value = blocking(_awaited(value)) if inspect.isawaitable(value) else value
        finally:
            invocation.decider.leave()
        return ending.deliver()

    async def check(self, call: HostCall) -> Pending | None:
        """What `run` would be held for now. The hold is recorded, so that it can be answered."""
        invocation, _ = self._invocation(call)
        try:
            await invocation.advance(only_check=True)
        except Held as held:
            return held.pending
        return None

    async def answer(
        self, scope: str, pending_id: str, answer: bool | Happened | NotHappened, reason: str | None = None
    ) -> bool:
        """Approve, deny or resolve. False if it is no longer pending, as when it was answered through Outlast."""
        session = self.guard.session(scope)
        try:
            if isinstance(answer, bool):
                await (session.approve(pending_id) if answer else session.deny(pending_id, reason))
            else:
                await session.resolve(pending_id, answer)
        except NotPending:
            return False
        return True

    async def mark_seen(self, scope: str, seen: Sequence[str]) -> None:
        """Record which results the host's history shows, before it can be trimmed."""
        journal, ids = self.guard._scopes[scope], checked_ids(seen)
        if await journal.read(lambda family: bool(calls_of(family).newly_seen(ids))):
            await journal.write(lambda tree: tree.record(tree.root, calls_of(tree.family).newly_seen(ids)))

    async def recorded(self, scope: str, call_id: str, tool: str, seen: Sequence[str] = ()) -> Recorded:
        """For a call that has no result in the host's history: the recorded one, or an honest synthetic one."""
        return await dangling.recorded(self.guard._scopes[scope], call_id, tool, checked_ids(seen))

    @staticmethod
    def context() -> ToolContext:
        """The context of the guarded call whose handler is running."""
        if not (calls := running.get()):
            raise UsageError("No guarded call is running here, so there is no key. A new thread does not inherit it.")
        return calls[-1]


async def _run(invocation: Invocation, handler: Handler, is_async: bool) -> Any:
    try:
        while (ending := await invocation.advance()) is None:
            with invocation.attempt() as attempt:
                attempt.value = await invocation.call(handler, is_async)
    finally:
        invocation.decider.leave()
    return ending.deliver()


async def _advance_alone(invocation: Invocation) -> Ending | None:
    may_block.set(True)  # `blocking` runs this in a copy of the caller's context.
    return await invocation.advance()


async def _awaited(value: Awaitable[T]) -> T:
    return await value


def blocking(work: Coroutine[Any, Any, T]) -> T:
    """Wait for async work from sync code. If this thread is running an event loop, another thread does the work."""
    if asyncio._get_running_loop() is None:
        return event_loops.run(work)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.copy_context().run, event_loops.run, work).result()
