"""An agent and a sign-in for the tests of callers and chats: python -m tests.server.chat.desk --port N

The model calls the tool that a message's first word names, as the shop's does. A bearer token is its caller's name.
"""

import asyncio
import socket
import sys
from contextlib import asynccontextmanager

import httpx2
import uvicorn

from outlast import Agent, Attachment, Hooks, ModelError, Refuse, Replace, Session, ToolContext, events, tool
from outlast.messages import Opaque, Reply, Text, text_of
from outlast.server import Caller, create_app
from tests.support.shop import Obedient, hold, refund, ship

PICTURE = Attachment(b"\x89PNG not really", "image/png", "box.png")
PLANS = {"ann": "pro", "bob": "free", "maria": "staff"}


def identify(request):
    name = request.headers.get("authorization", "").removeprefix("Bearer ")
    return Caller(name, {"plan": PLANS[name]}, operator=name == "maria") if name in PLANS else None


@tool(resumable=True)
async def ask(what: str, ctx: ToolContext) -> str:
    """Asks for a number."""
    return f"answered {await ctx.ask('q', what, answer=int)}"


@tool(approval=True)
def book(notify: str) -> str:
    """Needs approval, and has a token among its arguments."""
    return f"will notify {notify}"


@tool(resumable=True)
async def deliver(what: str, ctx: ToolContext) -> dict:
    """Waits for a callback, after an approval unless `what` is "now"."""
    done = await ctx.callback("done")
    if what != "now":
        await ctx.step("book", book, notify=done.token)
    return {"got": await done.wait()}


@tool(resumable=True)
async def listen(what: str, ctx: ToolContext) -> str:
    """Waits for a signal."""
    return f"signalled {await ctx.wait(what, timeout=3600)}"


@tool(resumable=True)
async def nap(what: str, ctx: ToolContext) -> str:
    """Sleeps for that many seconds."""
    await ctx.sleep("nap", float(what))
    return "rested"


def photo(what: str) -> list:
    """Returns a picture."""
    return ["a box", PICTURE]


def plan(what: str, ctx: ToolContext) -> dict:
    """Returns the context."""
    return ctx.context


class Thoughtful(Obedient):
    """It also reasons after `think`, and starts its reply over after `stumble`."""

    retries = 1
    stumbled = False

    async def reply(self, request, on_text):
        word = text_of(request.messages[-1].content).partition(" ")[0]
        if word == "stumble" and not self.stumbled:
            self.stumbled = True
            on_text("A false start")
            raise ModelError("overloaded", "transient", retry_after=0.2)
        reply = await super().reply(request, on_text)
        thinking = Opaque({"type": "thinking", "thinking": "Hmm.", "signature": "secret-signature"})
        return Reply((thinking, Text(text_of(reply.parts))), "end") if word == "think" else reply


def no_swearing(ctx, text):
    if text == "my pin is 1234":
        return Replace("my pin is [hidden]")
    return Refuse("Mind your language.") if text == "darn" else None


clerk = Agent(Obedient(), name="clerk", tools=[refund, ask])
tools = [refund, ship, hold, ask, deliver, listen, nap, photo, plan]
agent = Agent(Thoughtful(), name="desk", tools=tools, subagents=[clerk], hooks=Hooks(input=no_swearing))


@asynccontextmanager
async def serving(store, agents=agent, **options):
    """The app in this process. It yields a function that gives the client of a caller."""
    app = create_app(agents, store=store, **(options or {"identify": identify}))

    def client(name=""):
        headers = {"Authorization": f"Bearer {name}"} if name else {}
        return httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://desk", headers=headers)

    client.app = app
    async with app.lifespan():
        yield client


class Desk:
    def __init__(self, client, store):
        self.http, self.stranger, self.store = client("t"), client(), store

    async def settled(self, id):
        async with asyncio.timeout(60):
            while (found := (await self.http.get(f"/sessions/{id}")).json())["runnable"] or found["state"] == "running":
                await asyncio.sleep(0.02)
        return found

    async def run(self, text, id="s", **fields):
        (await self.http.post(f"/sessions/{id}/messages", json={"text": text, **fields})).raise_for_status()
        return await self.settled(id)

    async def recorded(self, kind):
        return [event async for event in Session("s", store=self.store).events() if isinstance(event, kind)]

    async def callback(self):
        await self.run("deliver now")
        return f"/callbacks/{(await self.recorded(events.TokenIssued))[0].token}"


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", int(sys.argv[-1])))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/", flush=True)
    uvicorn.Server(uvicorn.Config(create_app(agent, identify=identify), log_level="warning")).run([listener])
