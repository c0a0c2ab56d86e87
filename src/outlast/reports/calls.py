"""The history of a journal's calls: what each call, step, undo and wait asked for, and what became of it."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from outlast import events as ev
from outlast.core import ids
from outlast.core.operations.reversal import reversal_id
from outlast.messages import Call, text_of


@dataclass(slots=True, eq=False)
class CallRecord:
    """All that is on record about one call, step, undo or wait."""

    id: str
    tool: str
    asked: ev.Replied | ev.Proposed
    arguments: dict[str, Any]
    """Those that it runs with, after any edit by a hook or a person."""
    nonce: str
    parent: "CallRecord | None" = None
    """The resumable call that it is part of."""
    claims: list[ev.Claimed] = field(default_factory=list)
    """Each request for it by a guard's host."""
    questions: dict[str, ev.CallWaiting] = field(default_factory=dict)
    """Its holds and its requests for approval, by the name that an answer gives."""
    decisions: list[ev.Decided] = field(default_factory=list)
    """Its approvals and denials. Each names the person in `by`."""
    attempts: list[ev.CallStarted] = field(default_factory=list)
    child: ev.ChildPrepared | None = None
    receipt: ev.CallReceipt | None = None
    """Set if it went on in the background."""
    doubt: ev.Doubted | None = None
    """The latest."""
    resolution: ev.Resolved | None = None
    """Of that doubt."""
    result: ev.CallResult | None = None
    notice_seq: int = 0
    """For a background call: the notice that gave the model its result."""

    @property
    def proposal(self) -> ev.Proposed | None:
        """None if a model asked for it."""
        return self.asked if isinstance(self.asked, ev.Proposed) else None

    @property
    def kind(self) -> ev.OperationKind:
        return self.proposal.kind if self.proposal else "call"

    @property
    def key(self) -> str:
        """Its idempotency key, which may be that of an earlier call."""
        borrowed = (attempt.key for attempt in reversed(self.attempts) if attempt.key)
        return next(borrowed, None) or ids.call_key(self.nonce, self.id)

    @property
    def outermost(self) -> "CallRecord":
        return self.parent.outermost if self.parent else self

    @property
    def model_text(self) -> str:
        """What the model wrote beside the call, or beside the one that it is part of."""
        asked = self.outermost.asked
        return text_of(asked.parts).strip() if isinstance(asked, ev.Replied) else ""

    @property
    def started_at(self) -> datetime | None:
        """When its latest attempt, or its delegation, began."""
        start = self.attempts[-1] if self.attempts else self.child
        return start.ts if start else None

    @property
    def happened(self) -> ev.Resolved | None:
        """The resolution that says that it took effect, if there is one."""
        return self.resolution if self.resolution and self.resolution.happened else None

    @property
    def is_final(self) -> bool:
        """Whether its outcome can no longer change. A late result can overturn a verdict that it did not happen."""
        return self.result is not None and (self.doubt is None or self.happened is not None)


class Withholding(NamedTuple):
    arguments: bool
    """Edited ones too, since an edit may keep most of what was asked for."""
    result: bool


NOTHING_WITHHELD = Withholding(False, False)


class CallHistory:
    """A pure fold. Add one journal's events in order, from any point: those about an earlier call are passed over.

    With `keep_final=False`, it forgets each call whose outcome is final. Take what you need from the records that
    `add` returns.

    A sub-agent's doubts, resolutions and decisions are in the root's journal. To have them in its records, keep final
    calls, and add those events after its own. In a fork, the calls before `fork` were made by the source, under the
    source's keys.
    """

    def __init__(self, keep_final: bool = True) -> None:
        self.calls: dict[str, CallRecord] = {}
        """By id, in the order in which they were asked for."""
        self.open: dict[str, CallRecord] = {}
        """Those that have no result."""
        self.withheld: set[int] = set()
        """The `seq` of each event whose content is kept from the model."""
        self._keep_final, self._nonce = keep_final, ""
        self._finished_tasks: list[CallRecord] = []
        self._reversed: dict[str, str] = {}
        """For each reversal, the call that its undos count as part of."""

    def add(self, event: ev.Event) -> list[CallRecord]:
        """Returns the records of the calls that the event asks for or names."""
        if isinstance(event, ev.Replied):
            return [self._ask(p.id, p.name, p.arguments, event) for p in event.parts if isinstance(p, Call)]
        if isinstance(event, ev.Proposed):
            return [self._ask(event.call, event.tool, event.arguments, event)]
        if isinstance(event, ev.UndoRequested):
            self._reversed[reversal_id(event.call)] = self._reversed.get(event.call, event.call)
        if call := self.calls.get(getattr(event, "call", "")):
            self._update(call, event)
            if call.is_final and not self._keep_final:
                del self.calls[call.id]
            return [call]
        match event:
            case ev.SessionStart():
                self._nonce = event.nonce
            case ev.Withheld():
                self.withheld.add(event.target)
            case ev.Notice(topic="tasks"):
                while self._finished_tasks:
                    self._finished_tasks.pop().notice_seq = event.seq
            case ev.TurnEnd():
                self._finished_tasks.clear()
        return []

    def _ask(self, id: str, tool: str, arguments: dict[str, Any], asked: ev.Replied | ev.Proposed) -> CallRecord:
        parent_id = getattr(asked, "parent", None) or ""
        parent = self.calls.get(self._reversed.get(parent_id, parent_id))
        call = self.calls[id] = self.open[id] = CallRecord(id, tool, asked, arguments, self._nonce, parent)
        return call

    def _update(self, call: CallRecord, event: ev.Event) -> None:
        match event:
            case ev.CallStarted():
                call.attempts.append(event)
            case ev.CallResult():
                call.result = event
                self.open.pop(call.id, None)
                if call.receipt:
                    self._finished_tasks.append(call)
            case ev.Claimed():
                call.claims.append(event)
            case ev.CallWaiting() if event.question:
                call.questions[event.question] = event
            case ev.Decided():
                call.decisions.append(event)
            case ev.CallEdited():
                call.arguments = event.arguments
            case ev.ChildPrepared():
                call.child = event
            case ev.CallReceipt():
                call.receipt = event
            case ev.Doubted():
                call.doubt, call.resolution = event, None
            case ev.Resolved():
                call.resolution = event

    def withholding(self, call: CallRecord, inherited: Withholding = NOTHING_WITHHELD) -> Withholding:
        """What a model must not be told of a call. `inherited` is that of the delegation that it was made for."""
        if call.parent:
            inherited = self.withholding(call.parent, inherited)
        result = call.notice_seq in self.withheld or bool(call.result and call.result.seq in self.withheld)
        # An inner call may get the outer one's arguments and echo them, and its result may become the outer one's.
        return Withholding(inherited.arguments or call.asked.seq in self.withheld, any(inherited) or result)
