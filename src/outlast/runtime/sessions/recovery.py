"""Taking over from a process that died."""

from outlast.core.operations.doubts import closing_result, doubt_about
from outlast.runtime.sessions.journal import Journal
from outlast.runtime.sessions.tree import TreeWriter


async def writable_child(tree: TreeWriter, agent_id: str) -> Journal | None:
    """A working child's journal, open for writing. None if it is lost, as it may have been since it was read."""
    child = tree.children.get(agent_id)
    if child and not child.is_open:
        if not await child.is_unchanged():
            await tree.read_again(agent_id)
            recover(tree)
        if child := tree.children.get(agent_id):
            await tree.open_child(child)
    return child


def recover(tree: TreeWriter) -> None:
    """Record a doubt for every call that was abandoned and may have acted. This comes before any tool starts."""
    tree_state, root = tree.state, tree.root.state
    if not (tree_state.abandoned or tree.unreadable):
        return
    tree.record(tree.root, list(tree_state.interrupted()))
    # Nothing resumes a call that is part of no turn and no body. If it is asked for again, the gate judges that call.
    alone = (call for id in tree_state.abandoned if (call := root.open.get(id)) and not call.needs_writer)
    tree.record(tree.root, [closing_result(call, "exception-before-results") for call in alone])
    tree_state.abandoned = {}
    for state, call in list(tree_state.open_operations() if tree.unreadable else ()):
        handle = call.child and state.children.get(call.child.agent_id)
        problem = handle and handle.phase == "running" and tree.unreadable.get(handle.identity.id)
        if problem and not call.doubt:
            cause = f"the sub-agent's journal cannot be read. {problem}"
            tree.record(tree.root, [doubt_about(call, state.id, tree_state.agent_path(state), cause)])
