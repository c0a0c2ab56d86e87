"""Ending a turn early, and giving a delegation its result. None of it needs an agent's code."""

from msgspec.structs import replace

from outlast import events as ev
from outlast.core.calls import tasks
from outlast.core.calls.actions import closing_events
from outlast.core.calls.facts import Facts
from outlast.core.operations.doubts import refusal, signature, synthetic
from outlast.core.operations.operation import Operation
from outlast.core.prompt.answers import answer_text
from outlast.core.state.matches import located
from outlast.core.state.turn import TurnRecord
from outlast.core.steps import endings
from outlast.core.text import clip
from outlast.core.turns.decide import reconciliations
from outlast.messages import text_of
from outlast.runtime import clock
from outlast.runtime.sessions.journal import Journal
from outlast.runtime.sessions.recovery import writable_child
from outlast.runtime.sessions.tree import TreeWriter


def reconcile(journal: Journal) -> None:
    for event in reconciliations(journal.state.open_turn, int(clock.now().timestamp() * 1000)):
        journal.record(event)


async def close_turn(tree: TreeWriter, journal: Journal, why: ev.TurnStopping) -> None:
    """Answer every open call, children first, and end the turn. No tool of it may be running."""
    state = journal.state
    turn = state.open_turn
    for call in list(turn.open.values()):
        if child := call.child:
            journal.record(await close_delegation(tree, journal, call, why))
            await tree.drop_child(child.agent_id)
        else:
            agent_path, ending = tree.state.agent_path(state), endings.Ending(why.reconcile)
            facts = Facts(journal.id, agent_path, tree.root.state.shared, None, ending=ending)
            tree.record(journal, closing_events(call, facts))
    reconcile(journal)
    if turn.finished_tasks:
        journal.record(tasks.notice(turn.finished_tasks, state.withheld))
    journal.record(ev.TurnEnd(why.status, why.reason))


async def close_delegation(tree: TreeWriter, journal: Journal, call: Operation, why: ev.TurnStopping) -> ev.CallResult:
    """Cancel the child's turn if it is open, and say how the delegation went."""
    agent_id = call.child.agent_id if call.child else ""
    handle, child = journal.state.children.get(agent_id), await writable_child(tree, agent_id)
    if child and (child.state.turn or not child.state.runs.last_stop):
        async with tree.editing(child, "closing its turn"):
            if turn := child.state.turn:
                stopping = ev.TurnStopping(turn.seq, "cancelled", why.reason, why.reconcile)
                await close_turn(tree, child, turn.stopping or child.record(stopping))
    if child and handle and handle.phase == "starting":
        journal.record(ev.ChildConfirmed(call.id, agent_id))
    if not child:
        return lost_delegation(call, why.reconcile)
    if delivered := tree.state.delivery(call):
        return await delegation_result(tree, call, child, delivered[1], why.reconcile)
    settlement = ev.Settlement("undelivered" if call.child and call.child.follow_up else "cancelled")
    return _from_child(synthetic(call, why.reconcile, "not_started"), agent_id, settlement)


def lost_delegation(call: Operation, reason: ev.ReconciliationReason) -> ev.CallResult:
    """For a child that has no readable journal. Recovery has recorded a doubt if the message may have reached it."""
    doubt = call.doubt and call.doubt.event
    result = synthetic(call, reason, "unknown" if doubt else "not_started", doubt.cause if doubt else "")
    return replace(result, child=ev.Settlement("gone"))


async def delegation_result(
    tree: TreeWriter, call: Operation, child: Journal, record: TurnRecord, reason: ev.ReconciliationReason
) -> ev.CallResult:
    end = record.end or ev.TurnEnd("cancelled")
    if end.status == "completed":
        result = ev.CallResult(call.id, call.tool, await answer_of(child, record))
        settlement = ev.Settlement("succeeded", record.usage)
    elif end.status == "stopped":
        result = refusal(call, f"The sub-agent stopped before it finished: {end.reason}")
        settlement = ev.Settlement("failed", record.usage)
    else:
        result = synthetic(call, reason, "unknown", "the sub-agent was cancelled, and can be continued")
        settlement = ev.Settlement("cancelled", record.usage)
    notes = "".join(
        f"\n[Outlast] Its call {clip(signature(doubt), 300)} has an unknown outcome: it may have taken effect."
        for doubt in tree.state.doubts()
        if doubt.session_id == child.id
    )
    settlement = replace(settlement, successes=located(child.state.matches.unreported or {}, child.id))
    return _from_child(replace(result, content=text_of(result.content) + notes), child.id, settlement)


async def answer_of(journal: Journal, record: TurnRecord) -> str:
    last = journal.state.last
    reply = last.reply if last and last.record.answer == record.answer else await journal.event(record.answer)
    return answer_text(reply.parts) if isinstance(reply, ev.Replied) else ""


def _from_child(result: ev.CallResult, agent_id: str, settlement: ev.Settlement) -> ev.CallResult:
    return replace(result, content=f"agent_id: {agent_id}\n{text_of(result.content)}", child=settlement)
