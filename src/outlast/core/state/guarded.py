"""The fold of a guard's scope: which of its calls a new one may repeat.

A call matters while it is open or in doubt, and once it has a result until its host has seen that result. After that,
no more than a digest of it is kept, so the state stays small however long the journal grows.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct, field, to_builtins
from msgspec.structs import replace

from outlast import events as ev
from outlast.core.operations.operation import Operation
from outlast.core.operations.phases import Inconsistent
from outlast.core.state.archive import Archive
from outlast.core.state.matches import match_keys
from outlast.core.state.shared import SharedState
from outlast.core.text import digest

NOBODY = ""
"""In place of the process that got a notice, if its caller was cancelled first."""
FOR_GOOD = "*"
"""In place of that process, once it has exited by itself."""


def replay_key(call_id: str, reply: str | None, tool: str, arguments: dict[str, Any]) -> str:
    return digest(call_id, reply, tool, to_builtins(arguments, order="sorted"))[:20]


def _answer_key(asker: str, match_key: str) -> str:
    return digest(asker, match_key)[:20]


class GuardedCall(Struct, eq=False):
    operation: Operation
    claims: list[ev.Claimed] = []
    awaited: dict[str, int] = {}
    """The host has seen the result once its history has more results than this under any one of these ids."""
    behind: list[Operation] = []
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
        """Whether a model asked for this call and that one side by side."""
        ids = [claim.call_id for claim in self.claims if reply is not None and claim.reply == reply]
        return bool(ids) and (call_id not in ids or arguments != self.asked)


class Delivery(Struct, frozen=True, array_like=True):
    """Who was last given a call's result, or a notice about it."""

    process: str | None
    """With no history to show it, it counts as seen while this process lives. If it is None, it counts for good."""
    seq: int
    """Of the result or the notice."""
    at: float
    """When it was given, in seconds since 1970. A call that had arrived by then was made without it."""
    call_id: str | None
    askers: tuple[tuple[str, str | None], ...]
    """The reply and the id of each call that has asked for it. The other calls of those replies cannot have seen it."""
    seen_as: tuple[str, ...] = ()
    """The ids under which a host's history may hold the result, or a notice about it."""


class GuardedCalls(Struct, eq=False):
    calls: dict[str, GuardedCall] = {}
    """The calls that still matter, oldest first."""
    replays: Archive[int] = field(default_factory=lambda: Archive(int))
    """By `replay_key`, the `seq` of the result that the same request gets again."""
    answered: Archive[None] = field(default_factory=lambda: Archive(None))
    """By the digest of an asker and a match key, the actions that the asker has had an answer to.

    The asker is a call id if the request came with a history, and otherwise a reply.
    """
    deliveries: Archive[Delivery] = field(default_factory=lambda: Archive(Delivery))
    """By the call that really ran."""
    sources: Archive[str] = field(default_factory=lambda: Archive(str))
    """For each call that was answered with another's result, the call that really ran."""
    dropped: list[str] = []
    """The calls that have stopped mattering during this write."""

    def apply(self, event: ev.Event, open: Mapping[str, Operation], shared: SharedState) -> None:
        """This follows the rest of the fold, which has already moved the event's operation."""
        match event:
            case ev.Proposed():
                self.calls[event.call] = GuardedCall(open[event.call])
            case ev.Claimed():
                self._claimed(self._call(event.call), event)
            case ev.Seen(process=str()):
                self._given_again(self.source_of(event.call), event)
            case ev.Seen():
                self._drop(self._call(event.call))
            case ev.CallWaiting(doubt=str(earlier)) if earlier in self.calls:
                self._waits_behind(self._call(event.call), earlier)
            case ev.CallStarted():
                self._started(self._call(event.call), event)
            case ev.CallResult():
                self._result(self._call(event.call), event)
            case ev.Resolved() if event.call in self.calls:
                self._resolved(self.calls[event.call], event)
            case ev.InFlightEnd():
                self._forget_doubts(shared)

    def _given_again(self, id: str, event: ev.Seen) -> None:
        if (delivery := self.deliveries.get(id)) is None:
            raise Inconsistent(f"call {id} has no result that was given to a host")
        if event.process == FOR_GOOD:
            self.deliveries[id] = replace(delivery, process=None)
        else:
            self.deliveries[id] = replace(delivery, process=event.process, at=event.ts.timestamp())

    def _forget_doubts(self, shared: SharedState) -> None:
        """A scope has no turn to end, and no model to tell. So a resolved doubt goes when its call does."""
        for id in (*self.dropped, *(id for _, id in shared.resolved), *shared.resolved_this_turn):
            if id not in self.calls:
                shared.forget(id)
        self.dropped, shared.resolved, shared.resolved_this_turn, shared.for_children = [], [], [], {}

    def _drop(self, call: GuardedCall) -> None:
        self.dropped.append(self.calls.pop(call.operation.id).operation.id)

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
        for name, wait in operation.review.questions.items():
            if wait.kind == "repeat" and name in operation.review.answers and wait.doubt in self.calls:
                self.calls[wait.doubt].reviewed = True
        call.behind = []
        for other in self._with_key(call) if start.key else ():
            if other.operation.doubt and other.operation.doubt.resolution:
                self._replace(other, call)  # It did not happen, and this call takes its place.

    def _with_key(self, call: GuardedCall) -> list[GuardedCall]:
        return [each for each in self.calls.values() if each is not call and each.operation.key == call.operation.key]

    def _replace(self, earlier: GuardedCall, call: GuardedCall) -> None:
        call.claims[:0] = earlier.claims
        call.awaited = earlier.awaited | call.awaited
        self._drop(earlier)

    def _result(self, call: GuardedCall, result: ev.CallResult) -> None:
        operation, call.behind = call.operation, []
        if result.repeats and not result.is_error:
            return self._noticed(call, result.repeats, result)
        if result.is_error:
            call.awaited = {}  # Whatever the host shows for this call, it is not the output.
            if operation.review.answers and not operation.started:  # A denial stands when the same request is replayed.
                self._remember(call, result)
            may_yet_act = operation.doubt and operation.doubt.event.left_running and not operation.happened
            if not (operation.unresolved or operation.success or may_yet_act):
                self._drop(call)
            return
        claim = call.claims[-1] if call.claims else ev.Claimed(operation.id)
        ran = operation.id if operation.started else None
        if claim.repeats and not operation.started:
            ran = self.sources[operation.id] = self.source_of(claim.repeats)
            if answered_from := self.calls.get(claim.repeats):
                self._replace(answered_from, call)
        tracked, only_reads = call.awaited or claim.shown is not None, operation.started and operation.started.read_only
        if not (tracked and only_reads):
            self._remember(call, result)
        if ran and not only_reads:
            if not (call.is_undelivered and ran in self.deliveries):  # A repaired journal may have no earlier one.
                self._delivered(ran, call, None if tracked else claim.process or operation.process, result)
            if call.is_undelivered:
                self.deliveries[ran] = replace(self.deliveries[ran], process=NOBODY)
        if not tracked or only_reads:
            self._drop(call)

    def _noticed(self, call: GuardedCall, id: str, notice: ev.CallResult) -> None:
        """A notice stands for the earlier result: once the host has either, a repeat is a new action."""
        self._remember(call, notice)
        self._delivered(self.source_of(id), call, call.claims[-1].process if call.claims else NOBODY, notice)
        if (earlier := self.calls.get(id)) and call.awaited:
            earlier.awaited = call.awaited | earlier.awaited
        elif earlier:
            self._drop(earlier)
        self._drop(call)

    def _delivered(self, id: str, call: GuardedCall, process: str | None, given: ev.CallResult) -> None:
        """`call` was given the result of `id`, the call that really ran, or a notice about it."""
        askers, seen_as = [(each.reply, each.call_id) for each in call.claims if each.reply], list(call.awaited)
        if before := self.deliveries.get(id):
            askers, seen_as = [*before.askers, *askers], [*before.seen_as, *seen_as]
        self._note_answered(call)
        call_id = call.claims[-1].call_id if call.claims else None
        self.deliveries[id] = Delivery(
            process,
            given.seq,
            given.ts.timestamp(),
            call_id,
            tuple(dict.fromkeys(askers)),
            tuple(dict.fromkeys(seen_as)),
        )

    def _note_answered(self, call: GuardedCall) -> None:
        operation = call.operation
        keys = operation.match_keys or match_keys((operation.tool,), operation.fingerprint, None)
        for claim in call.claims:
            if claim.reply and claim.call_id:
                asker = claim.reply if claim.shown is None else claim.call_id
                for key in keys:
                    self.answered[_answer_key(asker, key)] = None

    def _remember(self, call: GuardedCall, result: ev.CallResult) -> None:
        """A history may reuse a call id, so a request that comes with one is known again only by its reply."""
        for claim in call.claims:
            if claim.call_id is not None and (claim.shown is None or claim.reply):
                self.replays[replay_key(claim.call_id, claim.reply, call.operation.tool, call.asked)] = result.seq

    def _resolved(self, call: GuardedCall, resolution: ev.Resolved) -> None:
        operation = call.operation
        if operation.result is None:
            return  # Its process is still there, and will record its result.
        operation.apply(resolution)  # The rest of the fold moves only open operations.
        retries = [each for each in self._with_key(call) if each.operation.under_way]
        if resolution.by == "retry" and retries:
            self._replace(call, retries[0])
        elif resolution.is_error:
            self._drop(call)

    # Questions about the state

    def source_of(self, id: str) -> str:
        """The call that gave this one's result. A recorded result can be lost and given again any number of times."""
        return self.sources.get(id) or id

    def has_answered(self, asker: str, keys: Sequence[str]) -> bool:
        """Whether the asker has had a result of this action. It was then written before any later one."""
        return any(_answer_key(asker, key) in self.answered for key in keys)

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
            and any(
                isinstance(answer, ev.Decided) and not answer.approved for answer in operation.review.answers.values()
            )
        ]
