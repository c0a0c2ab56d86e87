"""Taking over from a writer that died."""

from msgspec.structs import replace

from outlast.core.doubts import closing_result, doubt_about
from outlast.runtime import jobs
from outlast.runtime.sessions.tree import Tree


def recover(tree: Tree) -> None:
    """Record a doubt for every call that the last writer may have made. This comes before any tool starts."""
    family = tree.family
    # A store that fences cannot always tell a dead writer from one that is frozen or cut off.
    writer_may_live = getattr(tree.writer, "predecessor_may_be_alive", False) and not family.root.guarded
    for doubt in list(family.interrupted()):
        running = doubt.left_running or writer_may_live or (doubt.call, doubt.attempt) in jobs.left_running
        tree.record(tree.root, [replace(doubt, left_running=running)])
    for id in family.abandoned:  # Nothing resumes a guarded call. If its host asks again, the gate judges that call.
        tree.record(tree.root, [closing_result(family.root.open[id], "exception-before-results")])
    family.abandoned = {}
    for state, call in list(family.open_operations()):
        handle = call.child and state.handles.get(call.child.agent_id)
        problem = handle and handle.phase == "running" and tree.unreadable.get(handle.identity.id)
        if problem and not call.doubt:
            cause = f"the sub-agent's journal cannot be read. {problem}"
            tree.record(tree.root, [doubt_about(call, state.id, family.owner(state), cause)])
