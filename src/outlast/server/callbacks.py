"""`POST /callbacks/{token}`. The token is the only credential, so any service's webhook can be pointed at it."""

import logging
from typing import Annotated, Any
from urllib.parse import parse_qs

from fastapi import APIRouter, HTTPException, Query, Request

from outlast.core.tokens import root_of
from outlast.errors import JournalDamaged
from outlast.runtime.sessions.inbox import unknown_token
from outlast.server.runner import ServerRunner
from outlast.server.schemas import Accepted
from outlast.session import complete

_ANY_JSON: dict[str, Any] = {"requestBody": {"content": {"application/json": {"schema": {}}}}}

log = logging.getLogger("outlast")


def add_routes(router: APIRouter, runner: ServerRunner) -> None:
    @router.post("/callbacks/{token}", status_code=202, openapi_extra=_ANY_JSON)
    async def complete_callback(
        token: str,
        request: Request,
        error: Annotated[str | None, Query(description="The tool's wait raises `StepFailed` with this.")] = None,
    ) -> Accepted:
        """Answer a callback. The whole body is its value. The same answer again succeeds and changes nothing."""
        if (root_id := root_of(token)) is None:
            raise unknown_token()
        try:
            await complete(token, await _value_of(request), store=runner.store, error=error)
        except JournalDamaged as damage:  # Anyone can make up a token, and must not learn that its session exists.
            log.warning("A callback for session %s was refused: %s", root_id, damage)
            raise unknown_token() from None
        runner.wake(root_id)
        return Accepted(session_id=root_id)


async def _value_of(request: Request) -> Any:
    """JSON as it is, a form as an object, and any other text as a string."""
    body, media_type = await request.body(), request.headers.get("content-type", "").partition(";")[0].strip().lower()
    try:
        if not body:
            return None
        if media_type.endswith(("/json", "+json")):
            return await request.json()
        if media_type != "application/x-www-form-urlencoded":
            return body.decode()
        form = parse_qs(body.decode(), keep_blank_values=True, strict_parsing=True, errors="strict")
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"The body cannot be read as {media_type or 'text'} in UTF-8: {error}") from error
    return {name: values[0] if len(values) == 1 else values for name, values in form.items()}
