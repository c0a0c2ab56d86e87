"""No route ignores a part of its request. A client that sends a field believes that it has an effect."""

import json
from collections import Counter
from collections.abc import Callable, Coroutine
from functools import cached_property
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import QueryParams

from outlast.core.text import clip


class _WatchedQuery(QueryParams):
    """It notes which names are looked up, since a host's sign-in may read a parameter that no route declares."""

    def __init__(self, query: bytes) -> None:
        super().__init__(query)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> str:
        self.read.add(key)
        return super().__getitem__(key)

    def getlist(self, key: Any) -> list[str]:
        self.read.add(key)
        return super().getlist(key)


class _StrictRequest(Request):
    @cached_property
    def query_params(self) -> _WatchedQuery:
        return _WatchedQuery(self.scope["query_string"])

    async def json(self) -> Any:
        return json.loads(await self.body(), object_pairs_hook=_without_repeats)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise HTTPException(422, f"The body has the field {clip(name, 80)!r} more than once.")
    return fields


class StrictRoute(APIRoute):
    """The class of every route that depends on `refuse_unknown_query`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            return await handler(_StrictRequest(request.scope, request.receive))

        return handle


async def refuse_unknown_query(request: Request) -> None:
    query, declared = request.query_params, request.scope["route"].dependant.query_params
    assert isinstance(query, _WatchedQuery)
    names = {field.alias for field in declared}
    lists = {field.alias for field in declared if field.field_info.default_factory is list}
    for name, count in Counter(name for name, _ in query.multi_items()).items():
        if name not in names | query.read:
            known = ", ".join(sorted(names)) or "none"
            raise HTTPException(422, f"query.{clip(name, 80)}: This route has no such parameter. It takes {known}.")
        if count > 1 and name in names - lists:
            raise HTTPException(422, f"query.{name}: Give this parameter once.")


async def refuse_unknown_body(request: Request) -> None:
    """Routes that do take a body have a model that forbids other fields."""
    if request.scope["route"].body_field is None and (await request.body()).strip() not in (b"", b"{}", b"null"):
        raise HTTPException(422, "This route takes no body.")
