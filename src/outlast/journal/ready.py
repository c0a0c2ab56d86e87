"""How a runner learns which sessions are runnable or due."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from datetime import UTC, datetime
from typing import Protocol, runtime_checkable

from msgspec.structs import replace

from outlast.errors import StoreError
from outlast.journal import codec
from outlast.journal.listing import Listing
from outlast.journal.store import Store
from outlast.journal.summary import Summary, last_line, read_closing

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
    """A `ReadyIndex` over the released `Store` protocol."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._wake_times: dict[tuple[str, datetime], datetime | None] = {}
        """By id and `updated`, so that a journal is read once for each change."""

    async def ready(self, now: datetime, agent: str | None = None) -> list[Summary]:
        found = {summary.id: summary for summary in await self._store.summaries(unsettled=True)}
        wake_times = {}
        for summary in await self._store.summaries(states=["waiting"]):
            if agent in (summary.agent, None):
                wake_at = wake_times[summary.id, summary.updated] = summary.wake_at or await self._wake_time(summary)
                found[summary.id] = replace(summary, wake_at=wake_at)
        self._wake_times = wake_times
        return Listing(found.values()).ready(now, agent)

    async def _wake_time(self, summary: Summary) -> datetime | None:
        """A store that was written before `Summary.wake_at` leaves it out, so the journal is asked."""
        if (summary.id, summary.updated) in self._wake_times:
            return self._wake_times[summary.id, summary.updated]
        last = b""
        async for chunk in codec.chunks(self._store, summary.id):
            last = last_line(chunk) or last
        closing = read_closing(last)
        return closing.wake_at if closing else None
