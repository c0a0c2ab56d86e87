"""Taking over from a process that died."""

from outlast.core.operations.doubts import closing_result, doubt_about
from outlast.runtime.sessions.tree import TreeWriter


def recover(tree: TreeWriter) -> None:
    """Record a doubt for every call that was abandoned and may have acted. This comes before any tool starts."""
    tree_state, root = tree.state, tree.root.state
    tree.record(tree.root, list(tree_state.interrupted()))
    if not root.turn:  # No turn will resume these calls. If one is asked for again, the gate judges that call.
        closing = [closing_result(root.open[id], "exception-before-results") for id in tree_state.abandoned]
        tree.record(tree.root, closing)
    tree_state.abandoned = {}
    for state, call in list(tree_state.open_operations()):
        handle = call.child and state.children.get(call.child.agent_id)
        problem = handle and handle.phase == "running" and tree.unreadable.get(handle.identity.id)
        if problem and not call.doubt:
            cause = f"the sub-agent's journal cannot be read. {problem}"
            tree.record(tree.root, [doubt_about(call, state.id, tree_state.agent_path(state), cause)])
