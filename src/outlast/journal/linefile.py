"""A file of lines that survives a crash at any byte: the form of both a journal and an inbox."""

import asyncio
import os
import threading
from contextlib import suppress

import msgspec

from outlast.errors import JournalWriteError
from outlast.journal.disk import Disk

CHUNK = 2**16
"""Small enough for the allocator to reuse its memory."""
WRITE_PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.5)
"""How long a failed write is waited out, in seconds."""
APPEND = os.O_RDWR | os.O_APPEND | os.O_CREAT
_REMEMBERED_FILES = 1024


def read_lines(disk: Disk, descriptor: int, offset: int) -> bytes:
    """About a chunk of whole lines, or one longer line."""
    pieces: list[bytes] = []
    while piece := disk.read(descriptor, CHUNK, offset):
        if end := piece.rfind(b"\n") + 1:
            return b"".join((*pieces, piece[:end]))
        pieces.append(piece)
        offset += len(piece)
    tail = b"".join(pieces)
    # Editors drop the last line feed, and cutting a whole record for that could repeat an effect.
    try:
        msgspec.json.decode(tail, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):
        return b""
    return tail + b"\n"


def make_folders(disk: Disk, path: str) -> None:
    """Make a folder and those above it, durably."""
    if not disk.exists(path):
        make_folders(disk, os.path.dirname(path))
        with suppress(FileExistsError):
            disk.make_folder(path)
        disk.sync_folder(os.path.dirname(path))


def open_locked(disk: Disk, path: str) -> int | None:
    """Open or make a file and take its lock. None if another has it."""
    while True:
        descriptor = disk.open(path, APPEND)
        try:
            locked = disk.lock(descriptor)
        except OSError:
            disk.close(descriptor)
            raise
        if not locked:
            disk.close(descriptor)
            return None
        if disk.stat(descriptor).st_nlink:
            return descriptor
        close_locked(disk, descriptor)  # Its last holder removed or replaced it.


def close_locked(disk: Disk, descriptor: int) -> None:
    disk.unlock(descriptor)
    disk.close(descriptor)


def is_held(disk: Disk, path: str) -> bool:
    """Whether the file exists and somebody has its lock."""
    try:
        descriptor = disk.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        return disk.is_locked(descriptor)
    finally:
        disk.close(descriptor)


class LineFile:
    """The `Log` of the file store.

    `durable` holds the versions of files as this process left them, fully synced. Opening such a file again needs no
    sync, which matters to a guard: it opens its journal twice for each call.
    """

    def __init__(self, disk: Disk, path: str, size: int, durable: dict[str, object] | None = None) -> None:
        self._disk, self._path, self._durable = disk, path, {} if durable is None else durable
        self._adopted = False
        self._descriptor: int | None = None
        self._synced = self._written = size
        self._failure: str | None = None
        # A task can be cancelled, but its thread writes on: `close` must not pull the descriptor from under it.
        self._in_use = threading.Lock()

    async def adopt(self) -> None:
        """Make the first `size` bytes the whole file, durably."""
        try:
            self._descriptor = self._disk.open(self._path, APPEND)
            version, known = self._disk.version(self._descriptor), self._durable.pop(self._path, None)
            if version is None or version != known or version[0] != self._synced:
                await self._disk.offload(self._adopt)
            self._adopted = True
        except OSError as error:
            await self.close()
            raise self.fail(error.strerror) from error

    async def append(self, lines: bytes) -> None:
        if self._failure:
            raise self.fail(self._failure)
        pauses, start = iter(WRITE_PAUSES), self._synced
        while True:
            try:
                error = await self._disk.offload(self._write, lines[self._written - start :], appending_to=self._path)
            except OSError as sync_error:
                # The kernel may have dropped the pages, so a second sync that succeeds would prove nothing.
                error = sync_error
                break
            if error is None:
                return
            if (pause := next(pauses, None)) is None:
                break
            await asyncio.sleep(pause)
        await self._disk.offload(self._cut_back)
        raise self.fail(error.strerror) from error

    async def close(self) -> None:
        with self._in_use:
            if self._descriptor is not None:
                with suppress(OSError):
                    self._remember(self._descriptor)
                with suppress(OSError):
                    self._disk.close(self._descriptor)
            self._descriptor = None

    def _remember(self, descriptor: int) -> None:
        if self._adopted and not self._failure and (version := self._disk.version(descriptor)):
            if len(self._durable) >= _REMEMBERED_FILES:
                self._durable.clear()
            self._durable[self._path] = version if version[0] == self._synced else None

    def fail(self, cause: str | None) -> JournalWriteError:
        self._failure = cause or "the write failed"
        return JournalWriteError(f"Cannot write {self._path}: {self._failure}. What was recorded before is intact.")

    def _open_descriptor(self) -> int:
        if self._descriptor is None:
            raise self.fail("it is closed")
        return self._descriptor

    def _adopt(self) -> None:
        with self._in_use:
            descriptor = self._open_descriptor()
            size = self._disk.stat(descriptor).st_size
            if size > self._synced:
                self._disk.truncate(descriptor, self._synced)
            elif size < self._synced:
                self._disk.append(descriptor, b"\n")  # The one that `read_lines` supplied.
            if size:
                self._disk.sync(descriptor)
            self._disk.sync_folder(os.path.dirname(self._path))

    def _write(self, rest: bytes) -> OSError | None:
        """Return a write's error, which may pass. Raise a sync's."""
        with self._in_use:
            descriptor = self._open_descriptor()
            try:
                while rest:
                    count = self._disk.append(descriptor, rest)
                    self._written += count
                    rest = rest[count:]
            except OSError as error:
                return error
            self._disk.sync(descriptor)
            self._synced = self._written
            return None

    def _cut_back(self) -> None:
        with self._in_use, suppress(OSError):
            self._disk.truncate(self._open_descriptor(), self._synced)
            self._disk.sync(self._open_descriptor())
