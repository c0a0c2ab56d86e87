"""One request of a host, from its arrival to its answer. User code and all waiting happen here, with no writer."""

import asyncio
import inspect
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from outlast import events as ev
from outlast.core.calls.facts import CheckApproval, Pause, Returned, Verify
from outlast.core.operations.doubts import doubt_id
from outlast.core.state.guarded import under_way
from outlast.core.text import as_json, clip, describe
from outlast.core.tree.state import TreeState
from outlast.core.values import Happened, NotHappened, Pending
from outlast.errors import OutcomeUnknown, OutlastError
from outlast.runtime import clock, tracing
from outlast.runtime.guarded import decisions
from outlast.runtime.guarded.requests import Conventions, Held, HostCall, RecordedResult
from outlast.runtime.guarded.scopes import ScopeJournal
from outlast.runtime.jobs import Job
from outlast.runtime.operations import attempts, late_results
from outlast.runtime.sessions.journal import Journal, log
from outlast.runtime.sessions.tree import TreeWriter
from outlast.toolsets import uncertainty
from outlast.toolsets.tool import AnyTool, ToolContext

T = TypeVar("T")
Handler = Callable[[dict[str, Any]], Any]
RUNNING_SECONDS = 60.0
"""How long a repeat waits for a running call's result."""
_STILL_RUNNING = "This call was not run, because a call that it may repeat is still running. Ask for it again later."

running: ContextVar[tuple[ToolContext, ...]] = ContextVar("guarded_calls", default=())
"""The guarded calls whose handlers are running here, outermost first."""


@dataclass
class HandlerResult:
    """What the caller gets: a value, or an exception."""

    value: Any = None
    error: BaseException | None = None

    def deliver(self) -> Any:
        if self.error:
            raise self.error
        return self.value


class Invocation:
    """Call `advance` until it gives an `HandlerResult`. Each time that it gives None, make an attempt."""

    def __init__(
        self, scope: ScopeJournal, request: HostCall, tool: AnyTool, conventions: Conventions, deps: Any
    ) -> None:
        self._scope, self._request, self._tool, self._conventions, self._deps = scope, request, tool, conventions, deps
        self._around = running.get()
        self.decider = decisions.Decider(request, tool, scope.id, tuple(each.call_id for each in self._around))
        self._start: decisions.Start | None = None
        """The attempt whose end is not yet on record."""
        self._ending: HandlerResult | None = None
        self._ambient = sys.exception()
        self._stopped: tuple[str, Job] | None = None
        """Why the attempt was stopped before it had ended, and its job."""
        self._may_outlive = False
        """Whether the work may go on after its handler has been cancelled."""
        self._waiting_until: float | None = None

    async def advance(self, only_check: bool = False) -> HandlerResult | None:
        try:
            concluded = await _uninterrupted(self._conclude(self._start.event)) if self._start else False
            if concluded:
                return self._ending
            return await self._next(only_check)
        except asyncio.CancelledError:
            with suppress(OutlastError):
                await _uninterrupted(self._withdraw())
            raise

    async def _next(self, only_check: bool) -> HandlerResult | None:
        facts = self.decider.facts
        while True:
            match decision := await self._scope.write(
                partial(self._decide, await self._scope.owner_locks.owner(), only_check)
            ):
                case decisions.Start() | decisions.NotHeld():
                    return None
                case RecordedResult():
                    return HandlerResult(decision)
                case Pending():
                    raise Held(decision, self._request.scope) from (self._ending.error if self._ending else None)
                case decisions.Concluded():
                    return self._ending
                case decisions.ReturnRecorded() | decisions.FinishedElsewhere():
                    if result := await self._look_up(decision):
                        return HandlerResult(RecordedResult.of(result))
                case decisions.WaitFor():
                    if not await self._wait_for(decision.id):
                        return HandlerResult(RecordedResult(_STILL_RUNNING, is_error=True))
                case Verify():
                    await self._verify(decision.doubt)
                case Pause():
                    await asyncio.sleep(decision.seconds)
                    facts.paused.add(decision.name)
                    facts.verified.pop(decision.name, None)
                case CheckApproval():
                    asking = self.decider.operation
                    context = self._context(asking.id, asking.key, 1) if asking else self._context("", "", 1)
                    facts.needs_approval = attempts.needs_approval(self._tool, self.decider.arguments, context)

    def _decide(self, owner: str, only_check: bool, tree: TreeWriter) -> decisions.Decision | None:
        if tree.halt:  # The caller was cancelled while it waited for the writer.
            return None
        if isinstance(decision := self.decider.decide(tree, owner, only_check), decisions.Start):
            self._start, self._ending, self._stopped = decision, None, None
        return decision

    async def _withdraw(self) -> None:
        """The caller was cancelled, and its handler is not running."""
        result, is_tracked = self.decider.result, self._request.seen is not None and self._request.call_id
        if result and not (result.is_error or is_tracked or self._tool.read_only):
            await self._scope.write(partial(self.decider.keep_undelivered, result=result))
        elif self._start and self._ending is None:
            await self._scope.write(partial(self.decider.hand_back, start=self._start.event))
        elif self._ending:
            await self._scope.write(self.decider.give_up)

    async def _look_up(self, wanted: decisions.ReturnRecorded | decisions.FinishedElsewhere) -> ev.CallResult | None:
        """None if another caller's attempt failed or is in doubt, so that this call has to be judged afresh."""
        if isinstance(wanted, decisions.ReturnRecorded):
            return await self._scope.result(wanted.seq)
        async for event in self._scope.events(wanted.offset):
            if isinstance(event, ev.CallResult) and event.call == wanted.id:
                return None if event.is_error else event
        return None

    async def _wait_for(self, id: str) -> bool:
        def is_running(tree_state: TreeState) -> bool:
            return id in tree_state.root.open and under_way(tree_state.root.open[id]) and id not in tree_state.abandoned

        now, pause = asyncio.get_running_loop().time, 0.005
        self._waiting_until = self._waiting_until or now() + RUNNING_SECONDS
        while await self._scope.read(is_running):
            if now() >= self._waiting_until:
                return False
            await asyncio.sleep(pause := min(2 * pause, 0.2))
        return True

    async def _verify(self, doubt: ev.Doubted) -> None:
        asked_at = clock.now()
        found = await attempts.verify(self._tool, doubt, self._context(doubt.call, doubt.key, doubt.attempt), _watch)
        self.decider.facts.verified[doubt_id(doubt)] = asked_at if isinstance(found, NotHappened) else None
        if isinstance(found, Happened):
            content, _, form = attempts.returned(found.output)
            await self._scope.write(
                lambda tree: tree.admit(ev.Resolved(doubt.call, True, "verify", content, form=form))
            )

    # Attempts

    def _context(self, call: str, key: str, attempt: int) -> ToolContext:
        return ToolContext(key, attempt, self._scope.id, self._deps, self._scope.id, call, tool=self._tool.name)

    @contextmanager
    def attempt(self) -> Iterator[HandlerResult]:
        """Call the handler inside this, and put its value in the `HandlerResult`. Whatever it raises is kept there."""
        if self._start is None or (operation := self.decider.operation) is None:
            raise TypeError("An attempt needs a start.")
        start, self._ending = self._start.event, HandlerResult()
        token = running.set((*self._around, self._context(start.call, self._start.key, start.attempt)))
        with tracing.guarded_call(self._scope.id, operation, self._request.call_id) as span:
            try:
                yield self._ending
            except GeneratorExit:
                raise
            except BaseException as error:
                self._ending.error = error
            finally:
                running.reset(token)
            if span and not isinstance(self._ending.error, self._conventions.passes):
                span.returned(operation, self._stopped[0] if self._stopped else self._outcome(self._ending))

    async def call(self, handler: Handler, is_async: bool) -> Any:
        """An async handler runs in the caller's own task, unless it has a timeout."""
        call, timeout = partial(handler, self.decider.arguments), self._tool.timeout
        self._may_outlive = is_async and self._conventions.hands_work_on and not self._tool.is_async
        if is_async and timeout is None:
            return await value if inspect.isawaitable(value := call()) else value
        job = Job(call, is_async)
        try:
            in_time = await _watch(job, timeout)
        except asyncio.CancelledError:
            self._stopped = ("it was cancelled", job)
            raise
        # An error raised on the way out of an interruption says nothing about the effect.
        if job.ending.done() and not job.cancelled and (in_time or job.ending.exception() is None):
            return job.ending.result()
        self._stopped = ("it was cancelled" if in_time else f"it timed out after {timeout} s", job)
        raise OutcomeUnknown(f"The call to {self._tool.name} may have taken effect: {self._stopped[0]}.")

    def _outcome(self, ending: HandlerResult) -> Returned | str:
        from outlast.toolsets.hints import jsonable

        error, conventions = ending.error, self._conventions
        try:
            if error is None and conventions.error_of:
                error = conventions.error_of(ending.value)
            if error is None:
                plain = jsonable(conventions.encode(ending.value) if conventions.encode else ending.value)
                return Returned(plain) if isinstance(plain, str) else Returned(as_json(plain), form="json")
        except Exception as problem:
            return Returned(f"The call did run, but its result could not be encoded ({clip(describe(problem), 300)}).")
        if isinstance(error, Exception):
            return attempts.raised(error, self._tool, self._ambient)
        return "it was cancelled" if isinstance(error, asyncio.CancelledError) else f"it raised {describe(error)}"

    def _late_outcome(self, job: Job) -> Returned | str:
        if job.cancelled or isinstance(error := job.ending.exception(), self._conventions.passes):
            return "it was interrupted"
        return self._outcome(HandlerResult(error=error) if error else HandlerResult(job.ending.result()))

    def _left_running(self, ending: HandlerResult, job: Job | None) -> bool:
        """If so, `verify` cannot rule the call out, since its effect may be yet to come."""
        if job:
            return self._may_outlive or not job.ending.done()
        error_of = self._conventions.error_of
        error = ending.error or (error_of(ending.value) if error_of and self._may_outlive else None)
        links = uncertainty.chain(error, self._ambient) if error and self._may_outlive else ()
        return any(isinstance(link, asyncio.CancelledError) for link in links)  # A host's own timeout cancels too.

    async def _conclude(self, start: ev.CallStarted) -> bool:
        """Record how the attempt ended. True if its own result or exception is the answer."""
        ending, scope, decider = self._ending or HandlerResult(), self._scope, self.decider
        stopped, job = self._stopped or (None, None)
        paused = isinstance(ending.error, self._conventions.passes)
        outcome = "it was paused" if paused else stopped or self._outcome(ending)

        left_running = isinstance(outcome, str) and self._left_running(ending, job)

        def record(tree: TreeWriter) -> bool:
            if paused:
                decider.hand_back(tree, start)
            elif not decider.conclude(tree, start, outcome, left_running):
                if isinstance(ending.error, Exception | None):
                    return False
                decider.give_up(tree)  # The task or the process is ending.
            return True

        try:
            return await scope.write(record)
        except OutlastError as error:
            # The caller still learns what happened. The journal will show a doubt, which holds a repeat.
            log.warning("The end of a call to %s in %s was not recorded: %s", start.tool, scope.id, error)
            decider.leave()
            if not start.read_only:
                await late_results.post(scope.store, scope.id, start, outcome)
            return True
        finally:
            self._start = None
            if job and not start.read_only and not (job.ending.done() and (job.cancelled or job.ending.exception())):
                late_results.post_when_done(
                    Journal(scope.store, scope.id), start, job, partial(self._late_outcome, job)
                )


async def _watch(job: Job, seconds: float | None) -> bool:
    try:
        await asyncio.wait([job.future], timeout=seconds)
        return job.future.done()
    finally:
        await job.stop()


async def _uninterrupted(work: Coroutine[Any, Any, T]) -> T:
    """If the caller is cancelled, the work is finished first."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        while not task.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([task])
        raise
