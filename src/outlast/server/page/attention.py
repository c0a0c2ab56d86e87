"""The cards of a whole store. A session is read again only if it may have changed."""

import asyncio
from functools import lru_cache
from time import monotonic
from typing import NamedTuple

from outlast.journal import SessionQuery, Summary
from outlast.reports.pending import may_be_outdated
from outlast.runtime.sessions.recent import RecentJournals
from outlast.server.page.cards import Card, cards_of
from outlast.server.page.transcript import Transcripts
from outlast.server.runner import ServerRunner

CHANGED_SECONDS, ROUTINE_SECONDS = 2.0, 0.2
"""How long one request may spend on sessions that have changed, and on those that may have. The next one goes on."""


class _Reading(NamedTuple):
    summary: Summary
    at: float
    cards: list[Card]


class Attention:
    def __init__(self, runner: ServerRunner, transcripts: Transcripts) -> None:
        self._runner, self._transcripts = runner, transcripts
        self._readings: dict[str, _Reading] = {}
        self._journals, self._lock = RecentJournals(), lru_cache(128)(lambda _: asyncio.Lock())

    async def of(self, summary: Summary) -> list[Card]:
        """The cards of one session, as they are now."""
        async with self._lock(summary.id):
            if self._is_current(summary):
                return self._readings[summary.id].cards
            with self._journals.borrowed(self._runner.store, summary.id) as journal:
                cards = await cards_of(self._transcripts, journal, summary, summary.agent in self._runner.agents)
            if cards or not summary.settled:
                self._readings[summary.id] = _Reading(summary, monotonic(), cards)
            else:
                self._readings.pop(summary.id, None)
            return cards

    def _is_current(self, summary: Summary) -> bool:
        # While a turn runs, a sub-agent can ask with no change to the summary. A repeat shows another session's call.
        reading = self._readings.get(summary.id)
        unchanged = reading is not None and reading.summary == summary
        unchanged &= not (reading and any(card.kind == "repeat" for card in reading.cards))
        return unchanged and summary.state != "running" and not may_be_outdated(summary)

    async def everything(self, seconds: float = CHANGED_SECONDS) -> tuple[list[Card], int]:
        """The cards in order, and how many sessions have not been read at all yet, after so much time for reading."""
        page = await self._runner.store.sessions(SessionQuery(unsettled=True))
        unsettled = {summary.id: summary for summary in page.sessions}
        self._readings = {id: reading for id, reading in self._readings.items() if id in unsettled}
        began = monotonic()
        for summary in sorted((each for each in unsettled.values() if not self._is_current(each)), key=self._urgency):
            known = self._readings.get(summary.id)
            is_routine = summary.state == "running" and not (known and known.cards)
            is_routine |= bool(known and known.summary == summary)
            if monotonic() - began < (min(ROUTINE_SECONDS, seconds) if is_routine else seconds):
                await self.of(summary)
        cards = [card for reading in self._readings.values() for card in reading.cards]
        return sorted(cards, key=lambda card: card.place), len(unsettled.keys() - self._readings.keys())

    def _urgency(self, summary: Summary) -> tuple[bool, float, bool]:
        """First those that are known to have changed, and among new ones the failures."""
        reading = self._readings.get(summary.id)
        changed = bool(reading and reading.cards and reading.summary != summary)
        return not changed, reading.at if reading else 0, summary.state in ("waiting", "running")
