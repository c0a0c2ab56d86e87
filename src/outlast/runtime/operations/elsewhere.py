"""Reaching the doubt of another session, so that `verify` can settle it."""

from contextlib import suppress
from typing import NamedTuple

from outlast import events as ev
from outlast.core.ledger.claims import Rival
from outlast.core.state.session import State
from outlast.errors import OutlastError
from outlast.journal import Store
from outlast.runtime.sessions import locking
from outlast.runtime.sessions.journal import Journal
from outlast.runtime.sessions.recovery import recover
from outlast.runtime.sessions.tree import TreeWriter, load_tree


class ForeignDoubt(NamedTuple):
    doubt: ev.Doubted
    root: State


async def load(store: Store, rival: Rival) -> ForeignDoubt | None:
    """A doubt that nobody has recorded yet is recorded first, since `settle` counts from then."""
    with suppress(OutlastError):  # Then a person decides.
        view = await load_tree(Journal(store, rival.root_id))
        if view.state.abandoned:
            await locking.write(tree := TreeWriter(view.root), lambda: _recover(tree))
        if (doubt := view.root.state.shared.doubts.get(rival.call)) and not doubt.resolution:
            return ForeignDoubt(doubt.event, view.root.state)
    return None


async def _recover(tree: TreeWriter) -> None:
    async with tree.editing(tree.root, "recording its unknown outcomes"):
        recover(tree)
