"""The system calls that the file store makes, in one place, so that a simulation can stand in for them."""

import fcntl
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from time import perf_counter, time_ns
from typing import Any, NamedTuple, TypeVar

from outlast.journal import locks
from outlast.journal.folder_database import FileDatabase, IndexDatabase
from outlast.journal.threads import Threads

T = TypeVar("T")
_threads = Threads("outlast-disk")
may_block: ContextVar[bool] = ContextVar("may_block", default=False)
"""Set by sync code whose event loop has nothing else to do, so that handing a call to a thread would only cost time."""


class _Streak:
    """Notices that one journal is being appended to alone, on a disk that syncs quickly.

    Handing such an append to a thread costs more CPU than the append does, and there is no other sync to overlap it
    with. So it is made on the event loop, if the disk's last call was for the same journal and its last 16 were quick.
    """

    LENGTH, QUICK_SECONDS = 16, 0.001

    def __init__(self) -> None:
        self._path: str | None = None
        self._count = 0

    def allows(self, path: str | None) -> bool:
        is_alone, self._path = path is not None and path == self._path, path
        return is_alone and self._count >= self.LENGTH

    def timed(self, function: Callable[..., T], args: tuple[Any, ...]) -> T:
        began = perf_counter()
        result = function(*args)
        self._count = self._count + 1 if perf_counter() - began < self.QUICK_SECONDS else 0
        return result


_streak = _Streak()


class FileSignature(NamedTuple):
    """It differs once a file has been written or replaced."""

    size: int
    modified: int
    inode: int


@cache
def _boot_id() -> str:
    if sys.platform == "darwin":
        import subprocess

        return subprocess.check_output(["/usr/sbin/sysctl", "-n", "kern.bootsessionuuid"], text=True).strip()
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:  # Then each process must take it that the power was cut.
        return os.urandom(16).hex()


class Disk:
    async def offload(self, function: Callable[..., T], *args: Any, appending_to: str | None = None) -> T:
        """Run something that blocks: in a thread, unless it is known to be quick."""
        if may_block.get():
            return function(*args)
        if _streak.allows(appending_to):
            return _streak.timed(function, args)
        return await _threads.run(_streak.timed, function, args)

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

    def version(self, descriptor: int) -> tuple[int, ...] | None:
        """Changes whenever the file is written, renamed or replaced. None if there is no telling."""
        stat = os.fstat(descriptor)
        return stat.st_size, stat.st_dev, stat.st_ino, stat.st_ctime_ns

    def exists(self, path: str) -> bool:
        return os.access(path, os.F_OK)

    def names(self, folder: str) -> list[str]:
        return os.listdir(folder)

    def is_writable(self, folder: str) -> bool:
        return os.access(folder, os.W_OK)

    def signature(self, path: str) -> FileSignature | None:
        """None if there is no such file."""
        try:
            stat = os.stat(path)
        except FileNotFoundError:
            return None
        return FileSignature(stat.st_size, stat.st_mtime_ns, stat.st_ino % 2**63)

    def stamp(self, folder: str) -> str:
        """Changes with the names in the folder, with `touch`, in a copy, and when the machine restarts."""
        stat = os.stat(folder)
        return f"{_boot_id()} {stat.st_ino} {stat.st_mtime_ns} {stat.st_ctime_ns}"

    def touch(self, folder: str) -> None:
        with suppress(OSError):
            try:  # The kernel's own times are coarse, so they would hide a change within the same few milliseconds.
                os.utime(folder, ns=(now := time_ns(), now))
            except PermissionError:  # Only its owner may choose the time.
                os.utime(folder)

    def database(self, home: str) -> IndexDatabase:
        return FileDatabase(home)

    def link(self, source: str, target: str) -> None:
        os.link(source, target)

    def make_folder(self, path: str) -> None:
        os.mkdir(path, 0o700)

    def remove_folder(self, path: str) -> None:
        os.rmdir(path)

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
