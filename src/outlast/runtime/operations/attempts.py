"""Calling a tool or its `verify`, and reading what comes back."""

import inspect
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import msgspec

from outlast import events as ev
from outlast.core.calls.facts import Returned
from outlast.core.text import as_json, clip, describe
from outlast.core.values import Happened, NotHappened
from outlast.errors import UsageError
from outlast.runtime.agent_run import AgentRun
from outlast.runtime.jobs import Job
from outlast.runtime.sessions.journal import log
from outlast.toolsets import outcomes
from outlast.toolsets.tool import AnyTool, ToolContext
from outlast.toolsets.values import json_value

VERIFY_SECONDS = 60

watcher: ContextVar[Callable[[AgentRun, AnyTool], AnyTool]] = ContextVar("watcher", default=lambda _, tool: tool)
"""Gives the tool whose code is really called. A crash test sets it, to see every call, step, undo and `verify`."""


class Attempt:
    """One call of a tool's function. Its outcome is `Returned`, or the reason why the outcome is unknown."""

    def __init__(self, tool: AnyTool, arguments: dict[str, Any], context: ToolContext, is_step: bool) -> None:
        self._tool, self._is_step, self._ambient = tool, is_step, sys.exception()
        arguments = arguments | dict.fromkeys(tool.parameters.context_parameters, context)
        self.job = Job(partial(tool.function, **arguments), tool.is_async)

    async def wait(self, run: AgentRun, give_up: Callable[[], bool]) -> Returned | str:
        in_time = await run.watch(self.job, give_up, self._tool.timeout)
        outcome = self.outcome() if self.job.ending.done() else None
        # An error raised on the way out of an interruption says nothing about the effect.
        if outcome is None or (not in_time and (isinstance(outcome, str) or outcome.is_error)):
            return "it was interrupted" if give_up() else f"it timed out after {self._tool.timeout} s"
        return outcome

    def outcome(self) -> Returned | str:
        """Once the job has ended. What is no `Exception` is raised, since it means that the process is ending."""
        job, tool = self.job, self._tool
        if job.cancelled:
            return "it was cancelled"
        if (error := job.ending.exception()) is None:
            return step_value(job.ending.result()) if self._is_step else returned(job.ending.result())
        if not isinstance(error, Exception):
            raise error
        if not job.started:
            return Returned(f"The call did not run, because no thread could be started: {describe(error)}", True)
        return raised(error, tool, self._ambient)


def raised(error: BaseException, tool: AnyTool, ambient: BaseException | None) -> Returned | str:
    """A plain failure, or the reason why the outcome is unknown."""
    found = outcomes.raised(error, tool.unknown_on, tool.fails_on, ambient)
    return found.cause if isinstance(found, outcomes.Unknown) else Returned(*found)


def returned(value: Any) -> Returned:
    """A value as a model is shown it, marked with how a step could read it."""
    content = outcomes.returned(value).content
    if isinstance(value, str):
        return Returned(content)
    if isinstance(content, str):
        with suppress(ValueError, RecursionError):
            msgspec.json.decode(content, type=msgspec.Raw)
            return Returned(content, form="json")
    return Returned(content, form="unusable")


def step_value(value: Any) -> Returned:
    """A step that returns what cannot be stored has still had its effect, so this is not an error result."""
    try:
        plain = json_value(value, "It ran, but its value")
    except UsageError as error:
        return Returned(str(error), form="unusable")
    return Returned(plain) if isinstance(plain, str) else Returned(as_json(plain), form="json")


def needs_approval(tool: AnyTool, arguments: dict[str, Any], context: ToolContext) -> bool | str:
    """What the tool's `approval` says, or what it raised."""
    try:
        return tool.needs_approval(arguments, context)
    except Exception as error:
        return clip(describe(error), 300)


async def verify(
    tool: AnyTool, doubt: ev.Doubted, context: ToolContext, watch: Callable[[Job, float], Awaitable[bool]]
) -> Happened | NotHappened | None:
    """What the tool's `verify` finds. None if it cannot tell, fails or takes too long.

    `watch(job, seconds)` waits for the lookup, and says whether it ended in time.
    """
    if tool.verify is None:
        return None
    try:
        lookup = partial(tool.verify, context, tool.bound | tool.validate(doubt.arguments))
        job = Job(lookup, inspect.iscoroutinefunction(tool.verify))
        in_time = await watch(job, VERIFY_SECONDS)
        found = job.future.result() if in_time and not job.future.cancelled() else None
    except Exception:
        log.warning("The verify of %s failed, so the outcome stays unknown.", tool.name, exc_info=True)
        return None
    if isinstance(found, Happened | NotHappened | None):
        return found
    log.warning("The verify of %s returned %r, not Happened(...), NotHappened() or None.", tool.name, found)
    return None
