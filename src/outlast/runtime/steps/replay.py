"""One run of a resumable tool's body from its top: finished steps answer from the journal, and new ones run."""

import asyncio
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any

import msgspec

from outlast import events as ev
from outlast.core import ids, tokens
from outlast.core.operations.operation import WAIT_KINDS, Operation
from outlast.core.steps import replay, waits
from outlast.core.text import clip
from outlast.errors import StepFailed, UsageError, WaitExpired
from outlast.messages import text_of
from outlast.runtime import clock, tracing
from outlast.runtime.agent_run import AgentRun
from outlast.runtime.jobs import Job, Wakeup
from outlast.runtime.operations.driver import StepDriver, watcher
from outlast.runtime.steps.branches import Branches
from outlast.runtime.steps.tools import StepTools, name_of
from outlast.toolsets import results
from outlast.toolsets.tool import AnyTool, Tool
from outlast.toolsets.values import Duration, asks_for_secret, deadline_of

_PASSES = 12
"""Passes of the event loop in which a body can react to a result, through `gather`, `wait` or a task group."""
_LINGER, _LONGEST_LINGER = 0.05, 5.0
"""Seconds for which a body with branches is given time before it is suspended: if none seems busy, and if one does."""
_MOST_UNWINDING_CALLS = 100


@dataclass(slots=True)
class _Reached:
    """A step or a wait that the body is awaiting."""

    proposal: ev.Proposed
    future: asyncio.Future[None]


class Replay:
    """With `may_move` always false it starts nothing, and only finds the tools of the recorded steps."""

    def __init__(
        self,
        run: AgentRun,
        call: Operation,
        tools: StepTools,
        may_move: Callable[[], bool],
        must_stop: Callable[[], bool],
    ) -> None:
        self._run, self._call, self._tools = run, call, tools
        self._may_move, self._must_stop = may_move, must_stop
        self._names: Counter[str] = Counter()
        self.reached: set[str] = set()
        self.awaited: dict[str, _Reached] = {}
        self._undelivered = OrderedDict.fromkeys(replay.with_outcomes(call))
        """The steps whose results the body has not had yet, in the order of the journal."""
        self._recorded = replay.RecordedSteps(call)
        self._running: dict[str, asyncio.Task[None]] = {}
        self._new: list[str] = []
        """The steps that were reached since `_start` last looked."""
        self._ready_waits: deque[Operation] = deque()
        self._errors: list[BaseException] = []
        self._wakeup, self._branches = Wakeup(), Branches()
        self._concurrent = self._closed = False
        self._unwinding_calls = 0
        self.problem: str | None = None
        """Why the body no longer fits its journal."""
        self.suspended = False
        self.was_held_back = False
        """Whether it was refused a start."""
        self.job: Job

    def open_awaited(self) -> tuple[str, ...]:
        """The ids of the open operations that the body was waiting for."""
        awaited = (self._call.body.steps.get(name) for name in self.awaited)
        return tuple(step.id for step in awaited if step and not step.result)

    # The body's side

    async def reach(
        self,
        kind: ev.OperationKind,
        name: str,
        arguments: dict[str, Any],
        *,
        tool: Callable[..., Any] | None = None,
        until: Duration | datetime | None = None,
    ) -> Any:
        if self._closed:
            self._unwinding_calls += 1
            if self._unwinding_calls > _MOST_UNWINDING_CALLS:
                await asyncio.get_running_loop().create_future()  # It catches everything in a loop, and would spin.
            raise asyncio.CancelledError
        if isinstance(tool, Tool) and tool.resumable:
            raise UsageError(f"The step {name!r} is itself resumable. Call its function with this ctx instead.")
        name, call = self._numbered(name), self._call
        if step := call.body.steps.get(name):
            proposal = self._as_recorded(step, kind, arguments, tool)
        else:
            proposal = self._proposal(kind, name, arguments, tool, until)
        alone = asyncio.current_task() is self.job.future and not self.awaited
        self._concurrent |= not alone
        if alone and not self.problem and name == next(iter(self._undelivered), None):
            del self._undelivered[name]
        else:
            await self._await_result(name, proposal)
        found = _result(call.body.steps[name])
        try:
            return results.read(tool, results.data_of(found), found.form)
        except ValueError as error:
            self.problem = self.problem or f"the result of its step {name!r} does not fit the return type ({error})"
        await self._await_result(name, proposal)  # The body is stopped here.
        raise asyncio.CancelledError

    def _proposal(
        self,
        kind: ev.OperationKind,
        name: str,
        arguments: dict[str, Any],
        tool: Callable[..., Any] | None,
        until: Duration | datetime | None,
    ) -> ev.Proposed:
        """For what the body reaches for the first time. Whatever is wrong with it raises in the body."""
        if kind == "timer" and until is None:
            raise UsageError(f"The sleep {name!r} needs a duration or a datetime.")
        if kind == "question" and asks_for_secret(arguments["schema"]):
            raise UsageError(f"The question {name!r} asks for a secret, and a secret is never stored.")
        deadline = None if until is None else deadline_of(until, clock.now())
        if tool and not self.problem:
            arguments = self._tools.arguments(name, tool, arguments)
            self._tools.functions[name] = tool
        id, tool_name = ids.step_id(self._call.id, "step", name), name_of(tool) if tool else kind
        return ev.Proposed(id, kind, tool_name, arguments, self._call.id, name, until=deadline)

    def _as_recorded(
        self, step: Operation, kind: ev.OperationKind, arguments: dict[str, Any], tool: Callable[..., Any] | None
    ) -> ev.Proposed:
        """A recorded wait wins over whatever deadline the body gives now. A step must be the same step."""
        if tool:
            arguments = self._tools.arguments_again(step, tool, arguments)
        proposal = ev.Proposed(step.id, kind, name_of(tool) if tool else kind, arguments, self._call.id, step.name)
        self.problem = self.problem or replay.mismatch(step, proposal, tool.names if isinstance(tool, Tool) else ())
        if tool and not self.problem:
            self._tools.functions[step.name] = tool
        return proposal

    def _numbered(self, name: str) -> str:
        numbered = name
        while numbered in self.reached:
            self._names[name] += 1
            numbered = f"{name}#{self._names[name] + 1}"
        self.reached.add(numbered)
        return numbered

    async def _await_result(self, name: str, proposal: ev.Proposed) -> None:
        loop = asyncio.get_running_loop()
        reached = self.awaited[name] = _Reached(proposal, loop.create_future())
        if (step := self._call.body.steps.get(name)) and replay.has_outcome(step) and name not in self._running:
            self._undelivered.setdefault(name)  # It may have been passed over, if new code reaches it later.
        self._new.append(name)
        since = loop.time()
        self._wakeup.wake()
        try:
            await reached.future
        except asyncio.CancelledError:
            if not self._closed:
                self._abandon(name, loop.time() - since)
            raise

    def _abandon(self, name: str, after: float) -> None:
        """The body has cancelled this await, as it does with the loser of a race. A running step still finishes."""
        self.awaited.pop(name, None)
        self._undelivered.pop(name, None)
        if (step := self._call.body.steps.get(name)) and self._may_move():
            self._record(replay.abandoning(self._call, step, after))
            if name not in self._running:
                self._record(replay.withdrawn(step))
        self._wakeup.wake()

    # The runtime's side

    def _record(self, events: list[ev.Event]) -> None:
        self._run.tree.record(self._run.journal, events)

    async def run(self, body: AnyTool, arguments: dict[str, Any]) -> None:
        """Return when the body has ended, can only wait, or has been stopped. No step is running then."""
        run, call = self._run, self._call
        context = replace(run.context(call.id, call.key, call.attempt, tool=body.name), steps=self)
        body = watcher.get()(run, body)
        arguments = arguments | dict.fromkeys(body.parameters.context_parameters, context)
        self.job = Job(partial(self._branches.run, partial(body.function, **arguments)), is_async=True)
        self.job.ended = self._wakeup
        try:
            await self._supervise()
        finally:
            self._closed = True
            waiting = [reached.future for reached in self.awaited.values()]
            self.suspended = not self.job.future.done()
            self.job.future.cancel()
            for future in waiting:
                future.cancel()
            await self.job.stop()
            if not (self.job.future.done() or self._unwinding_calls or self._must_stop()):
                await asyncio.wait([self.job.future], timeout=_LONGEST_LINGER)  # It may be closing a client.
            while self._running:
                await run.tree.sleep(self._wakeup)
        if self._errors:
            raise self._errors[0]

    async def _supervise(self) -> None:
        idle_since: float | None = None
        loop = asyncio.get_running_loop()
        while True:
            await self._let_the_body_react()
            if self.job.future.done() or self.problem or self._errors or self._must_stop():
                return
            if self._deliver(next(iter(self._undelivered), None)) or (not self._replaying() and self._start()):
                idle_since = None
                continue
            if self._running or not self.awaited:
                await self._run.tree.sleep(self._wakeup)
                continue
            # Every await that we know of is blocked, but another branch of the body may still be on its way to one.
            idle_since = idle_since or loop.time()
            if (idle := loop.time() - idle_since) < self._patience(idle):
                await self._run.tree.sleep(self._wakeup, loop.time() + _LINGER)
                continue
            if not self._replaying():
                return
            # New code has dropped or moved the steps whose results are next in the journal, so pass over them.
            while next(iter(self._undelivered)) not in self.awaited:
                self._undelivered.popitem(last=False)
            idle_since = None

    async def _let_the_body_react(self) -> None:
        await asyncio.sleep(0)
        if self._concurrent or not (self.awaited or self.job.future.done()):
            for _ in range(_PASSES):
                await asyncio.sleep(0)

    def _replaying(self) -> bool:
        """Whether the body awaits a recorded result. It may yet turn out not to fit, so nothing may start."""
        return any(name in self._undelivered for name in self.awaited) if self._undelivered else False

    def _deliver(self, name: str | None) -> bool:
        if name is None or (reached := self.awaited.pop(name, None)) is None:
            return False
        del self._undelivered[name]
        if not reached.future.done():
            reached.future.set_result(None)
        return True

    def _start(self) -> bool:
        """Propose the new steps, and start those that can move. Returns whether anything changed."""
        if not self._may_move():
            self.was_held_back = True
            return False
        run, call, now = self._run, self._call, clock.now()
        tree_state, changed = run.tree.state, False
        ready_waits = []
        names, self._new = self._new if self._ready_waits else list(self.awaited), []
        for name in names:
            if (reached := self.awaited.get(name)) is None:
                continue
            if name not in call.body.steps:
                self._propose(reached.proposal)
                changed = True
            step = call.body.steps[name]
            if step.result or name in self._running:
                continue
            if step.kind == "token" or self._recorded.inherits(step, tree_state.root.shared):
                changed = self._drive(step)
            elif tree_state.blocked(run.state, step, now):
                run.tree.notify_at(tree_state.deadline(run.state, step))
            elif step.kind in WAIT_KINDS:
                ready_waits.append(step)
            else:
                changed = self._drive(step)
        # One wait at a time, so that a wait which loses a race is withdrawn before it can take a signal.
        if any(call.body.steps[name].kind in WAIT_KINDS for name in self._running):
            return changed
        self._ready_waits += sorted(ready_waits, key=lambda step: waits.decided_at(step, tree_state.root.shared, now))
        if self._ready_waits:
            step, changed = self._ready_waits.popleft(), True
            if step.name in self.awaited and not step.result:
                self._drive(step)
        return changed

    def _propose(self, proposal: ev.Proposed) -> None:
        run, root = self._run, self._run.tree.root
        private = proposal.kind == "step" and self._tools.is_private(proposal.name)
        proposal = msgspec.structs.replace(proposal, as_of=root.state.seq, private=private)
        run.journal.record(self._recorded.complete(proposal, self.reached, root.state.shared))

    def _drive(self, step: Operation) -> bool:
        self._running[step.name] = asyncio.create_task(self._move(step))
        return True

    async def _move(self, step: Operation) -> None:
        run, root = self._run, self._run.tree.root

        def may_move() -> bool:
            if step.abandoned and not step.started:
                return False
            # An answer may show that a held step can be inherited after all.
            return self._may_move() and not self._closed and not self._recorded.inherits(step, root.state.shared)

        try:
            events = self._recorded.inherits(step, root.state.shared)
            if events or step.kind == "token":
                self._record(events or replay.issued(step, tokens.make(root.id, clock.token())))
                await run.journal.sync()
            else:
                await StepDriver(run, step, self._tools.relations(step.name), may_move, self._must_stop).drive()
                self._record(replay.withdrawn(step))
            if step.kind in WAIT_KINDS:
                tracing.wait_ended(run, step)
            self._finished(step)
        except BaseException as error:
            self._errors.append(error)
            run.tree.fail(error)
        finally:
            del self._running[step.name]
            self._wakeup.wake()

    def _finished(self, step: Operation) -> None:
        """This step's result is durable, and so is each result before it. The body gets them in that order."""
        last = step.result.seq if step.result else 0
        results = [(result.seq, name) for name in self._running if (result := self._call.body.steps[name].result)]
        for seq, name in sorted(results):
            if seq <= last and name in self.awaited and replay.has_outcome(self._call.body.steps[name]):
                self._undelivered[name] = None

    def _patience(self, idle: float) -> float:
        """For how many seconds to let a body whose known awaits are all blocked go on, before it is suspended."""
        recorded = (self._call.body.steps.get(name) for name in self.awaited)
        if timeouts := [step.abandoned.after for step in recorded if step and step.abandoned]:
            return max(timeouts) + _LONGEST_LINGER  # The body's own timeout should cancel that await again.
        if not self._concurrent:
            return 0
        ours = {reached.future for reached in self.awaited.values()}
        return _LONGEST_LINGER if idle >= _LINGER and self._branches.any_is_busy(ours) else _LINGER


def _result(step: Operation) -> ev.CallResult:
    if (result := step.result) is None:
        raise RuntimeError(f"The step {step.name!r} has no result.")
    text = text_of(result.content)
    if step.kind in WAIT_KINDS and waits.expired(result):
        raise WaitExpired(f"Nothing came for {step.name!r} before its timeout.")
    if result.is_error or result.form == "unusable":
        raise StepFailed(step.name, clip(text, 10_000))
    return result
