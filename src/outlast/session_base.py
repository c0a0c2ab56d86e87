"""How a `Session` reaches its journal: as a reader, as the writer, or by mail."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Generic

from typing_extensions import TypeVar

from outlast import events as ev
from outlast.core.ids import check_session_id
from outlast.core.text import scrub
from outlast.core.tree.pending import PendingItem
from outlast.core.values import Result
from outlast.errors import SessionBusy, UsageError
from outlast.journal import StoreLike, open_store
from outlast.messages import Attachment
from outlast.runtime import clock
from outlast.runtime.agent_run import AgentRun
from outlast.runtime.definition import AgentDefinition
from outlast.runtime.sessions import inbox, locking
from outlast.runtime.sessions.journal import Journal, Listener
from outlast.runtime.sessions.tenancy import Tenant
from outlast.runtime.sessions.tree import TreeReader, TreeWriter
from outlast.runtime.turns import commands
from outlast.service import notifications
from outlast.toolsets.outcomes import prompt_of

T = TypeVar("T")
OutputT = TypeVar("OutputT", default=str)
Prompt = str | Attachment | Sequence[str | Attachment]

_POLL_SECONDS = 0.1


class SessionBase(Generic[OutputT]):
    """The means that the public methods of `Session` share."""

    def __init__(self, id: str, store: StoreLike, agent: AgentDefinition | None, deps: Any, tenant: Tenant) -> None:
        self.id = check_session_id(id)
        self.store = open_store(store)
        self._agent, self._name, self._deps = agent, agent.name if agent else None, deps
        self._tenant = tenant
        self._idle_journals: list[Journal] = []

    async def _advance(
        self,
        prompt: Prompt | None = None,
        request_id: str | None = None,
        *,
        listener: Listener | None = None,
        takeover: int | None = None,
        in_runner: bool = False,
    ) -> Result[OutputT]:
        agent = self._needs_agent()
        content, request_id = None if prompt is None else prompt_of(prompt), checked_request_id(request_id)

        def work(tree: TreeWriter) -> Awaitable[Result[OutputT]]:
            run = AgentRun(tree, tree.root, agent, self._deps)
            return commands.resume(run) if content is None else commands.start(run, content, request_id)

        listeners, may_create = (listener,) if listener else (), content is not None
        if agent.on_waiting is None:
            return await self._write(work, listeners, may_create=may_create, takeover=takeover)
        async with notifications.around_run(self.store, self.id, agent.on_waiting, wait=not in_runner) as listen:
            return await self._write(work, (*listeners, listen), may_create=may_create, takeover=takeover)

    async def _stay(
        self,
        result: Result[OutputT],
        prompt: Prompt | None = None,
        request_id: str | None = None,
        listener: Listener | None = None,
    ) -> Result[OutputT]:
        """No lock is held between the runs, so another process may move the turn on first."""
        while result.status == "waiting" and not result.pending:
            await asyncio.sleep(_POLL_SECONDS)
            now = await self.store.summary(self.id)
            stands = now and (now.state, now.runnable, now.wake_at, now.undecided)
            due = result.wake_at is not None and result.wake_at <= clock.now()
            if due or stands != ("waiting", False, result.wake_at, len(result.unknown)):
                with suppress(SessionBusy):
                    result = await self._advance(prompt, request_id, listener=listener)
        return result

    async def _is_running(self) -> bool:
        summary = await self.store.summary(self.id)
        return summary is not None and summary.state == "running"

    def _needs_agent(self) -> AgentDefinition:
        if self._agent is None:
            raise UsageError("This needs the agent's code: get the session from agent.session(...).")
        return self._agent

    @contextmanager
    def _journal(self, above: tuple[Listener, ...] = ()) -> Iterator[Journal]:
        """Each use has a folded journal to itself, so a call from another task or thread shares no state."""
        try:
            journal = self._idle_journals.pop()
        except IndexError:
            journal = Journal(self.store, self.id)
        journal.listeners = self._agent.listeners(above) if self._agent else above
        try:
            yield journal
        finally:
            journal.listeners = ()
            self._idle_journals = [journal]

    async def _view(self, journal: Journal, may_create: bool = False) -> TreeReader:
        view = TreeReader(journal)
        await view.load()
        locking.check_root(journal, self._name, may_create, self._tenant)
        return view

    async def _write(
        self, work: Callable[[TreeWriter], Awaitable[T]], listeners: tuple[Listener, ...] = (), **how: Any
    ) -> T:
        with self._journal(listeners) as journal:
            tree = TreeWriter(journal)
            return await locking.write(tree, lambda: work(tree), agent=self._name, tenant=self._tenant, **how)

    async def _answer(self, id: str, reply: Callable[[PendingItem], ev.Decided | ev.Resolved | ev.Answered]) -> None:
        with self._journal() as journal:
            await inbox.answer(await self._view(journal), id, reply)

    async def _stop(self, mail: Callable[[int], ev.Posted], wanted: bool = True) -> bool:
        with self._journal() as journal:
            await self._view(journal)
            if not journal.state.has_ended:
                locking.check_open(journal.state)  # The turn of a moved session goes on elsewhere.
            if not wanted or not journal.state.turn or journal.state.end:
                return False
            await inbox.post(self.store, self.id, mail(journal.state.turn.seq))
            await locking.deliver_mail(journal)
            return True


def checked_request_id(request_id: str | None) -> str | None:
    if not isinstance(request_id, str | None):
        raise UsageError(f"A request id is a string, not {request_id!r}.")
    return request_id and str(scrub(request_id))
