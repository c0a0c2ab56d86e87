"""The notices that this process has given to hosts that show no history.

One counts as seen while its process lives, since a kill may have lost it. A process that exits by itself has passed its
notices on, and records that they count for good.
"""

import asyncio
import atexit
import time

from outlast import events as ev
from outlast.core.state.guarded import FOR_GOOD
from outlast.core.tree.state import TreeState
from outlast.journal import Store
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
    while given := processes.current.notices:
        _, store, scope_id, call = given.pop()
        try:
            asyncio.run(_confirm(store, scope_id, call))
        except Exception as error:  # The next repeat then gets the notice again.
            log.info("A notice of %s was not recorded as seen: %r", scope_id, error)


async def _confirm(store: Store, scope_id: str, call: str) -> None:
    def confirmation(tree: TreeState) -> list[ev.Event]:
        delivery = calls_of(tree).deliveries.get(call)
        return [ev.Seen(call, FOR_GOOD)] if delivery and delivery.process in processes.current.ids else []

    scope = ScopeJournal(store, scope_id, ANYONE)
    if await scope.read(confirmation):  # A write would make a lost store anew.
        await scope.write(lambda tree: tree.record(tree.root, confirmation(tree.state)))
