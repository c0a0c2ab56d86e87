"""A model's call. Unlike a step, it can delegate to a sub-agent, or be a resumable tool with steps of its own."""

from collections.abc import Awaitable, Callable

from outlast import events as ev
from outlast.core.calls.facts import Action, Delegate
from outlast.core.operations.operation import Operation
from outlast.core.operations.outcome import AttemptOutcome, Unknown
from outlast.core.steps import endings
from outlast.core.steps.endings import Ending, Endings
from outlast.core.text import describe
from outlast.messages import text_of
from outlast.runtime import tracing
from outlast.runtime.agent_run import AgentRun
from outlast.runtime.hooks import calls as hooks
from outlast.runtime.operations.driver import Driver, StepDriver
from outlast.runtime.operations.relations import RepeatFinder
from outlast.runtime.steps.replay import Replay
from outlast.runtime.steps.tools import StepTools
from outlast.runtime.turns.folder_order import FolderOrder
from outlast.toolsets import outcomes


class CallDriver(Driver):
    def __init__(
        self,
        run: AgentRun,
        call: Operation,
        relations: RepeatFinder | None,
        delegate: Callable[["CallDriver"], Awaitable[None]],
        order: FolderOrder,
    ) -> None:
        super().__init__(run, call, relations)
        self._delegate, self._order = delegate, order
        self._step_tools: StepTools | None = None

    def may_move(self) -> bool:
        return not self.run.paused or self.run.undoing

    def must_stop(self) -> bool:
        return self.run.interrupted or self.operation.cancelled

    def _body_may_move(self) -> bool:
        return not (self.run.paused or self.operation.cancelled)

    def decide(self) -> Action:
        call, stopping = self.operation, self.run.state.open_turn.stopping
        if call.cancelled:
            self.facts.ending = Ending("loop-exit-with-tool-use")
        elif stopping:
            self.facts.ending = Ending(stopping.reconcile, settles_doubts=call.resumable)
        if self.tool and self.tool.folder and not call.started:
            self.facts.follows = self._order.predecessor(call, self.tool.read_only, self.run.state.open_turn.open)
        return super().decide()

    async def act(self, action: Action) -> None:
        match action:
            case Delegate():
                if await self.take_slot(self.run.child_slots):
                    await self._delegate(self)
            case endings.Enter():
                await self._enter(action.events)
            case endings.Unwind():
                await self._unwind()
            case _:
                await super().act(action)

    async def verify_only(self) -> None:
        if not self.operation.resumable:
            return await super().verify_only()
        for step in list(self.operation.body.steps.values()):
            if step.unresolved and step.started and step.started.verifiable:
                relations = (await self._find_tools(step)).for_step(step)
                await StepDriver(self.run, step, relations, self.may_move, self.must_stop).verify_only()

    # Resumable calls

    @property
    def _tools(self) -> StepTools:
        self._step_tools = self._step_tools or StepTools(self.run, self.tool)
        return self._step_tools

    async def _enter(self, events: list[ev.Event]) -> None:
        run, call = self.run, self.operation
        self.record(events)
        await run.journal.sync()
        if self.tool is None:
            raise TypeError("A body needs a tool.")
        replay = Replay(run, call, self._tools, self._body_may_move, self.must_stop)
        with tracing.tool_call(run.journal.id, call) as span:
            await replay.run(self.tool, self.arguments)
            if run.tree.failure:
                raise run.tree.failure
            outcome = await self._conclude_body(replay)
            if span:
                span.returned(call, outcome)
        self.check_call()

    async def _conclude_body(self, replay: Replay) -> AttemptOutcome | None:
        run, call, body = self.run, self.operation, replay.job.future
        endings = Endings(call, run.journal.id, run.agent_path, run.tree.root.state.shared)
        error = body.exception() if body.done() and not body.cancelled() else None
        if error and not isinstance(error, Exception):
            raise error
        if problem := replay.problem or (
            None if self.must_stop() else _misfit(call, replay, error, bool(run.result_hooks))
        ):
            self.record(endings.stuck(problem))
            return Unknown(problem)
        if replay.suspended or (self.must_stop() and (error or body.cancelled())):
            # A body that was stopped may have more to do, so it waits for nothing and can be entered again at once.
            on = () if not self._body_may_move() else replay.open_awaited()
            self.record([ev.CallWaiting(call.id, call.tool, kind="operations", on=on)])
            return None
        returned = outcomes.failure(error) if error else outcomes.returned(body.result())
        returned = await hooks.result(run.result_hooks, self.context(), returned)
        self.record(
            [ev.BodyFailed(call.id, text_of(returned.content))] if error else endings.completed(returned.content)
        )
        return returned

    async def _find_tools(self, *needed: Operation) -> StepTools:
        """Run the body with nothing allowed to start, if that is the only way to learn these steps' tools."""
        tools, run = self._tools, self.run
        missing = any(step.kind == "step" and step.name not in tools.functions for step in needed)
        if missing and self.tool and self.tool.resumable and not self.facts.problem:
            replay = Replay(run, self.operation, tools, lambda: False, lambda: run.undo_interrupted)
            await replay.run(self.tool, self.arguments)
            self.check_call()
        return tools

    async def _unwind(self) -> None:
        run, call = self.run, self.operation
        await run.journal.sync()
        open_steps = [step for step in call.body.steps.values() if not step.result]
        tools = await self._find_tools(*filter(lambda step: step.started, open_steps), *endings.to_undo(call))

        def must_stop() -> bool:
            return run.undo_interrupted or call.cancelled

        def may_move() -> bool:
            return not must_stop() and not run.tree.root.state.runs.suspending

        ending = Ending(
            "exception-before-results" if call.body.failure else "loop-exit-with-tool-use", settles_doubts=True
        )
        for step in open_steps:
            await StepDriver(run, step, tools.for_step(step), may_move, must_stop, ending).drive()
        blockers = [step.id for step in open_steps if not step.result]
        shared = run.tree.root.state.shared
        news = shared.resolved[-1:]
        for step in () if blockers else endings.to_undo(call):
            # Meanwhile a person may have settled a stuck call, or a late result may have added a step to undo.
            if call.happened or shared.resolved[-1:] != news:
                break
            if step.name not in call.body.undos:
                run.journal.record(endings.undo_of(call, step))
            await StepDriver(run, undo := call.body.undos[step.name], tools.for_undo(step), may_move, must_stop).drive()
            if not undo.result:
                blockers.append(undo.id)
                break
        if blockers and not call.happened:
            self.record([ev.CallWaiting(call.id, call.tool, kind="undo", on=tuple(blockers))])


def _misfit(call: Operation, replay: Replay, error: BaseException | None, has_hooks: bool) -> str | None:
    """Why the way in which a body ended cannot be acted on."""
    body = replay.job.future
    if replay.suspended and not body.cancelled():
        return (
            "its body caught the CancelledError that suspends it, and went on, or took too long to clean up. "
            "A resumable tool must let that exception pass: catch Exception, not BaseException"
        )
    if replay.suspended:
        withdrawn = not replay.open_awaited() and replay.awaited and not replay.was_held_back
        return "its body now waits for a step that it had cancelled, as with a timeout" if withdrawn else None
    if body.cancelled():
        return "its body raised CancelledError"
    if error and (missed := [name for name in call.body.steps if name not in replay.reached]):
        what = type(error).__name__ if has_hooks else describe(error)[:300]  # No `result` hook has seen its message.
        return f"its body raised {what} before it reached the recorded step {missed[0]!r}"
    return None
