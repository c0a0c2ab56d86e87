"""The soak's agents, their model, and the judge of one finished session."""

import asyncio
import random
import time
from collections import Counter

from outlast import Agent, Happened, NotHappened, ToolContext, complete, tool
from tests.support.ledger import Ledger, assert_sound, of_type
from tests.support.strict_server import MODELS, PROTOCOLS, Call

# Each order names its tool. `child` is a delegation.
PLANS = {
    "root": [
        ["report-1"],
        ["child", "ask-1", "retry-1"],
        ["verify-1", "report-2", "report-3"],
        ["approval-1", "abort-1"],
    ],
    "child": [["report-4", "verify-2"], ["retry-2", "ship-1"], ["ask-2"]],
}
ORDERS = [order for plan in PLANS.values() for batch in plan for order in batch if order != "child"]
ORDERS += ["ship-1.book", "ship-1.bill", "abort-1.seat", "undo-abort-1.seat", "undo-abort-1"]


def script(seen):
    """It asks again for whatever it has not seen paid, so only the runtime stands between it and a repeat."""
    text = " ".join(item.text for item in seen.items)
    for batch in PLANS[seen.system]:
        if unpaid := [order for order in batch if f"paid {order}." not in text]:
            return [
                Call("child", {"message": "Pay."}) if order == "child" else Call(order.split("-")[0], {"order": order})
                for order in unpaid
            ]
    return "Done." if seen.system == "root" else "paid child."


def pay(order: str, ctx: ToolContext) -> str:
    time.sleep(random.uniform(0, 0.01))
    ctx.deps.add(order, ctx.idempotency_key)
    time.sleep(random.uniform(0, 0.02))
    return f"paid {order}."


def look_up(ctx, arguments):
    return ctx.deps.verdict(arguments["order"])


reserve = tool(pay, name="reserve", undo=lambda ctx, arguments, output: pay(f"undo-{arguments['order']}", ctx))


@tool(if_interrupted="retry")
async def call_back(order: str, token: str, ctx: ToolContext):
    await complete(token, order, store=ctx.deps.path.parent)


@tool(resumable=True)
async def ship(order: str, ctx: ToolContext) -> str:
    pickup = await ctx.callback("pickup")
    await asyncio.gather(
        ctx.step("book", tool(pay, name="book", settle=0, verify=look_up), order=f"{order}.book"),
        ctx.step("bill", reserve, order=f"{order}.bill"),
    )
    await ctx.step("notify", call_back, order=order, token=pickup.token)
    await ctx.sleep("rest", 0.01)
    return await ctx.step("load", reserve, order=await pickup.wait())


@tool(resumable=True)
async def abort(order: str, ctx: ToolContext) -> str:
    await ctx.step("seat", reserve, order=f"{order}.seat")
    await ctx.wait("go")
    raise RuntimeError(await ctx.step("pay", reserve, order=order))  # Both steps are undone.


TOOLS = [
    ship,
    abort,
    tool(pay, name="report"),
    tool(pay, name="ask", if_interrupted="ask"),
    tool(pay, name="retry", if_interrupted="retry"),
    tool(pay, name="verify", settle=0, verify=look_up),
    tool(pay, name="approval", approval=True),
]


def _agent(model):
    child = Agent(model, name="child", instructions="child", tools=TOOLS)
    return Agent(model, instructions="root", tools=TOOLS, subagents=[child])


AGENTS = {protocol: _agent(model) for protocol, model in MODELS.items()}


async def settle(session, ledger):
    """Run the turn to its end, as a person who answers truthfully would."""
    while (result := await session.run("Pay all.", request_id="1")).status == "waiting":
        if not result.pending:
            await session.signal("go", request_id="1")
            await asyncio.sleep(0.005)
        elif (pending := result.pending[0]).kind == "approval":
            await session.approve(pending.id)
        elif pending.tool in ("reserve", "call_back", "ship", "abort"):  # Only its key tells an undo from its step.
            done = [order for order, key in ledger.entries() if key == pending.idempotency_key]
            await session.resolve(pending.id, Happened(f"paid {done[0]}.") if done else NotHappened())
        else:
            await session.resolve(pending.id, ledger.verdict(pending.arguments["order"]))
    return result


async def work(folder):
    async def finish(protocol):
        ledger = Ledger(folder / f"{protocol}.ledger")
        session = AGENTS[protocol].session(protocol, store=folder, deps=ledger)
        return (await settle(session, ledger)).output

    # In any order, or the last would seldom start before the kill.
    return await asyncio.gather(*map(finish, random.sample(PROTOCOLS, len(PROTOCOLS))))


def judge(folder, protocol):
    entries = Ledger(folder / f"{protocol}.ledger").entries()
    # Only the service behind `retry` drops a key that it has seen.
    effects = [entry for n, entry in enumerate(entries) if not (entry[0].startswith("retry") and entry in entries[:n])]
    assert Counter(order for order, _ in effects) == Counter(ORDERS), f"{folder}, {protocol}: {entries}"
    root = assert_sound(folder / f"{protocol}.jsonl")
    [prepared] = of_type(root, "child_prepared")
    child = assert_sound(folder / f"{prepared['agent_id']}.jsonl")
    assert len(list(folder.glob("child-*.jsonl"))) == len(PROTOCOLS)
    assert [len(of_type(records, "turn_start")) for records in (root, child)] == [1, 1]
    return {
        "sessions, each with a child": 1,
        "effects, each once": len(effects),
        "retries under the first key": len(entries) - len(effects),
        "steps, waits and undos": len(of_type(root + child, "proposed")),
        "steps and undos left in doubt": sum(each.get("kind") in ("step", "undo") for each in of_type(root, "doubt")),
        "calls left in doubt": len(of_type(root, "doubt")),
        "calls held or asked about": sum("doubt" in record for record in of_type(root + child, "call_waiting")),
    }
