"""Connections: the URL, and a pool that serves any thread and event loop.

psycopg's own async pool is tied to the loop that opened it, and a store serves many. Its sync pool would need a
thread for each query, which `benchmarks/pools.py` shows to take more CPU.
"""

import asyncio
import os
import re
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakSet

import psycopg
from psycopg.conninfo import conninfo_attempts, conninfo_to_dict

from outlast.errors import StoreError, UsageError
from outlast.journal.postgres.schema import migrate
from outlast.journal.threads import Threads

T = TypeVar("T")
Row = tuple[Any, ...]
Cursor = psycopg.AsyncCursor[Row]

RETRY_SECONDS = 0.1
PRIMARY_ONLY: dict[str, Any] = {"target_session_attrs": "read-write"}
_DEFAULTS = {
    "application_name": "outlast",
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 30_000,
}
BACKEND = "select pg_backend_pid(), current_setting('default_transaction_isolation')"
READ_COMMITTED = "set default_transaction_isolation = 'read committed'"
_IDLE_SECONDS = 2.0

threads = Threads("outlast-postgres-call")
connections: WeakSet[psycopg.BaseConnection[Row]] = WeakSet()


def _close_in_child() -> None:
    # The sockets are the parent's: the child must neither keep them open nor say goodbye on them.
    with open(os.devnull) as nowhere:
        for connection in connections:
            if not connection.closed:
                os.dup2(nowhere.fileno(), connection.fileno(), inheritable=False)
                connection.pgconn.finish()


os.register_at_fork(after_in_child=_close_in_child)


def parse_url(url: str) -> tuple[dict[str, Any], str]:
    """The arguments for connecting, and the URL without its secrets."""
    try:
        given = conninfo_to_dict(url)
    except (psycopg.Error, ValueError):  # Its message may quote the password.
        given = None
    # An unescaped @ or / would turn part of a password into a host, a port or a database, which errors show.
    shape = re.fullmatch(r"postgres(?:ql)?://(?:[^@/]*@)?([^@?]*)(?:\?.*)?", url)
    if given is None or not shape or not re.fullmatch(r"[\d,]*", str(given.get("port", ""))):
        raise UsageError(
            "The PostgreSQL URL cannot be read. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE?OPTION=VALUE, "
            "with any @, / or % in the password percent-encoded."
        )
    user = f"{given['user']}@" if "user" in given else ""
    # Given several servers, libpq takes the first that answers, even a standby.
    hosts = f"{given.get('host') or os.environ.get('PGHOST')} {given.get('hostaddr')}"
    if "," in hosts and "PGTARGETSESSIONATTRS" not in os.environ:
        given = {**PRIMARY_ONLY, **given}
    # With no encoding named, a SQL_ASCII database would give its text as bytes.
    return _DEFAULTS | given | {"autocommit": True, "client_encoding": "UTF8"}, f"postgresql://{user}{shape[1]}"


def detect_pooler(connection: psycopg.BaseConnection[Row], backend: Row) -> bool:
    """Whether a pooler is in between, given the row of `BACKEND`. A pooler gives its clients a made-up process id.

    Its mode cannot be told, and in transaction mode any statement may run in another client's server session. So such
    a connection must leave nothing there: no setting, prepared statement, lock or `LISTEN`.
    """
    pid, isolation = backend
    if pid == connection.info.backend_pid:
        return False
    connection.prepare_threshold = None
    if isolation != "read committed":
        raise StoreError(
            f"Behind a pooler such as PgBouncer, Outlast needs read committed as its role's default, not {isolation}. "
            f"Run this, and have the pooler reconnect: alter role {connection.info.user} {READ_COMMITTED}"
        )
    return True


class Pool:
    """At most `size` connections, opened when needed and lent to one task at a time.

    Behind a pooler, idle ones are closed, since in session mode each keeps another client waiting.
    """

    def __init__(self, arguments: dict[str, Any], name: str, size: int) -> None:
        self._arguments, self._name = arguments, name
        self._lock = threading.Lock()
        self._free: list[Cursor | None] = [None] * size
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._handed: dict[asyncio.Future[None], Cursor | None] = {}
        """What each waiter has been given, until it wakes. Its event loop may be another thread's."""
        self._is_behind_pooler = False
        self._idle_since: dict[Cursor, float] = {}
        self._idle_timer: threading.Timer | None = None

    async def run(self, work: Callable[[Cursor], Awaitable[T]], patience: float) -> T:
        """Do work that is safe to repeat. If the connection is lost, try once more, and on for `patience` seconds."""
        deadline = time.monotonic() + patience
        cursor = await self._take()
        first_try, arguments = True, self._arguments
        try:
            while True:
                try:
                    if cursor is None or cursor.connection.closed:
                        cursor = None
                        cursor = await self._connect(arguments)
                    return await work(cursor)
                except psycopg.Error as error:
                    if cursor and isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
                        # The server's name may lead to a new primary by now, which only a new connection can find.
                        cursor.connection.pgconn.finish()
                        arguments = arguments | PRIMARY_ONLY
                    lost = cursor.connection.closed if cursor else isinstance(error, psycopg.OperationalError)
                    if not (lost and (time.monotonic() < deadline or (cursor and first_try))):
                        raise describe(error, self._name) from error
                await asyncio.sleep(0 if first_try else RETRY_SECONDS)
                first_try = False
        finally:
            if cursor and cursor.connection.pgconn.transaction_status != psycopg.pq.TransactionStatus.IDLE:
                cursor.connection.pgconn.finish()
            self._give(cursor)

    def close(self) -> None:
        """Close the connections that are not lent."""
        with self._lock:
            for cursor in filter(None, self._free):
                cursor.connection.pgconn.finish()
            if self._idle_timer:
                self._idle_timer.cancel()

    async def _take(self) -> Cursor | None:
        with self._lock:
            if self._free:
                if cursor := self._free.pop():
                    self._idle_since.pop(cursor, None)
                return cursor
            self._waiting.append(turn := asyncio.get_running_loop().create_future())
        try:
            await turn
        except asyncio.CancelledError:
            with self._lock, suppress(ValueError):
                self._waiting.remove(turn)
            if turn in self._handed:
                self._give(self._handed.pop(turn))
            raise
        return self._handed.pop(turn)

    def _give(self, cursor: Cursor | None) -> None:
        with self._lock:
            while self._waiting:
                self._handed[turn := self._waiting.popleft()] = cursor
                if _wake(turn):
                    return
                del self._handed[turn]
            self._free.append(cursor)
            if cursor and self._is_behind_pooler:
                self._idle_since[cursor] = time.monotonic()
                self._watch_idle()

    def _watch_idle(self) -> None:
        """With the lock held. It takes a thread, as the event loop that used a connection may have ended."""
        if self._idle_since and self._idle_timer is None:
            timer = threading.Timer(min(self._idle_since.values()) + _IDLE_SECONDS - time.monotonic(), self._close_idle)
            timer.daemon = True
            with suppress(RuntimeError):  # No thread can be started now. The next query tries again.
                timer.start()
                self._idle_timer = timer

    def _close_idle(self) -> None:
        with self._lock:
            for cursor, since in list(self._idle_since.items()):
                if time.monotonic() >= since + _IDLE_SECONDS:
                    cursor.connection.pgconn.finish()
                    del self._idle_since[cursor]
            self._idle_timer = None
            self._watch_idle()

    async def _connect(self, arguments: dict[str, Any]) -> Cursor:
        connection = await psycopg.AsyncConnection.connect(**await threads.run(_resolved, arguments))
        connections.add(connection)
        try:
            [backend] = await (await connection.execute(BACKEND)).fetchall()
            self._is_behind_pooler = detect_pooler(connection, backend)
            if not self._is_behind_pooler:
                await connection.execute(READ_COMMITTED)
            await migrate(connection, self._name)
        except BaseException:
            connection.pgconn.finish()
            raise
        return psycopg.AsyncRawCursor(connection)


def _wake(turn: asyncio.Future[None]) -> bool:
    """False if its event loop has been closed."""
    if (loop := turn.get_loop()) is not asyncio._get_running_loop():
        try:
            loop.call_soon_threadsafe(_wake, turn)
        except RuntimeError:
            return False
    elif not turn.done():
        turn.set_result(None)
    return True


def _resolved(arguments: dict[str, Any]) -> dict[str, Any]:
    """With each host's addresses. psycopg would look them up in asyncio's default executor, which tools can fill."""
    attempts = conninfo_attempts(arguments)
    if not any("hostaddr" in attempt for attempt in attempts):
        return arguments
    keys = [key for key in ("host", "hostaddr", "port") if any(key in attempt for attempt in attempts)]
    return arguments | {key: ",".join(str(attempt.get(key, "")) for attempt in attempts) for key in keys}


def describe(error: psycopg.Error, name: str) -> StoreError:
    return StoreError(f"Cannot use {name}: {error.diag.message_primary or ' '.join(str(error).split())}")


async def value(cursor: Cursor, query: str, *parameters: object) -> Any:
    """The first column of the first row, or None."""
    await cursor.execute(query, parameters or None)
    row = await cursor.fetchone()
    return row[0] if row else None
