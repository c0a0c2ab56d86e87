"""The fold: what a journal's events add up to. Each event costs the same, however many came before."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from outlast import events as ev
from outlast.core.operations import amendments
from outlast.core.operations.operation import WAIT_KINDS, Inconsistent, Operation
from outlast.core.state.children import Children
from outlast.core.state.guarded import GuardedCalls
from outlast.core.state.history import ModelHistory, blanked, cut_short, tool_message
from outlast.core.state.packing import Archive
from outlast.core.state.shared import AboutOperation, SharedState
from outlast.core.text import digest
from outlast.messages import (
    NO_USAGE,
    AssistantMessage,
    Call,
    Content,
    Message,
    ToolMessage,
    Usage,
    UserMessage,
    text_of,
)

ANY_TEXT = ""
"""In place of the digest of an input that a hook replaced or refused. A retry then matches by its id alone."""


def fingerprint(content: Content, hook: ev.HookAnswer | None) -> str:
    return ANY_TEXT if hook == "replaced" else digest(content)


class MarkNeeded(Exception):
    """A rewind names a checkpoint whose context was not kept. Fold again, with that checkpoint in `marks`."""


@dataclass(slots=True)
class TurnRecord:
    """What is kept of a turn after it has ended."""

    usage: Usage = NO_USAGE
    answer: int = 0
    """The `seq` of its last reply."""
    end: ev.TurnEnd | None = None

    @classmethod
    def refused(cls, event: ev.InputRefused) -> "TurnRecord":
        """Stands for the turn that a refused input never got."""
        return cls(end=ev.TurnEnd("stopped", f"refused ({event.reason})"))


@dataclass(slots=True)
class Turn:
    seq: int
    prompt: str
    """A digest."""
    talks: bool = False
    record: TurnRecord = field(default_factory=TurnRecord)
    inputs: list[int] = field(default_factory=list)
    steps: int = 0
    seconds: float = 0
    """How long its earlier runs took."""
    batch: list[Operation] = field(default_factory=list)
    """The calls of the last reply, until the model can be sent a result or a receipt for each."""
    open: dict[str, Operation] = field(default_factory=dict)
    """The model's calls that have no result."""
    unanswered: dict[str, Operation] = field(default_factory=dict)
    """Those of them that have no receipt either. The model cannot be asked while there are any."""
    tasks: dict[str, Operation] = field(default_factory=dict)
    """The calls that got a receipt, until the model has been told of their outcome."""
    finished_tasks: list[Operation] = field(default_factory=list)
    reply: ev.Replied | None = None
    """The last reply, if it had no calls and nothing has been said since."""
    last_reply: ev.Replied | None = None
    unreported: list[tuple[Call, ev.ReconciliationReason]] = field(default_factory=list)
    """The calls with a synthetic result that no reconciliation event has listed yet."""
    failed_rounds: int = 0
    warned: bool = False
    stalls: int = 0
    """Malformed or paused replies in a row."""
    invalid_answers: int = 0
    stopping: ev.TurnStopping | None = None
    instructions: str | None = None
    """What the agent's function gave for this turn."""
    enabled: dict[str, bool] = field(default_factory=dict)


class State:
    def __init__(self, marks: Iterable[int] = ()) -> None:
        self.seq = 0
        self.format = ev.FORMAT
        self.start = ev.SessionStart(ev.FORMAT, "", "", "")
        self.last_stop: ev.InFlightEnd | None = None
        """How the last writer's run ended. None while one is running, and also if its process died."""
        self.end: ev.SessionEnd | None = None
        self.session_context: dict[str, Any] = {}
        """The application's, which no model sees. A child has none of its own."""
        self.configured = ev.Configured("", "")
        self.context = ModelHistory()
        self.replies = 0
        self.has_cut_results = False
        self.withheld: set[int] = set()
        self.turn: Turn | None = None
        """The open turn."""
        self.last: Turn | None = None
        """The newest turn, open or not."""
        self.open: dict[str, Operation] = {}
        """Every operation that has no result, steps and waits included."""
        self.undos: dict[str, Operation] = {}
        """Those of them that are undos."""
        self.queue: list[ev.MessageQueued] = []
        self.requests: Archive[tuple[str, TurnRecord | None]] = Archive()
        """For each request id, a digest of its text and, once it is delivered, its turn."""
        self.refusals: dict[str, ev.InputRefused] = {}
        """By request id."""
        self.instructions = ""
        """The last that an agent's function gave."""
        self.handles = Children()
        self.status_sources: dict[str, int] = {}
        """For each child, the result that its last status quotes."""
        self.shared = SharedState()
        self.guarded: GuardedCalls | None = None
        """Set if this is the journal of a guard's scope."""
        self.suspending: ev.SuspendRequested | None = None
        self.items: Archive[None] = Archive()
        """The inbox items that have been moved here."""
        self.trace: str | None = None
        self._run_start: ev.Event | None = None
        self._last_sign_of_life: ev.Event | None = None
        self._marks = Counter(marks)
        self._marked: dict[int, tuple[ModelHistory, ev.Configured]] = {}

    @property
    def id(self) -> str:
        return self.start.id

    @property
    def has_ended(self) -> bool:
        """Whether it is over for good. One that was moved goes on elsewhere, with the mail that came in time."""
        return self.end is not None and self.end.reason == "ended"

    @property
    def doubts(self) -> dict[str, Operation]:
        return self.shared.doubts

    @property
    def unchecked(self) -> list[ev.MessageQueued]:
        """The queued messages that no `input` hook has seen."""
        return [message for message in self.queue if message.hook is None]

    @property
    def open_turn(self) -> Turn:
        if self.turn is None:
            raise Inconsistent("no turn is open")
        return self.turn

    def apply(self, event: ev.Event) -> None:
        kind, seq = type(event), self.seq + 1
        if event.seq != seq:
            raise Inconsistent(f"seq is {event.seq} where {seq} belongs")
        if (seq == 1) != (kind is ev.SessionStart):
            raise Inconsistent("session_start must come first, and only there")
        _FOLDS[kind](self, event)
        if self.guarded:
            self.guarded.apply(event, self.open, self.shared.doubts)
        if item := getattr(event, "item", None):
            self.items[item] = None
        self.seq = seq

    # Sessions, and the runs of their writers

    def _session_start(self, event: ev.SessionStart) -> None:
        self.start, self.format = event, event.format
        self.context.told_through_seq, self.session_context = event.heard, event.context or {}
        self.guarded = GuardedCalls() if event.agent == ev.GUARD else None

    def _context_set(self, event: ev.ContextSet) -> None:
        self.session_context = event.context

    def _format(self, event: ev.FormatRaised) -> None:
        self.format = max(self.format, event.format)
        self.last_stop = None  # As for a checkpoint.

    def _checkpoint(self, event: ev.Checkpoint) -> None:
        self.last_stop = None  # A crash may keep this line and lose the `in_flight_start` after it.
        if event.seq in self._marks:
            self._marked[event.seq] = (self.context.without(()), self.configured)

    def _in_flight_start(self, event: ev.InFlightStart) -> None:
        self._count_seconds(self._last_sign_of_life)  # Of a run that died.
        self.last_stop = self.suspending = None
        self._run_start, self.trace = event, event.trace or self.trace

    def _in_flight_end(self, event: ev.InFlightEnd) -> None:
        self._count_seconds(event)
        self.last_stop, self.suspending = event, None

    def _count_seconds(self, last: ev.Event | None) -> None:
        if self.turn and self._run_start and last:
            by_wall_clock = max(0.0, (last.ts - self._run_start.ts).total_seconds())
            self.turn.seconds += by_wall_clock if last.elapsed is None else last.elapsed
        self._run_start = self._last_sign_of_life = None

    def _session_end(self, event: ev.SessionEnd) -> None:
        self.end = event

    # Turns

    def _turn_start(self, event: ev.TurnStart) -> None:
        if self.turn:
            raise Inconsistent("a turn is already open")
        self.turn = self.last = Turn(event.seq, digest(event.prompt), event.talks)
        self.shared.follow_up = False
        self._deliver_queue(event)
        if event.prompt is not None:
            self._note_request(event.request_id, event.prompt, event.hook)
            self._deliver(event.seq, event.prompt, event.request_id)
        if not self.turn.inputs:  # An imported history, or a follow-up, goes on with the last task.
            self.turn.inputs = [m.seq for m in self.context.messages if isinstance(m, UserMessage)][-1:]

    def _message(self, event: ev.MessageQueued) -> None:
        self.queue.append(event)
        self._note_request(event.request_id, event.content, event.hook)

    def _note_request(self, request_id: str | None, content: Content, hook: ev.HookAnswer | None) -> None:
        if request_id is not None:
            self.requests[request_id] = (fingerprint(content, hook), None)

    def _turn_prepared(self, event: ev.TurnPrepared) -> None:
        self.open_turn.enabled |= event.enabled
        if event.unchanged or event.instructions is not None:
            self.instructions = self.instructions if event.instructions is None else event.instructions
            self.open_turn.instructions = self.instructions

    def _input_checked(self, event: ev.InputChecked) -> None:
        message = self.queue[at := self._queued_at(event.target)]
        hook = "replaced" if event.content else "passed"
        self.queue[at] = replace(message, content=event.content or message.content, hook=hook)

    def _input_refused(self, event: ev.InputRefused) -> None:
        if event.target:
            del self.queue[self._queued_at(event.target)]
        if event.request_id is not None:
            self.requests[event.request_id] = (ANY_TEXT, TurnRecord.refused(event))
            self.refusals[event.request_id] = event

    def _queued_at(self, seq: int) -> int:
        at = bisect_left(self.queue, seq, key=lambda message: message.seq)
        if at == len(self.queue) or self.queue[at].seq != seq:
            raise Inconsistent(f"event {seq} is no queued message")
        return at

    def _deliver_queue(self, _: ev.Event) -> None:
        for message in self.queue:
            self._deliver(message.seq, message.content, message.request_id)
        self.queue = []

    def _deliver(self, seq: int, content: Content, request_id: str | None) -> None:
        self._say(seq, content)
        self.open_turn.inputs.append(seq)
        if request_id is not None:
            self.requests[request_id] = (self.requests[request_id][0], self.open_turn.record)

    def _say(self, seq: int, content: Content) -> None:
        if self.turn:
            self._require_answers().reply = None
        self._add(UserMessage(content, seq=seq))

    def _add(self, message: Message) -> None:
        self.context.messages.append(blanked(message) if message.seq in self.withheld else message)

    def _require_answers(self) -> Turn:
        if (turn := self.open_turn).unanswered:
            raise Inconsistent("a call is still open")
        return turn

    def _configured(self, event: ev.Configured) -> None:
        if event.prefix != self.configured.prefix:
            self.context.bound_from = len(self.context.messages)
        self.context.memo = {}
        self.configured = event

    def _notice(self, event: ev.Notice) -> None:
        self._say(event.seq, event.text)
        self.context.told_through_seq = max(self.context.told_through_seq, event.heard)
        if event.topic == "resolutions":
            self.shared.follow_up = False
        elif event.topic == "failures":
            self.open_turn.warned = True
        elif event.topic == "output":
            self.open_turn.invalid_answers += 1
        elif event.topic == "tasks":
            while self.open_turn.finished_tasks:
                del self.open_turn.tasks[self.open_turn.finished_tasks.pop().id]

    def _reply(self, event: ev.Replied) -> None:
        turn = self._require_answers()
        self._last_sign_of_life = turn.last_reply = event
        self.replies += 1
        turn.steps += 1
        turn.record.usage += event.usage
        turn.record.answer = event.seq
        for part in event.parts:
            if isinstance(part, Call):
                operation = Operation(
                    part.id, part.name, part.arguments, self.start.nonce, event.as_of, event.seq, part
                )
                self.open[part.id] = turn.open[part.id] = turn.unanswered[part.id] = operation
                turn.batch.append(operation)
        turn.reply = None if turn.batch else event
        turn.stalls = turn.stalls + 1 if not turn.batch and event.stop in ("tool_use", "pause") else 0
        if turn.batch or event.stop == "pause" or (event.stop != "tool_use" and text_of(event.parts).strip()):
            author = event.model or self.configured.model
            self.context.messages.append(AssistantMessage(event.parts, author, seq=event.seq))
        tokens = event.usage.total_tokens if event.context_tokens is None else event.context_tokens
        self.context.counted = (tokens, len(self.context.messages))

    def _billed(self, event: ev.Billed) -> None:
        if self.turn:
            self.turn.record.usage += event.usage

    def _suspend(self, event: ev.SuspendRequested) -> None:
        self.suspending = event

    def _turn_stopping(self, event: ev.TurnStopping) -> None:
        self.open_turn.stopping = event

    def _reconciliation(self, event: ev.ReconciliationEvent) -> None:
        if self.turn:
            self.turn.unreported = [entry for entry in self.turn.unreported if entry[1] != event.reason]
            if event.is_malformed:
                self.turn.reply = None

    def _turn_end(self, event: ev.TurnEnd) -> None:
        if self.open:
            raise Inconsistent("a call is still open")
        self.open_turn.record.end = event
        self.turn = self.suspending = None
        self.handles.abandon()
        self.shared.end_turn(event.status == "completed")

    # Operations

    def _open(self, id: str) -> Operation:
        if (operation := self.open.get(id)) is None:
            raise Inconsistent(f"call {id} is not open")
        return operation

    def _proposed(self, event: ev.Proposed) -> None:
        parent = self._open(event.parent) if event.parent else None
        operation = self.open[event.call] = Operation(
            event.call, event.tool, event.arguments, self.start.nonce, event.as_of, event.seq, None, event, parent
        )
        if event.kind == "undo":
            self.undos[event.call] = operation
        if parent:
            (parent.undos if event.kind == "undo" else parent.steps)[event.name] = operation
            parent.entries = 0
        if kind := WAIT_KINDS.get(event.kind):
            question = str(event.arguments.get("token", event.call))
            operation.apply(ev.CallWaiting(event.call, event.tool, kind=kind, question=question, until=event.until))

    def _progress(self, event: ev.CallStarted | ev.BodyEntered | ev.BodyFailed | ev.TaskCancelled) -> None:
        self._last_sign_of_life = event
        self._open(event.call).apply(event)

    def _abandoned(self, event: ev.Abandoned) -> None:
        if (step := self._open(event.parent).steps.get(event.name)) is None:
            raise Inconsistent(f"call {event.parent} has no step {event.name!r}")
        step.apply(event)

    def _call_amended(self, event: ev.CallChecked | ev.CallEdited) -> None:
        self._open(event.call).apply(event)

    def _call_waiting(self, event: ev.CallWaiting) -> None:
        if event.doubt and event.kind != "repeat" and not self.start.root and event.doubt not in self.doubts:
            raise Inconsistent(f"call {event.doubt} is not in doubt")
        self._open(event.call).apply(event)

    def _child_prepared(self, event: ev.ChildPrepared) -> None:
        self._open(event.call).apply(event)
        self.handles.prepared(event)

    def _child_confirmed(self, event: ev.ChildConfirmed) -> None:
        self.handles.confirmed(event)

    def _call_receipt(self, event: ev.CallReceipt) -> None:
        turn = self.open_turn
        if (operation := turn.unanswered.get(event.call)) is None:
            raise Inconsistent(f"call {event.call} cannot get a receipt")
        operation.apply(event)
        turn.tasks[event.call] = operation
        self._answer(turn, operation)

    def _call_result(self, event: ev.CallResult) -> None:
        self._last_sign_of_life = event
        operation = self._open(event.call)
        operation.apply(event)
        del self.open[event.call]
        if operation.parent:
            operation.parent.entries = 0
            self.undos.pop(event.call, None)
        if operation.call is None:
            return
        turn = self.open_turn
        del turn.open[event.call]
        self.has_cut_results |= event.shown is not None
        if event.reason:
            turn.unreported.append((operation.call, event.reason))
        if event.child:
            turn.record.usage += event.child.usage
            if operation.child:
                self.handles.settled(operation.child.agent_id, event, event.child)
                if event.child.result != "undelivered":
                    self.status_sources[operation.child.agent_id] = event.seq
        if operation.receipt:
            turn.finished_tasks.append(operation)
        else:
            self._answer(turn, operation)

    def _answer(self, turn: Turn, operation: Operation) -> None:
        """A reply's results join the history together and in order, once each of its calls is answered."""
        del turn.unanswered[operation.id]
        if turn.unanswered:
            return
        turn.failed_rounds += 1
        for each in turn.batch:
            receipt = each.receipt
            result = ev.CallResult(each.id, each.tool, receipt.content, seq=receipt.seq) if receipt else each.result
            if result and each.call:
                self._add(amendments.noted(each, tool_message(each.call, result)))
                turn.failed_rounds = turn.failed_rounds if result.is_error else 0
        turn.batch, turn.warned = [], False

    def _guarded(self, event: ev.Claimed | ev.Seen) -> None:
        if self.guarded is None:
            raise Inconsistent(f"{event.type} belongs only in the journal of a guard's scope")

    # What the root holds for the whole tree

    def _about_operation(self, event: AboutOperation) -> None:
        self.shared.apply(event, self.open.get(event.call))

    def _signal(self, event: ev.Signalled) -> None:
        self.shared.signalled(event)

    def _token_issued(self, event: ev.TokenIssued) -> None:
        self.shared.token_issued(event)

    def _notified(self, event: ev.Notified) -> None:
        self.shared.notified[event.delivery] = None

    def _gave_up(self, event: ev.GaveUp) -> None:
        self.shared.gave_up = event

    # Changes to what the model sees

    def _compaction(self, event: ev.Compacted) -> None:
        messages, retain = self.context.messages, set(event.retain)
        cut = len(messages) - event.keep
        task = [message for message in messages[:cut] if message.seq in retain]
        self.context = self.context.rebuilt([*task, UserMessage(event.summary, seq=event.seq), *messages[cut:]])
        if self.turn:
            self.turn.record.usage += event.usage

    def _reasoning_dropped(self, _: ev.ReasoningDropped) -> None:
        self.context = self.context.without_reasoning()

    def _attachments_dropped(self, event: ev.AttachmentsDropped) -> None:
        self.context = self.context.without_attachments(event.places)

    def _withheld(self, event: ev.Withheld) -> None:
        self.withheld.add(event.target)
        self.context = self.context.without(self.withheld)

    def _rewind(self, event: ev.Rewound) -> None:
        if event.to not in self._marked:
            raise Inconsistent(f"event {event.to} is no checkpoint") if event.to in self._marks else MarkNeeded
        context, self.configured = self._marked[event.to]
        self._marks[event.to] -= 1
        if not self._marks[event.to]:
            del self._marks[event.to], self._marked[event.to]
        self.context = context.without(self.withheld)
        if event.notice:
            self._say(event.seq, event.notice)

    def _fork(self, _: ev.Forked) -> None:
        self.handles, self.shared, self.queue, self.requests = Children(), SharedState(), [], Archive()
        self.context.told_through_seq, self.refusals = 0, {}

    def _imported(self, event: ev.Imported) -> None:
        message = replace(event.message, seq=event.seq)
        if event.shown is not None and isinstance(message, ToolMessage):
            message = replace(message, content=cut_short(message.content, event.shown, event.seq))
            self.has_cut_results = True
        self.context.messages.append(message)


_FOLDS: dict[type[ev.Event], Callable[[State, Any], None]] = {
    ev.SessionStart: State._session_start,
    ev.ContextSet: State._context_set,
    ev.FormatRaised: State._format,
    ev.Checkpoint: State._checkpoint,
    ev.InFlightStart: State._in_flight_start,
    ev.InFlightEnd: State._in_flight_end,
    ev.SessionEnd: State._session_end,
    ev.TurnStart: State._turn_start,
    ev.MessageQueued: State._message,
    ev.TurnPrepared: State._turn_prepared,
    ev.InputChecked: State._input_checked,
    ev.InputRefused: State._input_refused,
    ev.Steered: State._deliver_queue,
    ev.Configured: State._configured,
    ev.Notice: State._notice,
    ev.Replied: State._reply,
    ev.Billed: State._billed,
    ev.SuspendRequested: State._suspend,
    ev.TurnStopping: State._turn_stopping,
    ev.ReconciliationEvent: State._reconciliation,
    ev.TurnEnd: State._turn_end,
    ev.Proposed: State._proposed,
    ev.CallWaiting: State._call_waiting,
    ev.CallChecked: State._call_amended,
    ev.CallEdited: State._call_amended,
    ev.CallStarted: State._progress,
    ev.BodyEntered: State._progress,
    ev.BodyFailed: State._progress,
    ev.TaskCancelled: State._progress,
    ev.Abandoned: State._abandoned,
    ev.CallReceipt: State._call_receipt,
    ev.ChildPrepared: State._child_prepared,
    ev.ChildConfirmed: State._child_confirmed,
    ev.CallResult: State._call_result,
    ev.Claimed: State._guarded,
    ev.Seen: State._guarded,
    ev.Doubted: State._about_operation,
    ev.Resolved: State._about_operation,
    ev.Repeated: State._about_operation,
    ev.Decided: State._about_operation,
    ev.Answered: State._about_operation,
    ev.Expired: State._about_operation,
    ev.Signalled: State._signal,
    ev.TokenIssued: State._token_issued,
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
