"""How a timeline words each type of event. Bookkeeping, and what a neighbouring event tells better, is left out."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Literal

from outlast import events as ev
from outlast.core.steps import waits
from outlast.core.text import as_json
from outlast.messages import AssistantMessage, Content, Text, ToolMessage

Kind = Literal[
    "user", "assistant", "call", "result", "error", "synthetic", "waiting", "wait", "decision", "child", "crash",
    "turn", "note",
]  # fmt: skip
"""`waiting` needs a person. `wait` is a timer, a signal, a callback or a background task, and needs nobody."""
Row = tuple[Kind, str, str]
"""A kind, a title and a body."""

_BY = {
    "person": "a person",
    "verify": "verify",
    "retry": "a retry",
    "late_result": "its late result",
    "salvage": "salvage",
}
_EARLIER = {"done": "that has been done", "unknown": "of unknown outcome"}
_NOUNS = {"timer": "Sleep", "token": "Callback"}


def row(event: ev.Event, proposal: ev.Proposed | None = None) -> Row | None:
    """`proposal` is that of the step or wait that the event is about, if it is known."""
    tool = subject(proposal) if proposal else getattr(event, "tool", "")
    return _operation(event, tool, proposal) or _answer(event) or _conversation(event) or _session(event)


def decision(event: ev.Decided, asked: ev.CallWaiting | None = None, before: Sequence[ev.Decided] = ()) -> Row:
    """`asked` is the wait that it answers, if that is known, and `before` are the call's earlier decisions."""
    title, reason = _by("Approved" if event.approved else "Denied", event.by), event.reason or ""
    if not (asked and event.approved):
        return "decision", title, reason
    if asked.kind != "approval":
        return "decision", f"{_by('Released', event.by)}, although it may repeat the earlier call", reason
    if asked.approvers == 1:
        return "decision", title, reason
    if event.arguments is not None:
        return "decision", f"{title} with other arguments, which starts the count again", reason
    names = {*asked.approved_by, event.by, *(each.by for each in before if each.question == event.question)}
    title += f": {len(names)} of {asked.approvers}"
    return (
        ("note", f"{title}, so it still waits", reason) if len(names) < asked.approvers else ("decision", title, reason)
    )


def subject(proposal: ev.Proposed) -> str:
    """What to call a step, an undo or a wait, such as `Step book`."""
    if not proposal.parent:
        return proposal.tool
    name = proposal.name.replace(" answer", "") if proposal.kind == "callback" else proposal.name
    differs = proposal.kind in ("step", "undo") and proposal.tool != name.partition("#")[0]
    return f"{_NOUNS.get(proposal.kind, proposal.kind.title())} {name}" + (f" ({proposal.tool})" if differs else "")


def instant(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def _by(verb: str, person: str | None) -> str:
    return f"{verb} by {person}" if person else verb


def _shown(content: Content) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(p.text if isinstance(p, Text) else f"[{p.media_type}, {p.size:,} bytes]" for p in content)


def _operation(event: ev.Event, tool: str, proposal: ev.Proposed | None) -> Row | None:
    match event:
        case ev.Proposed(kind="timer"):
            return "wait", tool, ""
        case ev.Proposed(kind="signal" | "callback"):
            return "wait", f"{tool} is awaited", ""
        case ev.Proposed(kind="question"):
            return "waiting", tool, str(event.arguments.get("question", ""))
        case ev.Proposed() if event.kind != "token":
            return "call", tool, as_json(event.arguments)
        case ev.CallStarted(continues=str()):
            return "note", f"{tool} goes on from the steps of a partly done call", ""
        case ev.CallStarted() if event.attempt > 1:
            return "note", f"{tool}: attempt {event.attempt}, under the same key", ""
        case ev.CallWaiting():
            return _waiting(event, tool)
        case ev.CallResult():
            return _result(event, tool, proposal.kind if proposal else None)
        case ev.CallEdited():
            return "note", f"{tool or 'The call'} gets other arguments", as_json(event.arguments)
        case ev.BodyFailed():
            return "error", "The resumable call raised", event.error
        case ev.CallReceipt():
            return "wait", f"{tool} goes on in the background", f"as task {event.call}"
        case ev.TaskCancelled():
            return "decision", f"The model cancelled task {event.call}", ""
        case ev.ChildPrepared():
            return "child", f"{'Follow-up to' if event.follow_up else 'Started'} {event.agent_id}", ""
        case ev.Doubted():
            trouble = {
                "partial": "is partly done",
                "stuck": "cannot go on",
                "undo": "did not finish" if proposal else "may not have been undone",
                "conflict": "returned late, and needs checking",
            }.get(event.kind, "may have taken effect")
            return "waiting", f"{tool} {trouble}", f"{as_json(event.arguments)}: {event.cause}"
    return None


def _waiting(event: ev.CallWaiting, tool: str) -> Row | None:
    match event.kind:
        case "approval":
            needs = "approval" if event.approvers == 1 else f"the approval of {event.approvers} people"
            return "waiting", f"{tool} needs {needs}", event.detail or ""
        case "doubt" if event.doubt == event.call:
            return "waiting", f"{tool} waits for its outcome to be resolved", ""
        case "doubt":
            return "waiting", f"{tool} is held: it may repeat a call of unknown outcome", ""
        case "repeat":
            return "waiting", f"{tool} is held: it may repeat a step that has run", event.detail or ""
        case "effect":
            earlier = _EARLIER.get(event.effect_state or "", "that has not ended")
            return "waiting", f"{tool} is held: it may repeat a call {earlier}", ""
        case "match":
            return "wait", f"{tool} waits for an earlier call to end", ""
        case "timer" if event.over_caps:
            return "wait", f"{tool} waits its turn under a cap", ""
        case "timer":
            return "wait", f"{tool} waits for a request that may still land", ""
        case "undo":
            return "wait", f"{tool} waits for an undo to finish", ""
    return None  # What it waits for has an entry of its own.


def _result(event: ev.CallResult, tool: str, kind: ev.OperationKind | None) -> Row:
    text, is_wait = _shown(event.content), kind in ("timer", "signal", "callback", "question")
    if event.outcome:
        withdrawn: Row = "note", f"{tool} was withdrawn", ""
        return withdrawn if is_wait else ("synthetic", f"{tool}: {event.outcome} (synthetic)", text)
    if event.repeats:
        return "synthetic", f"{tool} was not run: it repeats an earlier call", text
    if waits.expired(event):
        return "result", f"{tool} timed out", ""
    if kind == "token":
        return "note", f"{tool} has a token", text
    if kind == "timer" or (kind, tool, event.form) == (None, "timer", "json"):
        return "result", f"{tool} is over", ""
    return "error" if event.is_error else "result", tool, text


def _answer(event: ev.Event) -> Row | None:
    match event:
        case ev.Resolved(is_error=True, by="person", overrides=True):
            return "note", "The undo has ended", _shown(event.content)
        case ev.Resolved(happened=True, is_error=True, by="person"):
            return "decision", f"Given up by {event.person or 'a person'}", _shown(event.content)
        case ev.Resolved():
            outcome = "happened" if event.happened else "did not happen"
            return "decision", f"Resolved by {event.person or _BY[event.by]}: it {outcome}", _shown(event.content)
        case ev.UndoRequested():
            return "decision", _by("Undo requested", event.by), ""
        case ev.Decided():
            return decision(event)
        case ev.Answered(error=str() as error):
            return "decision", "Answered with an error", error
        case ev.Answered(signal=None):
            return "decision", _by("Answered", event.by), as_json(event.value)
        case ev.Released():
            return "note", "The earlier call has changed its state, so this one is judged afresh", ""
        case ev.Expired():
            return "note", "No longer takes an answer", ""
        case ev.Signalled():
            return "decision", f"Signal {event.name} arrived", as_json(event.value)
    return None


def _conversation(event: ev.Event) -> Row | None:
    match event:
        case ev.TurnStart() if event.prompt is not None:
            return "user", "User", _shown(event.prompt)
        case ev.MessageQueued():
            return "user", "Message", _shown(event.content)
        case ev.InputChecked(content=content) if content:
            return "note", f"A hook replaced message {event.target}", _shown(content)
        case ev.InputRefused():
            return "error", "An input was refused", event.reason
        case ev.Imported(message=message) if not isinstance(message, AssistantMessage):
            if isinstance(message, ToolMessage):
                return "error" if message.is_error else "result", message.name, _shown(message.content)
            return "user", "User", _shown(message.content)
        case ev.Notice():
            return "note", "Told the model", event.text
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
    return None


def _session(event: ev.Event) -> Row | None:
    match event:
        case ev.Checkpoint():
            return "turn", f"Checkpoint {event.seq}", ""
        case ev.InFlightStart() if event.context.startswith("resuming"):
            return "note", "Resumed", ""
        case ev.SuspendRequested():
            return "note", "Asked to suspend", ""
        case ev.TurnStopping(reason="cancelled"):
            return "decision", _by("Cancelled", event.by), ""
        case ev.TurnEnd():
            return "turn", f"Turn {event.status}", event.reason if event.reason and event.reason != event.status else ""
        case ev.InFlightEnd(reason="failed"):
            return "error", "The run failed, and can be resumed", event.detail or ""
        case ev.InFlightEnd(reason="suspended" | "interrupted"):
            return "note", event.reason.capitalize(), ""
        case ev.GaveUp():
            return "error", "A runner gave the turn up", event.reason
        case ev.ContextSet():
            return "note", "Context changed", ""
        case ev.Rewound():
            return "turn", f"Rewound to checkpoint {event.to}", event.notice or ""
        case ev.Forked():
            return "turn", f"Forked from {event.source}", ""
        case ev.SessionEnd():
            return "turn", f"Session {event.reason}", event.detail or ""
    return None
