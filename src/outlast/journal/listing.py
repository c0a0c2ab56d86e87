"""Summaries kept in memory, in the orders that runners and pages ask for."""

import heapq
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import islice, takewhile
from typing import get_args

from outlast.core.ids import is_session_id
from outlast.core.text import clip
from outlast.errors import UsageError
from outlast.journal.summary import SessionState, Summary

Position = tuple[datetime, str]
"""A time and a session id, which breaks ties."""

_EPOCH, _MICROSECOND = datetime.fromtimestamp(0, UTC), timedelta(microseconds=1)
_LONGEST_PAGE = 1000


@dataclass(frozen=True)
class Page:
    """Some root sessions, the most recently active first."""

    sessions: list[Summary]
    counts: dict[SessionState, int]
    """How many roots of the agent asked for, or of all, are in each state. No other filter applies."""
    next: str | None = None
    """The `after` that gives the next page, if there is one."""


@dataclass(frozen=True)
class PageQuery:
    """Which page is wanted. A bad one raises `UsageError`."""

    states: Collection[SessionState] = ()
    """With none, every state but `deleted`."""
    agent: str | None = None
    id_contains: str = ""
    """Part of the id, in any case. It has no wildcards."""
    after: str | None = None
    """The `next` of the page before. A session that is active meanwhile moves to the first page."""
    limit: int = 50

    def __post_init__(self) -> None:
        if not 1 <= self.limit <= _LONGEST_PAGE:
            raise UsageError(f"A page holds 1 to {_LONGEST_PAGE} sessions, not {self.limit}.")
        if strange := set(self.states) - set(get_args(SessionState)):
            raise UsageError(f"{min(strange)!r} is not a state. They are: {', '.join(get_args(SessionState))}.")
        self.start()

    def wanted_states(self) -> set[SessionState]:
        return set(self.states) or set(get_args(SessionState)) - {"deleted"}

    def start(self) -> Position | None:
        """The page holds sessions whose `(updated, id)` is less than this."""
        if not self.after:
            return None
        time, _, session_id = self.after.partition("~")
        try:
            if is_session_id(session_id):
                return _EPOCH + int(time) * _MICROSECOND, session_id
        except (ValueError, OverflowError):
            pass
        raise UsageError(f"{clip(repr(self.after), 200)} is not the `next` of a page.")

    def page_of(self, found: Iterable[Summary], counts: dict[SessionState, int]) -> Page:
        """`found` is in order, and holds one more than `limit` if there is a next page."""
        sessions = list(islice(found, self.limit + 1))
        if len(sessions) <= self.limit:
            return Page(sessions, counts)
        last = sessions[-2]
        return Page(sessions[:-1], counts, f"{(last.updated - _EPOCH) // _MICROSECOND}~{last.id}")


class Listing:
    """Root sessions, arranged so that a question costs as much as its answer, however many there are."""

    def __init__(self, summaries: Iterable[Summary] = ()) -> None:
        self._summaries: dict[str, Summary] = {}
        self._groups: defaultdict[tuple[str, SessionState], list[Position]] = defaultdict(list)
        """By agent and state, each sorted by `updated`."""
        self._sleepers: list[Position] = []
        """Sorted by `wake_at`."""
        self._unsettled: dict[str, Summary] = {}
        self._runnable: set[str] = set()
        for summary in summaries:
            self._summaries[summary.id] = summary
            for positions, position in self._places(summary):
                positions.append(position)
            if not summary.settled:
                self._unsettled[summary.id] = summary
            if summary.runnable:
                self._runnable.add(summary.id)
        for positions in (self._sleepers, *self._groups.values()):
            positions.sort()

    def _places(self, summary: Summary) -> Iterator[tuple[list[Position], Position]]:
        yield self._groups[summary.agent, summary.state], (summary.updated, summary.id)
        if summary.wake_at:
            yield self._sleepers, (summary.wake_at, summary.id)

    def put(self, session_id: str, summary: Summary | None) -> None:
        """Replace what is known of a session. With None, forget it."""
        if old := self._summaries.pop(session_id, None):
            self._unsettled.pop(session_id, None)
            self._runnable.discard(session_id)
            for positions, position in self._places(old):
                del positions[bisect_left(positions, position)]
        if summary:
            self._summaries[session_id] = summary
            for positions, position in self._places(summary):
                insort(positions, position)
            if not summary.settled:
                self._unsettled[session_id] = summary
            if summary.runnable:
                self._runnable.add(session_id)

    def unsettled(self) -> list[Summary]:
        return list(self._unsettled.values())

    def running(self) -> list[str]:
        return [id for (_, state), group in self._groups.items() if state == "running" for _, id in group]

    def ready(self, now: datetime, agent: str | None) -> list[Summary]:
        due = (id for _, id in takewhile(lambda sleeper: sleeper[0] <= now, self._sleepers))
        found = (self._summaries[id] for id in self._runnable.union(due))
        return oldest_first(summary for summary in found if agent is None or summary.agent in (agent, ""))

    def page(self, query: PageQuery) -> Page:
        counts, streams = Counter[SessionState](), []
        states, start, part = query.wanted_states(), query.start(), query.id_contains.lower()
        for (agent, state), group in self._groups.items():
            if group and query.agent in (agent, None):
                counts[state] += len(group)
                if state in states:
                    streams.append(_backwards(group, start, part))
        found = (self._summaries[id] for _, id in heapq.merge(*streams, reverse=True))
        return query.page_of(found, dict(counts))


def _backwards(group: list[Position], start: Position | None, part: str) -> Iterator[Position]:
    end = bisect_left(group, start) if start else len(group)
    return (group[index] for index in reversed(range(end)) if part in group[index][1].lower())


def oldest_first(summaries: Iterable[Summary]) -> list[Summary]:
    return sorted(summaries, key=lambda summary: (summary.updated, summary.id))
