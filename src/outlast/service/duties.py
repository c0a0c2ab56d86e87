"""What a store needs from a process that stays, apart from running turns. A runner and a fleet's worker both do it."""

import asyncio
from collections.abc import Callable, Collection, Coroutine
from functools import partial
from typing import Any

from outlast.admin.deletion import finish_deletions
from outlast.core.text import describe
from outlast.journal import Store
from outlast.runtime.definition import AgentDefinition
from outlast.runtime.sessions import holds
from outlast.runtime.sessions.journal import log
from outlast.service.gauges import StoreGauges
from outlast.service.notifications import Receiver
from outlast.service.notifier import Notifier
from outlast.service.timetable import Timetable

_HOLDS_SECONDS = 0.5
_GAUGES_SECONDS = 10
_DELETIONS_SECONDS = 3600
_PAUSE_AFTER_FAULT = 2


class Duties:
    def __init__(self, store: Store, agents: Collection[AgentDefinition], webhook: Receiver | None) -> None:
        self._store, self._timetable = store, Timetable(store, agents)
        self.notifier = Notifier(store, agents, webhook)

    async def begin(self) -> None:
        """Record the new schedules and make the firings that are due, before any work is taken."""
        await self._timetable.fire_due()

    def loops(self) -> list[Coroutine[Any, Any, None]]:
        """Each runs until it is cancelled."""
        return [
            self._timetable.keep(),
            self.notifier.keep(),
            _repeat(StoreGauges(self._store).look, _GAUGES_SECONDS, "measure the store"),
            _repeat(partial(holds.release_all, self._store), _HOLDS_SECONDS, "look for held calls to release"),
            _repeat(partial(finish_deletions, self._store), _DELETIONS_SECONDS, "finish deletions"),
        ]


async def _repeat(duty: Callable[[], Coroutine[Any, Any, None]], seconds: float, what: str) -> None:
    while True:
        try:
            await duty()
        except Exception as error:  # A user's own store may raise anything, and the process must outlive that.
            log.warning("Cannot %s: %s", what, describe(error))
            await asyncio.sleep(_PAUSE_AFTER_FAULT)
        else:
            await asyncio.sleep(seconds)
