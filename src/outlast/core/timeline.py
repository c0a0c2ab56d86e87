"""A journal in words, for people. Titles and bodies hold text from users, models and tools: escape both."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from outlast import events as ev
from outlast.core.text import as_json
from outlast.messages import AssistantMessage, Call, Content, Opaque, Text, ToolMessage, Usage

Kind = Literal[
    "user", "assistant", "call", "result", "error", "synthetic", "waiting", "decision", "child", "crash", "turn", "note"
]
_Row = tuple[Kind, str, str]
_BY = {"person": "a person", "verify": "verify", "retry": "a retry", "late_result": "its late result"}


class Entry(Struct, frozen=True, omit_defaults=True):
    seq: int
    ts: datetime
    kind: Kind
    title: str
    body: str = ""
    seconds: float | None = None
    """How long the reply or the call took."""
    usage: Usage | None = None
    child: str | None = None
    """The session of the sub-agent that this is about."""


class Timeline:
    """Feed it one journal's events in order. It also works from the middle, knowing less."""

    def __init__(self) -> None:
        self._in_flight = False
        self._previous: datetime | None = None
        self._began: dict[str, datetime] = {}
        self._children: dict[str, str] = {}

    def feed(self, event: ev.Event) -> list[Entry]:
        rows, seconds, usage, child = _rows(event), None, None, None
        if isinstance(event, ev.InFlightStart):
            if self._in_flight:
                rows = [("crash", "The process died, and another took over", event.context)]
            elif event.context.startswith("resuming"):
                rows = [("note", "Resumed", "")]
        if isinstance(event, ev.InFlightStart | ev.InFlightEnd):
            self._in_flight = isinstance(event, ev.InFlightStart)
        elif isinstance(event, ev.Replied):
            seconds, usage = _between(self._previous, event), event.usage
        elif isinstance(event, ev.CallStarted):
            self._began[event.call] = event.ts
        elif isinstance(event, ev.ChildPrepared):
            self._began[event.call] = event.ts
            child = self._children[event.call] = event.agent_id
        elif isinstance(event, ev.CallResult):
            seconds, child = _between(self._began.pop(event.call, None), event), self._children.pop(event.call, None)
        self._previous = event.ts
        first = [Entry(event.seq, event.ts, *row, seconds, usage, child) for row in rows[:1]]
        return first + [Entry(event.seq, event.ts, *row) for row in rows[1:]]


def _between(start: datetime | None, event: ev.Event) -> float | None:
    return None if start is None else (event.ts - start).total_seconds()


def _shown(content: Content) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(p.text if isinstance(p, Text) else f"[{p.media_type}, {len(p.data):,} bytes]" for p in content)


def _reply(parts: tuple[Text | Call | Opaque, ...]) -> list[_Row]:
    return [
        ("assistant", "Assistant", part.text)
        if isinstance(part, Text)
        else ("call", part.name, as_json(part.arguments))
        for part in parts
        if isinstance(part, Call) or (isinstance(part, Text) and part.text.strip())
    ]


def _rows(event: ev.Event) -> list[_Row]:
    match event:
        case ev.Replied():
            return _reply(event.parts) or [("note", "The model's reply was empty", event.detail or "")]
        case ev.Imported(message=AssistantMessage() as message):
            return _reply(message.parts)
    return [row] if (row := _row(event)) else []


def _row(event: ev.Event) -> _Row | None:
    match event:
        case ev.Checkpoint():
            return "turn", f"Checkpoint {event.seq}", ""
        case ev.TurnStart() if event.prompt is not None:
            return "user", "User", _shown(event.prompt)
        case ev.MessageQueued():
            return "user", "Message", _shown(event.content)
        case ev.Imported(message=message) if not isinstance(message, AssistantMessage):
            if isinstance(message, ToolMessage):
                return "error" if message.is_error else "result", message.name, _shown(message.content)
            return "user", "User", _shown(message.content)
        case ev.Notice():
            return "note", "Told the model", event.text
        case ev.CallStarted() if event.attempt > 1:
            return "note", f"{event.tool}: attempt {event.attempt}, under the same key", ""
        case ev.CallWaiting(doubt=None):
            return "waiting", f"{event.tool} needs approval", event.detail or ""
        case ev.CallWaiting() if event.doubt == event.call:
            return "waiting", f"{event.tool} waits for its outcome to be resolved", ""
        case ev.CallWaiting():
            return "waiting", f"{event.tool} is held: it may repeat a call of unknown outcome", ""
        case ev.CallResult() if event.outcome:
            return "synthetic", f"{event.tool}: {event.outcome} (synthetic)", _shown(event.content)
        case ev.CallResult():
            return "error" if event.is_error else "result", event.tool, _shown(event.content)
        case ev.ChildPrepared():
            return "child", f"{'Follow-up to' if event.follow_up else 'Started'} {event.agent_id}", ""
        case ev.Doubted():
            return "waiting", f"{event.tool} may have taken effect", f"{as_json(event.arguments)}: {event.cause}"
        case ev.Resolved():
            outcome = "happened" if event.happened else "did not happen"
            return "decision", f"Resolved by {_BY[event.by]}: it {outcome}", _shown(event.content)
        case ev.Decided():
            return "decision", "Approved" if event.approved else "Denied", event.reason or ""
        case ev.SuspendRequested():
            return "note", "Asked to suspend", ""
        case ev.TurnEnd():
            return "turn", f"Turn {event.status}", event.reason if event.reason and event.reason != event.status else ""
        case ev.InFlightEnd(reason="failed"):
            return "error", "The run failed, and can be resumed", event.detail or ""
        case ev.InFlightEnd(reason="suspended" | "interrupted"):
            return "note", event.reason.capitalize(), ""
        case ev.ReconciliationEvent(is_malformed=True):
            return "note", "The model announced calls and made none", ""
        case ev.Compacted():
            return "note", "History compacted", event.summary
        case ev.ReasoningDropped():
            return "note", "Signed reasoning dropped, as the provider refused it", ""
        case ev.Billed():
            return "note", f"A request to {event.model} was billed but not used", event.reason
        case ev.AttachmentsDropped():
            return "note", f"{len(event.places)} attachments dropped, to fit the request", ""
        case ev.Withheld():
            return "note", f"Event {event.target} withheld", ""
        case ev.Rewound():
            return "turn", f"Rewound to checkpoint {event.to}", event.notice or ""
        case ev.Forked():
            return "turn", f"Forked from {event.source}", ""
        case ev.SessionEnd():
            return "turn", f"Session {event.reason}", event.detail or ""
    return None
