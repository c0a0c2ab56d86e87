"""Requests through the `anthropic` and `openai` SDKs, whose clients are built alike."""

import asyncio
import importlib
import inspect
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress
from typing import Any, ClassVar

import msgspec

from outlast.errors import ModelError, UsageError
from outlast.models import failures
from outlast.models.adapter import Adapter
from outlast.models.codec import Decoder
from outlast.models.transport import Pools, SdkClient, broken_stream, server_sent_events
from outlast.models.wire import Json

# These clients move the model's name from the body into the URL, so they need the body as a dict.
_CLOUDS = {"AsyncAnthropicBedrock": "bedrock", "AsyncAnthropicVertex": "vertex", "AsyncAzureOpenAI": "azure"}
_SECRETS = ("api_key", "auth_token", "access_token", "aws_secret_key", "aws_session_token")


class SDKAdapter(Adapter):
    _sdk: ClassVar[str]
    _client_class: ClassVar[str]
    _path: ClassVar[str]
    _options: ClassVar[Json] = {}

    def _check_client(self, name: str, client: Any) -> None:
        if client is not None and not inspect.iscoroutinefunction(getattr(client, "post", None)):
            raise UsageError(f"The client must be an {self._sdk}.{self._client_class}, not {type(client).__name__}.")

    def _open(self, pools: Pools) -> SdkClient:
        sdk, client = importlib.import_module(self._sdk), self._client
        if client is None:
            return self._from_environment(sdk, pools)
        if type(getattr(client, "_client", None)).__name__ == "AsyncHttpxClientWrapper":
            # The pool that an SDK makes for itself would tie the client to one loop. A user's own is left alone.
            client = client.copy(http_client=pools.http_client(self._sdk, sdk.DefaultAsyncHttpxClient))
        return _SDKConnection(sdk, client, self._path, self._options)

    def _from_environment(self, sdk: Any, pools: Pools) -> SdkClient:
        variable = self._sdk.upper()
        try:
            http_client = pools.http_client(self._sdk, sdk.DefaultAsyncHttpxClient)
            client = getattr(sdk, self._client_class)(http_client=http_client)
            if any(getattr(client, name, None) for name in ("api_key", "auth_token", "credentials")):
                # Joining these is a tenth of the SDK's work for a request. A user's client may route by the path.
                url = client.base_url.copy_with(raw_path=client.base_url.raw_path + self._path.lstrip("/").encode())
                return self._connection(sdk, client, str(url), http_client)
        except Exception as error:
            if "api_key" not in str(error):
                cause = type(error).__name__
                raise ModelError(
                    f"cannot start its client ({cause}): check {variable}_API_KEY and {variable}_BASE_URL."
                ) from None
        raise ModelError(f"needs an API key: set {variable}_API_KEY.")

    def _connection(self, sdk: Any, client: Any, url: str, http_client: Any) -> SdkClient:
        """For a client that was made from the environment. Its SDK may renew tokens and trace each request."""
        return _SDKConnection(sdk, client, url, self._options)


class OpenAIAdapter(SDKAdapter):
    _sdk = "openai"
    _client_class = "AsyncOpenAI"
    _options: ClassVar = {"security": {"bearer_auth": True}}

    def _connection(self, sdk: Any, client: Any, url: str, http_client: Any) -> SdkClient:
        return _PreparedConnection(sdk, client, url, http_client)


class _SDKConnection(SdkClient):
    def __init__(self, sdk: Any, client: Any, path: str, options: Json) -> None:
        self._sdk, self._client, self._path, self._options = sdk, client, path, {"max_retries": 0, **options}
        self._httpx = importlib.import_module("httpx2")
        self.host = client.base_url.host
        self.cloud = next((_CLOUDS[kind.__name__] for kind in type(client).__mro__ if kind.__name__ in _CLOUDS), "")
        self.idle_seconds = getattr(client.timeout, "read", client.timeout)

    def secrets(self) -> Iterable[object]:
        return [getattr(self._client, name, None) for name in _SECRETS]

    async def stream(self, body: bytes, decoder: Decoder) -> AsyncGenerator[list[Json], None]:
        try:
            response = await self._post(body)
        except Exception as error:
            raise self._failure(error) from None
        if self.cloud == "bedrock" and "text/event-stream" not in response.headers.get("content-type", ""):
            source = self._aws_events(response)
        else:
            source = server_sent_events(response, decoder)
        async with aclosing(source) as batches:
            async for events in batches:
                yield events

    async def _post(self, body: bytes) -> Any:
        payload = {"body": msgspec.json.decode(body)} if self.cloud else {"content": body}
        return await self._client.post(
            self._path, cast_to=self._httpx.Response, stream=True, options=self._options, **payload
        )

    def _failure(self, error: Exception) -> ModelError:
        httpx = self._httpx
        if isinstance(response := getattr(error, "response", None), httpx.Response) and not response.is_success:
            refusal = failures.refusal(response.status_code, getattr(error, "body", None), response.headers)
            if response.status_code == 404 and refusal.kind == "fatal":
                path = response.url.path
                return ModelError(f"{refusal}; check the model's name, and the base URL, which led to {path}.")
            return refusal
        if isinstance(error, ImportError):
            return _missing_package(error)
        # Only the type is named, since the text of a bad header's error holds the key.
        cause = error if isinstance(error, httpx.RequestError) else error.__cause__ or error
        is_network = isinstance(cause, OSError | httpx.RequestError) or (
            cause is not error and "Connection" in type(error).__name__
        )
        if is_network and not isinstance(cause, httpx.LocalProtocolError | httpx.UnsupportedProtocol):
            server = self._client.base_url.netloc.decode()
            return ModelError(f"no answer from {server} ({type(cause).__name__}).", "transient")
        return ModelError(f"cannot send a request ({type(cause).__name__}): check the key and base URL.")

    async def _aws_events(self, response: Any) -> AsyncGenerator[list[Json], None]:
        """Bedrock frames its events in AWS's binary format, which the SDK decodes. The SDK also drops the pings."""
        async with aclosing(response):
            try:
                events = self._sdk.AsyncStream(cast_to=object, response=response, client=self._client)
                while True:
                    async with asyncio.timeout(self.idle_seconds):
                        event = await anext(events, None)
                    if event is None:
                        return
                    yield [event]
            except self._sdk.APIStatusError as error:
                yield [error.body]
            except ImportError as error:
                raise _missing_package(error) from None
            except Exception as error:
                raise broken_stream(error) from None


class _PreparedConnection(_SDKConnection):
    """For a client whose requests differ only in their body. The SDK's address and headers are worked out once."""

    def __init__(self, sdk: Any, client: Any, url: str, http_client: Any) -> None:
        super().__init__(sdk, client, url, {})
        headers = self._httpx.Headers(client.auth_headers)
        for name, value in client.default_headers.items():
            if isinstance(value, str) and not name.startswith("X-Stainless-"):  # Those only describe this machine.
                headers[name] = value
        self._http, self._blank = http_client, http_client.build_request("POST", url, headers=headers)
        self._blank.headers.pop("cookie", None)  # Each request takes the newest.

    async def _post(self, body: bytes) -> Any:
        blank, stream = self._blank, self._httpx.ByteStream(body)
        request = self._httpx.Request(
            "POST",
            blank.url,
            headers=blank.headers,
            cookies=self._http.cookies,
            stream=stream,
            extensions=blank.extensions,
        )
        request.headers["Content-Length"] = str(len(body))
        response = await self._http.send(request, stream=True)
        if response.is_success:
            return response
        async with aclosing(response):
            await response.aread()
        said = response.text
        with suppress(ValueError, RecursionError):
            said = response.json()
        raise self._sdk.APIStatusError("", response=response, body=said)


def _missing_package(error: ImportError) -> ModelError:
    return ModelError(f"its client needs the package {error.name!r}: install the SDK's extra for this cloud.")
