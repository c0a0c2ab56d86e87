"""What Temporal costs: python benchmarks/fleet.py [STEPS [REPEATS [HEARTBEAT_SECONDS]]]

The rate is that of one long turn on PostgreSQL, with a model that takes no time: run in this process, and handed to a
worker, from the submit to the journal's `turn_end`. Each is the best of the repeats, which take turns. A takeover
lasts from the signal to the busy worker until the other's `in_flight_start`. The other is a standby, whose poll is
the older one, or a newcomer started after the signal, whose poll stands behind any that the lost worker left open.
"""

import asyncio
import os
import signal
import sys
import time
from itertools import product
from pathlib import Path
from statistics import median

from outlast import Agent, Limits, Model, ToolCall
from outlast.fleet import Fleet
from outlast.messages import Reply, Text


class Counting(Model):
    """Asks for as many steps as the prompt says."""

    name = "counting"

    async def reply(self, request, on_text):
        if request.replies < int(request.messages[0].content):
            return Reply((ToolCall("c", "noop", {}),), "tool_use")
        return Reply((Text("done"),), "end")


async def noop() -> str:
    """Do nothing and return 1 KB."""
    return os.urandom(512).hex()


agent = Agent(Counting(), name="counter", tools=[noop], limits=Limits(context_tokens=None))


async def rates(rig, steps, repeats):
    [worker] = await rig.start(agent="benchmarks/fleet.py:agent")
    fleet = Fleet(agent, store=rig.store)

    async def direct(id, steps):
        await agent.run(str(steps), session=id, store=rig.store)

    async def handed_over(id, steps):
        await fleet.submit(str(steps), session=id)
        while (await rig.store.summary(id)).state != "completed":
            await asyncio.sleep(0.25)

    async def awaited(id, steps):
        await fleet.run(str(steps), session=id)

    best = dict.fromkeys((direct, handed_over, awaited), 0)
    for repeat, length in enumerate([10] + [steps] * repeats):
        for way in best:
            id, began = f"{way.__name__}-{repeat}", time.time()
            await way(id, length)
            [end] = [event async for event in agent.session(id, store=rig.store).events() if event.type == "turn_end"]
            best[way] = max(best[way], length / (end.ts.timestamp() - began) if repeat else 0)
    worker.kill()
    print(f"{steps} steps, direct: {best[direct]:.0f} a second")
    for way, name in ((handed_over, "through Temporal"), (awaited, "through Temporal, with a client awaiting it")):
        print(f"{name}: {best[way]:.0f} a second, {best[way] / best[direct]:.0%}")


async def takeovers(rig, repeats):
    for number, other in product((signal.SIGKILL, signal.SIGSTOP), ("standby", "newcomer")):
        seconds = []
        for repeat in range(repeats):
            id = f"{number.name}-{other}-{repeat}"
            workers = await rig.start(2 if other == "standby" else 1)
            rig.hold(id)
            await rig.fleet.submit(f"<ship {id}>", session=id)
            victim = await rig.busy_with(id)
            victim.send_signal(number)
            lost = time.time()
            if other == "newcomer":
                workers.append(rig.spawn())
            await rig.busy_with(id, call=1)
            seconds.append((await rig.events(id, "in_flight_start"))[-1].ts.timestamp() - lost)
            rig.release(id)
            await rig.fleet.result(id)
            for worker in workers:
                worker.kill()
        print(
            f"takeover by a {other} after {number.name}: median {median(seconds):.1f} s, worst {max(seconds):.1f} s, "
            f"which is {max(seconds) / rig.heartbeat:.2f} heartbeat timeouts of {rig.heartbeat} s"
        )


def main(steps=10_000, repeats=3, heartbeat=5):
    sys.path.append(str(Path(__file__).resolve().parents[1]))
    from tests.fleet.demo import run

    async def measure(rig):
        await rates(rig, steps, repeats)
        await takeovers(rig, repeats)
        return True

    run(measure, heartbeat=heartbeat)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
