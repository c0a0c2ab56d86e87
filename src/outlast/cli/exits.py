"""Exit codes."""

from outlast.core.values import Status
from outlast.errors import SessionBusy, UsageError

ERROR, USAGE, BUSY = 1, 2, 7
BY_STATUS: dict[Status, int] = {"completed": 0, "waiting": 3, "suspended": 4, "cancelled": 5, "stopped": 6}
HELP = "Exit codes: 0 done, 1 error, 2 usage, 3 waiting, 4 suspended, 5 cancelled, 6 stopped, 7 busy."


def for_error(error: Exception) -> int:
    return BUSY if isinstance(error, SessionBusy) else USAGE if isinstance(error, UsageError) else ERROR
