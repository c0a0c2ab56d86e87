"""`Runner`: it resumes whatever is runnable or due in a store."""

import asyncio
import contextvars
import logging
import math
from collections.abc import Callable, Collection, Coroutine, Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Self, cast

from outlast import events as ev
from outlast.agent import Agent
from outlast.core.text import describe
from outlast.errors import JournalTooNew, OutlastError, SessionBusy, UsageError
from outlast.journal import SessionQuery, StoreLike, Summary, codec, open_store
from outlast.journal.ready import watch_ready
from outlast.runtime import clock
from outlast.service.duties import Duties
from outlast.service.notifications import Receiver
from outlast.service.retry_rules import Failures, reason_of
from outlast.session import GRACE_SECONDS, Session, take_over

log = logging.getLogger("outlast")


@dataclass
class _Backoff:
    """A session that is left alone after a failure."""

    failures: Failures
    until: datetime
    mail: int
    """The `seq` of the newest message, decision or cancel before the failure."""
    checked: datetime | None = None
    """The journal's `updated` when it was last read for newer mail."""


class Runner:
    """Inside `async with Runner(agent, store=...):`, the agent's sessions go on by themselves.

    It resumes a session that has crashed, has a new message or answer, or has reached the end of a sleep, and it fires
    the agent's schedules. Any number of runners may share a store. Leaving the block suspends the running turns.

    Each turn starts with a copy of the context variables that were set when the block was entered. A notification that
    fails is tried again after pauses that double up to 5 minutes. `on_event` must be quick, and not async.

    Args:
        agent: One agent, or several with different names. Sessions of other agents are left alone.
        deps: What tools get as `ctx.deps`.
        turns: How many sessions run at once.
        queue: How many more it takes from the store to wait for a free place.
        grace: The seconds that running tools get when it stops.
        webhook: A `Webhook`. It gets the same notifications as each agent's `on_waiting` function.
        on_event: Called with a root session's id and each event of its tree, as `Session.stream` gives them.
    """

    def __init__(
        self,
        agent: Agent[Any] | Iterable[Agent[Any]],
        *,
        store: StoreLike = None,
        deps: Any = None,
        turns: int = 64,
        queue: int = 500,
        grace: float = GRACE_SECONDS,
        webhook: Receiver | None = None,
        on_event: Callable[[str, ev.Event], object] | None = None,
    ) -> None:
        if not (turns >= 1 and queue >= 0 and 0 <= grace < math.inf):
            raise UsageError("turns must be at least 1, and queue and grace at least 0.")
        self._agents, self.store = by_name(agent), open_store(store)
        self._turns, self._queue, self._grace, self._on_event = turns, queue, grace, on_event
        self._webhook = webhook
        self._context: contextvars.Context | None = None
        """The context variables with which it was entered. None while it takes no work."""
        self._watchers: list[asyncio.Task[None]] = []
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._running: dict[str, Session[Any]] = {}
        self._woken: set[str] = set()
        self._paused: dict[str, _Backoff] = {}
        self._stopping: asyncio.Task[None] | None = None
        self._deps = deps

    @property
    def active(self) -> Collection[str]:
        """The ids of the sessions that run, or wait for a free place."""
        return self._tasks.keys()

    def wake(self, session_id: str) -> None:
        """Look at a session at once, even if it is pausing after a failure. Call it from the runner's event loop.

        It is never needed: a runner finds all work by itself, a quarter of a second later at most.
        """
        if self._context is not None:
            self._woken.add(session_id)
            if session_id not in self._tasks:
                self._tasks[session_id] = self._spawn(self._attend(session_id))

    def stop(self) -> None:
        """Take no more work, and begin to suspend what runs. Leaving the block does this, and waits for it."""
        self._context = None
        self._woken.clear()
        self._stopping = self._stopping or asyncio.create_task(self._suspend_all())

    async def __aenter__(self) -> Self:
        if self._context is not None or (self._stopping and not self._stopping.done()):
            raise UsageError("This runner is already running.")
        await self.store.sessions(SessionQuery(limit=1))  # A store that cannot be used fails the start.
        duties = Duties(self.store, self._agents.values(), self._webhook)
        self._notifier = duties.notifier
        await duties.begin()
        self._slots = asyncio.Semaphore(self._turns)
        self._context, self._stopping = contextvars.copy_context(), None
        self._watchers = [self._spawn(loop) for loop in (self._watch(), *duties.loops())] if self._agents else []
        return self

    async def __aexit__(self, *_: object) -> None:
        self.stop()
        await asyncio.shield(cast(asyncio.Task[None], self._stopping))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """A turn must not see the context variables of whoever woke it, such as an approver's credentials."""
        return asyncio.create_task(work, context=cast(contextvars.Context, self._context).copy())

    # Finding work

    async def _watch(self) -> None:
        only = next(iter(self._agents)) if len(self._agents) == 1 else None
        while True:
            try:
                async with aclosing(watch_ready(self.store, only, lambda: clock.now())) as lists:
                    async for summaries in lists:
                        await self._take(summaries)
            except Exception as error:  # A user's own store may raise anything, and the runner must outlive that.
                log.warning("Cannot look for runnable sessions: %s", describe(error))
                await asyncio.sleep(2)

    async def _take(self, ready: list[Summary]) -> None:
        for id in self._paused.keys() - {summary.id for summary in ready} - self._tasks.keys():
            summary = await self.store.summary(id)
            if not summary or not (summary.state == "running" or self._is_due(summary)):
                self._paused.pop(id, None)
        for summary in ready:
            if len(self._tasks) >= self._turns + self._queue:
                return
            if summary.id not in self._tasks and self._is_due(summary) and not await self._is_pausing(summary):
                self.wake(summary.id)

    def _is_due(self, summary: Summary) -> bool:
        """A guard's scope belongs to no agent. A session that is deleted, damaged or too new is never ready."""
        return summary.agent in self._agents and not summary.parent and summary.is_ready(clock.now())

    async def _is_pausing(self, summary: Summary) -> bool:
        """Mail ends a pause. Other writes do not, or two runners would answer each other's failures for ever."""
        pause = self._paused.get(summary.id)
        if not pause or pause.until <= clock.now():
            return False
        if pause.checked == summary.updated:
            return True
        pause.checked = summary.updated
        return await self._newest_mail(summary.id) <= pause.mail

    async def _newest_mail(self, id: str) -> int:
        seq = 0
        with suppress(Exception):  # Whatever a user's own store raises, the failed session must still pause.
            async for event in codec.scan(self.store, id, attachments=False):
                if isinstance(event, ev.Mail) and event.item and not isinstance(event, ev.Notified | ev.GaveUp):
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
        agent = ""
        try:
            if (summary := await self.store.summary(id)) and self._is_due(summary):
                await self._run(id, agent := summary.agent)
        except SessionBusy:
            pass  # If that writer leaves work, the store will list it.
        except (Exception, BaseExceptionGroup) as error:
            await self._pause(id, agent, error)

    async def _run(self, id: str, agent: str) -> None:
        recorded = False

        def listen(event: ev.Event) -> None:
            nonlocal recorded
            recorded = recorded or bool(event.seq)
            self._notifier.notice(id, agent, event)
            self._publish(id, event)

        self._running[id] = self._agents[agent].session(id, store=self.store, deps=self._deps)
        try:
            result = await take_over(self._running[id], None, listen)
        finally:
            del self._running[id]
        self._paused.pop(id, None)
        self._publish(id, ev.Finished(result))
        if result.pending or result.unknown:
            self._notifier.check(id, agent)
        if recorded:
            self.wake(id)  # A message or an answer may have arrived just as the run ended.

    def _publish(self, id: str, event: ev.Event) -> None:
        try:
            if self._on_event:
                self._on_event(id, event)
        except Exception:
            log.exception("on_event raised for %s", event.type)

    async def _pause(self, id: str, agent: str, error: BaseException) -> None:
        failures = (self._paused[id].failures if id in self._paused else Failures()).after(error)
        mail = await self._newest_mail(id)
        self._paused[id] = _Backoff(failures, clock.now() + timedelta(seconds=failures.pause), mail)
        how = "is given up for now" if failures.given_up else "failed"
        how = "is left to a newer Outlast" if isinstance(error, JournalTooNew) else how
        bug = None if isinstance(error, OutlastError) else error
        log.warning("Session %s %s; next try in %d s. %s", id, how, failures.pause, describe(error), exc_info=bug)
        if failures.given_up:
            await self._notifier.give_up(id, agent, reason_of(error))

    async def _suspend_all(self) -> None:
        async def end(task: asyncio.Task[None], id: str = "") -> None:
            with suppress(OutlastError):
                if id in self._running and await self._running[id].suspend(self._grace):
                    await asyncio.wait([task], timeout=self._grace + 2)
            task.cancel()
            await asyncio.wait([task])

        await asyncio.gather(*map(end, self._watchers), *(end(task, id) for id, task in self._tasks.items()))
        self._tasks.clear()  # A task that was cancelled before its first step has not removed itself.


def by_name(given: Agent[Any] | Iterable[Agent[Any]]) -> dict[str, Agent[Any]]:
    """One agent or several, by the names that their sessions record."""
    agents: dict[str, Agent[Any]] = {}
    for agent in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        if not isinstance(agent, Agent):
            raise UsageError(f"Expected an Agent or a list of them, not a {type(agent).__name__}.")
        if agents.setdefault(agent.name, agent) is not agent:
            raise UsageError(f"Two agents are named {agent.name!r}, so their sessions could not be told apart.")
    return agents
