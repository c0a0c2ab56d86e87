"""The loop. A fresh turn, a resumed one and a child's all run here, from whatever their journal holds."""

import asyncio
from contextlib import suppress

from outlast import events as ev
from outlast.core import gate
from outlast.core.answers import answer_text
from outlast.core.decide import Step, next_for_turn, stop
from outlast.core.state import CallState
from outlast.core.text import clip, describe
from outlast.errors import JournalWriteError, ModelError, OutlastError, StoreError
from outlast.messages import Content, text_of
from outlast.runtime import tracing
from outlast.runtime.definition import delegate, list_agents, read_result
from outlast.runtime.jobs import Bell
from outlast.runtime.operations import driver
from outlast.runtime.scope import Scope
from outlast.runtime.sessions import closing
from outlast.runtime.sessions.locking import recover
from outlast.runtime.turns import delegation
from outlast.runtime.turns.model_calls import ModelCaller, offer_cut_results


async def start_turn(scope: Scope, prompt: Content | None, request_id: str | None = None) -> None:
    journal = scope.journal
    with tracing.turn(scope) as span:
        journal.record(ev.Checkpoint())
        context = f"a new turn: {clip(text_of(prompt or 'queued messages'), 80)}"
        journal.record(ev.InFlightStart(context, span.reference if span else None))
        journal.record(ev.TurnStart(prompt, request_id))
        await _Stretch(scope).run(span)


async def resume_turn(scope: Scope) -> None:
    with tracing.turn(scope, scope.state.trace) as span:
        context = f"resuming the turn begun at event {scope.state.open_turn.seq}"
        scope.journal.record(ev.InFlightStart(context, span.reference if span else None))
        if not scope.parent:
            await recover(scope.tree)
        await _Stretch(scope).run(span)


async def supersede(scope: Scope) -> bool:
    """End the open turn to make way for a new one. False if a cancel came meanwhile, which is meant for both."""
    tree, journal, state = scope.tree, scope.journal, scope.state
    died = state.rest is None or state.rest.reason in ("failed", "interrupted")
    journal.record(ev.InFlightStart(f"closing the turn begun at event {state.open_turn.seq}"))
    await recover(tree)
    await _verify_open_calls(scope)
    await tree.read_mail()
    cancelled = state.open_turn.stopping is not None
    if state.suspending:
        tree.interrupt("suspended")  # The new prompt is recorded, and no more.
    reason: ev.ReconciliationReason = "exception-before-results" if died else "loop-exit-with-tool-use"
    why = state.open_turn.stopping or journal.record(
        ev.TurnStopping(state.open_turn.seq, "cancelled", "superseded", reason)
    )
    await closing.close_turn(tree, journal, why)
    tree.leave(journal, "cancelled")
    return not cancelled


async def _verify_open_calls(scope: Scope) -> None:
    tree, open_calls = scope.tree, list(scope.state.turn.open.values() if scope.state.turn else ())
    doubts = [tree.root.state.doubts[call.call.id] for call in open_calls if call.attempt]
    if any(not doubt.resolution for doubt in doubts):
        with suppress(OutlastError):  # A toolset that cannot connect cannot tell either.
            async with scope.agent.connected() as tools:
                for doubt in doubts:
                    if not doubt.resolution and doubt.record.tool in tools:
                        await driver.verify(scope, tools[doubt.record.tool], doubt)
    for call in open_calls:
        delivered, agent = tree.family.delivery(call), scope.agent.subagent(call.call.name)
        if delivered and agent:
            await _verify_open_calls(Scope(tree, tree.children[delivered[0].id], agent, scope.deps, scope))


class _Stretch:
    """From an `in_flight_start` to its `in_flight_end`."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._tree, self._journal = scope, scope.tree, scope.journal
        self._asker = ModelCaller(scope)
        self._tool_slots = asyncio.Semaphore(scope.agent.limits.calls)
        self._child_slots = asyncio.Semaphore(scope.agent.limits.children)

    async def run(self, span: tracing.Span | None) -> None:
        scope, tree, journal = self._scope, self._tree, self._journal
        timer = None
        if (seconds := scope.agent.limits.seconds) is not None:
            if (left := seconds - scope.state.open_turn.seconds) <= 0:
                self._stop("seconds")
            timer = asyncio.get_running_loop().call_later(left, self._stop, "seconds")
        try:
            async with scope.agent.connected() as scope.tools:
                await self._loop()
                tree.leave(journal, tree.halt or ("interrupted" if scope.interrupted else "suspended"))
        except Exception as error:
            if not scope.state.rest:
                with suppress(JournalWriteError):
                    tree.leave(journal, "failed", str(error) if isinstance(error, OutlastError) else describe(error))
                    await journal.sync()
            raise
        finally:
            if timer:
                timer.cancel()
            if span and scope.state.rest:
                span.rested(scope.state.rest.reason)
        await journal.sync()

    def _stop(self, reason: str) -> None:
        state = self._scope.state
        if state.turn and not state.turn.stopping and not state.rest and not self._tree.failure:
            self._journal.record(stop(state.turn, reason))
            self._tree.wake()

    async def _loop(self) -> None:
        scope, tree, state = self._scope, self._tree, self._scope.state
        while turn := state.turn:
            if tree.writer.has_mail():
                await tree.read_mail()
            if tree.failure:
                raise tree.failure
            step = next_for_turn(state, tree.family, scope.agent.limits, scope.overspent)
            if isinstance(step, ev.Event):
                self._journal.record(step)
            elif step is Step.CLOSE and turn.stopping:
                await closing.close_turn(tree, self._journal, turn.stopping)
            elif step is Step.RECONCILE:
                closing.reconcile(self._journal)
            elif step is Step.FINISH and turn.reply:
                self._finish(answer_text(turn.reply.parts))
            elif step is Step.WAIT or scope.paused:
                return
            elif step is Step.WORK:
                await self._work()
            else:
                await self._ask()

    async def _ask(self) -> None:
        try:
            await self._asker.ask()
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

    async def _work(self) -> None:
        """Move every open call on, side by side, until all are answered, blocked or paused."""
        tree, turn = self._tree, self._scope.state.open_turn
        offer_cut_results(self._scope)
        if len(turn.open) == 1:
            await self._advance(*turn.open.values())
            return
        tasks: dict[str, asyncio.Task[None]] = {}
        errors: list[OutlastError] = []
        idle, seen = Bell(), -1

        async def advance(call: CallState) -> None:
            try:
                await self._advance(call)
            except BaseException as error:
                # One child's provider or toolset being down is no reason to leave its siblings' calls in doubt.
                if isinstance(error, OutlastError) and not isinstance(error, JournalWriteError | StoreError):
                    errors.append(error)
                else:
                    tree.fail(error)
            finally:
                del tasks[call.call.id]
                if not tasks:
                    idle.ring()

        while tasks or seen < 0:
            if seen != tree.answers and not errors:
                seen = tree.answers
                for id, call in turn.open.items():
                    if id not in tasks and not tree.family.blocked(call):
                        tasks[id] = asyncio.create_task(advance(call))
            await tree.sleep(idle)
        if errors:
            raise errors[0]

    async def _advance(self, call: CallState) -> None:
        scope, tree = self._scope, self._tree
        verified: set[str] = set()

        def movable() -> bool:
            return not (call.result or scope.paused or tree.family.blocked(call))

        while movable():
            async with self._child_slots if call.child or scope.agent.subagent(call.call.name) else self._tool_slots:
                while movable():
                    await (self._delegate(call, call.child) if call.child else self._step(call, verified))
                await self._journal.sync()

    async def _step(self, call: CallState, verified: set[str]) -> None:
        scope = self._scope
        step = gate.next_for_call(call, self._tree.root.state, scope.tools, verified, self._tree.family.is_open)
        if isinstance(step, ev.CallWaiting):
            self._journal.record(step)
            return
        if isinstance(step, ev.CallResult):
            driver.answer(scope, step)
            return
        tool = scope.tools[call.call.name]
        if isinstance(step, gate.Verify):
            verified.add(step.doubt.record.call)
            await driver.verify(scope, tool, step.doubt)
        elif tool.function is list_agents:
            driver.answer(scope, driver.list_agents(scope, call))
        elif tool.function is read_result:
            self._journal.record(await driver.read_result(scope, call, **step.arguments))
        elif tool.function is delegate:
            if refused := await delegation.prepare(scope, call, **step.arguments):
                await self._settle(call, refused)
        else:
            verified.clear()
            await driver.run_tool(scope, call, tool, step)

    async def _delegate(self, call: CallState, prepared: ev.ChildPrepared) -> None:
        scope, tree = self._scope, self._tree
        if (agent := scope.agent.subagent(call.call.name)) is None:
            why = ev.TurnStopping(0, "cancelled", "its agent no longer exists", "exception-before-results")
            await self._settle(call, await closing.close_delegation(tree, self._journal, call, why))
            return
        if (child := await delegation.reach(scope, call, prepared)) is None:
            await self._settle(call, closing.lost_delegation(tree, call, "exception-before-results"))
            return
        child.listeners = agent.listeners(self._journal.listeners)
        below, delivered = Scope(tree, child, agent, scope.deps, scope), tree.family.delivery(call)
        if not delivered:
            await start_turn(below, str(call.call.arguments["message"]), request_id=call.key)
        elif child.state.turn:
            await resume_turn(below)
        elif not child.state.rest:
            tree.leave(child, "completed")
            await child.sync()
        else:
            await self._settle(
                call, await closing.delegation_result(tree, call, child, delivered[1], "exception-before-results")
            )

    async def _settle(self, call: CallState, result: ev.CallResult) -> None:
        driver.answer(self._scope, result)
        await self._tree.drop_child(call)
