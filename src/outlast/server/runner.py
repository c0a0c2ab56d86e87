"""Runs whatever is runnable in a store, a bounded number of sessions at a time."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from time import monotonic
from typing import TYPE_CHECKING, Any, cast

from outlast import events as ev
from outlast.agent import Agent
from outlast.core.text import describe
from outlast.errors import JournalDamaged, ModelError, OutlastError, SessionBusy, SessionNotFound, UsageError
from outlast.journal import Store, Summary, codec
from outlast.server.feed import Feed
from outlast.server.problems import Unavailable
from outlast.session import Session

if TYPE_CHECKING:
    from outlast.journal.postgres import PostgresStore

log = logging.getLogger("outlast")

_SWEEP_SECONDS = 0.5
_FIRST_PAUSE, _LASTING_PAUSE, _LONGEST_PAUSE = 5, 600, 3600


@dataclass
class _Pause:
    seconds: float
    until: float
    mail: int
    """The `seq` of the newest message, decision or cancel before the failure."""
    checked: datetime | None = None
    """The journal's `updated` when it was last read for newer ones."""


class Runner:
    def __init__(
        self, agent: Agent[Any] | None, store: Store, deps: Any, *, fleet: bool, turns: int, queue: int, grace: float
    ) -> None:
        self.agent, self.store, self.feed = agent, store, Feed(store)
        self._deps, self._fleet, self._turns, self._queue, self._grace = deps, fleet, turns, queue, grace
        self._serving = False
        self._tasks: dict[str, asyncio.Task[None]] = {}
        """One for each session that runs or waits for a slot."""
        self._running: dict[str, Session[Any]] = {}
        self._woken: set[str] = set()
        self._arriving: Counter[str] = Counter()
        self._paused: dict[str, _Pause] = {}
        """The sessions whose last run failed."""
        self._stopping: asyncio.Task[None] | None = None
        # A `Session` keeps its folded state, so that the next use reads only what is new.
        self._session = lru_cache(256)(self._open)

    def _open(self, id: str, with_agent: bool) -> Session[Any]:
        return Session(id, store=self.store, agent=self.agent if with_agent else None, deps=self._deps)

    def session(self, summary: Summary) -> Session[Any]:
        """To read and to decide, whichever agent it belongs to."""
        return self._session(summary.id, self._owns(summary))

    async def find(self, id: str) -> Summary:
        if summary := await self.store.summary(id):
            return summary
        raise SessionNotFound(f"There is no session {id}.")

    def _owns(self, summary: Summary) -> bool:
        return self.agent is not None and summary.agent == self.agent.name

    def runs(self, summary: Summary) -> bool:
        return self._owns(summary) and not summary.parent and not self._fleet

    # Taking work

    async def retry(self, summary: Summary) -> None:
        if summary.parent or not self._owns(summary):
            raise UsageError(f"This server does not run the turns of session {summary.id}.")
        self.check_serving()
        if self._fleet:
            await cast("PostgresStore", self.store).wake(summary.id)
        self.wake(summary.id)

    def check_serving(self) -> None:
        if self._stopping:
            raise Unavailable("The server is shutting down.")
        if not self._serving:
            raise Unavailable("This app's lifespan has not been entered. Its host must do so: lifespan=app.lifespan.")

    async def send(self, id: str, text: str, key: str | None) -> None:
        with self._place_for(id):
            await self._session(id, True).send(text, key)
            self.wake(id)

    @contextmanager
    def _place_for(self, id: str) -> Iterator[None]:
        self.check_serving()
        if self.agent and not self._fleet and id not in self._tasks and id not in self._arriving:
            taken = len(self._tasks) + sum(other not in self._tasks for other in self._arriving)
            if taken >= self._turns + self._queue:
                raise Unavailable(f"The queue is full: {taken} sessions run or wait. Nothing was stored. Try again.")
        self._arriving[id] += 1
        try:
            yield
        finally:
            self._arriving -= Counter([id])

    def wake(self, id: str) -> None:
        """Look at this session as soon as there is a slot, even if it was pausing after a failure."""
        if self._serving and self.agent and not self._fleet:
            self._woken.add(id)
            if id not in self._tasks:
                self._tasks[id] = asyncio.create_task(self._attend(id))

    async def _sweep(self) -> None:
        """Find the work that nobody told this process of: crashes, and what other processes sent or decided."""
        while True:
            began, paused = monotonic(), set(self._paused)
            try:
                summaries = await self.store.summaries(unsettled=True)
            except Exception as error:
                log.warning("Cannot look for runnable sessions: %s", describe(error))
                await asyncio.sleep(_FIRST_PAUSE)
                continue
            for id in paused - {summary.id for summary in summaries if summary.runnable or summary.state == "running"}:
                self._paused.pop(id, None)
            for summary in summaries:
                if summary.runnable and self.runs(summary) and summary.id not in self._tasks:
                    room = len(self._tasks) < self._turns + self._queue // 2  # The rest is kept for new messages.
                    if room and await self._is_due(summary):
                        self.wake(summary.id)
            await asyncio.sleep(min(max(_SWEEP_SECONDS, 9 * (monotonic() - began)), 30))

    async def _is_due(self, summary: Summary) -> bool:
        """Mail ends a pause. Other writes do not, or two servers would answer each other's failures for ever."""
        pause = self._paused.get(summary.id)
        if not pause or pause.until <= monotonic():
            return True
        if pause.checked == summary.updated:
            return False
        pause.checked = summary.updated
        return await self._newest_mail(summary.id) > pause.mail

    async def _newest_mail(self, id: str) -> int:
        seq = 0
        with suppress(OutlastError):
            async for event in codec.scan(self.store, id):
                if isinstance(event, ev.Posted) and event.item:
                    seq = event.seq
        return seq

    # Running

    async def _attend(self, id: str) -> None:
        try:
            while id in self._woken:
                async with self._slots:
                    self._woken.discard(id)
                    await self._try(id)
        finally:
            del self._tasks[id]

    async def _try(self, id: str) -> None:
        try:
            summary = await self.store.summary(id)
            if summary and summary.runnable and self.runs(summary) and await self._run(self.session(summary)):
                self.wake(id)  # A message or a decision may have landed as the turn let go.
        except SessionBusy:
            pass  # If that writer leaves work, a sweep finds it.
        except (Exception, BaseExceptionGroup) as error:
            await self._pause(id, error)

    async def _run(self, session: Session[Any]) -> bool:
        """Returns whether anything was recorded."""
        seqs: dict[str, int] = {}
        self._running[session.id] = session
        try:
            async with aclosing(cast(Any, session.stream())) as events:
                async for event in events:
                    source = event.origin or session.id
                    if event.seq:
                        seqs[source] = event.seq
                    elif event.type != "finished":
                        self.feed.publish(source, seqs.get(source, 0), event)
        finally:
            del self._running[session.id]
        self._paused.pop(session.id, None)
        return bool(seqs)

    async def _pause(self, id: str, error: BaseException) -> None:
        lasting = isinstance(error, JournalDamaged) or (isinstance(error, ModelError) and error.kind != "transient")
        least = _LASTING_PAUSE if lasting else max(_FIRST_PAUSE, getattr(error, "retry_after", None) or 0)
        seconds = min(max(least, 2 * self._paused[id].seconds if id in self._paused else 0), _LONGEST_PAUSE)
        self._paused[id] = _Pause(seconds, monotonic() + seconds, await self._newest_mail(id))
        unexpected = None if isinstance(error, OutlastError) else error
        log.warning("Session %s failed; next try in %d s. %s", id, seconds, describe(error), exc_info=unexpected)

    # Starting and stopping

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        await self.store.summaries(limit=1)  # A store that cannot be used fails the start.
        self._slots = asyncio.Semaphore(self._turns)
        self._serving, self._stopping, self.feed.closed = True, None, asyncio.Event()
        sweep = asyncio.create_task(self._sweep()) if self.agent and not self._fleet else None
        try:
            yield
        finally:
            self.stop()
            if sweep:
                sweep.cancel()
            await asyncio.wait([task for task in (sweep, self._stopping) if task])

    def stop(self) -> None:
        """Take no more work, end the event streams, and suspend what runs."""
        self._serving = False
        self._woken.clear()
        self.feed.close()
        self._stopping = self._stopping or asyncio.create_task(self._suspend_all())

    async def _suspend_all(self) -> None:
        async def suspend(id: str, task: asyncio.Task[None]) -> None:
            with suppress(OutlastError):
                if id in self._running and await self._running[id].suspend(self._grace):
                    await asyncio.wait([task], timeout=self._grace + 2)
            task.cancel()
            await asyncio.wait([task])

        await asyncio.gather(*(suspend(id, task) for id, task in self._tasks.items()))
        self._tasks.clear()  # One that was cancelled before its first step has not removed itself.
