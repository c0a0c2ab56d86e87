"""A session with a call that is partly done."""

from contextlib import suppress

from outlast import StepFailed, ToolError
from tests.support.agents import Watched, call
from tests.support.depot import SHIP, Depot

STEPS = ["book", "mail", "bill"]


async def partly_done(store, *later, nested=False, mail=True, id="s", created_by=None, **faults):
    """A call that booked, mailed and billed before a new prompt ended it. The mail has no undo."""
    depot = Depot(store, SHIP, *([] if nested else ["Stopped."]), *later, **faults)
    depot.lead = Watched([call("clerk", message="Ship it")], "Stopped.", *later)

    async def body(ctx):
        with suppress(StepFailed):
            await ctx.step("ask", sold_out)
        await ctx.step("book", depot.effect("book", undo=True))
        if mail:
            await ctx.step("mail", depot.effect("mail"))
        await ctx.step("bill", depot.effect("bill", undo=True))
        await ctx.wait("dock")
        return "Shipped."

    session = depot.deploy(body, nested=nested)._agent.session(id, store=store, created_by=created_by)
    await session.run("Ship order 7.")
    [partial] = (await session.run("Stop.")).unknown
    return depot, session, partial.id


def sold_out():
    raise ToolError("Sold out.")
