"""What a call's neighbours cost it: python benchmarks/crowds.py [COUNT...]

One reply asks for that many calls that need approval, or for that many sub-agents with one such call each. The figures
are milliseconds of CPU: for each call while the turn runs up to its wait, for one approval, and for each call while
the turn is resumed with all of them approved. The approval goes through a `Session` that is kept, through a new one
of the same agent, and through one that has nothing in memory, as in a new process.
Journals are made with no syncs. Only the file store is measured.
"""

import asyncio
import itertools
import sys
import tempfile
import time

from long_lives import UnsyncedDisk

from outlast import Agent, Session, ToolCall, tool
from outlast.journal import FileStore
from outlast.testing import ScriptedModel

SAMPLES = 3


@tool(approval=True)
async def pay(order: int) -> str:
    return "paid"


def with_calls(count):
    return Agent(ScriptedModel([[ToolCall(str(n), "pay", {"order": n}) for n in range(count)], "Done."]), tools=[pay])


def with_subagents(count):
    orders = itertools.count()
    script = [lambda _: ToolCall("1", "pay", {"order": next(orders)}), "Paid."]
    clerk = Agent(ScriptedModel(script), name="clerk", description="Pays.", tools=[pay])
    calls = [ToolCall(str(n), "clerk", {"message": f"Pay order {n}."}) for n in range(count)]
    return Agent(ScriptedModel([calls, "Done."]), subagents=[clerk])


async def cost(*works):
    """Milliseconds of CPU for each."""
    began = time.process_time()
    for work in works:
        await work
    return 1000 * (time.process_time() - began) / len(works)


async def measure(make, count, folder):
    store = FileStore(folder, UnsyncedDisk())
    agent = make(count)
    session = agent.session("s", store=store)
    running = await cost(session.run("Pay all.")) / count
    ids = [each.id for each in await session.pending()]
    assert len(ids) == count
    await session.approve(ids.pop())
    kept = await cost(*[session.approve(ids.pop()) for _ in range(SAMPLES)])
    new = await cost(*[agent.session("s", store=store).approve(ids.pop()) for _ in range(SAMPLES)])
    cold = await cost(*[Session("s", store=store).approve(ids.pop()) for _ in range(SAMPLES)])
    approving = f"approve {kept:.1f} kept, {new:.1f} new and {cold:.1f} cold"
    print(f"{make.__name__} {count:,}: run {running:.2f}, {approving}", end="", flush=True)
    for id in ids:
        await session.approve(id)
    print(f", resume {await cost(session.resume()) / count:.2f}", flush=True)
    assert (await session.resume()).output == "Done."


if __name__ == "__main__":
    for make, count in itertools.product((with_calls, with_subagents), map(int, sys.argv[1:] or (10, 1000))):
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(measure(make, count, folder))
