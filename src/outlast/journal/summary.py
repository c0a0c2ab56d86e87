"""How a session stands, told from the first and last lines of its journal alone."""

from datetime import datetime
from typing import Annotated, Literal

import msgspec

from outlast.events import FORMAT

SessionState = Literal[
    "running", "crashed", "idle", "completed", "waiting", "suspended", "interrupted", "failed", "cancelled",
    "stopped", "ended", "moved", "damaged",
]  # fmt: skip
_UNSURE = ("running", "crashed", "failed", "damaged")


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    state: SessionState
    updated: datetime
    agent: str = ""
    parent: str | None = None
    runnable: bool = False
    """Whether `resume` has work to do."""
    undecided: int = 0
    """How many approvals and unknown outcomes were left for a person when the last writer let go."""
    detail: str | None = None
    """Why it stopped or failed."""

    @property
    def settled(self) -> bool:
        """Whether it is known to need neither a writer nor a person. Only one that let go in order can say so."""
        return not (self.runnable or self.undecided or self.state in _UNSURE)


class Head(msgspec.Struct, frozen=True):
    """The part of `session_start` that a list needs."""

    agent: str
    parent: str | None = None
    root: str | None = None
    format: Annotated[int, msgspec.Meta(le=FORMAT)] = FORMAT


class Rest(msgspec.Struct, frozen=True):
    """The part of a last line that a list needs. Every writer that lets go in order leaves such a line."""

    type: Literal["in_flight_end", "session_end"]
    reason: SessionState
    runnable: bool = False
    undecided: int = 0
    detail: str | None = None

    @property
    def settled(self) -> bool:
        """As its `Summary` will be, while there is no mail."""
        return not (self.runnable or self.undecided or self.reason in _UNSURE)


_heads, _rests = msgspec.json.Decoder(Head), msgspec.json.Decoder(Rest)


def read_head(line: bytes) -> Head | None:
    try:
        return _heads.decode(line)
    except (ValueError, RecursionError):
        return None


def read_rest(line: bytes) -> Rest | None:
    try:
        return _rests.decode(line)
    except (ValueError, RecursionError):
        return None


def summarize(
    session_id: str, head: Head | None, rest: Rest | None, updated: datetime, *, live: bool, mail: bool
) -> Summary:
    """`live` says whether a writer holds the tree, and counts only without a `rest`."""
    if head is None:
        return Summary(
            id=session_id,
            state="damaged",
            updated=updated,
            detail="its first line cannot be read, or has a newer format",
        )
    if rest is None:
        rest = Rest("in_flight_end", "running" if live else "crashed", runnable=not live)
    return Summary(
        id=session_id,
        state=rest.reason,
        updated=updated,
        agent=head.agent,
        parent=head.parent,
        runnable=rest.runnable or (mail and rest.type != "session_end" and rest.reason != "running"),
        undecided=rest.undecided,
        detail=rest.detail,
    )
