"""The two ways to reach an MCP server: the standard streams of a process, and streamable HTTP.

Both repair a message's text before the SDK parses it. The SDK refuses half an emoji, which a JavaScript server sends
when it cuts a string, and the call would then count as unanswered.
"""

import logging
import os
import re
import signal
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import anyio
import httpx2
import mcp_types as types
from anyio.abc import Process
from mcp.client.stdio import get_default_environment
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from outlast.toolsets.mcp_options import MAX_MESSAGE_BYTES

EXIT_SECONDS = 2
"""How long a process gets to exit after its input is closed, and again after SIGTERM."""
# The first two alternatives step over an escaped backslash and a whole pair, so the third is a lone surrogate.
_ESCAPES = re.compile(rb"(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..", re.IGNORECASE)

log = logging.getLogger("outlast")


@dataclass(frozen=True)
class Command:
    words: list[str] = field(repr=False)
    env: dict[str, str] = field(repr=False)
    cwd: str | None


@dataclass(frozen=True)
class HttpAddress:
    url: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)


@asynccontextmanager
async def over_stdio(command: Command, on_exit: Callable[[], None]) -> AsyncIterator[Any]:
    """Start the process, and stop it however the block ends. `on_exit` is called when its output ends."""
    # These are made first, so that nothing can fail between the start of the process and the `try`.
    received_inlet, received = anyio.create_memory_object_stream[SessionMessage | Exception]()
    to_send, to_send_outlet = anyio.create_memory_object_stream[SessionMessage]()

    async def read(output: AsyncIterable[bytes]) -> None:
        with received_inlet:
            async for line in _repaired_lines(output):
                try:
                    message = types.jsonrpc_message_adapter.validate_json(line, by_name=False)
                except ValueError:  # Many servers print a banner or a log among their messages.
                    log.debug("An MCP server printed a line that is no message: %r", line[:200])
                    continue
                # Reading goes on after the client has left, or a full pipe would keep the server from exiting.
                with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                    await received_inlet.send(SessionMessage(message))
            on_exit()

    async def write(stdin: Any) -> None:
        try:
            with to_send_outlet:
                async for each in to_send_outlet:
                    await stdin.send(each.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")
        except (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError):
            on_exit()
            received_inlet.close()
        finally:
            await stdin.aclose()  # This asks the server to exit.

    with received_inlet, received, to_send, to_send_outlet:
        with anyio.CancelScope(shield=True):
            # In a group of its own, so that its children can be stopped with it, and Ctrl-C does not reach it.
            process: Any = await anyio.open_process(
                command.words,
                env=get_default_environment() | command.env,
                cwd=command.cwd,
                stderr=None,
                start_new_session=True,
            )
        try:
            async with anyio.create_task_group() as pipes:
                pipes.start_soon(read, process.stdout)
                pipes.start_soon(write, process.stdin)
                try:
                    yield received, to_send
                finally:
                    pipes.cancel_scope.shield = True
                    received.close()
                    to_send.close()  # The writer sends what it still has, such as a cancellation, and closes the input.
                    if not await _exits(process):
                        _signal(process, signal.SIGTERM)
                        await _exits(process)
                        _signal(process, signal.SIGKILL)
                    pipes.cancel_scope.shield = False
                    pipes.cancel_scope.cancel()
        finally:
            if process.returncode is None:  # The event loop is closing, and cut the wait short.
                _signal(process, signal.SIGKILL)
            with anyio.move_on_after(EXIT_SECONDS, shield=True):
                await process.aclose()


async def _exits(process: Process) -> bool:
    # This polls, since `wait()` would also wait for any child that inherited the pipes.
    with anyio.move_on_after(EXIT_SECONDS):
        while process.returncode is None:
            await anyio.sleep(0.01)
    return process.returncode is not None


def _signal(process: Process, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


@asynccontextmanager
async def over_http(endpoint: HttpAddress, timeout: float, on_status: Callable[[int], None]) -> AsyncIterator[Any]:
    async def on_response(response: httpx2.Response) -> None:
        on_status(response.status_code)
        response.stream = _RepairedBody(httpx2.Response(200, headers=response.headers, stream=response.stream))
        response.headers.pop("content-encoding", None)
        if not response.headers.get("content-type", "").lower().startswith("text/event-stream"):
            response.headers["content-type"] = "application/json"

    # Reads have no limit of their own: each call has its deadline.
    timeouts, hooks = httpx2.Timeout(timeout, read=None), {"response": [on_response]}
    async with (
        httpx2.AsyncClient(headers=endpoint.headers, timeout=timeouts, event_hooks=hooks) as http,
        streamable_http_client(
            endpoint.url, http_client=http, max_sse_event_size=MAX_MESSAGE_BYTES, keep_open_on_network_error=True
        ) as streams,
    ):
        yield streams


class _RepairedBody(httpx2.AsyncByteStream):
    def __init__(self, original: httpx2.Response) -> None:
        self._original = original

    def __aiter__(self) -> AsyncIterator[bytes]:
        return _repaired_lines(self._original.aiter_bytes())

    async def aclose(self) -> None:
        await self._original.aclose()


async def _repaired_lines(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Each line with its ending, as valid UTF-8 with no byte order mark and no escape of a lone surrogate."""
    line = bytearray()
    async for chunk in chunks:
        for piece in chunk.splitlines(keepends=True):
            line += piece
            if len(line) > MAX_MESSAGE_BYTES:
                raise httpx2.DecodingError(f"A message is larger than {MAX_MESSAGE_BYTES:,} bytes.")
            if piece.endswith((b"\n", b"\r")):
                yield _repaired(line)
                line.clear()
    if line:
        yield _repaired(line)


def _repaired(line: bytearray) -> bytes:
    return _ESCAPES.sub(lambda found: found[1] or rb"\ufffd", line.decode("utf-8-sig", "replace").encode())
