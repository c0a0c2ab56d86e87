"""What is retried and what is given up. A runner, a server and a fleet's workers all go by these rules."""

from dataclasses import dataclass

from outlast.core.text import describe
from outlast.errors import (
    HookFailed,
    JournalDamaged,
    JournalTooNew,
    JournalWriteError,
    MissingExtra,
    ModelError,
    OutlastError,
    SessionBusy,
    UsageError,
)

_LONGEST_PAUSE = 60
_TRIES_AT_A_BUG = 4
_FIRST_PAUSE_GIVEN_UP, _LONGEST_PAUSE_GIVEN_UP = 600, 3600


@dataclass(frozen=True)
class Failures:
    """A session's failed runs since its last good one, and what follows from them."""

    count: int = 0
    bugs: int = 0
    """How many raised an exception that Outlast does not know."""
    pause: float = 0
    """The seconds until the next try."""
    given_up: bool = False
    """Whether somebody must mend the cause. A fleet then stops trying, and a runner tries only seldom."""

    def after(self, error: BaseException) -> "Failures":
        """These failures and one more."""
        if isinstance(error, HookFailed) and error.__cause__:
            return self.after(error.__cause__)
        count, bugs = self.count + 1, self.bugs + (not isinstance(error, OutlastError))
        # A bug gets a few tries, since it may be a race, or one process's alone.
        if _needs_mending(error) or (bugs > self.bugs and bugs >= _TRIES_AT_A_BUG):
            pause = min(2 * self.pause, _LONGEST_PAUSE_GIVEN_UP) if self.given_up else _FIRST_PAUSE_GIVEN_UP
            return Failures(count, bugs, pause, given_up=True)
        if isinstance(error, SessionBusy | JournalWriteError):
            return Failures(count, bugs, 1)
        asked = error.retry_after if isinstance(error, ModelError) else None
        return Failures(count, bugs, max(min(2.0 ** min(self.count, 10), _LONGEST_PAUSE), asked or 0))


def reason_of(error: BaseException) -> str:
    """What a person is told. Outlast's own messages need no name of a type in front."""
    return str(error) if isinstance(error, OutlastError) else describe(error)


def _needs_mending(error: BaseException) -> bool:
    if isinstance(error, ModelError):
        return error.kind != "transient"
    # A session that is too new is healthy, and a newer process will run it.
    return isinstance(error, JournalDamaged | UsageError | MissingExtra) and not isinstance(error, JournalTooNew)
