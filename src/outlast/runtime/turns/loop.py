"""The loop. A fresh turn, a resumed one and a child's all run here, from whatever their journal holds."""

import asyncio
import logging
from contextlib import suppress

from outlast import events as ev
from outlast.core.calls import tasks
from outlast.core.prompt.answers import answer_text
from outlast.core.text import clip, describe
from outlast.core.turns.decide import TurnStep, next_for_turn, stop
from outlast.core.turns.delegation import ChildStep, next_for_child
from outlast.errors import JournalWriteError, ModelError, OutlastError
from outlast.messages import text_of
from outlast.runtime import clock, logs, tracing
from outlast.runtime.agent_run import AgentRun
from outlast.runtime.hooks import inputs
from outlast.runtime.jobs import Interrupted
from outlast.runtime.sessions import closing, processes
from outlast.runtime.sessions.recovery import recover, writable_child
from outlast.runtime.turns import delegation, reversals
from outlast.runtime.turns.calls import CallDriver
from outlast.runtime.turns.connection import ToolsetHolder
from outlast.runtime.turns.model_calls import ModelCaller
from outlast.runtime.turns.scheduler import Scheduler


async def start_turn(run: AgentRun, first: ev.MessageQueued | None) -> None:
    """`first` holds the prompt, as the `input` hook has left it."""
    journal = run.journal
    prompt, request_id, hook = (first.content, first.request_id, first.hook) if first else (None, None, None)
    process = await processes.own_id(journal.store)
    with tracing.turn(run) as span:
        journal.record(ev.Checkpoint())
        context = f"a new turn: {clip(text_of(prompt or 'queued messages'), 80)}"
        journal.record(ev.InFlightStart(context, span.reference if span else None, process))
        if run.state.undos:  # A reversal may have been interrupted between turns.
            recover(run.tree)
        journal.record(ev.TurnStart(prompt, request_id, False if run.parent else run.agent.talk_while_waiting, hook))
        await _TurnLoop(run).run(span)


async def resume_turn(run: AgentRun, stopping: ev.TurnStopping | None = None) -> None:
    """`stopping` is for a child whose parent was cancelled, and that has steps to undo."""
    process = await processes.own_id(run.journal.store)
    _note_recovery(run)
    with tracing.turn(run, run.state.runs.trace) as span:
        turn = run.state.open_turn
        context = f"resuming the turn begun at event {turn.seq}"
        run.journal.record(ev.InFlightStart(context, span.reference if span else None, process))
        if not run.parent:
            recover(run.tree)
        if stopping and not turn.stopping:
            run.journal.record(ev.TurnStopping(turn.seq, "cancelled", stopping.reason, stopping.reconcile))
        await _TurnLoop(run).run(span)


async def supersede(run: AgentRun) -> bool:
    """End the open turn to make way for a new one. False if a cancel came meanwhile, which is meant for both."""
    tree, journal, state = run.tree, run.journal, run.state
    _note_recovery(run)
    died = state.runs.last_stop is None or state.runs.last_stop.reason in ("failed", "interrupted")
    process = await processes.own_id(journal.store)
    journal.record(ev.InFlightStart(f"closing the turn begun at event {state.open_turn.seq}", process=process))
    recover(tree)
    await _verify_open_calls(run)
    await tree.read_mail()
    if state.open_turn.stopping:
        await _TurnLoop(run).run(None)
        return False
    if state.runs.suspending:
        tree.interrupt("suspended")  # The new prompt is recorded, and no more.
    reason: ev.ReconciliationReason = "exception-before-results" if died else "loop-exit-with-tool-use"
    why = journal.record(ev.TurnStopping(state.open_turn.seq, "cancelled", "superseded", reason))
    await closing.close_turn(tree, journal, why)
    tree.end_run(journal, "cancelled")
    return True


def _note_recovery(run: AgentRun) -> None:
    if run.state.runs.last_stop is None and not run.parent:
        logs.note(logging.INFO, "recovery", "its last process died in mid-turn, and this one takes over.", run.state)


async def _verify_open_calls(run: AgentRun) -> None:
    tree, calls = run.tree, list(run.state.turn.open.values() if run.state.turn else ())
    if any(operation.unresolved for operation in run.state.open.values()):
        connection, scheduler = ToolsetHolder(run), Scheduler(run, _delegate)
        with suppress(OutlastError):  # A toolset that cannot connect cannot tell either.
            try:
                for call in calls if await connection.open() else ():
                    await scheduler.driver(call).verify_only()
            finally:
                await connection.close()
    for call in calls:
        delivered, agent = tree.state.delivery(call), run.agent.subagent(call.tool)
        if delivered and agent and (child := await writable_child(tree, delivered[0].id)):
            await _verify_open_calls(AgentRun(tree, child, agent, run.deps, run, call))


class _TurnLoop:
    """From an `in_flight_start` to its `in_flight_end`."""

    def __init__(self, run: AgentRun) -> None:
        self._run, self._tree, self._journal = run, run.tree, run.journal
        self._connection, self._scheduler = ToolsetHolder(run), Scheduler(run, _delegate)
        self._model = ModelCaller(run)

    async def run(self, span: tracing.Span | None) -> None:
        run, tree, journal = self._run, self._tree, self._journal
        timer = None
        if (seconds := run.agent.limits.seconds) is not None:
            loop = asyncio.get_running_loop()
            journal.timed_from = loop.time()
            if (left := seconds - run.state.open_turn.seconds) <= 0:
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
            tree.end_run(journal, tree.halt or ("interrupted" if run.interrupted else "suspended"))
        except Exception as error:
            if not run.state.runs.last_stop:
                with suppress(JournalWriteError):
                    tree.end_run(journal, "failed", str(error) if isinstance(error, OutlastError) else describe(error))
                    await journal.sync()
            raise
        finally:
            journal.timed_from = None
            if timer:
                timer.cancel()
            if span and run.state.runs.last_stop:
                span.ended(run.state.runs.last_stop.reason)
            await self._connection.close()
        await journal.sync()

    def _stop(self, reason: str) -> None:
        state = self._run.state
        if state.turn and not state.turn.stopping and not state.runs.last_stop and not self._tree.failure:
            with suppress(JournalWriteError):  # A timer has no caller to tell. The run meets it at its next write.
                self._journal.record(stop(state.turn, reason))
            self._tree.wake()

    async def _loop(self) -> None:
        run, tree, state, scheduler = self._run, self._tree, self._run.state, self._scheduler
        has_input_hook = run.agent.hooks.input is not None
        while turn := state.turn:
            if tree.writer.has_mail():
                await tree.read_mail()
            if tree.failure:
                raise tree.failure
            if state.undos and (reversal := reversals.next_reversal(run)):
                await reversals.carry_out(run, reversal)
                continue
            step = next_for_turn(state, tree.state, run.agent.limits, run.overspent, clock.now(), has_input_hook)
            if isinstance(step, ev.Event):
                self._journal.record(step)
                if turn.stopping:
                    tree.wake()  # Background calls may be running.
                continue
            self._connection.offer_builtins()
            paused = run.paused and not run.undoing
            if scheduler.busy and (paused or step in (TurnStep.CLOSE, TurnStep.WAIT, TurnStep.FINISH)):
                await scheduler.finish()
            elif step is TurnStep.CLOSE and turn.stopping:
                await closing.close_turn(tree, self._journal, turn.stopping)
            elif step is TurnStep.GIVE_RECEIPTS:
                calls = turn.unanswered.values()
                tree.record(self._journal, [tasks.receipt(call, scheduler.driver(call).facts.match) for call in calls])
            elif step is TurnStep.RECONCILE:
                closing.reconcile(self._journal)
            elif step is TurnStep.FINISH and turn.reply:
                self._finish(answer_text(turn.reply.parts))
            elif step is TurnStep.WAIT or paused:
                return
            elif not self._connection.ready:
                # The step is then decided again: a resolution that came meanwhile must reach the model first.
                await self._connection.open()
            elif step is TurnStep.CHECK_INPUT:
                with suppress(Interrupted):
                    await inputs.check_queue(run, run.called)
            elif step is TurnStep.WORK:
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
            if not self._run.parent or error.kind == "transient":
                raise
            self._stop(f"model_error ({error})")

    def _finish(self, text: str) -> None:
        try:
            self._run.agent.parse_output(text)
        except Exception as error:
            notice = f"[Outlast] That answer does not fit the required schema ({error}). Answer again, in JSON alone."
            self._journal.record(ev.Notice("output", notice))
        else:
            self._journal.record(ev.TurnEnd("completed"))


async def _delegate(driver: CallDriver) -> None:
    """Take a delegation one step further. A child's turn runs in this same loop."""
    run, call, tree = driver.run, driver.operation, driver.run.tree
    if (below := await delegation.reach(driver)) is None:
        return
    match next_for_child(tree.state, call, below.state):
        case ChildStep.START:
            with suppress(Interrupted):
                task = await inputs.checked(below, str(call.arguments["message"]), call.key, below.called)
                await (
                    inputs.record_refusal(below, task) if isinstance(task, ev.InputRefused) else start_turn(below, task)
                )
        case ChildStep.RESUME:
            await resume_turn(below, run.state.open_turn.stopping)
        case ChildStep.END_RUN:
            tree.end_run(below.journal, "completed")
            await below.journal.sync()
        case ChildStep.REPORT:
            await delegation.report(driver, below.journal)
