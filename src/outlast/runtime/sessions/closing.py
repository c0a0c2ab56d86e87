"""Ending a turn early, and giving a delegation its result. None of it needs an agent's code."""

from msgspec.structs import replace

from outlast import events as ev
from outlast.core import gate
from outlast.core.answers import answer_text
from outlast.core.decide import reconciliations
from outlast.core.reconciliation import synthetic_result
from outlast.core.state import CallState, Receipt
from outlast.core.text import clip
from outlast.messages import text_of
from outlast.runtime import clock
from outlast.runtime.sessions.journal import Journal
from outlast.runtime.sessions.tree import Tree


def reconcile(journal: Journal) -> None:
    for event in reconciliations(journal.state.open_turn, int(clock.now().timestamp() * 1000)):
        journal.record(event)


async def close_turn(tree: Tree, journal: Journal, why: ev.TurnStopping) -> None:
    """Answer every open call, children first, and end the turn. No tool of it may be running."""
    for call in list(journal.state.open_turn.open.values()):
        if call.child:
            result = await close_delegation(tree, journal, call, why)
        else:
            result = gate.closing_result(call, tree.root.state, why.reconcile)
        journal.record(result)
        await tree.drop_child(call)
    reconcile(journal)
    journal.record(ev.TurnEnd(why.status, why.reason))


async def close_delegation(tree: Tree, journal: Journal, call: CallState, why: ev.TurnStopping) -> ev.CallResult:
    """Cancel the child's turn if it is open, and say how the delegation went."""
    agent_id = call.child.agent_id if call.child else ""
    handle, child = journal.state.handles.get(agent_id), tree.children.get(agent_id)
    if child and (child.state.turn or not child.state.rest):
        async with tree.errand(child, "closing its turn"):
            if turn := child.state.turn:
                stopping = ev.TurnStopping(turn.seq, "cancelled", why.reason, why.reconcile)
                await close_turn(tree, child, turn.stopping or child.record(stopping))
    if child and handle and handle.phase == "starting":
        journal.record(ev.ChildConfirmed(call.call.id, agent_id))
    if not child:
        return lost_delegation(tree, call, why.reconcile)
    if delivered := tree.family.delivery(call):
        return await delegation_result(tree, call, child, delivered[1], why.reconcile)
    settlement = ev.Settlement("undelivered" if call.child and call.child.follow_up else "cancelled")
    return _from_child(synthetic_result(call.call, why.reconcile, "not_started"), agent_id, settlement)


def lost_delegation(tree: Tree, call: CallState, reason: ev.ReconciliationReason) -> ev.CallResult:
    """For a child that has no readable journal. Recovery has recorded a doubt if the message may have reached it."""
    doubt = tree.root.state.doubts.get(call.call.id)
    outcome: ev.Outcome = "unknown" if doubt else "not_started"
    result = synthetic_result(call.call, reason, outcome, doubt.record.cause if doubt else "")
    return replace(result, child=ev.Settlement("gone"))


async def delegation_result(
    tree: Tree, call: CallState, child: Journal, receipt: Receipt, reason: ev.ReconciliationReason
) -> ev.CallResult:
    end = receipt.end or ev.TurnEnd("cancelled")
    if end.status == "completed":
        result = ev.CallResult(call.call.id, call.call.name, await answer_of(child, receipt))
        settlement = ev.Settlement("succeeded", receipt.usage)
    elif end.status == "stopped":
        result = gate.refusal(call.call, f"The sub-agent stopped before it finished: {end.reason}")
        settlement = ev.Settlement("failed", receipt.usage)
    else:
        result = synthetic_result(call.call, reason, "unknown", "the sub-agent was cancelled, and can be continued")
        settlement = ev.Settlement("cancelled", receipt.usage)
    notes = "".join(
        f"\n[Outlast] Its call {clip(gate.signature(doubt), 300)} has an unknown outcome: it may have taken effect."
        for doubt in tree.family.doubts(live=True)
        if doubt.session_id == child.id
    )
    return _from_child(replace(result, content=text_of(result.content) + notes), child.id, settlement)


async def answer_of(journal: Journal, receipt: Receipt) -> str:
    last = journal.state.last
    reply = last.reply if last and last.receipt is receipt else await journal.event(receipt.answer)
    return answer_text(reply.parts) if isinstance(reply, ev.Replied) else ""


def _from_child(result: ev.CallResult, agent_id: str, settlement: ev.Settlement) -> ev.CallResult:
    return replace(result, content=f"agent_id: {agent_id}\n{text_of(result.content)}", child=settlement)
