"""What a step costs on PostgreSQL: python benchmarks/postgres.py [STEPS [REPEATS]]

A step is one reply, one call and a result of 1 KB, with a model that takes no time. The server is a throwaway one on
loopback, with its default durability. The floor is two committed inserts of the same sizes, through the same async
driver. LangGraph runs in the rivals' environment (`make .venv-rivals/.ready`) with `durability="sync"`. CPU is the
client's alone. Times are the best of the repeats, which take turns.
"""

import asyncio
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psycopg
from workload import Run, noop

ROOT = Path(__file__).resolve().parents[1]
RIVALS = ROOT / ".venv-rivals/bin/python"


async def timed(turn, steps):
    """Milliseconds a step, on the clock and of CPU, after a short turn to warm up."""
    Run.begin(10)
    await turn(f"warm-{os.urandom(4).hex()}")
    Run.begin(steps)
    wall, cpu = time.perf_counter(), time.process_time()
    await turn(f"s-{os.urandom(4).hex()}")
    return (time.perf_counter() - wall) * 1000 / steps, (time.process_time() - cpu) * 1000 / steps


async def floor(url, steps):
    async with await psycopg.AsyncConnection.connect(url, autocommit=True) as connection:
        await connection.execute("create table if not exists bare (id text, n int, line bytea, primary key (id, n))")
        cursor = connection.cursor()

        async def turn(id):
            for number in range(2 * Run.steps):
                line = os.urandom(580 if number % 2 else 180).hex().encode()
                await cursor.execute("insert into bare values (%s, %s, %s)", (id, number, line))

        return await timed(turn, steps)


def agent():
    from adapters.outlast_ import WHOLE_HISTORY, Fake

    from outlast import Agent

    return Agent(Fake(), tools=[noop], limits=WHOLE_HISTORY)


async def outlast(url, steps):
    runner = agent()
    return await timed(lambda id: runner.run("go", session=id, store=url), steps)


async def langgraph(url, steps, variant):
    from adapters.langgraph_ import DeltaState, Fake
    from langchain.agents import create_agent
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver

    async with AsyncPostgresSaver.from_conn_string(url) as saver:
        await saver.setup()
        graph = create_agent(
            Fake(), [noop], checkpointer=saver, state_schema=DeltaState if variant == "delta" else None
        )

        def turn(id):
            config = {"configurable": {"thread_id": id}, "recursion_limit": 100_000}
            return graph.ainvoke({"messages": [("user", "go")]}, config, durability="sync")

        return await timed(turn, steps)


def rival(url, steps, variant):
    command = [RIVALS, __file__, "--langgraph", url, str(steps), variant]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


async def footprint(url, steps):
    """What a turn of `steps` steps adds to the database, and what one with none does, as the mean of 500."""
    from adapters.outlast_ import WHOLE_HISTORY

    from outlast import Agent
    from outlast.testing import ScriptedModel

    counters = {
        "journal rows": "select count(*) from outlast.chunks",
        "commits": "select pg_snapshot_xmax(pg_current_snapshot())::text::bigint",
        "journal bytes": "select sum(length(lines)) from outlast.chunks",
        "bytes on disk": "select sum(pg_total_relation_size(relid)) from pg_stat_user_tables",
        "WAL bytes": "select pg_current_wal_insert_lsn() - '0/0'",
    }

    def read():
        with psycopg.connect(url, autocommit=True) as connection:
            return [int(connection.execute(query).fetchone()[0]) for query in counters.values()]

    brief = Agent(ScriptedModel(["done"]), limits=WHOLE_HISTORY)
    await brief.run("go", store=url)
    first = read()
    Run.begin(steps)
    await agent().run("go", store=url)
    second = read()
    for _ in range(500):
        await brief.run("go", store=url)
    print(f"{'':16}{'a step':>9}{'a session of one reply':>26}")
    for name, a, b, c in zip(counters, first, second, read(), strict=True):
        print(f"{name:16}{(b - a) / steps:9,.1f}{(c - b) / 500:26,.1f}")


def main(steps=300, repeats=3):
    sys.path.append(str(ROOT))
    from tests.support.postgres import Cluster

    with Cluster() as cluster:
        url = cluster.new_database()
        sides = {
            "two inserts": lambda: asyncio.run(floor(url, steps)),
            "Outlast": lambda: asyncio.run(outlast(url, steps)),
            "LangGraph": lambda: rival(url, steps, "plain"),
            "LangGraph, delta": lambda: rival(url, steps, "delta"),
        }
        runs = [{name: measure() for name, measure in sides.items()} for _ in range(repeats)]
        wall, cpu = ({name: min(run[name][column] for run in runs) for name in sides} for column in (0, 1))
        print(f"{f'{steps} steps':18}{'ms a step':>10}{'CPU ms':>9}")
        for name in sides:
            print(f"{name:18}{wall[name]:10.2f}{cpu[name]:9.2f}")
        print(f"Outlast / two inserts, time: {wall['Outlast'] / wall['two inserts']:.2f}")
        for name in ("LangGraph", "LangGraph, delta"):
            print(f"{name} / Outlast, CPU: {cpu[name] / cpu['Outlast']:.1f}")
    with Cluster(autovacuum="off") as cluster:  # Nothing else may commit.
        asyncio.run(footprint(cluster.new_database(), 1000))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--langgraph"]:
        print(json.dumps(asyncio.run(langgraph(sys.argv[2], int(sys.argv[3]), sys.argv[4]))))
    else:
        main(*map(int, sys.argv[1:]))
