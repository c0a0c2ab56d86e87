"""Firing schedules. A firing only makes a runnable session, which a runner or a fleet then runs like any other."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from msgspec.structs import replace

from outlast import events as ev
from outlast.admin import edits
from outlast.core.operations.doubts import ANY_TOOL
from outlast.core.operations.operation import Doubt
from outlast.core.text import describe, digest, scrub
from outlast.core.tree import pending
from outlast.errors import JournalDamaged, JournalTooNew, SessionBusy
from outlast.journal import SessionQuery, Store, Summary, codec
from outlast.journal.query import NOT_DELETED
from outlast.reports.listing import each_session
from outlast.runtime import clock
from outlast.runtime.definition import AgentDefinition
from outlast.runtime.schedules import FIRING_ID, Schedule
from outlast.runtime.sessions.journal import Journal
from outlast.runtime.sessions.tree import TreeReader, load_tree
from outlast.service import firings, given_up
from outlast.service.retry_rules import Failures

log = logging.getLogger("outlast")

_LOOK_SECONDS = 0.25
_NOT_ENDED = tuple(state for state in NOT_DELETED if state not in ("ended", "moved"))


class Timetable:
    """The schedules of some agents. Any number of processes may keep the same ones in one store."""

    def __init__(self, store: Store, agents: Iterable[AgentDefinition]) -> None:
        self._keepers = [_Keeper(store, agent.name, schedule) for agent in agents for schedule in agent.schedules]

    async def fire_due(self) -> None:
        """Record the schedules that are new, and fire those that are due. A failure is logged and retried later."""
        for keeper in self._keepers:
            await keeper.look()

    async def keep(self) -> None:
        """Go on firing, without end. It reads the clock often, since a long timer would not notice a laptop's sleep."""
        if not self._keepers:
            await asyncio.Event().wait()
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            await self.fire_due()


class _Keeper:
    def __init__(self, store: Store, agent: str, schedule: Schedule) -> None:
        self._store, self._agent, self._schedule = store, agent, schedule
        self._prefix, self._began = firings.prefix_of(agent, schedule.name), clock.now()
        self._last: datetime | None = None
        """The newest instant that is known to be on record."""
        self._next: datetime | None = self._began
        self._failures, self._paused_until = Failures(), 0.0

    async def look(self) -> None:
        now, loop = clock.now(), asyncio.get_running_loop()
        if self._next is None or now < self._next or loop.time() < self._paused_until:
            return
        try:
            # Two runners that came to different instants would each see no overlap, so they take turns.
            lock = await self._store.acquire(f"{self._prefix}00000000T000000Z")
            try:
                self._last = await self._fire(await self._last_on_record(), now)
            finally:
                await lock.release()
            self._next, self._failures = self._schedule.next_after(self._last), Failures()
        except SessionBusy:
            pass  # Another process is at it, and the next look will see what it did.
        except Exception as error:
            self._failures = self._failures.after(error)
            self._paused_until = loop.time() + min(self._failures.pause, 60)
            log.warning("The schedule %s of %s cannot fire now: %s", self._schedule.name, self._agent, describe(error))

    async def _last_on_record(self) -> datetime:
        """The instant after which firings are owed. A schedule that is new, or has other times now, has missed none."""
        entries = await firings.newest(self._store, self._prefix, 1 if self._last else 5)
        last = firings.instant_of(entries[-1]) if entries else None
        if self._last:  # Only the first look compares, or old and new runners would undo each other's changes.
            return max(last or self._last, self._last)
        known = await firings.recorded_definition(self._store, self._schedule.name, entries)
        if last and (not known or (known.cron, known.zone) == (self._schedule.cron, self._schedule.zone)):
            return last
        instant = self._began.replace(microsecond=0)
        instant = max(instant, last + timedelta(seconds=1)) if last else instant
        await self._create(instant, [ev.SessionEnd("ended", firings.ADDED)])
        return instant

    async def _fire(self, last: datetime, now: datetime) -> datetime:
        """Make the newest firing that is owed, if any. Returns the newest instant on record."""
        instant = self._schedule.last_until(now)
        if instant is None or instant <= last:
            return last
        id = firings.id_of(self._prefix, instant)
        if (first := self._schedule.next_after(last)) != instant:
            log.warning("No runner was there for the firings from %s until %s, which alone is made up.", first, id)
        earlier = await self._earlier_firings()
        if earlier.unfinished:
            why = f"{earlier.unfinished.id} had not finished ({earlier.unfinished.state})"
            log.warning("The firing %s is skipped: %s.", id, why)
            await self._create(instant, [ev.SessionEnd("ended", firings.SKIPPED + why)])
            return instant
        inherited = await earlier.inheritance(self._store)
        prompt = ev.MessageQueued(str(scrub(self._schedule.prompt)))
        closing = ev.InFlightEnd("idle", runnable=True, undecided=sum(not freed for _, freed in inherited))
        doubts = [replace(event, seq=0) for pair in inherited for event in pair if event]
        await self._create(instant, [ev.InFlightStart("firing a schedule"), *doubts, prompt, closing])
        return instant

    async def _create(self, instant: datetime, events: list[ev.Event]) -> None:
        id, context = firings.id_of(self._prefix, instant), firings.context_of(self._schedule, instant)

        async def journal() -> AsyncIterator[ev.Event]:
            for event in (ev.SessionStart(ev.FORMAT, id, self._agent, clock.token(), context=context), *events):
                yield event

        await edits.create(self._store, id, journal())

    async def _earlier_firings(self) -> "_Earlier":
        """Read the previous firing, and the older ones that have been active since. End those that were given up."""
        earlier = _Earlier()
        query = SessionQuery(states=_NOT_ENDED, agents=[self._agent], id_prefix=self._prefix, limit=10)
        async for summary in each_session(self._store, query):  # The most recently active first.
            if not FIRING_ID.fullmatch(summary.id):
                continue
            try:
                view = await load_tree(Journal(self._store, summary.id))
            except JournalTooNew:
                raise
            except JournalDamaged:
                earlier.damaged.append(summary.id)
                continue
            closing = view.root.state.runs.last_stop
            if closing and earlier.previous and closing.ts < earlier.previous.root.state.start.ts:
                break
            if given_up.can_supersede(view.state):
                await given_up.supersede(self._store, summary.id)
                await view.load()
                summary, closing = await self._store.summary(summary.id) or summary, view.root.state.runs.last_stop
            waits_alone = summary.state == "waiting" and not any(pending.holding_up(view.state))
            if not closing or waits_alone or summary.is_ready(clock.now()):
                return _Earlier(unfinished=summary)
            earlier.views.append(view)
        return earlier


@dataclass
class _Earlier:
    """What the firings before it mean for a new one."""

    unfinished: Summary | None = None
    """One that it would overlap."""
    views: list[TreeReader] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)

    @property
    def previous(self) -> TreeReader | None:
        return max(self.views, key=lambda view: view.root.id, default=None)

    async def inheritance(self, store: Store) -> list[tuple[ev.Doubted, ev.Resolved | None]]:
        """The open doubts, and the partly done calls that were freed, so that a repeat goes on from their steps."""
        inherited: dict[str, tuple[ev.Doubted, ev.Resolved | None]] = {}
        for view, known in self._doubts():
            doubt = known.event
            resolution = known.happened or await _resolution_at_source(store, doubt, view) or known.resolution
            if resolution is None:
                inherited[doubt.call] = replace(doubt, inherited=True), None
            elif doubt.kind == "partial" and not resolution.happened:
                inherited[doubt.call] = doubt, replace(resolution, news=False, follow_up=False, overrides=False)
        cause, previous = "the journal of this earlier firing is damaged, so its calls are not known", self.previous
        hidden = [id for id in self.damaged if not previous or id > previous.root.id]
        return [
            *inherited.values(),
            *((ev.Doubted(digest(id)[:12], id, ANY_TOOL, {}, "", cause), None) for id in hidden),
        ]

    def _doubts(self) -> Iterator[tuple[TreeReader, Doubt]]:
        """Those of the previous firing, and those that have arisen in an older one since that was made."""
        if (previous := self.previous) is None:
            return
        known, made = previous.root.state.shared.doubts, previous.root.state.start.ts
        for view in self.views:
            for doubt in view.root.state.shared.doubts.values():
                if view is previous or (doubt.event.ts >= made and doubt.id not in known):
                    yield view, doubt


async def _resolution_at_source(store: Store, doubt: ev.Doubted, holder: TreeReader) -> ev.Resolved | None:
    """A person may resolve a doubt in the firing that made the call, after a later firing has inherited it."""
    source, latest = Journal(store, doubt.session_id), None
    with suppress(JournalDamaged):
        await source.read_first_line()
        if source.state.seq and (root := source.state.start.root or source.id) != holder.root.id:
            # The folded state forgets a resolution once its turn has ended, so this reads the events.
            async for event in codec.scan(store, root, attachments=False):
                if isinstance(event, ev.Doubted | ev.Resolved) and event.call == doubt.call:
                    latest = event
            return latest if isinstance(latest, ev.Resolved) else None
    return None
