"""A shop whose sessions each ask for the calls that their prompt lists."""

import asyncio
import json

from outlast import Agent, Guard, ToolContext, tool
from outlast.messages import ToolMessage, UserMessage
from tests.support.agents import Watched, call


def asking(request):
    prompt = next(m for m in reversed(request.messages) if isinstance(m, UserMessage) and m.content.startswith("[{"))
    if any(isinstance(message, ToolMessage) and message.seq > prompt.seq for message in request.messages):
        return "Done."
    return [call(each.pop("tool", "refund"), f"c{n}", **each) for n, each in enumerate(json.loads(prompt.content))]


class Shop:
    """`faults` are raised in turn, each after its refund has been paid."""

    def __init__(self, store, agent=None, **options):
        self.store, self.paid, self.contexts, self.faults = store, [], [], []
        self.body_faults = []
        self.entered, self.may_finish = asyncio.Event(), asyncio.Event()
        self.may_finish.set()

        @tool(**options)
        async def refund(order: str, ctx: ToolContext, cents: int | None = 100, note: str = "") -> str:
            self.paid.append(order)
            self.contexts.append(ctx)
            self.entered.set()
            await self.may_finish.wait()
            if self.faults:
                raise self.faults.pop(0)
            return f"secret receipt {len(self.paid)}"

        @tool(resumable=True)
        async def settle(order: str, ctx: ToolContext, fail: bool = False) -> str:
            await ctx.step("refund", refund, order=order)
            if self.body_faults:
                raise self.body_faults.pop(0)
            if fail:
                raise ValueError("No stock.")
            return "Settled."

        self.refund, self.model, self.guard = refund, Watched(*[asking] * 20), Guard(store)
        self.agent = Agent(self.model, tools=[refund, settle], **(agent or {}))

    def session(self, id, **options):
        return self.agent.session(id, store=self.store, **options)

    async def ask(self, id, *calls, context=None, created_by=None, **arguments):
        session = self.session(id, context=context, created_by=created_by)
        return await session.run(json.dumps(calls or [{"order": "7"} | arguments]))

    async def held(self, id, *calls, **arguments):
        [pending] = (await self.ask(id, *calls, **arguments)).pending
        return pending

    async def doubt(self, id="first", **arguments):
        self.faults.append(TimeoutError())
        [unknown] = (await self.ask(id, **arguments)).unknown
        return unknown

    async def running(self, id="first"):
        self.may_finish.clear()
        task = asyncio.create_task(self.ask(id))
        await self.entered.wait()
        return task

    @property
    def keys(self):
        return [context.idempotency_key for context in self.contexts]
