"""The fold: what a journal's events add up to. Each event costs the same, however many came before.

Each part of the state has a module beside this one. Here an event is handed to the parts that it concerns.
"""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from outlast import events as ev
from outlast.core.operations import amendments, reversal
from outlast.core.operations.operation import WAIT_KINDS, Operation
from outlast.core.operations.phases import Inconsistent
from outlast.core.state.archive import Archive
from outlast.core.state.children import Children
from outlast.core.state.guarded import GuardedCalls
from outlast.core.state.history import ModelHistory, blanked, cut_short, tool_message
from outlast.core.state.inputs import Inputs
from outlast.core.state.matches import Matches, recorded_match
from outlast.core.state.rewinds import Rewinds
from outlast.core.state.runs import Runs
from outlast.core.state.shared import AboutOperation, SharedState
from outlast.core.state.turn import Turn, TurnRecord
from outlast.core.text import digest
from outlast.messages import AssistantMessage, Content, Message, ToolMessage, UserMessage, text_of


class State(Struct, eq=False):
    seq: int = 0
    format: int = ev.FORMAT
    start: ev.SessionStart = ev.SessionStart(ev.FORMAT, "", "", "")
    end: ev.SessionEnd | None = None
    context: dict[str, Any] = {}
    """The application's, which no model sees. A child has none of its own."""
    runs: Runs = field(default_factory=Runs)
    inputs: Inputs = field(default_factory=Inputs)
    items: Archive[None] = field(default_factory=lambda: Archive(None))
    """The inbox items that have been moved here."""

    turn: Turn | None = None
    """The open turn."""
    ended_turn: Turn | None = None
    """The newest turn, if it has ended."""
    open: dict[str, Operation] = {}
    """Every operation that has no result, steps and waits included."""
    undos: dict[str, Operation] = {}
    """Those of them that are undos."""
    matches: Matches = field(default_factory=Matches)
    children: Children = field(default_factory=Children)
    shared: SharedState = field(default_factory=SharedState)
    guarded: GuardedCalls | None = None
    """Set if this is the journal of a guard's scope."""

    history: ModelHistory = field(default_factory=ModelHistory)
    rewinds: Rewinds = field(default_factory=Rewinds)
    configured: ev.Configured = ev.Configured("", "")
    instructions: str = ""
    """The last that an agent's function gave."""
    replies: int = 0
    has_cut_results: bool = False
    has_had_tasks: bool = False
    withheld: set[int] = set()

    @property
    def id(self) -> str:
        return self.start.id

    @property
    def has_ended(self) -> bool:
        """Whether it is over for good. One that was moved goes on elsewhere, with the mail that came in time."""
        return self.end is not None and self.end.reason == "ended"

    @property
    def last(self) -> Turn | None:
        """The newest turn, open or not."""
        return self.turn or self.ended_turn

    @property
    def open_turn(self) -> Turn:
        if self.turn is None:
            raise Inconsistent("no turn is open")
        return self.turn

    def turn_of(self, request_id: str) -> TurnRecord | None:
        """The turn that took this request, once one has."""
        if self.turn and request_id in self.turn.request_ids:
            return self.turn.record
        return seen.record if (seen := self.inputs.requests.get(request_id)) else None

    def was_shown(self, success: ev.Success, reply: int) -> bool:
        """Whether the request for the reply with this `seq` held that call's result, or a notice about it."""
        own = success.result if success.session in ("", self.id) else None
        seqs = filter(None, (own, self.matches.told.get(success.call)))
        return any(seq < reply and seq not in self.withheld and self.history.holds(seq) for seq in seqs)

    def apply(self, event: ev.Event) -> None:
        kind, seq = type(event), self.seq + 1
        if event.seq != seq:
            raise Inconsistent(f"seq is {event.seq} where {seq} belongs")
        if (seq == 1) != (kind is ev.SessionStart):
            raise Inconsistent("session_start must come first, and only there")
        _FOLDS[kind](self, event)
        if self.guarded:
            self.guarded.apply(event, self.open, self.shared)
        if item := getattr(event, "item", None):
            self.items[item] = None
        self.seq = seq

    # Sessions, and the runs of their writers

    def _session_start(self, event: ev.SessionStart) -> None:
        self.start, self.format = event, event.format
        self.history.told_through_seq, self.context = event.heard, event.context or {}
        self.guarded = GuardedCalls() if event.agent == ev.GUARD else None

    def _context_set(self, event: ev.ContextSet) -> None:
        self.context = event.context

    def _format(self, event: ev.FormatRaised) -> None:
        self.format = max(self.format, event.format)
        self.runs.last_stop = None  # As for a checkpoint.

    def _checkpoint(self, event: ev.Checkpoint) -> None:
        self.runs.last_stop = None  # A crash may keep this line and lose the `in_flight_start` after it.
        self.rewinds.passed(event.seq, self.history, self.configured)

    def _run_boundary(self, event: ev.InFlightStart | ev.InFlightEnd) -> None:
        seconds = self.runs.started(event) if isinstance(event, ev.InFlightStart) else self.runs.stopped(event)
        if self.turn:
            self.turn.seconds += seconds

    def _suspend(self, event: ev.SuspendRequested) -> None:
        self.runs.suspending = event

    def _session_end(self, event: ev.SessionEnd) -> None:
        self.end = event

    # Turns

    def _turn_start(self, event: ev.TurnStart) -> None:
        if self.turn:
            raise Inconsistent("a turn is already open")
        self.turn, self.ended_turn = Turn(event.seq, digest(event.prompt), event.talks), None
        self.shared.follow_up = False
        self.matches.unreported = {} if self.start.root else None
        self._deliver_queue(event)
        if event.prompt is not None:
            self.inputs.note_request(event.request_id, event.prompt, event.hook)
            self._deliver(event.seq, event.prompt, event.request_id)
        if not self.turn.inputs:  # An imported history, or a follow-up, goes on with the last task.
            self.turn.inputs = [m.seq for m in self.history.messages if isinstance(m, UserMessage)][-1:]

    def _turn_prepared(self, event: ev.TurnPrepared) -> None:
        self.open_turn.enabled |= event.enabled
        if event.unchanged or event.instructions is not None:
            self.instructions = self.instructions if event.instructions is None else event.instructions
            self.open_turn.instructions = self.instructions

    def _deliver_queue(self, _: ev.Event) -> None:
        for message in self.inputs.queue:
            self._deliver(message.seq, message.content, message.request_id)
        self.inputs.queue = []

    def _deliver(self, seq: int, content: Content, request_id: str | None) -> None:
        self._say(seq, content)
        self.open_turn.inputs.append(seq)
        if request_id is not None:
            self.open_turn.request_ids.add(request_id)

    def _say(self, seq: int, content: Content) -> None:
        if self.turn:
            self.turn.require_answers()
            self.turn.reply = None
        self._add(UserMessage(content, seq=seq))

    def _add(self, message: Message) -> None:
        self.history.messages.append(blanked(message) if message.seq in self.withheld else message)

    def _configured(self, event: ev.Configured) -> None:
        if event.prefix != self.configured.prefix:
            self.history.bound_from = len(self.history.messages)
        self.history.kept = {}
        self.configured = event

    def _notice(self, event: ev.Notice) -> None:
        self._say(event.seq, event.text)
        self.history.told_through_seq = max(self.history.told_through_seq, event.heard)
        results = [task.result for task in self.open_turn.finished_tasks] if event.topic == "tasks" else []
        for call in (*event.calls, *(result.repeats or result.call for result in results if result)):
            self.matches.told[call] = event.seq
        if event.topic == "resolutions":
            self.shared.follow_up = False
        elif event.topic != "history":
            self.open_turn.noticed(event)

    def _reply(self, event: ev.Replied) -> None:
        turn = self.open_turn
        turn.replied(event, self.start.nonce)
        self.open |= turn.unanswered
        self.runs.last_sign_of_life = event
        self.replies += 1
        if turn.reply and event.stop == "end":
            self.inputs.answered()
        if turn.batch or event.stop == "pause" or (event.stop != "tool_use" and text_of(event.parts).strip()):
            author = event.model or self.configured.model
            self.history.messages.append(AssistantMessage(event.parts, author, seq=event.seq))
        tokens = event.usage.total_tokens if event.context_tokens is None else event.context_tokens
        self.history.counted = (tokens, len(self.history.messages))

    def _billed(self, event: ev.Billed | ev.Compacted) -> None:
        if self.turn:
            self.turn.record.usage += event.usage

    def _turn_stopping(self, event: ev.TurnStopping) -> None:
        self.open_turn.stopping = event
        self.inputs.answered()

    def _reconciliation(self, event: ev.ReconciliationEvent) -> None:
        if self.turn:
            self.turn.reconciled(event)

    def _turn_end(self, event: ev.TurnEnd) -> None:
        if not all((operation.parent or operation).reversal for operation in self.open.values()):
            raise Inconsistent("a call is still open")
        turn = self.ended_turn = self.open_turn
        turn.record.end = event
        self.turn = self.runs.suspending = None
        self.inputs.turn_ended(turn)
        self.children.abandon()
        self.shared.end_turn(event.status == "completed")

    # Operations

    def _open(self, id: str) -> Operation:
        if (operation := self.open.get(id)) is None:
            raise Inconsistent(f"call {id} is not open")
        return operation

    def _proposed(self, event: ev.Proposed) -> None:
        parent = self._open(event.parent) if event.parent else None
        operation = self.open[event.call] = Operation(event, self.start.nonce, event.seq, event.as_of, parent)
        if event.kind == "undo":
            self.undos[event.call] = operation
        if parent:
            parent.note_progress()
        if kind := WAIT_KINDS.get(event.kind):
            question = str(event.arguments.get("token", event.call))
            operation.apply(ev.CallWaiting(event.call, event.tool, kind=kind, question=question, until=event.until))

    def _undo_requested(self, event: ev.UndoRequested) -> None:
        if event.call not in self.shared.unresolved:
            raise Inconsistent(f"call {event.call} is not partly done")
        call = reversal.begin(event, self.shared.doubts[event.call].event, self.shared.doubts, self.start.nonce)
        self.open[call.id] = self.undos[call.id] = call

    def _call_started(self, event: ev.CallStarted) -> None:
        self._progress(event)
        operation = self.open[event.call]
        operation.process = event.owner or (self.runs.current.process if self.runs.current else None)
        if not event.read_only and operation.kind != "undo":
            self.matches.began(operation, recorded_match(event, operation.arguments))
        if doubt := self.shared.doubts.get(event.call):
            doubt.note_attempt()

    def _progress(self, event: ev.CallStarted | ev.BodyEntered | ev.BodyFailed | ev.TaskCancelled) -> None:
        self.runs.last_sign_of_life = event
        self._open(event.call).apply(event)

    def _abandoned(self, event: ev.Abandoned) -> None:
        if (step := self._open(event.parent).body.steps.get(event.name)) is None:
            raise Inconsistent(f"call {event.parent} has no step {event.name!r}")
        step.apply(event)

    def _call_amended(self, event: ev.CallChecked | ev.CallEdited) -> None:
        self._open(event.call).apply(event)

    def _call_waiting(self, event: ev.CallWaiting) -> None:
        if event.doubt and event.kind != "repeat" and not self.start.root and event.doubt not in self.shared.doubts:
            raise Inconsistent(f"call {event.doubt} is not in doubt")
        self._open(event.call).apply(event)

    def _child_prepared(self, event: ev.ChildPrepared) -> None:
        self._open(event.call).apply(event)
        self.children.prepared(event)

    def _call_receipt(self, event: ev.CallReceipt) -> None:
        self.open_turn.sent_to_background(event)
        self.has_had_tasks = True
        if not (operation := self.open[event.call]).match_keys:
            self.matches.began(operation, event.match)
        self._add_answers(self.open_turn)

    def _call_result(self, event: ev.CallResult) -> None:
        self.runs.last_sign_of_life = event
        operation = self._open(event.call)
        if event.child and operation.child:
            self.children.settled(operation.child.agent_id, event, event.child)
        operation.apply(event)
        del self.open[event.call]
        self.matches.closed(operation, event)
        self.undos.pop(event.call, None)
        if operation.parent:
            operation.parent.note_progress()
        elif operation.call:
            self.has_cut_results |= event.shown is not None
            if event.repeats and not operation.receipt:  # A task's result reaches the model in a later notice.
                self.matches.told[event.repeats] = event.seq
            self.open_turn.closed(operation.call, event)
            self._add_answers(self.open_turn)

    def _add_answers(self, turn: Turn) -> None:
        for each in turn.take_answered():
            receipt = each.receipt
            result = ev.CallResult(each.id, each.tool, receipt.content, seq=receipt.seq) if receipt else each.result
            if result and each.call:
                self._add(amendments.noted(each, tool_message(each.call, result)))

    def _guarded(self, event: ev.Claimed | ev.Seen) -> None:
        if self.guarded is None:
            raise Inconsistent(f"{event.type} belongs only in the journal of a guard's scope")

    # What the root holds for the whole tree

    def subject_of(self, event: AboutOperation) -> Operation | None:
        """An open operation, or a finished step of one: a late result can overrule the answer that ended the step."""
        if event.call in self.open or not (isinstance(event, ev.Resolved) and event.overrides):
            return self.open.get(event.call)
        return next((step for step in self.steps() if step.id == event.call and step.doubt), None)

    def steps(self) -> Iterator[Operation]:
        """Of the open resumable calls, finished or not, with their undos."""
        for call in self.open.values():
            yield from (*call.body.steps.values(), *call.body.undos.values())

    def _about_operation(self, event: AboutOperation) -> None:
        self.shared.apply(event, self.subject_of(event))
        if isinstance(event, ev.Resolved):
            self.matches.resolved(self.shared.doubts[event.call].event, event)

    def _notified(self, event: ev.Notified) -> None:
        self.shared.notified[event.delivery] = None

    def _gave_up(self, event: ev.GaveUp) -> None:
        self.shared.gave_up = event

    # Changes to what the model sees

    def _compaction(self, event: ev.Compacted) -> None:
        self.history = self.history.compacted(event)
        self._billed(event)

    def _reasoning_dropped(self, _: ev.ReasoningDropped) -> None:
        self.history = self.history.without_reasoning()

    def _attachments_dropped(self, event: ev.AttachmentsDropped) -> None:
        self.history = self.history.without_attachments(event.places)

    def _withheld(self, event: ev.Withheld) -> None:
        self.withheld.add(event.target)
        self.history = self.history.without(self.withheld)

    def _rewind(self, event: ev.Rewound) -> None:
        for call in event.restored:
            self.matches.restored[call] = None
        history, self.configured = self.rewinds.take(event.to)
        self.history = history.without(self.withheld)
        if event.notice:
            self._say(event.seq, event.notice)

    def _fork(self, event: ev.Forked) -> None:
        self.matches.add(event.successes)
        self.children, self.shared, self.inputs = Children(), SharedState(), Inputs()
        self.open, self.undos = {}, {}  # A reversal can be open between turns.
        self.history.told_through_seq = 0

    def _imported(self, event: ev.Imported) -> None:
        message = replace(event.message, seq=event.seq)
        if event.shown is not None and isinstance(message, ToolMessage):
            message = replace(message, content=cut_short(message.content, event.shown, event.seq))
            self.has_cut_results = True
        self.history.messages.append(message)
        self.matches.import_message(message, event.ts.timestamp())


_FOLDS: dict[type[ev.Event], Callable[[State, Any], None]] = {
    ev.SessionStart: State._session_start,
    ev.ContextSet: State._context_set,
    ev.FormatRaised: State._format,
    ev.Checkpoint: State._checkpoint,
    ev.InFlightStart: State._run_boundary,
    ev.InFlightEnd: State._run_boundary,
    ev.SuspendRequested: State._suspend,
    ev.SessionEnd: State._session_end,
    ev.Retained: lambda state, event: None,
    ev.TurnStart: State._turn_start,
    ev.TurnPrepared: State._turn_prepared,
    ev.MessageQueued: lambda state, event: state.inputs.queued(event),
    ev.InputChecked: lambda state, event: state.inputs.checked(event),
    ev.InputRefused: lambda state, event: state.inputs.refused(event),
    ev.Steered: State._deliver_queue,
    ev.Configured: State._configured,
    ev.Notice: State._notice,
    ev.Replied: State._reply,
    ev.Billed: State._billed,
    ev.TurnStopping: State._turn_stopping,
    ev.ReconciliationEvent: State._reconciliation,
    ev.TurnEnd: State._turn_end,
    ev.Proposed: State._proposed,
    ev.UndoRequested: State._undo_requested,
    ev.CallWaiting: State._call_waiting,
    ev.CallChecked: State._call_amended,
    ev.CallEdited: State._call_amended,
    ev.CallStarted: State._call_started,
    ev.BodyEntered: State._progress,
    ev.BodyFailed: State._progress,
    ev.TaskCancelled: State._progress,
    ev.Abandoned: State._abandoned,
    ev.CallReceipt: State._call_receipt,
    ev.ChildPrepared: State._child_prepared,
    ev.ChildConfirmed: lambda state, event: state.children.confirmed(event),
    ev.CallResult: State._call_result,
    ev.Claimed: State._guarded,
    ev.Seen: State._guarded,
    ev.Doubted: State._about_operation,
    ev.Resolved: State._about_operation,
    ev.Repeated: State._about_operation,
    ev.Decided: State._about_operation,
    ev.Answered: State._about_operation,
    ev.Expired: State._about_operation,
    ev.Released: State._about_operation,
    ev.Signalled: lambda state, event: state.shared.signalled(event),
    ev.TokenIssued: lambda state, event: state.shared.token_issued(event),
    ev.Notified: State._notified,
    ev.GaveUp: State._gave_up,
    ev.Compacted: State._compaction,
    ev.ReasoningDropped: State._reasoning_dropped,
    ev.AttachmentsDropped: State._attachments_dropped,
    ev.Withheld: State._withheld,
    ev.Rewound: State._rewind,
    ev.Forked: State._fork,
    ev.Imported: State._imported,
}
