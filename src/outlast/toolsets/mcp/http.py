"""A server that speaks streamable HTTP, with a session (up to 2025-11-25) or without one (from 2026-07-28)."""

import asyncio
import logging
from collections.abc import AsyncIterator, Coroutine, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import httpx2

from outlast.core.text import describe
from outlast.errors import MissingExtra, OutcomeUnknown
from outlast.toolsets.context import ToolContext
from outlast.toolsets.mcp.client import MCPClient
from outlast.toolsets.mcp.messages import (
    MAX_MESSAGE_BYTES,
    META,
    TOO_LARGE,
    Message,
    NotSent,
    decode,
    encode,
    field,
    request_id,
    result_of,
)

try:
    from mcp.shared import inbound
except ImportError as error:
    raise MissingExtra("mcp") from error

CLOSE_SECONDS = 2
"""How long closing waits for cancellations to reach the server, and again for the end of the session."""
RESUME_ATTEMPTS = 3
_MAX_REDIRECTS = 5
_SESSION, _VERSION = "mcp-session-id", inbound.MCP_PROTOCOL_VERSION_HEADER
_VERSION_FIELD = f"{META}protocolVersion"
_INITIALIZED = {"method": "notifications/initialized"}

log = logging.getLogger("outlast")


@dataclass
class _Stream:
    """Where a stream of events has got to, and how long to wait before asking for the rest."""

    last_event_id: str = ""
    retry_seconds: float = 1


class HttpClient(MCPClient):
    def __init__(self, *common: Any, url: str, headers: Mapping[str, str], timeout: float) -> None:
        super().__init__(*common)
        self._url, self._own_headers, self._connect_timeout = url, headers, timeout
        self._session: dict[str, str] = {}
        """The headers that `initialize` settled. Each new session has a new dictionary."""
        self._greeting: Message = {}
        self._in_order, self._renewing = asyncio.Lock(), asyncio.Lock()
        self._tasks: dict[asyncio.Task[None], Any] = {}
        """What is under way, each with its request's id if it has one."""
        self._listener: asyncio.Task[None] | None = None

    async def __aenter__(self) -> None:
        # Servers often drop a connection after five idle seconds. A call that met that moment would be in doubt.
        limits = httpx2.Limits(max_connections=None, keepalive_expiry=3)
        timeout = httpx2.Timeout(self._connect_timeout, read=None)  # Each call has its own deadline.
        self._http = httpx2.AsyncClient(headers=self._own_headers, timeout=timeout, limits=limits)
        self._http.headers["accept"] = "application/json, text/event-stream"

    async def __aexit__(self, *_: object) -> None:
        self._end("the connection was closed")
        async with aclosing(self._http):
            try:
                with suppress(TimeoutError):  # As a task, this queues behind every message, such as a cancellation.
                    async with asyncio.timeout(CLOSE_SECONDS):
                        await asyncio.create_task(self._in_order.acquire())
            finally:
                for task in self._tasks:
                    task.cancel()
                await asyncio.gather(*self._tasks, return_exceptions=True)
            if _SESSION in self._session:
                with suppress(TimeoutError, NotSent, OutcomeUnknown):
                    async with asyncio.timeout(CLOSE_SECONDS), self._open("DELETE", self._session):
                        pass

    def send(self, message: Any, line: bytes | None = None) -> None:
        if self.ended.is_set():
            if (id := request_id(message)) is not None:
                self._failed(id, NotSent("the connection was closed"))
            return
        if field(message, "method") == "notifications/cancelled":
            cancelled = field(message, "params", "requestId")
            for task in [task for task, id in self._tasks.items() if id is not None and id == cancelled]:
                task.cancel()
            if not self._session:
                return  # Without a session, closing the request's stream is how it is cancelled.
        self._start(self._deliver(message, line), request_id(message))

    async def call_tool(self, params: Message, context: ToolContext) -> Message:
        # Without a session, the list says which arguments must also be sent as headers.
        if params["name"] not in self.tools and field(params, "_meta", _VERSION_FIELD):
            with suppress(NotSent, OutcomeUnknown):
                await self.list_tools({"_meta": {k: v for k, v in params["_meta"].items() if k.startswith(META)}})
        return await super().call_tool(params, context)

    def _start(self, work: Coroutine[Any, Any, None], id: Any = None) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks[task] = id
        task.add_done_callback(self._tasks.pop)
        return task

    async def _deliver(self, message: Any, line: bytes | None) -> None:
        id = request_id(message)
        try:
            async with self._in_order:  # A server expects `initialized` before any request. Requests may overlap.
                if id is None:
                    await self._post(message, self._session, line)
                    if field(message, "method") == _INITIALIZED["method"]:
                        self._listen()
                    return
            if message["method"] == "initialize":
                self._greeting, self._session = message, {}
            self._received(await self._post(message, self._session, line, may_renew=True))
        except Exception as error:
            failure = error if isinstance(error, NotSent | OutcomeUnknown) else OutcomeUnknown(describe(error))
            if id is None:
                log.warning("A message did not reach the MCP server %s: %s.", self.name, failure)
            else:
                self._failed(id, failure)

    async def _post(
        self, message: Any, session: dict[str, str], line: bytes | None = None, may_renew: bool = False
    ) -> bytes:
        """A request's answer. An `initialize` fills in `session`."""
        id, method, stream, answer = request_id(message), field(message, "method"), _Stream(), b""
        async with self._open("POST", session | self._headers(message), line or encode(message)) as response:
            if response.is_success:
                if method == "initialize" and _SESSION in response.headers:
                    session[_SESSION] = response.headers[_SESSION]
                answer = await self._read(response, id, stream)
            else:
                body = decode(await _body(response))
        if not response.is_success:
            status, error = response.status_code, field(body, "error")
            if not (response.is_client_error or status in (307, 308)) or status == 408:
                raise OutcomeUnknown(f"it, or a gateway before it, answered HTTP {status}")
            # An error with the request's id may come from the tool itself. One about a session often has the id too.
            is_answer = isinstance(error, dict) and id is not None and field(body, "id") == id
            may_be_forgotten = status in (400, 404) and (not is_answer or "session" in str(error).lower())
            if may_renew and may_be_forgotten and _SESSION in session and await self._renew(session):
                return await self._post(message, self._session, line)
            if is_answer or (isinstance(error, dict) and id is not None and method != "tools/call"):
                return encode({"id": id, "error": error})
            advice = ". Give the address that it redirects to" if response.is_redirect else ""
            said = f" ({error['message']!r:.500})" if field(error, "message") else ""
            raise NotSent(f"it refused the request with HTTP {status}{said}{advice}")
        if id is not None and not answer:
            answer = await self._resume(id, stream, session)
        version = field(decode(answer), "result", "protocolVersion") if method == "initialize" else None
        if isinstance(version, str) and version.isascii():
            session[_VERSION] = version
        return answer

    async def _renew(self, session: dict[str, str]) -> bool:
        """Start a new session if the server has forgotten this one, in which case it refuses even a ping."""
        async with self._renewing:
            with suppress(NotSent, OutcomeUnknown):
                ping = encode({"id": next(self._ids), "method": "ping"})
                async with self._open("POST", session | self._headers(None), ping) as response:
                    is_forgotten = response.status_code in (400, 404)
                if not is_forgotten:
                    return False
                if self._session is session:
                    new: dict[str, str] = {}
                    result_of(decode(await self._post(self._greeting | {"id": next(self._ids)}, new)) or {})
                    await self._post(_INITIALIZED, new)
                    self._session = new
                    self._listen()
                return True
        return False

    async def _resume(self, id: Any, stream: _Stream, session: dict[str, str]) -> bytes:
        """Fetch the rest of a request's stream. The request has been taken, so no failure here is a `NotSent`."""
        failures = 0
        while stream.last_event_id and failures < RESUME_ATTEMPTS:
            await asyncio.sleep(stream.retry_seconds)
            failures += 1
            with suppress(NotSent, OutcomeUnknown):
                async with self._open("GET", session | {"last-event-id": stream.last_event_id}) as response:
                    if response.is_success and _is_stream(response):
                        failures = 0
                        if answer := await self._read(response, id, stream):
                            return answer
        raise OutcomeUnknown("the connection ended first")

    def _listen(self) -> None:
        """In a session, the server sends what belongs to no request on a stream of its own, if it has one."""

        async def listen(stream: _Stream) -> None:
            while True:
                resuming = {"last-event-id": stream.last_event_id} if stream.last_event_id else {}
                with suppress(NotSent, OutcomeUnknown):
                    async with self._open("GET", self._session | resuming) as response:
                        if not (response.is_success and _is_stream(response)):
                            return
                        await self._read(response, None, stream)
                await asyncio.sleep(stream.retry_seconds)

        if self._listener:
            self._listener.cancel()
        self._listener = self._start(listen(_Stream()))

    async def _read(self, response: httpx2.Response, id: Any, stream: _Stream) -> bytes:
        """Pass on the messages of a response, up to the answer to this id, which is returned if it comes."""
        if not _is_stream(response):
            return self._take(await _body(response), id)
        try:
            async for event in httpx2.EventSource(response, max_event_size=MAX_MESSAGE_BYTES):
                stream.last_event_id = event.id or stream.last_event_id
                if event.retry is not None:
                    stream.retry_seconds = max(event.retry / 1000, 0.01)
                if event.event == "message" and (answer := self._take(event.data.encode(), id)):
                    return answer
        except httpx2.SSEError:
            stream.last_event_id = ""  # Resuming would only bring the same message again.
            raise OutcomeUnknown(TOO_LARGE) from None
        except httpx2.TransportError:
            pass  # A broken stream is resumed like a closed one.
        return b""

    def _take(self, data: bytes, id: Any) -> bytes:
        # JSON has line breaks only between its tokens, and a message over stdio may have none.
        line = data.replace(b"\r", b" ").replace(b"\n", b" ") + b"\n"
        message = decode(line)
        if id is not None and str(field(message, "id")) == str(id) and "method" not in message:
            return line
        if message is not None:
            self._received(line)
        return b""

    @asynccontextmanager
    async def _open(self, method: str, headers: dict[str, str], body: bytes = b"") -> AsyncIterator[httpx2.Response]:
        """Follows a redirect only if it repeats the request, and keeps the headers' secrets within the origin."""
        request = self._http.build_request(method, self._url, headers=headers, content=body)
        try:
            for left in reversed(range(_MAX_REDIRECTS)):
                async with aclosing(await self._http.send(request, stream=True)) as response:
                    to, at = response.next_request if response.status_code in (307, 308) else None, request.url
                    if not (left and to and to.url.netloc == at.netloc and to.url.scheme in (at.scheme, "https")):
                        yield response
                        return
                    request = to
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            raise NotSent(describe(error)) from None
        except httpx2.HTTPError as error:
            raise OutcomeUnknown(f"the connection was lost: {describe(error)}") from None

    def _can_call(self, tool: Message, params: Message) -> bool:
        has_session = field(params, "_meta", _VERSION_FIELD) is None
        return has_session or inbound.find_invalid_x_mcp_header(tool.get("inputSchema")) is None

    def _headers(self, message: Any) -> dict[str, str]:
        """Without a session, a request repeats some of its body in headers, so that a gateway can route it."""
        headers, params = {"content-type": "application/json"}, field(message, "params")
        if not isinstance(version := field(params, "_meta", _VERSION_FIELD), str):
            return headers
        method = str(field(message, "method"))
        repeated = {_VERSION: version, inbound.MCP_METHOD_HEADER: method}
        if isinstance(name := field(params, inbound.NAME_BEARING_METHODS.get(method, "")), str):
            repeated[inbound.MCP_NAME_HEADER] = name
        headers |= {header: inbound.encode_header_value(value) for header, value in repeated.items()}
        if method == "tools/call":
            marked = inbound.x_mcp_header_map(field(self.tools.get(name), "inputSchema"))
            headers |= inbound.mcp_param_headers(marked, params.get("arguments") or {})
        return headers


def _is_stream(response: httpx2.Response) -> bool:
    return response.headers.get("content-type", "").lower().startswith("text/event-stream")


async def _body(response: httpx2.Response) -> bytes:
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        if len(body) > MAX_MESSAGE_BYTES:
            raise OutcomeUnknown(TOO_LARGE)
    return bytes(body)
