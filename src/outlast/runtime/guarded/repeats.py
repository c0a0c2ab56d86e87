"""Which earlier calls of a scope a new one may repeat.

A running call and an unseen result pass through the gate as a doubt does, since the host knows neither outcome.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

from outlast import events as ev
from outlast.core.calls.gate import Gate, Match
from outlast.core.operations.doubts import ANY_TOOL, doubt_about
from outlast.core.operations.operation import Operation
from outlast.core.state.guarded import GuardedCall, GuardedCalls, success, under_way
from outlast.runtime.guarded.requests import is_validated_by_host
from outlast.toolsets.tool import AnyTool


def matches(
    tool: AnyTool,
    call: GuardedCall,
    validated: dict[str, Any],
    others: list[Operation],
    calls: GuardedCalls,
    session_id: str,
) -> Iterator[Match]:
    """Those of `others` that `call` may repeat, the closest first."""
    gate, alike = Gate(tool), {}
    for other in others:
        if other.tool in (*tool.names, ANY_TOOL) and (earlier := _as_doubt(other, session_id)) and earlier.doubt:
            gate.add(earlier, earlier.doubt, "same", _validated(tool, earlier.arguments))
            if _may_share_identity(tool, earlier.arguments, validated):
                alike[earlier.id] = Match(earlier, earlier.doubt, "same", "identity")
    for match in gate.matches(call.operation.arguments, validated) if others else ():
        other_call = calls.calls.get(match.operation.id)
        if match.by == "name" and other_call:
            # Without a history, nothing suggests that a running call with other arguments has been lost.
            side_by_side = under_way(match.operation) and not (other_call.awaited and call.awaited)
            if side_by_side or other_call.reviewed:
                continue
        alike.pop(match.operation.id, None)
        yield match
    yield from alike.values()


def _as_doubt(other: Operation, session_id: str) -> Operation | None:
    if other.started and other.started.read_only:
        return None
    if not ((found := success(other)) or under_way(other)):
        return other
    doubt = other.doubt or doubt_about(other, session_id, "", "the host has not seen its result")
    resolution = ev.Resolved(other.id, True, "retry", found.content, form=found.form) if found else None
    return dataclasses.replace(other, doubt=doubt, resolution=resolution)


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
