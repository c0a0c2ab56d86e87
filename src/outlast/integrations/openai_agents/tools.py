"""A guarded copy of a `FunctionTool`."""

import copy
import json
from contextvars import ContextVar
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from agents import AgentBase, FunctionTool, RunContextWrapper, default_tool_error_function
from agents.agent_tool_state import get_agent_tool_state_scope, peek_agent_tool_run_result
from agents.run_internal.tool_execution import function_needs_approval
from agents.tool import ValidToolOutputPydanticModels, ValidToolOutputPydanticModelsTypeAdapter
from agents.tool_context import ToolContext

from outlast.errors import OutcomeUnknown, ToolError, UsageError
from outlast.guard import Held
from outlast.guard.host import Host, HostCall, RecordedResult
from outlast.integrations.openai_agents import runs
from outlast.integrations.shared import functions_of, not_run, pass_on, with_context
from outlast.toolsets.json_forms import to_json
from outlast.toolsets.outcomes import HostErrors
from outlast.toolsets.tool import AnyTool

NO_RESULT = "[Outlast] "
"""The SDK's history does not mark errors. So this starts each text that stands in for a result."""
_TAG = "openai_agents_outputs"


def _unwrap(error: BaseException) -> BaseException:
    """The SDK checks a call's arguments inside the tool. A refusal comes before any code of the user's."""
    functions = [name for name in functions_of(error) if not name.startswith("outlast.")]
    never_ran = all(name.startswith("agents.") and not name.startswith("agents.run") for name in functions)
    is_refusal = str(error).startswith("Invalid JSON input for tool") or any(
        name.endswith("._validate_required_parameters") for name in functions
    )
    return ToolError(str(error)) if never_ran and is_refusal else error


HOST_ERRORS = HostErrors(unwrap=_unwrap)


class SubAgentPaused(Exception):
    """An agent that runs as a tool has stopped for an approval. The SDK will make the call again."""


@dataclass
class HandlerOutcome:
    output: Any = None
    error: BaseException | None = None
    """What the tool raised, if the SDK has made `output` of it."""
    has_schema: bool = False

    def failure(self) -> BaseException | None:
        return self.error

    def encode(self) -> Any:
        """A value that the model will read just as it read the output."""
        parts = self.output if isinstance(self.output, list | tuple) else [self.output]
        if any(isinstance(part, ValidToolOutputPydanticModels) for part in parts):
            return {_TAG: json.loads(to_json(self.output))}
        if self.has_schema or _is_json(self.output):
            return self.output
        return str(self.output)


def _is_json(value: Any) -> bool:
    try:
        return repr(json.loads(json.dumps(value, allow_nan=False))) == repr(value)
    except (TypeError, ValueError):
        return False


def decode(recorded: RecordedResult) -> Any:
    if recorded.is_error:
        return NO_RESULT + recorded.text
    if not (isinstance(recorded.value, dict) and _TAG in recorded.value):
        return recorded.value
    stored, parse = recorded.value[_TAG], ValidToolOutputPydanticModelsTypeAdapter.validate_python
    return list(map(parse, stored)) if isinstance(stored, list) else parse(stored)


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


_attempt: ContextVar[HandlerOutcome] = ContextVar("attempt")


def guarded(tool: FunctionTool, agent: AgentBase[Any], host: Host) -> FunctionTool:
    calls, outer = _Calls(tool, agent, host), copy.copy(tool)
    outer.on_invoke_tool, outer.needs_approval = calls.invoke, calls.needs_approval
    return outer


class _Calls:
    def __init__(self, tool: FunctionTool, agent: AgentBase[Any], host: Host) -> None:
        self._tool, self._agent, self._host = _showing_errors(tool), agent, host
        self._definition = tool.definition if isinstance(tool, OutlastTool) else None

    def _request(self, scope: str, call_id: str, arguments: dict[str, Any], note: runs.Note) -> HostCall:
        seen = None if note.reply is None else note.saved
        name = self._tool.qualified_name
        return HostCall(scope, name, arguments, call_id, note.reply, seen, self._definition, unsaved=note.unsaved)

    async def needs_approval(self, context: RunContextWrapper[Any], arguments: dict[str, Any], call_id: str) -> bool:
        run = runs.run_of(context)
        note = runs.Note(run.reply, run.results.saved, run.results.unsaved, None)
        pending = await self._host.check(self._request(run.scope, call_id, arguments, note))
        if not pending:
            call: Any = SimpleNamespace(arguments=json.dumps(arguments), call_id=call_id)
            if (await function_needs_approval(self._tool, context, call)).outcome == "invoke":
                return False
        # The earlier results are on record as seen. They still matter only if a model has reused this id.
        note = note._replace(
            saved=[id for id in note.saved if id == call_id], pending_id=pending.id if pending else None
        )
        runs.keep_note(context, self._agent, call_id, note)
        return True

    async def invoke(self, context: ToolContext[Any], input: str) -> Any:
        run, call_id = runs.run_of(context), context.tool_call_id
        try:
            given = json.loads(input or "{}")
        except ValueError:
            given = None
        if not isinstance(given, dict):
            return f"{NO_RESULT}The call was not run, because its arguments are no JSON object."
        note = runs.Note(run.reply, run.results.saved, run.results.unsaved, None)
        if run.position is None and (kept := runs.read_note(context, call_id)):
            note = kept
            run.results.show(note.unsaved)
            if note.pending_id:  # Only an approval resumes a paused call.
                await pass_on(self._host, run.scope, note.pending_id, True)

        async def run_tool(arguments: dict[str, Any]) -> HandlerOutcome:
            return await self._attempt(context, input if arguments == given else json.dumps(arguments))

        handler: Any = self._function(self._definition, context) if self._definition else run_tool
        is_async = self._definition is None or self._definition.is_async
        try:
            answer = await self._host.run(self._request(run.scope, call_id, given, note), handler, is_async=is_async)
        except SubAgentPaused as paused:
            runs.keep_note(context, self._agent, call_id, note._replace(pending_id=None))
            return paused.args[0]
        except (Held, OutcomeUnknown, ToolError) as error:  # The SDK pauses only before a call, and only once for it.
            answer = not_run(error)
        if isinstance(answer, HandlerOutcome) and isinstance(answer.error, ToolError):
            answer = not_run(answer.error)
        if not (answer.is_error if isinstance(answer, RecordedResult) else answer.error):
            run.results.unsaved = [*run.results.unsaved, call_id]
        return decode(answer) if isinstance(answer, RecordedResult) else answer.output

    async def _attempt(self, context: ToolContext[Any], input: str) -> HandlerOutcome:
        attempt = HandlerOutcome(has_schema=self._tool.output_json_schema is not None)
        token = _attempt.set(attempt)
        try:
            attempt.output = await self._tool.on_invoke_tool(context, input)
        finally:
            _attempt.reset(token)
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


def _showing_errors(tool: FunctionTool) -> FunctionTool:
    """The SDK turns a tool's exception into an ordinary output. This copy first shows it to the attempt."""
    tool = copy.copy(tool)
    invoker: Any = tool.on_invoke_tool
    if report := getattr(invoker, "_on_handled_error", None):

        def show(tool: FunctionTool, error: Exception, *details: Any) -> None:
            _attempt.get().error = error
            report(tool, error, *details)

        invoker._on_handled_error = show
    return tool
