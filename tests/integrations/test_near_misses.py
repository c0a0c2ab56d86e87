"""Repeats that look like new calls, and new calls that look like repeats, on each framework."""

import asyncio
import threading

import agents
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware, before_model
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from pydantic_ai.capabilities import ProcessHistory

from outlast import NotHappened, OutcomeUnknown
from outlast.integrations.langchain import GuardMiddleware
from outlast.integrations.pydantic_ai import GuardCapability
from tests.integrations.apps import APPS, AfterTool, App, ChatModel, lose_one_result, replies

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


def summarising(kept):
    @before_model
    def summarise(state, runtime):
        if (messages := state["messages"])[-1].type != "tool":
            return None
        last = messages[len(messages) - kept :]
        return {"messages": [RemoveMessage(id=REMOVE_ALL_MESSAGES), HumanMessage("A summary."), *last]}

    return summarise


@pytest.mark.parametrize("call_id", [None, "0"])
@pytest.mark.parametrize("kept", [0, 2])
@pytest.mark.parametrize("durability", ["sync", "exit"])
async def test_a_summary_in_mid_turn_makes_no_result_look_lost(tmp_path, charge, ledger, call_id, kept, durability):
    app = App(tmp_path, replies([A], [B], [A], [B], "One.", [A], [B], "Two."), [], call_id=call_id)
    middleware = [summarising(kept), GuardMiddleware(app.guard)]
    agent = create_agent(ChatModel(app=app), [charge], middleware=middleware, checkpointer=InMemorySaver())
    await agent.ainvoke({"messages": ["Go."]}, THREAD, durability=durability)
    agent.invoke({"messages": ["Again."]}, THREAD, durability=durability)
    assert ledger == list("ABABAB")


def test_a_summary_in_a_later_run_does_not_make_a_lost_result_look_seen(tmp_path, charge, ledger):
    app = App(tmp_path, replies([A], [("charge", {"order": "A"})]), [])
    middleware = [AfterTool(lose_one_result(KeyError())), GuardMiddleware(app.guard)]
    agent = create_agent(ChatModel(app=app), [charge], middleware=middleware)
    with pytest.raises(KeyError) as kept_alive:
        agent.invoke({"messages": ["Go."]}, THREAD)
    agent.invoke({"messages": ["A summary."]}, THREAD)
    assert kept_alive and ledger == ["A"] and app.results == ["charged A"]


@pytest.mark.parametrize("call_id", [None, "0"])
@pytest.mark.parametrize("kept", [0, 2])
def test_a_history_processor_makes_no_result_look_lost(tmp_path, charge, ledger, call_id, kept):
    def trim(messages):
        in_mid_turn = messages[-1].parts[0].part_kind == "tool-return"
        return [messages[0], *messages[len(messages) - kept :]] if in_mid_turn else messages

    app = APPS["pydantic-ai"](tmp_path, replies([A], [B], [A], [B], "One.", [A], "Two."), [], call_id=call_id)
    capabilities = [ProcessHistory(trim), GuardCapability(app.guard)]
    app.agent = pydantic_ai.Agent(app.agent.model, tools=[charge], capabilities=capabilities)
    assert [app.send("Go."), app.send("Again.")] == ["One.", "Two."] and ledger == list("ABABA")


@pytest.mark.parametrize("guard_is_last", [True, False])
def test_retrying_middleware_repeats_no_unknown_outcome_wherever_it_is_listed(tmp_path, flaky, ledger, guard_is_last):
    app = App(tmp_path, replies([A]), [])
    middleware = [ToolRetryMiddleware(initial_delay=0), GuardMiddleware(app.guard)][:: 1 if guard_is_last else -1]
    create_agent(ChatModel(app=app), [flaky], middleware=middleware).invoke({"messages": ["Go."]}, THREAD)
    assert ledger == ["A"] and [pending.kind for pending in app.pending()] == ["unknown_outcome"]
