"""Ending a firing that a runner has given up, so that the next one can take its place.

Left open, it would have every later firing skipped. If they ran beside it, all would run at once when it was mended.
"""

from outlast import events as ev
from outlast.core.tree.notifications import work_in_hand
from outlast.core.tree.state import TreeState
from outlast.journal import Store
from outlast.runtime.sessions import locking
from outlast.runtime.sessions.closing import close_turn
from outlast.runtime.sessions.journal import Journal
from outlast.runtime.sessions.recovery import recover
from outlast.runtime.sessions.tree import TreeWriter


def can_supersede(tree: TreeState) -> bool:
    """A turn that waits has been mended since. One that a person has cancelled must first undo its steps."""
    root, gave_up = tree.root, tree.root.shared.gave_up
    return bool(gave_up and gave_up.turn == work_in_hand(root)) and not (tree.waiting(root) or tree.owes_undo(root))


async def supersede(store: Store, id: str) -> None:
    """Raises `SessionBusy` while a runner is trying it again. Its unfinished calls become doubts, as after a crash."""
    root = Journal(store, id)
    tree = TreeWriter(root)

    async def end_its_work() -> None:
        if not can_supersede(tree.state):
            return
        async with tree.editing(root, "making way for a later firing"):
            recover(tree)
            if turn := root.state.turn:
                stopping = ev.TurnStopping(turn.seq, "cancelled", "superseded", "exception-before-results")
                await close_turn(tree, root, turn.stopping or root.record(stopping))
            else:
                prompt = root.state.inputs.queue[0]
                root.record(ev.InputRefused("a later firing took its place", prompt.request_id, prompt.seq))

    await locking.write(tree, end_its_work, patience=0)
