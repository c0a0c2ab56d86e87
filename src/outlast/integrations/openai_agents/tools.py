"""A guarded copy of a `FunctionTool`."""

import copy
import json
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from agents import AgentBase, FunctionTool, RunContextWrapper, ToolApprovalItem, default_tool_error_function
from agents.agent_tool_state import get_agent_tool_state_scope, peek_agent_tool_run_result
from agents.run_internal.tool_execution import function_needs_approval
from agents.tool import ValidToolOutputPydanticModelsTypeAdapter
from agents.tool_context import ToolContext
from agents.util._approvals import parse_function_tool_arguments
from openai.types.responses import ResponseFunctionToolCall

from outlast.errors import OutcomeUnknown, ToolError, UsageError
from outlast.guard import Held
from outlast.guard.host import Host, HostCall, RecordedResult
from outlast.integrations.history import CallRef, parsed, visible
from outlast.integrations.openai_agents import attempts, internals, runs
from outlast.integrations.openai_agents.attempts import TAG, HandlerOutcome, SubAgentPaused
from outlast.integrations.shared import not_run, pass_on
from outlast.runtime.guarded.caller import with_context
from outlast.toolsets.tool import AnyTool

NO_RESULT = "[Outlast] "
"""The SDK's history does not mark errors. So this starts each text that stands in for a result."""


def decode(recorded: RecordedResult) -> Any:
    if recorded.is_error:
        return NO_RESULT + recorded.text
    if not (isinstance(recorded.value, dict) and TAG in recorded.value):
        return recorded.value
    stored, parse = recorded.value[TAG], ValidToolOutputPydanticModelsTypeAdapter.validate_python
    return list(map(parse, stored)) if isinstance(stored, list) else parse(stored)


def _is_prose(output: Any) -> bool:
    """Such as a notice, or what a person says has happened. No output schema takes it."""
    try:
        json.loads(output)
    except (TypeError, ValueError):
        return isinstance(output, str)
    return False


@dataclass
class OutlastTool(FunctionTool):
    """A `@tool` function, as the SDK wants its tools."""

    definition: AnyTool | None = None

    @classmethod
    def of(cls, tool: AnyTool) -> "OutlastTool":
        async def unguarded(context: ToolContext[Any], input: str) -> None:
            raise UsageError(f"The tool {tool.name!r} runs only in an agent that guard_agent has guarded.")

        schema = tool.parameters.schema
        return cls(tool.name, tool.description, schema, unguarded, strict_json_schema=False, definition=tool)


class GuardedTool:
    """`outer` is what the SDK gets."""

    def __init__(self, tool: FunctionTool, agent: AgentBase[Any], host: Host) -> None:
        host.check_arguments(tool.qualified_name, lambda: tool.params_json_schema)
        self._tool, self._agent, self._host = internals.showing_errors(tool, attempts.note_error), agent, host
        self._definition = tool.definition if isinstance(tool, OutlastTool) else None
        self._server = internals.server_of(tool)
        if self._server:
            attempts.watch_server(self._server)
        self.outer = copy.copy(tool)
        self.outer.on_invoke_tool, self.outer.needs_approval = self.invoke, self.needs_approval

    def _note(self, run: runs.HostRun, call_id: str) -> runs.Note:
        identity = self._host.identity_of(
            HostCall(run.scope, self._tool.qualified_name, {}, definition=self._definition)
        )
        held = visible(run.exchange, call_id, identity)
        return runs.Note(run.reply, run.results.saved, run.results.unsaved, None, None if held is None else list(held))

    def _request(self, scope: str, call_id: str, arguments: dict[str, Any], note: runs.Note) -> HostCall:
        name, seen = self._tool.qualified_name, None if note.reply is None else note.saved
        return HostCall(scope, name, arguments, call_id, note.reply, seen, self._definition, note.unsaved, note.visible)

    async def needs_approval(self, context: RunContextWrapper[Any], arguments: dict[str, Any], call_id: str) -> bool:
        return await self._pauses(context, CallRef(call_id, self._tool.name, json.dumps(arguments)))

    async def admit(self, context: RunContextWrapper[Any], call: ResponseFunctionToolCall) -> None:
        """The SDK does not ask `needs_approval` about empty or malformed arguments. It pauses, unless told not to."""
        if parse_function_tool_arguments(call.arguments) is not None:
            return
        if not await self._pauses(context, CallRef(call.call_id, call.name, call.arguments)):
            owner: Any = self._agent
            context.approve_tool(ToolApprovalItem(owner, call))

    async def _pauses(self, context: RunContextWrapper[Any], call: CallRef) -> bool:
        run, arguments = runs.run_of(context), parsed(call.arguments)
        note = self._note(run, call.id)
        pending = await self._host.check(self._request(run.scope, call.id, arguments, note))
        if not pending:
            asked: Any = SimpleNamespace(arguments=call.arguments, call_id=call.id)
            if (await function_needs_approval(self._tool, context, asked)).outcome == "invoke":
                return False
        # The earlier results are on record as seen. They still matter only if a model has reused this id.
        note = note._replace(
            saved=[id for id in note.saved if id == call.id], pending_id=pending.id if pending else None
        )
        runs.keep_note(context, self._agent, call.id, note)
        return True

    async def invoke(self, context: ToolContext[Any], input: str) -> Any:
        run, call_id, given = runs.run_of(context), context.tool_call_id, parsed(input)
        note = self._note(run, call_id)
        if run.reply is None and (kept := runs.read_note(context, call_id)):
            note = kept
            run.results.show(note.unsaved)
            if note.pending_id:  # Only an approval resumes a paused call.
                await pass_on(self._host, run.scope, note.pending_id, True)
        request = self._request(run.scope, call_id, given, note)

        async def run_tool(arguments: dict[str, Any]) -> HandlerOutcome:
            may_resend = not self._host.leaves_doubt(request, TimeoutError())
            return await self._attempt(context, input if arguments == given else json.dumps(arguments), may_resend)

        handler: Any = self._function(self._definition, context) if self._definition else run_tool
        is_async = self._definition is None or self._definition.is_async
        try:
            answer = await self._host.run(request, handler, is_async=is_async)
        except SubAgentPaused as paused:
            runs.keep_note(context, self._agent, call_id, note._replace(pending_id=None))
            return paused.args[0]
        except (Held, OutcomeUnknown, ToolError) as error:  # The SDK pauses only before a call, and only once for it.
            answer = not_run(error)
        if isinstance(answer, HandlerOutcome) and isinstance(answer.error, ToolError):
            answer = not_run(answer.error)
        if not (answer.is_error if isinstance(answer, RecordedResult) else answer.error):
            run.results.unsaved = [*run.results.unsaved, call_id]
        if not isinstance(answer, RecordedResult):
            return answer.output
        if _is_prose(output := decode(answer)):
            internals.waive_output_schema(context)
        return output

    async def _attempt(self, context: ToolContext[Any], input: str, may_resend: bool) -> HandlerOutcome:
        has_schema = self._tool.output_json_schema is not None
        attempt = HandlerOutcome(has_schema=has_schema, server=self._server, may_resend=may_resend)
        token = attempts.current.set(attempt)
        try:
            attempt.output = await self._tool.on_invoke_tool(context, input)
        finally:
            attempts.current.reset(token)
        scope = get_agent_tool_state_scope(context)
        nested = context.tool_call and peek_agent_tool_run_result(context.tool_call, scope_id=scope)
        if getattr(nested, "interruptions", None):
            raise SubAgentPaused(attempt.output)
        return attempt

    @staticmethod
    def _function(tool: AnyTool, context: ToolContext[Any]) -> Any:
        """The handler for a `@tool` function. Its errors become text for the model, as those of the SDK's tools do."""

        def failed(error: Exception) -> HandlerOutcome:
            text = not_run(error).text if isinstance(error, OutcomeUnknown) else None
            return HandlerOutcome(text or default_tool_error_function(context, error), error)

        def run(arguments: dict[str, Any]) -> HandlerOutcome:
            try:
                return HandlerOutcome(tool.function(**with_context(tool, arguments)))
            except Exception as error:
                return failed(error)

        async def run_async(arguments: dict[str, Any]) -> HandlerOutcome:
            try:
                return HandlerOutcome(await tool.function(**with_context(tool, arguments)))
            except Exception as error:
                return failed(error)

        return run_async if tool.is_async else run
