"""A table of credits, and three ways to call its tool. Run as a module, it is a process that kills itself."""

import asyncio
import os
import signal
import sys
from contextlib import asynccontextmanager

from sqlalchemy import Connection, NullPool, create_engine, event, text
from sqlalchemy.ext.asyncio import AsyncConnection, create_async_engine

from outlast import Agent, Guard, ToolContext, tool
from outlast.sql import Database
from tests.support.agents import Watched, call

CREDIT = text("insert into credits values (:order_id, :cents)")
WAYS = ["call", "step", "guard"]


def driver_url(url, is_async=False):
    postgres, sqlite = ("postgresql+asyncpg", "sqlite+aiosqlite") if is_async else ("postgresql+psycopg", "sqlite")
    return url.replace("postgresql", postgres, 1) if url.startswith("postgresql") else url.replace("sqlite", sqlite, 1)


def query(url, statement):
    with create_engine(driver_url(url), poolclass=NullPool).begin() as connection:
        result = connection.execute(text(statement))
        return [tuple(row) for row in result] if result.returns_rows else []


def credits(url):
    return query(url, "select * from credits order by 1, 2")


@asynccontextmanager
async def engine_for(url, is_async=False, **options):
    engine = (create_async_engine if is_async else create_engine)(driver_url(url, is_async), **options)
    try:
        yield engine
    finally:
        await engine.dispose() if is_async else engine.dispose()


def credit_tool(engine, after_insert=lambda: None, **options):
    def credit(order: str, cents: int, connection: Connection) -> str:
        connection.execute(CREDIT, {"order_id": order, "cents": cents})
        after_insert()
        return f"Credited {cents}."

    async def credit_async(order: str, cents: int, connection: AsyncConnection) -> str:
        return await connection.run_sync(lambda inner: credit(order, cents, inner))

    function = credit_async if engine.dialect.is_async else credit
    return Database(engine).tool(function, name="credit", identity=["order"], **options)


async def ask(way, credit, store, session="s", cents=500):
    """Make the call, or go on with it. Returns what its caller got, once nothing is pending."""
    arguments = {"order": "7", "cents": cents}
    if way == "guard":
        guard = Guard(store)
        answer = await guard.call(credit, arguments, scope=session, call_id="c")
        assert await guard.session(session).pending() == []
        return answer

    @tool(resumable=True)
    async def job(run: str, ctx: ToolContext) -> str:  # With equal arguments, a killed job would hold the next one.
        return await ctx.step("credit", credit, **arguments)

    model = Watched(call("credit", **arguments) if way == "call" else call("job", run=session), "Done.")
    result = await Agent(model, tools=[credit, job]).run("Go.", session=session, request_id="1", store=store)
    assert (result.status, list(result.pending)) == ("completed", [])
    return model.results[-1]


async def _die(url, store, way, mode, when):
    has_inserted = False

    def at(moment):
        nonlocal has_inserted
        has_inserted |= moment == "in the tool"
        if moment == when and (has_inserted or moment == "before the key"):
            os.kill(os.getpid(), signal.SIGKILL)

    async with engine_for(url, mode == "async") as engine:
        plain = getattr(engine, "sync_engine", engine)
        event.listen(plain, "checkout", lambda *_: at("before the key"))
        event.listen(plain, "commit", lambda *_: at("before the commit"))
        event.listen(plain, "checkin", lambda *_: at("after the commit"))
        await ask(way, credit_tool(engine, lambda: at("in the tool")), store)


if __name__ == "__main__":
    asyncio.run(_die(*sys.argv[1:]))
