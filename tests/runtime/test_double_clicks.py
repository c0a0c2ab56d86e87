"""A request id that comes again while its turn is running."""

import asyncio

import pytest

from outlast import Agent, Hooks, RequestConflict, SessionBusy
from tests.support.agents import Watched, call, until


class Till:
    def __init__(self, store, **options):
        self.paid, self.may_end = [], asyncio.Event()
        model = Watched([call("pay")], "Paid.", [call("pay", "d")], "Paid again.")
        self.agent, self.store = Agent(model, tools=[self.pay], **options), store

    async def pay(self):
        self.paid.append(1)
        await self.may_end.wait()

    def click(self, request_id="1", prompt="Pay."):
        return asyncio.create_task(self.agent.run(prompt, session="s", request_id=request_id, store=self.store))


async def test_it_waits_for_the_result_and_any_other_request_is_refused(any_store):
    till = Till(any_store)
    clicks = [till.click() for _ in range(3)]
    await until(lambda: till.paid)
    with pytest.raises(SessionBusy):
        await till.click("2")
    with pytest.raises(RequestConflict):
        await till.click(prompt="Pay more.")
    assert not any(click.done() for click in clicks)
    till.may_end.set()
    assert [result.output for result in await asyncio.gather(*clicks)] == ["Paid."] * 3 and till.paid == [1]


async def test_it_waits_while_the_first_is_still_in_its_input_hook(tmp_path):
    till = Till(tmp_path, hooks=Hooks(input=slow_check))
    till.may_end.set()
    assert [each.output for each in await asyncio.gather(till.click(), till.click())] == ["Paid."] * 2
    assert till.paid == [1]


async def slow_check(*_):
    await asyncio.sleep(0.3)


async def test_it_gets_its_own_result_while_a_later_turn_runs(tmp_path):
    till = Till(tmp_path)
    till.may_end.set()
    await till.click()
    till.may_end.clear()
    later = till.click("2")
    await until(lambda: len(till.paid) == 2)
    assert (await till.click()).output == "Paid."
    till.may_end.set()
    assert (await later).output == "Paid again."
