"""A valid journal from what can be read of a damaged tree. `outcomes.py` decides what became of each call.

An event is copied only by a rule here, and any other is counted in `left_out`. So a new type of event needs no change
to be reported, and is never copied with a `seq` or an id that no longer means anything.
"""

from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from outlast import events as ev
from outlast.admin.salvage.outcomes import LOST, SalvagedOutcomes
from outlast.admin.salvage.readable import ReadableEvents, calls_in
from outlast.core import ids
from outlast.core.operations import doubts
from outlast.core.operations.reconciliation import synthetic_result
from outlast.core.state.rewinds import Rewinds
from outlast.core.state.session import State
from outlast.core.text import clip
from outlast.core.tokens import mask
from outlast.messages import AssistantMessage, Call, Text, ToolMessage, UserMessage, text_of

_GAP = "[Outlast] A message is lost here."


class Salvage:
    """`journals` holds the root, then its descendants. `start` opens the new journal."""

    def __init__(self, journals: Sequence[ReadableEvents], start: ev.SessionStart) -> None:
        self._root, self._start = journals[0], start
        self._has_children = len(journals) > 1
        self._outcomes = SalvagedOutcomes(journals, start)
        self._ended = {id for readable in journals for id in readable.results}
        self.doubts = self._outcomes.doubts
        self.left_out: Counter[str] = Counter()
        """How many of the root's events and inbox items of each type were not copied. `events` fills it in."""

    def events(self, mail: Iterable[ev.Posted] = ()) -> list[ev.Event]:
        """`mail` is the original's inbox."""
        rebuilt, root = _RebuiltJournal(self._start, f"salvaging {self._root.id}"), self._root
        carried = list(self._outcomes.events())
        if not root.forked_at:
            rebuilt.events += carried
        for index, event in enumerate(root.events):
            if isinstance(event, ev.Imported):
                rebuilt.add_imported(root.events, index)
            elif isinstance(event, ev.Answered):
                rebuilt.take_signal(event, event.call in self._ended)
            else:
                rebuilt.add(event, [each for call in calls_in(event) for each in self._course_of(call)])
            if event.seq == root.forked_at:  # A fork forgets the doubts before it.
                rebuilt.events += carried
        moved = {event.item for event in root.events if isinstance(event, ev.Mail)}
        unread = [item for item in mail if item.item not in moved]
        for item in unread:
            if not isinstance(item, ev.TurnStopping) or item.turn == rebuilt.turn:
                rebuilt.add(item, [])
        if rebuilt.ending:
            rebuilt.end_turn()
        rebuilt.events.append(ev.Notice("history", mask(self._notice())))
        copied = {(event.type, event.seq or getattr(event, "item", 1)) for event in rebuilt.events}
        self.left_out = Counter(
            e.type for e in (*root.events, *unread) if (e.type, e.seq or getattr(e, "item", 1)) not in copied
        )
        events, state = _mended([replace(self._start, format=ev.FORMAT), *rebuilt.events[1:]], self._start.nonce)
        reason: ev.RestReason = "suspended" if state.turn else "idle"
        runnable = bool(state.turn or state.inputs.queue)
        return [*events, ev.InFlightEnd(reason, runnable, len(self.doubts), seq=state.seq + 1)]

    def _course_of(self, call: Call) -> Iterator[ev.Event]:
        """Its result. A success comes with its start, which is how the gate knows of it."""
        result, start = self._outcomes.results[call.id], self._root.starts.get(call.id)
        if (operation := self._root.operations[call.id]).started and operation.review.edit and not result.is_error:
            yield operation.review.edit
        if isinstance(start, ev.CallStarted) and not result.is_error:
            yield replace(start, continues=None, steps=(), copied_from=start.copied_from or self._root.id)
        yield result

    def _notice(self) -> str:
        lines = ["[Outlast] This conversation was restored from a damaged record, so parts of it may be missing."]
        for id, result in self._root.results.items():
            operation, gave = self._root.operations.get(id), clip(text_of(result.content), 2_000)
            if operation is None:
                lines.append(f"A call of {result.tool}, whose arguments are lost, gave: {gave}")
            elif operation.kind in ("step", "undo") and not operation.parent:
                call = clip(doubts.call_text(operation.tool, operation.arguments), 300)
                lines.append(f"The {operation.kind} {call} of a lost call gave: {gave}")
        lines += [f"The call {clip(doubts.signature(doubt), 300)} may have taken effect." for doubt in self.doubts]
        if self._has_children:
            lines.append("The earlier sub-agents cannot be continued.")
        return "\n".join(lines)


class _RebuiltJournal:
    """Events in a legal order. Each reply is followed at once by all its results."""

    def __init__(self, start: ev.SessionStart, context: str) -> None:
        self.events: list[ev.Event] = [start, ev.InFlightStart(context)]
        self.turn: int | None = None
        """The old `seq` of the open turn."""
        self.ending: ev.TurnEnd | None = None
        self._moved: dict[int, int] = {}
        """The new `seq` for each old one."""
        self._checkpoints: list[tuple[int, int]] = []
        self._signals: defaultdict[str, deque[Any]] = defaultdict(deque)

    def add(self, event: ev.Event, results: Sequence[ev.Event]) -> None:
        """`results` are what became of the calls of a reply."""
        if isinstance(event, ev.TurnStart):
            self._start_turn(event)
        elif isinstance(event, ev.TurnStopping | ev.TurnEnd):
            self.ending = None if self.turn is None else ev.TurnEnd(event.status, event.reason)
            if isinstance(event, ev.TurnEnd):
                self.end_turn()
        elif isinstance(event, ev.Replied | ev.Steered):
            if self.turn is None:
                self._start_turn(ev.TurnStart(_GAP, seq=event.seq - 1))
            self._keep(replace(event, as_of=0) if isinstance(event, ev.Replied) else event)
            for result in results:
                self._keep(result)
        elif isinstance(event, ev.Notice):
            self._keep(replace(event, topic="history", heard=0))
        elif isinstance(event, ev.MessageQueued | ev.ReconciliationEvent | ev.Billed | ev.ContextSet):
            self._keep(event)
        elif isinstance(event, ev.Signalled):
            self._signals[event.name].append(event.value)
            self._keep(event)
        elif isinstance(event, ev.Compacted):
            self._keep(replace(event, retain=tuple(self._moved[seq] for seq in event.retain if seq in self._moved)))
        elif (target := getattr(event, "target", 0)) and target in self._moved:  # It withholds or changes that event.
            self._keep(replace(event, target=self._moved[target]))
        elif isinstance(event, ev.Checkpoint | ev.Forked | ev.Rewound):
            self.end_turn()
            if isinstance(event, ev.Forked):
                self._signals.clear()
                self._keep(event)
            elif isinstance(event, ev.Rewound):
                self._rewind(event)

    def take_signal(self, event: ev.Answered, wait_ended: bool) -> None:
        """A signal that a wait has used must not be queued again. One whose wait never ended stays in the queue."""
        queue = self._signals.get(event.signal or "")
        if wait_ended and queue and queue[0] == event.value:
            queue.popleft()
            self._keep(event)

    def add_imported(self, events: Sequence[Any], index: int) -> None:
        event = events[index]
        if isinstance(event.message, AssistantMessage) and not any(isinstance(e, ev.Imported) for e in self.events):
            self._keep(ev.Imported(UserMessage(_GAP)))
        if not isinstance(event.message, ToolMessage):
            self._keep(event)
        elif not self._moved.get(event.seq):  # Its call is lost.
            text = f"[Outlast] A call of {event.message.name} gave: {text_of(event.message.content)}"
            self._keep(ev.Imported(UserMessage(text), seq=event.seq))
        following = takewhile(_is_imported_result, (events[at] for at in range(index + 1, len(events))))
        calls = calls_in(event)
        found = {result.message.label: result for result in following} if calls else {}
        for call in calls:
            lost = synthetic_result(call, "unknown", "unknown", LOST).content
            self._keep(found.get(call.label) or ev.Imported(ToolMessage(call.label, call.name, lost, is_error=True)))

    def end_turn(self) -> None:
        if self.turn is not None:
            self.events.append(self.ending or ev.TurnEnd("stopped", "damaged"))
        self.turn = self.ending = None

    def _start_turn(self, event: ev.TurnStart) -> None:
        self.end_turn()
        self.events.append(ev.Checkpoint())
        self._checkpoints.append((event.seq, len(self.events)))
        self._keep(event)
        self.turn = event.seq

    def _rewind(self, event: ev.Rewound) -> None:
        if (at := bisect_left(self._checkpoints, (event.to, 0))) < len(self._checkpoints):
            self._keep(replace(event, to=self._checkpoints[at][1]))
        elif event.notice:
            self._keep(ev.Notice("history", event.notice))

    def _keep(self, event: ev.Event) -> None:
        self.events.append(event)
        self._moved[event.seq] = len(self.events)


def _is_imported_result(event: ev.Event) -> bool:
    return isinstance(event, ev.Imported) and isinstance(event.message, ToolMessage)


def _mended(events: Sequence[ev.Event], nonce: str) -> tuple[list[ev.Event], State]:
    """Number and fold the events, and mend what depends on a history that has lost messages."""
    state = State(rewinds=Rewinds.to(event.to for event in events if isinstance(event, ev.Rewound)))
    mended = []
    for seq, event in enumerate(events, 1):
        messages = state.history.messages
        if isinstance(event, ev.Compacted):
            keep = min(event.keep, len(messages))
            while keep and isinstance(messages[-keep], ToolMessage):
                keep += 1
            inputs = {message.seq for message in messages if isinstance(message, UserMessage)}
            event = replace(event, keep=keep, retain=tuple(seq for seq in event.retain if seq in inputs))
        elif isinstance(event, ev.TurnStart) and event.prompt is None and not state.inputs.queue and not messages:
            event = replace(event, prompt=_GAP)
        elif isinstance(event, ev.Replied):
            event = replace(event, parts=tuple(_parts(event, state.history.labels, nonce, seq)))
        elif isinstance(event, ev.Imported) and isinstance(event.message, AssistantMessage):
            event = replace(event, message=replace(event.message, origin=""))
        elif event == ev.TurnEnd("completed") and not state.open_turn.reply:
            event = ev.TurnEnd("stopped", "damaged")
        mended.append(replace(event, seq=seq))
        state.apply(mended[-1])
    return mended, state


def _parts(reply: ev.Replied, taken: set[str], nonce: str, seq: int) -> Iterator[Text | Call]:
    """Without signed reasoning, which is void once the history before it has changed."""
    for index, part in enumerate(reply.parts):
        if isinstance(part, Call):
            yield replace(part, label=f"call_{ids.call_id(nonce, seq, index)}") if part.label in taken else part
        elif isinstance(part, Text):
            yield part
