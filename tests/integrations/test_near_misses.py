"""Repeats that look like new calls, and new calls that look like repeats, on each framework."""

import asyncio
import threading

import agents
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware

from outlast import NotHappened, OutcomeUnknown
from outlast.integrations.langchain import GuardMiddleware
from tests.integrations.apps import APPS, App, ChatModel, replies

A, B = ("charge", {"order": "A"}), ("charge", {"order": "B"})
THREAD = {"configurable": {"thread_id": "ticket"}}


@pytest.fixture(params=["langchain", "langchain-ainvoke", "pydantic-ai", "openai-agents"])
def make(request, tmp_path):
    return lambda *args, **options: APPS[request.param](tmp_path, *args, **options)


@pytest.mark.parametrize("again", [{"order": "7", "currency": "usd"}, {"order": 7}])
def test_a_repeat_is_held_if_the_host_would_coerce_or_default_it_to_the_same_identity(make, ledger, again):
    def charge(order: int, currency: str = "usd") -> str:
        """Charge the customer."""
        ledger.append((order, currency))
        raise OutcomeUnknown

    script = replies(*[[("charge", each)] for each in ({"order": 7, "currency": "usd"}, {"order": 8}, again)])
    app = make(script, [charge], options={"charge": {"identity": ["order", "currency"]}})
    assert app.send("Go.") is None and ledger == [(7, "usd"), (8, "usd")]


def test_verify_cannot_rule_out_a_call_whose_thread_outlives_its_timeout(make, ledger):
    asked = threading.Event()

    def charge(order: str) -> str:
        """Charge the customer."""
        ledger.append(order)
        asked.wait(60)
        return "charged"

    def verify(ctx, arguments):
        asked.set()
        return NotHappened()

    app = make(replies([A]), [charge], options={"charge": {"timeout": 0.3, "settle": 0, "verify": verify}})
    app.send("Go.")
    assert len(ledger) == 1 and (app.results == ["charged"] or "unknown" in app.results[0])


def test_a_denial_in_the_host_does_not_refuse_a_later_call(make, charge, ledger):
    app = make(replies([A], "Not done.", [A]), [charge], options={"charge": {"approval": True}})
    assert app.send("Go.") is None and app.answer(False) == "Not done."
    assert app.send("I have changed my mind.") is None
    assert app.answer(True) == "Done." and ledger == ["A"]


@pytest.mark.parametrize("host", ["pydantic-ai", "openai-agents"])
def test_nor_can_verify_rule_out_a_thread_that_outlives_the_hosts_own_timeout(tmp_path, host, ledger):
    asked = threading.Event()

    def charge(order: str) -> str:
        """Charge the customer."""
        ledger.append(order)
        asked.wait(60)
        return "charged"

    async def in_a_thread(order: str) -> str:
        """The SDK times out only async tools."""
        return await asyncio.to_thread(charge, order)

    def verify(ctx, arguments):
        asked.set()
        return NotHappened()

    if host == "pydantic-ai":
        slow = pydantic_ai.Tool(charge, timeout=0.5)
    else:
        slow = agents.function_tool(in_a_thread, name_override="charge", timeout=0.5)
    app = APPS[host](tmp_path, replies([A], [A]), [slow], options={"charge": {"settle": 0, "verify": verify}})
    assert app.send("Go.") is None and ledger == ["A"]


@pytest.mark.parametrize("guard_is_last", [True, False])
def test_retrying_middleware_repeats_no_unknown_outcome_wherever_it_is_listed(tmp_path, flaky, ledger, guard_is_last):
    app = App(tmp_path, replies([A]), [])
    middleware = [ToolRetryMiddleware(initial_delay=0), GuardMiddleware(app.guard)][:: 1 if guard_is_last else -1]
    create_agent(ChatModel(app=app), [flaky], middleware=middleware).invoke({"messages": ["Go."]}, THREAD)
    assert ledger == ["A"] and [pending.kind for pending in app.pending()] == ["unknown_outcome"]
