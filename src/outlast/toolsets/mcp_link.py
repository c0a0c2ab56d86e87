"""Connections to an MCP server, and what each way of failing proves about a call."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import Context, ContextVar
from typing import Any

import anyio
import httpx2
import mcp_types as types
from mcp import Client, ClientSession, MCPError
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from outlast.core.text import clip, describe, scrub
from outlast.errors import OutcomeUnknown, OutlastError
from outlast.toolsets.mcp_options import KEY_FIELD, NO_REAL_ANSWER, ErrorResult, NotSent
from outlast.toolsets.mcp_transports import Command, HttpAddress, over_http, over_stdio

CANCEL_SECONDS = 2
"""How long a connection stays open so that a cancellation can reach the server."""
UNDECLARED_LIST_SECONDS = 5
_statuses: ContextVar[list[int]] = ContextVar("statuses")
"""The HTTP statuses that this task's requests got. The SDK reports a 401 and a 504 as the same error."""


class Link:
    """One connection. The SDK's client cancels the task that entered it when it fails, so it gets a task of its own."""

    def __init__(self, name: str, target: Command | HttpAddress, timeout: float) -> None:
        self.name, self._target, self._timeout = name, target, timeout
        self.usable = True
        """False once the connection is lost, or a call was left unanswered on it."""
        self.connected = False
        self._calls = 0
        self._listed = self._abandoned_a_call = False
        self._session: ClientSession | None = None
        self._problem = "it was closed"
        self._settled, self._closing, self._idle = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + timeout)
        # The task may outlive the turn that starts it, so it takes none of that turn's context variables.
        self.task = asyncio.create_task(self._hold(), context=Context())

    def close(self) -> None:
        """Begin to close, at any stage. `task` ends when nothing is left."""
        self.usable = False
        self._closing.set()
        if not self.connected:
            self._scope.cancel()

    async def list_tools(self) -> dict[str, types.Tool]:
        session = await self._ready()
        statuses = _watch_statuses()
        try:
            with self._in_use():
                async with asyncio.timeout(self._timeout):
                    tools = await _list_tools(session)
            self._listed = True
            return tools
        except Exception as error:
            self.usable = False
            raise self._unreachable(self._explain(error, statuses)) from None
        finally:
            self._close_if_spent()

    async def call(self, tool: str, arguments: dict[str, Any], key: str) -> dict[str, Any]:
        """Send one request, once. `Client.call_tool` may send it again, so this goes through the session."""
        if not self._listed:  # The SDK learns from the list which arguments it must also send as headers.
            await self.list_tools()
        session = await self._ready()
        statuses = _watch_statuses()
        meta: Any = {KEY_FIELD: key}
        try:
            with self._in_use():
                result = await session.call_tool(tool, arguments, meta=meta, allow_input_required=True)
        except asyncio.CancelledError:
            self.usable, self._abandoned_a_call = False, True
            raise
        except Exception as error:
            verdict = self._judge(error, statuses)
            self.usable &= isinstance(verdict, ErrorResult)
            raise verdict from None
        finally:
            self._close_if_spent()
        if not isinstance(result, types.CallToolResult):
            raise ErrorResult("The server stopped the call to ask for more input, which cannot be given here.")
        sent: dict[str, Any] = result.structured_content
        return sent

    async def _ready(self) -> ClientSession:
        await self._settled.wait()
        if self._session is None or self._closing.is_set() or self.task.done():
            raise self._unreachable(self._problem)
        return self._session

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        self._calls += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._calls -= 1
            if not self._calls:
                self._idle.set()

    def _close_if_spent(self) -> None:
        if not self.usable and not self._calls:
            self.close()

    def _on_exit(self) -> None:
        """A server that dies between calls is replaced before the next one, which would otherwise be in doubt."""
        self.usable = False
        if self.connected:
            self._close_if_spent()

    async def _hold(self) -> None:
        statuses = _watch_statuses()
        transport = (
            over_http(self._target, self._timeout, _note_status)
            if isinstance(self._target, HttpAddress)
            else over_stdio(self._target, self._on_exit)
        )
        try:
            with self._scope:
                async with Client(transport, validate_tool_results=False, cache=None, middleware=[_tolerate]) as client:
                    self._session, self.connected, self._scope.deadline = client.session, True, math.inf
                    self._settled.set()
                    await self._closing.wait()
                    self._scope.deadline = anyio.current_time() + CANCEL_SECONDS
                    await self._deliver_cancellations(client.session)
            if not self._closing.is_set():
                self._problem = self._explain(TimeoutError(), statuses)
        except Exception as error:
            self._problem = self._explain(error, statuses)
        finally:
            self.usable = False
            self._settled.set()

    async def _deliver_cancellations(self, session: ClientSession) -> None:
        if self._calls:
            await self._idle.wait()
        if self._abandoned_a_call and isinstance(self._target, HttpAddress):
            # The SDK only queues a cancellation. Messages leave in order, so any answer to this shows that it has left.
            with suppress(Exception):
                await session.send_request(types.PingRequest(), types.EmptyResult)

    def _unreachable(self, problem: str) -> NotSent:
        return NotSent(f"Cannot connect to the MCP server {self.name}: {problem}.")

    def _explain(self, error: BaseException, statuses: list[int]) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, TimeoutError):
            return f"it did not answer within {self._timeout} s"
        said = str(error) if isinstance(error, MCPError | OutlastError) else describe(error)
        return str(scrub(clip(said, 2_000))) + (f" (HTTP {statuses[-1]})" if statuses and statuses[-1] >= 300 else "")

    def _judge(self, error: Exception, statuses: list[int]) -> Exception:
        status, said = statuses[-1] if statuses else 200, self._explain(error, statuses)
        unconnected = not statuses and isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
        if unconnected or isinstance(error, SessionNotFoundError):
            return self._unreachable(said)
        if isinstance(error, MCPError) and not isinstance(error, ConnectionClosedError):
            refused = len(statuses) == 1 and 400 <= status < 500 and status != 408
            if refused or (status == 200 and error.code not in NO_REAL_ANSWER):
                return ErrorResult(f"The MCP server {self.name} answered with an error: {said}")
        return OutcomeUnknown(f"the MCP server {self.name} gave no answer: {said}")


class ReconnectingLink:
    """A link that is replaced whenever it fails, for as long as someone uses it and `keep_alive` seconds more."""

    def __init__(self, make_link: Callable[[], Link], keep_alive: float) -> None:
        self._make_link, self.keep_alive = make_link, keep_alive
        self._links: list[Link] = []
        self._users = 0
        self._timer: asyncio.TimerHandle | None = None

    def link(self) -> Link:
        if not self._users:
            raise NotSent("The connection to the MCP server is closed.")
        if not self._links or not self._links[-1].usable:
            self._links = [*(link for link in self._links if not link.task.done()), self._make_link()]
        return self._links[-1]

    async def list_tools(self) -> dict[str, types.Tool]:
        link = self.link()
        if link.connected:  # It was kept from an earlier turn, and the server may have dropped it since.
            with suppress(NotSent):
                return await link.list_tools()
            link = self.link()
        return await link.list_tools()

    @asynccontextmanager
    async def used(self) -> AsyncIterator[None]:
        self._users += 1
        if self._timer:
            self._timer.cancel()
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                await self._release()

    async def _release(self) -> None:
        closing = list(self._links)
        if self.keep_alive and closing and closing[-1].usable and closing[-1].connected:
            self._timer = asyncio.get_running_loop().call_later(self.keep_alive, closing.pop().close)
        for link in closing:
            link.close()
        if closing:
            await asyncio.wait([link.task for link in closing])


async def _list_tools(session: ClientSession) -> dict[str, types.Tool]:
    # A server that declares no tools is asked all the same, as some forget to declare them. It need not answer.
    declared = bool(session.server_capabilities and session.server_capabilities.tools is not None)
    tools: dict[str, types.Tool] = {}
    cursors: list[str | None] = [None]
    while True:
        try:
            async with asyncio.timeout(None if declared else UNDECLARED_LIST_SECONDS):
                page = await session.list_tools(params=types.PaginatedRequestParams(cursor=cursors[-1]))
        except (MCPError, TimeoutError) as error:
            code = error.code if isinstance(error, MCPError) else types.METHOD_NOT_FOUND
            has_none = not tools and (code == types.METHOD_NOT_FOUND or not declared)
            if (has_none or cursors[-1] == "") and not isinstance(error, ConnectionClosedError):
                return tools
            raise
        tools |= {tool.name: tool for tool in page.tools}
        # An empty cursor is a cursor, but some servers mean by it that the list has ended. Those refuse it or go back
        # to the first page.
        if page.next_cursor is None or (page.next_cursor in cursors and "" in cursors):
            return tools
        if page.next_cursor in cursors:
            raise OutlastError("its list of tools goes round in a circle")
        cursors.append(page.next_cursor)


async def _tolerate(message: Any, call_next: Callable[[Any], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
    """Keep the SDK from refusing a whole answer because one part of it is odd."""
    result = await call_next(message)
    if message.method == "tools/call" and result.get("resultType", "complete") == "complete":
        # The SDK does not look inside structured content, so the result passes through there as it was sent.
        return {"resultType": "complete", "content": [], "structuredContent": result}
    if message.method == "tools/list":
        result["tools"] = result.get("tools") or []
        for tool in result["tools"]:
            tool["inputSchema"] = (tool.get("inputSchema") or {}) | {"type": "object"}
            tool.pop("outputSchema", None)
    return result


def _watch_statuses() -> list[int]:
    _statuses.set([])
    return _statuses.get()


def _note_status(status: int) -> None:
    if status not in (307, 308):  # The SDK follows these, within the origin.
        _statuses.get([]).append(status)
