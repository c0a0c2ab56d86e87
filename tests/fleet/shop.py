"""The agent that test workers run. Each effect is a line in the file `ledger` of the folder `$SHOP`."""

import json
import os
import time
from pathlib import Path

from outlast import Agent, ToolContext, tool
from outlast.testing import ScriptedModel
from tests.support.strict_server import MODELS


def effect(kind, order, ctx):
    """Write to the ledger, then linger for as long as the order is on hold."""
    folder = Path(os.environ["SHOP"])
    line = {"kind": kind, "order": order, "key": ctx.idempotency_key, "pid": os.getpid()}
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


MODEL, TOOLS = MODELS["anthropic"], [charge, refund, ship]
clerk = Agent(MODEL, name="clerk", description="Does one thing.", tools=TOOLS)
agent = Agent(MODEL, name="shop", tools=TOOLS, subagents=[clerk])
buggy = Agent(ScriptedModel([lambda request: 1 / 0]), name="shop")
redeployed = Agent(MODEL, name="shop", instructions="Second release.", tools=TOOLS[::-1], subagents=[clerk])
