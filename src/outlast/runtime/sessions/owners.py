"""Telling a guarded call that is running from one whose process is gone. Neither holds the session's writer."""

import os

from outlast.core.state.guarded import under_way
from outlast.journal.owners import OwnerLocks
from outlast.runtime.sessions.journal import Journal

own_locks: set[str] = set()
"""The owner locks that this process has started calls under."""
attended: dict[str, object] = {}
"""By operation, the caller in this process that will record how it ends."""

os.register_at_fork(after_in_child=own_locks.clear)
os.register_at_fork(after_in_child=attended.clear)


async def abandoned_calls(journal: Journal) -> dict[str, bool]:
    """The calls under way that nobody will finish, each with whether it may still take effect."""
    store, found = journal.store, {}
    states = dict.fromkeys(own_locks, "ended")  # A call of this process that nobody attends could not record its end.
    for operation in list(journal.state.open.values()):
        start = operation.started
        if start is None or not under_way(operation) or operation.id in attended:
            continue
        if (owner := start.owner or "") not in states:
            states[owner] = await store.owner_state(owner) if isinstance(store, OwnerLocks) else "lost"
        if states[owner] != "held":
            found[operation.id, start.attempt] = states[owner] == "lost"
    if found:
        await journal.refresh()  # An owner may have finished its call after the journal was read, and then ended.
    still = {(operation.id, operation.attempt) for operation in journal.state.open.values() if under_way(operation)}
    return {id: may_act for (id, attempt), may_act in found.items() if (id, attempt) in still}
