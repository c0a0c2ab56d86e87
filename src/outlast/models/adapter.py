"""A `Model` made of a codec, which writes and reads a provider's protocol, and an SDK's client, which carries it."""

import asyncio
import dataclasses
import math
import re
import time
from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import aclosing
from typing import Any, ClassVar

import msgspec

from outlast.errors import ModelError, UsageError
from outlast.messages import Reply
from outlast.models import failures
from outlast.models.base import BilledError, Model, RefusalUnderstood, Request, RequestTooLarge
from outlast.models.codec import Decoder, Encoder, Endpoint
from outlast.models.prices import PricesArgument, checked_prices
from outlast.models.transport import UNSTREAMED, Pools, SdkClient
from outlast.models.wire import Json

_MAX_ERROR_CHARS = 1000


class Adapter(Model):
    """A subclass names its codec, and opens its SDK's client."""

    _prefix: ClassVar[str]
    _encoder: ClassVar[type[Encoder]]
    _decoder: ClassVar[type[Decoder]]
    _reserved: ClassVar[frozenset[str]] = frozenset(
        {"model", "messages", "input", "system", "instructions", "stream", "previous_response_id", "conversation"}
    )
    """The fields that cannot be in `settings`."""

    def __init__(
        self,
        name: str,
        *,
        client: Any = None,
        settings: Mapping[str, Any] | None = None,
        retries: int = 5,
        prices: PricesArgument = None,
    ) -> None:
        """`client` is an async client of the provider's SDK. `settings` go into each body, and `None` removes one."""
        if not isinstance(name, str) or not name or not name.isprintable() or name != name.strip():
            raise UsageError(f"A model's name must be printable text with no space at either end, not {name!r}.")
        if not isinstance(retries, int) or retries < 0:
            raise UsageError(f"retries must be a whole number from 0, not {retries!r}.")
        self.name = f"{self._prefix}:{name}"
        self.retries = retries
        self.prices = checked_prices(prices)
        self._check_client(name, client)
        self._client = client
        self._latest: tuple[Pools, SdkClient] | None = None
        self._endpoint = Endpoint(self.name, name, self._checked(settings), host="")

    @abstractmethod
    def _check_client(self, name: str, client: Any) -> None:
        """Raise `UsageError` unless requests for this model can go through the user's client, which may be None."""

    @abstractmethod
    def _open(self, pools: Pools) -> SdkClient:
        """Import the SDK and set up a client. This is slow, so it runs in a thread.

        The text of a `ModelError` follows the model's name, as in "needs an API key".
        """

    async def _connect(self) -> SdkClient:
        pools = await Pools.of_this_loop()
        if not (latest := self._latest) or latest[0] is not pools:
            async with pools.lock:
                if not (latest := self._latest) or latest[0] is not pools:
                    latest = self._latest = (pools, await asyncio.to_thread(self._open, pools))
        return latest[1]

    def _checked(self, settings: Mapping[str, Any] | None) -> Json:
        try:
            checked: Json = msgspec.json.decode(msgspec.json.encode(settings or {}), type=dict)
        except (TypeError, ValueError, msgspec.MsgspecError) as error:
            raise UsageError(f"A model's settings must be a dict of JSON values: {error}.") from error
        if reserved := sorted(self._reserved & checked.keys()):
            raise UsageError(f"Outlast writes {reserved[0]!r} itself, so it cannot be in a model's settings.")
        if not isinstance(checked.get("thinking") or {}, dict):
            raise UsageError("The 'thinking' setting must be a dict, such as {'type': 'adaptive'}.")
        return checked

    async def reply(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        try:
            connection = await self._connect()
        except ModelError as error:
            raise ModelError(f"{self.name} {error}", error.kind) from None
        encoder, decoder = self._encoder_for(request, connection), self._decoder()
        decoder.tools = encoder.tools
        body = encoder.encode(request)
        if encoder.reusable:
            request.keep(self.name, encoder)
        try:
            reply = await _read(connection, body, decoder, on_text)
        except ModelError as error:
            raise self._reported(self._learn_from(error, encoder), connection, decoder) from None
        return msgspec.structs.replace(encoder.restore(reply), model=self.name)

    def _encoder_for(self, request: Request, connection: SdkClient) -> Encoder:
        if (self._endpoint.host, self._endpoint.cloud) != (connection.host, connection.cloud):
            self._endpoint = dataclasses.replace(self._endpoint, host=connection.host, cloud=connection.cloud)
        kept: Encoder | None = request.recall(self.name)  # Another object of the same name may have left it.
        return kept if kept and kept.endpoint is self._endpoint else self._encoder(self._endpoint, request)

    def _learn_from(self, error: ModelError, encoder: Encoder) -> ModelError:
        """Make a refusal transient if the next request can avoid it, and fatal if a tool's definition caused it."""
        if error.kind not in ("rejected", "reasoning"):
            return error
        text = error.body if isinstance(error, failures.ProviderRefusal) else str(error)
        if quirks := encoder.quirks_in(text) - encoder.endpoint.quirks:
            self._endpoint = dataclasses.replace(self._endpoint, quirks=self._endpoint.quirks | quirks)
            return RefusalUnderstood(f"{error}; requests go {' and '.join(sorted(quirks))} from now on.")
        if advice := failures.tool_advice(text, [tool.name for tool in encoder.tools]):
            return ModelError(f"{error}. {advice}")
        return error

    def _reported(self, error: ModelError, connection: SdkClient, decoder: Decoder) -> ModelError:
        """The error as the user sees it: with the model's name, without secrets, and with what was billed."""
        text = re.sub(r"\bsk-[\w*.-]{4,}", "[key]", str(error))
        for secret in connection.secrets():
            if isinstance(secret, str) and len(secret) >= 8:  # Anything shorter is a local server's dummy.
                text = text.replace(secret, "[key]")
        text = f"{self.name}: {text[:_MAX_ERROR_CHARS].encode(errors='replace').decode()}"
        if isinstance(error, RequestTooLarge | RefusalUnderstood):
            return type(error)(text)
        if (usage := decoder.usage()).total_tokens:
            return BilledError(text, error.kind, error.retry_after, usage)
        return ModelError(text, error.kind, error.retry_after)


async def _read(connection: SdkClient, body: bytes, decoder: Decoder, on_text: Callable[[str], None]) -> Reply:
    """Send a body, and decode its stream."""
    progressed_at, limit = None, connection.idle_seconds or math.inf
    async with aclosing(connection.stream(body, decoder)) as batches:
        async for events in batches:
            for text in _guarded(_take, decoder, events):
                on_text(text)
            now = time.monotonic()
            if progressed_at is None:
                progressed_at = now
            elif (waited := now - progressed_at) > limit / 100:  # Looking at every event would cost more CPU.
                if decoder.done or not _guarded(all, map(decoder.is_ping, events)):
                    progressed_at = now
                elif waited > limit:
                    raise ModelError(f"the reply's stream sent only pings for {limit:g} s.", "transient")
    if not decoder.is_complete():
        raise ModelError("the reply's stream ended early.", "transient")
    reply: Reply = _guarded(decoder.reply)
    return reply


def _take(decoder: Decoder, events: list[Json]) -> list[str]:
    """Give events to the decoder, and return the texts that they add."""
    texts = []
    for event in events:
        if decoder.done:
            break
        if event.get("error") or event.get("type") == "error" or event.get("object") == "error":
            raise failures.stream_error(event.get("error") or event)
        if event.get("type") == UNSTREAMED:
            texts += _take(decoder, decoder.events_of(event["body"]))
        elif text := decoder.take(event):
            texts.append(text)
    return texts


def _guarded(step: Callable[..., Any], *arguments: Any) -> Any:
    """Run a step that reads events, whose shape no server guarantees."""
    try:
        return step(*arguments)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ModelError(f"the reply's stream is malformed ({error!r}).", "transient") from None
