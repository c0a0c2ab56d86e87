"""What the three adapters share: encoding each message once, and one streamed attempt through an SDK."""

import asyncio
import importlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar

import msgspec

from outlast.errors import ModelError, UsageError
from outlast.messages import AssistantMessage, Opaque, Reply, Stop, Text, ToolCall, ToolMessage, Usage, UserMessage
from outlast.models import failures
from outlast.models.base import Model, Request
from outlast.models.transport import Connections, EventSplitter
from outlast.models.wire import Json

CONTINUE: Json = {"role": "user", "content": "Continue."}
"""Follows a reply that nothing else follows, since models refuse a history that ends with their own words."""

_RESERVED = {"model", "messages", "input", "system", "instructions", "stream", "previous_response_id", "conversation"}
_DRAIN_SECONDS = 1.0
_MAX_ERROR_CHARS = 1000


class Parser(ABC):
    """Builds one reply from its stream."""

    done = False

    def feed(self, data: str) -> str:
        """Take one event's data, and return the text that it adds."""
        event = json.loads(data)
        if event.get("error") or event.get("type") == "error":
            raise failures.stream_error(event.get("error") or event)
        return self.take(event)

    @abstractmethod
    def take(self, event: Json) -> str: ...

    @abstractmethod
    def reply(self) -> Reply: ...


def finish(parts: Iterable[Text | ToolCall | Opaque], reason: str, stops: Mapping[str, Stop], usage: Usage) -> Reply:
    """The reply for a provider's stop reason. One that is not in `stops` runs nothing."""
    if reason not in stops:
        return Reply(tuple(part for part in parts if isinstance(part, Text)), "refused", usage, reason)
    if stops[reason] != "truncated":  # A call with no arguments may stream none.
        parts = [
            msgspec.structs.replace(part, arguments="{}") if isinstance(part, ToolCall) and not part.arguments else part
            for part in parts
        ]
    return Reply(tuple(parts), stops[reason], usage)


@dataclass
class Encoding:
    """A session's history as far as it is encoded."""

    host: str
    count: int = 0
    items: bytearray = field(default_factory=bytearray)
    has_calls: bool = False
    item_ids: set[str] = field(default_factory=set)
    derived: Json = field(default_factory=dict)

    def add(self, items: list[Json]) -> None:
        if items:
            self.items += (b"," if self.items else b"") + msgspec.json.encode(items)[1:-1]


class Adapter(Model):
    _prefix: ClassVar[str]
    _sdk: ClassVar[str]
    _client_class: ClassVar[str]
    _path: ClassVar[str]
    _history_field: ClassVar[str] = "messages"
    _options: ClassVar[Json] = {}
    _parser: ClassVar[type[Parser]]
    _optional: ClassVar[dict[str, str]]
    """Fields that a request can do without, each with a pattern for a server's refusal of it."""

    def __init__(
        self, name: str, *, client: Any = None, settings: Mapping[str, Any] | None = None, retries: int = 5
    ) -> None:
        """`client` is an async client of the provider's SDK. `settings` go into each body, and `None` removes one."""
        if not isinstance(name, str) or not name or not name.isprintable() or name != name.strip():
            raise UsageError(f"A model's name must be printable text with no space at either end, not {name!r}.")
        if client is not None and not asyncio.iscoroutinefunction(getattr(client, "post", None)):
            raise UsageError(f"The client must be an {self._sdk}.{self._client_class}, not {type(client).__name__}.")
        if not isinstance(retries, int) or retries < 0:
            raise UsageError(f"retries must be a whole number from 0, not {retries!r}.")
        try:
            self._settings: Json = msgspec.json.decode(msgspec.json.encode(settings or {}), type=dict)
        except (TypeError, ValueError, msgspec.MsgspecError) as error:
            raise UsageError(f"A model's settings must be a dict of JSON values: {error}.") from error
        if reserved := sorted(_RESERVED & self._settings.keys()):
            raise UsageError(f"Outlast writes {reserved[0]!r} itself, so it cannot be in a model's settings.")
        if not isinstance(self._settings.get("thinking") or {}, dict):
            raise UsageError("The 'thinking' setting must be a dict, such as {'type': 'adaptive'}.")
        self.name = f"{self._prefix}:{name}"
        self.retries = retries
        self._model = name
        self._given = client
        self._latest: tuple[Connections | None, Any] = (None, None)
        self._unsupported: set[str] = set()

    @abstractmethod
    def _fields(self, request: Request, encoding: Encoding) -> Json:
        """The body without its history. Fields that are `None` are left out."""

    def _opening(self, request: Request) -> list[Json]:
        return []

    @abstractmethod
    def _user(self, message: UserMessage, request: Request, encoding: Encoding) -> list[Json]: ...

    @abstractmethod
    def _assistant(self, message: AssistantMessage, request: Request, encoding: Encoding) -> list[Json]: ...

    @abstractmethod
    def _results(self, results: list[ToolMessage], encoding: Encoding) -> list[Json]: ...

    def _paused(self, message: AssistantMessage) -> bool:
        """Whether the provider goes on from this reply by itself."""
        return False

    def _encode(self, request: Request, host: str) -> Encoding:
        """Encode the messages that are new. While one is encoded, `count` is its index."""
        messages = request.messages
        encoding: Encoding = request.memo.pop(self.name, None) or Encoding(host)
        if not encoding.count:
            encoding.add(self._opening(request))
        while (index := encoding.count) < len(messages):
            message, end = messages[index], index + 1
            if isinstance(message, UserMessage):
                encoding.add(self._user(message, request, encoding))
            elif isinstance(message, AssistantMessage):
                encoding.add(self._assistant(message, request, encoding))
                if (end == len(messages) or isinstance(messages[end], AssistantMessage)) and not self._paused(message):
                    encoding.add([CONTINUE])
            else:
                results = [message]
                while end < len(messages) and isinstance(result := messages[end], ToolMessage):
                    results.append(result)
                    end += 1
                encoding.add(self._results(results, encoding))
                encoding.has_calls = True
            encoding.count = end
        if not isinstance(messages[-1], AssistantMessage):  # A last reply's form depends on what comes next.
            request.memo[self.name] = encoding
        return encoding

    def _body(self, request: Request, host: str) -> tuple[Json, bytes]:
        encoding = self._encode(request, host)
        ours = {key: value for key, value in self._fields(request, encoding).items() if key not in self._unsupported}
        fields = {"model": self._model, "stream": True, **ours}
        for key, value in self._settings.items():
            match fields.get(key), value:
                case dict() as old, dict():
                    fields[key] = old | value
                case list() as old, list():
                    fields[key] = old + [item for item in value if item not in old]
                case _:
                    fields[key] = value
        fields = self._settled({key: value for key, value in fields.items() if value is not None}, request)
        head = msgspec.json.encode(fields)[:-1] + f',"{self._history_field}":['.encode()
        return ours, b"".join((head, encoding.items, b"]}"))

    def _settled(self, fields: Json, request: Request) -> Json:
        """A last look at the fields, with the settings among them."""
        return fields

    async def _client(self) -> Any:
        connections = await Connections.of_this_loop()
        if (latest := self._latest)[0] is not connections:
            async with connections.lock:
                if (latest := self._latest)[0] is not connections:
                    latest = self._latest = (connections, await asyncio.to_thread(self._connect, connections))
        return latest[1]

    def _connect(self, connections: Connections) -> Any:
        sdk = importlib.import_module(self._sdk)
        if self._given is not None:
            # The pool that an SDK makes for itself would tie the client to one loop. A user's own is left alone.
            default_pool = type(getattr(self._given, "_client", None)).__name__ == "AsyncHttpxClientWrapper"
            return self._given.copy(http_client=connections.http_client(self._sdk)) if default_pool else self._given
        variable = self._sdk.upper()
        try:
            client = getattr(sdk, self._client_class)(http_client=connections.http_client(self._sdk))
            if any(getattr(client, name, None) for name in ("api_key", "auth_token", "credentials")):
                return client
        except Exception as error:
            if "api_key" not in str(error):
                cause = type(error).__name__
                raise ModelError(f"{self.name} cannot start its client ({cause}): check {variable}_BASE_URL.") from None
        raise ModelError(f"{self.name} needs an API key: set {variable}_API_KEY.")

    async def reply(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        client = await self._client()
        try:
            return await self._read(await self._send(client, request), on_text)
        except ModelError as error:
            text = re.sub(r"\bsk-[\w*.-]{4,}", "[key]", str(error))
            keys = [getattr(client, name, None) for name in ("api_key", "auth_token")]
            for key in keys:
                if isinstance(key, str) and len(key) >= 8:  # Anything shorter is a local server's dummy.
                    text = text.replace(key, "[key]")
            text = text[:_MAX_ERROR_CHARS].encode(errors="replace").decode()
            raise ModelError(f"{self.name}: {text}", error.kind, error.retry_after) from None

    async def _send(self, client: Any, request: Request) -> Any:
        import httpx2  # The SDK has loaded it by now.

        ours, body = self._body(request, client.base_url.host)
        options = {"max_retries": 0, **self._options}
        try:
            return await client.post(self._path, content=body, cast_to=httpx2.Response, stream=True, options=options)
        except Exception as error:
            if isinstance(response := getattr(error, "response", None), httpx2.Response) and not response.is_success:
                raise self._refused(response, getattr(error, "body", None), ours) from None
            # Only the type is named, since the text of a bad header's error holds the key.
            cause = error.__cause__ or error
            passing = isinstance(cause, OSError | httpx2.TransportError) or (
                cause is not error and "Connection" in type(error).__name__
            )
            if passing and not isinstance(cause, httpx2.LocalProtocolError | httpx2.UnsupportedProtocol):
                server = client.base_url.netloc.decode()
                raise ModelError(f"no answer from {server} ({type(cause).__name__}).", "transient") from None
            raise ModelError(f"cannot send a request ({type(cause).__name__}): check the key and base URL.") from None

    def _refused(self, response: Any, body: Any, ours: Json) -> ModelError:
        error = failures.refusal(response.status_code, body, response.headers)
        if response.status_code == 404 and error.kind == "fatal":
            return ModelError(f"{error}; check the model's name, and the base URL, which led to {response.url.path}.")
        if error.kind in ("rejected", "reasoning"):
            sent = [key for key in self._optional if ours.get(key) is not None]
            if named := [key for key in sent if re.search(self._optional[key], str(body))]:
                self._unsupported.update(named)
                return ModelError(f"{error}; {', '.join(named)} will be left out from now on.", "transient", 0)
        return error

    async def _read(self, response: Any, on_text: Callable[[str], None]) -> Reply:
        parser, splitter = self._parser(), EventSplitter()
        async with aclosing(response), aclosing(response.aiter_bytes()) as chunks:
            while not parser.done:
                try:
                    chunk = await anext(chunks, None)
                except Exception as error:
                    raise ModelError(f"the reply's stream broke ({type(error).__name__}).", "transient") from None
                for data in splitter.feed(b"\n\n" if chunk is None else chunk):
                    if data and not parser.done and (text := _parsed(parser.feed, data)):
                        on_text(text)
                if chunk is None and not parser.done:
                    raise ModelError("the reply's stream ended early.", "transient")
            with suppress(Exception):  # Only a body that was read to its end leaves the connection usable.
                async with asyncio.timeout(_DRAIN_SECONDS):
                    async for _ in chunks:
                        pass
        reply: Reply = _parsed(parser.reply)
        return reply


def _parsed(step: Callable[..., Any], *data: str) -> Any:
    try:
        return step(*data)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ModelError(f"the reply's stream is malformed ({error!r}).", "transient") from None
