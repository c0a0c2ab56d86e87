"""Services with a ledger, and a session whose one resumable tool is given by the test."""

from outlast import Agent, Happened, NotHappened, ToolContext, tool
from tests.support.agents import Watched, call

SHIP = [call("ship", order="7")]


class Depot:
    """`effect(name)` is a tool that writes its name in `ledger`, and then meets the next of `faults[name]`."""

    def __init__(self, store, *replies, **faults):
        self.store, self.model, self.faults = store, Watched(*(replies or (SHIP, "Done."))), faults
        self.lead = Watched([call("clerk", message="Ship it")], "Done.")
        self.ledger, self.keys = [], {}

    def note(self, entry, ctx):
        self.ledger.append(entry)
        self.keys[ctx.idempotency_key] = entry
        if self.faults.get(entry):
            raise self.faults[entry].pop(0)

    def effect(self, name, undo=False, verify=False, **options):
        async def function(ctx: ToolContext, order: str = "7", note: str = ""):
            self.note(name, ctx)
            return {"did": name}

        async def reverse(ctx, arguments, output):
            assert output == {"did": name} and arguments["order"] == "7"
            self.note(f"un{name}", ctx)

        def look_up(ctx, arguments):
            return Happened({"did": name}) if ctx.idempotency_key in self.keys else NotHappened()

        options = {"verify": look_up, "settle": 0} | options if verify else options
        return tool(function, name=name, undo=reverse if undo else None, **options)

    def deploy(self, body, *tools, nested=False, agent=None, talks=False, **options):
        """`body(ctx)` is the body of the tool `ship`. With `nested`, a sub-agent has that tool.

        `talks` is False, so that a new prompt is a way to end the call early.
        """

        async def ship(order: str, ctx: ToolContext):
            return await body(ctx)

        agent = {"talk_while_waiting": talks} | (agent or {})
        made = Agent(self.model, name="clerk", tools=[tool(ship, resumable=True, **options), *tools], **agent)
        if nested:
            made = Agent(self.lead, subagents=[made], talk_while_waiting=talks)
        self.session = made.session("s", store=self.store)
        return self.session
