"""The system calls that the file store makes, in one place, so that a simulation can stand in for them."""

import asyncio
import fcntl
import os
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from outlast.journal import locks

T = TypeVar("T")
_Job = tuple[asyncio.Future[Any], Callable[..., Any], tuple[Any, ...]]


class _Threads:
    """Threads for calls that wait on the disk. A hop costs far less than through an executor, and a step has two."""

    MOST = 64

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._idle: list[None] = []
        self._count = 0

    def run(self, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        try:
            self._idle.pop()
        except IndexError:
            if self._count < self.MOST:
                self._count += 1
                threading.Thread(target=self._serve, name="outlast-disk", daemon=True).start()
        self._jobs.put((future, function, args))
        return future

    def _serve(self) -> None:
        while True:
            self._do(*self._jobs.get())

    def _do(self, future: asyncio.Future[Any], function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        result, error = None, None
        try:
            result = function(*args)
        except BaseException as raised:
            error = raised
        if len(self._idle) < self._count:
            self._idle.append(None)
        with suppress(RuntimeError):  # The loop has closed, so nobody waits.
            future.get_loop().call_soon_threadsafe(_settle, future, result, error)


def _settle(future: asyncio.Future[Any], result: Any, error: BaseException | None) -> None:
    if future.cancelled():
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(result)


_threads = _Threads()


class Disk:
    async def offload(self, function: Callable[..., T], *args: Any) -> T:
        """Run something that blocks, off the event loop."""
        return await _threads.run(function, *args)

    def open(self, path: str, flags: int) -> int:
        return os.open(path, flags, 0o600)

    def close(self, descriptor: int) -> None:
        os.close(descriptor)

    def read(self, descriptor: int, length: int, offset: int) -> bytes:
        return os.pread(descriptor, length, offset)

    def append(self, descriptor: int, data: bytes) -> int:
        """Return how much was written, which may not be all."""
        return os.write(descriptor, data)

    def truncate(self, descriptor: int, size: int) -> None:
        os.ftruncate(descriptor, size)

    def sync(self, descriptor: int) -> None:
        if sys.platform == "darwin":
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # There, fsync stops at the drive's cache.
        else:
            os.fdatasync(descriptor)

    def sync_folder(self, path: str) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def stat(self, descriptor: int) -> os.stat_result:
        return os.fstat(descriptor)

    def exists(self, path: str) -> bool:
        return os.access(path, os.F_OK)

    def names(self, folder: str) -> list[str]:
        return os.listdir(folder)

    def make_folder(self, path: str) -> None:
        os.mkdir(path, 0o700)

    def rename(self, source: str, target: str) -> None:
        os.replace(source, target)

    def remove(self, path: str) -> None:
        os.unlink(path)

    def lock(self, descriptor: int) -> bool:
        return locks.lock(descriptor)

    def is_locked(self, descriptor: int) -> bool:
        return locks.is_locked(descriptor)

    def unlock(self, descriptor: int) -> None:
        locks.unlock(descriptor)
