"""A deploy that outlives its process. It needs no API key.

    python examples/deploy.py

It creates a server, migrates a database, waits for CI to call back, sleeps, asks for your approval and switches the
traffic. Meanwhile a sub-agent reports from the background, and you can chat: type anything. Type `yes` or `no` when you
are asked, or `cancel` at any time to have it undo what it did.

Kill it whenever you like, with kill -9, and start it again. deploy-demo/cloud.log shows that each thing was done once.
Delete that folder to begin afresh. To use a real model, set OUTLAST_MODEL.
"""

import asyncio
import json
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outlast import Agent, Happened, NotHappened, NotPending, Result, Session, Store, ToolContext, complete, tool
from outlast.messages import text_of
from outlast.models import Request
from outlast.testing import ScriptedModel, ToolCall


@dataclass
class Cloud:
    """Stands in for real services. It does whatever it is told, even twice, and keeps a log."""

    log: Path
    seconds: float = 3
    """How long CI takes, and how long the new server is left to warm up."""

    def do(self, action: str, key: str, **details: str) -> str:
        with self.log.open("a") as log:
            log.write(json.dumps({"action": action, "key": key, "at": time.time(), **details}) + "\n")
        print(f"  cloud: {action}")
        return f"{action}: done"

    def entries(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.log.read_text().splitlines()] if self.log.exists() else []

    def find(self, key: str | None) -> Happened | NotHappened:
        done = [entry["action"] for entry in self.entries() if entry["key"] == key]
        return Happened(f"{done[0]}: done") if done else NotHappened()


def look_up(ctx: ToolContext[Cloud], arguments: dict[str, Any]) -> Happened | NotHappened:
    """After a crash in a step, this finds out whether the cloud got the request.

    No request reaches this cloud late, so the steps have `settle=0`. With a real one, leave that out.
    """
    return ctx.deps.find(ctx.idempotency_key)


def undo_by(action: str) -> Callable[..., str]:
    return lambda ctx, arguments, output: ctx.deps.do(action, ctx.idempotency_key, version=arguments["version"])


@tool(verify=look_up, settle=0, undo=undo_by("destroy server"))
def create_server(version: str, ctx: ToolContext[Cloud]) -> str:
    return ctx.deps.do("create server", ctx.idempotency_key, version=version)


@tool(verify=look_up, settle=0, undo=undo_by("roll back"))
def migrate(version: str, ctx: ToolContext[Cloud]) -> str:
    return ctx.deps.do("migrate", ctx.idempotency_key, version=version)


@tool(verify=look_up, settle=0, undo=undo_by("discard CI run"))
def start_ci(version: str, notify: str, ctx: ToolContext[Cloud]) -> str:
    return ctx.deps.do("start CI", ctx.idempotency_key, version=version, notify=notify)


@tool(verify=look_up, settle=0, undo=undo_by("switch back"), approval=True)
def switch_traffic(version: str, ctx: ToolContext[Cloud]) -> str:
    return ctx.deps.do("switch traffic", ctx.idempotency_key, version=version)


@tool(resumable=True, background=True)
async def deploy(version: str, ctx: ToolContext[Cloud]) -> str:
    """Deploy a version, once it has passed CI and a person has approved it."""
    await ctx.step("create", create_server, version=version)
    await ctx.step("migrate", migrate, version=version)
    ci = await ctx.callback("ci")
    await ctx.step("test", start_ci, version=version, notify=ci.token)
    if await ci.wait(timeout=86_400) != "passed":
        raise RuntimeError("CI failed.")  # Any exception undoes the finished steps, as a denial or a timeout does.
    await ctx.sleep("warm up", ctx.deps.seconds)
    await ctx.step("switch", switch_traffic, version=version)
    return f"{version} is live."


@tool(resumable=True)
async def watch_errors(ctx: ToolContext[Cloud]) -> str:
    """Watch the live site's error rate for a while."""
    await ctx.sleep("watch", ctx.deps.seconds / 2)
    return "The live site's error rate is 0.1%."


def operator_says(request: Request) -> str | list[ToolCall]:
    """In place of a model: start both jobs, pass on what each reports, and answer the user."""
    if not request.replies:
        return [ToolCall("1", "deploy", {"version": "v2"}), ToolCall("2", "reporter", {"message": "Watch the site."})]
    last = text_of(getattr(request.messages[-1], "content", ""))
    outcomes = [line for line in last.splitlines() if line.endswith(("is live.", "%.")) or "failed:" in line]
    return " ".join(outcomes) or "The deploy is under way. I will tell you when there is news."


MODEL = os.environ.get("OUTLAST_MODEL")
reporter = Agent(
    MODEL or ScriptedModel([ToolCall("1", "watch_errors", {}), "The live site's error rate is 0.1%."]),
    name="reporter",
    description="Watches the live site, and reports on its health.",
    tools=[watch_errors],
    background=True,
)
agent = Agent(
    MODEL or ScriptedModel([operator_says] * 1000),
    name="operator",
    instructions="Deploy what you are asked to, and have the reporter watch the site meanwhile. Be brief.",
    tools=[deploy],
    subagents=[reporter],
    talk_while_waiting=True,
)


async def call_back_from_ci(cloud: Cloud, store: Store) -> None:
    """A real CI service would POST to /callbacks/TOKEN. Like one, this may send the same answer many times."""
    for entry in cloud.entries():
        if entry["action"] == "start CI" and time.time() >= entry["at"] + cloud.seconds:
            with suppress(NotPending):
                await complete(entry["notify"], "passed", store=store)


async def act_on(line: str, session: Session, result: Result[str]) -> None:
    if line == "cancel":
        await session.cancel()
    elif line in ("yes", "no") and result.pending:
        await (session.approve if line == "yes" else session.deny)(result.pending[0].id)
    elif line:
        await session.send(line)


async def main(cloud: Cloud, store: Store | Path, typed: Callable[[Result[str]], str]) -> Result[str]:
    """`typed` gives the user's next line, or an empty one if there is none yet."""
    session, shown = agent.session("deploy", store=store, deps=cloud), [""]
    # With a request id, this same call starts the deploy, goes on with it, or returns how it ended.
    while (result := await session.run("Deploy v2.", request_id="v2")).status == "waiting":
        if doubts := [pending for pending in result.pending if pending.kind == "unknown_outcome"]:
            # An undo has no `verify`. If a kill interrupts one, do what a person would, and look it up.
            await session.resolve(doubts[0].id, cloud.find(doubts[0].idempotency_key))
            continue
        lines = [f"agent: {result.reply}", *(f"Approve {each.tool}? Type yes or no." for each in result.pending)]
        if lines != shown:
            print("\n".join(shown := lines))
        if line := typed(result):
            await act_on(line, session, result)
            shown = [""]
        await call_back_from_ci(cloud, session.store)
        await asyncio.sleep(cloud.seconds / 20)
    print(f"agent: {result.output}" if result.output else f"The deploy was {result.status}.")
    return result


if __name__ == "__main__":
    (folder := Path("deploy-demo")).mkdir(exist_ok=True)
    keyboard: queue.SimpleQueue[str] = queue.SimpleQueue()

    def read_keyboard() -> None:
        with open(0, closefd=False) as lines:  # Python cannot exit while a thread is reading `sys.stdin` itself.
            for line in lines:
                keyboard.put(line.strip())

    threading.Thread(target=read_keyboard, daemon=True).start()
    print(f"Type to chat, or `cancel`. To crash it: kill -9 {os.getpid()}")
    try:
        asyncio.run(main(Cloud(folder / "cloud.log"), folder, lambda _: "" if keyboard.empty() else keyboard.get()))
    except KeyboardInterrupt:
        sys.exit("Interrupted. Start it again to go on.")
