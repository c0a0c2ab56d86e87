"""What comes next for a call that hands a task to a sub-agent."""

from enum import Enum, auto

from outlast import events as ev
from outlast.core import ids
from outlast.core.operations.doubts import refusal
from outlast.core.operations.operation import Operation
from outlast.core.prompt.compaction import list_children
from outlast.core.state.session import State
from outlast.core.text import clip
from outlast.core.tree.state import TreeState

_REFUSALS = {
    "unknown": "AGENT_UNREACHABLE: there is no sub-agent {}. Leave agent_id out to start a new one.",
    "mismatch": "AGENT_MISMATCH: the sub-agent {} is of another kind. Call the tool that it was started with.",
    "busy": "AGENT_BUSY: the sub-agent {} is working on another message. Send this one after it has answered.",
}


class ChildStep(Enum):
    START = auto()
    RESUME = auto()
    END_RUN = auto()
    """The child's turn is over, but its process died before it had recorded the end of its run."""
    REPORT = auto()


def prepare(
    operation: Operation, state: State, depth: int, message: str, agent_id: str | None
) -> ev.ChildPrepared | ev.CallResult:
    """The intent to delegate, or the result that refuses it. `depth` is how many levels may still start below."""
    id, name = operation.id, operation.tool
    if depth <= 0:
        return refusal(operation, "Sub-agents may not nest any deeper, so none was started. Do the task yourself.")
    if not message.strip():
        return refusal(operation, "The message is empty, so it was not sent.")
    if not agent_id:
        return ev.ChildPrepared(id, name, ids.child_id(name, operation.key))
    if (claim := state.children.claim(agent_id, name, id)).kind != "ready":
        known = list_children(state, newest=20) or "none"
        return refusal(operation, f"{_REFUSALS[claim.kind].format(clip(agent_id, 128))}\nYour sub-agents:\n{known}")
    return ev.ChildPrepared(id, name, agent_id, follow_up=True)


def unreachable(operation: Operation, agent_id: str, why: str) -> ev.CallResult:
    text = f"{_REFUSALS['unknown'].format(agent_id)} {why}"
    return ev.CallResult(operation.id, operation.tool, text, is_error=True, child=ev.Settlement("gone"))


def reason_to_close(tree: TreeState, state: State, operation: Operation, agent_exists: bool) -> ev.TurnStopping | None:
    """Why the child's turn is to be closed without running it, if it is."""
    if not agent_exists:
        return ev.TurnStopping(0, "cancelled", "its agent no longer exists", "exception-before-results")
    if operation.cancelled:
        return ev.TurnStopping(0, "cancelled", "its task was cancelled")
    stopping = state.open_turn.stopping
    return None if stopping and tree.must_undo(operation) else stopping


def next_for_child(tree: TreeState, operation: Operation, child: State) -> ChildStep:
    if not tree.delivery(operation):
        return ChildStep.START
    if child.turn:
        return ChildStep.RESUME
    return ChildStep.REPORT if child.runs.last_stop else ChildStep.END_RUN
