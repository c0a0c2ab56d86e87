"""Requests through the `google-genai` SDK, which finds the credentials and the address, and decodes the stream.

The SDK takes no ready-made bytes. The body goes in as `extra_body`, which it sends without converting it.
"""

import asyncio
import importlib
import os
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import Any

import msgspec

from outlast.errors import ModelError
from outlast.models import failures
from outlast.models.codec import Decoder
from outlast.models.google_replies import CONTINUED
from outlast.models.transport import Pools, SdkClient
from outlast.models.wire import Json

IDLE_SECONDS = 600.0
"""The longest wait for the next event. The SDK has no limit of its own, unless its client is given a timeout."""

_MAX_REQUESTS_FOR_A_REPLY = 8
_KEY_VARIABLES = ("GOOGLE_API_KEY", "GEMINI_API_KEY")


def from_environment(pools: Pools) -> Any:
    genai, httpx = importlib.import_module("google.genai"), importlib.import_module("httpx2")
    try:
        return genai.Client(http_options={"httpx_async_client": pools.http_client("google", httpx.AsyncClient)})
    except Exception as error:
        if "No API key" in str(error):
            raise ModelError("needs an API key: set GEMINI_API_KEY, or set up Vertex AI.") from None
        raise ModelError(f"cannot start its client ({type(error).__name__}): {error}") from None


class _Uncopied(dict[str, Any]):
    """A body that the SDK's deep copies of its options leave alone, since copying a long history is slow."""

    def __deepcopy__(self, memo: object) -> "_Uncopied":
        return self


class GoogleConnection(SdkClient):
    host = "googleapis.com"
    idle_seconds = IDLE_SECONDS

    def __init__(self, model: str, client: Any) -> None:
        self._model, self._client = model, client
        self._sdk = importlib.import_module("google.genai")
        self.cloud = "vertex" if client.vertexai else ""

    def secrets(self) -> Iterable[object]:
        # The SDK has no public way to read a client's key.
        own = getattr(getattr(self._client, "_api_client", None), "api_key", None)
        return [own, *map(os.environ.get, _KEY_VARIABLES)]

    async def stream(self, body: bytes, decoder: Decoder) -> AsyncGenerator[list[Json], None]:
        """A very long reply stops with a token, with which the same request gets the next piece."""
        fields = _Uncopied(msgspec.json.decode(body))
        for _ in range(_MAX_REQUESTS_FOR_A_REPLY):
            if "continuationToken" in fields:
                yield [CONTINUED]
            last: Json = {}
            async with aclosing(self._events(fields)) as events:
                async for event in events:
                    last |= next(iter(event.get("candidates", ())), {})
                    yield [event]
            if last.get("finishReason") != "CONTINUATION" or not last.get("continuationToken"):
                return
            fields["continuationToken"] = last["continuationToken"]

    async def _events(self, fields: Json) -> AsyncGenerator[Json, None]:
        # The runtime does the retries, and runs the tools. The SDK's own continuation has no bound.
        options = self._sdk.types.HttpOptions(retry_options={"attempts": 1})
        config = {
            "http_options": options.model_copy(update={"extra_body": fields}),
            "automatic_function_calling": {"disable": True},
            "automatic_continuation": False,
        }
        try:
            # `contents` must be given, and the body's own replaces it.
            opening = self._client.aio.models.generate_content_stream(model=self._model, contents=".", config=config)
            async with asyncio.timeout(self.idle_seconds):
                stream = await opening
            async with aclosing(stream) as chunks:
                while True:
                    async with asyncio.timeout(self.idle_seconds):
                        chunk = await anext(chunks, None)
                    if chunk is None:
                        return
                    yield chunk.model_dump(mode="json", by_alias=True, exclude_none=True, exclude={"sdk_http_response"})
        except Exception as error:
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> ModelError:
        if isinstance(error, self._sdk.errors.APIError):
            headers = getattr(error.response, "headers", None) or {}
            return failures.refusal(error.code if isinstance(error.code, int) else 500, error.details, headers)
        kind = type(error)
        # The SDK may use any of three HTTP libraries, so errors are told apart by name.
        names = {base.__name__ for base in kind.__mro__}
        if "GoogleAuthError" in names and "TransportError" not in names and not getattr(error, "retryable", False):
            return ModelError(f"Google's credentials do not work ({kind.__name__}): {error}")
        is_network = isinstance(error, OSError) or names & {"RequestError", "ClientError", "GoogleAuthError"}
        if is_network and not names & {"LocalProtocolError", "UnsupportedProtocol", "InvalidURL"}:
            return ModelError(f"the connection failed ({kind.__name__}).", "transient")
        if names & {"UnknownApiResponseError", "ValidationError", "TypeError", "AttributeError"}:
            return ModelError(f"the reply's stream is malformed ({kind.__name__}).", "transient")
        # Only the type is named, since the text of a bad header's error holds the key.
        return ModelError(f"cannot send a request ({kind.__name__}): check the key and base URL.")
