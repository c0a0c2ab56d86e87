"""The user code that `next_action` asks for, and the record of its answers: validation, approval, attempt, verify.

It has two shells. A turn's `Driver` holds the writer throughout, and parks a call that must wait. The guard's
`Invocation` holds the writer only to decide, runs the call in its caller's task, and raises `Held`.
"""

import copy
import dataclasses
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from outlast import events as ev
from outlast.core.calls import actions
from outlast.core.calls.facts import Facts, Pause, Record
from outlast.core.ledger.claims import Claim, Rival, effect_id
from outlast.core.operations.doubts import doubt_id
from outlast.core.operations.operation import Operation
from outlast.core.operations.outcome import AttemptOutcome, Succeeded, Unknown, resolution
from outlast.core.state.session import State
from outlast.core.text import clip, describe
from outlast.core.values import Happened, NotHappened
from outlast.errors import OutcomeUnknown, OutlastError, UsageError
from outlast.journal import Store
from outlast.runtime import clock
from outlast.runtime.claimants import running
from outlast.runtime.jobs import Job
from outlast.runtime.operations import elsewhere, late_results
from outlast.runtime.operations.attempt import Attempt
from outlast.runtime.operations.queues import Ticket, queues
from outlast.runtime.sessions import inbox, processes
from outlast.runtime.sessions.journal import Journal, log
from outlast.runtime.sessions.locking import deliver_mail
from outlast.runtime.sessions.tree import TreeWriter
from outlast.toolsets import results
from outlast.toolsets.context import ToolContext
from outlast.toolsets.matching import MissingContext, cap_uses, match_of
from outlast.toolsets.tool import AnyTool, approvers

T = TypeVar("T")
E = TypeVar("E", bound=ev.Event)
VERIFY_SECONDS = APPROVAL_SECONDS = 60


class CallEngine(ABC):
    def __init__(self, store: Store, root_id: str, facts: Facts) -> None:
        self._store, self._root_id, self.facts = store, root_id, facts
        self.arguments: dict[str, Any] = {}
        """Validated."""
        self._place: tuple[str, Ticket] | None = None
        self._edit: ev.CallEdited | None = None
        self._foreign: dict[str, elsewhere.ForeignDoubt] = {}
        """By call: the doubts of other sessions that `verify` may be asked about."""
        self._foreign_deps: dict[str, Any] = {}
        self.typed_by: AnyTool | None = None
        """The tool whose schemas say what a person may give for this operation."""
        self.has_typed_result = True
        """Whether its return type counts. A framework only passes a result on to its model, so there it does not."""

    # What a shell provides

    @abstractmethod
    async def write(self, work: Callable[[TreeWriter], T]) -> T:
        """Do this as the writer, and return once what it has recorded is durable."""

    @abstractmethod
    async def watch(self, job: Job, seconds: float | None) -> bool:
        """Wait for a job. If it has to be stopped, say so with False."""

    @abstractmethod
    async def deps_of(self, other: State) -> tuple[Any] | None:
        """The deps with which to verify a call of another root session. None if they cannot be known."""

    def interrupted(self) -> bool:
        """Whether running code must stop."""
        return False

    async def screened(self, outcome: AttemptOutcome, doubt: ev.Doubted | None = None) -> AttemptOutcome:
        """The outcome as it may be stored. With a `doubt`, it is that call's."""
        return outcome

    # Facts

    def validate(self, tool: AnyTool, operation: Operation, root: State) -> None:
        """Set the function's keyword arguments and the facts that follow from them, or else `facts.problem`."""
        facts = self.facts
        if operation.review.edit is not self._edit:
            self._edit, facts.needs_approval = operation.review.edit, None
        try:
            self.arguments, self.facts.problem = tool.validate(operation.arguments), None
            if tool.approval or tool.caps or operation.review.questions:
                self.arguments, self.facts.shown = _as_shown(tool, operation, self.arguments)
            facts.match = match_of(tool, operation.arguments, self.arguments, root.context)
            facts.caps = cap_uses(tool, self.arguments, root.context) if tool.caps else ()
        except MissingContext as error:
            log.error("A call to %s in session %s was not run. %s", tool.name, root.id, error)
            self.arguments, facts.problem = {}, f"This call was not run. {error}"
        except Exception as error:
            self.arguments, self.facts.problem = {}, f"The arguments are invalid, so the call was not run. {error}"

    async def ask_approval(self, tool: AnyTool, context: ToolContext) -> None:
        """Only a clear no spares the call a person's decision."""
        if (function := tool.approval_call(self.arguments, context)) is None:
            self.facts.needs_approval = approvers(tool.approval)
            return
        job = Job(function, inspect.iscoroutinefunction(function))
        if await self.watch(job, APPROVAL_SECONDS) and not job.future.cancelled():
            try:
                answer = job.future.result()
                self.facts.needs_approval = "returned None." if answer is None else approvers(answer)
            except Exception as error:
                self.facts.needs_approval = f"raised {clip(describe(error), 300)}"
        elif not self.interrupted():
            self.facts.needs_approval = "gave no answer."

    def note_pause(self, pause: Pause) -> None:
        self.facts.paused.add(pause.name)
        self.facts.verified.pop(pause.name, None)

    def with_schema(self, event: E) -> E:
        """A question for a person says what fits, so that an answer is checked without the agent's code."""
        if type(event) not in (ev.CallWaiting, ev.Doubted) or (tool := self.typed_by) is None:
            return event
        if isinstance(event, ev.CallWaiting) and event.kind == "approval":
            return replace(event, schema=tool.parameters.schema)
        doubt: ev.Doubted | None = event if isinstance(event, ev.Doubted) else None
        if isinstance(event, ev.CallWaiting) and event.kind == "doubt":
            doubt = earlier.event if (earlier := self.facts.shared.doubts.get(event.doubt or "")) else None
        if doubt and self.has_typed_result and doubt.kind in ("call", "step") and doubt.tool in tool.names:
            return replace(event, schema=results.schema(tool))
        return event

    async def verify(
        self, tool: AnyTool | None, doubt: ev.Doubted, context: ToolContext, encode: Callable[[Any], Succeeded]
    ) -> None:
        """Ask the `verify` of the tool that made this call. `encode` makes a result of its output, or refuses it."""
        asked_at, context = clock.now(), self._in_its_session(doubt, context)
        found = await self._look_up(tool, doubt, context) if tool else None
        if found is None and self.interrupted():
            return  # It has not had its chance.
        if isinstance(found, Unknown) and isinstance(finding := await self.screened(found, doubt), Unknown):
            self.facts.findings[doubt_id(doubt)] = finding.cause
        self.facts.verified[doubt_id(doubt)] = asked_at if isinstance(found, NotHappened) else None
        if isinstance(found, NotHappened) and found.final:
            self.facts.fenced.add(doubt_id(doubt))
        if not isinstance(found, Happened):
            return
        try:
            result = encode(found.output)
        except UsageError as error:
            log.warning("The verify of %s gave an unfit output, so the outcome stays unknown. %s", doubt.tool, error)
            return
        if isinstance(outcome := await self.screened(result, doubt), Unknown):
            return
        if doubt.call in self._foreign:
            await self.resolve_elsewhere(resolution(doubt.call, outcome, "verify"))
        else:
            await self.write(lambda tree: tree.admit(resolution(doubt.call, outcome, "verify")))

    async def _look_up(
        self, tool: AnyTool, doubt: ev.Doubted, context: ToolContext
    ) -> Happened | NotHappened | Unknown | None:
        """None if `verify` cannot tell, fails or takes too long. By raising `OutcomeUnknown`, it can say why."""
        if tool.verify is None:
            return None
        try:
            lookup = partial(tool.verify, context, tool.bound | tool.validate(doubt.arguments))
            job = Job(lookup, inspect.iscoroutinefunction(tool.verify))
            await self.watch(job, None if tool.folder else VERIFY_SECONDS)
            found = job.future.result() if job.future.done() and not job.future.cancelled() else None
        except OutcomeUnknown as error:
            return Unknown(str(error), quotes_error=True)
        except Exception:
            log.warning("The verify of %s failed, so the outcome stays unknown.", tool.name, exc_info=True)
            return None
        if isinstance(found, Happened | NotHappened | None):
            return found
        log.warning("The verify of %s returned %r, not Happened(...), NotHappened() or None.", tool.name, found)
        return None

    # The ledger

    async def ask_ledger(self, claim: Claim, state: State) -> Claim | None:
        """The claim as it was granted, or else None, and `facts.refusal` says why. `state` is of the call's session."""
        if claim.is_recorded:
            claim = replace(claim, seq=state.seq, process=await processes.own_id(self._store))
        facts = self.facts
        facts.refusal = await self._store.claim(claim)
        if facts.refusal is None:
            return claim
        facts.refused_at = facts.refused_at or clock.now()
        return None

    async def load_doubt(self, rival: Rival) -> None:
        self.facts.foreign_doubts[rival.id] = None
        if (found := await elsewhere.load(self._store, rival)) is None:
            return
        try:
            deps = await self.deps_of(found.root)
        except Exception:
            log.warning("deps_from failed for session %s, so its call is not verified.", rival.root_id, exc_info=True)
            return
        if deps:
            self._foreign[rival.call], self._foreign_deps[rival.call] = found, deps[0]
            self.facts.foreign_doubts[rival.id] = found.doubt

    def _in_its_session(self, doubt: ev.Doubted, context: ToolContext) -> ToolContext:
        if (found := self._foreign.get(doubt.call)) is None:
            return context
        own = {"deps": self._foreign_deps[doubt.call], "context": copy.deepcopy(found.root.context)}
        return dataclasses.replace(context, session_id=doubt.session_id, root_id=found.root.id, **own)

    async def resolve_elsewhere(self, mail: ev.Resolved) -> None:
        doubt, root = self._foreign[mail.call]
        self.facts.foreign_doubts[effect_id(doubt.session_id, doubt.call)] = None  # If this is lost, a person decides.
        with suppress(OutlastError):
            await inbox.post(self._store, root.id, mail, inbox.claim_of(mail))
            await deliver_mail(Journal(self._store, root.id))

    # Attempts

    def join_queue(self, tool: AnyTool) -> Ticket | None:
        """None if nothing limits it. A call that runs inside one of the same tool uses that call's place."""
        if tool.concurrency and not self._place and all(outer.tool != tool.name for outer in running.get()):
            self._place = tool.name, queues.join(tool.name, tool.concurrency)
        return self._place[1] if self._place else None

    def leave_queue(self) -> None:
        if self._place:
            queues.leave(*self._place)
            self._place = None

    async def run_as_job(self, attempt: Attempt, function: Callable[[], Any]) -> None:
        jobs, key = processes.current.running, (attempt.start.call, attempt.start.attempt)
        jobs.add(key)
        try:
            await attempt.run_as_job(function, self.watch, self.interrupted)
        finally:
            if attempt.late_job and (place := self._place):  # It keeps its place for as long as it really runs.
                self._place = None
                attempt.late_job.ending.add_done_callback(lambda _: queues.leave(*place))
            if attempt.late_job is None or attempt.start.read_only:
                jobs.discard(key)

    def ending(self, operation: Operation, outcome: AttemptOutcome) -> Record:
        """What to record for the outcome of its attempt. It is nothing if that only read, and was interrupted."""
        events = actions.conclude(operation, outcome, self.facts)
        if isinstance(outcome, Unknown) and not events:
            self.facts.interruption = outcome.cause
        return events

    async def conclude(self, attempt: Attempt, outcome: AttemptOutcome, record: Callable[[TreeWriter], T]) -> T:
        """Have `record` write how the attempt ended. A result that cannot be written, or comes later, goes by mail."""
        start = attempt.start
        try:
            return await self.write(record)
        except OutlastError:
            if not start.read_only:
                await late_results.post(self._store, self._root_id, start, outcome)
            raise
        finally:
            if attempt.late_job and not start.read_only:
                attempt.late_job.afterwards(partial(self._post_late_result, attempt, processes.current))

    async def _post_late_result(self, attempt: Attempt, process: processes.ProcessCalls) -> None:
        start = attempt.start
        try:
            if not isinstance(outcome := attempt.late_outcome(), Unknown):
                await late_results.post(self._store, self._root_id, start, await self.screened(outcome))
        finally:
            process.running.discard((start.call, start.attempt))


def _as_shown(tool: AnyTool, operation: Operation, arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A default that is made afresh each time, such as a UUID, keeps the value that the person was shown."""
    from outlast.toolsets.json_forms import shown as show

    shown, asked = show(arguments), operation.review.last_approval
    if asked and asked.arguments not in (None, shown):
        again, approved = show(tool.validate(operation.arguments)), asked.arguments or {}
        if fresh := {name: approved[name] for name in shown if name in approved and again.get(name) != shown[name]}:
            arguments = tool.validate(operation.arguments | fresh)
            shown = show(arguments)
    return arguments, shown
