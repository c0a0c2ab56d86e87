"""The MCP server behind the proxy. Messages stay bytes, so that what is only passed on arrives unchanged."""

import asyncio
import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from outlast.errors import OutcomeUnknown, UsageError
from outlast.toolsets.mcp_options import MAX_MESSAGE_BYTES, NotSent

Message = dict[str, Any]
OWN_ID = "outlast-"
"""Starts the id of each request that the proxy makes itself, in either direction."""
_EXIT_SECONDS = 2

log = logging.getLogger("outlast")


def decode(line: bytes) -> Any:
    """None if the line is no JSON."""
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def encode(message: Message) -> bytes:
    return json.dumps({"jsonrpc": "2.0"} | message, separators=(",", ":")).encode() + b"\n"


def field(value: Any, *path: str) -> Any:
    """What lies at this path in some JSON, or None."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def is_own(message: Any) -> bool:
    """Whether this answers a request that the proxy made."""
    id = field(message, "id")
    return isinstance(id, str) and id.startswith(OWN_ID) and "method" not in message


class Upstream(ABC):
    def __init__(self, to_client: Callable[[bytes], None]) -> None:
        self.tools: dict[str, Message] = {}
        """By name, the tools that it has listed to the client."""
        self.on_listed: Callable[[], None] = lambda: None
        self.ended = asyncio.Event()
        self._to_client = to_client
        self._ids = count(1)
        self._answers: dict[str, asyncio.Future[Message]] = {}

    @abstractmethod
    async def open(self) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def forward(self, line: bytes, message: Any) -> None:
        """Pass on a message of the client's. Any answer goes straight back to the client."""

    @abstractmethod
    async def _send(self, request: Message) -> None:
        """Send a request of the proxy's own. Raise `NotSent` only if the server cannot have got it."""

    async def call(self, params: Message) -> Message:
        """Send one `tools/call`, once, and return the server's response."""
        id = f"{OWN_ID}{next(self._ids)}"
        answer: asyncio.Future[Message] = asyncio.get_running_loop().create_future()
        self._answers[id] = answer
        try:
            await self._send({"id": id, "method": "tools/call", "params": params})
            return await answer
        except asyncio.CancelledError:
            cancel = {"method": "notifications/cancelled", "params": {"requestId": id}}
            with suppress(TimeoutError):
                await asyncio.wait_for(self.forward(encode(cancel), cancel), _EXIT_SECONDS)
            raise
        finally:
            del self._answers[id]

    def _received(self, line: bytes) -> Any:
        message = decode(line)
        if is_own(message):
            if (answer := self._answers.get(message["id"])) and not answer.done():
                answer.set_result(message)
            return message
        if isinstance(listed := field(message, "result", "tools"), list):
            self.tools |= {tool["name"]: tool for tool in listed if isinstance(field(tool, "name"), str)}
            if not field(message, "result", "nextCursor"):
                self.on_listed()
        self._to_client(line)
        return message


class StdioUpstream(Upstream):
    def __init__(self, to_client: Callable[[bytes], None], command: Sequence[str]) -> None:
        super().__init__(to_client)
        self._command = command

    async def open(self) -> None:
        pipe = asyncio.subprocess.PIPE
        try:
            self._process = await asyncio.create_subprocess_exec(
                *self._command, stdin=pipe, stdout=pipe, limit=MAX_MESSAGE_BYTES
            )
        except OSError as error:
            raise UsageError(f"Cannot start the MCP server {self._command[0]!r}: {error.strerror}.") from error
        self._reader = asyncio.create_task(self._read())

    async def _read(self) -> None:
        try:
            while self._process.stdout and (line := await self._process.stdout.readline()):
                self._received(line)
        except ValueError:
            log.error("The MCP server sent a message of more than %d bytes.", MAX_MESSAGE_BYTES)
        finally:
            self.ended.set()
            for answer in self._answers.values():
                if not answer.done():
                    answer.set_exception(OutcomeUnknown("the MCP server ended before it answered"))

    async def forward(self, line: bytes, message: Any) -> None:
        if self._process.stdin and not self.ended.is_set():
            self._process.stdin.write(line)
            with suppress(ConnectionError):  # The reader reports that the server has ended.
                await self._process.stdin.drain()

    async def _send(self, request: Message) -> None:
        if self.ended.is_set():
            raise NotSent("The MCP server has ended, so the call was not sent.")
        await self.forward(encode(request), request)

    async def close(self) -> None:
        """Closing its input asks a server to exit. One that does not gets SIGTERM, and then SIGKILL."""
        process = self._process
        for stop in (process.stdin.close if process.stdin else process.terminate, process.terminate, process.kill):
            with suppress(ProcessLookupError, TimeoutError):
                stop()
                await asyncio.wait_for(process.wait(), _EXIT_SECONDS)
                break
        await asyncio.wait([self._reader], timeout=_EXIT_SECONDS)
        self._reader.cancel()
