"""What a large store costs a runner and a page: python benchmarks/large_stores.py [SESSIONS...]

Nine in ten sessions sleep until next year, ten wait for an approval, and the rest have completed. Most are planted
directly, as files or rows, and `building the index` is the first list after that. `first look` is a new process's first
list of ready sessions, without its imports. `idle` is the share of a core that `watch_ready` takes
over 20 s, with the CPU of PostgreSQL's connections added (this needs Linux). `mail` and `timer` are the worst of ten
delays until the runner is offered the session: after another `Store` object's `post`, and after `wake_at`. A page has
50 sessions. Its time, and that of `GET /pending` without a socket, is the best of 30 on the clock.
"""

import asyncio
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import aclosing
from datetime import UTC, datetime, timedelta
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

import httpx2

from outlast import Agent, ToolCall, tool
from outlast.events import FORMAT
from outlast.journal import SessionQuery
from outlast.journal.ready import watch_ready
from outlast.server import create_app
from outlast.testing import ScriptedModel
from tests.support.postgres import Cluster, sql
from tests.support.stores import line, open_store, pieces, rest

IDLE_SECONDS = 20
NEXT_YEAR = (datetime.now(UTC) + timedelta(days=365)).isoformat()
ENDINGS = {"sleeping": rest("waiting", wake_at=NEXT_YEAR), "done": rest()}
PAGES = {
    "page, recent, ms": SessionQuery(limit=50, counts=True),
    "page, by state, ms": SessionQuery(states=["completed"], limit=50, counts=True),
    "page, by part of an id, ms": SessionQuery(words="-777", limit=50, counts=True),
}


FIRST_LOOK = """
import asyncio, sys, time
import outlast.journal.postgres
from outlast.journal import open_store, ready

async def look():
    began = time.perf_counter()
    await anext(ready.watch_ready(open_store(sys.argv[1]), "a"))
    print(time.perf_counter() - began)

asyncio.run(look())
"""


@tool(approval=True)
def refund() -> str:
    """Refund the order."""
    return "done"


agent = Agent(ScriptedModel([[ToolCall("c", "refund", {})]]), name="a", tools=[refund])


def journal(session_id, ending):
    return line("session_start", seq=1, format=FORMAT, id=session_id, agent="a") + line(text="x" * 600) + ending


async def plant(where, sessions):
    shares = {"sleeping": sessions * 9 // 10, "done": sessions // 10}
    if "://" not in where:
        for kind, count in shares.items():
            for number in range(count):
                Path(where, f"{kind}-{number}.jsonl").write_bytes(journal(f"{kind}-{number}", ENDINGS[kind]))
        return
    store = open_store(where)
    for kind, count in shares.items():
        await store.create(kind, pieces(journal(kind, ENDINGS[kind])))
        numbered = f"'{kind}-' || n", f"generate_series(2, {count}) as n"
        sql(
            where,
            f"""insert into outlast.chunks select {numbered[0]}, stop, written, lines
            from outlast.chunks, {numbered[1]} where session_id = '{kind}';
            insert into outlast.sessions (id, root_id, head, rest, reason, settled)
            select {numbered[0]}, {numbered[0]}, head, rest, reason, settled
            from outlast.sessions, {numbered[1]} where id = '{kind}'""",
        )
    sql(where, "vacuum analyze")
    store.close()


def cpu_seconds(pids):
    ticks = sum(int(field) for pid in pids for field in Path(f"/proc/{pid}/stat").read_text().split()[13:15])
    return time.process_time() + ticks / os.sysconf("SC_CLK_TCK")


async def delay(watch, session_id, since):
    while session_id not in [summary.id for summary in await anext(watch)]:
        pass
    return (datetime.now(UTC) - since).total_seconds()


async def time_pending(store):
    transport, best = httpx2.ASGITransport(create_app(agent, store=store, token="token")), math.inf
    headers = {"Authorization": "Bearer token"}
    async with httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1", headers=headers) as client:
        for _ in range(30):
            began = time.perf_counter()
            found = (await client.get("/pending")).json()["sessions"]
            best = min(best, time.perf_counter() - began)
            assert len(found) == 10
    return best


async def measure(where, store):
    other, row = open_store(where), {}
    began = time.perf_counter()
    await store.sessions(SessionQuery(limit=1))
    row["building the index, s"] = time.perf_counter() - began
    for number in range(10):
        await agent.run("Go", session=f"waiting-{number}", store=store)
    row["first look, s"] = float(subprocess.check_output([sys.executable, "-c", FIRST_LOOK, where]))
    row["GET /pending, ms"] = 1000 * await time_pending(store)
    async with aclosing(watch_ready(store, "a")) as watch:
        await anext(watch)
        backends = "select pid from pg_stat_activity where (application_name, datname) = ('outlast', current_catalog)"
        pids = [pid for (pid,) in sql(where, backends)] if "://" in where else []
        began, cpu = time.perf_counter(), cpu_seconds(pids)
        while time.perf_counter() < began + IDLE_SECONDS:
            await anext(watch)
        row["idle, % of a core"] = 100 * (cpu_seconds(pids) - cpu) / (time.perf_counter() - began)

        mail, timer = [], []
        for number in range(10, 20):
            await other.post(f"sleeping-{number}", b"{}")
            mail.append(await delay(watch, f"sleeping-{number}", datetime.now(UTC)))
            name, at = f"timer-{number}", datetime.now(UTC) + timedelta(seconds=random.uniform(0.2, 0.5))
            await other.create(name, pieces(journal(name, rest("waiting", wake_at=at.isoformat()))))
            timer.append(await delay(watch, name, at))
        row["mail, s"], row["timer, s"] = max(mail), max(timer)
    if "://" in where:
        other.close()
    return row


async def time_pages(stores, rows):
    """The sizes take turns, so that other work on the machine slows them alike."""
    for name, query in PAGES.items():
        for _ in range(30):
            for store, row in zip(stores, rows, strict=True):
                began = time.perf_counter()
                await store.sessions(query)
                row[name] = min(row.get(name, math.inf), 1000 * (time.perf_counter() - began))


async def report(kind, sizes, new_place):
    stores, rows = [], []
    for sessions in sizes:
        await plant(where := new_place(), sessions)
        stores.append(open_store(where))
        rows.append(await measure(where, stores[-1]))
    await time_pages(stores, rows)
    for store in stores if kind == "PostgreSQL" else ():
        store.close()
    print(f"{kind:30}" + "".join(f"{sessions:10,}" for sessions in sizes))
    for name in rows[0]:
        print(f"{name:30}" + "".join(f"{row[name]:10.3f}" for row in rows), flush=True)


if __name__ == "__main__":
    sizes = list(map(int, sys.argv[1:])) or (20_000, 100_000)
    with Cluster() as cluster:
        asyncio.run(report("PostgreSQL", sizes, cluster.new_database))
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(report("Files", sizes, lambda: tempfile.mkdtemp(dir=folder)))
