"""How a runner learns which sessions are runnable or due."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from datetime import UTC, datetime

from outlast.errors import StoreError
from outlast.journal.query import SessionQuery
from outlast.journal.store import Store
from outlast.journal.summary import Summary

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 30
_PAUSE_AFTER_FAILURE = 2
log = logging.getLogger("outlast")


async def watch_ready(
    store: Store, agent: str | None = None, now: Callable[[], datetime] = lambda: datetime.now(UTC)
) -> AsyncGenerator[list[Summary], None]:
    """Yield the roots that are runnable or due, the least recently active first, four times a second without end.

    With an `agent`, only its own and those of no agent yet, which have mail but no first line.

    Each list is whole, and may be empty. So a runner can pass over a session that is busy, that pauses after a failure
    or that it has no room for, and will be offered it again. A list is a hint, and only the journal decides.

    Lists that are slow to make come less often, so that looking takes at most a tenth of the time, but at least every
    30 seconds. A `StoreError` is logged and waited out.
    """
    agents = () if agent is None else (agent, "")
    clock, failing, last_took = asyncio.get_running_loop().time, False, 0.0
    while True:
        began = clock()
        try:
            page = await store.sessions(SessionQuery(agents=agents, ready_at=now()))
        except StoreError as error:
            if not failing:
                log.warning("Cannot look for runnable sessions, and will keep trying: %s", error)
            failing = True
            await asyncio.sleep(_PAUSE_AFTER_FAILURE)
            continue
        failing, took = False, clock() - began
        yield page.sessions[::-1]
        # One slow look, such as the one that builds an index, says nothing of the next.
        await asyncio.sleep(min(max(_SHORTEST_PAUSE, 9 * min(took, last_took)), _LONGEST_PAUSE))
        last_took = took
