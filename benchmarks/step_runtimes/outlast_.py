"""A resumable tool on a folder. With `verify`, its step can look itself up in the ledger."""

import asyncio
from typing import Any

from outlast import Agent, Happened, NotHappened, ToolContext, tool
from outlast.testing import ScriptedModel, ToolCall
from step_runtimes import FOLDER, JOB, LEDGER, effect, report


async def step(number: int) -> int:
    return effect(number)


def look_up(ctx: ToolContext, arguments: dict[str, Any]) -> Happened | NotHappened:
    done = LEDGER.exists() and str(arguments["number"]) in LEDGER.read_text().split()
    return Happened(arguments["number"]) if done else NotHappened()


STEP = tool(step, verify=look_up if JOB.get("verify") else None)


@tool(resumable=True)
async def job(steps: int, ctx: ToolContext) -> None:
    for number in range(steps):
        await ctx.step("step", STEP, number=number)


async def run(id: str, steps: int) -> str:
    agent = Agent(ScriptedModel([ToolCall("1", "job", {"steps": steps}), "Done."]), tools=[job])
    result = await agent.run("Go.", session=id, request_id=id, store=FOLDER)
    return "asks a person" if result.pending else result.status


asyncio.run(report(run))
