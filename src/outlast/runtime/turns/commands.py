"""What `run` and `resume` do to a root session as its writer, and the `Result` that they return."""

import copy
import logging
from typing import Any

from outlast import events as ev
from outlast.core.prompt.answers import answer_text
from outlast.core.state.turn import TurnRecord
from outlast.core.tree import pending
from outlast.core.tree.state import RULED_OUT
from outlast.core.turns.decide import RunStart, entry_for_prompt, entry_for_resume
from outlast.core.values import Result
from outlast.errors import OutlastError
from outlast.messages import Content, ToolCall
from outlast.runtime import clock, logs
from outlast.runtime.agent_run import AgentRun
from outlast.runtime.definition import AgentDefinition
from outlast.runtime.hooks import inputs
from outlast.runtime.sessions import holds, inbox
from outlast.runtime.sessions.closing import answer_of
from outlast.runtime.sessions.locking import check_open
from outlast.runtime.sessions.mail_watch import MailWatch
from outlast.runtime.sessions.tree import TreeReader
from outlast.runtime.turns import loop, reversals


async def start(run: AgentRun, prompt: Content, request_id: str | None) -> Result[Any]:
    state, tree = run.state, run.tree
    if request_id is not None and inbox.seen_before(state, request_id, prompt):
        if not state.turn_of(request_id):  # It was sent as a message, and is still queued.
            await resume(run)
        record = state.turn_of(request_id)
        if not (record and record.end):
            return await resume(run)
        text = "the request %(request_id)r has been made before, and gets its recorded result."
        logs.note(logging.INFO, "recorded_answer", text, state, request_id=request_id)
        return await result(run, record)
    check_open(state)
    first = await inputs.checked(run, prompt, request_id)
    if isinstance(first, ev.InputRefused):
        await inputs.record_refusal(run, first)
        return await result(run, TurnRecord.refused(first))
    entry = entry_for_prompt(tree.state, first.content, request_id, clock.now())
    if entry is RunStart.TALK:
        await inbox.queue(tree, first)
    if entry not in (RunStart.START, RunStart.SUPERSEDE):
        outcome = await resume(run)
        # The turn that was being undone has ended, and the prompt starts the next one.
        return await resume(run) if entry is RunStart.TALK and not state.turn and state.inputs.queue else outcome
    async with MailWatch(tree):
        if entry is RunStart.START or await loop.supersede(run):
            await inputs.check_before_turn(run)
            await loop.start_turn(run, first)
    return await result(run)


async def resume(run: AgentRun) -> Result[Any]:
    tree, state = run.tree, run.state
    if state.end and (state.end.reason == "moved" or state.end.detail == "deleted"):
        check_open(state)
    if state.turn and not state.end:
        await holds.release_own(tree)
    async with MailWatch(tree):
        match entry_for_resume(tree.state, clock.now()):
            case RunStart.RESUME:
                await loop.resume_turn(run)
            case RunStart.START:
                if (refusal := await inputs.check_before_turn(run)) and not tree.state.runnable(state):
                    return await result(run, TurnRecord.refused(refusal))
                await loop.start_turn(run, None)
            case RunStart.UNDO:
                await reversals.run_alone(run)
            case RunStart.END_RUN:
                tree.end_run(run.journal, "idle")
    return await result(run)


async def undo(run: AgentRun) -> Result[Any]:
    async with MailWatch(run.tree):
        await reversals.run_alone(run)
    return await result(run)


async def result(run: AgentRun, record: TurnRecord | None = None) -> Result[Any]:
    """Of this turn, or else of the newest."""
    return await read_result(run.tree, run.agent, record)


async def read_result(tree: TreeReader, agent: AgentDefinition | None, record: TurnRecord | None = None) -> Result[Any]:
    """`result`, for any reader. Without the agent, the output is the answer's text."""
    state, tree_state = tree.root.state, tree.state
    record = record or (state.last.record if state.last else TurnRecord(end=ev.TurnEnd("stopped", "no_turn")))
    unknown = [pending.unknown(doubt) for doubt in tree_state.doubts()]
    ruled_out = [
        ToolCall(each.id, each.event.tool, copy.deepcopy(each.event.arguments)) for each in tree_state.ruled_out()
    ]
    if record.end is None:
        waiting, last = tree_state.waiting(state), state.open_turn.last_reply
        return Result(
            "waiting" if waiting else "suspended",
            None,
            state.id,
            pending=[question.pending for question in pending.holding_up(tree_state)],
            usage=tree_state.usage(state),
            unknown=unknown,
            ruled_out=ruled_out,
            wake_at=tree_state.wake_at(state) if waiting else None,
            reply=(answer_text(last.parts) or None) if last else None,
        )
    if record.end.status == "completed" and tree_state.has_work_left_undone():
        return Result("stopped", None, state.id, RULED_OUT, usage=record.usage, unknown=unknown, ruled_out=ruled_out)
    output = None
    if record.end.status == "completed":
        text = await answer_of(tree.root, record)
        try:
            output = agent.parse_output(text) if agent else text
        except ValueError as error:
            raise OutlastError(f"The recorded answer does not fit the agent's output type: {error}") from error
    return Result(
        record.end.status, output, state.id, record.end.reason, usage=record.usage, unknown=unknown, ruled_out=ruled_out
    )
