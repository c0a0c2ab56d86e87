"""`Database`: it makes ordinary tools of functions that take a connection."""

import asyncio
import functools
import inspect
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar, Unpack, overload

from sqlalchemy import Connection, Engine
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession
from sqlalchemy.orm import Session
from sqlalchemy.util import greenlet_spawn

from outlast.errors import UsageError
from outlast.journal import StoreLike, open_store
from outlast.runtime.claimants import running
from outlast.sql import keys, pruning
from outlast.sql.calls import DatabaseFunction
from outlast.sql.transactions import Transactions, is_contention
from outlast.toolsets.context import ToolContext
from outlast.toolsets.hints import Signature
from outlast.toolsets.tool import AnyTool, Tool, ToolOptions, function_name
from outlast.toolsets.values import Duration, seconds_of

T = TypeVar("T")
_SYNC, _ASYNC = {Connection, Session}, {AsyncConnection, AsyncSession}
_NOT_FOR_TRANSACTIONS = ("verify", "settle", "fails_on", "unknown_on", "resumable")
_DELETED_AT_ONCE = 500


class Database:
    """A database of yours, in which each tool's work and its idempotency key are committed together.

    Args:
        engine: SQLAlchemy's, sync or async, for PostgreSQL or SQLite.
    """

    DDL = keys.DDL
    """The statement that creates the table of keys. It is run on first use, if the table is missing."""

    def __init__(self, engine: Engine | AsyncEngine) -> None:
        if not isinstance(engine, Engine | AsyncEngine):
            raise UsageError(f"Database takes an engine from SQLAlchemy's create_engine, not {type(engine).__name__}.")
        if engine.dialect.name not in ("postgresql", "sqlite"):
            raise UsageError(f"Database works on PostgreSQL and SQLite, not on {engine.dialect.name}.")
        self._async_engine = engine if isinstance(engine, AsyncEngine) else None
        self._transactions = Transactions(engine.sync_engine if isinstance(engine, AsyncEngine) else engine)

    @overload
    def tool(
        self, function: Callable[..., T], /, *, name: str | None = None, description: str | None = None,
        **options: Unpack[ToolOptions],
    ) -> Tool[..., T]: ...  # fmt: skip
    @overload
    def tool(
        self, /, *, name: str | None = None, description: str | None = None, **options: Unpack[ToolOptions]
    ) -> Callable[[Callable[..., T]], Tool[..., T]]: ...
    def tool(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        name: str | None = None,
        description: str | None = None,
        **options: Unpack[ToolOptions],
    ) -> Any:
        """Make a tool that runs in one transaction, and takes effect once however often it is interrupted.

        The function has a parameter of type `Connection` or `Session`, which the model does not see. On an async
        engine it is async, and takes an `AsyncConnection` or an `AsyncSession`. It may be run more than once, so it
        must have no effects outside that transaction. To call the tool yourself, pass it your own connection.

        The options are those of `@tool`, except `verify`, `settle`, `fails_on`, `unknown_on` and `resumable`.
        A `read_only` tool stores no key, and its transaction is rolled back.

        - A deadlock, a serialization failure or a locked SQLite file is tried again, for up to 45 seconds.
        - If an interrupted attempt is still running, Outlast waits for its transaction to end, or stops it from
          beginning one.
        - The call is refused if the tool commits or rolls back, or if a PostgreSQL engine is set to autocommit.
          Savepoints (`begin_nested()`) are allowed.
        - Outlast cannot stop a tool from committing through the driver's underlying connection. If a tool does that and
          then does not finish, a person is asked.
        """

        def make(function: Callable[..., Any]) -> AnyTool:
            called = name or function_name(function)
            signature = Signature(function, called, ToolContext, *_SYNC, *_ASYNC)
            if problem := self._problem(function, set(signature.hidden.values()) - {ToolContext}, options):
                raise UsageError(f"The tool {called!r} is badly defined: {problem}.")
            calls = DatabaseFunction(function, signature.hidden, self._transactions, self._async_engine)
            own: ToolOptions = {"if_interrupted": "retry", "settle": 0, "fails_on": Exception}
            own["verify"] = functools.partial(greenlet_spawn, calls.verify) if self._async_engine else calls.verify
            wrapper = self._wrapper(function, calls, signature.hidden)
            made = calls.tool = Tool(wrapper, called, signature, options if options.get("read_only") else own | options)
            if description is not None:
                made.description = made.__doc__ = description
            return made

        return make if function is None else make(function)

    async def prune(self, older_than: Duration = timedelta(days=30), *, store: StoreLike = None) -> int:
        """Delete the keys, and their results, that were last used before then. Returns how many.

        It keeps each key whose call is open or in doubt in any session of `store`, and those that `store` does not
        know or whose journal it cannot read.
        """
        before = time.time() - seconds_of(older_than)
        old = await self._run(functools.partial(keys.unused_since, before=before))
        rows, count = await pruning.needless(open_store(store), old), 0
        for start in range(0, len(rows), _DELETED_AT_ONCE):
            count += await self._run(functools.partial(keys.delete, rows=rows[start : start + _DELETED_AT_ONCE]))
        return count

    async def _run(self, work: Callable[[Connection], T]) -> T:
        run = functools.partial(self._transactions.run, work, is_contention)
        return await (greenlet_spawn(run) if self._async_engine else asyncio.to_thread(run))

    def _problem(self, function: Callable[..., Any], kinds: set[type], options: ToolOptions) -> str | None:
        if isinstance(function, Tool):
            return "give db.tool the plain function, with its options"
        if option := next((option for option in _NOT_FOR_TRANSACTIONS if option in options), None):
            return f"a database tool takes no {option}, as its one transaction shows what became of it"
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            return "it must return its result, not yield it"
        is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        if self._async_engine and not (is_async and kinds and kinds <= _ASYNC):
            return "on an async engine, it must be async and have a parameter of type AsyncConnection or AsyncSession"
        if not self._async_engine and not (not is_async and kinds and kinds <= _SYNC):
            return "on a sync engine, it must be a plain function with a parameter of type Connection or Session"
        return None

    def _wrapper(
        self, function: Callable[..., Any], calls: DatabaseFunction, hidden: dict[str, type]
    ) -> Callable[..., Any]:
        """The runtime passes the call's context for each hidden parameter, and another framework passes nothing."""
        connections = [name for name, kind in hidden.items() if kind is not ToolContext]

        def has_own_connection(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
            return bool(args) or any(not isinstance(kwargs.get(name), ToolContext | None) for name in connections)

        def attempt(kwargs: dict[str, Any]) -> Any:
            call = kwargs.get(connections[0]) or _guarded_call(calls.tool)
            return calls.attempt(call, {name: value for name, value in kwargs.items() if name not in hidden})

        def run(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs) if has_own_connection(args, kwargs) else attempt(kwargs)

        async def run_async(*args: Any, **kwargs: Any) -> Any:
            is_direct = has_own_connection(args, kwargs)
            return await (function(*args, **kwargs) if is_direct else greenlet_spawn(attempt, kwargs))

        return functools.wraps(function)(run_async if self._async_engine else run)


def _guarded_call(tool: AnyTool) -> ToolContext:
    """Under the key of some other call, a second use of the tool would be taken for a repeat of the first."""
    if (calls := running.get()) and calls[-1].tool in tool.names:
        return calls[-1]
    raise UsageError(
        f"{tool.name} has no idempotency key here. Run it as an agent's tool, as a step, or through a guard under that "
        "name. To call it yourself, pass it a connection."
    )
