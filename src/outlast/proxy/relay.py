"""The client's side of the proxy: standard input and output. All but tool calls is passed on as it is."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

from outlast.guard import Guard
from outlast.proxy.calls import Calls, ProxySettings
from outlast.proxy.upstream import OWN_ID, Message, Upstream, decode, encode, field, is_own, log
from outlast.toolsets.mcp_options import MAX_MESSAGE_BYTES

_PARSE_ERROR, _INVALID_REQUEST, _INTERNAL_ERROR = -32700, -32600, -32603


class Relay:
    def __init__(
        self, guard: Guard, connect: Callable[[Callable[[bytes], None]], Upstream], settings: ProxySettings
    ) -> None:
        self._upstream = connect(self._write)
        self._calls = Calls(guard, self._upstream, settings)
        self._lines: asyncio.Queue[bytes] = asyncio.Queue()
        self._running: dict[asyncio.Task[None], Any] = {}
        """The tool calls that are under way, each with its request's id."""
        self._ids = count(1)
        self._answers: dict[str, asyncio.Future[Any]] = {}
        # A `verify` that prints must not write into the protocol.
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)

    async def run(self) -> bool:
        """Serve until the client or the server ends. False if it was the server."""
        loop, upstream = asyncio.get_running_loop(), self._upstream
        await upstream.open()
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
            await upstream.close()
        return not server_ended

    def _read(self, loop: asyncio.AbstractEventLoop) -> None:
        with open(os.dup(0), "rb") as input, suppress(RuntimeError):  # The loop may close first.
            while (line := input.readline(MAX_MESSAGE_BYTES)) and len(line) < MAX_MESSAGE_BYTES:
                loop.call_soon_threadsafe(self._lines.put_nowait, line.removesuffix(b"\n") + b"\n")
            if line:
                log.error("The MCP client sent a message of more than %d bytes.", MAX_MESSAGE_BYTES)
            loop.call_soon_threadsafe(self._lines.put_nowait, b"")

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
                await self._route(line, decode(line))

    async def _route(self, line: bytes, message: Any) -> None:
        method = field(message, "method")
        if message is None:  # A more lenient server might read it as a tool call.
            self._refuse(None, _PARSE_ERROR, "The message is not valid JSON.")
        elif isinstance(message, list) and any(field(each, "method") == "tools/call" for each in message):
            self._refuse(None, _INVALID_REQUEST, "Outlast's proxy takes no tool calls in a batch. Send each by itself.")
        elif method == "tools/call":
            if "id" in message:
                task = asyncio.create_task(self._call(message))
                self._running[task] = message["id"]
                task.add_done_callback(self._running.pop)
        elif is_own(message):
            if (answer := self._answers.get(message["id"])) and not answer.done():
                answer.set_result(message.get("result"))
        elif not (method == "notifications/cancelled" and self._cancel(field(message, "params", "requestId"))):
            if method == "initialize" and field(message, "params", "capabilities", "elicitation") is not None:
                self._calls.ask = self._ask
            await self._upstream.forward(line, message)

    def _cancel(self, id: Any) -> bool:
        tasks = [task for task, own in self._running.items() if own == id]
        for task in tasks:
            task.cancel()
        return bool(tasks)

    async def _call(self, request: Message) -> None:
        try:
            self._write(encode(await self._calls.answer(request.get("params")) | {"id": request["id"]}))
        except Exception:
            log.exception("A tool call could not be answered.")
            self._refuse(request["id"], _INTERNAL_ERROR, "Outlast's proxy failed. The call may have taken effect.")

    async def _ask(self, form: Message) -> Any:
        id = f"{OWN_ID}{next(self._ids)}"
        answer = self._answers[id] = asyncio.get_running_loop().create_future()
        self._write(encode({"id": id, "method": "elicitation/create", "params": form}))
        try:
            return await answer
        except asyncio.CancelledError:
            self._write(encode({"method": "notifications/cancelled", "params": {"requestId": id}}))
            raise
        finally:
            del self._answers[id]
