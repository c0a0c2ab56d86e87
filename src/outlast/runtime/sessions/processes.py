"""Telling a call that is running from one that nobody will finish, by the process that its start names."""

import os
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from outlast.core.tree.state import TreeState
from outlast.journal import ProcessState, Store
from outlast.journal.store import KEEPS_ITS_WORK


@dataclass
class ProcessCalls:
    """What a process knows of its own calls, and no journal can."""

    ids: set[str] = field(default_factory=set)
    """Those under which it has started calls."""
    attended: dict[str, object] = field(default_factory=dict)
    """For each call that runs without the writer, the caller that will record how it ends."""
    running: set[tuple[str, int]] = field(default_factory=set)
    """The attempts whose jobs have not ended, even if nobody waits for them any more."""
    notices: deque[tuple[float, Store, str, str]] = field(default_factory=deque)
    """The time, store, scope and earlier call of each that a guard has given, oldest first."""


current = ProcessCalls()


def _forget_in_child() -> None:
    global current
    current = ProcessCalls()


os.register_at_fork(after_in_child=_forget_in_child)


async def own_id(store: Store) -> str:
    """The id of this process in the store, for the record of a start."""
    current.ids.add(id := await store.process_id())
    return id


async def lives(store: Store, process: str) -> bool:
    return process in current.ids or await store.process_state(process) == "alive"


async def abandoned_attempts(
    store: Store, tree: TreeState, writer_lives: Callable[[], Awaitable[bool]]
) -> dict[tuple[str, int], bool]:
    """The attempts under way that nobody will finish, each with whether it may still take effect."""
    under_way = [each for _, each in tree.under_way() if each.id not in current.attended]
    if not under_way or (any(each.needs_writer for each in under_way) and await writer_lives()):
        return {}
    states: dict[str | None, ProcessState] = {}
    found = {}
    for operation in under_way:
        if (name := operation.process) not in states:
            # If it is this one, the tables above say what still runs. Earlier formats name no process.
            states[name] = await store.process_state(name) if name and name not in current.ids else "ended"
        if operation.needs_writer or states[name] not in KEEPS_ITS_WORK:
            attempt = operation.id, operation.attempt
            found[attempt] = states[name] != "ended" or attempt in current.running
    return found
