"""The fold of a guard's scope: which of its calls a new one may repeat.

A call matters while it is open or in doubt, and once it has a result until its host has seen that result. After that,
no more than a digest of it is kept, so the state stays small however long the journal grows.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from outlast import events as ev
from outlast.core.operations.operation import Inconsistent, Operation
from outlast.core.state.packing import Archive
from outlast.core.text import digest


def under_way(operation: Operation) -> bool:
    """Whether its owner is running it, or is about to verify or retry it."""
    return operation.started is not None and operation.wait is None and operation.result is None


def success(operation: Operation) -> ev.CallResult | ev.Resolved | None:
    """The event that holds its output, if it is known to have worked."""
    return next((each for each in (operation.result, operation.happened) if each and not each.is_error), None)


def replay_key(call_id: str, reply: str | None, tool: str, arguments: dict[str, Any]) -> str:
    return digest(call_id, reply, tool, arguments)[:20]


@dataclass(slots=True, eq=False)
class GuardedCall:
    operation: Operation
    claims: list[ev.Claimed] = field(default_factory=list)
    awaited: dict[str, int] = field(default_factory=dict)
    """The host has seen the result once its history has more results than this under any one of these ids."""
    behind: list[Operation] = field(default_factory=list)
    """The calls that it has waited behind. It is still judged against them after another caller has seen them."""
    reviewed: bool = False
    """Whether a person has seen its result, and let a different call of the same tool run."""

    @property
    def asked(self) -> dict[str, Any]:
        """The arguments as the host gave them, before any edit by a person."""
        return (self.operation.proposal or self.operation).arguments

    @property
    def is_undelivered(self) -> bool:
        """Whether it only keeps a result whose caller was cancelled. No history can show it, since it has no id."""
        return bool(self.claims) and self.claims[-1].call_id is None and self.claims[-1].shown is not None

    def shows_in(self, history: Counter[str]) -> bool:
        """Whether its result is among those that have these call ids."""
        return bool(self.operation.result) and any(history[id] > before for id, before in self.awaited.items())

    def is_sibling(self, call_id: str | None, reply: str | None, arguments: dict[str, Any]) -> bool:
        """Whether a model asked for this call and that one side by side, and so meant both."""
        ids = [claim.call_id for claim in self.claims if reply is not None and claim.reply == reply]
        return bool(ids) and (call_id not in ids or arguments != self.asked)


@dataclass(slots=True, eq=False)
class GuardedCalls:
    calls: dict[str, GuardedCall] = field(default_factory=dict)
    """The calls that still matter, oldest first."""
    replays: Archive[int] = field(default_factory=Archive)
    """By `replay_key`, the `seq` of the result that the same request gets again."""

    def apply(self, event: ev.Event, open: Mapping[str, Operation], doubts: Mapping[str, Operation]) -> None:
        """This follows the rest of the fold, which has already moved the event's operation."""
        match event:
            case ev.Proposed():
                self.calls[event.call] = GuardedCall(open[event.call])
            case ev.Doubted() if event.call not in self.calls:
                self.calls[event.call] = GuardedCall(doubts[event.call])
            case ev.Claimed():
                self._claimed(self._call(event.call), event)
            case ev.Seen():
                del self.calls[self._call(event.call).operation.id]
            case ev.CallWaiting(doubt=str(earlier)) if earlier in self.calls:
                self._waits_behind(self._call(event.call), earlier)
            case ev.CallStarted():
                self._started(self._call(event.call), event)
            case ev.CallResult():
                self._result(self._call(event.call), event)
            case ev.Resolved() if event.call in self.calls:
                self._resolved(self.calls[event.call], event)

    def _call(self, id: str) -> GuardedCall:
        if (call := self.calls.get(id)) is None:
            raise Inconsistent(f"call {id} is no guarded call that still matters")
        return call

    def _claimed(self, call: GuardedCall, claim: ev.Claimed) -> None:
        if call.claims and claim.reply is not None and claim.reply != call.claims[-1].reply:
            call.behind = []  # The model asks anew, and knows what its history shows by now.
        call.claims.append(claim)
        if claim.call_id is not None and claim.shown is not None:
            for other in self.calls.values():  # The next result under a reused id will be this call's.
                still_missing = other.awaited.get(claim.call_id, -1) >= claim.shown
                if still_missing and all(each.reply != claim.reply for each in other.claims):
                    del other.awaited[claim.call_id]
            call.awaited[claim.call_id] = claim.shown
        if claim.repeats in self.calls:
            self._waits_behind(call, claim.repeats)

    def _waits_behind(self, call: GuardedCall, id: str) -> None:
        if (earlier := self.calls[id].operation) not in call.behind:
            call.behind.append(earlier)

    def _started(self, call: GuardedCall, start: ev.CallStarted) -> None:
        operation = call.operation
        for name, wait in operation.questions.items():
            if wait.kind == "repeat" and name in operation.answers and wait.doubt in self.calls:
                self.calls[wait.doubt].reviewed = True
        call.behind = []
        for other in self._with_key(call) if start.key else ():
            if other.operation.resolution:  # It did not happen, and this call takes its place.
                self._replace(other, call)

    def _with_key(self, call: GuardedCall) -> list[GuardedCall]:
        return [each for each in self.calls.values() if each is not call and each.operation.key == call.operation.key]

    def _replace(self, earlier: GuardedCall, call: GuardedCall) -> None:
        call.claims[:0] = earlier.claims
        call.awaited = earlier.awaited | call.awaited
        del self.calls[earlier.operation.id]

    def _result(self, call: GuardedCall, result: ev.CallResult) -> None:
        operation, call.behind = call.operation, []
        if result.is_error:
            call.awaited = {}  # Whatever the host shows for this call, it is not the output.
            if operation.answers and not operation.started:  # A denial stands when the same request is replayed.
                self._remember(call, [claim for claim in call.claims if claim.shown is None or claim.reply], result)
            may_yet_act = operation.doubt and operation.doubt.left_running and not operation.happened
            if not (operation.unresolved or success(operation) or may_yet_act):
                del self.calls[operation.id]
            return
        if call.claims and (answered_from := self.calls.get(call.claims[-1].repeats or "")) and not operation.started:
            self._replace(answered_from, call)
        self._remember(call, [claim for claim in call.claims if claim.shown is None], result)
        tracked = call.awaited or (call.claims and call.claims[-1].shown is not None)
        if not tracked or (operation.started and operation.started.read_only):
            del self.calls[operation.id]

    def _remember(self, call: GuardedCall, claims: list[ev.Claimed], result: ev.CallResult) -> None:
        for claim in claims:
            if claim.call_id is not None:
                self.replays[replay_key(claim.call_id, claim.reply, call.operation.tool, call.asked)] = result.seq

    def _resolved(self, call: GuardedCall, resolution: ev.Resolved) -> None:
        operation = call.operation
        if operation.result is None and operation.proposal:
            return  # Its owner is still there, and will record its result.
        retries = [each for each in self._with_key(call) if under_way(each.operation)]
        if resolution.by == "retry" and retries:
            self._replace(call, retries[0])
        elif resolution.is_error or (operation.doubt and operation.doubt.kind == "conflict"):
            del self.calls[operation.id]

    # Questions about the state

    def newly_seen(self, seen: Sequence[str]) -> list[ev.Seen]:
        """`seen` has the call id of each result in the host's history."""
        history = Counter(seen)
        return [ev.Seen(id) for id, call in self.calls.items() if call.shows_in(history)]

    def denied(self, call_id: str) -> list[Operation]:
        """The open calls, last asked for under this id, that a person has denied."""
        asked = (call.operation for call in self.calls.values() if call.claims and call.claims[-1].call_id == call_id)
        return [
            operation
            for operation in asked
            if operation.result is None
            and any(isinstance(answer, ev.Decided) and not answer.approved for answer in operation.answers.values())
        ]

    def closing_line(self, waiting: bool, undecided: int) -> ev.InFlightEnd:
        """A running call counts as undecided. If its process is killed, nothing else would put the scope on a list."""
        running = sum(call.operation.may_be_acting for call in self.calls.values())
        detail = f"{running} started, with no result yet" if running else None
        return ev.InFlightEnd("waiting" if waiting else "idle", False, undecided + running, detail)
