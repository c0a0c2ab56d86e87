"""User code that runs beside the turn's loop, as a task or as a thread, and may go on after we stop waiting."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from outlast.errors import OutcomeUnknown

T = TypeVar("T")
_UNINTERRUPTED = "outlast-uninterrupted"
_background: set[asyncio.Future[Any]] = set()


def in_background(work: Awaitable[Any]) -> asyncio.Future[Any]:
    """Start work that nobody awaits. The loop itself would hold it only weakly."""
    task = asyncio.ensure_future(work)
    _background.add(task)
    task.add_done_callback(_background.discard)
    return task


def background_tasks() -> list[asyncio.Future[Any]]:
    """Those of the running event loop."""
    loop = asyncio.get_running_loop()
    return [task for task in list(_background) if task.get_loop() is loop]


def _mark_seen(future: asyncio.Future[Any]) -> None:
    """Keep asyncio from logging its error. Where the error matters, it is read from `Job.ending`."""
    if not future.cancelled():
        future.exception()


class Interrupted(Exception):
    """The turn was stopped before a user's function had answered."""


class Wakeup:
    """Wakes the one task that sleeps on it, if any."""

    _sleeper: asyncio.Future[None] | None = None

    def sleep(self) -> asyncio.Future[None]:
        self._sleeper = asyncio.get_running_loop().create_future()
        return self._sleeper

    def wake(self, _: object = None) -> None:
        if self._sleeper and not self._sleeper.done():
            self._sleeper.set_result(None)


class Job:
    def __init__(self, function: Callable[[], Any], is_async: bool) -> None:
        self._thread: concurrent.futures.Future[Any] | None = None
        self.future: asyncio.Future[Any]
        self._inner: asyncio.Future[Any] | None = None
        self.ended = Wakeup()
        self.started = True
        """False if the system refused a thread, so that the function was never called."""
        if is_async:
            self.future = asyncio.create_task(self._run(function))
            return
        self._thread = concurrent.futures.Future()
        self._thread.set_running_or_notify_cancel()
        self.future = asyncio.wrap_future(self._thread)
        self.future.add_done_callback(self.ended.wake)
        self._loop = asyncio.get_running_loop()
        arguments = (self._call, function, self._thread)
        # A daemon, so that a tool that hangs cannot keep its process from ending.
        thread = threading.Thread(
            target=contextvars.copy_context().run, args=arguments, name="outlast-tool", daemon=True
        )
        try:
            thread.start()
        except RuntimeError as error:
            self.started = False
            self._thread.set_exception(error)

    async def _run(self, function: Callable[[], Awaitable[Any]]) -> Any:
        try:
            return await function()
        finally:
            self.ended.wake()  # A callback would take one more pass of the loop.

    def _call(self, function: Callable[[], Any], future: concurrent.futures.Future[Any]) -> None:
        try:
            value = function()
            if inspect.isawaitable(value):  # A plain wrapper around an async function.
                value = asyncio.run_coroutine_threadsafe(self._await(value), self._loop).result()
        except StopIteration as error:  # No asyncio future can hold one.
            future.set_exception(RuntimeError(repr(error)))
        except SystemExit as error:  # As argparse raises. In a thread it is no reason to end every other session.
            future.set_exception(OutcomeUnknown(f"it called exit({error.code!r})"))
        except asyncio.CancelledError:  # From the tool's own event loop. It must not pass for our caller's.
            future.set_exception(OutcomeUnknown("it was cancelled"))
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(value)

    async def _await(self, awaitable: Awaitable[Any]) -> Any:
        self._inner = asyncio.ensure_future(awaitable)
        if self.future.cancelled():
            self._inner.cancel()
        try:
            return await self._inner
        except Exception:
            if self.future.cancelled():  # An error on the way out of an interruption says nothing of the effect.
                raise asyncio.CancelledError from None
            raise

    @property
    def cancelled(self) -> bool:
        """Of a job that has ended."""
        return self.ending.cancelled() or isinstance(self.ending.exception(), concurrent.futures.CancelledError)

    @property
    def ending(self) -> asyncio.Future[Any] | concurrent.futures.Future[Any]:
        return self._thread or self.future

    async def stop(self) -> None:
        """Interrupt a task and give it a moment to clean up. A thread can only be left."""
        if not self.future.done():
            task = self._inner if self._thread else self.future
            for future in {self.future, task or self.future}:
                future.cancel()
            if task:
                task.add_done_callback(_mark_seen)
                await asyncio.wait([in_background(task)], timeout=1)
        else:
            _mark_seen(self.future)

    def afterwards(self, follow_up: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run something when the job ends, even if its event loop has gone by then."""

        def start(_: object) -> None:
            try:
                asyncio.get_running_loop()
            except RuntimeError:
                asyncio.run(follow_up())
            else:
                in_background(follow_up())

        self.ending.add_done_callback(start)


async def called(
    function: Callable[..., Any],
    *arguments: Any,
    timeout: float | None = None,
    watch: Callable[[Job], Awaitable[object]] | None = None,
) -> Any:
    """What a user's function returns. A sync one gets a thread, so that it blocks no other session.

    `watch` takes the place of the plain wait, and may raise to end it early.
    """
    job = Job(lambda: function(*arguments), inspect.iscoroutinefunction(function))
    try:
        await (watch(job) if watch else asyncio.wait([job.future], timeout=timeout))
        if not job.future.done() or job.future.cancelled():
            raise TimeoutError(f"It gave no answer in {timeout} s, or was cancelled.")
        return job.future.result()
    finally:
        await job.stop()


async def uninterrupted(work: Coroutine[Any, Any, T], on_cancel: Callable[[], None] = lambda: None) -> T:
    """Do `work` in a task that the caller's cancellation does not reach. That is raised once the work has ended."""
    if (caller := asyncio.current_task()) and caller.get_name() == _UNINTERRUPTED:
        return await work
    task, ended = asyncio.create_task(work, name=_UNINTERRUPTED), Wakeup()
    task.add_done_callback(ended.wake)
    try:
        await ended.sleep()
    except asyncio.CancelledError:
        on_cancel()
        while not task.done():
            with suppress(asyncio.CancelledError):
                await ended.sleep()
        _mark_seen(task)
        raise
    return task.result()
