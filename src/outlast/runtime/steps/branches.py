"""The tasks that a resumable tool's body has started, and what each of them waits for.

asyncio tells neither. So each coroutine is wrapped: what it yields is the future that it awaits, and while it runs, the
loop's task factory wraps the coroutines of the tasks that it starts.
"""

import asyncio
from collections.abc import Awaitable, Callable, Container, Coroutine
from functools import partial
from typing import Any


class Branches:
    def __init__(self) -> None:
        self._live: set[_Branch] = set()

    async def run(self, body: Callable[[], Awaitable[Any]]) -> Any:
        async def call() -> Any:
            return await body()

        return await _Branch(call(), self._live)

    def any_is_busy(self, steps: Container[asyncio.Future[Any]]) -> bool:
        """Whether a branch awaits something other than one of these steps, such as a request that only reads."""
        return any(not (branch.awaited in steps or _joins_tasks(branch.awaited)) for branch in self._live)


def _joins_tasks(awaited: object) -> bool:
    """A task and the result of `gather` are both of a subclass of `Future`."""
    return isinstance(awaited, asyncio.Future) and type(awaited) is not asyncio.Future


class _Branch(Coroutine[Any, Any, Any]):
    def __init__(self, coroutine: Coroutine[Any, Any, Any], live: set["_Branch"]) -> None:
        self._coroutine, self._live = coroutine, live
        self.awaited: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)  # Debuggers and anyio read a task's `cr_frame` and the like.

    def __await__(self) -> Any:
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: Any) -> Any:
        return self._resume(self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        return self._resume(self._coroutine.throw, *error)

    def close(self) -> None:
        self._live.discard(self)
        self._coroutine.close()

    def _resume(self, method: Callable[..., Any], *arguments: Any) -> Any:
        loop = asyncio.get_running_loop()
        usual = loop.get_task_factory()
        loop.set_task_factory(partial(self._start, usual))
        try:
            self.awaited = method(*arguments)
            return self.awaited
        except BaseException:
            self._live.discard(self)
            raise
        finally:
            loop.set_task_factory(usual)

    def _start(self, usual: Any, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        if asyncio.iscoroutine(coroutine):  # asyncio itself refuses anything else.
            self._live.add(coroutine := _Branch(coroutine, self._live))
        return usual(loop, coroutine, **options) if usual else asyncio.Task(coroutine, loop=loop, **options)
