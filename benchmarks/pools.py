"""Why the stores have pools of their own: python benchmarks/pools.py

It compares the CPU of one call through each with the library's way. A step makes two calls. The comparison of
connection pools needs `psycopg-pool`, which Outlast does not install. Its async pool serves only one event loop, and a
store serves many, so the rival is its sync pool in a thread. Figures are the best of five rounds, which take turns.
"""

import asyncio
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from psycopg_pool import ConnectionPool

from outlast.journal.postgres.pool import Pool, parse_url, value
from outlast.journal.threads import Threads

CALLS, ROUNDS = 2000, 5


async def microseconds(call):
    began = time.process_time()
    for _ in range(CALLS):
        await call()
    return (time.process_time() - began) * 1e6 / CALLS


async def compare(url):
    loop, threads, ours = asyncio.get_running_loop(), Threads("bench"), Pool(*parse_url(url), 8)
    with ThreadPoolExecutor() as executor, ConnectionPool(url, kwargs={"autocommit": True}) as theirs:

        def query():
            with theirs.connection() as connection:
                connection.execute("select 1").fetchone()

        sides = {
            "a call in a thread, Outlast": lambda: threads.run(int),
            "a call in a thread, ThreadPoolExecutor": lambda: loop.run_in_executor(executor, int),
            "a query, Outlast": lambda: ours.run(lambda cursor: value(cursor, "select 1"), 0),
            "a query, psycopg_pool in a ThreadPoolExecutor": lambda: loop.run_in_executor(executor, query),
        }
        rounds = [{name: await microseconds(call) for name, call in sides.items()} for _ in range(ROUNDS)]
    ours.close()
    for name in sides:
        print(f"{name:48}{min(each[name] for each in rounds):6.0f} µs")


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).resolve().parents[1]))
    from tests.support.postgres import Cluster

    with Cluster() as cluster:
        asyncio.run(compare(cluster.new_database()))
