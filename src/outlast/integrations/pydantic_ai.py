"""The guard for Pydantic AI."""

import copy
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from outlast.errors import OutcomeUnknown, ToolError
from outlast.guard import Guard, Held
from outlast.guard.host import Host, HostCall, RecordedResult, blocking
from outlast.integrations import shared
from outlast.integrations.history import CallRef, Delivered, HostMessage, Results, dangling, reply_id, visible
from outlast.integrations.versions import cannot_import, require
from outlast.runtime.guarded.caller import with_context
from outlast.toolsets.json_forms import shown
from outlast.toolsets.outcomes import HostErrors
from outlast.toolsets.tool import AnyTool, Tool, ToolOptions
from outlast.toolsets.tool import tool as tool_decorator

try:
    from pydantic import TypeAdapter, ValidationError
    from pydantic_ai import AgentRunResult, DeferredToolRequests, RunContext, ToolDefinition, UserPromptNode
    from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
    from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ModelRetry, ToolFailed
    from pydantic_ai.messages import (
        SYNTHESIZED_TOOL_RETURN_METADATA_KEY,
        ModelMessage,
        ModelRequest,
        ModelResponse,
        ToolCallPart,
        ToolReturn,
        ToolReturnPart,
        post_compaction_window,
        repair_messages,
    )
    from pydantic_ai.models import ModelRequestContext
    from pydantic_ai.models.test import TestModel
    from pydantic_ai.toolsets import AbstractToolset, CombinedToolset, FunctionToolset, ToolsetTool, WrapperToolset
    from pydantic_ai.usage import RunUsage
except ImportError as error:
    raise cannot_import("pydantic-ai", "pydantic-ai-slim", error) from error

__all__ = ["GuardCapability"]

_MADE_UP = "outlast:no-conversation-id"
_ASKED = "outlast_asked"
"""A key of a response's metadata. For each of its held calls, it has the id of the question that the pause showed."""
_SENT = "outlast_results_sent"
"""Another. It has the call ids of the results in the response's request, if those were not the ones in the history."""
_SIGNALS = (ModelRetry, ToolFailed)
_TAG = "pydantic_ai_tool_return"
_TOOL_RETURN: TypeAdapter[ToolReturn[Any]] = TypeAdapter(ToolReturn)
_executing: ContextVar[ToolCallPart] = ContextVar("executing")


class GuardCapability(AbstractCapability[Any]):
    """Keeps an agent from repeating a tool call blindly. Its scope is the `conversation_id`.

    A hold is a deferred approval. If the run cannot end with `DeferredToolRequests`, the model is told instead.

    An approval answers only the question that its pause showed, whose id is in the metadata of the history's last
    response. If a front end drops that, pass the question back as the approval's metadata. A recorded result comes back
    as a saved history would hold it, so a model object becomes a dict.

    Args:
        guard: The default is a `Guard` on the default store.
        tools: `@tool` options by tool name.
    """

    def __init__(self, guard: Guard | None = None, tools: Mapping[str, ToolOptions] | None = None) -> None:
        _check_internals()
        errors = HostErrors(_SIGNALS, _unwrap)
        self._host = Host(guard, tools, passes=[ApprovalRequired, CallDeferred], encode=_encode, errors=errors)
        self.guard, self._results, self._delivered = self._host.guard, Results(), Delivered()

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")  # The retries of other capabilities pass through the guard.

    def get_default_conversation_id(self, run_id: str) -> str:
        return _MADE_UP  # Pydantic AI asks for this only when it would otherwise make an id up.

    async def for_run(self, ctx: RunContext[Any]) -> "GuardCapability":
        fresh = copy.copy(self)
        fresh._results, fresh._delivered = Results(), Delivered()
        return fresh

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return _GuardedToolset(toolset, self._host, self._results, self._delivered)

    async def before_run(self, ctx: RunContext[Any]) -> None:
        self._results.saved = self._delivered.before = _successes(ctx.messages)
        await self._host.mark_seen(_scope(ctx), self._results.saved)

    async def before_node_run(self, ctx: RunContext[Any], *, node: Any) -> Any:
        """Pydantic AI refuses a new prompt after unanswered calls. `process_history` fills in what this adds."""
        is_new_prompt = isinstance(node, UserPromptNode) and node.user_prompt and not node.deferred_tool_results
        if is_new_prompt and _unanswered(ctx.messages):
            ctx.messages[:] = repair_messages(ctx.messages)
        return node

    async def after_run(self, ctx: RunContext[Any], *, result: AgentRunResult[Any]) -> AgentRunResult[Any]:
        if not isinstance(result.output, DeferredToolRequests):
            history = result.all_messages()
            self._results.show(_successes(history) + self._delivered.trimmed(map(_entry, history)))
            await self._host.mark_seen(_scope(ctx), self._results.all)
        return result

    async def process_history(self, ctx: RunContext[Any], messages: list[ModelMessage]) -> list[ModelMessage]:
        """Record denials, and give each call that has no result of its own what the journal knows."""
        scope, seen, missing = _scope(ctx), _successes(messages), _unanswered(messages)
        await self._record_denials(scope, messages)

        async def known(part: Any) -> Any:
            if not (isinstance(part, ToolReturnPart) and _is_placeholder(part)):
                return part
            recorded = await self._host.recorded(scope, part.tool_call_id, part.tool_name, seen)
            result = _decode(recorded)
            outcome: Any = "interrupted" if recorded.is_error else "success"
            return replace(part, content=result.return_value, metadata=result.metadata, outcome=outcome)

        mended: list[ModelMessage] = []
        for index, message in enumerate(messages):
            if isinstance(message, ModelRequest):
                added = [_placeholder(call) for call in missing.get(index - 1, ())]
                if added or any(map(_is_placeholder, message.parts)):
                    message = replace(message, parts=[await known(part) for part in (*added, *message.parts)])
            mended.append(message)
        self._results.show(_successes(mended))
        return mended

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        """A hook may trim a request and not the history. The response's calls may then run in another process."""
        if response.tool_calls:
            sent = _successes(post_compaction_window([*request_context.messages, response]))
            if sent != _successes(ctx.messages):
                response.metadata = (response.metadata or {}) | {_SENT: sent}
        return response

    async def _record_denials(self, scope: str, messages: list[ModelMessage]) -> None:
        """Pydantic AI answers a denied call itself, so only the history shows that its question has been answered."""
        index, response = _last_response(messages)
        asked = _asked(response)
        for part in _returns(messages[index:]):
            if part.outcome == "denied" and part.tool_call_id in asked:
                await self._host.reject(scope, part.tool_call_id, asked[part.tool_call_id], str(part.content))

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: Any, handler: Any
    ) -> Any:
        token = _executing.set(call)  # A toolset gets only the validated arguments, and the guard wants the model's.
        try:
            return await handler(args)
        finally:
            _executing.reset(token)


@dataclass
class _GuardedToolset(WrapperToolset[Any]):
    """It sits below the tool hooks. So no hook can hide a timeout from the guard, or make a success look failed."""

    host: Host
    results: Results
    delivered: Delivered

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        self.host.check_names(tools := await super().get_tools(ctx))
        for name, tool in tools.items():
            self.host.check_arguments(name, partial(getattr, tool.tool_def, "parameters_json_schema"))
        return tools

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        scope, definition, part = _scope(ctx), _definition(tool), _executing.get(None)
        from_model = part and part.tool_name == name and not definition
        # A `@tool` function gets its arguments from the journal, so it needs more than a description of them.
        given = part.args_as_dict() if part and from_model else tool_args if definition else shown(tool_args)
        call = CallRef(ctx.tool_call_id or "", name, given)
        index, response = _last_response(ctx.messages)
        earlier = ctx.messages[:index]
        self.results.show(_successes(earlier) + self.delivered.trimmed(map(_entry, earlier), ctx.run_step))
        reply = reply_id(response.timestamp.timestamp(), _entry(response).calls) if response else ctx.run_id
        saved, unsaved = self.results.saved, self.results.unsaved

        async def run(arguments: dict[str, Any]) -> Any:
            if definition:
                arguments = with_context(definition, arguments)
            elif arguments == call.arguments:
                arguments = tool_args
            else:  # A person has edited them.
                try:
                    arguments = tool.args_validator.validate_python(arguments, context=ctx.validation_context)
                except ValidationError as error:
                    raise ToolError(f"The arguments are invalid, so the call was not run. {error}") from error
            return await self.wrapped.call_tool(name, arguments, ctx, tool)

        await self._pass_on_answer(scope, ctx, response)
        try:
            request = HostCall(scope, name, call.arguments, call.id, reply, saved, definition, unsaved=unsaved)
            history = list(map(_entry, ctx.messages[: index + 1]))
            sent = (response.metadata or {}).get(_SENT) if response else None
            held = visible(history, call.id, self.host.identity_of(request), sent)
            answer = await self.host.run(replace(request, visible=held), run)
        except (Held, OutcomeUnknown, ToolError) as error:
            if isinstance(error, Held) and response and _can_pause(ctx):
                asked = _asked(response) | {call.id: error.pending.id}
                response.metadata = (response.metadata or {}) | {_ASKED: asked}
                raise ApprovalRequired(shared.question(error.pending, call._replace(arguments=shown(given)))) from None
            answer = shared.not_run(error)
        if isinstance(answer, RecordedResult) and answer.is_error:
            raise ToolFailed(answer.text)
        self.delivered.since.add((ctx.run_step, call.id))
        return _decode(answer) if isinstance(answer, RecordedResult) else answer

    async def _pass_on_answer(self, scope: str, ctx: RunContext[Any], response: ModelResponse | None) -> None:
        """An approval answers only the question that was shown. It may be for the tool's own, or be a replay."""
        if not ctx.tool_call_approved:
            return
        given = ctx.tool_call_metadata if isinstance(ctx.tool_call_metadata, Mapping) else {}
        if pending_id := given.get("id") if "outlast" in given else _asked(response).get(ctx.tool_call_id or ""):
            await shared.pass_on(
                self.host, scope, pending_id, *shared.read_answer(given if "decision" in given else True)
            )


def _unwrap(error: BaseException) -> BaseException:
    error = shared.behind_signal(error, _SIGNALS, ("pydantic_ai",))
    is_error_result = (type(error).__module__, type(error).__name__) == ("fastmcp.exceptions", "ToolError")
    return ToolFailed(str(error)) if is_error_result else error


def _asked(response: ModelResponse | None) -> dict[str, str]:
    return dict((response.metadata or {}).get(_ASKED, {})) if response else {}


def _scope(ctx: RunContext[Any]) -> str:
    if not ctx.conversation_id or ctx.conversation_id == _MADE_UP:
        raise shared.missing_scope("conversation_id", 'agent.run(prompt, conversation_id="ticket-7")')
    return ctx.conversation_id


@cache
def _check_internals() -> None:
    def finds_definition() -> bool:
        """Otherwise a `@tool` function would run without its options."""

        @tool_decorator
        def probe() -> None:
            """Does nothing."""

        ctx = RunContext(deps=None, model=TestModel(), usage=RunUsage())
        combined = CombinedToolset([FunctionToolset([probe])])
        return _definition(blocking(combined.get_tools(ctx))["probe"]) is probe

    probes = {
        "RunContext._output_submitter": lambda: "_output_submitter" in RunContext.__dataclass_fields__,
        "_handles_deferred_tool_calls": lambda: hasattr(AbstractCapability, "_handles_deferred_tool_calls"),
        "ToolsetTool.call_func": finds_definition,
    }
    require("pydantic-ai-slim", probes)


def _can_pause(ctx: RunContext[Any]) -> bool:
    """A run may have other output types than its agent, and no public attribute has them."""
    submitter: Any = ctx._output_submitter
    if submitter and submitter.ctx.deps.output_schema.allows_deferred_tools:
        return True
    return bool(ctx.root_capability and ctx.root_capability._handles_deferred_tool_calls(ctx))


def _definition(tool: Any) -> AnyTool | None:
    """The `@tool` function behind a toolset's tool, if it is one."""
    while hasattr(tool, "source_tool"):
        tool = tool.source_tool
    schema = getattr(getattr(tool, "call_func", None), "__self__", None)
    found = getattr(schema, "function", None)
    return found if isinstance(found, Tool) else None


def _encode(result: Any) -> Any:
    if isinstance(result, str):
        return result
    return {_TAG: _TOOL_RETURN.dump_json(result if isinstance(result, ToolReturn) else ToolReturn(result)).decode()}


def _decode(recorded: RecordedResult) -> ToolReturn[Any]:
    if isinstance(recorded.value, dict) and _TAG in recorded.value:
        return _TOOL_RETURN.validate_json(recorded.value[_TAG])
    return ToolReturn(recorded.value)


def _entry(message: ModelMessage) -> HostMessage:
    if isinstance(message, ModelResponse):
        return HostMessage([CallRef(call.tool_call_id, call.tool_name, call.args) for call in message.tool_calls])
    answers = [id for part in message.parts if (id := getattr(part, "tool_call_id", None))]
    return HostMessage(answers=answers, successes=_successes([message]))


def _unanswered(messages: list[ModelMessage]) -> dict[int, list[CallRef]]:
    return dangling(map(_entry, messages))


def _last_response(messages: list[ModelMessage]) -> tuple[int, ModelResponse | None]:
    responses = (
        (index, each) for index, each in reversed(list(enumerate(messages))) if isinstance(each, ModelResponse)
    )
    return next(responses, (len(messages), None))


def _returns(messages: Iterable[ModelMessage]) -> list[ToolReturnPart]:
    return [part for message in messages for part in message.parts if isinstance(part, ToolReturnPart)]


def _successes(messages: Iterable[ModelMessage]) -> list[str]:
    return [part.tool_call_id for part in _returns(messages) if part.outcome == "success"]


def _placeholder(call: CallRef) -> ToolReturnPart:
    return ToolReturnPart(call.tool, "", call.id, metadata={SYNTHESIZED_TOOL_RETURN_METADATA_KEY: True})


def _is_placeholder(part: object) -> bool:
    """Pydantic AI puts these in the place of missing results. They do not say what became of the call."""
    metadata = getattr(part, "metadata", None)
    return isinstance(metadata, dict) and SYNTHESIZED_TOOL_RETURN_METADATA_KEY in metadata
