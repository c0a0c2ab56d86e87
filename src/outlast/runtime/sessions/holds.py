"""Releasing the calls that the ledger holds, once the effect that holds one has moved on."""

from contextlib import suppress

from outlast import events as ev
from outlast.core.tree import pending
from outlast.errors import SessionEnded
from outlast.journal import Store
from outlast.runtime.sessions import inbox
from outlast.runtime.sessions.journal import Journal
from outlast.runtime.sessions.locking import deliver_mail
from outlast.runtime.sessions.tree import TreeWriter


async def release_own(tree: TreeWriter) -> None:
    """For one session that is being resumed, so that it needs no runner."""
    waits = [wait for _, _, wait in pending.awake_waits(tree.state) if wait.effect]
    ended = [wait for wait in waits if await tree.root.store.effect_state(wait.effect or "") != wait.effect_state]
    if ended:
        async with tree.editing(tree.root, "releasing held calls"):
            for wait in ended:
                tree.admit(ev.Released(wait.call, wait.question))


async def release_all(store: Store) -> None:
    """Their sessions become runnable. The ledger lists a hold until this has worked, so no crash loses one."""
    for hold in await store.ended_holds():
        with suppress(SessionEnded):
            await inbox.post(store, hold.root_id, ev.Released(hold.call, hold.question), f"release {hold.question}")
            await deliver_mail(Journal(store, hold.root_id))
