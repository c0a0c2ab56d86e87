"""What an undo leaves standing is still that action, in every session."""

import pytest

from outlast import Agent, Cap, ToolContext, tool
from tests.ledger.shop import Shop


@pytest.mark.parametrize(
    ("options", "order", "kind"),
    [({"identity": ["context.shop", "order"]}, "7", "repeat"), ({"caps": [Cap(1)]}, "8", "approval")],
)
async def test_it_keeps_its_identity_and_its_share_of_a_cap(tmp_path, options, order, kind):
    shop, north = Shop(tmp_path), {"shop": "north"}

    @tool(resumable=True, **options)
    async def ship(order: str, ctx: ToolContext, note: str = "") -> str:
        await ctx.step("refund", shop.refund, order=order)
        await ctx.step("book", tool(lambda: "Booked.", name="book", undo=lambda *_: None))
        return await ctx.wait("dock")

    shop.agent = Agent(shop.model, tools=[ship], talk_while_waiting=False)
    await shop.ask("first", tool="ship", context=north)
    [partial] = (await shop.session("first").run("Stop.")).unknown
    await shop.session("first").undo(partial.id)
    result = await shop.ask("second", tool="ship", context=north, order=order, note="again")
    assert shop.paid == ["7"] and [pending.kind for pending in result.pending] == [kind]
