"""What a runner or a worker measures of its whole store: sessions by state, and what waits for a person."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import datetime
from functools import cache, partial
from typing import Any

from outlast.errors import JournalDamaged
from outlast.journal import SessionQuery, Store, Summary
from outlast.reports.pending import may_be_outdated, pending
from outlast.runtime import clock, metrics
from outlast.runtime.sessions.journal import Journal
from outlast.runtime.sessions.tree import load_tree

_GAUGES = {
    "outlast.sessions": ("{session}", "Root sessions, by state"),
    "outlast.pending": ("{item}", "Items that wait for a person, by kind"),
    "outlast.pending.oldest_age": ("s", "How long the oldest of them has waited"),
}
_KINDS = ("approval", "repeat", "unknown_outcome", "question")


class StoreGauges:
    """A collection reads the last look, since it may come on any thread and must not wait for the store."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._counts: dict[str, int] = {}
        self._pending: dict[str, tuple[datetime, list[tuple[str, datetime]]]] = {}
        """By session: its `updated` when it was read, and the kind of each item with the time since which it waits."""

    async def look(self) -> None:
        if not (instruments := metrics.instruments()):
            return
        page = await self._store.sessions(SessionQuery(unsettled=True, counts=True))
        self._pending = {
            each.id: await self._read(each) for each in page.sessions if each.undecided or each.state == "crashed"
        }
        self._counts = dict.fromkeys(self._counts, 0) | {str(state): count for state, count in page.counts.items()}
        _sources(instruments)[:] = [self]

    async def _read(self, summary: Summary) -> tuple[datetime, list[tuple[str, datetime]]]:
        known = self._pending.get(summary.id)
        if known and known[0] == summary.updated and not may_be_outdated(summary):
            return known
        items = []
        with suppress(JournalDamaged):
            view = await load_tree(Journal(self._store, summary.id))
            for item in pending(view.state):
                began = next((event.ts for event in (item.doubt, item.wait) if event and event.seq), summary.updated)
                items.append((str(item.pending.kind), began))
        return summary.updated, items

    def values(self, gauge: str) -> Iterator[tuple[float, dict[str, str]]]:
        items = [item for _, found in self._pending.values() for item in found]
        if gauge == "outlast.sessions":
            yield from ((count, {"outlast.state": state}) for state, count in self._counts.items())
        elif gauge == "outlast.pending":
            yield from ((sum(kind == each for each, _ in items), {"outlast.kind": kind}) for kind in _KINDS)
        else:
            yield max(((clock.now() - began).total_seconds() for _, began in items), default=0), {}


@cache
def _sources(instruments: metrics.Instruments) -> list[StoreGauges]:
    """A meter takes each gauge once, so a runner that is started later takes the place of the one before."""
    from opentelemetry.metrics import Observation

    current: list[StoreGauges] = []

    def observe(gauge: str, _: Any) -> Collection[Observation]:
        return [Observation(*value) for source in current for value in source.values(gauge)]

    for gauge, (unit, description) in _GAUGES.items():
        instruments.meter.create_observable_gauge(gauge, [partial(observe, gauge)], unit, description)
    return current
