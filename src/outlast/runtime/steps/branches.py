"""The tasks that a resumable tool's body has started, through `gather`, `wait`, `wait_for` or a task group.

asyncio has no public way to ask who waits for a task, or what a task waits for. If the private attributes that are read
here go away, no branch is seen, and a slow one is cut short and run again at the next wake.
"""

import asyncio
from collections.abc import Awaitable, Callable, Container
from contextvars import ContextVar
from typing import Any

_body: ContextVar[asyncio.Task[Any] | None] = ContextVar("body")


async def as_body(function: Callable[[], Awaitable[Any]]) -> Any:
    """Call a body so that its branches can be found."""
    _body.set(asyncio.current_task())
    return await function()


def any_is_busy(body: asyncio.Future[Any], steps: Container[asyncio.Future[Any]]) -> bool:
    """Whether a branch awaits something other than one of these steps, such as a request that only reads."""
    for task in asyncio.all_tasks():
        # Whoever waits for a task gives it a done callback, which carries the waiter's context variables.
        if any(context.get(_body) is body for _, context in getattr(task, "_callbacks", None) or ()):
            awaited = getattr(task, "_fut_waiter", None)
            waits_for_branches = isinstance(awaited, asyncio.Task) or hasattr(awaited, "_children")
            if awaited not in steps and not waits_for_branches:
                return True
    return False
