"""What a journal holds, one event a line, and the three live events that a stream adds."""

from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from outlast.messages import NO_USAGE, Call, Content, Message, Opaque, Stop, Text, Usage

FORMAT = 1

Policy = Literal["report", "retry", "ask"]
Outcome = Literal["not_started", "unknown"]
ReconciliationReason = Literal[
    "loop-exit-with-tool-use", "malformed-stop-reason", "exception-before-results", "unknown"
]
RestReason = Literal["idle", "completed", "waiting", "suspended", "interrupted", "failed", "cancelled", "stopped"]

_UNSTAMPED = datetime.min.replace(tzinfo=UTC)


class Event(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False, tag_field="type"):
    seq: int = 0
    """Its place in its journal, from 1. A live event has 0."""
    ts: Annotated[datetime, Meta(tz=True)] = _UNSTAMPED
    origin: str | None = None
    """The child session that it comes from, when it reaches a listener of the tree. Never stored."""

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class Mail(Event, frozen=True, kw_only=True):
    """An event that can come through the inbox."""

    item: str | None = None
    """The id of its inbox item, so that it enters the journal once."""


# Sessions and stretches of running


class SessionStart(Event, frozen=True, tag="session_start"):
    format: int
    id: str
    agent: str
    nonce: str
    """Random. Call ids and keys derive from it."""
    parent: str | None = None
    root: str | None = None
    heard: int = 0
    """For a child: the root's `seq` up to which resolutions are no news."""


class Checkpoint(Event, frozen=True, tag="checkpoint"):
    pass


class InFlightStart(Event, frozen=True, tag="in_flight_start"):
    context: str
    trace: str | None = None
    """The `traceparent` of its span, for a later stretch to link to."""


class InFlightEnd(Event, frozen=True, tag="in_flight_end"):
    reason: RestReason
    runnable: bool = False
    undecided: int = 0
    detail: str | None = None


class SessionEnd(Event, frozen=True, tag="session_end"):
    reason: Literal["ended", "moved"]
    detail: str | None = None


# Turns


class TurnStart(Event, frozen=True, tag="turn_start"):
    """Delivers the queued messages, then the prompt."""

    prompt: Content | None = None
    request_id: str | None = None


class MessageQueued(Mail, frozen=True, tag="message"):
    content: Content
    request_id: str | None = None


class Steered(Event, frozen=True, tag="steered"):
    """Delivers the queued messages in mid-turn."""


class Configured(Event, frozen=True, tag="configured"):
    model: str
    prefix: str
    """A digest of the instructions, tools and output schema."""


class Notice(Event, frozen=True, tag="notice"):
    """The runtime tells the model something."""

    topic: Literal["resolutions", "failures", "output", "history"]
    text: str
    heard: int = 0


class Replied(Event, frozen=True, tag="reply"):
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

    since: ClassVar[int] = 2
    usage: Usage
    model: str
    reason: str


class SuspendRequested(Mail, frozen=True, tag="suspend"):
    turn: int
    grace: float


class TurnStopping(Mail, frozen=True, tag="turn_stopping"):
    """The turn is to end early. Whoever holds the session next finishes that."""

    turn: int
    status: Literal["cancelled", "stopped"]
    reason: str
    reconcile: ReconciliationReason = "loop-exit-with-tool-use"


class ReconciliationEvent(Event, frozen=True, tag="turn:tool-reconciliation"):
    count: int
    call_ids: list[str]
    tool_names: list[str]
    reason: ReconciliationReason
    timestamp: int
    """Unix time in milliseconds."""
    is_malformed: bool = False


class TurnEnd(Event, frozen=True, tag="turn_end"):
    status: Literal["completed", "cancelled", "stopped"]
    reason: str | None = None


# Calls


class CallWaiting(Event, frozen=True, tag="call_waiting"):
    call: str
    tool: str
    doubt: str | None = None
    """The call whose outcome must be settled first, which may be this one. Without it, the wait is for approval."""
    detail: str | None = None


class CallStarted(Event, frozen=True, tag="call_started"):
    call: str
    tool: str
    attempt: int = 1
    policy: Policy = "report"
    key: str | None = None
    """Set when it runs under an earlier call's key."""
    verifiable: bool = False


class ChildPrepared(Event, frozen=True, tag="child_prepared"):
    call: str
    tool: str
    agent_id: str
    follow_up: bool = False


class ChildConfirmed(Event, frozen=True, tag="child_confirmed"):
    call: str
    agent_id: str


class Settlement(Struct, frozen=True, omit_defaults=True):
    """How a delegation ended. `gone` and `undelivered` mean that the child did no turn for it."""

    result: Literal["succeeded", "failed", "cancelled", "gone", "undelivered"]
    usage: Usage = NO_USAGE


class CallResult(Event, frozen=True, tag="call_result"):
    call: str
    tool: str
    content: Content
    is_error: bool = False
    outcome: Outcome | None = None
    """Set, with `reason`, on a synthetic result."""
    reason: ReconciliationReason | None = None
    shown: int | None = None
    """How many characters the model gets, if not all."""
    child: Settlement | None = None

    @property
    def synthetic(self) -> bool:
        return self.outcome is not None


# Doubts and decisions: in the root's journal, for the whole tree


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


class Resolved(Mail, frozen=True, tag="resolution"):
    call: str
    happened: bool
    by: Literal["person", "verify", "retry", "late_result"]
    content: Content = ""
    is_error: bool = False
    attempt: int | None = None
    """The attempt that it was meant for, if it is void after another."""
    news: bool = False
    """Whether a model has already been told that the outcome is unknown."""


class Decided(Mail, frozen=True, tag="decision"):
    call: str
    approved: bool
    reason: str | None = None


# Changes to what the model sees


class Compacted(Event, frozen=True, tag="compaction"):
    """The history becomes the messages of `retain`, the summary, and its last `keep` messages."""

    summary: str
    keep: int
    retain: tuple[int, ...] = ()
    usage: Usage = NO_USAGE


class ReasoningDropped(Event, frozen=True, tag="reasoning_dropped"):
    pass


class AttachmentsDropped(Event, frozen=True, tag="attachments_dropped"):
    """Some attachments are left out of later requests, which would be too large with them."""

    since: ClassVar[int] = 2
    places: tuple[tuple[int, int], ...]
    """For each, the `seq` of its message and its index among that message's parts."""


class Withheld(Event, frozen=True, tag="withheld"):
    target: int


class Rewound(Event, frozen=True, tag="rewind"):
    to: int
    notice: str | None = None


class Forked(Event, frozen=True, tag="fork"):
    """What precedes was copied from `source`. Its children, doubts and queued messages are not this session's."""

    source: str


class Imported(Event, frozen=True, tag="imported"):
    """A message from elsewhere. They are only written when a journal is made, all at once."""

    message: Message
    shown: int | None = None
    """As for a `call_result`."""


Stored = (
    SessionStart | Checkpoint | InFlightStart | InFlightEnd | SessionEnd | TurnStart | MessageQueued | Steered
    | Configured | Notice | Replied | SuspendRequested | TurnStopping | ReconciliationEvent | TurnEnd | CallWaiting
    | CallStarted | ChildPrepared | ChildConfirmed | CallResult | Doubted | Resolved | Decided | Compacted
    | ReasoningDropped | Withheld | Rewound | Forked | Imported | Billed | AttachmentsDropped
)  # fmt: skip
Posted = MessageQueued | SuspendRequested | TurnStopping | Resolved | Decided


# Live events: streamed, never stored


class TextDelta(Event, frozen=True, tag="text_delta"):
    text: str


class Retrying(Event, frozen=True, tag="retrying"):
    """A request failed and will be sent again. The text deltas that it gave are void."""

    error: str
    delay: float


class Finished(Event, frozen=True, tag="finished"):
    """The last event of a stream."""

    result: Any
    """The `Result` that `run` or `resume` would have returned."""
