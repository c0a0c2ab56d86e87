"""By default, a request that is still on its way gets a minute to land before the call may run again."""

import asyncio
import re
import threading
from datetime import timedelta
from pathlib import Path

import pytest

from outlast import Agent, Happened, NotHappened, tool
from outlast.testing import Clock, ScriptedModel, crash_test_async
from tests.support.agents import call

REFUND = [call("refund", order="7", cents=500)]


@pytest.fixture
def recipe():
    """The tool of the payments guide, as it is printed there."""
    page, names = Path(__file__).parents[2] / "docs/how-to/tools.md", {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[:2]:
        exec(block, names)
    return names["refund"]


class SlowBank:
    """Its client gives up on the first request, which is committed after `delay`, or never."""

    def __init__(self, clock, delay):
        self.clock, self.delay, self.requests, self.commits = clock, delay, 0, []

    def refund(self, order, cents, reference):
        self.requests += 1
        delay = self.delay if self.requests == 1 else 0
        if delay is not None:
            self.commits.append((reference, self.clock.now() + timedelta(seconds=delay)))
        if self.requests == 1:
            raise TimeoutError

    def find(self, reference):
        return any(key == reference and at <= self.clock.now() for key, at in self.commits) and {"cents": 500}


@pytest.mark.parametrize(("delay", "requests"), [(2.5, 1), (59, 1), (None, 2)])
async def test_the_payments_recipe_pays_once_at_a_bank_that_commits_late(tmp_path, recipe, delay, requests):
    with Clock() as clock:
        bank = SlowBank(clock, delay)
        session = Agent(ScriptedModel([REFUND, "Done."]), tools=[recipe]).session(store=tmp_path, deps=bank)
        result = await session.run("Refund order 7")
        assert (result.status, result.wake_at) == ("waiting", clock.now() + timedelta(seconds=60))
        clock.advance(2)
        assert (await session.resume()).status == "waiting"
        clock.advance(result.wake_at)
        result = await session.resume()
    assert (result.output, result.unknown, len(bank.commits), bank.requests) == ("Done.", [], 1, requests)


async def test_a_thread_that_an_async_tool_left_behind_is_waited_for(tmp_path):
    may_pay, has_paid, requests = threading.Event(), threading.Event(), []

    @tool(timeout=0.01, verify=lambda *_: Happened("Paid.") if has_paid.is_set() else NotHappened())
    async def refund(order: str, cents: int):
        requests.append(order)
        await asyncio.to_thread(lambda: may_pay.wait(30) and has_paid.set())

    with Clock() as clock:
        session = Agent(ScriptedModel([REFUND, "Done."]), tools=[refund]).session(store=tmp_path)
        result = await session.run("Refund order 7")
        may_pay.set()
        assert result.status == "waiting" and has_paid.wait(30)
        clock.advance(result.wake_at)
        assert (await session.resume()).output == "Done." and requests == ["7"]


async def test_a_crash_test_moves_its_clock_past_the_wait(recipe):
    class Bank(list):
        def refund(self, order, cents, reference):
            self.append(reference)

        def find(self, reference):
            return reference in self and {"cents": 500}

    agent = Agent(ScriptedModel([REFUND, "Done."]), tools=[recipe])
    trials = await crash_test_async(agent, "Refund order 7", setup=Bank, check=lambda trial: len(trial.deps) == 1)
    assert any("the clock moves on" in line for trial in trials for line in trial.timeline)
