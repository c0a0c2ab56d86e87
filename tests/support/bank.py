"""An agent for the tests of the operator's page. Each line `TOOL ARGUMENT` of a message becomes a call.

As in the shop, each effect is a line of the file `$SHOP/effects`. Slow tools wait for the file `go-ARGUMENT`.
"""

import asyncio
import base64
import os
import time
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Literal

from outlast import Agent, Cap, Limits, Model, ModelError, OutcomeUnknown, Schedule, ToolCall, ToolContext, Usage, tool
from outlast.errors import ToolError
from outlast.messages import Attachment, Reply, Text, ToolMessage, text_of

PIXEL = base64.b64decode("R0lGODlhAQABAIAAAP8AAAAAACwAAAAAAQABAAACAkQBADs=")
SCRIPT = b'<svg xmlns="http://www.w3.org/2000/svg" onload="localStorage.clear()"/>'


def _effect(line):
    """Returns whether this is the first time."""
    with open(Path(os.environ["SHOP"], "effects"), "a+") as file:
        file.seek(0)
        is_first = line not in file.read().splitlines()
        file.write(f"{line}\n")
    return is_first


def _released(name):
    return Path(os.environ["SHOP"], f"go-{name}").exists()


@tool(approval=True)
def refund(order: str, cents: int = 1999) -> str:
    """Needs approval."""
    _effect(f"refund {order} {cents}")
    return f"refunded {order}"


@tool(identity=["order"])
def credit(order: str) -> str:
    """Is done once, whichever session asks."""
    _effect(f"credit {order}")
    return f"credited {order}"


@tool(caps=[Cap(1, by=["order"])])
def gift(order: str) -> str:
    """A second one for an order passes its cap."""
    _effect(f"gift {order}")
    return "sent"


@tool(approval=2)
def payout(order: str) -> str:
    """Needs two approvers."""
    _effect(f"payout {order}")
    return "paid out"


def slow(order: str) -> str:
    """Pays in a thread, which a cancel cannot stop. The file `in-ORDER` shows that the thread has begun."""
    Path(os.environ["SHOP"], f"in-{order}").touch()
    while not _released(order):
        time.sleep(0.02)
    _effect(f"slow {order}")
    return f"paid {order}"


def _lose_first_answer(line):
    if _effect(line):
        raise OutcomeUnknown("the bank hung up")
    return "paid"


@tool(if_interrupted="ask")
def wire(order: str) -> str:
    """Its first outcome is unknown, and the turn waits for a person."""
    return _lose_first_answer(f"wire {order}")


def post(order: str) -> str:
    """Its first outcome is unknown, and the turn goes on."""
    return _lose_first_answer(f"post {order}")


async def check(order: str) -> str:
    """The order `bad` fails, and does so before the others finish."""
    if order == "bad":
        raise ToolError("no such order")
    await asyncio.sleep(0.05)
    return "in stock"


async def scan(order: str):
    """A long result with attachments, of which one is not what it claims to be."""
    files = [
        (PIXEL, "image/gif", "pixel.gif"),
        (SCRIPT, "image/png", "fake.png"),
        (b"%PDF-1", "application/pdf", "bill"),
    ]
    return ["\x1b[31mred\x1b[0m " + "x" * 30_000 + " the end", *(Attachment(*file) for file in files)]


@dataclass
class Parcel:
    size: Literal["small", "large"]
    weight: int
    fragile: bool
    note: str = ""


@tool(undo=lambda ctx, arguments, output: _effect(f"unbook {arguments['order']}"))
def book(order: str) -> str:
    """A step that can be undone."""
    _effect(f"book {order}")
    return "booked"


@tool(resumable=True)
async def ship(order: str, ctx: ToolContext) -> str:
    """Goes through each kind of wait."""
    await ctx.step("book", book, order=order)
    parcel = await ctx.ask("parcel", "What is in the parcel?", answer=Parcel)
    paid = await ctx.wait("paid")
    await ctx.step("note", lambda: _effect(f"ship {order} {parcel.size} {parcel.weight} {parcel.fragile} {paid}"))
    pickup = await ctx.callback("pickup")
    await asyncio.gather(pickup.wait(), ctx.sleep("cool-off", 3600))
    return "shipped"


@tool(undo=lambda ctx, arguments, output: _lose_first_answer(f"release {arguments['order']}"))
def reserve(order: str) -> str:
    """A step whose first undo does not finish."""
    _effect(f"reserve {order}")
    return "reserved"


@tool(resumable=True)
async def trip(order: str, ctx: ToolContext) -> str:
    """Fails after its first step, which must then be undone."""
    await ctx.step("reserve", reserve, order=order)
    raise ValueError("no seats are left")


@tool(resumable=True)
async def move(order: str, ctx: ToolContext) -> str:
    """While the file `go-ORDER` exists, its body no longer fits its journal, as after a bad deploy."""
    await ctx.step("book", book, order="another" if _released(order) else order)
    await ctx.wait("packed")
    await ctx.step("note", lambda: _effect(f"move {order}"))
    return "moved"


@tool(resumable=True)
async def invoice(order: str, ctx: ToolContext) -> str:
    """Every call waits for a signal of the same name."""
    await ctx.step("book", book, order=order)
    value = await ctx.wait("paid/in")
    await ctx.step("note", lambda order: _effect(f"paid {order} {value}"), order=order)
    return "invoiced"


def hire(order: str) -> dict:
    """A step whose outcome is unknown, and whose result a program reads."""
    return {"id": _lose_first_answer(f"hire {order}")}


@tool(approval=True)
def bill(order: str, rental: str, price: Decimal, due: date | None = None, memo: str | None = None) -> str:
    """Has arguments of several types."""
    _effect(f"bill {order} {rental} {price} {due} {memo}")
    return "billed"


@tool(resumable=True)
async def rent(order: str, ctx: ToolContext) -> str:
    """Bills for what its first step returns."""
    rental = await ctx.step("hire", hire, order=order)
    return await ctx.step("bill", bill, order=order, rental=rental["id"], price=Decimal(10))


@tool(resumable=True)
async def quiz(order: str, ctx: ToolContext) -> str:
    """Asks a question that expires after `order` seconds."""
    return await ctx.ask("colour", "Which colour?", timeout=float(order))


@tool(background=True)
async def audit(order: str) -> str:
    """Works in the background."""
    while not _released(order):
        await asyncio.sleep(0.02)
    return "audited"


class Teller(Model):
    name = "teller"
    retries = 1

    async def reply(self, request, on_text):
        last, usage = request.messages[-1], Usage(100, 10, 40, 0, 0.25)
        text, names = text_of(last.content), [spec.name for spec in request.tools]
        word, _, rest = text.partition(" ")
        if word == "fail" and not _released(rest):
            raise ModelError("the provider refused")
        if word == "ponder":
            if _effect(text):
                raise ModelError("the provider is overloaded", "transient", retry_after=0.01)
            while not _released(rest):
                await asyncio.sleep(0.05)
                on_text("hm\n")
        if word == "unpriced":
            usage = Usage(100, 10)
        if word.startswith("@"):  # A follow-up to the sub-agent with this id.
            return Reply((ToolCall("c", "clerk", {"message": rest, "agent_id": word[1:]}),), "tool_use", usage)
        lines = [] if isinstance(last, ToolMessage) else [line.partition(" ") for line in text.split("\n")]
        calls = [
            ToolCall(
                f"c{at}",
                name,
                {
                    "message" if name == "clerk" else "order": argument.replace(";", "\n")
                    if name == "clerk"
                    else argument
                },
            )
            for at, (name, _, argument) in enumerate(lines)
            if name in names
        ]
        if calls:
            return Reply((Text("The policy allows it."), *calls), "tool_use", usage)
        return Reply((Text(f"Heard: {text[:200]}"),), "end", usage)


clerk = Agent(Teller(), name="clerk", tools=[refund, check, invoice, payout])
agent = Agent(
    Teller(),
    name="bank",
    tools=[refund, slow, wire, post, check, scan, ship, trip, move, audit, invoice, rent, quiz, credit, gift, payout],
    subagents=[clerk],
    limits=Limits(result_chars=5000),
    schedules=[Schedule("new-year", "0 0 29 2 *", "hello")],
)
