"""The agent that test workers run. Each effect is a line in the file `ledger` of the folder `$SHOP`."""

import json
import os
import time
from pathlib import Path

from outlast import Agent, Schedule, ToolContext, tool
from outlast.testing import ScriptedModel
from tests.support.strict_server import MODELS


def effect(kind, order, ctx, **more):
    """Write to the ledger, then linger for as long as the order is on hold."""
    folder = Path(os.environ["SHOP"])
    line = {"kind": kind, "order": order, "key": ctx.idempotency_key, "pid": os.getpid(), **more}
    pause = float(os.environ.get("SHOP_PAUSE", 0))
    time.sleep(pause)
    with (folder / "ledger").open("a") as ledger:
        ledger.write(json.dumps(line) + "\n")
    time.sleep(pause)
    while (folder / f"hold-{order}").exists():
        time.sleep(0.02)
    return f"done:{order}."


@tool(identity=["order"])
def charge(order: str, ctx: ToolContext) -> str:
    """Charge an order, at a service that would charge it again."""
    return effect("charge", order, ctx)


@tool(identity=["order"], approval=True)
def refund(order: str, ctx: ToolContext) -> str:
    """Refund an order, once a person agrees."""
    return effect("refund", order, ctx)


@tool(if_interrupted="retry")
def ship(order: str, ctx: ToolContext) -> str:
    """Ship an order, with a carrier that honours the key."""
    return effect("ship", order, ctx)


@tool(identity=["order"], undo=lambda ctx, arguments, output: effect("unbook", f"{arguments['order']}-undone", ctx))
def book(order: str, notify: str, ctx: ToolContext) -> str:
    """Book a courier, who answers the callback."""
    return effect("book", order, ctx, token=notify)


@tool(identity=["order"], resumable=True)
async def deliver(order: str, ctx: ToolContext) -> str:
    """Book a courier, wait for the pickup, let a second pass, and charge."""
    pickup = await ctx.callback("pickup")
    await ctx.step("book", book, order=f"{order}-booked", notify=pickup.token)
    await pickup.wait()
    await ctx.sleep("cool-off", 1)
    return await ctx.step("charge", charge, order=order)


@tool(identity=["order"], resumable=True)
async def scrap(order: str, ctx: ToolContext) -> str:
    """Book a courier, sleep, and fail, so that the booking is undone."""
    await ctx.step("book", book, order=f"{order}-booked", notify="")
    await ctx.sleep("think", float(os.environ.get("SHOP_SLEEP", 1)))
    raise ValueError(f"done:{order}.")


MODEL, TOOLS = MODELS["anthropic"], [charge, refund, ship, deliver, scrap]
clerk = Agent(MODEL, name="clerk", description="Does one thing.", tools=TOOLS)
agent = Agent(MODEL, name="shop", tools=TOOLS, subagents=[clerk])
scheduled = Agent(MODEL, name="shop", tools=TOOLS, schedules=[Schedule("often", "*/2 * * * * *", "<ship tick>")])
buggy = Agent(ScriptedModel([lambda request: 1 / 0]), name="shop")
redeployed = Agent(MODEL, name="shop", instructions="Second release.", tools=TOOLS[::-1], subagents=[clerk])
