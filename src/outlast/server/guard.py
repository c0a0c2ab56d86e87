"""What a request must pass before it is routed."""

import secrets

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from outlast.server.problems import problem
from outlast.server.views import shell

MAX_BODY_BYTES = 2**20
_TOO_LARGE = f"The body is over the limit of {MAX_BODY_BYTES:,} bytes."
_HEADERS = [
    (b"cache-control", b"no-store"),
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
]


class Guard:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        size = 0

        async def receive_bounded() -> Message:
            nonlocal size
            message = await receive()
            if (size := size + len(message.get("body", b""))) > MAX_BODY_BYTES:
                raise HTTPException(413, _TOO_LARGE)
            return message

        async def send_marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
            await send(message)

        await (self._refusal(scope) or self._app)(scope, receive_bounded, send_marked)

    def _refusal(self, scope: Scope) -> Response | None:
        headers, path = Headers(scope=scope), scope["path"].removeprefix(scope.get("root_path", ""))
        if self._token and path != "/health" and not _bears(headers, self._token):
            challenge = {"WWW-Authenticate": "Bearer"}
            if path == "/" and "text/html" in headers.get("accept", ""):
                return shell(401, challenge)  # It holds no data, and sends the token with its own requests.
            return problem(401, "Send the server's token: Authorization: Bearer TOKEN.", headers=challenge)
        if scope["method"] not in ("GET", "HEAD") and _from_elsewhere(headers):
            return problem(403, "A page of another origin may not act on this server.")
        length = headers.get("content-length", "")
        return problem(413, _TOO_LARGE) if length.isdecimal() and int(length) > MAX_BODY_BYTES else None


def _bears(headers: Headers, token: str) -> bool:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and secrets.compare_digest(given.strip().encode(), token.encode())


def _from_elsewhere(headers: Headers) -> bool:
    """A host's check may rest on a cookie, which browsers also send for a page on another port."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")
