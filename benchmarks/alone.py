"""Measurements of Outlast with no rival: alone.py NAME FOLDER SIZE. Prints one line of JSON."""

import asyncio
import compileall
import gc
import json
import os
import statistics
import subprocess
import sys
import threading
import time
from contextlib import redirect_stdout
from pathlib import Path

from adapters.outlast_ import Fake
from tails import read_tails
from workload import Run, noop

import outlast
from outlast import Agent, Limits, Session, ToolCall, Usage, tool
from outlast.journal import open_store
from outlast.messages import Reply, Text
from outlast.testing import ScriptedModel

CHILD_STEPS = 10
LOOKUP = tool(noop, read_only=True)
"""Children make equal calls, which would run only once if they had an effect."""


def expect(status, results):
    if wrong := [result for result in results if result.status != status]:
        raise SystemExit(f"Expected {status}, got {wrong[0]}")


async def _fan_out(store, count, start):
    Run.begin(3)
    await start(f"{store}/warmup", 2)
    Run.begin(CHILD_STEPS)
    wall, cpu = time.perf_counter(), time.process_time()
    expect("completed", await start(f"{store}/timed", count))
    if len(Run.stamps) != count * CHILD_STEPS:
        raise SystemExit(f"Only {len(Run.stamps)} steps ran.")
    return {"cpu_ms": (time.process_time() - cpu) * 1000, "wall_ms": (time.perf_counter() - wall) * 1000}


async def children(store, count):
    """One parent that starts all its children in one reply."""
    child = Agent(Fake(), name="worker", description="Works.", tools=[LOOKUP])

    async def start(store, count):
        calls = [ToolCall(f"d{n}", "worker", {"message": f"job {n}"}) for n in range(count)]
        parent = Agent(ScriptedModel([calls, "done"]), subagents=[child], limits=Limits(children=count))
        return [await parent.run("go", store=store)]

    return await _fan_out(store, count, start)


async def separate(store, count):
    """The same work as `children`, in sessions of their own."""
    agent = Agent(Fake(), tools=[LOOKUP])
    return await _fan_out(
        store, count, lambda store, count: asyncio.gather(*(agent.run(f"job {n}", store=store) for n in range(count)))
    )


async def cancel(store, count):
    """From the call of `cancel` in this process to the `CancelledError` in another's tool."""
    delays = []
    with subprocess.Popen([sys.executable, __file__, "victim", store, str(count)], stdout=subprocess.PIPE) as process:
        try:
            for n in range(count):
                session = Session(process.stdout.readline().decode().strip(), store=store)
                await asyncio.sleep(0.1 + 0.25 * n / count)  # To land in every phase of the victim's polling.
                sent = time.time()
                await session.cancel()
                delays.append((float(process.stdout.readline()) - sent) * 1000)
        finally:
            process.kill()
    return {"median_ms": statistics.median(delays), "worst_ms": max(delays), "count": count}


async def victim(store, count):
    async def wait(session: str) -> str:
        """Wait to be cancelled."""
        print(session, flush=True)
        try:
            await asyncio.sleep(30)
        finally:
            print(time.time(), flush=True)
        return "never cancelled"

    for n in range(count):
        agent = Agent(ScriptedModel([[ToolCall("c", "wait", {"session": f"s{n}"})]]), tools=[wait])
        expect("cancelled", [await agent.run("go", session=f"s{n}", store=store)])


def heap_bytes():
    """The size of every Python object that can be reached."""
    gc.collect()
    seen, found, total = set(), gc.get_objects(), 0
    while found:
        if id(item := found.pop()) not in seen:
            seen.add(id(item))
            total += sys.getsizeof(item)
            found += gc.get_referents(item)
    return total


async def compaction(store, steps):
    """Early is the second tenth of the session, and late the last. Memory is read just before a compaction."""
    tenth, held, compactions, step = steps // 10, [], 0, 0
    marks, clock = [2 * tenth, 8 * tenth], {}

    class Summarising(Fake):
        async def reply(self, request, on_text):
            nonlocal compactions, step
            if request.purpose == "summary":
                compactions += 1
                if marks and step >= marks[0]:
                    del marks[0]
                    held.append(heap_bytes())
                return Reply((Text("So far, every call has succeeded."),))
            Run.stamps.clear()  # Or the benchmark's own list would count as memory held.
            step = request.replies
            if step % tenth == 0:
                clock[step // tenth] = time.process_time()
            return await super().reply(request, on_text)

    agent = Agent(Summarising(Usage()), tools=[noop], limits=Limits(context_tokens=50_000))
    Run.begin(3)
    await agent.run("speed", store=store)
    idle = heap_bytes()
    Run.begin(steps)
    expect("completed", [await agent.run("speed", store=store)])
    return {
        "steps": steps,
        "compactions": compactions,
        "early_ms": (clock[2] - clock[1]) * 1000 / tenth,
        "late_ms": (clock[10] - clock[9]) * 1000 / tenth,
        "early_bytes": held[0] - idle,
        "late_bytes": held[1] - idle,
    }


def resources():
    return {
        "threads": threading.active_count(),
        "tasks": len(asyncio.all_tasks()),
        "descriptors": len(os.listdir("/dev/fd")),
    }


async def waiting(store, count):
    """Leave sessions waiting for an approval, and keep every `Session` object."""
    agent = Agent(ScriptedModel([[ToolCall("c", "noop", {"i": 1})]]), tools=[tool(approval=True)(noop)])
    sessions = [agent.session(f"s{n:05d}", store=store) for n in range(count)]
    expect("waiting", [await sessions[0].run("go")])
    first = resources()
    for session in sessions[1:]:
        expect("waiting", [await session.run("go")])
    return {"count": count, "first": first, "last": resources()}


def listing(store, count):
    """`outlast ls` on the store that `waiting` left, beside opening each file and reading its tail."""
    from outlast.cli import main

    compileall.compile_dir(Path(outlast.__file__).parent, quiet=1)  # As installing it does.
    output = Path(store).with_name("listed")

    def in_process():
        sys.argv = ["outlast", "ls", "--store", store]
        with output.open("w") as file, redirect_stdout(file):
            try:
                main()
            except SystemExit as exit:
                if exit.code:
                    raise

    def process(*command):
        with output.open("w") as file:
            subprocess.run(command, stdout=file, check=True)

    works = {
        "floor_ms": lambda: read_tails(store),
        "summaries_ms": lambda: asyncio.run(open_store(store).summaries()),
        "ls_ms": in_process,
        "floor_process_ms": lambda: process(sys.executable, Path(__file__).with_name("tails.py"), store),
        "ls_process_ms": lambda: process(Path(sys.executable).with_name("outlast"), "ls", "--store", store),
    }
    times = {name: [] for name in works}
    for _ in range(5):
        for name, work in works.items():
            start = time.perf_counter()
            work()
            times[name].append((time.perf_counter() - start) * 1000)
            if name.startswith("ls") and (shown := output.read_text().count("waiting")) < count:
                raise SystemExit(f"`outlast ls` showed only {shown} of {count} sessions.")
    return {name: statistics.median(each) for name, each in times.items()}


if __name__ == "__main__":
    measures = {f.__name__: f for f in (children, separate, cancel, victim, compaction, waiting, listing)}
    figures = measures[sys.argv[1]](sys.argv[2], int(sys.argv[3]))
    print(json.dumps(asyncio.run(figures) if asyncio.iscoroutine(figures) else figures))
