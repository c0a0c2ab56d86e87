"""The private names of the SDK that the plug-in needs, and a check that they still work."""

import contextvars
import copy
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from agents import Agent, FunctionTool, RunContextWrapper, ToolOriginType, function_tool, handoff
from agents.tool import (
    _DEFAULT_FAILURE_HANDLED_ATTR,
    get_function_tool_origin,
    maybe_invoke_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext

from outlast.guard.host import blocking
from outlast.integrations.versions import require, unknown_host


def run_key(context: RunContextWrapper[Any]) -> int:
    """The SDK gives each hook and tool a context object of its own. All those of one run share its approvals."""
    return id(context._approvals)


def neighbours(agent: Agent[Any]) -> list[Agent[Any]]:
    """The agents that it hands off to, or uses as tools."""
    targets = [each if isinstance(each, Agent) else each._agent_ref and each._agent_ref() for each in agent.handoffs]
    others = (*targets, *(tool._agent_instance for tool in agent.tools if isinstance(tool, FunctionTool)))
    return [other for other in others if isinstance(other, Agent)]


def server_of(tool: FunctionTool) -> Any:
    """The MCP server that the tool calls, if any."""
    if not ((origin := get_function_tool_origin(tool)) and origin.type == ToolOriginType.MCP):
        return None
    if (reference := tool._mcp_server_ref) is None:
        raise unknown_host("openai-agents", "FunctionTool._mcp_server_ref")
    return reference()


def showing_errors(tool: FunctionTool, show: Callable[[Exception], None]) -> FunctionTool:
    """The SDK turns a tool's exception into an ordinary output. This copy first shows it."""

    async def handle(context: RunContextWrapper[Any], error: Exception) -> Any:
        show(error)
        return await maybe_invoke_function_tool_failure_error_function(function_tool=tool, context=context, error=error)

    return set_function_tool_failure_error_function(copy.copy(tool), handle)


def waive_output_schema(context: ToolContext[Any]) -> None:
    """Have the SDK send this call's output as it sends its own error messages. It would otherwise end the run."""
    setattr(context, _DEFAULT_FAILURE_HANDLED_ATTR, True)


@cache
def check() -> None:
    target: Agent[Any] = Agent("target")
    context = ToolContext(None, tool_name="probe", tool_call_id="probe", tool_arguments="")

    def shows_errors() -> bool:
        @function_tool(failure_error_function=None)
        async def probe() -> None:
            raise TimeoutError

        shown: list[Exception] = []
        invoke: Any = showing_errors(probe, shown.append).on_invoke_tool
        with suppress(TimeoutError):
            contextvars.Context().run(blocking, invoke(context, ""))
        return bool(shown)

    probes = {
        "Handoff._agent_ref": lambda: neighbours(Agent("first", handoffs=[handoff(target)])),
        "FunctionTool._agent_instance": lambda: neighbours(Agent("first", tools=[target.as_tool("target", "")])),
        "FunctionTool._mcp_server_ref": lambda: "_mcp_server_ref" in FunctionTool.__dataclass_fields__,
        "RunContextWrapper._approvals": lambda: run_key(context),
        "set_function_tool_failure_error_function": shows_errors,
    }
    require("openai-agents", probes)
