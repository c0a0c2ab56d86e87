"""Event loops for code that has none.

Each loop has a thread of its own, and the caller only waits. So an exception that is raised in the caller at any
instant, such as a worker's time limit, never lands inside the runtime or a tool. The work is cancelled instead.

A loop serves one call at a time, and is kept for the next: closing it would break any async client that a tool keeps.
"""

import asyncio
import atexit
import contextvars
import os
import sys
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from outlast.errors import OutlastError, UsageError
from outlast.runtime import greenlets
from outlast.runtime.jobs import background_tasks

T = TypeVar("T")
P = ParamSpec("P")
Interrupt = Callable[[], Coroutine[Any, Any, bool]]
"""Asks the work to stop, after Ctrl-C. It returns whether the work will now end by itself."""
_WAKE_SECONDS = 0.2
"""An exception that another thread sets, as Dramatiq's time limit does, is raised only when the waiter wakes."""


class _BlockingCall:
    """`wait` is for the caller's thread, and the other methods for the loop's."""

    def __init__(self, work: Coroutine[Any, Any, Any]) -> None:
        self._work, self._unfinished = work, threading.Lock()
        self._unfinished.acquire()
        self.task: asyncio.Task[Any] | None = None
        self.exit: BaseException | None = None
        """A `SystemExit` or `KeyboardInterrupt` that was raised on the loop."""
        self.done = False

    def start(self) -> None:
        self.task = asyncio.create_task(self._work)
        self.task.add_done_callback(self._finish)

    def cancel(self) -> None:
        if self.task:  # After its first step, so that its own clean-up runs.
            self.task.get_loop().call_soon(self.task.cancel)
        else:
            self._work.close()
            self.done = True

    def _finish(self, task: asyncio.Task[Any]) -> None:
        if not task.cancelled():
            task.exception()  # Or asyncio would log that of an abandoned call.
        self.done = True
        self._unfinished.release()

    def wait(self) -> None:
        while not self.done:
            self._unfinished.acquire(timeout=_WAKE_SECONDS)


class _LoopThread:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.call: _BlockingCall | None = None
        self._thread = threading.Thread(target=self._serve, name="outlast-loop", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        greenlets.keep_loops_apart()
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            while True:
                try:
                    return runner.get_loop().run_forever()
                except (SystemExit, KeyboardInterrupt) as error:
                    if self.call and self.call.task and not self.call.exit:
                        self.call.exit = error
                        self.call.cancel()

    def run(self, work: Coroutine[Any, Any, T], interrupt: Interrupt | None = None) -> T:
        call = self.call = _BlockingCall(work)
        try:
            self.loop.call_soon_threadsafe(call.start, context=contextvars.copy_context())
            try:
                call.wait()
            except KeyboardInterrupt:
                with suppress(OutlastError):
                    if interrupt and asyncio.run_coroutine_threadsafe(interrupt(), self.loop).result():
                        call.wait()
                raise
        except BaseException:
            self.loop.call_soon_threadsafe(call.cancel)
            call.wait()  # After a second exception, the loop finishes this alone.
            raise
        self.call = None
        if call.exit or call.task is None:
            raise call.exit or asyncio.CancelledError
        result: T = call.task.result()
        return result

    def close(self) -> None:
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()


_idle: list[_LoopThread] = []
_inherited: list[_LoopThread] = []


@contextmanager
def _borrowed() -> Iterator[_LoopThread]:
    greenlets.check_patching()
    try:
        thread = _idle.pop()
    except IndexError:
        thread = _LoopThread()
    process = os.getpid()
    try:
        yield thread
    finally:
        if (thread.call is None or thread.call.done) and process == os.getpid():
            _idle.append(thread)


def is_running() -> bool:
    """Whether this thread is running an event loop."""
    return asyncio._get_running_loop() is not None


def run(work: Coroutine[Any, Any, T], interrupt: Interrupt | None = None) -> T:
    """Wait for async work. If an exception ends the wait, the work is cancelled, and has ended before that goes on."""
    try:
        with _borrowed() as thread:
            return thread.run(_then_clean_up(work), interrupt)
    except UsageError:
        work.close()  # It may have been refused before it began.
        raise


def blocking(function: Callable[P, Coroutine[Any, Any, T]], interrupt: Interrupt | None = None) -> Callable[P, T]:
    """The form of an async function that sync code calls."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        _check_no_loop(function)
        return run(function(*args, **kwargs), interrupt)

    return call


def blocking_iterator(
    function: Callable[P, AsyncGenerator[T, None]], interrupt: Interrupt | None = None
) -> Callable[P, Generator[T, None, None]]:
    """The same for an async generator. Its tasks go on between items, until the iterator is closed or dropped."""

    @wraps(function)
    def iterate(*args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
        _check_no_loop(function)
        items, process = function(*args, **kwargs), os.getpid()
        with _borrowed() as thread:
            try:
                while True:
                    yield thread.run(_awaited(anext(items)), interrupt)
            except StopAsyncIteration:
                pass
            finally:
                # The garbage collector may close it where the loop has no thread, or on that very thread.
                if not (sys.is_finalizing() or process != os.getpid() or asyncio._get_running_loop() is thread.loop):
                    thread.run(_then_clean_up(items.aclose()))

    return iterate


def _check_no_loop(function: Callable[..., Any]) -> None:
    if is_running():
        raise UsageError(
            f"A blocking call cannot be made inside an event loop: use the async `{function.__qualname__}`."
        )


async def _awaited(work: Awaitable[T]) -> T:
    return await work


async def _then_clean_up(work: Awaitable[T]) -> T:
    """The process may end after this call, so a tool that ignored its cancellation is stopped, or recorded, now."""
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
