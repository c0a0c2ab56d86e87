"""Synthetic results for calls that have no real one. Each claims only what the journal proves."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, get_args

from outlast.errors import UsageError
from outlast.events import CallResult, Outcome, ReconciliationReason
from outlast.messages import Call, ToolCall


@dataclass(frozen=True)
class ToolResult:
    """The result of one call, for use in an agent loop of your own."""

    call_id: str
    success: bool
    output: Any = None
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class SyntheticToolResult(ToolResult):
    """A stand-in for a missing result. Its `instruction` tells the model what to do next."""

    reason: ReconciliationReason
    outcome: Outcome = "not_started"
    instruction: str | None = None
    synthetic: bool = True


_CAUSES: dict[ReconciliationReason, str] = {
    "loop-exit-with-tool-use": "the turn ended first",
    "malformed-stop-reason": "the reply was malformed",
    "exception-before-results": "the run was interrupted",
    "unknown": "none was found in the history",
}


def detect_unresolved_tool_calls(tool_calls: Iterable[ToolCall], results: Iterable[ToolResult]) -> list[ToolCall]:
    """The calls that have no result, in their original order."""
    answered = {result.call_id for result in results}
    return [call for call in tool_calls if call.id not in answered]


def build_synthetic_result(
    call: ToolCall, reason: ReconciliationReason, outcome: Outcome = "not_started"
) -> SyntheticToolResult:
    """A failed result that tells the model whether the call never began, or may have taken effect."""
    if reason not in _CAUSES or outcome not in get_args(Outcome):
        raise UsageError(f"The reason must be one of {list(_CAUSES)}, and the outcome one of {get_args(Outcome)}.")
    error = f"[{outcome}] The call to {call.name} has no result: {_CAUSES[reason]}. "
    if outcome == "unknown":
        error += "It may have taken effect."
        instruction = (
            "Since it may have taken effect, report it neither as done nor as failed, and do not simply repeat it. "
            "Check its state if you can, or tell the user that the outcome is unknown."
        )
    else:
        error += "It did not run."
        instruction = "Make the call again if it is still needed."
    return SyntheticToolResult(call.id, False, error=error, reason=reason, outcome=outcome, instruction=instruction)


def synthetic_result(call: Call, reason: ReconciliationReason, outcome: Outcome, cause: str = "") -> CallResult:
    """A synthetic result as a journal event. `cause` says what interrupted the call."""
    made = build_synthetic_result(ToolCall(call.label, call.name, call.arguments), reason, outcome)
    text = " ".join(filter(None, (made.error, cause and f"Cause: {cause}.", made.instruction)))
    return CallResult(call.id, call.name, text, is_error=True, outcome=outcome, reason=reason)
