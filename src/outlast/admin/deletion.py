"""Deleting sessions. This decides whether one may go, and the store removes it."""

from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from outlast import events as ev
from outlast.core.operations.operation import Doubt
from outlast.core.tree import pending
from outlast.errors import JournalDamaged, JournalTooNew, SessionBusy, UsageError
from outlast.journal import Store, codec
from outlast.journal.query import NOT_DELETED, SessionQuery
from outlast.journal.store import KEEPS_ITS_WORK
from outlast.journal.summary import Summary
from outlast.reports.listing import each_session
from outlast.runtime.sessions import processes, scratch
from outlast.runtime.sessions.journal import Journal
from outlast.runtime.sessions.locking import check_nothing_runs
from outlast.runtime.sessions.tree import TreeReader, load_tree


class Pruned(NamedTuple):
    id: str
    kept_because: str | None
    """None if it was deleted, or would have been."""


async def delete(store: Store, root_id: str, force: bool, check: Callable[[Journal], object]) -> None:
    """`check` raises if the session is not the caller's to delete."""
    view = TreeReader(Journal(store, root_id))  # Its own, so no `Session` keeps the text.
    try:
        await view.load()
    except JournalDamaged as error:
        if isinstance(error, JournalTooNew) or not force:
            raise
        await view.root.read_first_line()
        if view.root.state.seq:
            check(view.root)
    else:
        check(view.root)
        check_nothing_runs(view.state)
        await _check_nothing_was_left_running(view)
    if not force and (reason := await _reason_to_keep(view)):
        raise UsageError(f"Session {root_id} was not deleted, because {reason}. Use force to delete it all the same.")
    await store.delete(root_id, None if force else view.root.size)
    await scratch.remove(store, root_id)


async def finish_deletions(store: Store) -> None:
    """Remove what was left here by a deletion that was cut short, or was made on another machine."""
    await store.finish_deletions()
    for root_id in scratch.roots(store):
        if (summary := await store.summary(root_id)) and summary.state == "deleted":
            await scratch.remove(store, root_id)


async def _check_nothing_was_left_running(view: TreeReader) -> None:
    """A cancel or a timeout cannot stop a thread. If its session went, its effect would come with no record."""
    for doubt in view.root.state.shared.doubts.values():
        if doubt.event.left_running and not doubt.happened and await _still_runs(view.root.store, doubt):
            raise SessionBusy(
                f"A call to {doubt.event.tool} may still be running in {view.root.id}, although nothing waits for it. "
                "Try again when it has returned, or its process has ended."
            )


async def _still_runs(store: Store, doubt: Doubt) -> bool:
    """This process knows its own threads. Of another's, only a person's word says that they have stopped."""
    if any(call == doubt.id for call, _ in processes.current.running.copy()):
        return True
    if doubt.resolution:
        return False
    others, writer = set(), None
    with suppress(JournalDamaged):
        async for event in codec.scan(store, doubt.event.session_id, attachments=False):
            if isinstance(event, ev.InFlightStart):
                writer = event.process
            elif isinstance(event, ev.CallStarted) and event.call == doubt.id:
                others.add(event.owner or writer)
    return any([await store.process_state(id) in KEEPS_ITS_WORK for id in others - processes.current.ids if id])


async def prune(store: Store, before: datetime, dry_run: bool) -> AsyncIterator[Pruned]:
    """Delete the roots that were last written before a time and have nothing open. Yields each one of that age."""
    if not dry_run:
        await finish_deletions(store)
    async for summary in each_session(store, SessionQuery(states=NOT_DELETED, order="id", limit=500)):
        if summary.updated < before:
            try:
                reason = await _prune_one(store, summary, dry_run)
            except (JournalDamaged, SessionBusy) as error:
                reason = str(error).removesuffix(".")
            yield Pruned(summary.id, reason)


async def _prune_one(store: Store, listed: Summary, dry_run: bool) -> str | None:
    if listed.is_scope:  # Its host may come back at any time, and a tombstone would refuse all its calls.
        return "it is a guard's scope"
    view = await load_tree(Journal(store, listed.id))
    now = await store.summary(listed.id)
    if now is None or now.updated != listed.updated:
        return "it has just been used"
    if (reason := await _reason_to_keep(view)) is None and not dry_run:
        await store.delete(listed.id, view.root.size)
        await scratch.remove(store, listed.id)
    return reason


async def _reason_to_keep(view: TreeReader) -> str | None:
    root, state = view.root, view.root.state
    if state.end and state.end.reason == "moved":
        if state.end.arriving:
            return f"it has not finished arriving from {state.end.detail}"
        return f"it was moved to {state.end.detail}, and `outlast copy` needs it if that move has not finished"
    if state.turn or state.open:
        return "it has an open turn" if state.turn else "it has an open call"
    if pending.undecided(view.state):
        return "the outcome of a call is unknown"
    if not state.end and (view.state.runnable(state) or await root.store.inbox(root.id)):
        return "it has a message or an answer that it has not acted on"
    return None
