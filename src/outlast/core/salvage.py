"""A valid journal from the remains of a damaged tree, with a doubt for each call that may have run unseen."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from outlast import events as ev
from outlast.core import doubts, ids
from outlast.core.reconciliation import synthetic_result
from outlast.core.remains import Remains, calls_in
from outlast.core.state import State
from outlast.core.text import clip
from outlast.messages import AssistantMessage, Call, Text, ToolMessage, UserMessage, text_of

_LOST = "its journal was damaged, and holds no readable result"
_NO_KEY = ". Its idempotency key was lost too, so this one is new"
_GAP = "[Outlast] A message is lost here."


class Salvage:
    """`family` holds the root, then its descendants. `start` opens the new journal."""

    def __init__(self, family: Sequence[Remains], start: ev.SessionStart) -> None:
        self._root, self._start = family[0], start
        self._has_children = len(family) > 1
        self._records: dict[str, ev.Doubted] = {}
        self._resolutions: dict[str, ev.Resolved] = {}
        for event in self._root.events:
            if isinstance(event, ev.Doubted):
                self._records[event.call] = event
                self._resolutions.pop(event.call, None)
            elif isinstance(event, ev.Resolved):
                self._resolutions[event.call] = event
        self._doubted_tools = {record.tool for record in self._records.values()}
        self._results = {
            call.id: self._result(remains, event, call)
            for remains in family
            for event in remains.events
            if isinstance(event, ev.Replied)
            for call in calls_in(event)
        }
        if hiding := [remains.id for remains in family if remains.hides_calls]:
            cause = f"damage to the journal of {', '.join(hiding[:5])} may hide a call of any tool"
            id = ids.call_id(start.nonce, 0, 0)
            self._records[id] = ev.Doubted(id, start.id, doubts.ANY_TOOL, {}, "", cause)
        self.doubts = [record for call, record in self._records.items() if call not in self._resolutions]

    # What became of each call

    def _result(self, remains: Remains, reply: ev.Replied, call: Call) -> ev.CallResult:
        result, resolution = remains.results.get(call.id), self._resolutions.get(call.id)
        if result:
            # A cancelled child's own journal tells what it did. Only news settles what a model was told is unknown.
            unknown = result.outcome == "unknown" and not (result.child and result.child.result == "cancelled")
            unrecorded = call.id not in self._records or (resolution and not resolution.news)
            failed = result.is_error and not result.outcome
            if (unknown and unrecorded) or (failed and self._retried_unseen(remains.starts.get(call.id))):
                self._doubt(remains, reply, call, maybe_running=True, settled=bool(resolution and resolution.news))
            return replace(result, tool=call.name)
        if resolution and resolution.happened:
            return ev.CallResult(call.id, call.name, resolution.content, resolution.is_error)
        if call.id not in remains.starts and remains.last_loss < reply.seq and not remains.hides_calls:
            return synthetic_result(call, "exception-before-results", "not_started")
        self._doubt(remains, reply, call, maybe_running=False, settled=False)
        return synthetic_result(call, "unknown", "unknown", _LOST)

    def _retried_unseen(self, start: ev.CallStarted | ev.ChildPrepared | None) -> bool:
        """Whether the doubt about the attempt before this one is lost. A failed retry does not settle it."""
        if not isinstance(start, ev.CallStarted) or start.key:
            return False
        record = self._records.get(start.call)
        return start.attempt - 1 > (record.attempt if record else 0)

    def _doubt(self, remains: Remains, reply: ev.Replied, call: Call, *, maybe_running: bool, settled: bool) -> None:
        start, earlier = remains.starts.get(call.id), self._records.get(call.id)
        ran = start if isinstance(start, ev.CallStarted) else ev.CallStarted(call.id, call.name)
        # The call's id proves the nonce. A lost start may have named the key of an earlier doubt.
        minted = call.id == ids.call_id(remains.nonce, reply.seq, reply.parts.index(call), (call.name, call.arguments))
        derived = minted and (start or call.name not in self._doubted_tools)
        own = ids.call_key(remains.nonce, call.id) if derived else ""
        key = earlier.key if earlier else remains.borrowed_keys.get(call.id, own)
        self._records[call.id] = ev.Doubted(
            call.id,
            remains.id,
            call.name,
            call.arguments,
            key or ids.call_key(self._start.nonce, call.id),
            _LOST if key else _LOST + _NO_KEY,
            ran.attempt,
            ran.policy if key else "report",
            # With this set, `verify` cannot free the call by finding nothing, as it would under a wrong key.
            left_running=maybe_running or not key or bool(earlier and earlier.left_running),
        )
        if not settled:
            self._resolutions.pop(call.id, None)

    # The new journal

    def events(self, mail: Iterable[ev.Posted] = ()) -> list[ev.Event]:
        """`mail` is the original's inbox."""
        draft, root = _Draft(self._start, f"salvaging {self._root.id}"), self._root
        if not root.forked_at:
            draft.events += self._doubt_events()
        for index, event in enumerate(root.events):
            if isinstance(event, ev.Imported):
                draft.add_imported(root.events, index)
            else:
                draft.add(event, [self._results[call.id] for call in calls_in(event)])
            if event.seq == root.forked_at:  # A fork forgets the doubts before it.
                draft.events += self._doubt_events()
        moved = {event.item for event in root.events if isinstance(event, ev.Mail)}
        for item in mail:
            cancels = isinstance(item, ev.TurnStopping) and item.turn == draft.turn
            if item.item not in moved and (cancels or isinstance(item, ev.MessageQueued)):
                draft.add(item, [])
        if draft.ending:
            draft.end_turn()
        draft.events.append(ev.Notice("history", self._notice()))
        events, state = _mended(draft.events, self._start.nonce)
        rest: ev.RestReason = "suspended" if state.turn else "idle"
        return [*events, ev.InFlightEnd(rest, bool(state.turn or state.queue), len(self.doubts), seq=state.seq + 1)]

    def _doubt_events(self) -> Iterator[ev.Event]:
        for call, record in self._records.items():
            if (resolution := self._resolutions.get(call)) is None:
                yield record
            elif resolution.news:
                yield from (record, resolution)

    def _notice(self) -> str:
        lines = ["[Outlast] This conversation was restored from a damaged record, so parts of it may be missing."]
        lines += [
            f"A call of {result.tool}, whose arguments are lost, gave: {clip(text_of(result.content), 2_000)}"
            for call, result in self._root.results.items()
            if call not in self._root.asked
        ]
        lines += [f"The call {clip(doubts.signature(doubt), 300)} may have taken effect." for doubt in self.doubts]
        if self._has_children:
            lines.append("The earlier sub-agents cannot be continued.")
        return "\n".join(lines)


class _Draft:
    """Events in a legal order. Each reply is followed at once by all its results."""

    def __init__(self, start: ev.SessionStart, context: str) -> None:
        self.events: list[ev.Event] = [start, ev.InFlightStart(context)]
        self.turn: int | None = None
        """The old `seq` of the open turn."""
        self.ending: ev.TurnEnd | None = None
        self._moved: dict[int, int] = {}
        """The new `seq` for each old one."""
        self._checkpoints: list[tuple[int, int]] = []

    def add(self, event: ev.Event, results: Sequence[ev.CallResult]) -> None:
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
        elif isinstance(event, ev.MessageQueued | ev.ReconciliationEvent | ev.Billed):
            self._keep(event)
        elif isinstance(event, ev.Compacted):
            self._keep(replace(event, retain=tuple(self._moved[seq] for seq in event.retain if seq in self._moved)))
        elif isinstance(event, ev.Withheld) and event.target in self._moved:
            self._keep(replace(event, target=self._moved[event.target]))
        elif isinstance(event, ev.Checkpoint | ev.Forked | ev.Rewound):
            self.end_turn()
            if isinstance(event, ev.Forked):
                self._keep(event)
            elif isinstance(event, ev.Rewound):
                self._rewind(event)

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
            lost = synthetic_result(call, "unknown", "unknown", _LOST).content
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
    state = State(event.to for event in events if isinstance(event, ev.Rewound))
    mended = []
    for seq, event in enumerate(events, 1):
        messages = state.context.messages
        if isinstance(event, ev.Compacted):
            keep = min(event.keep, len(messages))
            while keep and isinstance(messages[-keep], ToolMessage):
                keep += 1
            inputs = {message.seq for message in messages if isinstance(message, UserMessage)}
            event = replace(event, keep=keep, retain=tuple(seq for seq in event.retain if seq in inputs))
        elif isinstance(event, ev.TurnStart) and event.prompt is None and not state.queue and not messages:
            event = replace(event, prompt=_GAP)
        elif isinstance(event, ev.Replied):
            event = replace(event, parts=tuple(_parts(event, state.context.labels, nonce, seq)))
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
