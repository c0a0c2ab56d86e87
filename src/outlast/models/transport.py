"""How an adapter reaches its provider: it opens one `SdkClient` in each event loop."""

import asyncio
import codecs
import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing, suppress
from typing import Any

import msgspec

from outlast.errors import ModelError
from outlast.models.codec import Decoder
from outlast.models.wire import Json

DONE = "[DONE]"
"""The `type` of the event that stands for Chat Completions' end marker, which is not JSON."""
UNSTREAMED = "unstreamed"
"""The `type` of the event whose `body` is a reply that came as one JSON object, and not as a stream."""

_DRAIN_SECONDS = 1.0


class SdkClient(ABC):
    """An SDK's client, ready for use in one event loop."""

    host: str
    cloud: str = ""
    idle_seconds: float | None = None
    """How long a stream may send nothing but pings."""

    @abstractmethod
    def stream(self, body: bytes, decoder: Decoder) -> AsyncGenerator[list[Json], None]:
        """Send a JSON body once, and yield the reply's events as they arrive, until they end or `decoder.done`.

        Every failure is a `ModelError`.
        """

    @abstractmethod
    def secrets(self) -> Iterable[object]:
        """The credentials to remove from the text of errors."""


class Pools:
    """One event loop's HTTP clients, one for each SDK. Every model shares them, and they close with the loop."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self._clients: dict[str, Any] = {}
        self._lifetime = self._live()

    @classmethod
    async def of_this_loop(cls) -> "Pools":
        loop = asyncio.get_running_loop()
        if loop not in _BY_LOOP:
            for other in list(_BY_LOOP):
                if other.is_closed():  # It was closed by hand, with no shutdown.
                    _BY_LOOP.pop(other, None)
            _BY_LOOP[loop] = cls()
            await anext(_BY_LOOP[loop]._lifetime)
        return _BY_LOOP[loop]

    def http_client(self, sdk: str, make: Callable[[], Any]) -> Any:
        """The SDK's `httpx2.AsyncClient`, made at first use. Call it from `Adapter._open`."""
        if sdk not in self._clients:
            self._clients[sdk] = make()
        return self._clients[sdk]

    async def _live(self) -> AsyncGenerator[None, None]:
        # asyncio has no hook for a loop's end, but it closes open generators just before.
        loop = asyncio.get_running_loop()
        try:
            yield
        finally:
            del _BY_LOOP[loop]
            for client in list(self._clients.values()):
                await client.aclose()


_BY_LOOP: dict[asyncio.AbstractEventLoop, Pools] = {}


async def server_sent_events(response: Any, decoder: Decoder) -> AsyncGenerator[list[Json], None]:
    """The events of a streamed `httpx2.Response`, as one list for each chunk that arrives. It closes the response.

    The SDKs' own decoders cost more CPU, and hide both pings and `[DONE]`, which show a stalled or cut stream.
    """
    splitter = _EventSplitter()
    async with aclosing(response), aclosing(response.aiter_bytes()) as chunks:
        while not decoder.done:
            try:
                chunk = await anext(chunks, None)
            except Exception as error:
                raise broken_stream(error) from None
            yield [_event(data) for data in splitter.feed(b"\n\n" if chunk is None else chunk) if data]
            if chunk is None:
                if splitter.unframed.lstrip().startswith(b"{"):
                    body = _event(bytes(splitter.unframed))
                    yield [body if body.get("error") else {"type": UNSTREAMED, "body": body}]
                return
        with suppress(Exception):  # Only a body that was read to its end leaves the connection usable.
            async with asyncio.timeout(_DRAIN_SECONDS):
                async for _ in chunks:
                    pass


def broken_stream(error: Exception) -> ModelError:
    return ModelError(f"the reply's stream broke ({type(error).__name__}).", "transient")


def _event(data: bytes) -> Any:
    if data == b"[DONE]":
        return {"type": DONE}
    try:
        return msgspec.json.decode(data)
    except (ValueError, msgspec.MsgspecError, RecursionError):
        # msgspec is faster, but it refuses half an emoji, which servers send when they split text between events.
        with suppress(ValueError, RecursionError):
            return json.loads(data.decode(errors="replace"))
        return {"error": "an event was not JSON"}


class _EventSplitter:
    """Turns chunks of bytes into the data of each whole event."""

    def __init__(self) -> None:
        self._rest = bytearray()
        self._data: list[bytearray] = []
        self._is_stream = False
        self.unframed = bytearray()
        """All that has come, for as long as none of it was an event."""

    def feed(self, chunk: bytes) -> list[bytes]:
        self._rest += chunk
        if b"\n" not in chunk:
            return []
        *lines, self._rest = self._rest.split(b"\n")
        events = []
        for line in lines:
            if not self._is_stream:
                line = line.removeprefix(codecs.BOM_UTF8)
                self.unframed += line
            if line.startswith(b"data:"):
                self._data.append(line[5:].strip())
            elif line.startswith(b"error:"):  # Some versions of llama.cpp use a field of their own.
                self._data.append(bytearray(b'{"error":%b}' % bytes(line[6:])))
            elif not line.strip() and self._data:
                events.append(b"\n".join(self._data))
                self._data, self._is_stream = [], True
                self.unframed.clear()
        return events
