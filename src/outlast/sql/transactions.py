"""Transactions on the user's engine: when one is tried again, and what keeps a tool from ending one.

This is all blocking code. For an async engine it runs in a greenlet, as SQLAlchemy's own does.
"""

import asyncio
import random
import re
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine, event
from sqlalchemy.exc import DBAPIError, IntegrityError, InterfaceError, OperationalError, PendingRollbackError
from sqlalchemy.util import await_only

from outlast.core.text import describe
from outlast.errors import OutcomeUnknown, UsageError
from outlast.sql import keys
from outlast.toolsets.outcomes import chain

T = TypeVar("T")
RETRY_SECONDS = 45.0
"""Less than the minute that a `verify` may take."""
_ENDS_TRANSACTION = re.compile(r"\s*(commit|end|abort|prepare\s+transaction|rollback(?!(\s+\w+)?\s+to\b))\b", re.I)


def ended_by_tool() -> UsageError:
    return UsageError(
        "A database tool must not commit or roll back, since Outlast commits its work together with its key. "
        "To undo a part of the work, use begin_nested()."
    )


class Transactions:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine.execution_options()  # It shares the pool, but these listeners are only its own.
        self._has_table = False
        self._lent: dict[Connection, bool] = {}
        """The connections that tools have, each with whether the tool has tried to end the transaction."""
        event.listen(self._engine, "commit", self._before_commit)
        event.listen(self._engine, "rollback", self._before_rollback)
        event.listen(self._engine, "before_cursor_execute", self._before_statement)

    def run(self, work: Callable[[Connection], T], retries: Callable[[Exception], bool], writes: bool = True) -> T:
        """Do the work in a transaction, and again in a new one after each error that `retries` accepts."""
        deadline, longest_pause = time.monotonic() + RETRY_SECONDS, 0.01
        while True:
            try:
                return self._run_once(work, writes)
            except Exception as error:
                if not retries(error) or time.monotonic() > deadline:
                    raise
            self._sleep(random.uniform(0, longest_pause := min(2 * longest_pause, 1)))

    @contextmanager
    def lending(self, connection: Connection) -> Iterator[None]:
        """Raises if the transaction is ended inside this, even if the tool catches that refusal."""
        self._lent[connection] = False
        try:
            yield
        except PendingRollbackError as error:
            raise ended_by_tool() from error
        finally:
            was_ended = self._lent.pop(connection)
        if was_ended:
            raise ended_by_tool()

    def _run_once(self, work: Callable[[Connection], T], writes: bool) -> T:
        with self._engine.connect() as connection:
            if getattr(connection.connection.dbapi_connection, "autocommit", None) is True:
                raise UsageError("A database tool needs transactions, but its engine is set to autocommit.")
            if writes and not self._has_table:
                keys.create_table(connection)
                self._has_table = True
            try:
                _begin(connection, writes)
                found = work(connection)
                if writes:
                    _commit(connection)
                return found
            except BaseException:
                # After a commit that failed or was refused, SQLAlchemy would leave the driver's transaction open.
                with suppress(Exception):
                    if not (connection.invalidated or connection.closed):
                        connection.connection.rollback()
                raise

    def _sleep(self, seconds: float) -> None:
        if self._engine.dialect.is_async:
            await_only(asyncio.sleep(seconds))
        else:
            time.sleep(seconds)

    def _before_commit(self, connection: Connection) -> None:
        if connection in self._lent:
            self._lent[connection] = True
            connection.connection.rollback()
            raise ended_by_tool()

    def _before_rollback(self, connection: Connection) -> None:
        """This does not raise, as an ORM session rolls back by itself on the way to a better error."""
        if connection in self._lent:
            self._lent[connection] = True

    def _before_statement(self, connection: Connection, cursor: Any, statement: str, *_: Any) -> None:
        if connection in self._lent and (self._lent[connection] or _ENDS_TRANSACTION.match(statement)):
            self._lent[connection] = True
            raise ended_by_tool()


def _begin(connection: Connection, writes: bool) -> None:
    connection.begin()
    driver: Any = connection.connection.driver_connection
    # SQLite's driver begins a transaction only at certain statements, or never, depending on its settings.
    if connection.dialect.name == "sqlite" and not driver.in_transaction:
        connection.exec_driver_sql("begin immediate" if writes else "begin")


def _commit(connection: Connection) -> None:
    try:
        connection.commit()
    except Exception as error:
        # The last is the class of a `raise` in a deferred trigger.
        if is_contention(error) or isinstance(error, IntegrityError) or _sqlstate(error).startswith("P0"):
            raise
        raise OutcomeUnknown(f"Its commit got no answer: {describe(getattr(error, 'orig', error))}") from error


def _sqlstate(error: BaseException) -> str:
    original = getattr(error, "orig", None)
    return getattr(original, "sqlstate", None) or getattr(original, "pgcode", None) or ""


def is_contention(error: Exception) -> bool:
    """Whether another transaction was in the way: a deadlock, a serialization failure, or SQLite's lock."""
    return any(
        _sqlstate(link) in ("40001", "40P01") or getattr(link, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
        for link in chain(error)
    )


def is_disconnect(error: BaseException) -> bool:
    return isinstance(error, DBAPIError) and error.connection_invalidated


def may_pass(error: Exception) -> bool:
    """Whether it may be over in a moment, as when the server restarts."""
    cause = error.__cause__ if isinstance(error, OutcomeUnknown) and error.__cause__ else error
    return (
        is_contention(error) or is_disconnect(cause) or isinstance(cause, OperationalError | InterfaceError | OSError)
    )
