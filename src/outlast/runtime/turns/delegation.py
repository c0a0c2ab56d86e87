"""Delegation: owning a child before it exists, making it once, and finding it again."""

from outlast import events as ev
from outlast import handles
from outlast.core import gate, ids
from outlast.core.compaction import list_children
from outlast.core.state import CallState
from outlast.core.text import clip
from outlast.runtime import clock
from outlast.runtime.scope import Scope
from outlast.runtime.sessions.journal import Journal

_REFUSALS = {
    "unknown": "AGENT_UNREACHABLE: there is no sub-agent {}. Leave agent_id out to start a new one.",
    "mismatch": "AGENT_MISMATCH: the sub-agent {} is of another kind. Call the tool that it was started with.",
    "busy": "AGENT_BUSY: the sub-agent {} is working on another message. Send this one after it has answered.",
}


async def prepare(scope: Scope, call: CallState, message: str, agent_id: str | None) -> ev.CallResult | None:
    """Record the intent to delegate, or return the result that refuses it."""
    tree, journal, id, name = scope.tree, scope.journal, call.call.id, call.call.name
    if scope.depth <= 0:
        return gate.refusal(call.call, "Sub-agents may not nest any deeper, so none was started. Do the task yourself.")
    if not message.strip():
        return gate.refusal(call.call, "The message is empty, so it was not sent.")
    if not agent_id:
        journal.record(ev.ChildPrepared(id, name, ids.child_id(name, call.key)))
        return None
    claim = handles.prepare_agent_continuation(
        scope.state.handles, agent_id=agent_id, invoked_name=name, operation=handles.ContinueOperation(id)
    )
    if claim.kind != "ready":
        known = list_children(scope.state, newest=20) or "none"
        return gate.refusal(
            call.call, f"{_REFUSALS[claim.kind].format(clip(agent_id, 128))}\nYour sub-agents:\n{known}"
        )
    journal.record(ev.ChildPrepared(id, name, agent_id, follow_up=True))
    child = await tree.load_child(agent_id)
    if child is None or child.state.end:
        text = f"{_REFUSALS['unknown'].format(agent_id)} {tree.unreadable.get(agent_id, 'It has ended.')}"
        return ev.CallResult(id, name, text, is_error=True, child=ev.Settlement("gone"))
    await child.open(tree.writer)
    return None


async def reach(scope: Scope, call: CallState, prepared: ev.ChildPrepared) -> Journal | None:
    """The child's journal, made and confirmed if need be. None if it is lost."""
    tree, journal, agent_id = scope.tree, scope.journal, prepared.agent_id
    await journal.sync()
    child, handle = tree.children.get(agent_id), scope.state.handles.get(agent_id)
    if not handle or handle.phase != "starting":
        return child
    if child is None:
        if await journal.store.read(agent_id):
            return None
        child = Journal(journal.store, agent_id, tree.root)
        tree.adopt(child)
        await child.open(tree.writer)
        child.record(
            ev.SessionStart(ev.FORMAT, agent_id, prepared.tool, clock.token(), journal.id, tree.root.id, call.as_of)
        )
        child.listeners = journal.listeners
        await child.sync()
    journal.record(ev.ChildConfirmed(call.call.id, agent_id))
    await journal.sync()
    return child
