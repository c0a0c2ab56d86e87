"""A message while a turn waits abandons no half-done work, unless the agent says that it may."""

import pytest

from outlast import Session
from tests.support.agents import Watched, call
from tests.support.depot import SHIP, Depot


def shipping(depot):
    book, bill = depot.effect("book", undo=True), depot.effect("bill")

    async def body(ctx):
        await ctx.step("book", book)
        await ctx.wait("go")
        await ctx.step("bill", bill)
        return "Shipped."

    return body


@pytest.mark.parametrize("verb", ["run", "send"])
@pytest.mark.parametrize("nested", [False, True])
async def test_a_message_gets_a_reply_and_the_resumable_call_goes_on(tmp_path, nested, verb):
    depot = Depot(tmp_path, SHIP, *([] if nested else ["Not yet."]), "Done.")
    depot.lead = Watched([call("clerk", message="Ship it")], "Not yet.", "Done.")
    session = depot.deploy(shipping(depot), nested=nested, talks=None)
    await session.run("Ship order 7.")
    if verb == "send":
        await Session("s", store=tmp_path).send("Any news?")
    result = await (session.run("Any news?") if verb == "run" else session.resume())
    assert (result.status, result.reply, result.unknown) == ("waiting", "Not yet.", [])
    await session.signal("go")
    assert (await session.resume()).output == "Done."
    assert depot.ledger == ["book", "bill"]


async def test_the_model_can_stop_the_call_when_the_message_asks_for_that(tmp_path):
    depot = Depot(tmp_path)

    def stop(request):
        [receipt] = [str(message.content) for message in request.messages if "as task" in str(message)]
        return [call("cancel_task", task_id=receipt.partition("as task ")[2][:12])]

    depot.model = Watched(SHIP, stop, "Stopped.", "Stopped.")
    session = depot.deploy(shipping(depot), talks=None)
    await session.run("Ship order 7.")
    result = await session.run("Do not ship it after all.")
    assert (result.output, [each.tool for each in result.unknown]) == ("Stopped.", ["ship"])
    assert depot.ledger == ["book"]


async def test_the_approval_of_a_call_that_has_not_begun_is_withdrawn(tmp_path):
    depot = Depot(tmp_path)
    session = depot.deploy(shipping(depot), approval=True, talks=None)
    assert (await session.run("Ship order 7.")).pending
    assert (await session.run("Never mind.")).output == "Done."
    assert (await session.pending(), depot.ledger) == ([], [])


async def test_an_explicit_false_ends_the_turn(tmp_path):
    depot = Depot(tmp_path)
    session = depot.deploy(shipping(depot), talks=False)
    await session.run("Ship order 7.")
    result = await session.run("Any news?")
    assert result.output == "Done." and "partly done" in result.unknown[0].message
