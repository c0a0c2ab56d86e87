"""Becoming the writer of a tree, and releasing it again."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from outlast.core.state.session import State
from outlast.core.tree.state import READING_MAIL, TreeState
from outlast.errors import JournalTooNew, OutlastError, SessionBusy, SessionEnded, SessionNotFound, UsageError
from outlast.journal import Writer, codec
from outlast.runtime.jobs import uninterrupted
from outlast.runtime.sessions.answers import take_answers
from outlast.runtime.sessions.closing import close_turn
from outlast.runtime.sessions.journal import Journal, log
from outlast.runtime.sessions.recovery import recover
from outlast.runtime.sessions.tenancy import ANYONE, Tenant
from outlast.runtime.sessions.tree import TreeWriter

T = TypeVar("T")


def check_open(state: State) -> None:
    if state.end and state.end.arriving:
        raise SessionEnded(
            f"Session {state.id} has not yet arrived from {state.end.detail}. Try again soon. "
            "If `outlast copy` was interrupted, run it again first."
        )
    if state.end:
        ended = "was deleted" if state.end.detail == "deleted" else "has ended"
        how = ended if state.has_ended else f"was moved to {state.end.detail}"
        raise SessionEnded(f"Session {state.id} {how}, and takes nothing more.")


def check_nothing_runs(tree_state: TreeState) -> None:
    """A call can run without the writer, so holding the writer does not show that a session is at rest."""
    for _, operation in tree_state.running():
        raise SessionBusy(
            f"A call to {operation.tool} is running in {tree_state.root.id}. Try again when it has ended."
        )


def check_root(journal: Journal, agent: str | None = None, may_create: bool = False, tenant: Tenant = ANYONE) -> State:
    start = journal.state.start
    if journal.state.seq and tenant.created_by:
        tenant.check_creator(start, journal.store.locate(journal.id), may_create)
    if not journal.state.seq:
        if not may_create:
            raise SessionNotFound(f"There is no session {journal.id} at {journal.store.locate(journal.id)}.")
    elif start.root:
        raise UsageError(f"Session {journal.id} belongs to a sub-agent. Use its root, {start.root}.")
    elif agent and agent != start.agent:
        raise UsageError(f"Session {journal.id} belongs to the agent {start.agent!r}, not to {agent!r}.")
    else:
        tenant.check_context(journal.state)
    return journal.state


async def write(
    tree: TreeWriter,
    work: Callable[[], Awaitable[T]],
    *,
    agent: str | None = None,
    may_create: bool = False,
    takeover: int | None = None,
    patience: float = 0.1,
    tenant: Tenant = ANYONE,
) -> T:
    """Do `work` as the writer. If the caller is cancelled, the tree is interrupted and released first."""

    async def hold_then_look_again() -> T:
        if not tree.root.state.seq:  # The first read is the long one, so it is made before the lock is taken.
            await tree.root.refresh()
        # Mail can outlive a first writer that died before it had made the session.
        creating = may_create or bool(agent and not tree.root.state.seq and await tree.root.store.inbox(tree.root.id))
        check_root(tree.root, agent, creating, tenant)
        writer = await _acquire(tree.root, takeover, patience)
        try:
            return await _hold(tree, writer, work, agent, creating, tenant)
        finally:
            # A failed writer has forgotten its state, and leaves the mail to the next.
            if tree.root.state.seq and writer.has_mail():
                await deliver_mail(tree.root)

    return await uninterrupted(hold_then_look_again(), lambda: tree.interrupt("interrupted"))


async def _acquire(root: Journal, takeover: int | None, patience: float) -> Writer:
    """A sender holds the lock for a moment, so wait a little. If no run is on record, the holder must be a sender."""
    waited = 0.0
    while True:
        try:
            return await root.store.acquire(root.id, takeover)
        except SessionBusy:
            if not patience or waited >= (max(patience, 2) if root.state.runs.last_stop else patience):
                raise
        pause = 0.002 if root.state.runs.last_stop else 0.02  # Among many senders it is free only for moments.
        await asyncio.sleep(pause)
        waited += pause
        await root.refresh()


async def _hold(
    tree: TreeWriter,
    writer: Writer,
    work: Callable[[], Awaitable[T]],
    agent: str | None = None,
    may_create: bool = False,
    tenant: Tenant = ANYONE,
) -> T:
    root = tree.root
    try:
        await tree.open(writer)
        state = check_root(root, agent, may_create, tenant)
        if not state.seq and agent:
            root.record(tenant.first_line(root.id, agent))
        mail = await root.store.inbox(root.id) if writer.has_mail() else []
        if state.end:
            if mail and state.end.reason != "moved":  # A move takes its late mail along, even on a second try.
                await writer.clear_mail(mail)
        elif mail or _can_close(tree):
            for item in mail:  # If one cannot be read, fail before writing anything that would look like a crash.
                codec.decode_mail(item, root.id)
            async with tree.editing(root, READING_MAIL):
                recover(tree)
                await tree.read_mail()
                if state.turn and state.turn.stopping and _can_close(tree):
                    await close_turn(tree, root, state.turn.stopping)
        result = await work()
        await root.sync()
        return result
    finally:
        try:
            await tree.close()
        finally:
            await writer.release()


def _can_close(tree: TreeWriter) -> bool:
    """A turn that is stopping can be closed by any writer, unless it needs the agent's code for an undo."""
    state = tree.root.state
    return bool(state.turn and state.turn.stopping) and not tree.state.owes_undo(state)


async def _nothing() -> None:
    """The work of one who holds a session only to move its mail."""


async def deliver_mail(root: Journal) -> None:
    """Move the inbox into the journal, unless another writer is there to do it."""
    try:
        while items := await root.store.inbox(root.id):
            if not await take_answers(root, items):
                await _hold(TreeWriter(root), await root.store.acquire(root.id), _nothing)
            if root.state.end:
                return
    except (SessionBusy, JournalTooNew):
        pass
    except OutlastError as error:
        log.warning("The mail of session %s stays in its inbox for now: %s", root.id, error)
