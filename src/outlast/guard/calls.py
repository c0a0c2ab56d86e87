"""`Guard`, as a loop of your own calls it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from outlast.core.text import clip
from outlast.errors import CallRefused, UsageError
from outlast.journal import StoreLike, open_store
from outlast.runtime import event_loops
from outlast.runtime.guarded.caller import KEPT_TOOLS, GuardedCaller, with_context
from outlast.runtime.guarded.requests import HostCall, RecordedResult, checked_options
from outlast.runtime.guarded.scopes import Scopes, session_id
from outlast.runtime.sessions.tenancy import Tenant, checked_context
from outlast.session import Session
from outlast.toolsets import results
from outlast.toolsets.tool import AnyTool, Tool, ToolOptions
from outlast.toolsets.tool import tool as make_tool


class Guard:
    """Runs tool calls so that a crash repeats none of them blindly. Any threads and processes may share a store.

    An approval is used up when its call starts. With `if_interrupted="retry"` a call gets three attempts, and with
    `"ask"` one that ends in doubt raises `Held` in place of its exception. A `timeout` raises `OutcomeUnknown`. If more
    than 5 seconds of a `settle` time are left, the call raises `Held` and does not wait. A framework's own tool is
    compared before its validation, so in its `identity` 7 matches "7", case is ignored, and a missing value matches
    any.

    Args:
        store: A folder, a `postgresql://` URL or a `Store`. The default is `$OUTLAST_STORE`, else `./.outlast`.
        tools: `@tool` options by tool name. Each takes the place of the same option on the tool itself.
        deps: What tools and their `verify` get as `ctx.deps`.
        context: A JSON object that is recorded with each new scope, as with a session, for `context.KEY` in an
            `identity` or a cap. A scope that has another context raises `UsageError`.
    """

    def __init__(
        self,
        store: StoreLike = None,
        *,
        tools: Mapping[str, ToolOptions] | None = None,
        deps: Any = None,
        context: Mapping[str, Any] | None = None,
    ) -> None:
        self.store = open_store(store)
        self._caller = GuardedCaller(
            Scopes(self.store, Tenant(None if context is None else checked_context(context))),
            checked_options(tools),
            deps,
        )
        self._tool_of = lru_cache(KEPT_TOOLS)(make_tool)

    def session(self, scope: str) -> Session[str]:
        """The session that holds this scope's journal. Use it to read the scope and to answer what is pending.

        Commands take its `id`, and not the scope. It refuses `send` and `signal`, and runners leave it alone. While a
        call is running, ending, deleting or copying it raises `SessionBusy`.
        """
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

        A call that runs gives its own result or exception. One that is answered from the journal gives the earlier
        result, as the tool's return type describes it. Raises `Held` if a person must decide, and `CallRefused` if it
        may not run.

        Args:
            scope: Any string that names the conversation or job. Only the ledger compares calls across scopes.
            call_id: Your id for the call. The same id with the same arguments returns the recorded result.
            reply: An id for the model's reply that asked for the call. It cannot ask for one action twice.
            seen: The call ids of the successful results and of the notices that your saved history holds. With it, a
                result that you have lost answers or holds a repeat under any id.
        """
        made, call = self._request(tool, arguments, scope, call_id, reply, seen)
        return _value(made, await self._caller.run(call, partial(_call_function, made), is_async=made.is_async))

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
            return _value(made, event_loops.run(self._caller.run(call, partial(_call_function, made))))
        return _value(made, self._caller.run_sync(call, partial(_call_function, made)))

    def _request(
        self, tool: Callable[..., Any], arguments: Mapping[str, Any] | None, scope: str, *ids: Any
    ) -> tuple[AnyTool, HostCall]:
        if not isinstance(tool, Tool):
            tool = self._tool_of(tool) if isinstance(tool, Hashable) else make_tool(tool)
        call_id, reply, seen = ids
        if seen is not None and not (call_id and reply):
            raise UsageError("With seen, also give call_id and reply. Without them a result could never be seen.")
        given = {} if arguments is None else arguments
        return tool, HostCall(scope, tool.name, given, call_id, reply, seen, tool, keeps_trimmed_ids=seen is not None)


def _call_function(tool: AnyTool, arguments: dict[str, Any]) -> Any:
    return tool.function(**with_context(tool, arguments))


def _value(tool: AnyTool, answer: Any) -> Any:
    if not isinstance(answer, RecordedResult):
        return answer
    if answer.is_error or answer.is_notice or answer.form == "unusable":
        raise CallRefused(answer.text)
    try:
        return results.read(tool, answer.value, answer.form)
    except ValueError as error:
        raise CallRefused(
            f"This call has already taken effect. Its recorded result does not fit its return type ({error}): "
            f"{clip(answer.text, 2_000)}"
        ) from None


def current_key() -> str:
    """The idempotency key of the guarded call that is running. Each attempt at one call has the same key."""
    return GuardedCaller.context().idempotency_key
