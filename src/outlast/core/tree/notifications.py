"""What a person must be told about. It follows from the journal, so no crash can lose a notification."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from outlast.core.state.session import State
from outlast.core.text import digest
from outlast.core.tokens import mask, mask_data
from outlast.core.tree import pending
from outlast.core.tree.state import TreeState
from outlast.core.values import Pending
from outlast.messages import ToolCall


@dataclass(frozen=True)
class Notification:
    """A session needs a person. Callback tokens in it are masked."""

    id: str
    """The same in each delivery of this notification, so that a receiver can drop a repeat."""
    kind: Literal["pending", "given_up"]
    """Something waits for a decision, or a runner has stopped trying to resume a turn."""
    session_id: str
    """The root session, on which to decide."""
    agent: str
    context: dict[str, Any] = field(default_factory=dict)
    pending: Pending | None = None
    reason: str | None = None
    """Why the turn was given up."""


def work_in_hand(root: State) -> int:
    """The `seq` at which the work that a runner would resume began, or 0 if there is none."""
    if root.turn:
        return root.turn.seq
    return root.inputs.queue[0].seq if root.inputs.queue else next((undo.seq for undo in root.undos.values()), 0)


def owed(tree: TreeState, is_delivered: Callable[[str], bool]) -> Iterator[Notification]:
    """All that holds now, except for the ids that have been delivered."""
    root = tree.root
    if root.end:
        return

    def made(kind: Literal["pending", "given_up"], *name: object) -> Notification | None:
        id = f"msg_{digest(root.start.nonce, kind, *name)}"
        return None if is_delivered(id) else Notification(id, kind, root.id, root.start.agent, mask_data(root.context))

    # Before a run has ended, a doubt that holds nothing up may yet be settled by `verify` or by a retry.
    for question in pending.undecided(tree) if root.runs.last_stop else pending.holding_up(tree):
        if notification := made("pending", question.pending.id, question.wait and question.wait.question):
            yield replace(notification, pending=_without_tokens(question.pending))
    gave_up = root.shared.gave_up
    if gave_up and gave_up.turn == work_in_hand(root) and (notification := made("given_up", gave_up.turn)):
        yield replace(notification, reason=mask(gave_up.reason))


def _without_tokens(found: Pending) -> Pending:
    held = found.held and ToolCall(found.held.id, found.held.name, mask_data(found.held.arguments))
    arguments, schema = mask_data(found.arguments), mask_data(found.schema)
    return replace(found, arguments=arguments, held=held, message=mask(found.message), schema=schema)
