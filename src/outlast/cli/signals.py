"""Stopping on Ctrl-C and SIGTERM."""

import asyncio
import signal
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
    return from_asyncio_run or handler in (signal.SIG_DFL, signal.default_int_handler)


def stop_on_signal() -> asyncio.Event:
    """An event that SIGTERM or Ctrl-C sets. The same signal again ends the process at once."""
    stop = asyncio.Event()

    def stop_gently(number: signal.Signals) -> None:
        signal.signal(number, signal.SIG_DFL)
        stop.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop_gently, number)
    return stop
