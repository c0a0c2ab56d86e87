"""The one lasting connection of a process. It shows that the process is alive, and gets notifications."""

import os
import secrets
import select
import threading
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any
from uuid import UUID, uuid4

import psycopg

from outlast.errors import StoreError
from outlast.journal.postgres.pool import (
    BACKEND,
    PRIMARY_ONLY,
    READ_COMMITTED,
    RETRY_SECONDS,
    Row,
    connections,
    detect_pooler,
)
from outlast.journal.postgres.processes import machine

RELEASE = "update outlast.trees set epoch = null, holder = null where id = $1 and epoch = $2"
_SWEEP_SECONDS = 1.0
POLL_SECONDS = 0.2
"""How often to look, behind a pooler, for what a notification would have told."""
_LEAST_GRACE_WITHOUT_LOCK = 3 * _SWEEP_SECONDS
# The server drops the lock of a machine that has been silent for about half a minute.
_SETTINGS = f"""
    set tcp_keepalives_idle = 10; set tcp_keepalives_interval = 5; set tcp_keepalives_count = 4;
    set tcp_user_timeout = 30000; {READ_COMMITTED}; listen outlast
"""
# This one transaction need not wait for the disk, as it is made again in a second.
_RENEW = """
    insert into outlast.processes values ($1, $2, $3, make_interval(secs => $4))
    on conflict (holder) do update set seen = now(), grace = excluded.grace, dead = false
    returning set_config('synchronous_commit', 'off', true)
"""
_END_GRACE = b"update outlast.processes set grace = '0' where holder = %d"
_FORGET_OLD_PROCESSES = """
    delete from outlast.processes where seen + grace < now() - interval '30 days'
    and not exists (select from outlast.trees where holder = processes.holder)
"""


def _input_of(connection: psycopg.Connection[Row]) -> "select.poll":
    poll = select.poll()
    poll.register(connection.fileno(), select.POLLIN)
    return poll


class Lease:
    """What this process knows of one of its writers. Tasks and the listening thread both change it."""

    def __init__(self, root_id: str) -> None:
        self.root_id, self.epoch = root_id, uuid4()
        self.granted = self.displaced = False
        self.mail_mark = self._checked = object()

    def has_mail(self) -> bool:
        return self.displaced or self.mail_mark is not self._checked

    def expect_mail(self) -> None:
        self.mail_mark = object()

    def note(self, mail: bool | None, mark: object) -> None:
        """Take a query's answer. `mark` is `mail_mark` from before it was sent, so that later mail is not missed."""
        if mail is None:
            self.displaced = True
        elif mail:
            self.expect_mail()
        else:
            self._checked = mark


class Presence:
    """Holds the advisory lock `holder`, and takes it again whenever the connection is lost. Its methods block.

    A pooler would keep that lock long after the machine had vanished. So behind one there is no lock, and only the
    renewed row shows that the process lives.
    """

    def __init__(self, arguments: dict[str, Any], grace: float) -> None:
        self.holder = secrets.randbits(63)
        self.leases: dict[UUID, Lease] = {}
        self.waiters: dict[Future[None], str] = {}
        """Each with the notification that it waits for."""
        self.connection: psycopg.Connection[Row] | None = None
        self.is_behind_pooler = False
        self._arguments, self._grace = arguments | PRIMARY_ONLY, grace
        self._followed: set[str] = set()
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="outlast-postgres", daemon=True)

    def follow(self, session_id: str | None = None) -> None:
        """Be connected, and make the appends to this journal notify."""
        with self._lock:
            connection = self._connected()
            if self._thread.ident is None:
                try:
                    self._thread.start()
                except RuntimeError as error:
                    self._disconnect()
                    raise StoreError(f"The PostgreSQL store needs a thread, and got none: {error}.") from error
            if session_id and session_id not in self._followed and not self.is_behind_pooler:
                connection.execute("select pg_advisory_lock_shared(hashtext('outlast'), hashtext($1))", [session_id])
                self._followed.add(session_id)

    def close(self) -> None:
        self._closed.set()
        if self._lock.acquire(timeout=1):  # Otherwise the thread is stuck on the server, and disconnects later.
            if self.connection:
                # It will not come back, so nobody need wait for it. The server may hang, so no reply is awaited,
                # except briefly from a pooler, which drops the query of a client that has gone.
                with suppress(psycopg.Error):
                    self.connection.pgconn.send_query(_END_GRACE % self.holder)
                    if self.is_behind_pooler:
                        _input_of(self.connection).poll(1000)
            self._disconnect()
            self._lock.release()

    def _connected(self) -> psycopg.Connection[Row]:
        if self.connection is None or self.connection.closed:
            self._disconnect()
            connection = psycopg.connect(**self._arguments, cursor_factory=psycopg.RawCursor)
            connections.add(connection)
            try:
                self.is_behind_pooler = detect_pooler(connection, connection.execute(BACKEND).fetchall()[0])
                if not self.is_behind_pooler:
                    connection.add_notify_handler(lambda notice: self._notified(notice.payload))
                    connection.execute(_SETTINGS)
                    # Shared, as the server may not yet have noticed that the last connection is gone.
                    connection.execute("select pg_advisory_lock_shared($1::bigint)", [self.holder])
                self._renew(connection)
                connection.execute(_FORGET_OLD_PROCESSES)
            except BaseException:
                connection.close()
                raise
            self.connection = connection
        return self.connection

    def _renew(self, connection: psycopg.Connection[Row]) -> None:
        grace = max(self._grace, _LEAST_GRACE_WITHOUT_LOCK) if self.is_behind_pooler else self._grace
        connection.execute(_RENEW, [self.holder, machine(), os.getpid(), float(grace)])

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
                        self._renew(connection)
                        self._sweep(connection)
                        sweep_at = time.monotonic() + _SWEEP_SECONDS
                    elif self.is_behind_pooler and self.leases:
                        self._sweep(connection)
                    connection.pgconn.consume_input()
                    while notice := connection.pgconn.notifies():
                        self._notified(notice.extra.decode())
                    poll = _input_of(connection)
                poll.poll((POLL_SECONDS if self.is_behind_pooler else _SWEEP_SECONDS) * 1000)
            except (psycopg.Error, StoreError) as error:
                if isinstance(error, psycopg.errors.ReadOnlySqlTransaction):  # The server is no longer the primary.
                    with self._lock:
                        self._disconnect()
                sweep_at = 0.0
                self._closed.wait(RETRY_SECONDS if self.leases else _SWEEP_SECONDS)
        self.close()

    def _notified(self, notice: str) -> None:
        kind, _, subject = notice.partition(" ")
        if kind in ("grew", "outbox"):
            return self._wake(notice)
        for lease in self.leases.copy().values():
            if kind == "mail" and lease.root_id == subject:
                lease.expect_mail()
            elif kind == "displaced" and str(lease.epoch) == subject:
                lease.displaced = True

    def _wake(self, notice: str | None) -> None:
        for waiter, awaited in self.waiters.copy().items():
            if notice in (awaited, None):
                with suppress(InvalidStateError):
                    waiter.set_result(None)

    def _sweep(self, connection: psycopg.Connection[Row]) -> None:
        """Make up for what a lost connection lost, both notices and releases, and stop what nobody follows."""
        before = [(lease, lease.mail_mark) for lease in self.leases.copy().values() if lease.granted]
        query = "select id, epoch, outlast.has_mail(id) from outlast.trees where holder = $1"
        rows = connection.execute(query, [self.holder]).fetchall()
        mail = {epoch: has_mail for _, epoch, has_mail in rows}
        for lease, mark in before:
            lease.note(mail.get(lease.epoch), mark)
        for root_id, epoch, _ in rows:
            if epoch not in self.leases:
                connection.execute(RELEASE, [root_id, epoch])
        for session_id in self._followed - {notice.removeprefix("grew ") for notice in self.waiters.copy().values()}:
            connection.execute("select pg_advisory_unlock_shared(hashtext('outlast'), hashtext($1))", [session_id])
            self._followed.remove(session_id)
