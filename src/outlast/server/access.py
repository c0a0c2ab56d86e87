"""What every request passes before it is routed, and every response before it is sent."""

import secrets

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from outlast.core.tokens import mask
from outlast.server.callers import is_operator
from outlast.server.problems import problem
from outlast.server.views import shell

MAX_BODY_BYTES = 2**20
MAX_CHAT_BYTES = 16 * 2**20
"""A chat client sends its whole history with each message, attachments included."""
_HEADERS = [
    (b"cache-control", b"no-store"),
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
]


class AccessMiddleware:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, path = Headers(scope=scope), scope["path"].removeprefix(scope.get("root_path", ""))
        size, limit = 0, MAX_CHAT_BYTES if path == "/chat" else MAX_BODY_BYTES
        replaced = False

        async def receive_bounded() -> Message:
            nonlocal size
            message = await receive()
            if (size := size + len(message.get("body", b""))) > limit:
                raise HTTPException(413, _too_large(limit))
            return message

        async def send_checked(message: Message) -> None:
            nonlocal replaced
            if replaced:
                return
            if message["type"] == "http.response.start":
                if message["status"] == 401 and path == "/" and "text/html" in headers.get("accept", ""):
                    replaced = True
                    return await _sign_in_page(message)(scope, receive, send)
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
            await send(message if is_operator(scope) else _masked(message))

        await (self._refusal(scope["method"], path, headers, limit) or self._app)(scope, receive_bounded, send_checked)

    def _refusal(self, method: str, path: str, headers: Headers, limit: int) -> Response | None:
        if not (path == "/health" or path.startswith("/callbacks/")):
            if self._token and not _bears(headers, self._token):
                challenge = {"WWW-Authenticate": "Bearer"}
                return problem(401, "Send the server's token: Authorization: Bearer TOKEN.", headers=challenge)
            if method not in ("GET", "HEAD") and _from_elsewhere(headers):
                return problem(403, "A page of another origin may not act on this server.")
        length = headers.get("content-length", "")
        return problem(413, _too_large(limit)) if length.isdecimal() and int(length) > limit else None


def _sign_in_page(refusal: Message) -> Response:
    """The page's shell holds no data. It asks for a bearer token, and sends that with its own requests."""
    challenge = Headers(raw=refusal.get("headers", [])).get("www-authenticate")
    page = shell(401, {"WWW-Authenticate": challenge} if challenge else None)
    page.raw_headers += _HEADERS
    return page


def _masked(message: Message) -> Message:
    """Masking here covers every route. No route splits a JSON value, and so a token, between two messages."""
    if message["type"] == "http.response.start":
        return {**message, "headers": [pair for pair in message["headers"] if pair[0] != b"content-length"]}
    if body := message.get("body"):
        return {**message, "body": mask(body.decode("latin-1")).encode("latin-1")}
    return message


def _too_large(limit: int) -> str:
    return f"The body is over the limit of {limit:,} bytes."


def _bears(headers: Headers, token: str) -> bool:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and secrets.compare_digest(given.strip().encode(), token.encode())


def _from_elsewhere(headers: Headers) -> bool:
    """A host's check may rest on a cookie, which browsers also send for a page on another port."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")
