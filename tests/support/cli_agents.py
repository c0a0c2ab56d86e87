"""Agents for the command's tests. A prompt is the JSON of the calls to make, and the answer quotes their results."""

import asyncio
import json
import os
import subprocess
from pathlib import Path

from pydantic import BaseModel

from outlast import Agent, Limits, ModelError, Schedule, ToolCall, ToolContext, tool
from outlast.messages import ToolMessage, text_of
from outlast.testing import ScriptedModel

print("loading")


class Obedient(ScriptedModel):
    def __init__(self):
        super().__init__([self.line] * 50, summary="A summary.")
        self.failures = int(os.environ.get("FAILURES", "0"))

    async def reply(self, request, on_text):
        if self.failures:
            self.failures -= 1
            on_text("Half a sent")
            raise ModelError("cut \x1b[2J", os.environ.get("KIND", "transient"), retry_after=0)
        return await super().reply(request, on_text)

    def line(self, request):
        last = request.messages[-1]
        text = text_of(last.content)
        if isinstance(last, ToolMessage) or not text.startswith("[["):
            return f"Got: {text}" + ("" if isinstance(last.content, str) else f" in {len(last.content)} parts")
        return [ToolCall(f"c{n}", name, arguments) for n, (name, arguments) in enumerate(json.loads(text))]


async def pay(to: str) -> str:
    """Writes to the ledger. Under $HOLD, it then waits for a file named go."""
    print("paying", to)
    subprocess.run(["echo", "from a program"], check=False)
    with open("ledger", "a") as ledger:
        print(to, file=ledger)
    while os.environ.get("HOLD") and not Path("go").exists():
        await asyncio.sleep(0.01)
    return f"paid {to}"


@tool(resumable=True)
async def ship(to: str, ctx: ToolContext) -> list:
    pickup = await ctx.callback("pickup")
    await ctx.step("book", tool(pay, approval=True, undo=lambda *_: 1 / 0), to=pickup.token)
    return [await pickup.wait(timeout=3600), await ctx.wait("dock"), await ctx.ask("count", "How many?", int)]


class Total(BaseModel):
    cents: int


tools = [
    pay,
    tool(pay, name="big", approval=True),
    tool(pay, name="again", if_interrupted="retry"),
    tool(pay, name="asks", if_interrupted="ask"),
    tool(pay, name="checked", verify=lambda ctx, arguments: None),
]
helper = Agent(Obedient(), name="helper", tools=tools, subagents=[Agent(Obedient(), name="inner", tools=tools)])
agent = Agent(Obedient(), name="clerk", tools=tools, subagents=[helper])
shipper = Agent(Obedient(), name="shipper", tools=[ship])
nightly = Agent(Obedient(), name="nightly", schedules=[Schedule("report", "0 3 * * *", "Report.")])
limited = Agent(Obedient(), name="limited", tools=tools, limits=Limits(steps=1))
typed = Agent(ScriptedModel(['{"cents": 5}']), name="typed", output_type=Total)
