"""Three workers under random kills and freezes: python -m tests.fleet.chaos [SESSIONS [FAULTS [SEED]]]

Each session charges, ships, refunds with approval and delegates. It also makes two resumable calls: one has steps, a
callback and a sleep, and the other fails and is undone. Sessions arrive for as long as the faults last. A tenth of the
approvals are never given, and those sessions must end up waiting for just that.
"""

import asyncio
import random
import signal
import sys
import time
from collections import Counter

from outlast import Happened, NotHappened, NotPending, complete
from tests.fleet.demo import run
from tests.fleet.rig import until

STEPS = ["charge", "ship", "clerk charge", "clerk refund", "refund"]
RESUMABLE = [("deliver", "clerk scrap"), ("clerk deliver", "scrap")]
EFFECTS = {"deliver": ["-booked", ""], "scrap": ["-booked", "-booked-undone"]}
SECONDS = 900


async def chaos(rig, sessions=200, faults=20, seed=1):
    """Returns the figures, and a list of what went wrong."""
    dice, figures, began = random.Random(seed), Counter(), time.monotonic()
    rig.env["SHOP_PAUSE"] = "0.25"
    workers, calm = await rig.start(3), asyncio.Event()
    plans = {f"s{number}": dice.sample([*STEPS, *RESUMABLE[number % 2]], len(STEPS) + 2) for number in range(sessions)}
    unapproved = {f"{id}-{plan.index('refund')}" for id, plan in list(plans.items())[::10]}
    waiting_to_start, tasks, problems = list(plans), [], []

    async def couriers():
        answered = set()
        while True:
            for token in {line["token"] for line in rig.ledger() if line.get("token")} - answered:
                await complete(token, "picked up", store=rig.store)
                answered.add(token)
                figures["callbacks"] += 1
            await asyncio.sleep(0.2)

    async def drive(id):
        prompt = " ".join(f"<{step} {id}-{number}>" for number, step in enumerate(plans[id]))
        result = await rig.fleet.run(prompt, session=id, request_id="only")
        while result.status == "waiting" and (order := result.pending[0].arguments["order"]) not in unapproved:
            pending, session = result.pending[0], rig.session(id)
            figures[pending.kind] += 1
            order += "-undone" if pending.message.startswith("The undo") else ""
            if pending.kind == "approval" or pending.tool in EFFECTS:  # A body that died three times is tried again.
                await session.approve(pending.id)
            else:
                if not rig.effects()[order]:
                    await calm.wait()  # A frozen worker may yet send it, so its absence proves nothing until then.
                happened = rig.effects()[order]
                try:
                    await session.resolve(pending.id, Happened(f"done:{order}.") if happened else NotHappened())
                except NotPending:  # The thawed tool may report its own result first.
                    if not any(event.by == "late_result" for event in await rig.events(id, "resolution")):
                        raise
            result = await rig.fleet.result(id, "only")
        figures[result.status] += 1
        orders = [f"{id}-{number}" for number in range(len(plans[id]))]
        stop = next((number for number, order in enumerate(orders) if order in unapproved), None)
        expected = ("completed", []) if stop is None else ("waiting", ["approval"])
        if (result.status, [pending.kind for pending in result.pending]) != expected:
            problems.append(f"{id} ended as {result}")
        done = zip(orders[:stop], plans[id], strict=False)
        return [order + suffix for order, step in done for suffix in EFFECTS.get(step.split()[-1], [""])]

    async with asyncio.timeout(SECONDS), asyncio.TaskGroup() as group:
        courier = group.create_task(couriers())
        for left in range(faults, 0, -1):
            before = len(rig.ledger())
            for _ in range(-(-len(waiting_to_start) // left)):
                tasks.append(asyncio.create_task(drive(waiting_to_start.pop(0))))
            await until(lambda before=before: len(rig.ledger()) > before)
            await asyncio.sleep(dice.uniform(0, 0.5))
            busy = [worker for worker in workers if worker.pid in {line["pid"] for line in rig.ledger()[before:]}]
            victim = dice.choice(busy or workers)
            if left % 2:
                figures["kills"] += 1
                victim.kill()
                workers[workers.index(victim)] = (await rig.start())[0]
            else:
                figures["freezes"] += 1
                victim.send_signal(signal.SIGSTOP)
                await asyncio.sleep(dice.uniform(1.2, 2.5) * rig.heartbeat)
                victim.send_signal(signal.SIGCONT)
        await asyncio.sleep(rig.heartbeat)  # For the last thawed tool to reach the ledger.
        calm.set()
        expected = Counter(order for orders in await asyncio.gather(*tasks) for order in orders)
        courier.cancel()

    effects = rig.effects()
    problems += [f"{order} took effect {effects[order]} times" for order in effects - expected]
    problems += [f"{order} never took effect" for order in expected - effects]
    problems += [f"the model server refused a request: {refusal}" for refusal in rig.model.refusals]
    problems += [f"a worker ended by itself: {rig.log(worker)}" for worker in workers if worker.poll() is not None]
    for id in plans:
        figures["interrupted calls"] += len(await rig.events(id, "doubt"))
    figures["undos"] = sum(order.endswith("-undone") for order in effects)
    figures["effects"], figures["repeated effects"] = effects.total(), effects.total() - len(effects)
    figures["retries under the same key"] = len(rig.ledger()) - effects.total()
    figures["refused requests"], figures["seconds"] = len(rig.model.refusals), round(time.monotonic() - began)
    return figures, problems


async def main(rig):
    figures, problems = await chaos(rig, *map(int, sys.argv[1:]))
    print(*(f"{count:6} {name}" for name, count in sorted(figures.items())), *problems, sep="\n")
    return not problems


if __name__ == "__main__":
    run(main)
