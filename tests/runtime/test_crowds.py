"""A decision among many waiting sub-agents reads few journals, and is as right as one that reads them all."""

import itertools
from collections import Counter

import pytest

from outlast import Agent, Session, ToolCall, tool
from outlast import events as ev
from outlast.errors import NotPending
from outlast.journal import FileStore
from outlast.runtime.sessions import inbox
from outlast.testing import ScriptedModel
from tests.support.agents import events_of


class Counting(FileStore):
    def __init__(self, folder):
        super().__init__(folder)
        self.folds = Counter()

    async def read(self, session_id, offset=0):
        if session_id != "s" and not offset:
            self.folds[session_id] += 1
        return await super().read(session_id, offset)


async def waiting(store, paid, count=5):
    @tool(approval=True)
    async def pay(order: int) -> str:
        paid.append(order)
        return "paid"

    orders = itertools.count()
    script = [lambda _: ToolCall("1", "pay", {"order": next(orders)}), "Paid."]
    clerk = Agent(ScriptedModel(script), name="clerk", description="Pays.", tools=[pay])
    calls = [ToolCall(str(n), "clerk", {"message": f"Pay order {n}."}) for n in range(count)]
    session = Agent(ScriptedModel([calls, "Done."]), subagents=[clerk]).session("s", store=store)
    return session, (await session.run("Pay all.")).pending


async def test_a_run_of_decisions_folds_each_sub_agent_once(tmp_path):
    session, pending = await waiting(store := Counting(tmp_path), paid := [])
    store.folds.clear()
    for left, each in enumerate(pending[1:], 1):
        await session.approve(each.id)
        assert (await store.summary("s")).undecided == len(pending) - left
    await session.deny(pending[0].id)
    assert store.folds == {each.session_id: 1 for each in pending}
    assert (await session.resume()).output == "Done."
    assert sorted(paid) == sorted(each.arguments["order"] for each in pending[1:])


async def test_a_kept_session_sees_what_another_has_decided_and_run(any_store):
    session, (first, second, third, *_) = await waiting(any_store, paid := [])
    await session.approve(first.id)
    await Session("s", store=any_store).deny(second.id)
    with pytest.raises(NotPending):
        await session.approve(second.id)
    await session.resume()
    with pytest.raises(NotPending):
        await session.approve(first.id)
    await session.approve(third.id)
    assert len((await session.resume()).pending) == 2
    assert paid == [first.arguments["order"], third.arguments["order"]]


async def test_a_cancel_that_arrives_with_a_decision_keeps_a_sub_agents_newest_lines(tmp_path):
    session, (first, second, *_) = await waiting(store := FileStore(tmp_path), paid := [])
    await session.approve(first.id)
    child = Session(second.session_id, store=store)
    [task] = await events_of(child, "turn_start")
    await child.withhold(task.seq)
    [turn] = await events_of(session, "turn_start")
    await inbox.post(store, "s", ev.TurnStopping(turn.seq, "cancelled", "cancelled"))
    with pytest.raises(NotPending):
        await session.approve(second.id)
    assert len(await events_of(child, "withheld")) == 1
    assert (await store.summary(child.id)).state == (await store.summary("s")).state == "cancelled" and not paid
