"""Moving one operation on: gather the facts, ask `next_action`, and do what it says."""

import asyncio
import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from msgspec.structs import replace

from outlast import events as ev
from outlast.core.calls import actions, interruptions
from outlast.core.calls.facts import (
    Action,
    AskLedger,
    Builtin,
    CheckApproval,
    CheckCall,
    Facts,
    LoadDoubt,
    Pause,
    Recall,
    Recalled,
    ResolveElsewhere,
    Run,
    Verify,
)
from outlast.core.operations.operation import Operation
from outlast.core.operations.outcome import AttemptOutcome, Succeeded
from outlast.core.operations.phases import Closed, Idle, Running
from outlast.core.state.history import to_show
from outlast.core.state.session import State
from outlast.core.steps import waits
from outlast.core.steps.endings import Ending
from outlast.errors import JournalDamaged
from outlast.messages import text_of
from outlast.runtime import clock, tracing
from outlast.runtime.agent_run import AgentRun
from outlast.runtime.builtin_tools import BuiltinCall
from outlast.runtime.claimants import running
from outlast.runtime.hooks import calls as hooks
from outlast.runtime.hooks.asking import Asker
from outlast.runtime.jobs import Interrupted, Job, Wakeup
from outlast.runtime.operations.attempt import Attempt, Conventions
from outlast.runtime.operations.engine import CallEngine, T
from outlast.runtime.operations.recall import recall
from outlast.runtime.operations.relations import RepeatFinder
from outlast.runtime.sessions import inbox, scratch
from outlast.runtime.sessions.journal import Journal
from outlast.runtime.sessions.tree import TreeWriter
from outlast.toolsets import outcomes, results
from outlast.toolsets.context import ToolContext
from outlast.toolsets.scratch import Scratch
from outlast.toolsets.tool import AnyTool

_CALLS, _UNDOS = Conventions(outcomes.returned), Conventions(outcomes.returned, advises=False)
watcher: ContextVar[Callable[[AgentRun, AnyTool], AnyTool]] = ContextVar("watcher", default=lambda _, tool: tool)
"""Gives the tool whose code is really called. A crash test sets it, to see every call, step, undo and `verify`."""


class Driver(CallEngine):
    """Drives one operation: a `StepDriver` what a body has asked for, and a `CallDriver` what a model has.

    `relations` holds the operation's tool, and is None if there is none. With an `ending`, the operation is closed.
    """

    def __init__(
        self, run: AgentRun, operation: Operation, relations: RepeatFinder | None, ending: Ending | None = None
    ) -> None:
        self.run, self.operation, self._relations = run, operation, relations
        self.tool = relations.tool if relations else None
        self._slots: asyncio.Semaphore | None = None
        tree = run.tree
        facts = Facts(run.journal.id, run.agent_path, tree.root.state.shared, self.tool, run.claimant, ending)
        facts.is_open = tree.state.is_open
        super().__init__(run.journal.store, tree.root.id, facts)
        self.typed_by = self.tool
        if relations:
            self.facts.verifier = relations.verifier
            self.facts.has_checks = bool(run.call_hooks) or hooks.is_private_switch(run, relations.tool)
        self.check_call()

    @abstractmethod
    def may_move(self) -> bool:
        """Whether anything new may start."""

    @abstractmethod
    def must_stop(self) -> bool:
        """Whether a running tool has to be interrupted."""

    async def drive(self) -> None:
        """Return when the operation has its result, is blocked, or may not move. All that was recorded is durable."""
        try:
            while self._movable():
                await self.act(self.decide())
                if not self._movable():
                    await self.run.journal.sync()  # An answer may come meanwhile.
        finally:
            if self._slots:
                self._slots.release()
            self.leave_queue()
        operation = self.operation
        if operation.result and (operation.receipt or operation.kind == "undo"):
            self.run.tree.notify()
        elif operation.result and operation.id in self.run.tree.awaited:
            self.run.tree.notify(self.run.tree.awaited.pop(operation.id))

    async def verify_only(self) -> None:
        """Let `verify` settle the operation's doubt if it can, and do nothing else."""
        while self.may_move() and not self.must_stop():
            if not (action := interruptions.verify_before_closing(self.operation, self.facts, clock.now())):
                return
            await self.act(action)

    def _movable(self) -> bool:
        operation, run = self.operation, self.run
        if (phase := type(operation.phase)) is Closed or not self.may_move():
            return False
        if phase is Idle or phase is Running:  # Nothing can block it, so the time is not needed.
            return True
        closes_anyway = self.facts.ending and operation.parent and operation.wait and not operation.unresolved
        return bool(closes_anyway) or not run.tree.state.blocked(run.state, operation, clock.now())

    # The engine's needs

    async def write(self, work: Callable[[TreeWriter], T]) -> T:
        result = work(self.run.tree)
        await self.run.journal.sync()
        return result

    async def watch(self, job: Job, seconds: float | None) -> bool:
        return await self.run.watch(job, self.must_stop, seconds)

    async def deps_of(self, other: State) -> tuple[Any] | None:
        return await self.run.deps_of(other)

    def interrupted(self) -> bool:
        return self.must_stop()

    async def screened(self, outcome: AttemptOutcome, doubt: ev.Doubted | None = None) -> AttemptOutcome:
        if doubt:
            return await hooks.outcome(self.run.result_hooks_for(doubt), self._context_of(doubt, doubt.tool), outcome)
        return await hooks.outcome(self.run.result_hooks, self.context(), outcome) if self.run.result_hooks else outcome

    # Facts

    def check_call(self) -> None:
        operation, tool, facts = self.operation, self.tool, self.facts
        if operation.call and operation.call.fault:
            facts.problem = operation.call.fault
        elif tool is None:
            known = ", ".join(tool.name for tool in self.run.offered) or "none"
            facts.problem = f"There is no tool named {operation.tool}, so it was not run. The tools are: {known}."
        elif tool.enabled and not operation.started and hooks.is_disabled(self.run, tool):
            facts.problem = hooks.DISABLED
        else:
            self.validate(tool, operation, self.run.tree.root.state)

    def decide(self) -> Action:
        operation, facts, relations, tree_state = self.operation, self.facts, self._relations, self.run.tree.state
        if relations and not facts.problem:
            facts.earlier = partial(relations.earlier, operation, self.arguments, facts.match)
            facts.open_undos = tree_state.open_undos(relations.tool.names)
        return actions.next_action(operation, facts, clock.now())

    # Actions

    async def act(self, action: Action) -> None:
        run, self.facts.refusal = self.run, None
        match action:
            case AskLedger():
                match following := await self._claim(action):
                    case Run():
                        await self._attempt(following.events)
                    case _ if following is not None:
                        await self.act(following)
            case LoadDoubt():
                await self.load_doubt(action.rival)
            case ResolveElsewhere():
                await self.resolve_elsewhere(action.mail)
            case list():
                self.record(action)
                if isinstance(action[-1], ev.CallEdited):
                    self.check_call()
            case Run():
                if await self._may_run_now():
                    await self._attempt(action.events)
            case Verify():
                await self._verify(action.doubt)
            case Recall():
                await self._recall(action.success)
            case CheckCall() if self.tool:
                await self._check(self.tool)
            case CheckApproval() if self.tool:
                if callable(self.tool.approval):
                    await run.journal.sync()
                await self.ask_approval(self.tool, self.context())
            case Pause():
                await self._pause(action)
            case Builtin() if self.tool:
                call = BuiltinCall(run.journal, run.agent.limits, self.operation)
                events = await self.tool.function(call, **self.arguments)
                run.tree.record(run.journal, events)
                if len(events) > 1:
                    run.tree.notify()
            case waits.Expire():
                await self._expire(action.mail)
            case _:
                raise TypeError(f"A {self.operation.kind} cannot be told to {type(action).__name__}.")

    def record(self, events: Iterable[ev.Event]) -> None:
        run, operation = self.run, self.operation
        events = map(self.with_schema, events)
        run.tree.record(run.journal, map(self._cut_to_size, events) if operation.call else events)
        if operation.receipt and not operation.started:
            run.tree.wake()  # The model can be asked now.

    def _cut_to_size(self, event: ev.Event) -> ev.Event:
        if isinstance(event, ev.CallResult) and event.call == self.operation.id:
            shown = to_show(event.content, self.run.agent.limits.result_chars)
            return event if shown is None else replace(event, shown=shown)
        return event

    async def _may_run_now(self) -> bool:
        """Its tool's queue comes first, so that a call which waits there keeps no other tool from running."""
        if self.tool and (ticket := self.join_queue(self.tool)) and not ticket.done():
            await self.run.journal.sync()
            wakeup = Wakeup()
            asyncio.wrap_future(ticket).add_done_callback(wakeup.wake)
            while not ticket.done() and self.may_move() and not self.must_stop():
                await self.run.tree.sleep(wakeup)
            return False
        return await self.take_slot(self.run.tool_slots)

    async def take_slot(self, slots: asyncio.Semaphore) -> bool:
        """False if it had to wait for one, since the decision to start may be stale by then."""
        if self._slots:
            return True
        at_once = not slots.locked()
        if not at_once:
            await self.run.journal.sync()
        await slots.acquire()
        self._slots = slots
        return at_once

    def context(self) -> ToolContext:
        operation, name = self.operation, self.tool.name if self.tool else self.operation.tool
        return self.run.context(operation.id, operation.key, operation.attempt or 1, tool=name)

    async def _check(self, tool: AnyTool) -> None:
        await self.run.journal.sync()
        with suppress(Interrupted):
            asker = Asker("call", self.context(), self.run.called)
            self.record([await hooks.check(self.run, self.operation, tool, asker)])
            self.check_call()

    async def _claim(self, ask: AskLedger) -> Action | None:
        """What to do next, or None to decide again. A granted start must be recorded before anything is awaited."""
        tree = self.run.tree
        if isinstance(ask.granted, Run) and not await self._may_run_now():
            return None
        moment = tree.moment
        # One at a time, so that the calls of a reply start in their order, and so that a call which is about to give
        # way to its twin never counts against a cap.
        async with tree.claiming:
            if ask.claim.own_tree or ask.claim.bounds or ask.claim.held_by:
                await tree.sync()  # The ledger must know how this tree's own calls have ended.
            if tree.moment != moment and not self._still_asks(ask):
                return None
            moment = tree.moment
            if (granted := await self.ask_ledger(ask.claim, self.run.state)) is None:
                return self.decide() if self._movable() else None
            if self._movable() and (tree.moment == moment or self._still_asks(ask)):
                return ask.granted
            if granted.is_recorded:
                await self._store.void_claim(granted)
            return None

    def _still_asks(self, ask: AskLedger) -> bool:
        """Whether what has been recorded meanwhile leaves the decision as it was."""
        self.facts.refusal = ask.after
        again, self.facts.refusal = self.decide() if self._movable() else None, None
        return isinstance(again, AskLedger) and again.granted == ask.granted

    async def _recall(self, success: ev.Success) -> None:
        run, tree = self.run, self.run.tree
        if (journal := tree.journal(success.session)).id == success.session:
            await journal.sync()
        else:  # A sub-agent that has finished, or the session that this one was forked from.
            journal = Journal(tree.root.store, success.session)
            with suppress(JournalDamaged):
                await journal.refresh()
        arguments, output = await recall(journal, success)
        if output is not None and journal is not run.journal:  # This agent's own hooks have not seen it.
            output = text_of((await hooks.result(run.result_hooks, self.context(), Succeeded(output))).content)
        self.facts.recalled[success.call] = Recalled(arguments, output)

    async def _expire(self, mail: ev.Expired) -> None:
        tree = self.run.tree
        await self.run.journal.sync()  # Or a crash could lose the wait, and its expiry would end the next one early.
        async with tree.expiring:
            await inbox.post(tree.root.store, tree.root.id, mail, inbox.claim_of(mail))
            await tree.read_mail(even_if_unannounced=True)

    async def _pause(self, pause: Pause) -> None:
        await self.run.journal.sync()
        loop, wakeup = asyncio.get_running_loop(), Wakeup()
        deadline = loop.time() + pause.seconds
        while self.may_move() and not self.operation.happened and not self.must_stop():
            if loop.time() >= deadline:
                return self.note_pause(pause)
            await self.run.tree.sleep(wakeup, deadline)

    def _context_of(self, doubt: ev.Doubted, tool: str) -> ToolContext:
        return self.run.context(doubt.call, doubt.key, doubt.attempt, doubt.session_id, tool)

    def _with_scratch(self, context: ToolContext, name: str) -> ToolContext:
        store, tree = self.run.journal.store, self.run.tree

        def is_cancelled() -> bool:
            return context.call_id == self.operation.id and self.must_stop() and not tree.halt

        folder, put_blob = scratch.home(store, context.root_id) / name, partial(store.put_blob, context.root_id)
        return dataclasses.replace(
            context, scratch=Scratch(folder, scratch.store_folder(store), put_blob, is_cancelled)
        )

    async def _verify(self, doubt: ev.Doubted) -> None:
        await self.run.journal.sync()
        if self.facts.ending:
            scratch.cancel(self._store, self._root_id, [self.operation])
        tool = self._relations.verifier(doubt) if self._relations else None
        context = self._in_its_session(doubt, self._context_of(doubt, tool.name if tool else doubt.tool))
        if doubt.scratch and (scratch.home(self._store, context.root_id) / doubt.scratch).is_dir():
            context = self._with_scratch(context, doubt.scratch)
        encode = partial(results.fitting, tool) if tool and doubt.kind == "step" else outcomes.returned
        await self.verify(tool and watcher.get()(self.run, tool), doubt, context, encode)

    async def _attempt(self, events: list[ev.Event]) -> None:
        run, operation = self.run, self.operation
        if self.tool and self.tool.folder and not self.tool.read_only and isinstance(events[-1], ev.CallStarted):
            name = scratch.make(self._store, self._root_id, events[-1].key or operation.key)
            events = [*events[:-1], replace(events[-1], scratch=name)]
        run.tree.record(run.journal, events)
        if self.tool is None or operation.started is None:
            raise TypeError("An attempt needs a tool and a start.")
        if len(run.state.open) > 1:
            await asyncio.sleep(0)  # So that its siblings' starts share this sync.
        await run.journal.sync()
        tool = watcher.get()(run, self.tool)
        conventions = _UNDOS if operation.kind == "undo" else _CALLS
        if operation.kind == "step":
            conventions = Conventions(partial(results.stored, self.tool))
        attempt = Attempt(tool, operation.started, conventions, tool.is_async, run.journal.id)
        context = self._with_scratch(self.context(), operation.started.scratch or "") if tool.folder else self.context()
        arguments = self.arguments | dict.fromkeys(tool.parameters.context_parameters, context)
        with tracing.tool_call(run.journal.id, operation) as span:
            token = running.set((*running.get(), context))
            try:
                await self.run_as_job(attempt, partial(tool.function, **arguments))
            finally:
                running.reset(token)
            if attempt.error and not isinstance(attempt.error, Exception):
                raise attempt.error  # The process is ending.
            outcome = await self.screened(attempt.outcome())
            if span:
                span.returned(operation, outcome)
        await self.conclude(attempt, outcome, lambda _: self.record(self.ending(operation, outcome)))
        if not operation.result:
            self.check_call()  # The tool may have changed the objects that it was given.


class StepDriver(Driver):
    """For a step, an undo or a wait, which moves only as long as its call lets it."""

    def __init__(
        self,
        run: AgentRun,
        operation: Operation,
        relations: RepeatFinder | None,
        may_move: Callable[[], bool],
        must_stop: Callable[[], bool],
        ending: Ending | None = None,
    ) -> None:
        super().__init__(run, operation, relations, ending)
        self._may_move, self._must_stop = may_move, must_stop

    def may_move(self) -> bool:
        return self._may_move()

    def must_stop(self) -> bool:
        return self._must_stop()
