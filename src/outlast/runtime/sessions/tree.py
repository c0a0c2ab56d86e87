"""A root session and its running children, under the one lock that guards them all."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from outlast import events as ev
from outlast.core.family import Family
from outlast.core.state import CallState
from outlast.core.text import clip
from outlast.errors import JournalDamaged
from outlast.journal import Writer, codec
from outlast.runtime.jobs import Bell
from outlast.runtime.sessions.journal import Journal

MAIL_SECONDS = 0.2


class View:
    """The tree as any reader may see it."""

    def __init__(self, root: Journal) -> None:
        self.root = root
        self.family = Family(root.state)
        self.children: dict[str, Journal] = {}
        self.unreadable: dict[str, str] = {}
        """Why, for each child whose journal is missing or damaged."""

    async def load(self) -> None:
        await self.root.refresh()
        self.family, self.children = Family(self.root.state), {}
        for _, call in self.family.open_calls():  # It descends into each child as that is added.
            if call.child:
                await self.load_child(call.child.agent_id)

    async def load_child(self, agent_id: str) -> Journal | None:
        child = Journal(self.root.store, agent_id, self.root)
        try:
            await child.refresh()
        except JournalDamaged as error:
            self.unreadable[agent_id] = str(error)
            return None
        if not child.state.seq:
            self.unreadable[agent_id] = f"{child.store.locate(agent_id)} is missing."
            return None
        self.adopt(child)
        return child

    def adopt(self, child: Journal) -> None:
        self.children[child.id], self.family.children[child.id] = child, child.state
        self.unreadable.pop(child.id, None)

    def journal(self, session_id: str) -> Journal:
        return self.children.get(session_id, self.root)


class Tree(View):
    """The tree as its writer holds it. The runtime's tasks are never cancelled: they are woken, and look at `halt`."""

    writer: Writer

    def __init__(self, root: Journal) -> None:
        super().__init__(root)
        self.halt: ev.RestReason | None = None
        """Why everything is to be interrupted, leaving the turn resumable."""
        self.failure: BaseException | None = None
        self.answers = 0
        """Grows whenever a waiting call may have been freed."""
        self._sleepers: dict[Bell, None] = {}  # Ordered, so that a run can be repeated.
        self._reading = asyncio.Lock()
        self._graces: list[asyncio.TimerHandle] = []

    async def open(self, writer: Writer) -> None:
        self.writer = writer
        await self.load()
        for journal in (self.root, *self.children.values()):
            await journal.open(writer)

    async def close(self) -> None:
        self._end_graces()
        for journal in (*self.children.values(), self.root):
            await journal.close()

    def _end_graces(self) -> None:
        while self._graces:
            self._graces.pop().cancel()

    async def drop_child(self, call: CallState) -> None:
        if call.child and (child := self.children.pop(call.child.agent_id, None)):
            del self.family.children[child.id]
            await child.close()

    # Waiting and waking

    def interrupt(self, reason: ev.RestReason) -> None:
        self.halt = self.halt or reason
        self.wake()

    def fail(self, error: BaseException) -> None:
        self.failure = self.failure or error
        self.interrupt("failed")

    def wake(self) -> None:
        for bell in self._sleepers:
            bell.ring()

    async def sleep(self, bell: Bell, deadline: float | None = None) -> None:
        """Return when the bell rings, on `wake`, or at a time on the loop's clock."""
        timer = None if deadline is None else asyncio.get_running_loop().call_at(deadline, bell.ring)
        self._sleepers[bell] = None
        try:
            await bell.sleep()
        finally:
            del self._sleepers[bell]
            if timer:
                timer.cancel()

    # Stretches

    def leave(self, journal: Journal, reason: ev.RestReason, detail: str | None = None) -> None:
        """Record how the session stands. `reason` counts only if its turn is open and waits for nobody."""
        state = journal.state
        if not state.turn:
            end = state.last and state.last.receipt.end
            reason, detail = (end.status, end.reason) if end else ("idle", None)
        elif self.family.waiting(state):
            reason, detail = "waiting", None
        undecided = len(self.family.undecided()) if journal is self.root else 0
        journal.record(ev.InFlightEnd(reason, self.family.runnable(state), undecided, detail and clip(detail, 400)))

    @asynccontextmanager
    async def errand(self, journal: Journal, context: str) -> AsyncIterator[None]:
        """Write without running the turn. One that had crashed still shows as crashed afterwards."""
        rest = journal.state.rest
        if rest:
            journal.record(ev.InFlightStart(context))
        yield
        if journal is self.root:
            self._end_graces()  # A suspend that was meant for an earlier writer.
        if rest:
            self.leave(journal, rest.reason if rest.runnable or rest.reason == "waiting" else "suspended", rest.detail)
        elif not journal.state.turn:
            self.leave(journal, "idle")
        await journal.sync()

    # Mail

    def admit(self, mail: ev.Posted) -> None:
        """Record it in the root, unless its moment has passed."""
        if (event := self.family.admit(mail)) is None:
            return
        self.root.record(event)
        if isinstance(event, ev.SuspendRequested):
            self._graces.append(asyncio.get_running_loop().call_later(event.grace, self.interrupt, "suspended"))
        if not isinstance(event, ev.MessageQueued):
            self.answers += 1
            self.wake()

    async def read_mail(self) -> None:
        async with self._reading:
            if not self.writer.has_mail():
                return
            items = await self.root.store.inbox(self.root.id)
            if self.root.state.rest:
                return  # Between stretches, it is left for the look that follows the release.
            for mail in [codec.decode_mail(item, self.root.id) for item in items]:
                self.admit(mail)
            await self.root.sync()
            await self.writer.clear_mail(items)  # Even of none: that is how an idle writer learns it was displaced.

    @asynccontextmanager
    async def watching_mail(self) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        reader: asyncio.Task[None] | None = None
        timer: asyncio.TimerHandle

        async def read() -> None:
            try:
                await self.read_mail()
            except Exception as error:
                self.fail(error)

        def look() -> None:
            nonlocal timer, reader
            timer = loop.call_later(MAIL_SECONDS, look)
            if (not reader or reader.done()) and self.writer.has_mail():
                reader = loop.create_task(read())

        timer = loop.call_later(MAIL_SECONDS, look)
        try:
            yield
        finally:
            timer.cancel()
            if reader:
                await reader
