"""Taking over from a writer that died."""

from msgspec.structs import replace

from outlast.core.operations.doubts import closing_result, doubt_about
from outlast.runtime import jobs
from outlast.runtime.sessions.tree import TreeWriter


def recover(tree: TreeWriter) -> None:
    """Record a doubt for every call that the last writer may have made. This comes before any tool starts."""
    tree_state = tree.state
    # A store that fences cannot always tell a dead writer from one that is frozen or cut off.
    writer_may_live = getattr(tree.writer, "predecessor_may_be_alive", False) and not tree_state.root.guarded
    for doubt in list(tree_state.interrupted()):
        running = doubt.left_running or writer_may_live or (doubt.call, doubt.attempt) in jobs.left_running
        tree.record(tree.root, [replace(doubt, left_running=running)])
    for (
        id
    ) in tree_state.abandoned:  # Nothing resumes a guarded call. If its host asks again, the gate judges that call.
        tree.record(tree.root, [closing_result(tree_state.root.open[id], "exception-before-results")])
    tree_state.abandoned = {}
    for state, call in list(tree_state.open_operations()):
        handle = call.child and state.handles.get(call.child.agent_id)
        problem = handle and handle.phase == "running" and tree.unreadable.get(handle.identity.id)
        if problem and not call.doubt:
            cause = f"the sub-agent's journal cannot be read. {problem}"
            tree.record(tree.root, [doubt_about(call, state.id, tree_state.owner(state), cause)])
