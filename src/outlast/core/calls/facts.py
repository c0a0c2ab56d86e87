"""What the decision about an operation is given, and what it can answer. `actions.py` makes it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from outlast import events as ev
from outlast.core.calls.gate import Match, Rules
from outlast.core.operations.operation import Operation
from outlast.core.state.shared import SharedState
from outlast.core.steps import endings, waits


@dataclass(slots=True)
class Facts:
    session_id: str
    agent_path: str
    shared: SharedState
    tool: Rules | None
    problem: str | None = None
    """Why the call cannot run: its tool is gone, or its arguments are invalid."""
    ending: endings.Ending | None = None
    interruption: str | None = None
    """Why a read-only attempt gave no result."""
    has_checks: bool = False
    """Whether a `call` hook, or its tool's `enabled`, has a say."""
    shown: dict[str, Any] | None = None
    """The validated arguments as JSON, for a call that may need approval."""
    needs_approval: bool | str | None = None
    """What `approval` said, or what it raised. None until it has been asked."""
    earlier: Callable[[], Iterable[Match]] = tuple
    """The calls in doubt that this one may repeat."""
    verifier: Callable[[ev.Doubted], Rules | None] = lambda _: None
    """The tool that made a call in doubt, if its `verify` can be asked from here."""
    verified: dict[str, datetime | None] = field(default_factory=dict)
    """The doubts that `verify` was asked about and did not settle. A time says when it answered `NotHappened`."""
    paused: set[str] = field(default_factory=set)
    """The names of the pauses that have been made."""
    is_open: Callable[[str], bool] = lambda _: False
    open_undos: tuple[str, ...] = ()
    """The undos of this tool that have no result yet."""
    open_task: Operation | None = None
    """The background call that this one repeats."""


class Run(NamedTuple):
    """Record these, the last of which is the start, and then call the tool."""

    events: list[ev.Event]


class Verify(NamedTuple):
    """Ask the `verify` of the tool that made this call."""

    doubt: ev.Doubted


class Pause(NamedTuple):
    """Sleep briefly, without ending the run."""

    name: str
    seconds: float


class CheckCall:
    """Ask the `call` hooks."""


class CheckApproval:
    """Call the tool's `approval` function."""


class Delegate:
    """Start the sub-agent, or let it go on. `delegation.py` decides how."""


class Builtin:
    """Call one of the runtime's own tools, which needs no start on record."""


Record = list[ev.Event]
Action = (
    Record
    | Run
    | Verify
    | Pause
    | CheckCall
    | CheckApproval
    | Delegate
    | Builtin
    | waits.Expire
    | endings.Enter
    | endings.Unwind
)


def is_wait(events: Record) -> bool:
    return isinstance(events[-1], ev.CallWaiting)
