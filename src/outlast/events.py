"""What a journal holds, one event a line, and the three live events that a stream adds."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from outlast.messages import NO_USAGE, Call, Content, Message, Opaque, Stop, Text, Usage

FORMAT = 3
"""The journal format that this version writes. It reads every earlier one too."""
GUARD = "(guard)"
"""What the journal of a guard's scope names as its agent. No agent can have this name, so nothing resumes a scope."""
UNKNOWN_AGENT = "?"
"""Stands for a name that is not known, in the `owner` of a doubt. No agent can have this name."""

Policy = Literal["report", "retry", "ask"]
"""What to do about a call that started and has no result: tell the model, run it again, or ask a person."""
Outcome = Literal["not_started", "unknown"]
"""What the journal proves about a call that has no result of its own."""
ReconciliationReason = Literal[
    "loop-exit-with-tool-use", "malformed-stop-reason", "exception-before-results", "unknown"
]
"""Why calls were given synthetic results."""
RestReason = Literal["idle", "completed", "waiting", "suspended", "interrupted", "failed", "cancelled", "stopped"]
"""The state in which a writer left a session."""
OperationKind = Literal["call", "step", "undo", "token", "timer", "signal", "callback", "question", "guarded"]
"""A model's call, a guarded call, or something that a resumable tool does. A `token` makes a `callback`'s address."""
WaitKind = Literal[
    "approval", "doubt", "repeat", "match", "effect", "timer", "signal", "callback", "question", "operations", "undo",
    "host",
]  # fmt: skip
"""What an operation waits for. `repeat` asks a person about a step that resembles one that has already run.

`match` waits for the end of a running call that this one would repeat, and `effect` is held by one in the ledger.
`host` means that the framework which made a guarded call has paused it, and may make it again.
"""
EffectState = Literal["running", "parked", "unknown", "ruled_out", "done", "failed", "undone"]
"""How a call stands in the ledger. `parked` has begun, and waits. `ruled_out` was found not to have happened."""
ValueForm = Literal["text", "json", "verbatim", "unusable"]
"""How a result's content gives a step's value: as text or JSON for its return type to read, as JSON that the type would
alter and so does not read, or not at all.
"""
HookAnswer = Literal["passed", "replaced"]
"""What the `input` hook did with a text before it was stored."""
Instant = Annotated[datetime, Meta(tz=True)]
"""A date and time with a time zone."""

_UNSTAMPED = datetime.min.replace(tzinfo=UTC)


class Event(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False, tag_field="type"):
    """The base of all events. `type` names the kind of event, as its line in the journal does."""

    seq: int = 0
    """Its place in its journal, from 1. A live event has 0."""
    ts: Instant = _UNSTAMPED
    origin: str | None = None
    """The child session that it comes from, when it reaches a listener of the tree. Never stored."""
    elapsed: float | None = None
    """Seconds since `in_flight_start`, by a clock that cannot jump. Recorded only under `Limits.seconds`."""

    @property
    def type(self) -> str:
        """Its name in the journal, such as `call_result`."""
        return str(self.__struct_config__.tag)


class Mail(Event, frozen=True, kw_only=True):
    """An event that can come through the inbox."""

    item: str | None = None
    """The id of its inbox item, so that it enters the journal once."""
    posted: Instant | None = None
    """When it was sent. An answer is in time if it was sent before the deadline, however late it is read."""


# Sessions, and the runs of their writers


class SessionStart(Event, frozen=True, tag="session_start"):
    """The first line of every journal."""

    format: int
    id: str
    agent: str
    nonce: str
    """Random. Call ids and keys derive from it."""
    parent: str | None = None
    root: str | None = None
    heard: int = 0
    """For a child: its model is told only of the resolutions that the root records after this `seq`."""
    context: dict[str, Any] | None = None
    """What the application knows of the session, such as its user."""
    created_by: str | None = None


class ContextSet(Event, frozen=True, tag="context_set"):
    """The session's context is replaced. A rewind does not take this back."""

    context: dict[str, Any]


class FormatRaised(Event, frozen=True, tag="format"):
    """The lines that follow need a reader of this format."""

    format: int


class Checkpoint(Event, frozen=True, tag="checkpoint"):
    """A turn follows. A rewind or a fork names the `seq` of a checkpoint."""


class InFlightStart(Event, frozen=True, tag="in_flight_start"):
    """A writer begins a run. If no `in_flight_end` follows, it is still running or it has died."""

    context: str
    trace: str | None = None
    """The `traceparent` of its span, for a later run to link to."""
    process: str | None = None
    """The process that makes this run's calls, by the name of its owner lock."""


class InFlightEnd(Event, frozen=True, tag="in_flight_end"):
    """A writer ends its run. A list of sessions learns the state of each from this line."""

    reason: RestReason
    runnable: bool = False
    undecided: int = 0
    detail: str | None = None
    wake_at: Instant | None = None
    """When a waiting turn can next move by itself."""
    format: int = field(default_factory=lambda: FORMAT)
    """The journal's format, so that a list need not look for a `format` line."""
    running_in: tuple[str, ...] = ()
    """The processes whose guarded calls run on with no writer."""


class SessionEnd(Event, frozen=True, tag="session_end"):
    """The session takes nothing more."""

    reason: Literal["ended", "moved"]
    detail: str | None = None
    format: int = field(default_factory=lambda: FORMAT)
    arriving: bool = False
    """Whether this copy only holds the session's place until it has been moved here from `detail`."""


# Turns


class TurnStart(Event, frozen=True, tag="turn_start"):
    """Delivers the queued messages, then the prompt."""

    prompt: Content | None = None
    request_id: str | None = None
    talks: bool | None = None
    """Whether a message gets a reply while the turn waits. If not set, it does while a resumable call has begun."""
    hook: HookAnswer | None = None


class TurnPrepared(Event, frozen=True, tag="turn_prepared"):
    """What the `enabled` and `instructions` functions have answered for this turn."""

    enabled: dict[str, bool]
    instructions: str | None = None
    unchanged: bool = False
    """Whether the instructions are left out because they equal the last ones."""


class MessageQueued(Mail, frozen=True, tag="message"):
    """A message has arrived, and waits for the model to be asked."""

    content: Content
    request_id: str | None = None
    hook: HookAnswer | None = None
    interactive: bool = False
    """Whether a person typed it in a chat. They wait for a reply, so it does not wait behind a waiting call."""


class InputChecked(Event, frozen=True, tag="input_checked"):
    """The `input` hook has seen the queued message `target`. The model gets `content` in its place, if there is any."""

    target: int
    content: Content | None = None


class InputRefused(Mail, frozen=True, tag="input_refused"):
    """The `input` hook has refused a prompt or a message, or it was sent twice. No model gets it."""

    reason: str
    request_id: str | None = None
    target: int = 0
    """The queued message, or 0 if the input was never stored."""
    repeats: str | None = None
    """The request id under which the same message came before. Its reply is the reply to both."""


class Steered(Event, frozen=True, tag="steered"):
    """Delivers the queued messages in mid-turn."""


class Configured(Event, frozen=True, tag="configured"):
    """The model, or the instructions and tools that it is sent, have changed."""

    model: str
    prefix: str
    """A digest of the instructions, tools and output schema."""


class Notice(Event, frozen=True, tag="notice"):
    """The runtime tells the model something."""

    topic: Literal["resolutions", "failures", "output", "history", "tasks"]
    """`tasks` delivers the outcomes of all the background calls that have finished."""
    text: str
    heard: int = 0
    """The model has now been told of the resolutions up to this `seq` of the root."""
    calls: tuple[str, ...] = ()
    """The calls whose resolutions it gives."""


class Replied(Event, frozen=True, tag="reply"):
    """The model has replied. Each call in the reply is proposed as an operation."""

    parts: tuple[Text | Call | Opaque, ...]
    stop: Stop = "end"
    usage: Usage = NO_USAGE
    as_of: int = 0
    """The root's `seq` when the request was made, if the root had doubts."""
    detail: str | None = None
    context_tokens: int | None = None
    """The size of the history with this reply, if `usage` does not show it."""
    model: str | None = None
    """The model that wrote it, unless that is the one model that the last `configured` names."""


class Billed(Event, frozen=True, tag="billed"):
    """A request was paid for but gave nothing to keep: a failed attempt, or a summary that was not used."""

    usage: Usage
    model: str
    reason: str


class SuspendRequested(Mail, frozen=True, tag="suspend"):
    """The running turn is to stop resumably. Its tools get `grace` seconds."""

    turn: int
    grace: float


class TurnStopping(Mail, frozen=True, tag="turn_stopping"):
    """The turn is to end early. Whoever holds the session next finishes that."""

    turn: int
    status: Literal["cancelled", "stopped"]
    reason: str
    reconcile: ReconciliationReason = "loop-exit-with-tool-use"
    by: str | None = None
    """The person who cancelled it."""


class ReconciliationEvent(Event, frozen=True, tag="turn:tool-reconciliation"):
    """Calls that had no result were given synthetic ones."""

    count: int
    call_ids: list[str]
    tool_names: list[str]
    reason: ReconciliationReason
    timestamp: int
    """Unix time in milliseconds."""
    is_malformed: bool = False


class TurnEnd(Event, frozen=True, tag="turn_end"):
    """The turn is over, and every one of its operations has a result."""

    status: Literal["completed", "cancelled", "stopped"]
    reason: str | None = None


# Operations: in the journal of the session that makes them. `call` is always the operation's id.


class Proposed(Event, frozen=True, tag="proposed"):
    """A guarded call, or else a step, an undo or a wait of the resumable call `parent`."""

    call: str
    kind: OperationKind
    tool: str
    arguments: dict[str, Any]
    parent: str | None = None
    name: str = ""
    """What the parent calls it. A repeated name is numbered, as in `poll#2`. An undo bears its step's name."""
    as_of: int = 0
    """The root's `seq` when it was reached."""
    until: Instant | None = None
    """The deadline of a wait."""
    private: bool = False
    """Whether its tool is known only to the parent's body, and is not the agent's own tool of that name."""
    follows: str | None = None
    """The same step of a partly done call, if that step's outcome was unknown."""
    caution: str | None = None
    """Why a person must say whether it may run."""


class CallWaiting(Event, frozen=True, tag="call_waiting"):
    """An operation cannot go on yet."""

    call: str
    tool: str
    doubt: str | None = None
    """The call whose outcome must be settled first, which may be this one."""
    detail: str | None = None
    kind: WaitKind = field(default_factory=lambda: "doubt")  # A plain default would be left out of the line.
    question: str = ""
    """The name that an answer must give. An answer frees no other wait of the same operation."""
    arguments: dict[str, Any] | None = None
    """For an approval: the validated arguments, defaults included, which are all that it covers."""
    until: Instant | None = None
    on: tuple[str, ...] = ()
    """The operations that it waits for. It goes on as soon as one of them can."""
    schema: dict[str, Any] | None = None
    """The JSON Schema of an approval's arguments, or of the result of the call `doubt`."""
    effect: str | None = None
    """The ledger's id for the call that holds it. The id tells nothing about that call."""
    effect_state: EffectState | None = None
    """How that call stood. Once it stands otherwise, this one is judged afresh."""
    approvers: int = 1
    """How many different people must approve."""
    approved_by: tuple[str, ...] = ()
    """Those of them who already had when this was asked."""
    over_caps: tuple[str, ...] = ()
    """The caps that the call would pass, each as its counter, limit and window. An approval lifts only these."""

    @property
    def takes_answer(self) -> bool:
        """Whether an answer under the name `question` ends it. The call's own doubt takes a resolution instead."""
        return self.kind not in ("match", "timer", "operations", "undo", "host") and self.doubt != self.call


class CallChecked(Event, frozen=True, tag="call_checked"):
    """The `call` hooks have let an operation pass with the arguments that it has."""

    call: str


class CallEdited(Event, frozen=True, tag="call_edited"):
    """These arguments take the place of all those that a call or a step was asked for with."""

    call: str
    arguments: dict[str, Any]
    decision: int = 0
    """The `seq` of the person's `decision` in the root, or 0 if a hook made the change."""


class UndoableStep(Struct, frozen=True, array_like=True):
    """The id and the match keys under which a step counts as done until it is undone."""

    call: str
    match_keys: tuple[str, ...]


class FinishedStep(Struct, frozen=True, omit_defaults=True):
    """What a partly done call passes on about one of its steps to the call that continues it."""

    name: str
    kind: OperationKind
    tool: str
    arguments: dict[str, Any]
    content: Content = ""
    form: ValueForm = "text"
    effect: bool = False
    """Whether it changed something outside, which was not undone."""
    doubt: str | None = None
    """The step's id if its outcome was unknown. It then has no content."""
    undo: str | None = None
    """The id of an undo whose outcome was unknown: its own, or for a wait, that of a step before it."""
    asked: dict[str, Any] | None = None
    """The arguments that the body gave, if it finished with edited ones."""
    undoable: UndoableStep | None = None
    """Set if its tool had an `undo`."""
    seq: int = 0
    """Of its result."""
    is_error: bool = False
    abandoned_after: float | None = None
    """Set if the body had cancelled its await of it."""

    @property
    def given(self) -> dict[str, Any]:
        """The arguments by which a body finds it again."""
        return self.arguments if self.asked is None else self.asked


class Charge(Struct, frozen=True, array_like=True):
    """What a call adds to the total that a cap bounds."""

    counter: str
    """A fingerprint of what is summed, and for whom."""
    amount: int
    """In millionths, and at most `10**18`."""
    seconds: float | None
    """For how long some cap needs it. None is for ever."""


class CallStarted(Event, frozen=True, tag="call_started"):
    """An attempt begins. This line is durable before the tool runs, and holds the options that recovery needs."""

    call: str
    tool: str
    attempt: int = 1
    policy: Policy = "report"
    key: str | None = None
    """Set when it runs under an earlier call's key."""
    verifiable: bool = False
    identity: tuple[str, ...] | None = None
    read_only: bool = False
    undoable: bool = False
    resumable: bool = False
    continues: str | None = None
    """The partly done call that this one takes up. `steps` are what that call had finished."""
    steps: tuple[FinishedStep, ...] = ()
    owner: str | None = None
    """The process that runs it, if that is not named by an `in_flight_start`."""
    match: str | None = None
    """The fingerprint of its validated identity or arguments, unless the arguments as given have the same one."""
    once: float | bool | None = None
    """Its tool's option, with a duration in seconds."""
    charges: tuple[Charge, ...] = ()
    replaces: tuple[str, ...] = ()
    """The ledger's ids for the ruled-out calls of other sessions in whose place it runs. They never run again."""
    copied_from: str | None = None
    """In a salvaged journal: the session that made the call."""
    scratch: str | None = None
    """The name of the attempt's scratch folder, which only the machine that runs it has."""


class BodyEntered(Event, frozen=True, tag="body_entered"):
    """The body of a resumable call runs again from its top. This is not a new attempt."""

    call: str


class BodyFailed(Event, frozen=True, tag="body_failed"):
    """The body of a resumable call raised, so its finished steps are to be undone."""

    call: str
    error: str


class Abandoned(Event, frozen=True, tag="abandoned"):
    """A body has cancelled its await of this step or wait, so no later run of the body gets the result either."""

    parent: str
    name: str
    after: float
    """For how many seconds the body had waited."""


class CallReceipt(Event, frozen=True, tag="call_receipt"):
    """The model gets this in place of the call's result, and the call goes on in the background."""

    call: str
    tool: str
    content: str
    match: str | None = None
    """As for a `call_started`."""


class TaskCancelled(Event, frozen=True, tag="task_cancelled"):
    """The model has cancelled a background call."""

    call: str


class ChildPrepared(Event, frozen=True, tag="child_prepared"):
    """A call delegates to a sub-agent. This line is durable before the child exists."""

    call: str
    tool: str
    agent_id: str
    follow_up: bool = False


class ChildConfirmed(Event, frozen=True, tag="child_confirmed"):
    """A new child's journal is durable."""

    call: str
    agent_id: str


class Success(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """Where to find a call that is known to have worked."""

    call: str
    at: float
    """Unix time."""
    asked: int
    """The `seq` of the event that has its arguments."""
    result: int
    """The `seq` of the event that has its output."""
    session: str = ""
    """The journal that has those events, if it is another one."""
    before: "Success | None" = None
    """For a step that may yet be undone: the match that came before it."""
    doubted_at: float | None = None
    """When it fell into doubt, if only a resolution has shown that it worked."""

    @property
    def acted_at(self) -> float:
        """Which of two matches is the newer does not depend on when somebody looked into either."""
        return self.doubted_at or self.at


class Settlement(Struct, frozen=True, omit_defaults=True):
    """How a delegation ended. `gone` and `undelivered` mean that the child did no turn for it."""

    result: Literal["succeeded", "failed", "cancelled", "gone", "undelivered"]
    usage: Usage = NO_USAGE
    successes: dict[str, Success] = {}
    """What the child did, so that a repeat is noticed after its journal has been closed."""


class CallResult(Event, frozen=True, tag="call_result"):
    """What the caller of an operation is told. Each operation gets exactly one."""

    call: str
    tool: str
    content: Content
    is_error: bool = False
    outcome: Outcome | Literal["undone"] | None = None
    """Set, with `reason`, on a synthetic result. `undone` is for a resumable call whose every effect was undone."""
    reason: ReconciliationReason | None = None
    shown: int | None = None
    """How many characters the model gets, if not all."""
    child: Settlement | None = None
    form: ValueForm = "text"
    repeats: str | None = None
    """Set if the call was not run, and `content` is a notice that this earlier call has already been done."""

    @property
    def synthetic(self) -> bool:
        """Whether Outlast wrote it, because the tool gave no result."""
        return self.outcome is not None


# A guard's scope. Its host is the program or framework that makes the calls.


class Claimed(Event, frozen=True, tag="claimed"):
    """The host asks for a guarded call. It may ask for the same one again, under another id."""

    call: str
    call_id: str | None = None
    """The host's id for the call."""
    reply: str | None = None
    """The model's reply that it is part of."""
    shown: int | None = None
    """How many results with this `call_id` the host's history already had. None if the history is not visible."""
    repeats: str | None = None
    """An earlier call that this one waits for, or is about to be answered from."""
    process: str | None = None
    """The process that gets that answer, or a notice."""


class Seen(Event, frozen=True, tag="seen"):
    """The result of a guarded call has shown in the host's history, so a repeat of it is a new action."""

    call: str
    process: str | None = None
    """Set if no history is visible, and this process has been given the result again. `*` makes it count for good."""


# Doubts and answers: in the root's journal, for the whole tree


class Doubted(Event, frozen=True, tag="doubt"):
    """A call may have taken effect."""

    call: str
    session_id: str
    tool: str
    """`*` stands for any tool, where damage may hide a call."""
    arguments: dict[str, Any]
    key: str
    """Empty if it is not known, as for a call from an imported history."""
    cause: str
    attempt: int = 1
    policy: Policy = "report"
    left_running: bool = False
    """Whether the attempt may still be running, in a thread or in a process that lost its lock."""
    owner: str = UNKNOWN_AGENT
    """Whose tool made the call: the path of sub-agent names below the root."""
    identity: tuple[str, ...] | None = None
    kind: Literal["call", "step", "undo", "partial", "stuck", "conflict"] = "call"
    """`partial` and `stuck` are resumable calls that ended early, or whose body no longer fits the journal.

    `conflict` reports a call that took effect after it had been declared not to have, and had been repeated or
    left out of an undo.
    """
    within: str | None = None
    """For a step whose tool is private: the name of the resumable tool that it belongs to."""
    steps: tuple[FinishedStep, ...] = ()
    match: str | None = None
    """As for its `call_started`."""
    scratch: str | None = None
    """That of its latest attempt."""
    schema: dict[str, Any] | None = None
    """The JSON Schema of its result, if the writer had its tool."""
    void_steps: tuple[FinishedStep, ...] = ()
    """Those that failed or were undone. No call inherits them, but a replay needs them to reach the others."""
    inherited: bool = False
    """Whether it was copied from another session, which may itself go on with the call or undo it."""
    arose: Instant | None = None
    """In a fork: when its source recorded it."""
    charges: tuple[Charge, ...] = ()
    """As for its `call_started`."""


class UndoRequested(Mail, frozen=True, tag="undo_requested"):
    """A person has the finished steps of a partly done call undone. This opens an operation that belongs to no turn."""

    call: str
    by: str | None = None


class Retained(Event, frozen=True, tag="retained"):
    """In a tombstone: what a hold or a cap still needs of one effect."""

    effect: str
    tool: str
    done: bool
    """Otherwise its outcome is unknown."""
    at: Instant
    identity: str | None = None
    """A fingerprint, which holds a match until `until`, or for ever."""
    until: Instant | None = None
    charges: tuple[Charge, ...] = ()
    charged: Instant | None = None


class Resolved(Mail, frozen=True, tag="resolution"):
    """What became of a call that was in doubt."""

    call: str
    happened: bool
    by: Literal["person", "verify", "retry", "late_result", "salvage"]
    content: Content = ""
    is_error: bool = False
    attempt: int | None = None
    """The attempt that it was meant for, if it is void after another."""
    news: bool = False
    """Whether a model has already been told that the outcome is unknown."""
    form: ValueForm = "text"
    ran: int | None = None
    """For a late result: the attempt that returned it."""
    overrides: bool = False
    """Whether it takes the place of an earlier resolution."""
    follow_up: bool = False
    """Whether an idle session is to start a turn, so that the model can act on it."""
    person: str | None = None
    """Who said so."""


class Repeated(Event, frozen=True, tag="repeated"):
    """The call `by` starts because `call` is said not to have happened, although `call` may still be running."""

    call: str
    by: str


class Decided(Mail, frozen=True, tag="decision"):
    """A person approves or denies a waiting call."""

    call: str
    approved: bool
    reason: str | None = None
    question: str = ""
    by: str | None = None
    arguments: dict[str, Any] | None = None
    """What is approved in place of the arguments that the call has."""


class Answered(Mail, frozen=True, tag="answer"):
    """The value that a question, a callback or a wait for a signal receives."""

    call: str
    question: str
    """For a callback, its token."""
    value: Any = None
    error: str | None = None
    signal: str | None = None
    """The name of the queue whose oldest signal this takes."""
    by: str | None = None


class Expired(Mail, frozen=True, tag="expired"):
    """A wait takes no answer any more."""

    call: str
    question: str


class Released(Mail, frozen=True, tag="released"):
    """The call in the ledger that held this one no longer stands as it did."""

    call: str
    question: str


class Signalled(Mail, frozen=True, tag="signal"):
    """A value joins the queue of this name."""

    name: str
    value: Any = None
    request_id: str | None = None
    returned: bool = False
    """Whether a wait had taken it and is giving it back. It then goes to the front of the queue."""


class TokenIssued(Event, frozen=True, tag="token_issued"):
    """A callback's token can take one answer."""

    call: str
    token: str


class GaveUp(Mail, frozen=True, tag="gave_up"):
    """A runner has stopped trying to resume the work that began at event `turn`."""

    turn: int
    reason: str


class Notified(Mail, frozen=True, tag="notified"):
    """A receiver has taken a notification."""

    notification: str
    receiver: str

    @property
    def delivery(self) -> str:
        """Names the pair of them."""
        return f"{self.notification} {self.receiver}"


# Changes to what the model sees


class Compacted(Event, frozen=True, tag="compaction"):
    """The history becomes the messages of `retain`, the summary, and its last `keep` messages."""

    summary: str
    keep: int
    retain: tuple[int, ...] = ()
    usage: Usage = NO_USAGE


class ReasoningDropped(Event, frozen=True, tag="reasoning_dropped"):
    """The provider refused its earlier signed reasoning, so later requests leave that out."""


class AttachmentsDropped(Event, frozen=True, tag="attachments_dropped"):
    """Some attachments are left out of later requests, which would be too large with them."""

    places: tuple[tuple[int, int], ...]
    """For each, the `seq` of its message and its index among that message's parts."""


class Withheld(Event, frozen=True, tag="withheld"):
    """The content of event `target` is kept out of later requests."""

    target: int


class Rewound(Event, frozen=True, tag="rewind"):
    """The history goes back to what it was at the checkpoint `to`."""

    to: int
    notice: str | None = None
    restored: tuple[str, ...] = ()
    """The calls whose changes to files have been taken back."""


class Forked(Event, frozen=True, tag="fork"):
    """What precedes was copied from `source`. Its children, doubts and queued messages are not this session's."""

    source: str
    successes: dict[str, Success] = {}
    """What the source has done since the copied part."""


class Imported(Event, frozen=True, tag="imported"):
    """A message from elsewhere. They are only written when a journal is made, all at once."""

    message: Message
    shown: int | None = None
    """As for a `call_result`."""


Stored = (
    SessionStart | Checkpoint | InFlightStart | InFlightEnd | SessionEnd | TurnStart | MessageQueued | Steered
    | Configured | Notice | Replied | SuspendRequested | TurnStopping | ReconciliationEvent | TurnEnd | CallWaiting
    | CallStarted | ChildPrepared | ChildConfirmed | CallResult | Doubted | Resolved | Decided | Compacted
    | ReasoningDropped | Withheld | Rewound | Forked | Imported | FormatRaised | Proposed | BodyEntered | BodyFailed
    | CallReceipt | TaskCancelled | Repeated | Answered | Expired | Signalled | TokenIssued | Billed
    | ContextSet | CallEdited | CallChecked | TurnPrepared | InputChecked | InputRefused | GaveUp | Notified
    | Claimed | Seen | Abandoned
    | AttachmentsDropped | Retained | Released | UndoRequested
)  # fmt: skip
"""Every event that a journal can hold."""
Posted = (
    MessageQueued | SuspendRequested | TurnStopping | Resolved | Decided | Answered | Expired | Signalled
    | InputRefused | GaveUp | Notified | Released | UndoRequested
)  # fmt: skip
"""Every event that an inbox can hold."""


# Live events: streamed, never stored


class TextDelta(Event, frozen=True, tag="text_delta"):
    """A piece of the reply that the model is writing."""

    text: str


class Retrying(Event, frozen=True, tag="retrying"):
    """A request failed and will be sent again. The text deltas that it gave are void."""

    error: str
    delay: float


class Finished(Event, frozen=True, tag="finished"):
    """The last event of a stream."""

    result: Any
    """The `Result` that `run` or `resume` would have returned."""
