"""Background tools and sub-agents, and talking while a turn waits."""

import asyncio
import re

import pytest

from outlast import Agent, Limits, Session, Usage, tool
from outlast.messages import text_of
from tests.support.agents import Crash, Watched, call, events_of, until
from tests.support.depot import SHIP, Depot


class Office:
    """`build` runs in the background until it is released."""

    def __init__(self, store, *replies, agent=None, **options):
        self.release, self.built = asyncio.Event(), []

        async def build(target: str, flags: str = ""):
            self.built.append(target)
            await self.release.wait()
            return f"{target} is built"

        self._store, self._agent = store, {"tools": [tool(build, background=True, **options)], **(agent or {})}
        self.script(*replies)

    def script(self, *replies):
        self.model = Watched(*replies, usage=Usage(1, 1))
        self.session = Agent(self.model, **self._agent).session("s", store=self._store)

    def releasing(self, reply):
        return lambda request: self.release.set() or reply


def on_task(name):
    return lambda request: [call(name, task_id=re.search(r"task (\w{12})", text_of(request.messages[2].content))[1])]


async def test_the_model_goes_on_and_is_told_of_the_outcomes_once_and_together(any_store):
    builds = [call("build", "a", target="app"), call("build", "b", target="docs")]
    office = Office(any_store)
    office.script(builds, office.releasing("Started."), "Both are built.")
    reply = office.model.reply

    async def slow_reply(request, on_text):
        made = await reply(request, on_text)
        while request.replies == 1 and len(await events_of(office.session, "call_result")) < 2:
            await asyncio.sleep(0.005)
        return made

    office.model.reply = slow_reply
    assert (await office.session.run("Go")).output == "Both are built."
    [notice] = await events_of(office.session, "notice")
    assert all("background" in result for result in office.model.results)
    assert "app is built" in notice.text and "docs is built" in notice.text and "not a message from" in notice.text


@pytest.mark.parametrize(("flags", "identity", "runs"), [("", None, 1), ("-O", ["target"], 1), ("-O", None, 2)])
async def test_a_repeat_of_an_open_task_does_not_run(tmp_path, flags, identity, runs):
    office = Office(tmp_path, identity=identity)
    repeat = [call("build", target="app", flags=flags)]
    office.script([call("build", target="app")], repeat, office.releasing("Wait."), "Done.", "Done.")
    assert (await office.session.run("Go")).status == "completed"
    assert (len(office.built), "repeats task" in office.model.results[1]) == (runs, runs == 1)


async def test_the_model_can_wait_for_a_task_until_a_message_comes(tmp_path):
    office = Office(tmp_path)
    waits = on_task("wait_for_task")
    office.script([call("build", target="app")], waits, waits, "Done.")
    running = asyncio.create_task(office.session.run("Go"))
    await until(lambda: len(office.model.requests) == 2)
    await Session("s", store=tmp_path).send("Any news?")
    await until(lambda: len(office.model.requests) == 3)
    office.release.set()
    assert (await running).output == "Done." and "message came" in office.model.results[1]
    assert office.model.seen.endswith("app is built")


async def test_the_model_can_cancel_a_task_which_leaves_its_outcome_unknown(tmp_path):
    office = Office(tmp_path, [call("build", target="app")], on_task("cancel_task"), "Stopping.", "Stopped.")
    result = await office.session.run("Go")
    assert (result.status, len(result.unknown)) == ("completed", 1) and "may have taken effect" in office.model.seen


@pytest.mark.parametrize("stop", ["cancel", "budget"])
async def test_a_stop_covers_the_tasks_and_the_next_turn_hears_of_them(tmp_path, stop):
    agent = {"limits": Limits(tokens=4)} if stop == "budget" else {}
    office = Office(tmp_path, [call("build", target="app")], "Started.", "Hello.", agent=agent)
    running = asyncio.create_task(office.session.run("Go"))
    if stop == "cancel":
        await until(lambda: len(office.model.requests) == 2 and office.built)
        await Session("s", store=tmp_path).cancel()
    assert (await running).status == ("cancelled" if stop == "cancel" else "stopped")
    await office.session.run("Hi")
    assert "These background tasks have ended" in office.model.seen


async def test_a_background_child_survives_a_crash_and_keeps_the_turn_open(any_store):
    depot = Depot(any_store, [call("book")], "Booked.", book=[Crash()])
    book = depot.effect("book", verify=True, approval=True)
    clerk = Agent(depot.model, name="clerk", tools=[book], background=True)
    model = Watched([call("clerk", message="Book it")], "It is under way.", "Still waiting.", "All done.")
    session = Agent(model, subagents=[clerk]).session("s", store=any_store)
    result = await session.run("Go")
    assert (result.status, result.reply) == ("waiting", "It is under way.")
    await session.send("Any news?")
    assert (await session.resume()).pending == result.pending
    await session.approve(result.pending[0].id)
    with pytest.raises(Crash):
        await session.resume()
    assert ((await session.resume()).output, depot.ledger) == ("All done.", ["book"])
    assert model.seen.count("Booked.") == 1 and len(await events_of(session, "child_confirmed")) == 1


@pytest.mark.parametrize("how", ["prompt", "message"])
async def test_a_message_gets_a_reply_while_an_approval_stands(any_store, how):
    book = [call("book")]
    depot = Depot(any_store, book, book, "It waits for the manager.", "It is booked.")
    session = depot.deploy(None, depot.effect("book", approval=True), agent={"talk_while_waiting": True})
    [pending] = (await session.run("Go")).pending
    assert await events_of(session, "call_receipt") == []
    if how == "message":
        await Session("s", store=any_store).send("Any news?")
        assert (await session.store.summary("s")).runnable
    result = await (session.run("Any news?") if how == "prompt" else session.resume())
    assert (result.status, result.reply, result.pending) == ("waiting", "It waits for the manager.", [pending])
    await session.approve(pending.id)
    assert ((await session.resume()).output, depot.ledger) == ("It is booked.", ["book"])


async def test_a_waiting_task_outlives_a_compaction(tmp_path):
    depot = Depot(tmp_path, SHIP, "Started. " * 200, "Soon. " * 200, "Done.")
    session = depot.deploy(lambda ctx: ctx.wait("go"), background=True, agent={"talk_while_waiting": True})
    await session.run("Go")
    await session.run("Any news?")
    assert await session.compact(summarize=False)
    await session.signal("go", "Shipped.")
    assert (await session.resume()).output == "Done."
    assert "goes on in the background" in depot.model.seen and depot.model.seen.endswith("Shipped.")
