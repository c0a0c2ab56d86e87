"""The toolset's connections to an MCP server: how one is greeted, and how long it lasts."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from importlib.metadata import version
from itertools import count
from typing import Any

from outlast.core.text import describe, scrub
from outlast.errors import OutcomeUnknown
from outlast.toolsets.context import ToolContext
from outlast.toolsets.mcp.client import MCPClient, not_run
from outlast.toolsets.mcp.messages import META, METHOD_NOT_FOUND, Message, NotSent, field, request_id, result_of

DISCOVER_SECONDS = 10
UNDECLARED_LIST_SECONDS = 5
_SESSION_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
_SESSIONLESS_VERSION = "2026-07-28"
_UNSUPPORTED_VERSION = -32022


class Link:
    """One connection, held by a task of its own, since several turns may share it."""

    def __init__(self, name: str, make_client: Callable[..., MCPClient], timeout: float) -> None:
        self._client, self._timeout = make_client(name, count(1), self._on_message), timeout
        self.connected = False
        self._calls = 0
        self._spent = self._closing = self._declares_tools = False
        self._params: Message = {}
        """What each request carries."""
        self._problem = "it was closed"
        self._settled = asyncio.Event()
        # The task may outlive the turn that starts it, so it takes none of that turn's context variables.
        self.task = asyncio.create_task(self._hold(), context=Context())
        self.task.add_done_callback(lambda _: self._settled.set())

    @property
    def usable(self) -> bool:
        """False once the connection is lost, or a request was left unanswered on it."""
        return not (self._spent or self._client.ended.is_set() or self.task.done())

    def close(self) -> None:
        """Begin to close, at any stage. `task` ends when nothing is left."""
        if not self._closing:  # A second cancel would cut short the server's time to exit.
            self._spent = self._closing = True
            self.task.cancel()

    async def list_tools(self) -> dict[str, Message]:
        await self._settled.wait()
        if not self.connected:
            raise self._client.unreachable(self._problem)
        # A server that declares no tools is asked all the same, as some forget to declare them. It need not answer.
        seconds = self._timeout if self._declares_tools else min(self._timeout, UNDECLARED_LIST_SECONDS)
        async with self._in_use():
            try:
                async with asyncio.timeout(seconds):
                    response = await self._client.list_tools(self._params)
                code = field(response, "error", "code")
                if code is not None and (code == METHOD_NOT_FOUND or not self._declares_tools):
                    return {}
                return {tool["name"]: tool for tool in result_of(response)["tools"]}
            except (NotSent, OutcomeUnknown, TimeoutError) as error:
                if isinstance(error, TimeoutError) and not self._declares_tools:
                    return {}
                self._spent, problem = True, self._explain(error)
            raise self._client.unreachable(problem)

    async def call(self, tool: str, arguments: Message, context: ToolContext) -> Message:
        await self._settled.wait()
        if not self.connected:
            raise not_run(self._client.unreachable(self._problem), context)
        async with self._in_use():
            try:
                response = await self._client.call_tool(self._params | {"name": tool, "arguments": arguments}, context)
            except (asyncio.CancelledError, OutcomeUnknown):
                self._spent = True
                raise
        result: Message = scrub(result_of(response))
        if result.get("resultType", "complete") != "complete":
            raise OutcomeUnknown("the MCP server stopped the call to ask for more input, which cannot be given here")
        return result

    @asynccontextmanager
    async def _in_use(self) -> AsyncIterator[None]:
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            if self._spent and not self._calls:
                self.close()

    async def _hold(self) -> None:
        try:
            async with self._client:
                async with asyncio.timeout(self._timeout):
                    self._declares_tools = field(await self._greet(), "capabilities", "tools") is not None
                self.connected = True
                self._settled.set()
                await self._client.ended.wait()
        except Exception as error:
            self._problem = self._explain(error)

    async def _greet(self) -> Message:
        """What the server says of itself. One that does not know `server/discover` gets a session."""
        info = {"name": "outlast", "version": version("outlast")}
        if found := await self._discover(info):
            return found
        greeting = {"protocolVersion": _SESSION_VERSIONS[-1], "capabilities": {}, "clientInfo": info}
        response = await self._client.request("initialize", greeting)
        # A server that was slow to start has taken the first greeting after all.
        if field(response, "error", "code") == _UNSUPPORTED_VERSION and (found := await self._discover(info)):
            return found
        if (offered := result_of(response).get("protocolVersion")) not in _SESSION_VERSIONS:
            raise NotSent(f"it speaks an unknown version of the protocol, {offered!r:.50}")
        self._client.send({"method": "notifications/initialized"})
        return result_of(response)

    async def _discover(self, info: Message) -> Message | None:
        meta = {"protocolVersion": _SESSIONLESS_VERSION, "clientCapabilities": {}, "clientInfo": info}
        params = {"_meta": {META + key: value for key, value in meta.items()}}
        with suppress(NotSent, OutcomeUnknown, TimeoutError):
            async with asyncio.timeout(DISCOVER_SECONDS):
                found = result_of(await self._client.request("server/discover", params))
            if isinstance(versions := found.get("supportedVersions"), list) and _SESSIONLESS_VERSION in versions:
                self._params = params
                return found
        return None

    def _on_message(self, line: bytes, message: Any) -> None:
        if (id := request_id(message)) is not None:
            refusal = {"error": {"code": METHOD_NOT_FOUND, "message": "This client does not support that."}}
            self._client.send({"id": id} | ({"result": {}} if message["method"] == "ping" else refusal))

    def _explain(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"it did not answer within {self._timeout} s"
        return str(error) if isinstance(error, NotSent | OutcomeUnknown) else describe(error)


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

    async def list_tools(self) -> dict[str, Message]:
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
