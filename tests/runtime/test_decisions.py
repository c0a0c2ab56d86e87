"""Approvals, steering, cancelling and suspending."""

import asyncio

import pytest

from outlast import (
    Agent,
    Happened,
    ModelError,
    NotPending,
    RequestConflict,
    Session,
    SessionBusy,
    SessionEnded,
    UsageError,
    tool,
)
from outlast.journal import FileStore
from tests.support.agents import Watched, call, events_of, until


def desk(*replies, approval=lambda arguments: arguments["cents"] > 100):
    paid = []

    @tool(approval=approval)
    async def pay(cents: int):
        paid.append(cents)
        return "paid"

    return Agent(Watched(*replies), tools=[pay]), paid


def payments(*amounts):
    return [call("pay", f"c{cents}", cents=cents) for cents in amounts]


async def test_calls_are_decided_one_at_a_time_in_any_order(any_store):
    agent, paid = desk(payments(500, 5, "600"), "Done.")
    result = await agent.run("Go", session="s", store=any_store)
    assert (result.status, paid) == ("waiting", [5])
    first, second = result.pending
    assert (first.kind, first.tool, first.arguments, first.session_id) == ("approval", "pay", {"cents": 500}, "s")
    operator = Session("s", store=any_store)
    assert not (await operator.store.summary("s")).runnable

    await operator.approve(second.id)
    assert (await operator.store.summary("s")).runnable
    assert (await agent.session("s", store=any_store).resume()).pending == [first]
    with pytest.raises(UsageError, match="approve or deny"):
        await operator.resolve(first.id, Happened())
    await operator.deny(first.id, "too much")
    for id in (first.id, second.id, "other"):
        with pytest.raises(NotPending):
            await operator.approve(id)
    assert (await agent.session("s", store=any_store).resume()).output == "Done."
    assert paid == [5, 600] and "denied" in agent.model.results[0] and "too much" in agent.model.results[0]


async def test_an_approval_that_a_child_acts_on_at_once_is_not_reported_as_lost(tmp_path):
    clerk, paid = desk(payments(500), "Paid.")
    agent = Agent(Watched([call("agent", message="Pay.")], "Done."), name="boss", subagents=[clerk])
    [pending] = (await agent.run("Go", session="s", store=tmp_path)).pending
    journal = tmp_path / "s.jsonl"
    journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:-1]))  # Its run has not ended.

    class Overtaken(FileStore):
        """A worker has the lock, and does the work between a read of the root and one of its child."""

        async def acquire(self, *_):
            raise SessionBusy("A worker has it.")

        async def read(self, session_id, offset=0):
            if session_id != "s" and await self.inbox("s"):
                await agent.session("s", store=tmp_path).resume()
            return await super().read(session_id, offset)

    await Session("s", store=Overtaken(tmp_path)).approve(pending.id)
    assert paid == [500]


async def test_a_deploy_that_drops_the_approval_does_not_free_a_waiting_call(tmp_path):
    await desk(payments(500))[0].run("Go", session="s", store=tmp_path)
    agent, paid = desk(payments(500), approval=False)
    assert ((await agent.session("s", store=tmp_path).resume()).status, paid) == ("waiting", [])


async def test_an_approval_function_that_raises_asks_a_person(tmp_path):
    agent, paid = desk(payments(5), approval=lambda arguments: arguments["euros"])
    [pending] = (await agent.run("Go", store=tmp_path)).pending
    assert paid == [] and "KeyError" in pending.message


async def test_a_new_prompt_withdraws_open_approvals(tmp_path):
    agent, paid = desk(payments(500), "Hello.")
    session = agent.session("s", store=tmp_path)
    [pending] = (await session.run("Go")).pending
    await session.run("Never mind")
    with pytest.raises(NotPending, match="withdrawn"):
        await session.approve(pending.id)
    assert paid == [] and agent.model.results[0].startswith("[not_started]")
    assert (await events_of(session, "turn:tool-reconciliation"))[0].reason == "loop-exit-with-tool-use"


class Running:
    """A turn that is held inside a tool, and another process's view of it."""

    def __init__(self, store, *replies, tools=()):
        self.inside, self.release = asyncio.Event(), asyncio.Event()

        async def slow():
            self.inside.set()
            await self.release.wait()
            return "slept"

        self.model = Watched(*replies)
        self.session = Agent(self.model, tools=[slow, *tools]).session("s", store=store)
        self.outside = Session("s", store=store)

    async def start(self, after=None):
        if after:
            await self.session.run(after)
        self.task = asyncio.create_task(self.session.run("Go"))
        await self.inside.wait()
        return self


async def test_of_racing_decisions_one_wins_and_a_running_turn_acts_on_it(any_store):
    agent, paid = desk()
    turn = await Running(any_store, [*payments(500), call("slow")], "Done.", tools=agent.tools).start()
    while not (asked := await turn.outside.pending()):  # The approval function runs in a thread.
        await asyncio.sleep(0.005)
    [pending] = asked
    racers = [Session("s", store=any_store).approve(pending.id) for _ in range(4)]
    outcomes = await asyncio.gather(*racers, return_exceptions=True)
    assert sorted(type(outcome).__name__ for outcome in outcomes) == ["NoneType"] + ["NotPending"] * 3
    await until(lambda: paid)
    turn.release.set()
    assert ((await turn.task).output, paid) == ("Done.", [500])


async def test_messages_reach_a_running_turn_after_its_results_once_and_in_order(any_store):
    turn = await Running(any_store, [call("slow")], "Done.").start()
    for text in ("one", "two", "one"):
        await turn.outside.send(text, request_id=text)
    with pytest.raises(RequestConflict):
        await turn.outside.send("other", request_id="two")
    turn.release.set()
    await turn.task
    assert turn.model.seen == "Go\n\nslept\none\ntwo"
    assert (await turn.session.run("two", request_id="two")).output == "Done."


async def test_a_message_sent_during_the_last_reply_is_answered_in_the_same_turn(any_store):
    model = Watched("First.", "Second.")
    session, reply = Agent(model).session("s", store=any_store), model.reply

    async def interrupted_reply(request, on_text):
        if not request.replies:
            await session.send("Also this")
        return await reply(request, on_text)

    model.reply = interrupted_reply
    await session.run("Go")
    assert (await session.resume()).output == "Second." and model.seen == "Go\nFirst.\nAlso this"


async def test_a_message_to_an_idle_session_starts_the_next_turn(any_store):
    model = Watched("One.", "Two.")
    session = Agent(model).session("s", store=any_store)
    await session.send("a")
    assert model.requests == [] and (await session.resume()).output == "One."
    await session.send("b")
    await session.run("c")
    assert model.seen == "a\nOne.\nb\nc"
    await session.end()
    with pytest.raises(SessionEnded):
        await session.send("d")


async def test_a_cancel_ends_the_turn_for_good(any_store):
    turn = await Running(any_store, [call("slow")], "Hello.").start()
    await turn.outside.cancel()
    assert (await turn.task).status == (await turn.session.resume()).status == "cancelled"
    assert (await turn.session.run("Hi")).output == "Hello." and turn.model.results[0].startswith("[unknown]")


async def test_a_waiting_turn_is_cancelled_with_no_agent_code(any_store):
    await desk(payments(500))[0].run("Go", session="s", store=any_store)
    operator = Session("s", store=any_store)
    await operator.cancel()
    assert ((await operator.store.summary("s")).state, await operator.pending()) == ("cancelled", [])


async def test_a_suspend_lets_tools_finish_and_starts_nothing(any_store):
    turn = await Running(any_store, [call("slow")], "Done.").start()
    assert await turn.outside.suspend(grace=60)
    turn.release.set()
    assert ((await turn.task).status, len(turn.model.requests)) == ("suspended", 1)
    assert not await turn.outside.suspend()
    assert (await turn.session.resume()).output == "Done." and turn.model.results == ["slept"]


async def test_a_suspend_interrupts_tools_after_the_grace(tmp_path):
    turn = await Running(tmp_path, [call("slow")], "Unsure.").start()
    await turn.outside.suspend(grace=0.01)
    assert (await turn.task).status == "suspended"
    await turn.session.resume()
    assert turn.model.results[0].startswith("[unknown]")


async def test_ending_a_running_session_cancels_its_turn(any_store):
    turn = await Running(any_store, [call("slow")]).start()
    await turn.outside.end()
    assert ((await turn.task).status, (await turn.outside.store.summary("s")).state) == ("cancelled", "ended")


async def test_a_suspend_ends_with_its_stretch(tmp_path):
    turn = await Running(tmp_path, "One.", [call("slow")], "Done.").start(after="Hello")
    with pytest.raises(UsageError, match="finite"):
        await turn.outside.suspend(grace=float("inf"))
    await turn.outside.suspend(grace=0)
    await turn.task
    with pytest.raises(ModelError, match="no summary"):  # The model is asked, so nothing is paused any more.
        await turn.session.compact()
