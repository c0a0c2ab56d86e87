"""Every error that Outlast raises on purpose."""

from typing import Literal


class OutlastError(Exception):
    """The base of them all. Its message is written for the user."""


class UsageError(OutlastError, ValueError):
    """An argument or a definition is wrong. Nothing was changed."""


class MissingExtra(OutlastError, ImportError):
    """An optional part is used, but its libraries are not installed."""

    def __init__(self, extra: str) -> None:
        super().__init__(f"This needs the '{extra}' extra. In Outlast's source folder, run: pip install '.[{extra}]'")


class SessionNotFound(OutlastError):
    """The store has no such session."""


class SessionExists(OutlastError):
    """The id for a new session is taken."""


class SessionBusy(OutlastError):
    """Another writer holds the session."""


class SessionEnded(OutlastError):
    """The session was ended, or moved to another store."""


class RequestConflict(OutlastError):
    """A request id came again with another prompt."""


class NotPending(OutlastError):
    """A decision names something that is unknown, already decided or withdrawn."""


class StoreError(OutlastError):
    """The store cannot be reached or read."""


class JournalDamaged(OutlastError):
    """A journal holds a line that cannot be trusted."""


class JournalTooNew(JournalDamaged):
    """A newer Outlast wrote this session or its mail. Nothing is wrong with it: upgrade, and do not salvage it."""


class JournalWriteError(OutlastError):
    """An append was not acknowledged. That writer is over, and the session can be resumed."""


class WriterDisplaced(JournalWriteError):
    """Another writer took the session over."""


class HandleError(OutlastError):
    """A handle transition that the table forbids."""


class ToolError(OutlastError):
    """For a tool to raise when it has done nothing. The model reads the message, and may try again."""


class OutcomeUnknown(OutlastError):
    """For a tool to raise when it cannot tell whether its effect took place."""


class StepFailed(OutlastError):
    """A step raised, was denied or gave no usable value, or a callback reported an error. A replay raises it again."""

    def __init__(self, step: str, message: str) -> None:
        super().__init__(step, message)
        self.step, self.message = step, message

    def __str__(self) -> str:
        return f"The step {self.step!r} did not succeed. {self.message}"


class HookFailed(OutlastError):
    """`deps_from`, `instructions` or `enabled` raised this error's `__cause__`. The turn can be resumed."""


class CallRefused(OutlastError):
    """A guarded call was not run. It was denied, its arguments are invalid, or a call like it is still running."""


class WaitExpired(OutlastError):
    """A wait's timeout passed before its answer came. It is no `TimeoutError`, since no outcome is unknown."""


ModelErrorKind = Literal["transient", "overflow", "reasoning", "rejected", "fatal"]


class ModelError(OutlastError):
    """A model request failed. The turn stays resumable.

    `kind` says what may help: another try (`transient`), a shorter history (`overflow`), dropping signed reasoning
    (`reasoning`), withholding an item (`rejected`), or only a change of keys or settings (`fatal`).
    """

    def __init__(self, message: str, kind: ModelErrorKind = "fatal", retry_after: float | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_after = retry_after
