"""CPU of an exactly-once transaction on PostgreSQL, beside DBOS's: python benchmarks/transactions.py [COUNT [REPEATS]]

One resumable tool, or one DBOS workflow, makes COUNT transactions of one insert each. All use psycopg and read
committed, and keep their own state on the same throwaway server. The floor is the insert alone, with no key and no
journal. CPU is the client's, as the median of the repeats. DBOS runs in the rivals' environment
(`make .venv-rivals/.ready`), or with the Python that RIVALS_PYTHON names.
"""

import asyncio
import json
import os
import statistics
import sys
import time

from processes import HERE, RIVALS_PYTHON, figures_from
from sqlalchemy import Connection, create_engine, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

INSERT = text("insert into credits values (:number)")
WARM_UP = 20
SIDES = {
    "DBOS, sync": ("dbos", "session"),
    "Outlast, sync": ("outlast", "session"),
    "Outlast, sync, with a Connection": ("outlast", "connection"),
    "DBOS, async": ("dbos", "async"),
    "Outlast, async": ("outlast", "async"),
    "Floor": ("floor", "connection"),
}


def with_driver(url):
    return url.replace("postgresql:", "postgresql+psycopg:")


async def floor(url, kind):
    engine = create_engine(with_driver(url))

    async def run(count):
        for number in range(count):
            with engine.begin() as connection:
                connection.execute(INSERT, {"number": number})

    return run


async def outlast(url, kind):
    from outlast import Agent, ToolCall, ToolContext, tool
    from outlast.sql import Database
    from outlast.testing import ScriptedModel

    def on_connection(number: int, connection: Connection) -> int:
        connection.execute(INSERT, {"number": number})
        return number

    def on_session(number: int, session: Session) -> int:
        session.execute(INSERT, {"number": number})
        return number

    async def on_async_session(number: int, session: AsyncSession) -> int:
        await session.execute(INSERT, {"number": number})
        return number

    db = Database((create_async_engine if kind == "async" else create_engine)(with_driver(url)))
    credit = db.tool({"connection": on_connection, "session": on_session, "async": on_async_session}[kind])

    @tool(resumable=True)
    async def job(count: int, ctx: ToolContext) -> None:
        for number in range(count):
            await ctx.step("credit", credit, number=number)

    def run(count):
        return Agent(ScriptedModel([ToolCall("1", "job", {"count": count}), "Done."]), tools=[job]).run(
            "Go.", store=url
        )

    return run


async def dbos(url, kind):
    from dbos import DBOS, AsyncSQLAlchemyDatasource, SQLAlchemyDatasource

    DBOS(config={"name": "credits", "system_database_url": url, "enable_otlp": False, "log_level": "WARNING"})
    if kind == "async":
        source = await AsyncSQLAlchemyDatasource.create(with_driver(url))

        @source.transaction(isolation_level="READ COMMITTED")
        async def credit(number):
            await source.sql_session().execute(INSERT, {"number": number})
            return number

        @DBOS.workflow()
        async def job(count):
            for number in range(count):
                await credit(number)
    else:
        source = SQLAlchemyDatasource.create(with_driver(url))

        @source.transaction(isolation_level="READ COMMITTED")
        def credit(number):
            source.sql_session().execute(INSERT, {"number": number})
            return number

        @DBOS.workflow()
        def job(count):
            for number in range(count):
                credit(number)

    DBOS.launch()
    return job if kind == "async" else lambda count: asyncio.to_thread(job, count)


async def measure(runtime, kind, url, count):
    run = await {"floor": floor, "outlast": outlast, "dbos": dbos}[runtime](url, kind)
    await run(WARM_UP)
    began = time.process_time()
    await run(int(count))
    print(json.dumps((time.process_time() - began) * 1000 / int(count)), flush=True)
    os._exit(0)  # DBOS's threads would take seconds to stop.


def main(count=1000, repeats=3):
    sys.path.append(str(HERE.parent))
    from tests.support.postgres import Cluster, sql

    costs = {label: [] for label in SIDES}
    with Cluster(fsync="off") as cluster:  # Waiting for its disk would cost the client no CPU.
        for _ in range(repeats):
            for label, (runtime, kind) in SIDES.items():
                sql(url := cluster.new_database(), "create table credits (number integer)")
                python = os.environ.get("RIVALS_PYTHON", RIVALS_PYTHON) if runtime == "dbos" else sys.executable
                costs[label].append(figures_from([python, __file__, "--measure", runtime, kind, url, str(count)]))
                if (rows := sql(url, "select count(*) from credits")[0][0]) != WARM_UP + count:
                    raise RuntimeError(f"{label} left {rows} rows.")
                print(f"{label}: {costs[label][-1]:.2f}", file=sys.stderr)
    for label, runs in costs.items():
        print(f"{label:34}{statistics.median(runs):6.2f} ms of CPU ({min(runs):.2f} to {max(runs):.2f})")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        asyncio.run(measure(*sys.argv[2:]))
    else:
        main(*map(int, sys.argv[1:]))
