"""Only a clear no from an `approval` function spares a call a person's decision."""

import asyncio
import threading

import pytest

from outlast import Agent, Guard, Held, tool
from tests.support.agents import Watched, call


async def in_an_agent(pay, store):
    result = await Agent(Watched([call("pay")], "Done."), tools=[pay]).run("Pay.", store=store)
    return [pending.message for pending in result.pending]


async def in_a_guard(pay, store):
    try:
        await Guard(store).call(pay, scope="s")
    except Held as held:
        return [held.pending.message]
    return []


def needs_no_loop(arguments):
    """As Django's ORM does."""
    return asyncio._get_running_loop() is not None


async def awaited(arguments):
    return await asyncio.sleep(0, False)


async def for_ever(arguments):
    await asyncio.Event().wait()


@pytest.mark.parametrize("run", [in_an_agent, in_a_guard])
@pytest.mark.parametrize(
    ("approval", "why"),
    [(needs_no_loop, None), (awaited, None), (lambda _: None, "returned None"), (for_ever, "gave no answer")],
)
async def test_what_the_function_says(tmp_path, monkeypatch, run, approval, why):
    if approval is for_ever:
        monkeypatch.setattr("outlast.runtime.operations.engine.APPROVAL_SECONDS", 0.01)
    paid = []
    asked = await run(tool(lambda: paid.append(1), name="pay", approval=approval), tmp_path)
    assert ([why in message for message in asked], paid) == (([True], []) if why else ([], [1]))


async def test_a_cancel_does_not_wait_for_the_function(tmp_path):
    entered, may_answer, paid = threading.Event(), threading.Event(), []
    pay = tool(lambda: paid.append(1), name="pay", approval=lambda _: entered.set() or not may_answer.wait(30))
    session = Agent(Watched([call("pay")], "Done."), tools=[pay]).session(store=tmp_path)
    running = asyncio.create_task(session.run("Pay."))
    await asyncio.to_thread(entered.wait, 30)
    await session.cancel()
    assert (await running).status == "cancelled" and paid == []
    may_answer.set()


async def test_questions_keep_the_order_of_the_reply_whichever_function_ends_first(tmp_path):
    async def slower_for_the_first(arguments):
        return await asyncio.sleep(0.02 if arguments["order"] == 1 else 0, True)

    @tool(approval=slower_for_the_first)
    def pay(order: int): ...

    agent = Agent(Watched([call("pay", "a", order=1), call("pay", "b", order=2)]), tools=[pay])
    assert [each.arguments["order"] for each in (await agent.run("Pay.", store=tmp_path)).pending] == [1, 2]
