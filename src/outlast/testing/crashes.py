"""Crash an agent at every boundary of a turn, resume it, and check the outcome."""

import asyncio
import shlex
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict, Unpack

from outlast.agent import Agent
from outlast.core.text import describe
from outlast.core.values import Pending, Result
from outlast.errors import OutlastError, UsageError
from outlast.journal import codec
from outlast.runtime import event_loops
from outlast.session import Prompt, Session
from outlast.testing.outside import Outside, call
from outlast.testing.process import PATIENCE_SECONDS, Killed, Process
from outlast.testing.recorded import copy_tree
from outlast.testing.witness import Answer, Witness
from outlast.toolsets.outcomes import prompt_of

MAX_WAITS = 1000
_SESSION = "crash-test"

AgentSource = Agent[Any] | Callable[[], Agent[Any]]


@dataclass
class Trial:
    """One run of the turn, from a fresh start to its end."""

    boundary: str | None
    """Where it crashed. None for the run with no crash.

    At `after the effect of refund#1`, the first call of `refund` has returned, and its result is not recorded. A slash
    leads into a sub-agent or to a step, as in `clerk#2/refund#1`. Names do not depend on the order of parallel calls.
    """
    deps: Any = None
    """What `setup` returned."""
    result: Result[Any] | None = None
    """How the turn ended. `check` always gets one."""
    unknown: list[Pending] = field(default_factory=list)
    """The calls whose outcome was still unknown at the end."""
    problems: list[str] = field(default_factory=list)
    timeline: list[str] = field(default_factory=list, repr=False)
    warnings: list[str] = field(default_factory=list)
    """What looks wrong and does not fail the trial, such as a body that took another path when it ran again."""


class CrashTestFailed(OutlastError, AssertionError):
    """A crash test failed. `failures` holds each failed trial, and the message describes the first in full."""

    def __init__(self, failures: list[Trial], crashes: int) -> None:
        self.failures, first = failures, failures[0]
        lines = [
            f"{len(failures)} of {crashes} crashes went wrong. The first came {first.boundary}."
            if first.boundary
            else "The run with no crash went wrong.",
            *("", *first.problems),
            *("", "Timeline:", *(f"  {line}" for line in first.timeline)),
        ]
        if first.boundary:
            lines += ["", f"Rerun it alone with only={first.boundary!r}, or --only {shlex.quote(first.boundary)}."]
        if failures[1:]:
            lines += ["", "The others:", *(f"  {trial.boundary}" for trial in failures[1:])]
        text = "\n".join(lines)
        super().__init__("".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text))


class Options(TypedDict):
    setup: NotRequired[Callable[[], Any] | None]
    check: NotRequired[Callable[[Trial], Any] | None]
    answer: NotRequired[Callable[[Pending, Answer], Any] | None]
    supply: NotRequired[Mapping[str, Any] | None]
    judge_verify: NotRequired[bool]
    only: NotRequired[str | None]
    progress: NotRequired[Callable[[list[str]], Iterable[str]]]


def crash_test(agent: AgentSource, prompt: Prompt, **options: Unpack[Options]) -> list[Trial]:
    """Run one turn to find its boundaries. Then, for each: start fresh, crash there, resume, and check.

    The tools really run. Raises `CrashTestFailed`, or returns the trials that crashed.

    `setup`, `check` and `answer` may be async. In `supply`, `"poll#2"` serves the second wait of that name, and an
    exception stands for a callback's error. An undo that raises is abandoned, unless `answer` says otherwise. A tool
    that is still running 30 seconds after the crash fails the trial.

    Args:
        agent: An agent, or a function that builds one for each simulated process.
        setup: Resets the outside world before each trial. What it returns is the tools' `ctx.deps`.
        check: Your assertions about a finished `Trial`. Returning False fails too.
        answer: `answer(pending, truth)` stands in for a person. It returns True or False to approve or deny,
            `Happened(output)` or `NotHappened()`, or None to leave the turn waiting. By default it returns `truth`.
        supply: For each signal, callback or question, by its name, the value that it gets, or a function of `deps`
            that gives it. A wait that is left out expires: the test moves the clock to each deadline.
        judge_verify: Whether a `verify` must agree with what ran. Turn it off if a tool may return with no effect.
        only: The name of the one boundary to crash at.
        progress: Wraps the list of boundaries, as `tqdm` does.
    """
    if event_loops.is_running():
        raise UsageError("crash_test cannot be called inside an event loop: use `await crash_test_async(...)`.")
    __tracebackhide__ = True
    try:
        return asyncio.run(crash_test_async(agent, prompt, **options))
    except CrashTestFailed as failure:
        raise failure.with_traceback(None) from None


async def crash_test_async(agent: AgentSource, prompt: Prompt, **options: Unpack[Options]) -> list[Trial]:
    """`crash_test`, in the caller's event loop."""
    __tracebackhide__ = True
    if strange := set(options) - set(Options.__annotations__):
        raise UsageError(f"crash_test has no option {min(strange)!r}.")
    prompt_of(prompt)
    if not isinstance(options.get("supply") or {}, Mapping):
        raise UsageError("supply maps the name of each signal, callback or question to its value.")
    may_miss = False
    if only := options.get("only"):
        boundaries = [only]
    else:
        clean = _TrialRunner(agent, prompt, None, options)
        if (trial := await clean.run()).problems:
            raise CrashTestFailed([trial], 0)
        boundaries, may_miss = clean.reached, clean.witness.has_tasks
    trials = [
        await _TrialRunner(agent, prompt, name, options, may_miss).run()
        for name in options.get("progress", iter)(boundaries)
    ]
    for warning in dict.fromkeys(warning for trial in trials for warning in trial.warnings):
        warnings.warn(warning, stacklevel=2)
    if failures := [trial for trial in trials if trial.problems]:
        raise CrashTestFailed(failures, len(trials))
    return trials


class _TrialRunner:
    """Runs one trial."""

    def __init__(
        self, agent: AgentSource, prompt: Prompt, boundary: str | None, options: Options, may_miss: bool = False
    ) -> None:
        """With background tasks, timing decides which lines are written, so a run `may_miss` its boundary."""
        self._agent, self._prompt, self._options, self._may_miss = agent, prompt, options, may_miss
        self.witness = witness = Witness(options.get("judge_verify", True))
        self._trial = Trial(boundary, problems=witness.problems, timeline=witness.timeline, warnings=witness.warnings)
        self.reached: list[str] = []

    async def run(self) -> Trial:
        trial, witness = self._trial, self.witness
        try:
            trial.deps = await call(self._options.get("setup"))
        except Exception as error:
            raise UsageError(f"Your setup raised {_located(error)}") from error
        outside = Outside(witness, self._options.get("answer"), self._options.get("supply") or {}, trial.deps)
        with outside, tempfile.TemporaryDirectory(prefix="outlast-crash-") as folder:
            first = Process(folder, witness, trial.boundary)
            self.reached = first.boundaries
            if await self._live(first, outside):
                witness.tell(f"*** CRASH {trial.boundary} ***")
                await self._live(Process(folder, witness, None), outside)
            elif trial.boundary and trial.result and not self._may_miss:
                self._never_reached()
            for id, acknowledged in witness.journals.items():
                if b"".join([chunk async for chunk in codec.chunks(first.store, id)]) != acknowledged:
                    trial.problems.append(f"Append only: the journal of {id} is not what was appended to it.")
        if trial.result:
            await self._check()
        if not trial.boundary and not self._options.get("check") and witness.only_failures():
            trial.problems.append(
                "Every tool call failed, so the crashes would prove nothing. If that is meant, pass a check."
            )
        return trial

    def _never_reached(self) -> None:
        if self._options.get("only"):
            names = "\n  ".join(self.reached)
            raise UsageError(f"The turn has no boundary {self._trial.boundary!r}. It has:\n  {names}")
        self._trial.problems.append(
            "This run never reached that boundary, as the first one did. Each run must do the same: "
            "script the model, reset in setup all that the tools change, and give steps the same names on every run."
        )

    async def _live(self, process: Process, outside: Outside) -> bool:
        """Run the turn in one simulated process, and return whether that process crashed."""
        trial = self._trial
        agent = self._agent if isinstance(self._agent, Agent) or not callable(self._agent) else self._agent()
        if not isinstance(agent, Agent):
            raise UsageError(f"crash_test needs an Agent, or a function that returns one, not {agent!r}.")
        session = copy_tree(agent, process.adopt).session(_SESSION, store=process.store, deps=trial.deps)
        try:
            with process.watching():
                await self._drive(session, process, outside)
        except Killed:
            pass
        except Exception as error:
            if not process.dead:
                trial.problems.append(f"The run raised {_located(error)}")
        finally:
            quiet = await process.quiet()
            crashed = process.dead
            process.bury()
        if not quiet:
            trial.problems.append(
                f"A tool was still running after {PATIENCE_SECONDS} s, and a thread cannot be killed."
            )
        if crashed:
            trial.result = None
        return crashed and quiet

    async def _drive(self, session: Session[Any], process: Process, outside: Outside) -> None:
        trial, witness = self._trial, self.witness
        for _ in range(MAX_WAITS):
            # The same call starts the turn and resumes it, as in a job that is simply run again.
            result = await session.run(self._prompt, request_id=_SESSION)
            if result.status != "waiting":
                witness.finished()
                break
            if process.dead:
                raise Killed
            if not await outside.respond(session, result):
                break
        else:
            trial.problems.append(f"The turn was still waiting after {MAX_WAITS} rounds of answers.")
        trial.unknown = [pending for pending in await session.pending() if pending.kind == "unknown_outcome"]
        trial.result = result

    async def _check(self) -> None:
        trial = self._trial
        try:
            if await call(self._options.get("check"), trial) is not False:
                return
            trial.problems.append("Your check returned False.")
        except BaseException as error:
            # pytest.fail and pytest.raises raise an error that does not derive from Exception.
            if not isinstance(error, Exception) and type(error).__name__ != "Failed":
                raise
            trial.problems.append(f"Your check raised {_located(error)}")
        trial.problems += self.witness.hints(trial.unknown)


def _located(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = "" if isinstance(error, OutlastError) else f"\n  at {frame.filename}:{frame.lineno}: {frame.line}"
    return describe(error) + where
