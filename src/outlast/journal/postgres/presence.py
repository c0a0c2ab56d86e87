"""The one lasting connection of a process. It shows that the process is alive, and hears the database's news."""

import secrets
import select
import threading
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any
from uuid import UUID, uuid4

import psycopg

from outlast.journal.postgres.pool import RETRY_SECONDS, Row, connections

RELEASE = "update outlast.trees set epoch = null, holder = null where id = $1 and epoch = $2"
_SWEEP_SECONDS = 1.0
# The server drops the lock of a machine that has been silent for about half a minute.
_SETTINGS = """
    set tcp_keepalives_idle = 10; set tcp_keepalives_interval = 5; set tcp_keepalives_count = 4;
    set tcp_user_timeout = 30000; set default_transaction_isolation = 'read committed'; listen outlast
"""


class Lease:
    """What this process knows of one of its writers. Tasks and the listening thread both change it."""

    def __init__(self, root_id: str) -> None:
        self.root_id, self.epoch = root_id, uuid4()
        self.granted = self.displaced = False
        self.news = self._checked = object()

    def has_mail(self) -> bool:
        return self.displaced or self.news is not self._checked

    def ring(self) -> None:
        self.news = object()

    def note(self, mail: bool | None, news: object) -> None:
        """Take a query's word on the inbox. `news` is from before it was sent, so that no later ring is lost."""
        if mail is None:
            self.displaced = True
        elif mail:
            self.ring()
        else:
            self._checked = news


class Presence:
    """Holds the advisory lock `holder`, and takes it again whenever the connection is lost. Its methods block."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.holder = secrets.randbits(63)
        self.leases: dict[UUID, Lease] = {}
        self.waiters: dict[Future[None], str] = {}
        """Each with the notification that it waits for."""
        self.connection: psycopg.Connection[Row] | None = None
        self._arguments = arguments
        self._followed: set[str] = set()
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="outlast-postgres", daemon=True)

    def follow(self, session_id: str | None = None) -> None:
        """Be connected, and make the appends to this journal notify."""
        with self._lock:
            connection = self._connected()
            if self._thread.ident is None:
                self._thread.start()
            if session_id and session_id not in self._followed:
                connection.execute("select pg_advisory_lock_shared(hashtext('outlast'), hashtext($1))", [session_id])
                self._followed.add(session_id)

    def close(self) -> None:
        self._closed.set()
        if self._lock.acquire(timeout=1):  # Otherwise the thread is stuck on the server, and disconnects later.
            self._disconnect()
            self._lock.release()

    def _connected(self) -> psycopg.Connection[Row]:
        if self.connection is None or self.connection.closed:
            self._disconnect()
            connection = psycopg.connect(**self._arguments, cursor_factory=psycopg.RawCursor)
            connections.add(connection)
            try:
                connection.add_notify_handler(lambda notice: self._hear(notice.payload))
                connection.execute(_SETTINGS)
                # Shared, as the server may not yet have noticed that the last connection is gone.
                connection.execute("select pg_advisory_lock_shared($1::bigint)", [self.holder])
            except BaseException:
                connection.close()
                raise
            self.connection = connection
        return self.connection

    def _disconnect(self) -> None:
        connection, self.connection = self.connection, None
        if connection:
            connection.close()
            self._followed.clear()
            self._wake(None)

    def _listen(self) -> None:
        sweep_at = 0.0
        while not self._closed.is_set():
            try:
                with self._lock:
                    if self._closed.is_set():
                        break
                    connection = self._connected()
                    if time.monotonic() >= sweep_at:
                        self._sweep(connection)
                        sweep_at = time.monotonic() + _SWEEP_SECONDS
                    connection.pgconn.consume_input()
                    while notice := connection.pgconn.notifies():
                        self._hear(notice.extra.decode())
                    poll = select.poll()
                    poll.register(connection.fileno(), select.POLLIN)
                poll.poll(_SWEEP_SECONDS * 1000)
            except psycopg.Error:
                sweep_at = 0.0
                self._closed.wait(RETRY_SECONDS if self.leases else _SWEEP_SECONDS)
        self.close()

    def _hear(self, news: str) -> None:
        kind, _, subject = news.partition(" ")
        if kind in ("grew", "outbox"):
            return self._wake(news)
        for lease in self.leases.copy().values():
            if kind == "mail" and lease.root_id == subject:
                lease.ring()
            elif kind == "displaced" and str(lease.epoch) == subject:
                lease.displaced = True

    def _wake(self, news: str | None) -> None:
        for waiter, awaited in self.waiters.copy().items():
            if news in (awaited, None):
                with suppress(InvalidStateError):
                    waiter.set_result(None)

    def _sweep(self, connection: psycopg.Connection[Row]) -> None:
        """Make up for what a lost connection lost, both news and releases, and stop following what nobody awaits."""
        before = [(lease, lease.news) for lease in self.leases.copy().values() if lease.granted]
        query = "select id, epoch, outlast.has_mail(id) from outlast.trees where holder = $1"
        rows = connection.execute(query, [self.holder]).fetchall()
        mail = {epoch: has_mail for _, epoch, has_mail in rows}
        for lease, news in before:
            lease.note(mail.get(lease.epoch), news)
        for root_id, epoch, _ in rows:
            if epoch not in self.leases:
                connection.execute(RELEASE, [root_id, epoch])
        for session_id in self._followed - {news.removeprefix("grew ") for news in self.waiters.copy().values()}:
            connection.execute("select pg_advisory_unlock_shared(hashtext('outlast'), hashtext($1))", [session_id])
            self._followed.remove(session_id)
