"""The file store's SQLite database: opening it, sharing it among threads and processes, and replacing it."""

import asyncio
import atexit
import logging
import os
import secrets
import shutil
import sqlite3
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol, TypeVar

from outlast.errors import StoreError

T = TypeVar("T")
Work = Callable[[sqlite3.Connection], T]
log = logging.getLogger("outlast")

_SCHEMA = Path(__file__).with_name("folder_schema.sql").read_text()
_VERSION = zlib.crc32(_SCHEMA.encode()) >> 1
_PATIENCE_SECONDS = 60
_OPEN_DATABASES = 4
_BUSY = sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL
_DAMAGED = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB


class IndexDatabase(Protocol):
    """Tables that are derived from the journals. A power cut may take the last commits, and damage all of them."""

    async def transact(self, work: Work[T], *, write: bool = True) -> T:
        """Run `work` in one transaction, on this thread. Those that write run one at a time, in all processes.

        `work` must be short, and may be run again if its transaction fails. Faults raise `StoreError`.
        """

    def discard(self) -> None:
        """Start again with empty tables."""

    def announce(self) -> None:
        """Change the `version` for all processes. Call it after the commit that they must see."""

    def version(self) -> object:
        """Much cheaper than a transaction. It also changes when the tables are replaced."""


def _in_transaction(connection: sqlite3.Connection, work: Work[T], write: bool) -> T:
    try:
        connection.execute("begin immediate" if write else "begin")
        result = work(connection)
        connection.execute("commit")
        return result
    finally:
        connection.rollback()


def _connect(path: str) -> sqlite3.Connection:
    return sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)


def _make_tables(connection: sqlite3.Connection) -> None:
    connection.executescript(f"begin immediate; {_SCHEMA} pragma user_version = {_VERSION}; commit")


class MemoryDatabase:
    """For a folder that cannot be written."""

    def __init__(self) -> None:
        self.discard()

    async def transact(self, work: Work[T], *, write: bool = True) -> T:
        with _lock:
            return _in_transaction(self.connection, work, write)

    def discard(self) -> None:
        self.connection = _connect(":memory:")
        _make_tables(self.connection)
        self.announce()

    def announce(self) -> None:
        self._version = object()

    def version(self) -> object:
        return self._version


class _Busy(Exception):
    pass


class _Unusable(Exception):
    pass


_lock = threading.RLock()
_connections: dict[str, tuple[sqlite3.Connection, object]] = {}
"""By path, with the identity of their files. The most recently used is last."""


def _close(path: str) -> None:
    if opened := _connections.pop(path, None):
        opened[0].close()


def _close_all() -> None:
    with _lock:
        for path in list(_connections):
            _close(path)


def _before_fork() -> None:
    # A child would believe that it had its parent's locks, even on a connection of its own.
    _lock.acquire()
    _close_all()


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(before=_before_fork, after_in_parent=lambda: _lock.release(), after_in_child=_after_fork_in_child)
atexit.register(_close_all)


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except FileNotFoundError:
        return None


class FileDatabase:
    """A database in a folder of its own, so that it and its write-ahead log can be replaced in one step."""

    def __init__(self, home: str) -> None:
        self._home, self._path = home, f"{home}/index.sqlite"

    async def transact(self, work: Work[T], *, write: bool = True) -> T:
        waited, pause, replaced = 0.0, 0.001, False
        while True:
            try:
                with _lock:
                    return self._try(work, write)
            except _Unusable as problem:
                if replaced:
                    raise self._failure(problem) from problem
                log.warning("The index %s is rebuilt from the journals: %s.", self._path, problem)
                replaced = True
            except _Busy:  # SQLite could wait by itself, but that would block the event loop.
                if waited > _PATIENCE_SECONDS:
                    raise self._failure(f"another process has held it for {_PATIENCE_SECONDS} seconds") from None
                await asyncio.sleep(pause)
                waited, pause = waited + pause, min(pause * 1.2, 0.01)

    def discard(self) -> None:
        with _lock:
            _close(self._path)
            with suppress(FileNotFoundError):
                os.rename(self._home, old := f"{self._home}-{secrets.token_hex(8)}")
                shutil.rmtree(old, ignore_errors=True)

    def announce(self) -> None:
        # A random time, since a file system may round the present one to the same second as the last.
        with suppress(FileNotFoundError):
            os.utime(self._home, ns=(then := time.time_ns() - secrets.randbelow(10**15), then))

    def version(self) -> object:
        try:
            stat = os.stat(self._home)
        except FileNotFoundError:
            return object()
        return stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns

    def _failure(self, why: object) -> StoreError:
        return StoreError(f"Cannot use the index {self._path}: {why}.")

    def _identity(self) -> tuple[int | None, int | None]:
        return _inode(self._path), _inode(f"{self._path}-wal")

    def _try(self, work: Work[T], write: bool) -> T:
        identity = self._identity()
        try:
            connection = self._connection(identity)
            if connection.in_transaction:  # A finalizer or a signal handler has interrupted this very thread.
                raise _Busy
            return _in_transaction(connection, work, write)
        except (sqlite3.Error, _Unusable) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in _BUSY:
                raise _Busy from error
            _close(self._path)
            if identity[0] not in (None, _inode(self._path)):  # Another process has replaced it meanwhile.
                raise _Busy from error
            if code in _DAMAGED or isinstance(error, _Unusable):
                self.discard()
                raise _Unusable(error) from error
            raise self._failure(error) from error

    def _connection(self, identity: object) -> sqlite3.Connection:
        if (opened := _connections.get(self._path)) and opened[1] == identity:
            _connections[self._path] = _connections.pop(self._path)
            return opened[0]
        _close(self._path)
        if len(_connections) >= _OPEN_DATABASES:
            _close(next(iter(_connections)))
        self._make_file()
        connection = _connect(self._path)
        try:
            self._prepare(connection)
        except BaseException:
            connection.close()
            raise
        _connections[self._path] = connection, self._identity()
        return connection

    def _make_file(self) -> None:
        """As private as the journals. SQLite gives its other files the same mode and owner."""
        with suppress(FileExistsError):
            os.mkdir(self._home, 0o700)
        with suppress(FileExistsError):  # Closing a file that exists would release SQLite's locks on it.
            os.close(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
            if os.geteuid() == 0:  # `sudo outlast sessions` must not lock the service out of its store.
                owner = os.stat(os.path.dirname(self._home))
                with suppress(OSError):
                    for path in self._home, self._path:
                        os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)

    def _prepare(self, connection: sqlite3.Connection) -> None:
        def version() -> int:
            return int(connection.execute("pragma user_version").fetchone()[0])

        connection.execute("pragma synchronous = normal")  # A commit is not synced, and only a checkpoint is.
        connection.execute("pragma journal_mode = wal")
        if not version():
            try:
                _make_tables(connection)
            except sqlite3.OperationalError as error:
                connection.rollback()
                if error.sqlite_errorcode != sqlite3.SQLITE_ERROR:  # That says the tables exist, and another made them.
                    raise
        if version() != _VERSION:
            raise _Unusable("its tables are not those of this release")
