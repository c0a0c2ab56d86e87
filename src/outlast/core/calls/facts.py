"""What the decision about an operation is given, and what it can answer. `actions.py` makes it."""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, NamedTuple

from msgspec import Struct

from outlast import events as ev
from outlast.core.calls.repeats import EarlierCall
from outlast.core.calls.rules import Rules
from outlast.core.ledger.caps import CapUse
from outlast.core.ledger.claims import Claim, Refusal, Rival
from outlast.core.state.shared import SharedState
from outlast.core.steps import endings, waits


class Claimant(NamedTuple):
    """The tree in which a call is made, as the ledger knows it."""

    root_id: str = ""
    agent: str = ""
    context: str = ""
    """A fingerprint."""
    series: str | None = None
    """For a schedule's firing: how the ids of all its firings begin."""
    enclosing: tuple[str, ...] = ()
    """The idempotency keys of the calls that this one runs inside."""


class Facts(Struct):
    session_id: str
    agent_path: str
    shared: SharedState
    tool: Rules | None
    claimant: Claimant = Claimant()
    ending: endings.Ending | None = None
    problem: str | None = None
    """Why the call cannot run: its tool is gone, or its arguments are invalid."""
    interruption: str | None = None
    """Why a read-only attempt gave no result."""
    has_checks: bool = False
    """Whether a `call` hook, or its tool's `enabled`, has a say."""
    shown: dict[str, Any] | None = None
    """The validated arguments as JSON, for a call that may need approval."""
    needs_approval: int | str | None = None
    """How many approvers `approval` asked for, or how it failed to say. None until it has been asked."""
    match: str | None = None
    """The fingerprint of its identity, or of its validated arguments if those differ from the given ones."""
    earlier: Callable[[], Iterable[EarlierCall]] = tuple
    """The calls that this one may repeat."""
    recalled: dict[str, "Recalled"] = {}
    verifier: Callable[[ev.Doubted], Rules | None] = lambda _: None
    """The tool that made a call in doubt, if its `verify` can be asked from here."""
    verified: dict[str, datetime | None] = {}
    """The doubts that `verify` was asked about and did not settle. A time says when it answered `NotHappened`."""
    fenced: set[str] = set()
    """The doubts for which that answer was `final`."""
    findings: dict[str, str] = {}
    """What `verify` has said of a doubt that it could not settle."""
    paused: set[str] = set()
    """The names of the pauses that have been made."""
    is_open: Callable[[str], bool] = lambda _: False
    open_undos: tuple[str, ...] = ()
    """The undos of this tool that have no result yet."""
    follows: str | None = None
    """An open call, earlier in its reply, that must end before it starts."""
    caps: tuple[CapUse, ...] = ()
    refusal: Refusal | None = None
    """What the ledger has just answered."""
    refused_at: datetime | None = None
    """When it first refused."""
    foreign_doubts: dict[str, ev.Doubted | None] = {}
    """Those of rivals, by their ids in the ledger. None if `verify` cannot be asked about one from here."""


class Run(NamedTuple):
    """Record these, the last of which is the start, and then call the tool."""

    events: list[ev.Event]


class Verify(NamedTuple):
    """Ask the `verify` of the tool that made this call."""

    doubt: ev.Doubted


class Recall(NamedTuple):
    """Read this call from its journal, for a notice about it."""

    success: ev.Success


class Recalled(NamedTuple):
    """None stands for what is withheld, or can no longer be read."""

    arguments: dict[str, Any] | None
    output: str | None


class AskLedger(NamedTuple):
    """Make this claim, and go on with `granted` if nothing stands against it."""

    claim: Claim
    granted: "Run | endings.Enter | Record"
    after: Refusal | None
    """The answer to the claim before, none of whose rivals stops the call."""


class LoadDoubt(NamedTuple):
    """Read this rival's doubt from its own session."""

    rival: Rival


class ResolveElsewhere(NamedTuple):
    """Send this to the session whose doubt has been loaded."""

    mail: ev.Resolved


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
    | Recall
    | AskLedger
    | LoadDoubt
    | ResolveElsewhere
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
