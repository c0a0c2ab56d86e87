"""The notices that this process has given to hosts that show no history.

One counts as seen while its process lives, since a kill may have lost it. A process that exits by itself has passed its
notices on, and records that they count for good.
"""

import asyncio
import atexit
import sys
import time

from outlast import events as ev
from outlast.core.state.guarded import FOR_GOOD
from outlast.core.tree.state import TreeState
from outlast.errors import CallRefused
from outlast.runtime.guarded.repeats import LOST_RESULT_SECONDS
from outlast.runtime.guarded.scopes import ScopeJournal, calls_of
from outlast.runtime.sessions import processes
from outlast.runtime.sessions.journal import log
from outlast.runtime.sessions.tenancy import ANYONE


def note_given(scope: ScopeJournal, call: str) -> None:
    """`call` is the earlier one that the notice tells of."""
    if not (given := processes.current.notices):
        atexit.register(_confirm_all)  # Only now, so that it runs before the stores close.
    given.append((time.time(), scope.store, scope.id, call))
    while given[0][0] < time.time() - LOST_RESULT_SECONDS:
        given.popleft()


def _confirm_all() -> None:
    if not isinstance(getattr(sys, "last_value", None), CallRefused | None):
        return  # It is ending in another exception, which may have come before the notice was passed on.
    by_scope: dict[str, tuple[ScopeJournal, set[str]]] = {}
    for _, store, scope_id, call in processes.current.notices:
        if (place := store.locate(scope_id)) not in by_scope:
            by_scope[place] = ScopeJournal(store, scope_id, ANYONE), set()
        by_scope[place][1].add(call)
    for scope, calls in by_scope.values():
        try:
            asyncio.run(_confirm(scope, calls))
        except Exception as error:  # The next repeat then gets the notice again.
            log.info("The notices of %s were not recorded as seen: %r", scope.id, error)


async def _confirm(scope: ScopeJournal, calls: set[str]) -> None:
    def confirmations(tree: TreeState) -> list[ev.Event]:
        deliveries, own = calls_of(tree).deliveries, processes.current.ids
        sources = sorted(set(map(calls_of(tree).source_of, calls)))
        return [ev.Seen(id, FOR_GOOD) for id in sources if id in deliveries and deliveries[id].process in own]

    if await scope.read(confirmations):  # A write would make a lost store anew.
        await scope.write(lambda tree: tree.record(tree.root, confirmations(tree.state)))
