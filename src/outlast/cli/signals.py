"""Stopping on Ctrl-C and SIGTERM, for a turn that has the main thread to itself."""

import asyncio
import signal
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from outlast.errors import OutlastError
from outlast.runtime.jobs import in_background

T = TypeVar("T")


async def with_signals(
    work: Coroutine[Any, Any, T], stoppers: dict[signal.Signals, Callable[[], Awaitable[bool]]]
) -> tuple[T | None, signal.Signals | None]:
    """Return what `work` gives, and the first of these signals that came.

    A stopper returns whether it found a turn to stop. If it did not, or on a second signal, `work` is cancelled and
    gives None. A signal that the program handles or ignores itself is left alone.
    """
    loop, task = asyncio.get_running_loop(), asyncio.ensure_future(work)
    caught: list[signal.Signals] = []

    async def stop(number: signal.Signals) -> None:
        caught.append(number)
        try:
            stopping = len(caught) == 1 and await stoppers[number]()
        except OutlastError:
            stopping = False
        if not stopping:
            task.cancel()

    stops: list[asyncio.Future[Any]] = []
    earlier = {number: signal.getsignal(number) for number in stoppers if _is_ours(number)}
    for number in earlier:
        loop.add_signal_handler(number, lambda number: stops.append(in_background(stop(number))), number)
    try:
        return await task, caught[0] if caught else None
    except asyncio.CancelledError:
        if not caught:
            raise
        return None, caught[0]
    finally:
        await asyncio.gather(*stops)
        for number, handler in earlier.items():
            loop.remove_signal_handler(number)
            signal.signal(number, handler)


def _is_ours(number: signal.Signals) -> bool:
    handler = signal.getsignal(number)
    from_asyncio_run = getattr(getattr(handler, "func", None), "__module__", None) == "asyncio.runners"
    default = from_asyncio_run or handler in (signal.SIG_DFL, signal.default_int_handler)
    return default and threading.current_thread() is threading.main_thread()
