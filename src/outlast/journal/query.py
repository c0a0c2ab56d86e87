"""Asking a store for some of its root sessions."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal, get_args

from outlast.core.ids import is_session_id
from outlast.core.text import clip
from outlast.errors import UsageError
from outlast.journal.summary import SessionState, Summary

_EPOCH, _MICROSECOND = datetime.fromtimestamp(0, UTC), timedelta(microseconds=1)
_STATES: tuple[SessionState, ...] = get_args(SessionState)
NOT_DELETED = tuple(state for state in _STATES if state != "deleted")


@dataclass(frozen=True)
class Page:
    """The answer to a `SessionQuery`."""

    sessions: list[Summary]
    counts: dict[SessionState, int]
    """If asked for: how many roots with the query's `agents` and `words` are in each state. No other filter applies."""
    next: str | None = None
    """The `after` that gives the next page, if there is one."""


@dataclass(frozen=True, kw_only=True)
class SessionQuery:
    """Which root sessions are wanted. Every filter that is given must hold. A bad query raises `UsageError`."""

    states: Collection[SessionState] = ()
    agents: Collection[str] = ()
    """The empty name stands for a session whose first line is missing or unreadable."""
    created_by: str | None = None
    id_prefix: str = ""
    words: str = ""
    """Each is part of the id or of the agent's name, in any case. Only this filter may have to look at every row."""
    ready_at: datetime | None = None
    """Only those that are runnable, or due at this time: `Summary.is_ready`."""
    unsettled: bool = False
    """Only those that may need a writer or a person: not `Summary.settled`."""
    active_since: datetime | None = None
    order: Literal["newest", "id", "id_descending"] = "newest"
    """`newest` is by `(updated, id)`, descending. A session that is active between two pages moves to the first."""
    after: str | None = None
    """The `next` of the page before. In order of id, that is an id, and any text will do."""
    limit: int | None = None
    counts: bool = False

    def __post_init__(self) -> None:
        if self.limit is not None and not 1 <= self.limit < 2**62:
            raise UsageError(f"A limit is a positive number of sessions, not {self.limit}.")
        if strange := set(self.states) - set(_STATES):
            raise UsageError(f"{min(map(repr, strange))} is not a state. They are: {', '.join(_STATES)}.")
        if self.order == "newest":
            self.newer_end()

    def newer_end(self) -> tuple[datetime, str] | None:
        """In the order `newest`, the page holds sessions whose `(updated, id)` is less than this."""
        if not self.after:
            return None
        time, _, session_id = self.after.partition("~")
        try:
            if is_session_id(session_id):
                return from_microseconds(int(time)), session_id
        except (ValueError, OverflowError):
            pass
        raise UsageError(f"{clip(repr(self.after), 200)} is not the `next` of a page.")

    def lowercase_words(self) -> list[str]:
        return storable(self.words).lower().split()

    def place_of(self, summary: Summary) -> str:
        """The `after` for the sessions that follow this one."""
        return f"{microseconds(summary.updated)}~{summary.id}" if self.order == "newest" else summary.id

    def page_of(self, found: list[Summary], counts: dict[SessionState, int]) -> Page:
        """`found` is in order, and holds more than `limit` if there is a next page."""
        if self.limit is None or len(found) <= self.limit:
            return Page(found, counts)
        return Page(found[: self.limit], counts, self.place_of(found[self.limit - 1]))


class ListsById(ABC):
    """A shorthand that both built-in stores have. It is no part of `Store`."""

    @abstractmethod
    async def sessions(self, query: SessionQuery) -> Page: ...

    async def summaries(
        self,
        *,
        states: Collection[SessionState] = (),
        unsettled: bool = False,
        after: str = "",
        limit: int | None = None,
    ) -> list[Summary]:
        """The sessions of a `SessionQuery` with these filters, in order of id."""
        query = SessionQuery(states=states, unsettled=unsettled, order="id", after=after, limit=limit)
        return (await self.sessions(query)).sessions


# For the stores' SQL


def microseconds(time: datetime) -> int:
    return (time - _EPOCH) // _MICROSECOND


def from_microseconds(count: int) -> datetime:
    return _EPOCH + count * _MICROSECOND


def storable(text: str) -> str:
    """Text to compare with ids and agents' names, without the NULs and lone surrogates that a database refuses."""
    return text.replace("\0", "\1").encode(errors="replace").decode()
