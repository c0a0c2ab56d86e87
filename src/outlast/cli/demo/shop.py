"""The demo's agent. Its model is a script, and its tools write to `bank.txt` in the current folder."""

import os
import time
from pathlib import Path

from outlast import Agent, ToolCall, tool
from outlast.testing import ScriptedModel


def record(entry: str) -> None:
    with open("bank.txt", "a") as bank:
        print(entry, file=bank)


def hold_still(moment: str) -> None:
    """Tell the demo that the moment for its kill has come, and wait for it."""
    if os.environ.get("KILL_AT") == moment:
        Path("ready").touch()
        time.sleep(60)


@tool(identity=["order"], approval=lambda arguments: arguments["dollars"] > 100)
def refund(order: int, dollars: int) -> str:
    """Refund an order."""
    record(f"refund {order} ${dollars}")
    hold_still(f"refund {order}")
    return f"Refunded ${dollars}."


def book_pickup(order: int) -> str:
    """Send a courier for a returned item."""
    record(f"pickup {order}")
    return "A courier comes on Monday."


@tool(if_interrupted="retry")
def look_up(order: int) -> str:
    """Read an order's delivery record."""
    hold_still(f"look_up {order}")
    return "Espresso machine, $480, crushed in transit."


def call(name: str, **arguments: object) -> ToolCall:
    return ToolCall("call", name, arguments)


refunds = Agent(
    ScriptedModel(
        [
            call("refund", order=1001, dollars=25),
            call("refund", order=1002, dollars=40),
            ["I cannot tell whether that worked, so I will try again.", call("refund", order=1002, dollars=40)],
            "Both orders are refunded.",
        ]
    ),
    name="refunds",
    tools=[refund],
)

second_chat = Agent(ScriptedModel([call("refund", order=1001, dollars=25)]), name="refunds", tools=[refund])

warehouse = Agent(
    ScriptedModel([call("book_pickup", order=1003), call("look_up", order=1003), "Our fault. We owe $480."]),
    name="warehouse",
    description="Collects returns, and finds out what went wrong.",
    tools=[book_pickup, look_up],
)

returns = Agent(
    ScriptedModel(
        [
            call("warehouse", message="Collect order 1003 and check it."),
            call("refund", order=1003, dollars=480),
            "You get $480 back, and a courier comes on Monday.",
        ]
    ),
    name="returns",
    tools=[refund],
    subagents=[warehouse],
)
