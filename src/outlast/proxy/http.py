"""A server that speaks streamable HTTP, with a session (up to 2025-11-25) or without one (from 2026-07-28)."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import httpx2

from outlast.core.text import describe
from outlast.errors import MissingExtra, OutcomeUnknown
from outlast.proxy.upstream import Message, Upstream, decode, encode, field, log
from outlast.toolsets.mcp_options import MAX_MESSAGE_BYTES, NotSent

try:
    from mcp.shared import inbound
except ImportError as error:
    raise MissingExtra("mcp") from error

VERSION_FIELD = "io.modelcontextprotocol/protocolVersion"
_SESSION_HEADER = "mcp-session-id"
_CONNECT_SECONDS = 30
_INTERNAL_ERROR = -32603


class HttpUpstream(Upstream):
    def __init__(self, to_client: Callable[[bytes], None], url: str, headers: Mapping[str, str]) -> None:
        super().__init__(to_client)
        self._url = url
        timeout = httpx2.Timeout(_CONNECT_SECONDS, read=None)
        unlimited = httpx2.Limits(max_connections=None)
        self._http = httpx2.AsyncClient(headers=dict(headers), timeout=timeout, limits=unlimited)
        self._http.headers["accept"] = "application/json, text/event-stream"
        self._requests: dict[str, asyncio.Task[None]] = {}
        """The client's requests that are under way, by the `repr` of their ids."""

    async def open(self) -> None:
        pass

    async def close(self) -> None:
        for task in (tasks := list(self._requests.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if _SESSION_HEADER in self._http.headers:
            with suppress(httpx2.HTTPError):
                await self._http.delete(self._url, timeout=2)
        await self._http.aclose()

    async def forward(self, line: bytes, message: Any) -> None:
        method = field(message, "method")
        if method and "id" in message:
            return self._in_background(repr(message["id"]), self._pass_on(line, message))
        if method == "notifications/cancelled":
            if request := self._requests.get(repr(field(message, "params", "requestId"))):
                request.cancel()
            if inbound.MCP_PROTOCOL_VERSION_HEADER not in self._http.headers:
                return  # Without a session, closing the request's stream is how it is cancelled.
        await self._pass_on(line, message)  # In order, since a server expects `initialized` before any request.
        if method == "notifications/initialized":
            self._in_background("the server's own messages", self._listen())

    def _in_background(self, name: str, work: Any) -> None:
        self._requests[name] = asyncio.create_task(work)
        self._requests[name].add_done_callback(lambda _: self._requests.pop(name, None))

    async def _pass_on(self, line: bytes, message: Any) -> None:
        try:
            await self._post(line, message)
        except (NotSent, OutcomeUnknown) as error:
            if field(message, "method") and "id" in message:
                self._to_client(
                    encode({"id": message["id"], "error": {"code": _INTERNAL_ERROR, "message": str(error)}})
                )
            else:
                log.warning("A message did not reach the MCP server: %s", error)

    async def _send(self, request: Message) -> None:
        await self._post(encode(request), request)

    async def _post(self, line: bytes, message: Any) -> None:
        """Return once a request's response has been received."""
        id = field(message, "id") if field(message, "method") else None
        try:
            async with self._http.stream("POST", self._url, content=line, headers=self._headers(message)) as response:
                if _SESSION_HEADER in response.headers and field(message, "method") == "initialize":
                    self._http.headers[_SESSION_HEADER] = response.headers[_SESSION_HEADER]
                if not response.is_success:
                    return await self._refused(response, id)
                if await self._read(response, id) or id is None:
                    return
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            raise NotSent(f"Cannot connect to the MCP server: {describe(error)}") from None
        except httpx2.HTTPError as error:
            raise OutcomeUnknown(f"the connection to the MCP server was lost: {describe(error)}") from None
        raise OutcomeUnknown("the MCP server closed the connection without an answer")

    async def _refused(self, response: httpx2.Response, id: Any) -> None:
        status = response.status_code
        if status >= 500 or status in (303, 408):
            raise OutcomeUnknown(f"the MCP server, or a gateway before it, answered HTTP {status}")
        if id is None or not isinstance(error := field(decode(await response.aread()), "error"), dict):
            advice = " Give --url the address that it redirects to." if response.is_redirect else ""
            raise NotSent(f"The MCP server refused the request with HTTP {status}.{advice}")
        self._received(encode({"id": id, "error": error}))

    async def _read(self, response: httpx2.Response, id: Any) -> bool:
        """Pass on the messages of a response, and say whether the answer to this id was among them."""
        if not response.headers.get("content-type", "").lower().startswith("text/event-stream"):
            return self._take(await response.aread(), id)
        async for event in httpx2.EventSource(response, max_event_size=MAX_MESSAGE_BYTES):
            if self._take(event.data.encode(), id):
                return True
        return False

    def _take(self, data: bytes, id: Any) -> bool:
        if not data.strip():
            return False
        # JSON has line breaks only between its tokens, and the client's transport allows none.
        message = self._received(data.replace(b"\r", b" ").replace(b"\n", b" ") + b"\n")
        if isinstance(version := field(message, "result", "protocolVersion"), str) and version.isascii():
            self._http.headers[inbound.MCP_PROTOCOL_VERSION_HEADER] = version
        return id is not None and field(message, "id") == id and "method" not in message

    async def _listen(self) -> None:
        """In a session, the server sends what belongs to no request on a stream of its own, if it has one."""
        while True:
            with suppress(httpx2.HTTPError):
                async with self._http.stream("GET", self._url) as response:
                    if not response.is_success:
                        return
                    await self._read(response, None)
            await asyncio.sleep(1)

    def _headers(self, message: Any) -> dict[str, str]:
        """Without a session, a request repeats some of its body in headers, so that a gateway can route it."""
        headers, params = {"content-type": "application/json"}, field(message, "params")
        if not isinstance(version := field(params, "_meta", VERSION_FIELD), str):
            return headers
        method = str(field(message, "method"))
        repeated = {inbound.MCP_PROTOCOL_VERSION_HEADER: version, inbound.MCP_METHOD_HEADER: method}
        if isinstance(name := field(params, inbound.NAME_BEARING_METHODS.get(method, "")), str):
            repeated[inbound.MCP_NAME_HEADER] = name
        headers |= {header: inbound.encode_header_value(value) for header, value in repeated.items()}
        if method == "tools/call":
            marked = inbound.x_mcp_header_map(field(self.tools.get(name), "inputSchema"))
            headers |= inbound.mcp_param_headers(marked, params.get("arguments") or {})
        return headers
