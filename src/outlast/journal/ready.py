"""How a runner learns which sessions are runnable or due."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from datetime import UTC, datetime
from typing import Protocol, runtime_checkable

from outlast.errors import StoreError
from outlast.journal.listing import Listing
from outlast.journal.store import Store
from outlast.journal.summary import Summary

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 30
_PAUSE_AFTER_FAILURE = 2
log = logging.getLogger("outlast")


@runtime_checkable
class ReadyIndex(Protocol):
    """An optional ability of a `Store`: finding its work at a cost that does not follow the size of the store."""

    async def ready(self, now: datetime, agent: str | None = None) -> list[Summary]:
        """The roots for which `Summary.is_ready(now)` holds, the least recently active first.

        With an `agent`, only its own and those of no agent yet, which have mail but no first line. It is called four
        times a second, so it must be cheap when the answer is short.
        """


async def watch_ready(
    store: Store, agent: str | None = None, now: Callable[[], datetime] = lambda: datetime.now(UTC)
) -> AsyncGenerator[list[Summary], None]:
    """Yield what `ReadyIndex.ready` gives, at once and then four times a second, for any store and without end.

    Each list is whole, and may be empty. So a runner can pass over a session that is busy, that pauses after a failure
    or that it has no room for, and will be offered it again. A list is a hint, and only the journal decides.

    Lists that are slow to make come less often, so that looking takes at most a tenth of the time, but at least every
    30 seconds. A `StoreError` is logged and waited out.
    """
    index = store if isinstance(store, ReadyIndex) else _Polled(store)
    clock, failing, last_took = asyncio.get_running_loop().time, False, 0.0
    while True:
        began = clock()
        try:
            found = await index.ready(now(), agent)
        except StoreError as error:
            if not failing:
                log.warning("Cannot look for runnable sessions, and will keep trying: %s", error)
            failing = True
            await asyncio.sleep(_PAUSE_AFTER_FAILURE)
            continue
        failing, took = False, clock() - began
        yield found
        # One slow look, such as the one that builds an index, says nothing of the next.
        await asyncio.sleep(min(max(_SHORTEST_PAUSE, 9 * min(took, last_took)), _LONGEST_PAUSE))
        last_took = took


class _Polled:
    """A `ReadyIndex` for a store that has only lists."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def ready(self, now: datetime, agent: str | None = None) -> list[Summary]:
        found = *await self._store.summaries(unsettled=True), *await self._store.summaries(states=["waiting"])
        return Listing({summary.id: summary for summary in found}.values()).ready(now, agent)
