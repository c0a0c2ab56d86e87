"""What `run` and `resume` do to a root session as its writer, and the `Result` that they return."""

from typing import Any

from outlast import events as ev
from outlast.core import pending
from outlast.core.answers import answer_text
from outlast.core.decide import Entry, entry_for_prompt, entry_for_resume
from outlast.core.state import TurnRecord
from outlast.core.values import Result
from outlast.errors import OutlastError
from outlast.messages import Content
from outlast.runtime import clock
from outlast.runtime.hooks import inputs
from outlast.runtime.scope import Scope
from outlast.runtime.sessions import inbox
from outlast.runtime.sessions.closing import answer_of
from outlast.runtime.sessions.locking import check_open
from outlast.runtime.turns import loop


async def run(scope: Scope, prompt: Content, request_id: str | None) -> Result[Any]:
    state, tree = scope.state, scope.tree
    if request_id is not None and inbox.seen_before(state, request_id, prompt):
        if not state.requests[request_id][1]:  # It was sent as a message, and is still queued.
            await resume(scope)
        record = state.requests[request_id][1]
        return await (result(scope, record) if record and record.end else resume(scope))
    check_open(state)
    first = await inputs.checked(scope, prompt, request_id)
    if isinstance(first, ev.InputRefused):
        await inputs.record_refusal(scope, first)
        return await result(scope, TurnRecord.refused(first))
    entry = entry_for_prompt(tree.family, first.content, request_id, clock.now())
    if entry is Entry.TALK:
        await inbox.queue(tree, first)
    if entry not in (Entry.START, Entry.SUPERSEDE):
        outcome = await resume(scope)
        # The turn that was being undone has ended, and the prompt starts the next one.
        return await resume(scope) if entry is Entry.TALK and not state.turn and state.queue else outcome
    async with tree.watching_mail():
        if entry is Entry.START or await loop.supersede(scope):
            await inputs.check_before_turn(scope)
            await loop.start_turn(scope, first)
    return await result(scope)


async def resume(scope: Scope) -> Result[Any]:
    tree, state = scope.tree, scope.state
    if state.end and (state.end.reason == "moved" or state.end.detail == "deleted"):
        check_open(state)
    async with tree.watching_mail():
        match entry_for_resume(tree.family, clock.now()):
            case Entry.RESUME:
                await loop.resume_turn(scope)
            case Entry.START:
                if (refusal := await inputs.check_before_turn(scope)) and not tree.family.runnable(state):
                    return await result(scope, TurnRecord.refused(refusal))
                await loop.start_turn(scope, None)
            case Entry.END_RUN:
                tree.end_run(scope.journal, "idle")
    return await result(scope)


async def result(scope: Scope, record: TurnRecord | None = None) -> Result[Any]:
    """Of this turn, or else of the newest."""
    state, family = scope.state, scope.tree.family
    record = record or (state.last.record if state.last else TurnRecord(end=ev.TurnEnd("stopped", "no_turn")))
    unknown = [pending.unknown(doubt) for doubt in family.doubts(live=True)]
    if record.end is None:
        waiting, last = family.waiting(state), state.open_turn.last_reply
        return Result(
            "waiting" if waiting else "suspended",
            None,
            state.id,
            pending=[question.pending for question in pending.holding_up(family)],
            usage=family.usage(state),
            unknown=unknown,
            wake_at=family.wake_at(state) if waiting else None,
            reply=(answer_text(last.parts) or None) if last else None,
        )
    output = None
    if record.end.status == "completed":
        text = await answer_of(scope.journal, record)
        try:
            output = scope.agent.parse_output(text)
        except ValueError as error:
            raise OutlastError(f"The recorded answer does not fit the agent's output type: {error}") from error
    return Result(record.end.status, output, state.id, record.end.reason, usage=record.usage, unknown=unknown)
