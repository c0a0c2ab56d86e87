"""Journals of format 2, as they were once written, open whole and go on without repeating a step."""

import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from outlast import Agent, Happened, NotHappened, Session, ToolContext, complete, tool
from outlast.testing import Clock
from tests.support.agents import Watched, events_of
from tests.support.depot import SHIP, Depot

FORMAT_2 = Path(__file__).parents[1] / "fixtures" / "format-2"
WRITTEN = datetime(2026, 12, 1, tzinfo=UTC)


def shipper(depot):
    """The agent that wrote the samples."""

    @tool(resumable=True, background=True)
    async def ship(order: str, ctx: ToolContext):
        await ctx.step("book", depot.effect("book", undo=True))
        await ctx.step("bill", depot.effect("bill", undo=True))
        pickup = await ctx.callback("pickup")
        await ctx.sleep("rest", 60)
        values = [await pickup.wait(), await ctx.wait("dock"), await ctx.ask("go", "Go on?", bool)]
        await ctx.step("load", depot.effect("load"))
        return values

    return Agent(Watched(SHIP, *["Noted."] * 9), tools=[ship])


@pytest.fixture
def depot(tmp_path):
    with Clock(WRITTEN + timedelta(days=1)) as clock:
        made = Depot(Path(shutil.copytree(FORMAT_2, tmp_path / "store")))
        made.clock = clock
        yield made


async def test_each_opens_whole(depot):
    pending = []
    for path in depot.store.glob("*.jsonl"):
        session = Session(path.stem, store=depot.store)
        assert len(await events_of(session)) == len(path.read_bytes().splitlines())
        pending += [(path.stem, each.kind) for each in await session.pending()]
    assert sorted(pending) == [("asking", "question"), ("crashed", "unknown_outcome"), ("partial", "unknown_outcome")]


@pytest.mark.parametrize("id", ["sleeping", "asking", "crashed"])
async def test_a_call_goes_on_from_its_steps(depot, id):
    session = shipper(depot).session(id, store=depot.store)
    if id == "crashed":
        await session.resolve((await session.pending())[0].id, Happened())
        await session.signal("dock", 4)
        await session.resume()
        depot.clock.advance(60)
    [issued] = await events_of(session, "token_issued")
    await complete(issued.token, 2, store=depot.store)
    [question] = (await session.resume()).pending
    await session.answer(question.id, True)
    assert ((await session.resume()).status, depot.ledger) == ("completed", ["load"])
    assert await session.context() == {"user": "ann"}


async def test_a_cancelled_call_is_undone(depot):
    assert (await shipper(depot).session("undoing", store=depot.store).resume()).status == "cancelled"
    assert depot.ledger == ["unbill", "unbook"]


async def test_a_partly_done_call_passes_on_its_steps(depot):
    agent = shipper(depot)
    agent.model = Watched(*[lambda request: "Noted." if "as task" in str(request.messages) else SHIP] * 9)
    session = agent.session("partial", store=depot.store)
    [held] = (await session.run("Ship it.")).pending
    await session.resolve(held.id, NotHappened())
    assert ((await session.resume()).wake_at, depot.ledger) == (depot.clock.now() + timedelta(seconds=60), [])
