"""The fold: what a journal's events add up to. Each event costs the same, however many came before."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from outlast import events as ev
from outlast import handles
from outlast.core import ids
from outlast.core.context import Context, blanked, cut_short, tool_message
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


class Inconsistent(ValueError):
    """An event cannot follow those before it."""


class MarkNeeded(Exception):
    """A rewind names a checkpoint whose context was not kept. Fold again, with that checkpoint in `marks`."""


@dataclass(slots=True)
class CallState:
    call: Call
    nonce: str
    as_of: int
    attempt: int = 0
    policy: ev.Policy = "report"
    waiting: ev.CallWaiting | None = None
    child: ev.ChildPrepared | None = None
    result: ev.CallResult | None = None
    borrowed_key: str | None = None

    @property
    def key(self) -> str:
        return self.borrowed_key or ids.call_key(self.nonce, self.call.id)


@dataclass(slots=True)
class Receipt:
    """What is kept of a turn after it has ended."""

    usage: Usage = NO_USAGE
    answer: int = 0
    """The `seq` of its last reply."""
    end: ev.TurnEnd | None = None


@dataclass(slots=True)
class Turn:
    seq: int
    prompt: str
    """A digest."""
    receipt: Receipt = field(default_factory=Receipt)
    inputs: list[int] = field(default_factory=list)
    steps: int = 0
    seconds: float = 0
    batch: list[CallState] = field(default_factory=list)
    open: dict[str, CallState] = field(default_factory=dict)
    reply: ev.Replied | None = None
    """The last reply, if it had no calls and nothing has been said since."""
    unreported: list[tuple[Call, ev.ReconciliationReason]] = field(default_factory=list)
    failed_rounds: int = 0
    warned: bool = False
    stalls: int = 0
    """Malformed or paused replies in a row."""
    invalid_answers: int = 0
    stopping: ev.TurnStopping | None = None


@dataclass(slots=True)
class Doubt:
    record: ev.Doubted
    since: int
    resolution: ev.Resolved | None = None


class State:
    def __init__(self, marks: Iterable[int] = ()) -> None:
        self.seq = 0
        self.start = ev.SessionStart(ev.FORMAT, "", "", "")
        self.rest: ev.InFlightEnd | None = None
        """How the last stretch ended. None while one is open, also because its process died."""
        self.end: ev.SessionEnd | None = None
        self.configured = ev.Configured("", "")
        self.context = Context()
        self.replies = 0
        self.has_cut_results = False
        self.withheld: set[int] = set()
        self.turn: Turn | None = None
        """The open turn."""
        self.last: Turn | None = None
        """The newest turn, open or not."""
        self.queue: list[ev.MessageQueued] = []
        self.requests: dict[str, tuple[str, Receipt | None]] = {}
        """For each request id, a digest of its text and, once it is delivered, its turn."""
        self.handles = handles.HandleStore()
        self.status_sources: dict[str, int] = {}
        """For each child, the result that its last status quotes."""
        self.doubts: dict[str, Doubt] = {}
        self.decisions: dict[str, ev.Decided] = {}
        self.suspending: ev.SuspendRequested | None = None
        self.items: set[str] = set()
        """The inbox items that have been moved here."""
        self.trace: str | None = None
        self._uncounted = self._alive = self.start.ts
        self._marks = Counter(marks)
        self._marked: dict[int, tuple[Context, ev.Configured]] = {}

    @property
    def id(self) -> str:
        return self.start.id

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
        if item := getattr(event, "item", None):
            self.items.add(item)
        self.seq = seq

    # Sessions and stretches

    def _session_start(self, event: ev.SessionStart) -> None:
        self.start = event
        self.context.heard = event.heard

    def _checkpoint(self, event: ev.Checkpoint) -> None:
        self.rest = None  # A crash may keep this line and lose the `in_flight_start` after it.
        if event.seq in self._marks:
            self._marked[event.seq] = (self.context.without(()), self.configured)

    def _in_flight_start(self, event: ev.InFlightStart) -> None:
        self._count_seconds(event.ts)  # Of a stretch that died, up to its last sign of life.
        self.rest = self.suspending = None
        self.trace = event.trace or self.trace

    def _in_flight_end(self, event: ev.InFlightEnd) -> None:
        self._alive = event.ts
        self._count_seconds(event.ts)
        self.rest, self.suspending = event, None

    def _count_seconds(self, restart: datetime) -> None:
        if self.turn:
            self.turn.seconds += max(0.0, (self._alive - self._uncounted).total_seconds())
        self._uncounted = self._alive = restart

    def _session_end(self, event: ev.SessionEnd) -> None:
        self.end = event

    # Turns

    def _turn_start(self, event: ev.TurnStart) -> None:
        if self.turn:
            raise Inconsistent("a turn is already open")
        self.turn = self.last = Turn(event.seq, digest(event.prompt))
        self._deliver_queue(event)
        if event.prompt is not None:
            self._deliver(event.seq, event.prompt, event.request_id)
        if not self.turn.inputs:  # An imported history brings its own task.
            self.turn.inputs = [m.seq for m in self.context.messages if isinstance(m, UserMessage)][-1:]

    def _message(self, event: ev.MessageQueued) -> None:
        self.queue.append(event)
        if event.request_id is not None:
            self.requests[event.request_id] = (digest(event.content), None)

    def _deliver_queue(self, _: ev.Event) -> None:
        for message in self.queue:
            self._deliver(message.seq, message.content, message.request_id)
        self.queue = []

    def _deliver(self, seq: int, content: Content, request_id: str | None) -> None:
        self._say(seq, content)
        self.open_turn.inputs.append(seq)
        if request_id is not None:
            self.requests[request_id] = (digest(content), self.open_turn.receipt)

    def _say(self, seq: int, content: Content) -> None:
        if self.turn:
            self._require_answers().reply = None
        self._add(UserMessage(content, seq=seq))

    def _add(self, message: Message) -> None:
        self.context.messages.append(blanked(message) if message.seq in self.withheld else message)

    def _require_answers(self) -> Turn:
        if (turn := self.open_turn).open:
            raise Inconsistent("a call is still open")
        return turn

    def _configured(self, event: ev.Configured) -> None:
        if event.prefix != self.configured.prefix:
            self.context.bound_from = len(self.context.messages)
        self.context.memo = {}
        self.configured = event

    def _notice(self, event: ev.Notice) -> None:
        self._say(event.seq, event.text)
        self.context.heard = max(self.context.heard, event.heard)
        if event.topic == "failures":
            self.open_turn.warned = True
        elif event.topic == "output":
            self.open_turn.invalid_answers += 1

    def _reply(self, event: ev.Replied) -> None:
        turn = self._require_answers()
        self._alive = event.ts
        self.replies += 1
        turn.steps += 1
        turn.receipt.usage += event.usage
        turn.receipt.answer = event.seq
        for part in event.parts:
            if isinstance(part, Call):
                turn.open[part.id] = call = CallState(part, self.start.nonce, event.as_of)
                turn.batch.append(call)
        turn.reply = None if turn.batch else event
        turn.stalls = turn.stalls + 1 if not turn.batch and event.stop in ("tool_use", "pause") else 0
        if turn.batch or event.stop == "pause" or (event.stop != "tool_use" and text_of(event.parts).strip()):
            author = event.model or self.configured.model
            self.context.messages.append(AssistantMessage(event.parts, author, seq=event.seq))
        tokens = event.usage.total_tokens if event.context_tokens is None else event.context_tokens
        self.context.counted = (tokens, len(self.context.messages))

    def _billed(self, event: ev.Billed) -> None:
        if self.turn:
            self.turn.receipt.usage += event.usage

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
        self._require_answers().receipt.end = event
        self.turn = self.suspending = None
        self.handles = handles.abandon_running_agent_turns(self.handles)
        self.decisions = {}
        # A parked child may not have heard a resolution yet, so news is kept.
        self.doubts = {call: d for call, d in self.doubts.items() if not d.resolution or d.resolution.news}

    # Calls

    def _open(self, call: str) -> CallState:
        if not (found := self.turn and self.turn.open.get(call)):
            raise Inconsistent(f"call {call} is not open")
        return found

    def _call_waiting(self, event: ev.CallWaiting) -> None:
        if event.doubt and not self.start.root and event.doubt not in self.doubts:
            raise Inconsistent(f"call {event.doubt} is not in doubt")
        self._open(event.call).waiting = event

    def _call_started(self, event: ev.CallStarted) -> None:
        self._alive = event.ts
        call = self._open(event.call)
        call.attempt, call.policy, call.waiting = event.attempt, event.policy, None
        call.borrowed_key = event.key or call.borrowed_key

    def _child_prepared(self, event: ev.ChildPrepared) -> None:
        call = self._open(event.call)
        call.child, call.waiting = event, None
        if not event.follow_up:
            identity, start = handles.AgentIdentity(event.agent_id, event.tool), handles.StartOperation(event.call)
            self.handles = handles.prepare_agent_start(
                self.handles, identity=identity, operation=start, target=event.agent_id
            )
            return
        claim = handles.prepare_agent_continuation(
            self.handles,
            agent_id=event.agent_id,
            invoked_name=event.tool,
            operation=handles.ContinueOperation(event.call),
        )
        if claim.kind != "ready":
            raise Inconsistent(f"agent {event.agent_id} cannot be continued: {claim.kind}")
        self.handles = claim.store

    def _child_confirmed(self, event: ev.ChildConfirmed) -> None:
        self.handles = handles.confirm_agent_started(self.handles, operation_id=event.call, address=event.agent_id)

    def _call_result(self, event: ev.CallResult) -> None:
        self._alive = event.ts
        turn, call = self.open_turn, self._open(event.call)
        call.result = event
        del turn.open[event.call]
        self.has_cut_results |= event.shown is not None
        if event.reason:
            turn.unreported.append((call.call, event.reason))
        if event.child:
            turn.receipt.usage += event.child.usage
            self.handles = _settled(self.handles, event, event.child)
            if call.child and event.child.result != "undelivered":
                self.status_sources[call.child.agent_id] = event.seq
        if turn.open:
            return
        turn.failed_rounds += 1
        for call in turn.batch:
            if call.result:
                self._add(tool_message(call.call, call.result))
                turn.failed_rounds = turn.failed_rounds if call.result.is_error else 0
        turn.batch, turn.warned = [], False

    # Doubts and decisions

    def _doubt(self, event: ev.Doubted) -> None:
        earlier = self.doubts.get(event.call)
        if earlier and not earlier.resolution:
            earlier.record = replace(event, left_running=event.left_running or earlier.record.left_running)
        else:
            self.doubts[event.call] = Doubt(event, earlier.since if earlier else event.seq)

    def _resolution(self, event: ev.Resolved) -> None:
        if event.call not in self.doubts or self.doubts[event.call].resolution:
            raise Inconsistent(f"call {event.call} is not in doubt")
        self.doubts[event.call].resolution = event

    def _decision(self, event: ev.Decided) -> None:
        self.decisions[event.call] = event

    # Changes to what the model sees

    def _compaction(self, event: ev.Compacted) -> None:
        messages, retain = self.context.messages, set(event.retain)
        cut = len(messages) - event.keep
        task = [message for message in messages[:cut] if message.seq in retain]
        self.context = self.context.rebuilt([*task, UserMessage(event.summary, seq=event.seq), *messages[cut:]])
        if self.turn:
            self.turn.receipt.usage += event.usage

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
        self.handles, self.doubts, self.queue, self.requests = handles.HandleStore(), {}, [], {}
        self.context.heard = 0

    def _imported(self, event: ev.Imported) -> None:
        message = replace(event.message, seq=event.seq)
        if event.shown is not None and isinstance(message, ToolMessage):
            message = replace(message, content=cut_short(message.content, event.shown, event.seq))
            self.has_cut_results = True
        self.context.messages.append(message)


def _settled(store: handles.HandleStore, event: ev.CallResult, child: ev.Settlement) -> handles.HandleStore:
    if child.result == "gone":
        return handles.reject_agent_effect(store, operation_id=event.call, disposition="dead")
    if child.result == "undelivered":
        return handles.reject_agent_effect(store, operation_id=event.call, disposition="retryable")
    after_id_line = text_of(event.content).partition("\n")[2]
    outcome = handles.AgentTurnOutcome("parked", child.result, after_id_line)
    settled = handles.settle_agent_turn(store, operation_id=event.call, outcome=outcome)
    return settled.store if settled.kind == "settled" else store


_FOLDS: dict[type[ev.Event], Callable[[State, Any], None]] = {
    ev.SessionStart: State._session_start,
    ev.Checkpoint: State._checkpoint,
    ev.InFlightStart: State._in_flight_start,
    ev.InFlightEnd: State._in_flight_end,
    ev.SessionEnd: State._session_end,
    ev.TurnStart: State._turn_start,
    ev.MessageQueued: State._message,
    ev.Steered: State._deliver_queue,
    ev.Configured: State._configured,
    ev.Notice: State._notice,
    ev.Replied: State._reply,
    ev.SuspendRequested: State._suspend,
    ev.TurnStopping: State._turn_stopping,
    ev.ReconciliationEvent: State._reconciliation,
    ev.TurnEnd: State._turn_end,
    ev.CallWaiting: State._call_waiting,
    ev.CallStarted: State._call_started,
    ev.ChildPrepared: State._child_prepared,
    ev.ChildConfirmed: State._child_confirmed,
    ev.CallResult: State._call_result,
    ev.Doubted: State._doubt,
    ev.Resolved: State._resolution,
    ev.Decided: State._decision,
    ev.Compacted: State._compaction,
    ev.ReasoningDropped: State._reasoning_dropped,
    ev.Billed: State._billed,
    ev.AttachmentsDropped: State._attachments_dropped,
    ev.Withheld: State._withheld,
    ev.Rewound: State._rewind,
    ev.Forked: State._fork,
    ev.Imported: State._imported,
}
