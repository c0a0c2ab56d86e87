"""A schedule's record in a store: one session for each instant, whose id begins with the schedule's own prefix.

Nothing else is stored, so nothing can disagree with it. A firing that was skipped is a session that has already ended.
So is the note that a schedule was added or changed, from which missed firings are counted.
"""

from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import msgspec

from outlast import events as ev
from outlast.journal import SessionQuery, Store, StoreLike, Summary, open_store
from outlast.reports.listing import each_session
from outlast.runtime import clock
from outlast.runtime.definition import AgentDefinition
from outlast.runtime.schedules import FIRING_ID, Schedule

ADDED, SKIPPED = "the schedule was added or changed", "skipped: "
"""How the `detail` of an ended session begins if it is such a note."""
_STAMP = "%Y%m%dT%H%M%SZ"


@dataclass(frozen=True)
class Firing:
    """One instant at which a schedule was due."""

    at: datetime
    summary: Summary
    skipped: str | None = None
    """Why it did not run, if it did not."""


@dataclass(frozen=True)
class ScheduleStatus:
    """A schedule, with its next firing and its recent ones."""

    agent: str
    name: str
    cron: str
    """Empty, like `zone`, if it is not among the agents' schedules and its recent firings were deleted."""
    zone: str
    next: datetime | None
    recent: list[Firing]
    """The newest first."""


async def list_schedules(
    store: StoreLike = None, agents: Iterable[AgentDefinition] = (), recent: int = 5
) -> list[ScheduleStatus]:
    """The schedules that these agents define, and those of other agents that the store has a record of.

    A schedule that one of these agents no longer defines is listed with no next firing.
    """
    opened, agents = open_store(store), list(agents)
    defined = {(agent.name, schedule.name): schedule for agent in agents for schedule in agent.schedules}
    statuses = []
    for agent, name in sorted(defined.keys() | {found async for found in _recorded_schedules(opened)}):
        entries = await newest(opened, prefix_of(agent, name), max(recent, 0) + 5)  # Some of them may be notes.
        schedule = defined.get((agent, name)) or await recorded_definition(opened, name, entries)
        removed = (agent, name) not in defined and any(each.name == agent for each in agents)
        due = schedule.next_after(clock.now()) if schedule and not removed else None
        cron, zone = (schedule.cron, schedule.zone) if schedule else ("", "")
        firings = [_firing(entry) for entry in reversed(entries) if entry.detail != ADDED]
        statuses.append(ScheduleStatus(agent, name, cron, zone, due, firings[: max(recent, 0)]))
    return statuses


def _firing(entry: Summary) -> Firing:
    detail = entry.detail if entry.state == "ended" and entry.detail else ""
    return Firing(instant_of(entry), entry, detail.removeprefix(SKIPPED) if detail.startswith(SKIPPED) else None)


async def _recorded_schedules(store: Store) -> AsyncIterator[tuple[str, str]]:
    after = ""
    while found := (await store.sessions(SessionQuery(id_prefix="cron@", order="id", after=after, limit=1))).sessions:
        after = found[0].id
        if match := FIRING_ID.fullmatch(after):
            yield match["agent"], match["name"]
            after = f"{prefix_of(match['agent'], match['name'])}z"  # It sorts after every instant.


def prefix_of(agent: str, schedule: str) -> str:
    return f"cron@{agent}@{schedule}@"


def id_of(prefix: str, instant: datetime) -> str:
    """Ids sort as their instants do."""
    return f"{prefix}{instant.astimezone(UTC):{_STAMP}}"


def instant_of(entry: Summary) -> datetime:
    return datetime.fromisoformat(entry.id.rpartition("@")[2])


async def newest(store: Store, prefix: str, count: int) -> list[Summary]:
    """A schedule's last `count` sessions, the oldest first."""
    entries: list[Summary] = []
    async for entry in each_session(store, SessionQuery(id_prefix=prefix, order="id_descending", limit=count)):
        if FIRING_ID.fullmatch(entry.id):  # Not a salvaged copy of one.
            entries.append(entry)
        if len(entries) == count:
            break
    return entries[::-1]


def context_of(schedule: Schedule, instant: datetime) -> dict[str, Any]:
    facts = {"name": schedule.name, "cron": schedule.cron, "zone": schedule.zone, "at": instant.isoformat()}
    return {**(schedule.context or {}), "schedule": facts}


async def recorded_definition(store: Store, name: str, entries: list[Summary]) -> Schedule | None:
    """The cron line and zone of the newest of these sessions that still has them."""
    for entry in reversed(entries):
        with suppress(ValueError, KeyError, TypeError):  # It is deleted or damaged, or its zone is unknown here.
            start = msgspec.json.decode(await store.read_line(entry.id, 0), type=ev.SessionStart)
            facts = (start.context or {})["schedule"]
            return Schedule(name, facts["cron"], "(not recorded)", facts["zone"])
    return None
