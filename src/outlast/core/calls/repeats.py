"""The one rule for repeats: an action is done again only by someone who knows that it has been done.

Whoever drives a call finds the earlier calls that it may repeat, and describes each as an `EarlierCall`. `judge` says
what follows from one of them, and `gate.py` turns that into an action, as `claiming.py` does for the ledger.
"""

from enum import Enum, auto
from typing import Literal, NamedTuple

from outlast import events as ev
from outlast.core.operations.operation import Doubt, Operation

Likeness = Literal["arguments", "identity", "name"]
"""The closest thing that two calls have in common. They *match* unless that is only the name of their tool."""
Relation = Literal["same", "namesake", "vanished", "elsewhere"]
"""How an earlier call's tool relates to a new call's: it is that very tool, another of that name, or it is gone.

A call that the ledger has found is `elsewhere`. Nothing of it may be shown to the asker.
"""
Standing = Literal["running", "parked", "unknown", "retryable", "ruled_out", "done"]
"""`parked` is running, but may go on for days. `retryable` is unknown, but safe to try again under the same key."""


class EarlierCall(NamedTuple):
    id: str
    standing: Standing
    likeness: Likeness
    shown: bool = False
    """Whether the asker has had all that it can be expected to know of this call."""
    relation: Relation = "same"
    doubt: Doubt | None = None
    operation: Operation | None = None
    """If the state still holds it."""
    success: ev.Success | None = None
    """Where the journal has it, if only a notice may come of it."""
    has_happened: bool = False
    """For one that is elsewhere: whether it was holding the asker when it was found to have happened."""

    @property
    def outcome(self) -> ev.CallResult | ev.Resolved | None:
        return (self.operation and self.operation.success) or (self.doubt and self.doubt.happened) or None

    @property
    def is_same_call(self) -> bool:
        return self.likeness == "arguments" and self.relation == "same"


class Verdict(Enum):
    RUN = auto()
    TAKE_OVER = auto()
    """Run in the earlier call's place, under its key if it is the same call."""
    WAIT = auto()
    """Until the earlier call has ended. The new one is then judged afresh."""
    HOLD = auto()
    """Until `verify` or a person has resolved the earlier call."""
    NOTICE = auto()
    """Do not run, and tell the asker of the earlier call."""
    ANSWER = auto()
    """Do not run, and give the earlier call's result as this one's."""
    ASK = auto()
    """A person says whether it is a separate action."""


_UNFINISHED = {
    "running": Verdict.WAIT,
    "parked": Verdict.NOTICE,
    "unknown": Verdict.HOLD,
    "retryable": Verdict.TAKE_OVER,
    "ruled_out": Verdict.TAKE_OVER,
}


def judge(asker: ev.OperationKind, earlier: EarlierCall) -> Verdict:
    if earlier.shown:
        return Verdict.RUN
    if earlier.relation == "elsewhere" and earlier.standing in ("parked", "done"):
        return Verdict.NOTICE if earlier.has_happened and asker != "step" else Verdict.ASK
    if earlier.standing != "done":
        return _UNFINISHED[earlier.standing]
    if asker == "call" or earlier.success:
        return Verdict.NOTICE
    # A program cannot read a notice and ask again, so it gets the earlier value, but only for the same call.
    if earlier.likeness == "arguments" and earlier.relation != "vanished":
        return Verdict.ANSWER
    return Verdict.RUN if asker == "step" and earlier.likeness == "name" else Verdict.ASK


def standing_of(doubt: Doubt, is_retryable: bool) -> Standing:
    if doubt.resolution:
        return "done" if doubt.happened else "ruled_out"
    return "retryable" if is_retryable else "unknown"
