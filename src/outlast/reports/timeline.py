"""A journal in words, for people. Titles and bodies hold text from users, models and tools: escape both."""

from collections.abc import Container, Iterator
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from outlast import events as ev
from outlast.core.operations.operation import WAIT_KINDS
from outlast.core.text import as_json
from outlast.core.tokens import mask
from outlast.messages import AssistantMessage, Call, Opaque, Text, Usage
from outlast.reports import wording
from outlast.reports.calls import CallHistory, CallRecord
from outlast.reports.wording import Kind


class Entry(Struct, frozen=True, omit_defaults=True):
    seq: int
    ts: datetime
    kind: Kind
    title: str
    body: str = ""
    seconds: float | None = None
    """How long the reply, the call or the wait took."""
    usage: Usage | None = None
    child: str | None = None
    """The session of the sub-agent that this is about."""
    operation: str | None = None
    """The id of the call, step, undo or wait that this is about. A result has the same one as its call."""
    parent: str | None = None
    """For a step, an undo or a wait: the id of the resumable call that it belongs to."""
    operation_kind: ev.OperationKind | None = None
    """Set with `parent`."""
    until: datetime | None = None
    """The deadline of a wait that begins here. It is in no text, so that each reader can use its own time zone."""


class Timeline:
    """Feed it one journal's events in order. It also works from the middle, knowing less.

    Callback tokens are masked, unless `tokens` is true. It adds the events to `history`, if one is given.
    `crashes` are those of the journal's `Tally`: from the middle, it may miss one otherwise.
    """

    def __init__(self, tokens: bool = False, history: CallHistory | None = None, crashes: Container[int] = ()) -> None:
        self._tokens, self._crashes = tokens, crashes
        self._in_flight = False
        self._previous: datetime | None = None
        self._history = history or CallHistory(keep_final=False)

    def feed(self, event: ev.Event) -> list[Entry]:
        entries = list(self._entries(event, self._history.add(event)))
        if not isinstance(event, ev.Checkpoint):  # The next process may write one before it says that it has begun.
            self._previous = event.ts
        return entries if self._tokens else [replace(e, title=mask(e.title), body=mask(e.body)) for e in entries]

    def _entries(self, event: ev.Event, calls: list[CallRecord]) -> Iterator[Entry]:
        if isinstance(event, ev.InFlightStart | ev.InFlightEnd):
            died = event.seq in self._crashes or (self._in_flight and isinstance(event, ev.InFlightStart))
            self._in_flight = isinstance(event, ev.InFlightStart)
            if died:  # Nothing records a death, so it bears the time of the process's last line.
                title = "The process died, and another took over"
                yield Entry(event.seq, self._previous or event.ts, "crash", title, getattr(event, "context", ""))
                return
        if isinstance(event, ev.Replied):
            empty = Entry(event.seq, event.ts, "note", "The model's reply was empty", event.detail or "")
            first, *others = _reply(event, event.parts) or [empty]
            yield replace(first, seconds=_between(self._previous, event), usage=event.usage)
            yield from others
        elif isinstance(event, ev.Imported) and isinstance(event.message, AssistantMessage):
            yield from _reply(event, event.message.parts)
        elif id := getattr(event, "call", None):
            yield from _about_operation(event, id, calls[0] if calls else None)
        elif row := wording.row(event):
            yield Entry(event.seq, event.ts, *row)


def _about_operation(event: ev.Event, id: str, call: CallRecord | None) -> Iterator[Entry]:
    proposal, seconds, child = call.proposal if call else None, None, None
    if (row := wording.row(event, proposal)) is None:
        return
    if call and isinstance(event, ev.Decided):
        row = wording.decision(event, call.questions.get(event.question), call.decisions)
    if call and event is call.result:
        seconds = _between(call.asked.ts if call.kind in WAIT_KINDS else call.started_at, event)
    if call and call.child and isinstance(event, ev.ChildPrepared | ev.CallResult):
        child = call.child.agent_id
    parent, kind = (proposal.parent, proposal.kind) if proposal and proposal.parent else (None, None)
    yield Entry(event.seq, event.ts, *row, seconds, None, child, id, parent, kind, getattr(event, "until", None))


def _between(start: datetime | None, event: ev.Event) -> float | None:
    return None if start is None else (event.ts - start).total_seconds()


def _reply(event: ev.Event, parts: tuple[Text | Call | Opaque, ...]) -> list[Entry]:
    return [
        Entry(event.seq, event.ts, "assistant", "Assistant", part.text)
        if isinstance(part, Text)
        else Entry(event.seq, event.ts, "call", part.name, as_json(part.arguments), operation=part.id)
        for part in parts
        if isinstance(part, Call) or (isinstance(part, Text) and part.text.strip())
    ]
