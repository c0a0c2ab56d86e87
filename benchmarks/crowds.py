"""What a call's neighbours cost it: python benchmarks/crowds.py [COUNT...]

One reply asks for that many calls that need approval, or for that many sub-agents with one such call each. The figures
are milliseconds of CPU: for each call while the turn runs up to its wait, for one approval, for one approval with the
resume that acts on it, and for each call while the turn is resumed with all the rest approved. They go through a
`Session` that is kept, through a new one of the same agent, and through one that has nothing in memory, as in a new
process. The result of a resume lists every call that still waits, so what such a list costs is given too.
Journals are made with no syncs. Only the file store is measured.
"""

import asyncio
import itertools
import sys
import tempfile
import time

from long_lives import UnsyncedDisk

from outlast import Agent, ToolCall, tool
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


async def cost(work):
    """Milliseconds of CPU."""
    began = time.process_time()
    await work
    return 1000 * (time.process_time() - began)


async def approve_and_resume(session, id):
    await session.approve(id)
    await session.resume()


async def measure(make, count, way, folder):
    store = FileStore(folder, UnsyncedDisk())
    agent = make(count)
    session = agent.session("s", store=store)
    running = await cost(session.run("Pay all.")) / count
    listing = await cost(session.pending())
    ids = [each.id for each in await session.pending()]
    assert len(ids) == count

    def another():
        return session if way == "kept" else (agent if way == "new" else make(count)).session("s", store=store)

    both = min([await cost(approve_and_resume(another(), ids.pop())) for _ in range(SAMPLES)])
    alone = min([await cost(another().approve(ids.pop())) for _ in range(SAMPLES)])
    approving = f"approve {alone:.1f}, approve and resume {both:.1f}, list {listing:.1f}"
    print(f"{make.__name__} {count:,}, {way}: run {running:.2f}, {approving}", end="", flush=True)
    for id in ids:
        await session.approve(id)
    print(f", resume {await cost(session.resume()) / (count - SAMPLES):.2f}", flush=True)
    assert (await session.resume()).output == "Done."


if __name__ == "__main__":
    counts = map(int, sys.argv[1:] or (10, 1000))
    for make, count, way in itertools.product((with_calls, with_subagents), counts, ("kept", "new", "cold")):
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(measure(make, count, way, folder))
