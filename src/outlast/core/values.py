"""The plain values that users pass in and get back."""

import copy
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any, Generic, Literal, TypeVar

from outlast.core.ledger.effects import Effect
from outlast.errors import UsageError
from outlast.messages import NO_USAGE, ToolCall, Usage

OutputT = TypeVar("OutputT")
Status = Literal["completed", "waiting", "suspended", "cancelled", "stopped"]


@dataclass(frozen=True)
class Limits:
    """Bounds for each turn. `None` means no bound.

    Two more are always on. If every call fails in 5 replies in a row, the model is warned, and after 10 the turn stops
    with `circuit_breaker`. The third reply that announces calls and has none stops it with `malformed-stop-reason`.
    """

    steps: int | None = None
    """Replies from the model. The calls of the last one still run."""
    tokens: int | None = None
    """Input and output tokens, those of children included."""
    seconds: float | None = None
    """Time spent running. Waiting is free. At the limit, running tools are interrupted."""
    depth: int = 3
    """Levels of sub-agents below this one. A deeper delegation gets an error result."""
    children: int = 8
    """Sub-agents that one parent runs at once, not counting those that wait. Further ones queue."""
    calls: int = 16
    """Tools that run at once. Further calls queue."""
    context_tokens: int | None = 150_000
    """The size of the history at which it is compacted.

    The size is estimated at four characters a token, and raised if the provider counts more. If the model gives no
    summary, Outlast tries again at a size 10% larger, or uses excerpts once the provider refuses the history. Outlast
    adds every unknown outcome and the newest 50 sub-agents to the summary, whose cost counts toward the turn's limits.
    """
    result_chars: int | None = 40_000
    """How much of one result the model gets before it has to ask for more."""
    dollars: float | None = None
    """What the models cost, those of children included. Each of them must have a known price."""

    def __post_init__(self) -> None:
        for limit in fields(self):
            value = getattr(self, limit.name)
            if value is None and limit.name not in ("depth", "children", "calls"):
                continue
            kind = int | float if limit.name in ("seconds", "dollars") else int
            least = limit.name in ("depth", "steps", "tokens", "dollars")
            if not isinstance(value, kind) or not (value >= 0 if least else value > 0):
                raise UsageError(f"Limits.{limit.name} must be a positive number, not {value!r}.")


@dataclass(frozen=True)
class Restored:
    """What `Session.rewind` has done about a workspace."""

    files: list[str]
    """The paths of the files that are as they were at the checkpoint again."""
    commands: list[str]
    """The shell commands that were started since. Nothing takes back what they did."""


@dataclass(frozen=True)
class Happened:
    """The call took effect, and `output` is its result."""

    output: Any = "It took effect."


@dataclass(frozen=True)
class NotHappened:
    """The call had no effect, and may run."""

    final: bool = False
    """From a `verify` that has also made sure that the attempt can never take effect, even if it is still running."""


@dataclass(frozen=True)
class Pending:
    """A question for a person, about the call of `tool` with `arguments` in the session `session_id`.

    Show the person its `message`, and pass its `id` with their answer to the root session. `kind` says which methods
    of `Session` answer it.
    """

    id: str
    kind: Literal["approval", "repeat", "unknown_outcome", "question"]
    """The first two take `approve` or `deny`, the third takes `resolve`, and the last takes `answer`."""
    tool: str
    arguments: dict[str, Any]
    session_id: str
    held: ToolCall | None = None
    """The new call that waits behind this unknown one."""
    message: str = ""
    idempotency_key: str | None = None
    """The key that the unknown call ran under: what to look for at the service."""
    still_running: bool = False
    """Whether the unknown call may yet act, as a thread that was left running does."""
    schema: dict[str, Any] | None = None
    """The JSON Schema of what a person may give: a question's answer, an approval's arguments, or an unknown call's
    result. It is None where the tool declares none, and after a crash until a call has had to wait for the outcome.
    """
    expires_at: datetime | None = None
    """When an approval or a question stops taking an answer."""
    undoable: bool = False
    """Whether it is a partly done call whose steps `Session.undo` can undo."""
    earlier: Effect | None = None
    """For a `repeat`: the call that holds this one, whose `state` says whether it has succeeded. It may be another
    user's, so only an operator, or a `Session` with no `created_by`, gets it.
    """
    approvers: int = 1
    """How many different people must approve."""
    approved_by: tuple[str, ...] = ()
    """Those who have."""
    over_cap: bool = False
    """Whether approving it lets the call pass a cap."""
    retryable: bool = False
    """Whether it is an undo or a resumable call that cannot go on: `approve` tries it again, and `deny` gives it up."""

    def __post_init__(self) -> None:
        # These would be the session's own objects. Editing them must not change which calls are held or approved.
        for name in "arguments", "held", "schema":
            object.__setattr__(self, name, _copied(getattr(self, name)))


def _copied(value: Any) -> Any:
    """`deepcopy`, at a fifth of its cost for JSON data. A result may list thousands of pending items."""
    if type(value) is dict:
        return {key: each if type(each) is str else _copied(each) for key, each in value.items()}
    if type(value) is list:
        return list(map(_copied, value))
    return value if value is None or type(value) in (str, int, float, bool) else copy.deepcopy(value)


@dataclass(frozen=True)
class Result(Generic[OutputT]):
    """How a turn stands when `run` or `resume` returns."""

    status: Status
    output: OutputT
    """The answer. `None` unless the turn completed."""
    session_id: str
    reason: str | None = None
    """Why it was cancelled or stopped.

    A cancelled turn has `cancelled`, `superseded`, `rewound` or `ended`. A stopped one has the name of a limit, or
    `circuit_breaker`, `malformed-stop-reason`, `truncated`, `refused (...)`, `paused`, `invalid_output` or `ruled_out`.
    It is `no_turn` if `resume` finds that no prompt was ever recorded.
    """
    pending: list[Pending] = field(default_factory=list)
    """What a waiting turn needs from a person."""
    usage: Usage = NO_USAGE
    unknown: list[Pending] = field(default_factory=list)
    """Every call of the session and its sub-agents whose outcome is unknown, whatever the status.

    A model may describe such a call as done or as failed, so check this before you trust its answer.
    """
    wake_at: datetime | None = None
    """When a waiting turn can next move by itself."""
    reply: str | None = None
    """What the model said last in a turn that is still waiting."""
    ruled_out: list[ToolCall] = field(default_factory=list)
    """The calls that were reported as unknown, were then found not to have happened, and have not been made again.

    Until the model has been told of them in a later turn, the status is `stopped`, with the reason `ruled_out`.
    """
