"""Handing turns to the fleet. It takes only PostgreSQL: a write leaves a row in the outbox, which workers relay."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Generic

from outlast.agent import Agent
from outlast.core.text import scrub
from outlast.core.values import Result
from outlast.errors import OutlastError, SessionBusy, UsageError
from outlast.journal import StoreLike, open_store
from outlast.journal.postgres import PostgresStore
from outlast.runtime import clock
from outlast.runtime.sessions import locking
from outlast.runtime.sessions.journal import Journal
from outlast.runtime.sessions.tree import TreeReader, TreeWriter
from outlast.runtime.turns import commands
from outlast.session import OutputT, Prompt

_POLL_SECONDS = 0.25


class GivenUp(OutlastError):
    """The fleet has stopped trying a session, for a cause that no retry mends. Its turn stays resumable."""


def shared_store(store: StoreLike) -> PostgresStore:
    if not isinstance(opened := open_store(store), PostgresStore):
        raise UsageError("A fleet shares its journals through PostgreSQL: give a postgresql:// URL as the store.")
    return opened


class Fleet(Generic[OutputT]):
    """The workers of one agent, as a sender sees them. Decide, steer and cancel through `agent.session(...)`."""

    def __init__(self, agent: Agent[OutputT], *, store: StoreLike = None) -> None:
        self.agent, self.store = agent, shared_store(store)

    async def run(
        self,
        prompt: Prompt,
        *,
        session: str,
        request_id: str | None = None,
        context: Mapping[str, Any] | None = None,
        wait: bool = True,
    ) -> Result[OutputT]:
        """`submit`, then `result`. With a `request_id`, a caller that died may simply call again."""
        request_id = await self.submit(prompt, session=session, request_id=request_id, context=context)
        return await self.result(session, request_id, wait=wait)

    async def submit(
        self, prompt: Prompt, *, session: str, request_id: str | None = None, context: Mapping[str, Any] | None = None
    ) -> str:
        """Store the prompt durably, and return its request id. A turn that is open gets it as a message.

        A new session records the `context`, and an existing one must have the same.
        """
        request_id = clock.token() if request_id is None else request_id
        await self.agent.session(session, store=self.store, context=context).send(prompt, request_id)
        with suppress(SessionBusy):
            await self._claim(session)
        if await self.store.given_up(session):
            await self.store.wake(session)
        return request_id

    async def resume(self, session: str) -> None:
        """Have a worker look at a session: one that the fleet gave up on, or that crashed outside the fleet."""
        await self._claim(session)
        journal = Journal(self.store, session)
        await journal.refresh()
        locking.check_open(locking.check_root(journal, self.agent.name))
        await self.store.wake(session)

    async def result(self, session: str, request_id: str | None = None, *, wait: bool = True) -> Result[OutputT]:
        """Wait until the request's turn has ended or waits for a person. With no request, until nothing is left to run.

        With `wait=False` it also returns when the turn waits only for a timer, a signal or a callback.

        Raises `GivenUp`. It sets no time limit, and cancelling it leaves the turn alone.
        """
        tree = TreeReader(Journal(self.store, self.agent.session(session, store=self.store).id))
        request_id = request_id and str(scrub(request_id))
        pause = _POLL_SECONDS / 10
        while True:
            mail = await self.store.inbox(session)  # First, so that an item on its way to the journal is not missed.
            await tree.root.refresh()
            if mail and not tree.root.state.seq:
                with suppress(SessionBusy):
                    await self._claim(session)
                continue
            state = locking.check_root(tree.root, self.agent.name)
            record = None if request_id is None else state.turn_of(request_id)
            if record and record.end:
                await tree.load()
                return await commands.read_result(tree, self.agent, record)
            locking.check_open(state)
            if not mail and request_id is not None and request_id not in state.inputs.requests:
                raise UsageError(f"Session {session} has no request {request_id!r}.")
            closing = state.runs.last_stop
            due = closing and (closing.runnable or (closing.wake_at and closing.wake_at <= clock.now()))
            if closing and not mail and not due:
                seq = state.seq
                await tree.load()
                await tree.root.refresh()  # If the root has not grown, no child has either.
                if tree.root.state.seq != seq:
                    continue
                result = await commands.read_result(tree, self.agent)
                if not wait or result.status != "waiting" or result.pending:
                    return result
            if why := await self.store.given_up(session):
                raise GivenUp(f"The fleet has given up on session {session}: {why}")
            if not closing or mail or closing.reason == "failed":
                # Following a running turn would slow each of its steps, and what follows a failure may append nothing.
                await asyncio.sleep(pause := min(pause * 1.5, _POLL_SECONDS))
            else:
                await self.store.wait(session, tree.root.size)

    async def _claim(self, session: str) -> None:
        """Give mail that has no session one of this agent. Raises `SessionBusy` if its maker is still at it."""
        if (summary := await self.store.summary(session)) and not summary.agent and summary.state != "damaged":
            tree = TreeWriter(Journal(self.store, session))
            await locking.write(tree, tree.root.sync, agent=self.agent.name)
