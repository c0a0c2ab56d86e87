"""A clock that a test can move."""

from collections.abc import Callable
from datetime import datetime
from typing import Self

from outlast.errors import UsageError
from outlast.runtime import clock
from outlast.toolsets.values import Duration, deadline_of


class Clock:
    """Inside `with Clock() as clock:`, all of Outlast in this process reads the time of day from it.

    It stands still until it is moved, so a test never races a deadline. Timers, the expiry of waits and approvals,
    `settle` and schedules follow it. A tool's `timeout` and `Limits.seconds` measure real time, and do not.

    Args:
        start: The time to begin at, with a time zone. The default is the present.
    """

    def __init__(self, start: datetime | None = None) -> None:
        self._now = deadline_of(start or 0, clock.now())
        self._replaced: list[Callable[[], datetime]] = []

    def now(self) -> datetime:
        """The time that it shows."""
        return self._now

    def advance(self, by: Duration | datetime) -> None:
        """Move forward by a number of seconds or a `timedelta`, or to a `datetime` such as `Result.wake_at`."""
        later = deadline_of(by, self._now)
        if later < self._now:
            raise UsageError(f"A clock only moves forward, and {later} is before {self._now}.")
        self._now = later

    def __enter__(self) -> Self:
        self._replaced.append(clock.now)
        clock.now = self.now
        return self

    def __exit__(self, *_: object) -> None:
        clock.now = self._replaced.pop()
