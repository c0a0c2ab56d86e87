"""What a person can decide at this moment. Every reader asks here, so that they all offer the same."""

import dataclasses
from contextlib import suppress

from msgspec.structs import replace

from outlast.core.steps import waits
from outlast.core.tree.pending import PendingItem, holding_up, undecided
from outlast.core.tree.state import TreeState
from outlast.core.values import Pending
from outlast.errors import JournalDamaged
from outlast.journal import Store, Summary
from outlast.reports.effects import effect
from outlast.runtime import clock
from outlast.runtime.sessions.journal import Journal
from outlast.runtime.sessions.tree import load_tree


def pending(tree: TreeState) -> list[PendingItem]:
    """A wait takes no answer after its deadline, whether or not a writer has recorded its expiry yet."""
    if tree.root.end:
        return []
    items, now = undecided(tree), clock.now()
    return [item for item in items if not (item.wait and waits.is_due(item.wait, now))]


def may_be_outdated(summary: Summary) -> bool:
    """Whether what is pending may have changed since the last writer counted it, with no change to the summary.

    A deadline may have passed. A scope's summary shows neither its deadlines nor that a call's process has died.
    """
    return summary.is_scope or (summary.wake_at is not None and summary.wake_at <= clock.now())


async def recounted(store: Store, summary: Summary) -> Summary:
    """The summary, with `undecided` as it is now. The journal is read only if that may be outdated."""
    if summary.undecided and may_be_outdated(summary):
        with suppress(JournalDamaged):  # One damaged session must not fail a whole list.
            view = await load_tree(Journal(store, summary.id))
            return replace(summary, undecided=len(pending(view.state)))
    return summary


async def with_earlier(store: Store, tree: TreeState, items: list[Pending]) -> list[Pending]:
    """Each `repeat` with the call that holds it. That is another session's, so this is for operators alone."""
    if all(item.kind != "repeat" for item in items):
        return items
    holds = {item.pending.id: item.wait.effect for item in holding_up(tree) if item.wait and item.wait.effect}
    return [
        dataclasses.replace(item, earlier=await effect(store, holds[item.id])) if item.id in holds else item
        for item in items
    ]
