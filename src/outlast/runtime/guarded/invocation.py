"""One request of a host, from its arrival to its answer. User code and all waiting happen here, with no writer."""

import asyncio
import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from outlast import events as ev
from outlast.core.calls import claiming
from outlast.core.calls.facts import CheckApproval, Facts, LoadDoubt, Pause, Recall, ResolveElsewhere, Verify
from outlast.core.operations.outcome import AttemptOutcome
from outlast.core.state.guarded import NOBODY
from outlast.core.state.session import State
from outlast.core.state.shared import SharedState
from outlast.core.tree.state import TreeState
from outlast.core.values import Pending
from outlast.errors import OutlastError
from outlast.runtime import tracing
from outlast.runtime.claimants import running
from outlast.runtime.guarded import decisions, notices
from outlast.runtime.guarded.requests import Held, HostCall, RecordedResult, is_validated_by_host
from outlast.runtime.guarded.scopes import ScopeJournal
from outlast.runtime.jobs import Job, uninterrupted
from outlast.runtime.operations.attempt import Attempt, Conventions
from outlast.runtime.operations.engine import CallEngine
from outlast.runtime.sessions import processes
from outlast.runtime.sessions.journal import log
from outlast.runtime.sessions.tree import TreeWriter
from outlast.toolsets import outcomes, results
from outlast.toolsets.context import ToolContext
from outlast.toolsets.tool import AnyTool

T = TypeVar("T")
Handler = Callable[[dict[str, Any]], Any]
_STILL_RUNNING = "This call was not run, because a call that it may repeat is still running. Ask for it again later."


class Invocation(CallEngine):
    """While `advance` says so, make an attempt. Then `answer` gives the caller its value, or raises."""

    def __init__(
        self, scope: ScopeJournal, request: HostCall, tool: AnyTool, conventions: Conventions | None, deps: Any
    ) -> None:
        super().__init__(scope.store, scope.id, Facts(scope.id, "", SharedState(), tool))
        self._scope, self._request, self._tool, self._deps = scope, request, tool, deps
        self._conventions = conventions or Conventions(partial(results.stored, tool, limit=None))
        self._verified = outcomes.returned if conventions else partial(results.fitting, tool, limit=None)
        self.typed_by, self.has_typed_result = None if is_validated_by_host(tool) else tool, not conventions
        self._around = running.get()
        self.decider = decisions.Decider(self, request, tool, tuple(each.call_id for each in self._around))
        self._start: decisions.Start | None = None
        """Of the attempt whose end is not yet on record."""
        self._attempt: Attempt | None = None
        self._outcome: AttemptOutcome | None = None
        self._recorded: RecordedResult | None = None
        self._waiting_until: float | None = None

    async def write(self, work: Callable[[TreeWriter], T]) -> T:
        return await self._scope.write(work)

    async def watch(self, job: Job, seconds: float | None) -> bool:
        try:
            await asyncio.wait([job.future], timeout=seconds)
            return job.future.done()
        finally:
            await job.stop()

    async def deps_of(self, other: State) -> tuple[Any] | None:
        return (self._deps,) if self._deps is None or other.context == self._scope.context else None

    def answer(self) -> Any:
        if (result := self.decider.result) and result.repeats and self._request.seen is None:
            notices.note_given(self._scope, result.repeats)
        if self._recorded or self._attempt is None:
            return self._recorded
        if self._attempt.error:
            raise self._attempt.error
        return self._attempt.value

    async def advance(self, only_check: bool = False) -> bool:
        """Whether an attempt is due."""
        try:
            if self._start and self._attempt and self._outcome:
                self._start = None
                is_answered = await uninterrupted(self._conclude(self._attempt, self._outcome))
                if is_answered:
                    return False
            return await self._next(only_check)
        except asyncio.CancelledError:
            with suppress(OutlastError):
                await uninterrupted(self._withdraw())
            raise

    def leave(self) -> None:
        self.decider.leave()
        self.leave_queue()

    async def _next(self, only_check: bool) -> bool:
        if not only_check and (ticket := self.join_queue(self._tool)):
            await asyncio.shield(asyncio.wrap_future(ticket))
        while not self._recorded:
            process = await processes.own_id(self._scope.store)
            match decision := await self._scope.write_async(partial(self._decide, process, only_check)):
                case decisions.Start():
                    return True
                case decisions.Concluded():
                    return False
                case RecordedResult():
                    self._recorded = decision
                case Pending():
                    raise Held(decision, self._request.scope) from (self._attempt.error if self._attempt else None)
                case decisions.ReturnRecorded() | decisions.FinishedElsewhere():
                    if result := await self._find_result(decision):
                        self._recorded = RecordedResult.of(result)
                        self._scope.note_recorded_answer(result)
                case decisions.WaitFor():
                    if not await self._wait_for(decision.id):
                        self._recorded = RecordedResult(_STILL_RUNNING, is_error=True)
                case Verify(doubt):
                    context = self._context(doubt.call, doubt.key, doubt.attempt)
                    await self.verify(self._tool, doubt, context, self._verified)
                case Recall(success):
                    self.facts.recalled[success.call] = await self._scope.recall(success)
                case decisions.CheckProcess(process):
                    finder = self.decider.finder
                    finder.lives[process], finder.unasked = await processes.lives(self._scope.store, process), None
                case LoadDoubt(rival):
                    await self.load_doubt(rival)
                case ResolveElsewhere(mail):
                    await self.resolve_elsewhere(mail)
                case Pause():
                    await asyncio.sleep(decision.seconds)
                    self.note_pause(decision)
                case CheckApproval() if asking := self.decider.operation:
                    await self.ask_approval(self._tool, self._context(asking.id, asking.key, 1))
        return False

    async def _decide(self, process: str, only_check: bool, tree: TreeWriter) -> decisions.Decision | None:
        if tree.halt:  # The caller was cancelled while it waited for the writer.
            return None
        if isinstance(decision := await self.decider.decide(tree, process, only_check), decisions.Start):
            self._start, self._attempt, self._outcome = decision, None, None
        return decision

    async def _withdraw(self) -> None:
        """The caller was cancelled, and its handler is not running. Only a call that its host paused stays open."""
        result, is_tracked = self.decider.result, self._request.seen is not None and self._request.call_id
        if result and not (result.is_error or result.repeats or is_tracked or self._tool.read_only):
            await self.write(partial(self.decider.keep_undelivered, result=result))
        elif noticed := (result.repeats if result and not result.is_error else self.decider.given_again):
            await self.write(lambda tree: tree.root.record(ev.Seen(noticed, NOBODY)))
        elif self._start and self._start.resumes and self._attempt is None:
            await self.write(partial(self.decider.hand_back, start=self._start.event))
        elif self._start or self._attempt:
            await self.write(self.decider.give_up)

    async def _find_result(
        self, wanted: decisions.ReturnRecorded | decisions.FinishedElsewhere
    ) -> ev.CallResult | None:
        """None if another caller's attempt failed or is in doubt, so that this call has to be judged afresh."""
        if isinstance(wanted, decisions.ReturnRecorded):
            return await self._scope.result(wanted.seq)
        async for event in self._scope.events(wanted.offset):
            if isinstance(event, ev.CallResult) and event.call == wanted.id:
                return None if event.is_error else event
        return None

    async def _wait_for(self, id: str) -> bool:
        def is_running(tree: TreeState) -> bool:
            return id in tree.root.open and tree.root.open[id].under_way and id not in tree.abandoned

        now, pause = asyncio.get_running_loop().time, 0.005
        self._waiting_until = self._waiting_until or now() + claiming.RUNNING_SECONDS
        while await self._scope.read(is_running):
            if now() >= self._waiting_until:
                return False
            await asyncio.sleep(pause := min(2 * pause, 0.2))
        return True

    # Attempts

    def _context(self, call: str, key: str, attempt: int) -> ToolContext:
        scope, operation = self._scope, self.decider.operation
        names = operation.review.all_approvers if operation and operation.id == call else ()
        context = copy.deepcopy(scope.context) if scope.context else {}
        return ToolContext(key, attempt, scope.id, self._deps, scope.id, call, None, context, self._tool.name, names)

    @contextmanager
    def attempting(self, is_async: bool) -> Iterator[Attempt]:
        """Call the handler inside this, and give the attempt its value."""
        if self._start is None or (operation := self.decider.operation) is None:
            raise TypeError("An attempt needs a start.")
        start = self._start.event
        attempt = self._attempt = Attempt(self._tool, start, self._conventions, is_async, self._scope.id)
        token = running.set((*self._around, self._context(start.call, self._start.key, start.attempt)))
        with tracing.tool_call(self._scope.id, operation, self._request.call_id) as span:
            try:
                with attempt.capturing():
                    yield attempt
            finally:
                running.reset(token)
            self._outcome = attempt.outcome()
            if span and not attempt.paused:
                span.returned(operation, self._outcome)

    async def call(self, handler: Handler, is_async: bool) -> None:
        """An async handler runs in the caller's own task, unless it has a timeout."""
        with self.attempting(is_async) as attempt:
            if not is_async or self._tool.timeout is not None:
                await self.run_as_job(attempt, partial(handler, self.arguments))
            else:
                attempt.value = await value if inspect.isawaitable(value := handler(self.arguments)) else value

    async def _conclude(self, attempt: Attempt, outcome: AttemptOutcome) -> bool:
        """Record how the attempt ended. True if its own value or exception is the answer."""
        record = partial(self.decider.conclude, attempt=attempt, outcome=outcome)
        try:
            return await self.conclude(attempt, outcome, record)
        except OutlastError as error:
            # The caller still learns what happened. Others take the call for running until its doubt is on record.
            log.warning("The end of a call to %s in %s was not recorded: %s", attempt.start.tool, self._scope.id, error)
            self.decider.leave()
            self._scope.write_when_possible(record)
            return True
