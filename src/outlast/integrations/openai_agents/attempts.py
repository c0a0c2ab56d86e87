"""Learning how one attempt ended. The SDK turns errors into outputs, and its MCP servers send a call again."""

import json
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

from agents import UserError
from agents.tool import ValidToolOutputPydanticModels

from outlast.errors import ToolError
from outlast.integrations.shared import functions_of
from outlast.toolsets.json_forms import to_json
from outlast.toolsets.outcomes import HostErrors, ToolFailed

TAG = "openai_agents_outputs"


def _unwrap(error: BaseException) -> BaseException:
    """The SDK checks a call's arguments inside the tool. A refusal comes before any code of the user's."""
    functions = [name for name in functions_of(error) if not name.startswith("outlast.")]
    never_ran = all(name.startswith("agents.") and not name.startswith("agents.run") for name in functions)
    is_refusal = str(error).startswith("Invalid JSON input for tool") or (
        isinstance(error, UserError) and "': missing required parameters: " in str(error)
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
    server: Any = None
    """The MCP server whose tool it is."""
    may_resend: bool = False

    def failure(self) -> BaseException | None:
        return self.error

    def encode(self) -> Any:
        """A value that the model will read just as it read the output."""
        parts = self.output if isinstance(self.output, list | tuple) else [self.output]
        if any(isinstance(part, ValidToolOutputPydanticModels) for part in parts):
            return {TAG: json.loads(to_json(self.output))}
        if self.has_schema or _is_json(self.output):
            return self.output
        return str(self.output)


def _is_json(value: Any) -> bool:
    try:
        return repr(json.loads(json.dumps(value, allow_nan=False))) == repr(value)
    except (TypeError, ValueError):
        return False


current: ContextVar[HandlerOutcome | None] = ContextVar("attempt", default=None)


def note_error(error: BaseException) -> None:
    if attempt := current.get():
        attempt.error = error


def watch_server(server: Any) -> None:
    """Give an MCP server a subclass, which differs only during a guarded call of one of that server's tools."""
    if not hasattr(server, "outlast_base"):
        server.__class__ = _watched(server.__class__)


@cache
def _watched(kind: Any) -> Any:
    def attempt_at(server: object) -> HandlerOutcome | None:
        return attempt if (attempt := current.get()) and attempt.server is server else None

    async def call_tool(self: Any, *arguments: Any, **options: Any) -> Any:
        result = await kind.call_tool(self, *arguments, **options)
        if attempt_at(self) and result.is_error:
            note_error(ToolFailed("\n".join(part.text for part in result.content if part.type == "text")))
        return result

    def get_retries(self: Any) -> Any:
        attempt = attempt_at(self)
        return 0 if attempt and not attempt.may_resend else vars(self).get("max_retry_attempts", 0)

    def set_retries(self: Any, value: int) -> None:
        vars(self)["max_retry_attempts"] = value

    members = {"outlast_base": kind, "call_tool": call_tool, "max_retry_attempts": property(get_retries, set_retries)}
    return type(kind.__name__, (kind,), members)
