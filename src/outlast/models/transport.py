"""Connections that belong to an event loop, and server-sent events."""

import asyncio
import importlib
from collections.abc import AsyncGenerator
from typing import Any


class Connections:
    """One loop's HTTP clients, one for each SDK. Every model shares them, and they close with the loop."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self._clients: dict[str, Any] = {}
        self._lifetime = self._live()

    @classmethod
    async def of_this_loop(cls) -> "Connections":
        loop = asyncio.get_running_loop()
        if loop not in _BY_LOOP:
            for other in list(_BY_LOOP):
                if other.is_closed():  # It was closed by hand, with no shutdown.
                    _BY_LOOP.pop(other, None)
            _BY_LOOP[loop] = cls()
            await anext(_BY_LOOP[loop]._lifetime)
        return _BY_LOOP[loop]

    def http_client(self, sdk: str) -> Any:
        """Slow the first time: call it in a thread, under `lock`."""
        if sdk not in self._clients:
            self._clients[sdk] = importlib.import_module(sdk).DefaultAsyncHttpxClient()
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


_BY_LOOP: dict[asyncio.AbstractEventLoop, Connections] = {}


class EventSplitter:
    """Turns chunks of bytes into the data of each whole event."""

    def __init__(self) -> None:
        self._rest = bytearray()
        self._data: list[bytearray] = []

    def feed(self, chunk: bytes) -> list[str]:
        self._rest += chunk
        if b"\n" not in chunk:
            return []
        *lines, self._rest = self._rest.split(b"\n")
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:].strip())
            elif not line.strip() and self._data:
                events.append(b"\n".join(self._data).decode(errors="replace"))
                self._data = []
        return events
