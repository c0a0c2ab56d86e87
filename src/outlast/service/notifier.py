"""Seeing to it that notifications are delivered, for a runner or a fleet's worker. It takes no turn's place."""

import asyncio
import logging
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from outlast import events as ev
from outlast.core.text import describe
from outlast.errors import UsageError
from outlast.journal import SessionQuery, Store, Summary
from outlast.runtime import clock
from outlast.runtime.definition import AgentDefinition
from outlast.service import notifications
from outlast.service.notifications import Receiver

log = logging.getLogger("outlast")

_TICK_SECONDS, _LOOK_SECONDS = 0.25, 2
_AT_ONCE = 16
_LONGEST_PAUSE = 300
_OVERLAP = timedelta(seconds=10)
"""How much older than the newest change another may be, and still not have been listed beside it."""


class Notifier:
    """Each agent's `on_waiting`, and the webhook, get what their sessions owe them, however often they fail."""

    def __init__(self, store: Store, agents: Iterable[AgentDefinition], webhook: Receiver | None = None) -> None:
        if not (webhook is None or callable(webhook)):
            raise UsageError("webhook takes a Webhook(url, secret), or another function of a Notification.")
        self._store, self._webhook = store, webhook
        self._agents = {agent.name: agent for agent in agents if (agent.on_waiting, webhook) != (None, None)}
        self._owing: dict[str, tuple[str, datetime, float]] = {}
        """By session: its agent, when to try it, and the pause that its last failure caused."""
        self._sending: set[str] = set()
        self._since: datetime | None = None
        self._last_found: set[Summary] = set()
        """Looks overlap, and this keeps a session from being read once for each."""

    def check(self, session_id: str, agent: str) -> None:
        """Deliver what the session owes, soon. One that is pausing after a failure keeps its pause."""
        if agent in self._agents:
            self._owing.setdefault(session_id, (agent, clock.now(), 0))

    def notice(self, session_id: str, agent: str, event: ev.Event) -> None:
        """Take an event of a running turn, so that a request is not kept until the turn's other calls have ended."""
        if agent in self._agents and notifications.asks_a_person(event):
            asyncio.get_running_loop().call_later(notifications.MID_RUN_SECONDS, self.check, session_id, agent)

    async def give_up(self, session_id: str, agent: str, reason: str) -> None:
        """Record that a turn was given up, for a receiver and for a schedule's next firing."""
        try:
            await notifications.give_up(self._store, session_id, reason)
        except Exception as error:  # A user's own store may raise anything.
            log.warning("Cannot record that session %s was given up: %s", session_id, error)
        self.check(session_id, agent)

    async def keep(self) -> None:
        """Go on delivering, without end."""
        if not self._agents:
            await asyncio.Event().wait()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._keep_looking())
            while True:
                now = clock.now()
                for id in [id for id, (_, due, _) in self._owing.items() if due <= now and id not in self._sending]:
                    if len(self._sending) < _AT_ONCE:
                        self._sending.add(id)
                        group.create_task(self._send(id))
                await asyncio.sleep(_TICK_SECONDS / 10 if self._sending else _TICK_SECONDS)

    async def _send(self, id: str) -> None:
        agent, _, pause = self._owing.pop(id)
        delivered = False
        try:
            receivers, journals = (self._agents[agent].on_waiting, self._webhook), self._agents[agent].recent_journals
            delivered = await notifications.deliver(self._store, id, receivers, journals)
        except Exception as error:
            log.warning("The notifications of session %s have to wait: %s", id, describe(error))
        if not delivered:
            pause = min(max(2 * pause, 1), _LONGEST_PAUSE)
            self._owing[id] = agent, clock.now() + timedelta(seconds=pause), pause
        self._sending.remove(id)

    async def _keep_looking(self) -> None:
        """Find what other processes have left owing. Each gets one look's time to deliver it by itself."""
        while True:
            began, found = asyncio.get_running_loop().time(), []
            try:
                found = [summary for summary in await self._changed() if _may_owe(summary)]
            except Exception as error:  # A user's own store may raise anything.
                log.warning("Cannot look for notifications to deliver: %s", describe(error))
            await asyncio.sleep(min(max(_LOOK_SECONDS, 9 * (asyncio.get_running_loop().time() - began)), 30))
            for summary in found:
                self.check(summary.id, summary.agent)

    async def _changed(self) -> list[Summary]:
        """At first all that are unsettled. After that, those that have been written to since the last look."""
        query = SessionQuery(agents=self._agents.keys(), unsettled=True, active_since=self._since)
        found = (await self._store.sessions(query)).sessions
        if found:  # One session with a time in the future, as after a clock was put back, must not hide later changes.
            self._since = min(found[0].updated, datetime.now(UTC)) - _OVERLAP
        known, self._last_found = self._last_found, set(found)
        return [summary for summary in found if summary not in known]


def _may_owe(summary: Summary) -> bool:
    return bool(summary.undecided) or summary.state == "failed"
