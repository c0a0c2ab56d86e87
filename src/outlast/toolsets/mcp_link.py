"""One connection to an MCP server, and what each way of failing proves about a call."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import anyio
import httpx2
import mcp_types as types
from mcp import Client, ClientSession, MCPError, StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from outlast.core.text import clip, describe, scrub
from outlast.errors import OutcomeUnknown, OutlastError
from outlast.toolsets.outcomes import ToolFailed

KEY_FIELD = "outlast/idempotency-key"
MAX_EVENT_BYTES = 64 * 2**20
# The client makes these up for a reply that it lost or cannot read, and a proxy does for one that it gave up on.
_NO_REAL_ANSWER = {types.PARSE_ERROR, types.INVALID_REQUEST, types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT}
_statuses: ContextVar[list[int]] = ContextVar("statuses")
"""The HTTP statuses that this task's requests got. The client reports a 401 and a 504 as the same error."""


@dataclass(frozen=True)
class Endpoint:
    url: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)


class NotSent(OutlastError):
    """The server was not reached, so nothing ran."""


class Link:
    """The client must be entered and left in one task, and cancels that task if it fails. So it gets its own."""

    def __init__(self, name: str, target: StdioServerParameters | Endpoint, patience: float) -> None:
        self.name, self._target, self._patience = name, target, patience
        self.tools: dict[str, types.Tool] = {}
        self.usable = True
        """False once the connection is lost, or a call was left unanswered on it."""
        self._calls = 0
        self._session: ClientSession | None = None
        self._problem = "it was closed"
        self._settled = asyncio.Event()
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + patience)
        self.task = asyncio.create_task(self._hold())

    async def ready(self) -> ClientSession:
        await self._settled.wait()
        if self._session is None:
            raise NotSent(f"Cannot connect to the MCP server {self.name}: {self._problem}.")
        return self._session

    def close(self) -> None:
        self.usable = False
        self._scope.cancel()

    async def _hold(self) -> None:
        statuses = _watch_statuses()
        try:
            with self._scope:
                async with Client(self._transport(), validate_tool_results=False, cache=None) as client:
                    await self._list(client.session)
                    self._session, self._scope.deadline = client.session, float("inf")
                    self._settled.set()
                    await anyio.sleep_forever()
            self._problem = f"it did not answer within {self._patience} s"
        except Exception as error:
            refusal = f" (HTTP {statuses[-1]})" if statuses and statuses[-1] >= 300 else ""
            self._problem = _said(error) + refusal
        finally:
            self.usable = False
            self._settled.set()

    async def _list(self, session: ClientSession) -> None:
        cursors: list[str | None] = [None]
        while True:
            page = await session.list_tools(params=types.PaginatedRequestParams(cursor=cursors[-1]))
            self.tools |= {tool.name: tool for tool in page.tools}
            if not page.next_cursor:
                return
            if page.next_cursor in cursors:
                raise OutlastError("its list of tools goes round in a circle")
            cursors.append(page.next_cursor)

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        if isinstance(self._target, Endpoint):
            # Reads have no limit of their own: each call has its deadline.
            timeout, hooks = httpx2.Timeout(self._patience, read=None), {"response": [_note_status]}
            async with (
                httpx2.AsyncClient(headers=self._target.headers, timeout=timeout, event_hooks=hooks) as http,
                streamable_http_client(
                    self._target.url,
                    http_client=http,
                    max_sse_event_size=MAX_EVENT_BYTES,
                    keep_open_on_network_error=True,
                ) as streams,
            ):
                yield streams
            return
        inlet, outlet = anyio.create_memory_object_stream[Any]()

        async def relay(source: Any) -> None:
            """Notice a server that dies between calls, so that the next call is not put in doubt."""
            with inlet, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in source:
                    await inlet.send(message)
            self.usable = False

        with inlet, outlet:
            # The real stderr, since one that was swapped in may have no descriptor to hand down.
            async with (
                stdio_client(self._target, sys.__stderr__ or sys.stderr) as (read, write),
                anyio.create_task_group() as tasks,
            ):
                tasks.start_soon(relay, read)
                yield outlet, write
                tasks.cancel_scope.cancel()

    async def call(self, tool: str, arguments: dict[str, Any], key: str) -> types.CallToolResult:
        """Send one request, once. `Client.call_tool` may send it again, so this goes through the session."""
        session = await self.ready()
        statuses = _watch_statuses()
        meta: Any = {KEY_FIELD: key}
        self._calls += 1
        try:
            result = await session.call_tool(tool, arguments, meta=meta, allow_input_required=True)
        except asyncio.CancelledError:
            self.usable = False
            raise
        except Exception as error:
            verdict = self._judge(error, statuses)
            self.usable &= isinstance(verdict, ToolFailed)
            raise verdict from None
        finally:
            self._calls -= 1
            if not self.usable and not self._calls:
                self.close()
        if not isinstance(result, types.CallToolResult):
            raise ToolFailed("The server stopped the call to ask for more input, which cannot be given here.")
        return result

    def _judge(self, error: Exception, statuses: list[int]) -> Exception:
        status = statuses[-1] if statuses else 200
        said = _said(error) + (f" (HTTP {status})" if status != 200 else "")
        unconnected = not statuses and isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
        if unconnected or isinstance(error, SessionNotFoundError):
            return NotSent(f"Cannot reach the MCP server {self.name}: {said}.")
        if isinstance(error, MCPError) and not isinstance(error, ConnectionClosedError):
            refused = len(statuses) == 1 and 400 <= status < 500 and status != 408
            if refused or (status == 200 and error.code not in _NO_REAL_ANSWER):
                return ToolFailed(f"The MCP server {self.name} answered with an error: {said}")
        return OutcomeUnknown(f"the MCP server {self.name} gave no answer: {said}")


def _watch_statuses() -> list[int]:
    _statuses.set([])
    return _statuses.get()


async def _note_status(response: httpx2.Response) -> None:
    if response.status_code not in (307, 308):  # The client follows these, within the origin.
        _statuses.get([]).append(response.status_code)


def _said(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(scrub(clip(str(error) if isinstance(error, MCPError | OutlastError) else describe(error), 2_000)))
