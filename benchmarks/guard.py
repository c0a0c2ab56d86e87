"""What a guarded call costs: python benchmarks/guard.py [files] [postgres] [processes] [long]

The tool does nothing and returns 1 KB. The floor is the two durable writes that any journal needs for a call, one
before the effect and one after: two appends with `fdatasync`, or two committed inserts. Calls and the floor take turns
in short rounds, so that both meet the same disk. Times are medians in milliseconds. CPU is this process's alone.
"""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

from outlast import Guard, tool
from outlast.journal import FileStore
from outlast.journal.disk import Disk

ROOT = Path(__file__).resolve().parents[1]
ROUNDS, CALLS, LONG = 15, 20, 10_000
WRITES = (b"s" * 600, b"r" * 1300)
"""About as long as what a call appends before and after its effect."""
numbers = count()


@tool
def plain(order: int) -> str:
    return "x" * 1000


@tool
async def awaited(order: int) -> str:
    return "x" * 1000


def request(scope="s"):
    number = next(numbers)
    return {"arguments": {"order": number}, "scope": scope, "call_id": f"{os.getpid()}-{number}"}


def timed(work):
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return (time.perf_counter() - wall) * 1000, (time.process_time() - cpu) * 1000


async def timed_call(guard):
    wall, cpu = time.perf_counter(), time.process_time()
    await guard.call(awaited, **request())
    return (time.perf_counter() - wall) * 1000, (time.process_time() - cpu) * 1000


def compare(title, store, floor):
    guard = Guard(store)
    with asyncio.Runner() as runner:
        ways = {
            "floor": lambda: timed(floor),
            "call": lambda: runner.run(timed_call(guard)),
            "call_sync": lambda: timed(lambda: guard.call_sync(plain, **request())),
        }
        samples = {name: [] for name in ways}
        for _ in range(ROUNDS):
            for name, way in ways.items():
                samples[name] += [way() for _ in range(CALLS)]
    medians = {name: [statistics.median(part) for part in zip(*each, strict=True)] for name, each in samples.items()}
    for name, (wall, cpu) in medians.items():
        print(f"{title:10}{name:11}{wall:7.2f} ms{cpu:7.2f} ms CPU{wall / medians['floor'][0]:6.2f} x the floor")


def files(folder):
    with open(f"{folder}/floor", "ab", buffering=0) as file:

        def floor():
            for line in WRITES:
                file.write(line)
                Disk().sync(file.fileno())

        compare("files", f"{folder}/files", floor)


def postgres(_):
    import psycopg

    sys.path.insert(0, str(ROOT))
    from tests.support.postgres import Cluster

    with Cluster() as cluster, psycopg.connect(url := cluster.new_database(), autocommit=True) as connection:
        connection.execute("create table bare (n serial primary key, line bytea)")
        compare(
            "postgres", url, lambda: [connection.execute("insert into bare (line) values (%s)", [w]) for w in WRITES]
        )


def start(*arguments):
    command = [sys.executable, __file__, "--worker", *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def together(*workers):
    """The times of each worker's calls. They begin once all have done their imports."""
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        print(file=worker.stdin, flush=True)
    return [json.loads(worker.communicate()[0]) for worker in workers]


def worker(store, scope, calls):
    guard = Guard(store)
    guard.call_sync(plain, **request(f"warm-{os.getpid()}"))  # Imports and the process's lock are not the scope's cost.
    print(flush=True)
    input()
    print(json.dumps([timed(lambda: guard.call_sync(plain, **request(scope))) for _ in range(int(calls))]))


def processes(folder):
    for number in 1, 2:
        times = together(*(start(f"{folder}/processes", f"of {number}", 200) for _ in range(number)))
        walls = sorted(wall for each in times for wall, _ in each)
        rate = len(walls) * 1000 / max(sum(wall for wall, _ in each) for each in times)
        median, slow = statistics.median(walls), walls[len(walls) * 99 // 100]
        print(
            f"{number} process(es) on one scope: median {median:.2f} ms, p99 {slow:.1f} ms, {rate:.0f} calls a second"
        )


class UnsyncedDisk(Disk):
    def sync(self, descriptor):
        """The long scope only has to exist."""

    async def offload(self, function, *args, **_):
        return function(*args)


def long(folder):
    store = f"{folder}/long"
    guard = Guard(FileStore(store, UnsyncedDisk()))

    async def fill():
        for _ in range(LONG - 1):
            await guard.call(awaited, **request("long"))

    asyncio.run(fill())
    os.sync()
    samples = {"first": [], f"{LONG:,}th": []}
    for round in range(7):
        for each, scope in zip(samples.values(), (f"new {round}", "long"), strict=True):
            each += together(start(store, scope, 1))[0]
    for name, each in samples.items():
        wall, cpu = (statistics.median(part) for part in zip(*each, strict=True))
        print(f"the {name} call of a scope, in a new process: {wall:.2f} ms, {cpu:.2f} ms CPU")


if __name__ == "__main__":
    sections = {section.__name__: section for section in (files, postgres, processes, long)}
    if sys.argv[1:2] == ["--worker"]:
        worker(*sys.argv[2:])
    else:
        with tempfile.TemporaryDirectory(dir=ROOT, prefix=".bench-") as folder:  # /tmp may be in memory.
            for name in sys.argv[1:] or sections:
                sections[name](folder)
