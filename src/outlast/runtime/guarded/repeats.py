"""Finding the calls of a scope that a new one may repeat, and what its host has been shown of each."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from typing import Any

from outlast import events as ev
from outlast.core.calls.likeness import LikenessIndex
from outlast.core.calls.repeats import EarlierCall, Likeness, Standing, standing_of
from outlast.core.operations.doubts import ANY_TOOL, MAX_ATTEMPTS
from outlast.core.operations.operation import Doubt, Operation
from outlast.core.state.guarded import NOBODY, Delivery, GuardedCall
from outlast.core.state.matches import match_keys
from outlast.core.tree.state import TreeState
from outlast.runtime import clock
from outlast.runtime.guarded.requests import HostCall, is_validated_by_host
from outlast.runtime.guarded.scopes import calls_of
from outlast.runtime.sessions import processes
from outlast.toolsets.tool import AnyTool

LOST_RESULT_SECONDS = 24 * 3600
"""For this long, a result or a notice whose process has ended counts as lost, if no history shows otherwise."""


class ScopeRepeatFinder:
    """For one request. `around` names the guarded calls whose handlers have made it, and which it cannot repeat."""

    def __init__(self, request: HostCall, tool: AnyTool, around: tuple[str, ...]) -> None:
        self._request, self._tool, self._around = request, tool, around
        self._arrived = clock.now().timestamp()
        self.history = Counter([*(request.seen or ()), *request.unsaved])
        self.lives: dict[str, bool] = {}
        """What the store has said of other processes."""
        self.unasked: str | None = None
        """A process that the store must be asked about before `earlier` can be relied on."""

    def is_known(self, call: GuardedCall) -> bool:
        return call.operation.id in self._around or call.shows_in(self.history)

    def is_sibling(self, call: GuardedCall) -> bool:
        return call.is_sibling(self._request.call_id, self._request.reply, dict(self._request.arguments))

    def earlier(
        self, tree: TreeState, asker: GuardedCall, validated: dict[str, Any], match: str | None, now: datetime
    ) -> list[EarlierCall]:
        """The running calls first, and then the closest."""
        calls = calls_of(tree)
        found = [
            earlier
            for other, likeness in self._alike(tree, asker, validated, match)
            if (earlier := self._describe(other, likeness, calls.calls.get(other.id), asker))
        ]
        found.sort(key=lambda earlier: earlier.standing != "running")
        success = tree.newest_success(keys := match_keys(self._tool.names, asker.operation.fingerprint, match))
        if success and (delivery := calls.deliveries.get(success.call)):
            is_second = (asked_by := self._asked_by()) and calls.has_answered(asked_by, keys)
            shown = not is_second and self._was_shown(delivery, now.timestamp() - success.at)
            found.append(EarlierCall(success.call, "done", "arguments", shown, success=success))
        return found

    def _asked_by(self) -> str | None:
        """An id that the history holds is being reused. One that it lacks may be replayed, with its reply renamed."""
        request = self._request
        if request.call_id is None or request.call_id in self.history:
            return None
        return request.reply if request.seen is None else request.call_id

    def _was_shown(self, delivery: Delivery, age: float) -> bool:
        request = self._request
        has_sibling = any(reply == request.reply and id != request.call_id for reply, id in delivery.askers)
        if delivery.process == NOBODY or has_sibling:
            return False
        if request.visible is not None:
            return delivery.call_id in request.visible
        if request.keeps_trimmed_ids and delivery.seen_as:
            return any(id in self.history for id in delivery.seen_as)
        if delivery.at > self._arrived:
            return False
        return delivery.process is None or age >= LOST_RESULT_SECONDS or self._is_alive(delivery.process)

    def _is_alive(self, process: str) -> bool:
        if process not in processes.current.ids and process not in self.lives:
            self.unasked = process
        return self.lives.get(process, True)

    def _alike(
        self, tree: TreeState, asker: GuardedCall, validated: dict[str, Any], match: str | None
    ) -> Iterator[tuple[Operation | Doubt, Likeness]]:
        calls, tool = calls_of(tree).calls, self._tool
        others: list[Operation | Doubt] = [
            c.operation for c in calls.values() if c is not asker and not self.is_known(c)
        ]
        others += (operation for operation in asker.behind if operation.id not in calls and operation.success)
        others += (doubt for doubt in tree.root.shared.open_doubts() if doubt.id not in calls)
        index: LikenessIndex[Operation | Doubt] = LikenessIndex(tool.identity)
        unvalidated = {}
        for other in others:
            asked, start = (other.event, other.event) if isinstance(other, Doubt) else (other, other.started)
            if asked.tool == ANY_TOOL:
                index.add_for_every_call(other)
            elif asked.tool in tool.names:
                index.add(other, asked.arguments, _validated(tool, asked.arguments), start)
                if _may_share_identity(tool, asked.arguments, validated):
                    unvalidated[other.id] = other
        for other, likeness in index.alike(asker.operation.arguments, validated, match) if others else ():
            unvalidated.pop(other.id, None)
            yield other, likeness
        yield from ((other, "identity") for other in unvalidated.values())

    def _describe(
        self, other: Operation | Doubt, likeness: Likeness, call: GuardedCall | None, asker: GuardedCall
    ) -> EarlierCall | None:
        """A host is told of no resolution, so a call counts as shown only once its result is in the history."""
        operation, doubt = (None, other) if isinstance(other, Doubt) else (other, other.doubt)
        if (standing := self._standing(operation, doubt, likeness)) is None:
            return None
        is_sibling = call is not None and self.is_sibling(call)
        if likeness == "name" and call:
            # Without a history, nothing suggests that a running call with other arguments has been lost.
            side_by_side = standing == "running" and not (call.awaited and asker.awaited)
            if is_sibling or side_by_side or call.reviewed:
                return None
        earlier = EarlierCall(other.id, standing, likeness, doubt=doubt, operation=operation)
        # Its result would pass for this call's own, which is right only if the host has lost that very call.
        result = operation.result if operation else None
        if operation and result and not result.is_error and (is_sibling or likeness == "identity"):
            return earlier._replace(success=ev.Success(other.id, result.ts.timestamp(), operation.seq, result.seq))
        return earlier

    def _standing(self, operation: Operation | None, doubt: Doubt | None, likeness: Likeness) -> Standing | None:
        if operation and operation.started and operation.started.read_only:
            return None
        if operation and (operation.under_way or operation.success):
            return "running" if operation.under_way else "done"
        if doubt is None:
            return None
        retries = self._tool.if_interrupted == doubt.event.policy == "retry" and doubt.event.attempt < MAX_ATTEMPTS
        return standing_of(doubt, retries and likeness == "arguments")


def _validated(tool: AnyTool, arguments: dict[str, Any]) -> dict[str, Any] | None:
    try:
        return tool.validate(arguments)
    except Exception:  # A deploy has changed the schema.
        return None


def _may_share_identity(tool: AnyTool, first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Of a host's own tool, there are only the arguments that the model wrote, and no validated ones."""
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
