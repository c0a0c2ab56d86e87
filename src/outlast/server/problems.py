"""Every refusal has one shape."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Match

from outlast.core.text import clip, scrub
from outlast.errors import JournalWriteError, OutlastError, SessionNotFound, StoreError


class Unavailable(OutlastError):
    """The server cannot take this now."""


class ErrorBody(BaseModel):
    error: str = Field(description="A name for programs, such as RequestConflict or NotPending.")
    detail: str


DESCRIBED: dict[int | str, dict[str, Any]] = {
    status: {"model": ErrorBody, "description": description}
    for status, description in {
        400: "The body cannot be read.",
        401: "The token or the sign-in is missing or wrong.",
        403: "The caller may not do this, or the request comes from another site.",
        404: "There is no such session, or it is another caller's.",
        409: "The session's state forbids it.",
        413: "The body is too large.",
        422: "A parameter or the body is malformed.",
        503: "The queue is full, the store cannot be reached, or the server is stopping. Try again.",
    }.items()
}


def problem(status: int, detail: Any, error: str = "", headers: Mapping[str, str] | None = None) -> JSONResponse:
    name = error or {413: "TooLarge", 422: "Invalid"}.get(status) or HTTPStatus(status).phrase.replace(" ", "")
    return JSONResponse({"error": name, "detail": scrub(detail)}, status, headers)


def add_handlers(app: FastAPI) -> None:
    @app.exception_handler(OutlastError)
    async def refused(_: Request, error: OutlastError) -> JSONResponse:
        name = type(error).__name__
        if isinstance(error, Unavailable | StoreError | JournalWriteError):
            return problem(503, str(error), name, {"Retry-After": "1"})
        return problem(404 if isinstance(error, SessionNotFound) else 409, str(error), name)

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> JSONResponse:
        if isinstance(error.body, bytes):
            return problem(422, "Send the body as JSON, with Content-Type: application/json.")
        return problem(422, "; ".join(map(_fault, error.errors()[:5])))

    @app.exception_handler(ClientDisconnect)
    async def abandoned(_: Request, __: ClientDisconnect) -> JSONResponse:
        return problem(400, "The connection closed before the request was whole.")

    @app.exception_handler(HTTPException)
    async def other(request: Request, error: HTTPException) -> JSONResponse:
        if error.status_code == 405:  # Starlette lists the methods of only the first route that has the path.
            return problem(405, error.detail, headers={"Allow": ", ".join(_allowed_methods(app, request))})
        return problem(error.status_code, error.detail, headers=error.headers)


def _allowed_methods(app: FastAPI, request: Request) -> list[str]:
    return [
        method
        for method in ("GET", "HEAD", "POST", "PUT", "DELETE")
        if any(route.matches({**request.scope, "method": method})[0] is Match.FULL for route in app.routes)
    ]


def _fault(fault: dict[str, Any]) -> str:
    if fault["type"] == "json_invalid":
        return f"The body is not JSON: {fault['ctx']['error']} at character {fault['loc'][-1]}."
    return f"{clip('.'.join(map(str, fault['loc'])), 80)}: {fault['msg'].removeprefix('Value error, ')}"
