"""Event loops for code that has none.

`asyncio.run` closes its loop, which breaks any async client that a tool keeps between calls. So a loop is kept for the
next call, from whichever thread that comes.
"""

import asyncio
import atexit
import contextvars
import os
from collections.abc import Coroutine
from typing import Any, TypeVar

from outlast.runtime.jobs import background_tasks

T = TypeVar("T")
_idle: list[asyncio.Runner] = []
_inherited: list[asyncio.Runner] = []


def is_running() -> bool:
    """Whether this thread is running an event loop."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def run(work: Coroutine[Any, Any, T]) -> T:
    try:
        runner = _idle.pop()
    except IndexError:
        runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    try:
        result = runner.run(_then_clean_up(work), context=contextvars.copy_context())
    except Exception:
        _idle.append(runner)
        raise
    except BaseException:
        runner.close()  # The loop may have stopped in mid-turn. Closing it cancels what is left.
        raise
    _idle.append(runner)
    return result


async def _then_clean_up(work: Coroutine[Any, Any, T]) -> T:
    """A tool that ignored its cancellation must not be frozen now, and then act during some later call."""
    try:
        return await work
    finally:
        for task in (tasks := background_tasks()):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        while tasks := background_tasks():  # Their late results.
            await asyncio.gather(*tasks, return_exceptions=True)


def _close() -> None:
    while _idle:
        _idle.pop().close()


def _leave_to_parent() -> None:
    # A forked child shares these loops' descriptors with its parent, so it must neither run nor close them.
    _inherited.extend(_idle)
    _idle.clear()


atexit.register(_close)
os.register_at_fork(after_in_child=_leave_to_parent)
