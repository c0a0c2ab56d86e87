"""What can still be read of a damaged journal, and what the rest may hide."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from outlast import events as ev
from outlast.core import ids
from outlast.core.operations import reversal
from outlast.core.operations.operation import Doubt, Operation
from outlast.core.operations.phases import Closed
from outlast.core.text import clip
from outlast.journal import codec
from outlast.messages import AssistantMessage, Call

_UNREADABLE = (ValueError, RecursionError)
_OPENING = re.compile(rb'\{"type":"')
_MOST_OPENINGS = 16


@dataclass(frozen=True)
class Loss:
    session_id: str
    line: int | None
    problem: str


def calls_in(event: ev.Event) -> list[Call]:
    holder = event.message if isinstance(event, ev.Imported) else event
    parts = holder.parts if isinstance(holder, ev.Replied | AssistantMessage) else ()
    return [part for part in parts if isinstance(part, Call)]


class ReadableEvents:
    """The readable events of one journal, in order of `seq`."""

    def __init__(self, session_id: str, lines: Iterable[bytes]) -> None:
        self.id = session_id
        self.losses: list[Loss] = []
        self.hides_calls = False
        """Whether a call or a doubt may have left no readable trace, or too little to name it."""
        self.last_loss = 0
        """The highest `seq` that may be missing."""
        self._first_line = b""
        self._read(lines)
        self._find_gaps()
        self.start = next((event for event in self.events if isinstance(event, ev.SessionStart)), None)
        self.agent = self.start.agent if self.start else self._scraped("agent")
        self.nonce = self.start.nonce if self.start else self._scraped("nonce")
        self.forked_at = max((event.seq for event in self.events if isinstance(event, ev.Forked)), default=0)
        self.starts = {e.call: e for e in self.events if isinstance(e, ev.CallStarted | ev.ChildPrepared)}
        self.results = {event.call: event for event in self.events if isinstance(event, ev.CallResult)}
        self.owner = ""
        """The path of its agent below the root, as in a doubt."""
        self.operations: dict[str, Operation] = {}
        """In the order of their proposals, each with as much as can be read of it."""
        self.doubts: dict[str, Doubt] = {}
        """Each with its latest readable resolution."""
        self.resolutions: dict[str, ev.Resolved] = {}
        """Those too whose doubt is lost."""
        for event in self.events:
            self._collect(event)
        parents = {e.parent for e in self.events if isinstance(e, ev.Proposed) and e.parent}
        self.hides_calls |= not self.operations.keys() >= self.starts.keys() | self.results.keys() | parents

    def _collect(self, event: ev.Event) -> None:
        """Fields are set directly, since a transition would refuse an event whose predecessor is lost."""
        if isinstance(event, ev.Replied):
            for index, call in enumerate(event.parts):
                if isinstance(call, Call):
                    # The id proves the nonce, from which the key derives. Without that proof it is left empty.
                    proved = call.id == ids.call_id(self.nonce, event.seq, index, (call.name, call.arguments))
                    nonce = self.nonce if proved else ""
                    self.operations[call.id] = Operation(call, nonce, event.seq)
        elif isinstance(event, ev.Proposed):
            parent = self.operations.get(event.parent or "")
            nonce = parent.nonce if parent else self.nonce if self.start and event.seq > self.forked_at else ""
            if event.call not in self.operations:
                self.operations[event.call] = Operation(event, nonce, event.seq, parent=parent)
        elif isinstance(event, ev.Doubted):
            self.doubts[event.call] = Doubt(event, event.seq)
            self.resolutions.pop(event.call, None)
        elif isinstance(event, ev.Resolved):
            self.resolutions[event.call] = event
            if doubt := self.doubts.get(event.call):
                doubt.resolution = event
        elif isinstance(event, ev.UndoRequested):
            if (doubt := self.doubts.get(event.call)) and not reversal.obstacle(doubt.event, self.doubts):
                begun = reversal.begin(event, doubt.event, self.doubts, self.nonce if self.start else "")
                self.operations[begun.id] = begun
        elif operation := self.operations.get(getattr(event, "call", "")):
            if isinstance(event, ev.CallStarted):
                operation.started, operation.borrowed_key = event, event.key or operation.borrowed_key
            elif isinstance(event, ev.CallResult):
                operation.phase = Closed(event)
            elif isinstance(event, ev.CallEdited | ev.Decided) and event.arguments is not None:
                operation.arguments, operation.review.edit = event.arguments, ev.CallEdited(event.call, event.arguments)

    @property
    def hides_continuations(self) -> bool:
        """Whether a call may have gone on from a partly done one, or undone it, with no readable line that says so."""
        return self.hides_calls or any(each.body.steps and not each.started for each in self.operations.values())

    def lacks_any(self, first: int, last: int) -> bool:
        """Whether an event between these two `seq`s is lost."""
        start, stop = (bisect_left(self.events, seq, key=lambda event: event.seq) for seq in (first, last))
        return stop - start != last - first

    def agent_of(self, child: "ReadableEvents") -> str:
        """Its delegation names it too, and the gate needs the name to know a repeat of one of its calls."""
        named = (e.tool for e in self.events if isinstance(e, ev.ChildPrepared) and e.agent_id == child.id)
        return child.agent or next(named, ev.UNKNOWN_AGENT)

    def children(self) -> dict[str, bool]:
        """The ids of its children, each with whether it is known to have existed."""
        found: dict[str, bool] = {}
        for event in self.events[bisect_left(self.events, self.forked_at, key=lambda event: event.seq) :]:
            if isinstance(event, ev.ChildPrepared | ev.ChildConfirmed) and ids.is_session_id(event.agent_id):
                found[event.agent_id] = found.get(event.agent_id, False) or isinstance(event, ev.ChildConfirmed)
        return found

    def _read(self, lines: Iterable[bytes]) -> None:
        found: dict[int, tuple[ev.Event, int]] = {}
        bad_end, previous = False, 0
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            self._first_line = self._first_line or line
            if b'"format"' in line:
                codec.check_format(line, f"Session {self.id}, line {number},")
            try:
                events, bad_end = [_event(line)], False
            except _UNREADABLE as error:
                events, bad_end = list(_fragments(line)), True
                self._lose(number, f"it cannot be read ({clip(str(error), 200)})")
            for event in events:
                if event.seq in found:
                    self._lose(number, f"it repeats seq {event.seq}")
                    self.hides_calls |= event != found[event.seq][0]
                elif event.seq < previous:
                    self._lose(number, "it is out of order")
                found.setdefault(event.seq, (event, number))
                previous = event.seq
        self.events = [found[seq][0] for seq in sorted(found)]
        self._lines = {seq: number for seq, (_, number) in found.items()}
        if bad_end or not found:  # No later `seq` tells how much is gone.
            self.hides_calls, self.last_loss = True, max(found, default=0) + 1

    def _find_gaps(self) -> None:
        previous, in_turn = ev.Event(), False
        for event in self.events:
            if missing := event.seq - previous.seq - 1:
                span = f"{missing} events from seq {previous.seq + 1} are" if missing > 1 else f"seq {event.seq - 1} is"
                self._lose(self._lines[event.seq], f"{span} missing before it")
                self.last_loss = max(self.last_loss, event.seq - 1)
                # A call that ran fills two lines at least. One line can be a doubt whose call is in no journal of this
                # tree, but those are only written outside a turn, when a session is made.
                plain = in_turn or not previous.seq or isinstance(previous, ev.TurnEnd | ev.InFlightEnd | ev.Checkpoint)
                self.hides_calls |= missing > 1 or not plain
            if isinstance(event, ev.TurnStart | ev.TurnEnd | ev.Checkpoint | ev.Forked):
                in_turn = isinstance(event, ev.TurnStart)
            previous = event

    def _lose(self, line: int, problem: str) -> None:
        self.losses.append(Loss(self.id, line, problem))

    def _scraped(self, field: str) -> str:
        match = re.search(rb'"%b":"([\w-]{1,64})"' % field.encode(), self._first_line)
        return match[1].decode() if match else ""


def _event(line: bytes) -> ev.Event:
    event = codec.decode_line(line)
    if event.seq < 1:
        raise ValueError("it has no seq")
    calls = calls_in(event)
    if not all(ids.NAME.fullmatch(call.name) and ids.NAME.fullmatch(call.label) for call in calls):
        raise ValueError("a call has an illegal name or id")
    if not len(calls) == len({call.id for call in calls}) == len({call.label for call in calls}):
        raise ValueError("two calls have one id")
    return event


def _fragments(line: bytes) -> Iterator[ev.Event]:
    """The whole records at either end of a line, as when a line feed is lost or a record follows half of one."""
    with suppress(*_UNREADABLE):
        yield _event(line[: json.JSONDecoder().raw_decode(line.decode("latin-1"))[1]])
    for opening in islice(_OPENING.finditer(line, 1), _MOST_OPENINGS):
        with suppress(*_UNREADABLE):
            yield _event(line[opening.start() :])
