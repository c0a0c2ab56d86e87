"""Threads for the stores' blocking calls.

They are not asyncio's default executor, which users' tools can fill. They are no `ThreadPoolExecutor` either: a step
makes two such calls, and `benchmarks/pools.py` shows how much more CPU each would take there.
"""

import asyncio
import os
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_Job = tuple[asyncio.Future[Any], Callable[..., Any], tuple[Any, ...]]
_Outcome = tuple[asyncio.Future[Any], Any, BaseException | None]
_MOST = 64


class Threads:
    """Starts threads as they are needed, and keeps them for the life of the process."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._idle: list[None] = []  # One entry for each idle thread. Popping a list needs no lock.
        self._count = 0
        self._lock = threading.Lock()
        self._finished: dict[asyncio.AbstractEventLoop, list[_Outcome]] = {}
        """Those that end before their loop has woken share one wake-up."""

    def run(self, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        if self._find_thread():
            self._jobs.put((future, function, args))
        else:  # Blocking the event loop for one call is better than failing to record a result.
            _settle(future, *_call(function, args))
        return future

    def _find_thread(self) -> bool:
        """False if a new thread is needed and the system refuses it."""
        try:
            self._idle.pop()
        except IndexError:
            if self._count < _MOST:
                try:
                    threading.Thread(target=self._serve, name=self._name, daemon=True).start()
                except RuntimeError:
                    return False
                self._count += 1
        return True

    def _serve(self) -> None:
        while True:
            self._do(*self._jobs.get())

    def _do(self, future: asyncio.Future[Any], function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        result, error = _call(function, args)
        if len(self._idle) < self._count:
            self._idle.append(None)
        with self._lock:
            finished = self._finished.setdefault(loop := future.get_loop(), [])
            finished.append((future, result, error))
            if len(finished) > 1 and not loop.is_closed():
                return
        try:
            loop.call_soon_threadsafe(self._settle_all, loop)
        except RuntimeError:  # The loop has closed, so nobody waits.
            with self._lock:
                self._finished.pop(loop, None)

    def _settle_all(self, loop: asyncio.AbstractEventLoop) -> None:
        with self._lock:
            finished = self._finished.pop(loop, [])
        for outcome in finished:
            _settle(*outcome)


def _call(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, BaseException | None]:
    try:
        return function(*args), None
    except BaseException as error:
        return None, error


def _settle(future: asyncio.Future[Any], result: Any, error: BaseException | None) -> None:
    if future.cancelled():
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(result)
