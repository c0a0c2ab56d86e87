"""What a server adds to the library's runner: admitting messages, and passing live events to its streams."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, Any, cast

from outlast import events as ev
from outlast.agent import Agent
from outlast.errors import SessionNotFound, UsageError
from outlast.journal import Store, Summary
from outlast.runner import Runner, by_name
from outlast.runtime.sessions.journal import Journal
from outlast.runtime.sessions.recent import RecentJournals
from outlast.server.drafts import Drafts, ReplyDraft
from outlast.server.feed import Feed
from outlast.server.problems import Unavailable
from outlast.service.notifications import Receiver
from outlast.session import Session, sharing

if TYPE_CHECKING:
    from outlast.journal.postgres import PostgresStore


class ServerRunner:
    """With no agent, or with a `fleet`, it runs no turns."""

    def __init__(
        self,
        agent: Agent[Any] | Iterable[Agent[Any]] | None,
        store: Store,
        deps: Any,
        *,
        fleet: bool,
        turns: int,
        queue: int,
        grace: float,
        webhook: Receiver | None = None,
    ) -> None:
        if fleet and webhook:
            raise UsageError("A fleet's workers deliver its notifications: give the webhook to them.")
        self.agents = by_name(() if agent is None else agent)
        self.store, self.feed = store, Feed(store)
        self.deps, self._fleet, self._places = deps, fleet, turns + queue
        self._own = {} if fleet else self.agents
        # Half of the queue is kept for new messages.
        self._runner = Runner(
            self._own.values(),
            store=store,
            deps=deps,
            turns=turns,
            queue=queue // 2,
            grace=grace,
            webhook=webhook,
            on_event=self._relay,
        )
        self._serving = self._stopping = False
        self._arriving: Counter[str] = Counter()
        self._drafts: dict[str, Drafts] = {}
        """By running root."""
        self._journals_of_other_agents = RecentJournals()

    def _journals(self, summary: Summary) -> RecentJournals:
        agent = self.agents.get(summary.agent)
        return agent.recent_journals if agent else self._journals_of_other_agents

    def session(self, summary: Summary, with_agent: bool = True) -> Session[Any]:
        """To read and to decide, whichever agent it belongs to."""
        agent = self.agents.get(summary.agent) if with_agent else None
        return sharing(Session(summary.id, store=self.store, agent=agent, deps=self.deps), self._journals(summary))

    @asynccontextmanager
    async def journal(self, summary: Summary) -> AsyncIterator[Journal]:
        """Its folded journal, up to date. It is the caller's only inside the block."""
        with self._journals(summary).borrowed(self.store, summary.id) as journal:
            await journal.refresh()
            yield journal

    async def find(self, id: str) -> Summary:
        if summary := await self.store.summary(id):
            return summary
        raise SessionNotFound(f"There is no session {id}.")

    # Taking work

    def check_serving(self) -> None:
        if self._stopping:
            raise Unavailable("The server is shutting down.")
        if not self._serving:
            raise Unavailable("This app's lifespan has not been entered. Its host must do so: lifespan=app.lifespan.")

    @contextmanager
    def place_for(self, id: str) -> Iterator[None]:
        """Store a message inside this block. It refuses when the queue is full, and wakes the session afterwards."""
        self.check_serving()
        active = self._runner.active
        if self._own and id not in active and id not in self._arriving:
            taken = len(active) + sum(other not in active for other in self._arriving)
            if taken >= self._places:
                raise Unavailable(f"The queue is full: {taken} sessions run or wait. Nothing was stored. Try again.")
        self._arriving[id] += 1
        try:
            yield
            self.wake(id)
        finally:
            self._arriving -= Counter([id])

    async def cancel(self, summary: Summary, by: str | None = None) -> bool:
        """A session with an agent would undo its steps inside the request. This leaves that to whoever runs turns."""
        cancelled = await self.session(summary, with_agent=False).cancel(by=by)
        self.wake(summary.id)
        return cancelled

    async def retry(self, summary: Summary) -> None:
        if summary.parent or summary.agent not in self.agents:
            raise UsageError(f"This server does not run the turns of session {summary.id}.")
        self.check_serving()
        if self._fleet:
            await cast("PostgresStore", self.store).wake(summary.id)
        self.wake(summary.id)

    def wake(self, id: str) -> None:
        if self._own:
            self._runner.wake(id)

    def _relay(self, root_id: str, event: ev.Event) -> None:
        """Streams read stored events from the store. A live one is passed on with the `seq` that it follows."""
        source, drafts = event.origin or root_id, self._drafts.get(root_id) or Drafts()
        self._drafts[root_id] = drafts
        drafts.add(source, event)
        if isinstance(event, ev.Finished) or (isinstance(event, ev.InFlightEnd) and source == root_id):
            del self._drafts[root_id]
        elif not event.seq:
            self.feed.publish(source, drafts.seqs.get(source, 0), event)

    def draft(self, root_id: str, session_id: str, since: int) -> ReplyDraft | None:
        """The reply that a session's model is writing, if this process runs it and it began after the event `since`."""
        return self._drafts[root_id].of(session_id, since) if root_id in self._drafts else None

    # Starting and stopping

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        async with self._runner:
            self._serving, self._stopping, self.feed.closed = True, False, asyncio.Event()
            try:
                yield
            finally:
                self.stop()

    def stop(self) -> None:
        """Take no more work, end the event streams, and suspend what runs."""
        self._serving, self._stopping = False, True
        self.feed.close()
        self._runner.stop()
