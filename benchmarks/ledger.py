"""What the ledger costs a step, and how quickly it finds one order: python benchmarks/ledger.py [EFFECTS...]

The store is filled with sessions of 1,000 finished refunds, each with an identity and a charge on one shared cap. Their
journals are planted whole, and `building` is the CPU that the ledger takes to read them, for each effect. A step is one
model reply and one call, in turns of 300. Its time is the median of nine turns, and the three kinds take turns.
`plain` has no options, `no ledger` is the same on a store that grants every claim unseen, and `identity and cap` claims
against the cap that all the planted effects count for. CPU is this process's, without a server's. `one order` is the
median time on the clock of `outlast.effects` for 20 different orders. For the page's Effects view, it prints the time
on the clock of the first request for each address, and the median of five more.
"""

import asyncio
import itertools
import random
import statistics
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

import httpx2
from msgspec.structs import replace

import outlast
from outlast import Agent, Cap, Limits, ToolCall, tool
from outlast import events as ev
from outlast.journal import codec
from outlast.server import create_app
from outlast.testing import ScriptedModel
from tests.support.postgres import Cluster, sql
from tests.support.stores import open_store, pieces

STEPS, TURNS, SESSION = 300, 9, 1000
_numbers = itertools.count()


async def refund(order: str, cents: int) -> str:
    """Refund an order."""
    return "Refunded."


PLAIN = tool(refund)
CAPPED = tool(identity=["order"], caps=[Cap(10**11, sum="cents", per=86_400)])(refund)


async def grant(claim):
    return None


async def turn(store, chosen, steps):
    """Returns its session's id, and the CPU seconds for each step."""
    id = f"timed-{next(_numbers)}"
    script = [[ToolCall(f"c{n}", "refund", {"order": f"{id}-{n}", "cents": 5})] for n in range(steps)]
    agent = Agent(ScriptedModel([*script, "Done."]), tools=[chosen], limits=Limits(steps=steps + 1))
    began = time.process_time()
    if (result := await agent.run("Go.", session=id, store=store)).status != "completed":
        raise RuntimeError(result)
    return id, (time.process_time() - began) / steps


def journal(number, charges):
    id, now = f"planted-{number}", datetime.now(UTC)
    events = [ev.SessionStart(ev.FORMAT, id, "agent", id, context={"shop": f"shop {number % 10}"})]
    for order in range(number * SESSION, (number + 1) * SESSION):
        events += [
            ev.Proposed(call := f"c{order}", "guarded", "refund", {"order": f"ORD-{10**7 + order}", "cents": 5}),
            ev.CallStarted(call, "refund", identity=("order",), charges=charges),
            ev.CallResult(call, "refund", "Refunded."),
        ]
    events.append(ev.InFlightEnd("idle"))
    return id, b"".join(codec.encode(replace(event, seq=seq, ts=now)) for seq, event in enumerate(events, 1))


async def time_views(where):
    transport = httpx2.ASGITransport(create_app(store=where, token="t"))
    async with httpx2.AsyncClient(transport=transport, headers={"Authorization": "Bearer t"}) as client:
        for query in (
            "",
            "q=ORD-10000123",
            "q=shop+3",
            "q=nowhere",
            "tool=refund&state=done",
            "state=unknown",
            "q=shop+3&state=failed",
        ):
            times = []
            for _ in range(6):
                began = time.perf_counter()
                (await client.get(f"http://127.0.0.1/view/effects?{query}")).raise_for_status()
                times.append((time.perf_counter() - began) * 1e3)
            print(
                f"#/effects?{query:24} {times[0]:4.0f} ms, then {statistics.median(times[1:]):4.0f} ms", file=sys.stderr
            )


async def measure(where, effects):
    store = open_store(where)
    id, _ = await turn(store, CAPPED, 1)
    [charges] = [event.charges async for event in codec.scan(store, id) if isinstance(event, ev.CallStarted)]
    for number in range(effects // SESSION):
        id, lines = journal(number, charges)
        await store.create(id, pieces(lines))
    began = time.process_time()
    await outlast.effects(store=store, limit=1)
    building = (time.process_time() - began) / effects
    if where.startswith("postgresql://"):
        sql(where, "analyze")
    unseen = open_store(where)
    unseen.claim = grant
    kinds = (unseen, PLAIN), (store, PLAIN), (store, CAPPED)
    rounds = [[(await turn(*kind, STEPS))[1] for kind in kinds] for _ in range(TURNS)]
    await outlast.effects(store=store, limit=1)
    searches = []
    for order in random.Random(0).sample(range(effects), 20):
        began = time.perf_counter()
        [_] = await outlast.effects(f"ORD-{10**7 + order}", store=store)
        searches.append(time.perf_counter() - began)
    await time_views(where)
    steps = " | ".join(f"{statistics.median(times) * 1e6:.0f}" for times in zip(*rounds, strict=True))
    return f"{steps} | {statistics.median(searches) * 1e3:.1f} | {building * 1e6:.0f}"


def main(sizes):
    print("| | No ledger, µs | Plain, µs | Identity and cap, µs | One order, ms | Building, µs |\n" + "|---" * 6 + "|")
    for effects in sizes:
        with tempfile.TemporaryDirectory() as folder:
            print(f"| Files, {effects:,} | {asyncio.run(measure(folder, effects))} |", flush=True)
        with Cluster() as cluster:
            print(f"| PostgreSQL, {effects:,} | {asyncio.run(measure(cluster.new_database(), effects))} |", flush=True)


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or [1000, 1_000_000])
