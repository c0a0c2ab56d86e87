"""The loop. A fresh turn, a resumed one and a child's all run here, from whatever their journal holds."""

import asyncio
from contextlib import suppress

from outlast import events as ev
from outlast.core import tasks
from outlast.core.answers import answer_text
from outlast.core.decide import Step, next_for_turn, stop
from outlast.core.delegation import ChildStep, next_for_child
from outlast.core.text import clip, describe
from outlast.errors import JournalWriteError, ModelError, OutlastError
from outlast.messages import text_of
from outlast.runtime import clock, tracing
from outlast.runtime.hooks import inputs
from outlast.runtime.jobs import Interrupted
from outlast.runtime.operations.calls import CallDriver
from outlast.runtime.scope import Scope
from outlast.runtime.sessions import closing
from outlast.runtime.sessions.recovery import recover
from outlast.runtime.turns import delegation
from outlast.runtime.turns.connection import Connection
from outlast.runtime.turns.model_calls import ModelCaller
from outlast.runtime.turns.scheduler import Scheduler


async def start_turn(scope: Scope, first: ev.MessageQueued | None) -> None:
    """`first` holds the prompt, as the `input` hook has left it."""
    journal = scope.journal
    prompt, request_id, hook = (first.content, first.request_id, first.hook) if first else (None, None, None)
    with tracing.turn(scope) as span:
        journal.record(ev.Checkpoint())
        context = f"a new turn: {clip(text_of(prompt or 'queued messages'), 80)}"
        journal.record(ev.InFlightStart(context, span.reference if span else None))
        journal.record(ev.TurnStart(prompt, request_id, scope.agent.talk_while_waiting and not scope.parent, hook))
        await _Run(scope).run(span)


async def resume_turn(scope: Scope, stopping: ev.TurnStopping | None = None) -> None:
    """`stopping` is for a child whose parent was cancelled, and that has steps to undo."""
    with tracing.turn(scope, scope.state.trace) as span:
        turn = scope.state.open_turn
        context = f"resuming the turn begun at event {turn.seq}"
        scope.journal.record(ev.InFlightStart(context, span.reference if span else None))
        if not scope.parent:
            recover(scope.tree)
        if stopping and not turn.stopping:
            scope.journal.record(ev.TurnStopping(turn.seq, "cancelled", stopping.reason, stopping.reconcile))
        await _Run(scope).run(span)


async def supersede(scope: Scope) -> bool:
    """End the open turn to make way for a new one. False if a cancel came meanwhile, which is meant for both."""
    tree, journal, state = scope.tree, scope.journal, scope.state
    died = state.run_end is None or state.run_end.reason in ("failed", "interrupted")
    journal.record(ev.InFlightStart(f"closing the turn begun at event {state.open_turn.seq}"))
    recover(tree)
    await _verify_open_calls(scope)
    await tree.read_mail()
    if state.open_turn.stopping:
        await _Run(scope).run(None)
        return False
    if state.suspending:
        tree.interrupt("suspended")  # The new prompt is recorded, and no more.
    reason: ev.ReconciliationReason = "exception-before-results" if died else "loop-exit-with-tool-use"
    why = journal.record(ev.TurnStopping(state.open_turn.seq, "cancelled", "superseded", reason))
    await closing.close_turn(tree, journal, why)
    tree.end_run(journal, "cancelled")
    return True


async def _verify_open_calls(scope: Scope) -> None:
    tree, calls = scope.tree, list(scope.state.turn.open.values() if scope.state.turn else ())
    if any(operation.unresolved for operation in scope.state.open.values()):
        connection, scheduler = Connection(scope), Scheduler(scope, _delegate)
        with suppress(OutlastError):  # A toolset that cannot connect cannot tell either.
            try:
                for call in calls if await connection.open() else ():
                    await scheduler.driver(call).verify_only()
            finally:
                await connection.close()
    for call in calls:
        delivered, agent = tree.family.delivery(call), scope.agent.subagent(call.tool)
        if delivered and agent:
            await _verify_open_calls(Scope(tree, tree.children[delivered[0].id], agent, scope.deps, scope, call))


class _Run:
    """From an `in_flight_start` to its `in_flight_end`."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._tree, self._journal = scope, scope.tree, scope.journal
        self._connection, self._scheduler = Connection(scope), Scheduler(scope, _delegate)
        self._model = ModelCaller(scope)

    async def run(self, span: tracing.Span | None) -> None:
        scope, tree, journal = self._scope, self._tree, self._journal
        timer = None
        if (seconds := scope.agent.limits.seconds) is not None:
            loop = asyncio.get_running_loop()
            journal.timed_from = loop.time()
            if (left := seconds - scope.state.open_turn.seconds) <= 0:
                self._stop("seconds")
            timer = loop.call_later(left, self._stop, "seconds")
        try:
            try:
                await self._loop()
            except BaseException as error:
                if not isinstance(error, Exception) or isinstance(error, JournalWriteError):
                    tree.fail(error)
                raise
            finally:
                await self._scheduler.finish()
            tree.end_run(journal, tree.halt or ("interrupted" if scope.interrupted else "suspended"))
        except Exception as error:
            if not scope.state.run_end:
                with suppress(JournalWriteError):
                    tree.end_run(journal, "failed", str(error) if isinstance(error, OutlastError) else describe(error))
                    await journal.sync()
            raise
        finally:
            journal.timed_from = None
            if timer:
                timer.cancel()
            if span and scope.state.run_end:
                span.ended(scope.state.run_end.reason)
            await self._connection.close()
        await journal.sync()

    def _stop(self, reason: str) -> None:
        state = self._scope.state
        if state.turn and not state.turn.stopping and not state.run_end and not self._tree.failure:
            with suppress(JournalWriteError):  # A timer has no caller to tell. The run meets it at its next write.
                self._journal.record(stop(state.turn, reason))
            self._tree.wake()

    async def _loop(self) -> None:
        scope, tree, state, scheduler = self._scope, self._tree, self._scope.state, self._scheduler
        has_input_hook = scope.agent.hooks.input is not None
        while turn := state.turn:
            if tree.writer.has_mail():
                await tree.read_mail()
            if tree.failure:
                raise tree.failure
            step = next_for_turn(state, tree.family, scope.agent.limits, scope.overspent, clock.now(), has_input_hook)
            if isinstance(step, ev.Event):
                self._journal.record(step)
                if turn.stopping:
                    tree.wake()  # Background calls may be running.
                continue
            self._connection.offer_read_result()
            paused = scope.paused and not scope.undoing
            if scheduler.busy and (paused or step in (Step.CLOSE, Step.WAIT, Step.FINISH)):
                await scheduler.finish()
            elif step is Step.CLOSE and turn.stopping:
                await closing.close_turn(tree, self._journal, turn.stopping)
            elif step is Step.GIVE_RECEIPTS:
                tree.record(self._journal, [tasks.receipt(call) for call in turn.unanswered.values()])
            elif step is Step.RECONCILE:
                closing.reconcile(self._journal)
            elif step is Step.FINISH and turn.reply:
                self._finish(answer_text(turn.reply.parts))
            elif step is Step.WAIT or paused:
                return
            elif not self._connection.ready:
                # The step is then decided again: a resolution that came meanwhile must reach the model first.
                await self._connection.open()
            elif step is Step.CHECK_INPUT:
                with suppress(Interrupted):
                    await inputs.check_queue(scope, scope.called)
            elif step is Step.WORK:
                await scheduler.work()
            else:
                if turn.open:
                    scheduler.start()  # Background calls go on while the model writes.
                await self._ask()

    async def _ask(self) -> None:
        try:
            await self._model.ask()
        except ModelError as error:
            # Nobody can mend a child's settings in mid-turn, so its parent hears of a lasting failure and goes on.
            if not self._scope.parent or error.kind == "transient":
                raise
            self._stop(f"model_error ({error})")

    def _finish(self, text: str) -> None:
        try:
            self._scope.agent.parse_output(text)
        except Exception as error:
            notice = f"[Outlast] That answer does not fit the required schema ({error}). Answer again, in JSON alone."
            self._journal.record(ev.Notice("output", notice))
        else:
            self._journal.record(ev.TurnEnd("completed"))


async def _delegate(driver: CallDriver) -> None:
    """Take a delegation one step further. A child's turn runs in this same loop."""
    scope, call, tree = driver.scope, driver.operation, driver.scope.tree
    if (below := await delegation.reach(driver)) is None:
        return
    match next_for_child(tree.family, call, below.state):
        case ChildStep.START:
            with suppress(Interrupted):
                task = await inputs.checked(below, str(call.arguments["message"]), call.key, below.called)
                await (
                    inputs.record_refusal(below, task) if isinstance(task, ev.InputRefused) else start_turn(below, task)
                )
        case ChildStep.RESUME:
            await resume_turn(below, scope.state.open_turn.stopping)
        case ChildStep.END_RUN:
            tree.end_run(below.journal, "completed")
            await below.journal.sync()
        case ChildStep.REPORT:
            await delegation.report(driver, below.journal)
