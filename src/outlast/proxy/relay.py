"""The client's side of the proxy: standard input and output. All that is not about tools is passed on as it is."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

from outlast.guard import Guard
from outlast.proxy.calls import Calls, ProxySettings
from outlast.toolsets.mcp.client import MCPClient
from outlast.toolsets.mcp.messages import (
    INTERNAL_ERROR,
    INVALID_REQUEST,
    MAX_MESSAGE_BYTES,
    PARSE_ERROR,
    Message,
    decode,
    encode,
    field,
)

_OWN_ID = "outlast-"
"""Starts the id of each request that the proxy makes itself, in either direction."""

log = logging.getLogger("outlast")


class Relay:
    def __init__(self, guard: Guard, name: str, make_client: Callable[..., MCPClient], settings: ProxySettings) -> None:
        self._ids = (f"{_OWN_ID}{number}" for number in count(1))
        self._upstream = make_client(name, self._ids, self._from_server)
        self._calls = Calls(guard, self._upstream, settings)
        self._lines: asyncio.Queue[bytes] = asyncio.Queue()
        self._running: dict[asyncio.Task[None], Any] = {}
        """The requests about tools that are under way, each with its id."""
        self._answers: dict[str, asyncio.Future[Any]] = {}
        # A `verify` that prints must not write into the protocol.
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)

    async def run(self) -> bool:
        """Serve until the client or the server ends. False if it was the server."""
        async with self._upstream:
            return await self._relay()

    async def _relay(self) -> bool:
        loop, upstream = asyncio.get_running_loop(), self._upstream
        threading.Thread(target=self._read, args=(loop,), name="outlast-stdin", daemon=True).start()
        serving, ended = asyncio.create_task(self._serve()), asyncio.create_task(upstream.ended.wait())
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, serving.cancel)
        try:
            await asyncio.wait([serving, ended], return_when=asyncio.FIRST_COMPLETED)
            server_ended = ended.done()
            if server_ended and self._running:
                await asyncio.wait(self._running, timeout=5)  # They record their doubts and tell the client.
            if serving.done() and not serving.cancelled():
                serving.result()
        finally:
            # Nobody will read these calls' results, so each is left in doubt, which holds a repeat.
            for task in (tasks := [serving, ended, *self._running]):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        return not server_ended

    def _read(self, loop: asyncio.AbstractEventLoop) -> None:
        with open(os.dup(0), "rb") as input, suppress(RuntimeError):  # The loop may close first.
            while (line := input.readline(MAX_MESSAGE_BYTES)) and len(line) < MAX_MESSAGE_BYTES:
                loop.call_soon_threadsafe(self._lines.put_nowait, line.removesuffix(b"\n") + b"\n")
            if line:
                log.error("The MCP client sent a message of more than %d bytes.", MAX_MESSAGE_BYTES)
            loop.call_soon_threadsafe(self._lines.put_nowait, b"")

    def _from_server(self, line: bytes, message: Any) -> None:
        if not _is_own(message):  # That would be the late answer to a call that was given up.
            self._write(line)

    def _write(self, line: bytes) -> None:
        try:
            self._output.write(line)
            self._output.flush()
        except OSError:
            self._lines.put_nowait(b"")

    def _refuse(self, id: Any, code: int, text: str) -> None:
        self._write(encode({"id": id, "error": {"code": code, "message": text}}))

    async def _serve(self) -> None:
        while line := await self._lines.get():
            if line.strip():
                self._route(line, decode(line, errors="strict"))

    def _route(self, line: bytes, message: Any) -> None:
        method = field(message, "method")
        if message is None:  # A more lenient server might read it as a tool call.
            self._refuse(None, PARSE_ERROR, "The message is not valid JSON.")
        elif isinstance(message, list) and any(field(each, "method") == "tools/call" for each in message):
            self._refuse(None, INVALID_REQUEST, "Outlast's proxy takes no tool calls in a batch. Send each by itself.")
        elif method in ("tools/call", "tools/list"):
            if "id" in message:
                task = asyncio.create_task(self._answer(message))
                self._running[task] = message["id"]
                task.add_done_callback(self._running.pop)
        elif _is_own(message):
            if (answer := self._answers.get(message["id"])) and not answer.done():
                answer.set_result(message.get("result"))
        elif not (method == "notifications/cancelled" and self._cancel(field(message, "params", "requestId"))):
            if method == "initialize" and field(message, "params", "capabilities", "elicitation") is not None:
                self._calls.ask = self._ask
            self._upstream.send(message, line)

    def _cancel(self, id: Any) -> bool:
        tasks = [task for task, own in self._running.items() if own == id]
        for task in tasks:
            task.cancel()
        return bool(tasks)

    async def _answer(self, request: Message) -> None:
        answer = self._calls.call_tool if request["method"] == "tools/call" else self._calls.list_tools
        try:
            self._write(encode(await answer(request.get("params")) | {"id": request["id"]}))
        except Exception:
            log.exception("A tool call could not be answered.")
            self._refuse(request["id"], INTERNAL_ERROR, "Outlast's proxy failed. The call may have taken effect.")

    async def _ask(self, form: Message) -> Any:
        id = next(self._ids)
        answer = self._answers[id] = asyncio.get_running_loop().create_future()
        self._write(encode({"id": id, "method": "elicitation/create", "params": form}))
        try:
            return await answer
        except asyncio.CancelledError:
            self._write(encode({"method": "notifications/cancelled", "params": {"requestId": id}}))
            raise
        finally:
            del self._answers[id]


def _is_own(message: Any) -> bool:
    """Whether this answers a request that the proxy made."""
    id = field(message, "id")
    return isinstance(id, str) and id.startswith(_OWN_ID) and "method" not in message
