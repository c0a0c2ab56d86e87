"""The soak's agents, their model, and the judge of one finished session."""

import asyncio
import random
import time
from collections import Counter

from outlast import Agent, ToolContext, tool
from tests.support.ledger import Ledger, assert_sound, of_type, settle
from tests.support.strict_server import MODELS, PROTOCOLS, Call

# Each order names its tool. `child` is a delegation.
PLANS = {
    "root": [["report-1"], ["child", "ask-1", "retry-1"], ["verify-1", "report-2", "report-3"], ["approval-1"]],
    "child": [["report-4", "verify-2"], ["retry-2"], ["ask-2"]],
}
ORDERS = [order for plan in PLANS.values() for batch in plan for order in batch if order != "child"]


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


TOOLS = [
    tool(pay, name="report"),
    tool(pay, name="ask", if_interrupted="ask"),
    tool(pay, name="retry", if_interrupted="retry"),
    tool(pay, name="verify", verify=lambda ctx, arguments: ctx.deps.verdict(arguments["order"])),
    tool(pay, name="approval", approval=True),
]


def _agent(model):
    child = Agent(model, name="child", instructions="child", tools=TOOLS)
    return Agent(model, instructions="root", tools=TOOLS, subagents=[child])


AGENTS = {protocol: _agent(model) for protocol, model in MODELS.items()}


async def work(folder):
    async def finish(protocol):
        ledger = Ledger(folder / f"{protocol}.ledger")
        session = AGENTS[protocol].session(protocol, store=folder, deps=ledger)
        return (await settle(session, ledger, await session.run("Pay all.", request_id="1"))).output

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
        "calls left in doubt": len(of_type(root, "doubt")),
        "calls held or asked about": sum("doubt" in record for record in of_type(root + child, "call_waiting")),
    }
