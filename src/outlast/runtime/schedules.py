"""`Schedule`: a prompt, and the instants at which it is due."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from outlast.errors import UsageError
from outlast.runtime import clock
from outlast.toolsets.values import json_value

FIRING_ID = re.compile(r"cron@(?P<agent>[\w-]+)@(?P<name>[\w-]+)@(?P<at>\d{8}T\d{6}Z)", re.IGNORECASE)
_NAME = re.compile(r"[A-Za-z0-9_-]{1,40}")
_LARGEST_CONTEXT = 8000


@dataclass(frozen=True)
class Schedule:
    """A prompt that a `Runner`, a server or a fleet gives to a new session whenever a cron line says so.

    A line with a fixed hour and minute fires once when the clocks change: at the first 01:30 when they go back, and at
    03:00 for a 02:30 that they skip. Other lines fire whenever the clock shows a matching time. Sunday is 0 or 7. A
    firing's `context["schedule"]` holds `name`, `cron`, `zone` and `at`. Deleting a firing does not make it fire again.
    Only a runner can create a firing's session, which then takes messages and decisions like any other.

    Times before a schedule was added, or got its present cron line or zone, do not count as missed. If a runner has
    given up on the previous firing, that turn is ended, with nothing undone, and the new one runs.

    A firing inherits the unknown outcomes of the one before. Resolve one in the newest firing, or in the one where it
    arose, and later firings no longer inherit it. Other firings that have already inherited it must each be resolved
    too. A firing that was ended or deleted passes nothing on. If a firing's journal is damaged, the next one holds the
    calls of every tool.

    Args:
        name: Part of each firing's session id: 1 to 40 ASCII letters, digits, `_` and `-`.
        cron: Five fields, as in `0 9 * * mon-fri`. A sixth in front gives the seconds.
        zone: The time zone of the cron line, as in `Europe/Paris`.
        context: The context of each firing's session. Outlast adds the key `schedule` to it.
    """

    name: str
    cron: str
    prompt: str
    zone: str = "UTC"
    context: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not _NAME.fullmatch(self.name):
            raise UsageError(f"A schedule's name has 1 to 40 ASCII letters, digits, '_' and '-', unlike {self.name!r}.")
        if not isinstance(self.prompt, str) or not self.prompt.strip():
            raise UsageError(f"The schedule {self.name} needs a prompt, which is a string that is not blank.")
        if self.context is not None:
            object.__setattr__(self, "context", _checked_context(self.name, self.context))
        if self.next_after(clock.now()) is None:
            raise UsageError(f"The cron line {self.cron!r} of the schedule {self.name} is never due.")

    def next_after(self, time: datetime) -> datetime | None:
        """The first instant after `time` at which it is due, in UTC. None if there is none in 50 years."""
        return next((instant for instant in self._instants(time) if instant > time), None)

    def last_until(self, time: datetime) -> datetime | None:
        """The last instant up to and including `time` at which it was due, in UTC."""
        last = next((instant for instant in self._instants(time, reverse=True) if instant <= time), None)
        # Going backwards passes over an hour that the clocks have just repeated.
        while last and (following := self.next_after(last)) and following <= time:
            last = following
        return last

    def _instants(self, start: datetime, reverse: bool = False) -> Iterator[datetime]:
        from zoneinfo import ZoneInfo

        from cronsim import CronSim, CronSimError

        if start.utcoffset() is None:
            raise UsageError(f"{start} has no time zone.")
        try:
            zone = UTC if self.zone == "UTC" else ZoneInfo(self.zone)
        except (KeyError, ValueError, TypeError, OSError) as error:
            raise UsageError(f"{self.zone!r} is not a known time zone. Use a name such as 'Europe/Paris'.") from error
        try:
            seconds = sorted(CronSim(str(self.cron), start).seconds, reverse=reverse)
            # cronsim allows for a change of the clocks only in five fields, so the seconds are added afterwards.
            five_fields = " ".join(str(self.cron).split()[-5:])
            before = start.astimezone(UTC) + timedelta(minutes=1 if reverse else -1)  # Its own minute may be due.
            minutes = CronSim(five_fields, before.astimezone(zone), reverse)
        except (CronSimError, ValueError) as error:
            raise UsageError(f"{self.cron!r} is not a cron line, such as '0 9 * * mon-fri': {error}.") from error
        return (minute.astimezone(UTC) + timedelta(seconds=second) for minute in minutes for second in seconds)


def _checked_context(name: str, given: object) -> dict[str, Any]:
    context = json_value(given, f"The context of the schedule {name}")
    if not isinstance(context, dict) or "schedule" in context or len(json.dumps(context)) > _LARGEST_CONTEXT:
        raise UsageError(
            f"The context of the schedule {name} must be a JSON object of at most {_LARGEST_CONTEXT:,} bytes, "
            "without the key 'schedule'."
        )
    return context


def check_not_a_firing(session_id: str) -> None:
    """Whoever could make a firing's session ahead of time could silence the schedule, or give it another prompt."""
    if FIRING_ID.fullmatch(session_id):
        raise UsageError(f"The id {session_id} is kept for a schedule's firing, so only a runner can make its session.")


def checked_schedules(agent: str, schedules: Iterable[Schedule]) -> tuple[Schedule, ...]:
    """An agent's schedules, which must have different names."""
    listed = tuple(schedules) if isinstance(schedules, Iterable) else (None,)
    checked = tuple(schedule for schedule in listed if isinstance(schedule, Schedule))
    if len(checked) < len(listed):
        raise UsageError(f"The schedules of the agent {agent} must be a list of Schedule.")
    # Ids that differ only in case name one file on some disks.
    for name, count in Counter(schedule.name.lower() for schedule in checked).items():
        if count > 1:
            raise UsageError(f"The agent {agent} has two schedules named {name!r}.")
    return checked
