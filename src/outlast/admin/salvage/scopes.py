"""A valid journal for a guard's scope. It has no conversation, so its calls are all that is rebuilt."""

from collections import Counter
from contextlib import suppress

from msgspec.structs import replace

from outlast import events as ev
from outlast.admin.salvage.outcomes import SalvagedOutcomes
from outlast.admin.salvage.readable import ReadableEvents
from outlast.core.operations import doubts
from outlast.core.operations.operation import Operation
from outlast.core.operations.phases import Inconsistent
from outlast.core.state.session import State

_LOST_ARGUMENTS = {"[Outlast]": "Its arguments were lost with part of the journal."}
"""A call with these holds the next call of its tool, since the two cannot be compared."""


def is_scope(readable: ReadableEvents) -> bool:
    return readable.agent == ev.GUARD or any(isinstance(event, ev.Claimed) for event in readable.events)


class ScopeSalvage:
    """Events keep their order, since that says which results the host has seen. Open calls are closed at the end."""

    def __init__(self, readable: ReadableEvents, start: ev.SessionStart) -> None:
        self._readable, self._start, self._state = readable, replace(start, format=ev.FORMAT), State()
        for id, event in (readable.results | readable.starts).items():
            if id not in readable.operations:
                arguments = readable.doubts[id].event.arguments if id in readable.doubts else _LOST_ARGUMENTS
                call = Operation(ev.Proposed(id, "guarded", event.tool, arguments), "", event.seq)
                readable.operations[id] = call
                for each in filter(None, (readable.starts.get(id), readable.results.get(id))):
                    call.apply(each)
        self._outcomes = SalvagedOutcomes([readable], start)
        self.doubts = self._outcomes.doubts
        self.left_out: Counter[str] = Counter()
        self._events: list[ev.Event] = []
        self._proposed: set[str] = set()
        self._doubted: set[str] = set()
        self._repeats: dict[str, str | None] = {}
        """For each call that has been claimed, the earlier call that its last claim names."""

    def events(self) -> list[ev.Event]:
        readable, state = self._readable, self._state
        self._add(self._start)
        self._add(ev.InFlightStart("salvaging its journal"))
        for event in readable.events:
            if not self._copy(event):
                self.left_out[event.type] += 1
        for id in list(state.open):
            self._close(readable.operations[id])
        for doubt in self.doubts:
            self._add_doubt(doubt.call)
        self._add(ev.InFlightEnd("idle", undecided=len(self.doubts)))
        for event in readable.events[-1:]:
            if isinstance(event, ev.SessionEnd):
                self._add(event)
        return self._events

    def _copy(self, event: ev.Event) -> bool:
        id = getattr(event, "call", "")
        if (call := self._readable.operations.get(id)) and call.proposal and id not in self._proposed:
            self._proposed.add(id)
            self._add(replace(call.proposal, as_of=0))
        match event:
            case ev.Proposed():
                return True
            case ev.Claimed():
                self._repeats[id] = event.repeats
                # Its replay would otherwise pass for another call of the same reply.
                is_lost = call is not None and call.arguments is _LOST_ARGUMENTS
                return self._add_if_legal(replace(event, reply=None) if is_lost else event)
            case ev.CallEdited():
                return self._add_if_legal(event)
            case ev.CallStarted() if call:  # The new journal has a new nonce, from which no old key derives.
                return self._add_if_legal(replace(event, key=call.key if call.nonce else event.key))
            case ev.Seen() if id not in self._state.open:
                return self._add_if_legal(event)
            case ev.Resolved() if event is self._outcomes.record(id)[1]:
                self._add_doubt(id)
                return self._add_if_legal(replace(event, overrides=False))
            case ev.CallResult() if call and id in self._state.open:
                self._close(call)
                return True
        return False

    def _close(self, call: Operation) -> None:
        result = self._outcomes.results[call.id]
        self._add_doubt(call.id)
        source = result.repeats or (None if call.started else self._repeats.get(call.id))
        has_gap = self._readable.lacks_any(call.seq, result.seq)
        if source in self._state.open:
            # It was answered from a call whose own result is lost. That one must go on holding repeats.
            result = doubts.synthetic(call, "exception-before-results", "not_started")
        if not result.is_error and has_gap and not (call.started or source):
            self._add_if_legal(ev.CallStarted(call.id, call.tool))  # Only a call that has started counts as an effect.
        if not result.is_error and (has_gap or call.id not in self._repeats):
            # The host may replay it under an id that is lost, so it counts as a result that was never delivered.
            self._add(ev.Claimed(call.id, None, shown=0))
        self._add(result)

    def _add_doubt(self, call: str) -> None:
        if call not in self._doubted and (doubt := self._outcomes.record(call)[0]):
            self._doubted.add(call)
            self._add(doubt)

    def _add(self, event: ev.Event) -> None:
        self._state.apply(event := replace(event, seq=self._state.seq + 1))
        self._events.append(event)

    def _add_if_legal(self, event: ev.Event) -> bool:
        """What it follows from may be lost."""
        with suppress(Inconsistent):
            self._add(event)
            return True
        return False
