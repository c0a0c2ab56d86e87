"""How a session stands, told from the first and last lines of its journal."""

from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Literal, TypeVar

import msgspec

from outlast import events as ev

T = TypeVar("T")

SessionState = Literal[
    "running", "crashed", "idle", "completed", "waiting", "suspended", "interrupted", "failed", "cancelled",
    "stopped", "ended", "moved", "damaged", "too_new", "deleted",
]  # fmt: skip
"""A session's state in a list. `too_new` means that a newer Outlast wrote it, and `deleted` is a tombstone."""

_UNSURE = ("running", "crashed", "failed", "damaged", "too_new")


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    """One row of a list of sessions."""

    id: str
    state: SessionState
    updated: datetime
    agent: str = ""
    """Empty if the first line is unreadable, or was never written."""
    parent: str | None = None
    runnable: bool = False
    """Whether `resume` has work to do."""
    undecided: int = 0
    """How many items its last writer left for a person. One that crashed left no count, so filter on `settled`."""
    detail: str | None = None
    """Why it stopped or failed."""
    wake_at: datetime | None = None
    """When its waiting turn can next move by itself. `runnable` stays false after that time: ask `is_ready`."""
    created_by: str | None = None
    """The name of the caller who made it, if a server identified one."""

    @property
    def settled(self) -> bool:
        """Whether it is known to need no person, and no writer before `wake_at`."""
        return not (self.runnable or self.undecided or self.state in _UNSURE)

    @property
    def is_scope(self) -> bool:
        """Whether it is a guard's scope, which has calls but no turns, and is never runnable."""
        return self.agent == ev.GUARD

    def is_ready(self, now: datetime) -> bool:
        """Whether it is runnable or due."""
        return self.runnable or (self.wake_at is not None and self.wake_at <= now)


class Head(msgspec.Struct, frozen=True):
    """The part of `session_start` that a list needs."""

    agent: str
    parent: str | None = None
    root: str | None = None
    format: int = 1
    created_by: str | None = None


class Closing(msgspec.Struct, frozen=True, omit_defaults=True):
    """The part of a closing line that a list needs. Every writer that finishes in order leaves such a line last."""

    type: Literal["in_flight_end", "session_end"]
    reason: SessionState
    runnable: bool = False
    undecided: int = 0
    detail: str | None = None
    wake_at: Annotated[datetime, msgspec.Meta(tz=True)] | None = None
    format: int = 1
    deleted: bool = False
    running_in: tuple[str, ...] = ()

    @property
    def state(self) -> SessionState:
        return "deleted" if self.deleted else self.reason

    @property
    def settled(self) -> bool:
        """As its `Summary` will be, while there is no mail."""
        return not (self.runnable or self.undecided or self.reason in _UNSURE)


class _FormatLine(msgspec.Struct):
    type: Literal["session_start", "format", "in_flight_end", "session_end"]
    format: int


_heads, _closings = msgspec.json.Decoder(Head), msgspec.json.Decoder(Closing)
_format_lines = msgspec.json.Decoder(_FormatLine)


def parse(line: bytes, decoder: msgspec.json.Decoder[T]) -> T | None:
    """The line as the decoder's type, or None if it is anything else."""
    try:
        return decoder.decode(line)
    except (ValueError, RecursionError):
        return None


def read_head(line: bytes) -> Head | None:
    return parse(line, _heads)


def read_closing(line: bytes) -> Closing | None:
    return parse(line, _closings)


def last_line(lines: bytes) -> bytes:
    return lines.rstrip().rpartition(b"\n")[2]


def lines_with(word: bytes, lines: bytes) -> Iterator[bytes]:
    """The lines that hold a word, found without splitting the others."""
    end = 0
    while end >= 0 and (at := lines.find(word, end)) >= 0:
        end = lines.find(b"\n", at)
        yield lines[lines.rfind(b"\n", 0, at) + 1 : end if end >= 0 else None]


def newest_format(lines: bytes) -> int:
    """The highest format that these lines name, else 1."""
    if b'"format"' not in lines:  # As for nearly every append.
        return 1
    newest = 1
    for line in lines_with(b'"format"', lines):
        if named := parse(line, _format_lines):
            newest = max(newest, named.format)
    return newest


def summarize(
    session_id: str,
    head: Head | None,
    rest: Closing | None,
    updated: datetime,
    *,
    live: bool,
    mail: bool,
    format: int = 1,
) -> Summary:
    """`rest` is the closing line, if the journal ends with one. Otherwise `live` says whether a writer holds the tree.

    `format` is the highest that the store has seen on any other line.
    """
    format = max(format, head.format if head else 1, rest.format if rest else 1)
    if format > ev.FORMAT:
        detail = f"it has format {format}, and this Outlast reads up to format {ev.FORMAT}: upgrade it"
        head = head or Head("")
        return Summary(
            id=session_id,
            state="too_new",
            updated=updated,
            agent=head.agent,
            parent=head.parent,
            detail=detail,
            created_by=head.created_by,
        )
    if head is None:
        return Summary(id=session_id, state="damaged", updated=updated, detail="its first line cannot be read")
    closing = rest or Closing("in_flight_end", "running" if live else "crashed", runnable=not live)
    runnable = closing.runnable or (mail and closing.type != "session_end" and closing.reason != "running")
    return Summary(
        id=session_id,
        state=closing.state,
        updated=updated,
        agent=head.agent,
        parent=head.parent,
        runnable=runnable and head.agent != ev.GUARD,
        undecided=closing.undecided,
        detail=closing.detail,
        wake_at=closing.wake_at,
        created_by=head.created_by,
    )
