"""Following a session. Stored events are read from the store at each reader's own pace, so no turn waits for one."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing

from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from outlast import events as ev
from outlast.errors import JournalDamaged
from outlast.journal import Store, codec

LIVE_BACKLOG = 2000
"""How many live events a reader may fall behind before it loses the oldest."""


class _Subscriber:
    """Puts a session's live events in their places among the stored ones."""

    def __init__(self, store: Store, session_id: str, start: codec.Place) -> None:
        self.follower = codec.Follower(store, session_id, start)
        self.seq, self._replied = start.seq - 1, 0
        self.ended = False
        self.live: deque[tuple[int, ev.Event]] = deque(maxlen=LIVE_BACKLOG)
        """Each with the `seq` that it follows."""
        self.wakeup = asyncio.Event()

    async def read(self) -> AsyncIterator[list[ev.Event]]:
        async for _chunk, events in self.follower.read():
            batch: list[ev.Event] = []
            try:
                for _, event in events:
                    batch += (*self.due(), event)
                    self.seq, self.ended = event.seq, isinstance(event, ev.SessionEnd)
                    self._replied = event.seq if isinstance(event, ev.Replied) else self._replied
            except JournalDamaged:
                yield batch
                raise
            yield batch

    def due(self) -> Iterator[ev.Event]:
        """The live events whose place has come. Those of a reply that has already been given are dropped."""
        while self.live and self.live[0][0] <= self.seq:
            after, event = self.live.popleft()
            if after >= self._replied:
                yield event


class Feed:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._readers: dict[str, set[_Subscriber]] = {}
        self.closed = asyncio.Event()

    def publish(self, session_id: str, after: int, event: ev.Event) -> None:
        for reader in self._readers.get(session_id, ()):
            reader.live.append((after, event))
            reader.wakeup.set()

    def close(self) -> None:
        self.closed.set()
        for readers in self._readers.values():
            for reader in readers:
                reader.wakeup.set()

    async def _growth(self, session_id: str, size: int) -> None:
        # With many readers, each takes larger batches, so that together they cost the turns little.
        await asyncio.sleep(min(0.002 * len(self._readers), 0.3))
        await self._store.wait(session_id, size)

    async def follow(
        self, session_id: str, idle: float, start: codec.Place = codec.FIRST_LINE
    ) -> AsyncGenerator[list[ev.Event]]:
        """Batches of stored and live events, in order, until the session or the server ends.

        An empty batch comes when the reader first catches up, and after each `idle` seconds with no such batch.
        """
        reader, loop = _Subscriber(self._store, session_id, start), asyncio.get_running_loop()
        self._readers.setdefault(session_id, set()).add(reader)
        grown: asyncio.Task[None] | None = None
        timer: asyncio.TimerHandle | None = None
        tick = 0.0
        try:
            while not self.closed.is_set():
                reader.wakeup.clear()
                if grown and grown.done():
                    grown = grown.result()
                if not grown or (reader.live and reader.live[-1][0] > reader.seq):
                    async for batch in reader.read():
                        if batch:
                            yield batch
                        if self.closed.is_set():
                            return
                if batch := list(reader.due()):
                    yield batch
                if loop.time() >= tick or reader.ended:
                    tick, timer = loop.time() + idle - 0.01, loop.call_later(idle, reader.wakeup.set)
                    yield []
                if reader.ended:
                    return
                if not grown:
                    grown = asyncio.create_task(self._growth(session_id, reader.follower.offset))
                    grown.add_done_callback(lambda _: reader.wakeup.set())
                await reader.wakeup.wait()
        finally:
            for waiting in (grown, timer):
                if waiting:
                    waiting.cancel()
            self._readers[session_id].remove(reader)
            if not self._readers[session_id]:
                del self._readers[session_id]


class FeedResponse(StreamingResponse):
    """A response that closes its generator as soon as the client has gone, or soon after the feed closes."""

    def __init__(self, feed: Feed, content: AsyncGenerator[bytes]) -> None:
        super().__init__(content, media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})
        self._feed, self._content = feed, content

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Not Starlette's own way, which cancels each later await too, and so would cut a store's cleanup short.
        async def write() -> None:
            async with aclosing(self._content):
                await self.stream_response(send)

        async def give_up() -> None:
            await self._feed.closed.wait()
            await asyncio.sleep(2)  # Only a client that has stopped reading takes this long.

        tasks = [asyncio.create_task(work) for work in (write(), self.listen_for_disconnect(receive), give_up())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        for task in done:
            if not isinstance(task.exception(), OSError):  # How some servers say that the client has gone.
                task.result()
