"""Which earlier calls of a scope a new one may repeat.

A running call and an unseen result pass through the gate as a doubt does, since the host knows neither outcome.
"""

from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

from msgspec.structs import replace

from outlast import events as ev
from outlast.core.calls.facts import Facts
from outlast.core.calls.gate import Gate, Match
from outlast.core.operations.doubts import ANY_TOOL, doubt_about
from outlast.core.operations.operation import Doubt, Operation
from outlast.core.state.guarded import GuardedCall, GuardedCalls
from outlast.runtime.guarded.requests import is_validated_by_host
from outlast.toolsets.tool import AnyTool


def matches(
    tool: AnyTool,
    call: GuardedCall,
    validated: dict[str, Any],
    others: list[Operation],
    calls: GuardedCalls,
    facts: Facts,
) -> Iterator[Match]:
    """Those of `others` that `call` may repeat, the closest first."""
    gate, alike = Gate(tool), {}
    doubts = [_as_doubt(other, facts.session_id) for other in others]
    doubts += (doubt for doubt in facts.shared.open_doubts() if doubt.id not in calls.calls)
    for earlier in doubts:
        if earlier and earlier.event.tool in (*tool.names, ANY_TOOL):
            gate.add(earlier, "same", _validated(tool, earlier.event.arguments))
            if _may_share_identity(tool, earlier.event.arguments, validated):
                alike[earlier.id] = Match(earlier, "same", "identity")
    for match in gate.matches(call.operation.arguments, validated) if doubts else ():
        other_call = calls.calls.get(match.doubt.id)
        if match.by == "name" and other_call:
            # Without a history, nothing suggests that a running call with other arguments has been lost.
            side_by_side = other_call.operation.under_way and not (other_call.awaited and call.awaited)
            if side_by_side or other_call.reviewed:
                continue
        alike.pop(match.doubt.id, None)
        yield match
    yield from alike.values()


def _as_doubt(other: Operation, session_id: str) -> Doubt | None:
    if other.started and other.started.read_only:
        return None
    if not ((found := other.success) or other.under_way):
        return other.doubt
    doubt = other.doubt or Doubt(doubt_about(other, session_id, "", "the host has not seen its result"), 0)
    resolution = ev.Resolved(other.id, True, "retry", found.content, form=found.form) if found else None
    return replace(doubt, resolution=resolution)


def _validated(tool: AnyTool, arguments: dict[str, Any]) -> dict[str, Any] | None:
    try:
        return tool.validate(arguments)
    except Exception:  # A deploy has changed the schema.
        return None


def _may_share_identity(tool: AnyTool, first: dict[str, Any], second: dict[str, Any]) -> bool:
    """The gate compares validated arguments. Of a host's own tool, it has only those that the model wrote."""
    if not (tool.identity and is_validated_by_host(tool)):
        return False
    return all(_may_be_equal(first.get(name), second.get(name)) for name in tool.identity)


def _may_be_equal(first: Any, second: Any) -> bool:
    """Whether a host's validation could make one value of these two, as it does of 7 and "7".

    None also stands for a value that was left out. The host may put any default in its place.
    """
    if first is None or second is None:
        return True
    if isinstance(first, dict) and isinstance(second, dict):
        return all(_may_be_equal(first[key], second[key]) for key in first.keys() & second.keys())
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_may_be_equal, first, second))
    with suppress(ValueError, TypeError, ArithmeticError):
        if Decimal(str(first)) == Decimal(str(second)):
            return True
    return bool(first == second) or str(first).strip().casefold() == str(second).strip().casefold()
