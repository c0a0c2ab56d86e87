"""One attempt at a database tool, and its `verify`."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

from sqlalchemy import Connection
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession
from sqlalchemy.orm import Session
from sqlalchemy.util import await_only

from outlast.core.text import describe
from outlast.core.values import Happened, NotHappened
from outlast.errors import OutcomeUnknown, ToolError
from outlast.sql import keys
from outlast.sql.transactions import Transactions, ended_by_tool, is_contention, is_disconnect, may_pass
from outlast.toolsets.context import ToolContext
from outlast.toolsets.outcomes import shows_doubt
from outlast.toolsets.tool import AnyTool

log = logging.getLogger("outlast")


class _ToolSession(Session):
    def commit(self) -> NoReturn:
        raise ended_by_tool()


class DatabaseFunction:
    """The user's function. `hidden` has the type of each parameter that is filled in."""

    tool: AnyTool

    def __init__(
        self,
        function: Callable[..., Any],
        hidden: dict[str, type],
        transactions: Transactions,
        async_engine: AsyncEngine | None,
    ) -> None:
        self._function, self._hidden = function, hidden
        self._transactions, self._async_engine = transactions, async_engine

    def attempt(self, call: ToolContext, arguments: dict[str, Any]) -> Any:
        """Any exception but `OutcomeUnknown` means that nothing was committed."""
        if self.tool.read_only:
            return self._transactions.run(lambda on: self._call(on, call, arguments)[0], is_contention, writes=False)
        has_key = False

        def work(connection: Connection) -> Any:
            nonlocal has_key
            if (result := keys.claim(connection, call)) is not None:
                return keys.decode(self._function, result)
            has_key = True
            try:
                value, result = self._call(connection, call, arguments)
            except OutcomeUnknown as error:
                raise ToolError(str(error)) from error
            if not keys.finish(connection, call, result):
                raise ended_by_tool()
            return value

        try:
            return self._transactions.run(work, is_contention)
        except OutcomeUnknown:
            raise
        except Exception as error:
            if is_disconnect(error) or (call.attempt > 1 and not has_key):
                raise OutcomeUnknown(
                    f"The database gave no answer: {describe(getattr(error, 'orig', error))}"
                ) from error
            if has_key:
                with suppress(SQLAlchemyError, OSError):  # It raises if the tool went behind SQLAlchemy to commit.
                    self._transactions.run(lambda on: keys.read(on, call), is_contention, writes=False)
            if not shows_doubt(error, self.tool):
                raise
            log.warning("The tool %s raised an exception, and was rolled back.", self.tool.name, exc_info=True)
            failure = ToolError(describe(error))
        raise failure  # Out here it has no timeout in its chain, which would put the rollback in doubt.

    def verify(self, call: ToolContext, arguments: dict[str, Any]) -> Happened | NotHappened:
        result = self._transactions.run(lambda connection: keys.result_or_rule_out(connection, call), may_pass)
        return NotHappened(final=True) if result is None else Happened(keys.decode(self._function, result))

    def _call(self, connection: Connection, call: ToolContext, arguments: dict[str, Any]) -> tuple[Any, str]:
        """The function's value, and that as it is stored."""
        given: dict[type, Any] = {ToolContext: call, Connection: connection}
        session: Session | None = None
        with ExitStack() as stack, self._transactions.lending(connection):
            if self._async_engine:
                given[AsyncConnection] = AsyncConnection(self._async_engine, connection)
            if AsyncSession in self._hidden.values():
                given[AsyncSession] = AsyncSession(
                    given[AsyncConnection], sync_session_class=_ToolSession, join_transaction_mode="rollback_only"
                )
                session = stack.enter_context(given[AsyncSession].sync_session)
            elif Session in self._hidden.values():
                session = given[Session] = _ToolSession(connection, join_transaction_mode="rollback_only")
                stack.enter_context(session)
            value = self._function(**arguments, **{name: given[kind] for name, kind in self._hidden.items()})
            if self._async_engine:
                value = await_only(value)
            if session:
                session.flush()
            return value, "" if self.tool.read_only else keys.encode(self._function, value)
