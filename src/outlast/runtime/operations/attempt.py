"""One call of a tool's function, and what its value or exception means."""

import asyncio
import logging
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from outlast import events as ev
from outlast.core.operations.outcome import AttemptOutcome, Failed, Succeeded, Unknown
from outlast.core.text import describe
from outlast.errors import OutcomeUnknown
from outlast.runtime.jobs import Job
from outlast.runtime.sessions.journal import log
from outlast.toolsets import outcomes
from outlast.toolsets.tool import AnyTool

_CANCELLED = "it was cancelled"
_ADVICE = (
    "The tool %s raised an exception, so it may have taken effect, and a repeat will be held. If the exception proves "
    "that nothing happened, raise ToolError instead, or list its type in fails_on. If the tool has no effects, make it "
    "read_only."
)


@dataclass(frozen=True)
class Conventions:
    """How to read what the functions of one kind of caller return and raise."""

    encode: Callable[[Any], Succeeded]
    """Makes a value into the result that is stored."""
    passes: tuple[type[BaseException], ...] = ()
    """The exceptions by which a host pauses a call. They are no failures."""
    error_of: Callable[[Any], BaseException | None] = lambda _: None
    """The error that a value stands for, if a host turns errors into results."""
    hands_work_on: bool = False
    """Whether an async function may pass the call to a thread or a server, where it goes on after a cancellation."""
    errors: outcomes.HostErrors = outcomes.NO_HOST
    advises: bool = True
    """Whether the log says how to avoid a doubt. No exception spares an undo one."""


class Attempt:
    """Its start is durable. Call the function inside `capturing`, or give it to `run_as_job`."""

    def __init__(
        self, tool: AnyTool, start: ev.CallStarted, conventions: Conventions, is_async: bool, session_id: str
    ) -> None:
        self._session_id = session_id
        self.start, self._tool, self._conventions, self._is_async = start, tool, conventions, is_async
        self.value: Any = None
        self.error: BaseException | None = None
        self.late_job: Job | None = None
        """The job, if nobody waited for its end and it may still give a result."""
        self._job: Job | None = None
        self._stopped: str | None = None
        """Why nobody waited for its end."""
        self._ambient = sys.exception()

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Keep whatever is raised inside, so that it is recorded before it goes on."""
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException as error:
            self.error = error

    async def run_as_job(
        self,
        function: Callable[[], Any],
        watch: Callable[[Job, float | None], Awaitable[bool]],
        interrupted: Callable[[], bool],
    ) -> None:
        """Run it beside the caller, so that it can be left. `watch` says whether it ended in time."""
        job = self._job = Job(function, self._is_async)
        try:
            in_time = await watch(job, self._tool.timeout)
        except asyncio.CancelledError:
            self._stop(job, _CANCELLED)
            raise
        ended = job.ending.done() and not job.cancelled
        # An error raised on the way out of an interruption says nothing about the effect.
        if ended and (in_time or not isinstance(job.ending.exception(), Exception)):
            self.value, self.error = _ending_of(job)
        elif in_time:
            self._stop(job, _CANCELLED)
        else:
            self._stop(job, "it was interrupted" if interrupted() else f"it timed out after {self._tool.timeout} s")

    def _stop(self, job: Job, cause: str) -> None:
        self._stopped = cause
        self.error = OutcomeUnknown(f"The call to {self._tool.name} may have taken effect: {cause}.")
        if not (job.ending.done() and (job.cancelled or job.ending.exception())):
            self.late_job = job

    @property
    def paused(self) -> bool:
        """Whether its host has paused it, and may make the call again."""
        return isinstance(self.error, self._conventions.passes)

    def outcome(self) -> AttemptOutcome:
        if self._job and self._stopped:
            return Unknown(self._stopped, left_running=self._may_outlive or not self._job.ending.done())
        if self._job and not self._job.started and self.error:
            return Failed(f"The call did not run, because no thread could be started: {describe(self.error)}")
        return self._read(self.value, self.error)

    def late_outcome(self) -> AttemptOutcome:
        """Once the `late_job` has ended."""
        job = self.late_job
        return Unknown(_CANCELLED) if job is None or job.cancelled else self._read(*_ending_of(job))

    @property
    def _may_outlive(self) -> bool:
        return self._conventions.hands_work_on and self._is_async and not self._tool.is_async

    def _read(self, value: Any, error: BaseException | None) -> AttemptOutcome:
        if error is None and (error := self._conventions.error_of(value)) is None:
            return self._conventions.encode(value)
        if isinstance(error, self._conventions.passes):
            return Unknown("it was paused")
        if isinstance(error, Exception):
            found = outcomes.raised(error, self._tool, self._conventions.errors, self._ambient)
            is_unexpected = isinstance(found, Unknown) and not outcomes.shows_doubt(error, self._tool, self._ambient)
            advises = is_unexpected and self._conventions.advises
            extra = {
                "outlast_event": "tool_exception",
                "tool": self._tool.name,
                "call_id": self.start.call,
                "session_id": self._session_id,
            }
            level, text = (logging.WARNING, _ADVICE) if advises else (logging.INFO, "The tool %s raised an exception.")
            log.log(level, text, self._tool.name, exc_info=error, extra=extra)
        else:
            found = Unknown(_CANCELLED if isinstance(error, asyncio.CancelledError) else f"it raised {describe(error)}")
        # A host's own timeout cancels too, and wraps that in an error of its own.
        links = outcomes.chain(error, self._ambient) if isinstance(found, Unknown) and self._may_outlive else ()
        if isinstance(found, Unknown) and any(isinstance(link, asyncio.CancelledError) for link in links):
            return Unknown(found.cause, left_running=True, quotes_error=found.quotes_error)
        return found


def _ending_of(job: Job) -> tuple[Any, BaseException | None]:
    error = job.ending.exception()
    return None if error else job.ending.result(), error
