"""`create_app`: the routes, their guard and the runner, put together."""

import asyncio
import os
import re
import secrets
import signal
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, FastAPI
from fastapi.security import HTTPBearer

from outlast.agent import Agent
from outlast.errors import UsageError
from outlast.journal import StoreLike, open_store
from outlast.server import api, callbacks, callers, problems, verbs, views
from outlast.server.access import AccessMiddleware
from outlast.server.chat import routes as chat
from outlast.server.runner import ServerRunner
from outlast.server.schemas import Health
from outlast.server.strict import StrictRoute, refuse_unknown_body, refuse_unknown_query
from outlast.service.notifications import Receiver
from outlast.session import GRACE_SECONDS


class App(FastAPI):
    """What `create_app` returns."""

    def __init__(self, runner: ServerRunner) -> None:
        self._runner = runner
        # FastAPI's own documentation pages would skip the sign-in, and load scripts from another site.
        super().__init__(title="Outlast", version=version("outlast"), lifespan=self.lifespan, openapi_url=None)

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Run turns while this is open. A mounted app gets no lifespan of its own, so its host must enter this one."""
        with _on_exit_signal(self._runner.stop):
            async with self._runner.serving():
                yield


def create_app(
    agent: Agent[Any] | Sequence[Agent[Any]] | None = None,
    *,
    store: StoreLike = None,
    deps: Any = None,
    token: str | None = None,
    check: Callable[..., Any] | None = None,
    fleet: bool = False,
    turns: int = 64,
    queue: int = 1000,
    grace: float = GRACE_SECONDS,
    webhook: Receiver | None = None,
    identify: Callable[..., Any] | None = None,
) -> App:
    """An ASGI app, to serve or to mount.

    Args:
        agent: Without one, the app shows sessions and records decisions, and neither makes nor runs any. With a
            list, it runs the sessions of each, and a new session is for the agent that its message names, or the first.
        token: The bearer token. Default: `$OUTLAST_TOKEN`, else a new one, which is printed.
        check: A FastAPI dependency that guards every route but health and callbacks, in place of the token.
            Whoever passes it is an operator, unless there is also an `identify`.
        fleet: Store messages and decisions, and leave the turns to a fleet's workers.
        turns: How many sessions run at once.
        queue: How many more may wait for a slot before a message gets 503.
        grace: The seconds that running tools get at shutdown.
        webhook: A `Webhook`, which is told what each agent's `on_waiting` is.
        identify: A function of the request, or any FastAPI dependency, that gives its `Caller`, or None to refuse
            it. It takes the place of the token. Each caller then reaches only the sessions that it made.
    """
    if token and (check or identify):
        raise UsageError(f"Give a token or {'a check' if check else 'identify'}, not both.")
    opened = open_store(store)
    if fleet and not hasattr(opened, "outbox"):
        raise UsageError("A fleet needs a postgresql:// store.")
    if not (check or identify):
        token = token or os.environ.get("OUTLAST_TOKEN", "").strip() or new_token()
        if not re.fullmatch("[!-~]+", token):
            raise UsageError("The token must be printable ASCII with no spaces, to fit in a header.")

    runner = ServerRunner(agent, opened, deps, fleet=fleet, turns=turns, queue=queue, grace=grace, webhook=webhook)
    app = App(runner)
    # `AccessMiddleware` checks the token before a body is read. The bearer dependency only describes it.
    sign_in = [check] if check else [HTTPBearer(auto_error=False)] if token else []
    checks = [*sign_in, callers.admitting(opened, identify), refuse_unknown_query, refuse_unknown_body]
    public, admitted, operators = (
        APIRouter(route_class=StrictRoute, dependencies=[Depends(each) for each in needs], responses=problems.DESCRIBED)
        for needs in ([refuse_unknown_query], checks, [*checks, callers.operators_only])
    )
    callbacks.add_routes(public, runner)
    api.add_routes(admitted, runner)
    verbs.add_routes(admitted, runner)
    chat.add_routes(admitted, runner)
    views.add_routes(operators, runner)

    @admitted.get("/openapi.json", include_in_schema=False)
    async def description() -> dict[str, Any]:
        return {**app.openapi(), "servers": [{"url": "."}]}

    @public.head("/health", include_in_schema=False)
    @public.get("/health", dependencies=[Depends(refuse_unknown_body)])
    async def health() -> Health:
        """200 while the app takes messages."""
        runner.check_serving()
        return Health(status="ok")

    for router in (public, admitted, operators):
        app.include_router(router)
    app.add_middleware(AccessMiddleware, token=token or None)
    problems.add_handlers(app)
    return app


def new_token() -> str:
    token = secrets.token_urlsafe(24)
    print(f"OUTLAST_TOKEN is not set. Until this process ends, the token is {token}", file=sys.stderr, flush=True)
    return token


@contextmanager
def _on_exit_signal(action: Callable[[], None]) -> Iterator[None]:
    """An ASGI server ends the lifespan only once every response has ended, so event streams must be ended sooner."""
    loop, main = asyncio.get_running_loop(), threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT) if main}
    theirs = {number: handler for number, handler in handlers.items() if callable(handler)}

    def both(number: int, frame: Any) -> None:
        loop.call_soon_threadsafe(action)
        theirs[signal.Signals(number)](number, frame)

    for number in theirs:
        signal.signal(number, both)
    try:
        yield
    finally:
        for number, handler in theirs.items():
            signal.signal(number, handler)
