"""A repeat runs only if its request held the earlier result or a notice, and a trimmed result is not a lost one."""

import asyncio
from pathlib import Path

import agents
import pydantic_ai
import pytest
from agents.run_config import ModelInputData
from langchain.agents import create_agent
from langchain.agents.middleware import ClearToolUsesEdit, ContextEditingMiddleware, before_model, wrap_model_call
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from pydantic_ai.capabilities import AbstractCapability, ProcessHistory

from outlast.integrations.langchain import GuardMiddleware
from outlast.integrations.pydantic_ai import GuardCapability
from tests.integrations.apps import APPS, AfterTool, App, ChatModel, lose_one_result, replies

A, B = ("charge", {"order": "A"}), ("charge", {"order": "B"})
THREAD = {"configurable": {"thread_id": "ticket"}}


@pytest.fixture
def asks_until_it_knows(ledger):
    """For a history that keeps only the last result. The third call gets a notice, and so the fourth one runs."""
    script, read = replies([A], [B], [A], [A]), []

    def model(results):
        read.append((results[-1:], "".join(ledger)))
        return script(results)

    yield model
    [notice], paid = read[3]
    assert "was not run" in notice and "charged A" in notice and paid == "AB"
    assert read[4] == (["charged A"], "ABA")


def summarising(kept):
    @before_model
    def summarise(state, runtime):
        if (messages := state["messages"])[-1].type != "tool":
            return None
        last = messages[len(messages) - kept :]
        return {"messages": [RemoveMessage(id=REMOVE_ALL_MESSAGES), HumanMessage("A summary."), *last]}

    return summarise


def last_result(messages):
    return [messages[0], *messages[1:][-2:]]


@wrap_model_call
def trimming_the_request(request, handler):
    return handler(request.override(messages=last_result(request.messages)))


TRIMMERS = {
    "summary": summarising(2),
    "request": trimming_the_request,
    "cleared": ContextEditingMiddleware(edits=[ClearToolUsesEdit(trigger=0, keep=1)]),
}


@pytest.mark.parametrize("call_id", [None, "0"])
@pytest.mark.parametrize("trimmer", TRIMMERS)
@pytest.mark.parametrize("stops", [[], ["tools"]])
def test_langchain(tmp_path, charge, asks_until_it_knows, call_id, trimmer, stops):
    app = App(tmp_path, asks_until_it_knows, [], call_id=call_id)
    middleware = [TRIMMERS[trimmer], GuardMiddleware(app.guard)]
    agent = create_agent(
        ChatModel(app=app), [charge], middleware=middleware, checkpointer=InMemorySaver(), interrupt_before=stops
    )
    agent.invoke({"messages": ["Go."]}, THREAD)
    while agent.get_state(THREAD).next:
        agent.invoke(None, THREAD)


def test_a_graph_that_trims_what_it_mends(tmp_path, charge, asks_until_it_knows):
    app = APPS["graph"](tmp_path, asks_until_it_knows, [charge])
    mend = app.middleware.mend
    app.middleware.mend = lambda messages: mend(last_result(messages))
    assert app.send("Go.") == "Done."


class TrimmingTheRequest(AbstractCapability):
    async def prepare_model_request(self, ctx, request_context):
        request_context.messages = last_result(request_context.messages)
        return request_context


@pytest.mark.parametrize("call_id", [None, "0"])
@pytest.mark.parametrize("trimmer", [ProcessHistory(last_result), TrimmingTheRequest()], ids=["history", "request"])
def test_pydantic_ai(tmp_path, charge, asks_until_it_knows, call_id, trimmer):
    app = APPS["pydantic-ai"](tmp_path, asks_until_it_knows, [], call_id=call_id)
    app.agent = pydantic_ai.Agent(app.agent.model, tools=[charge], capabilities=[trimmer, GuardCapability(app.guard)])
    assert app.send("Go.") == "Done."


@pytest.mark.parametrize("pauses", [False, True])
def test_the_agents_sdk(tmp_path, charge, asks_until_it_knows, pauses):
    app = APPS["openai-agents"](tmp_path, asks_until_it_knows, [agents.function_tool(charge, needs_approval=pauses)])
    config = agents.RunConfig(
        group_id=app.scope,
        call_model_input_filter=lambda data: ModelInputData(last_result(data.model_data.input), None),
    )

    async def run():
        result = await agents.Runner.run(app.agent, "Go.", run_config=config)
        while result.interruptions:
            state = await agents.RunState.from_string(app.agent, result.to_state().to_string())
            state.approve(state.get_interruptions()[0])
            result = await agents.Runner.run(app.agent, state, run_config=config)
        return result.final_output

    assert asyncio.run(run()) == "Done."


@pytest.mark.parametrize("call_id", [None, "0"])
@pytest.mark.parametrize("kept", [0, 2])
@pytest.mark.parametrize("durability", ["sync", "exit"])
async def test_a_summary_in_mid_turn_makes_no_result_look_lost(tmp_path, charge, ledger, call_id, kept, durability):
    app = App(tmp_path, replies([A], [B], [A], [B], "One.", [A], [A], "Two."), [], call_id=call_id)
    middleware = [summarising(kept), GuardMiddleware(app.guard)]
    agent = create_agent(ChatModel(app=app), [charge], middleware=middleware, checkpointer=InMemorySaver())
    await agent.ainvoke({"messages": ["Go."]}, THREAD, durability=durability)
    agent.invoke({"messages": ["Again."]}, THREAD, durability=durability)
    assert ledger == list("ABA" if kept else "AB") and await app.guard.session(app.scope).pending() == []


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

    app = APPS["pydantic-ai"](tmp_path, replies([A], [B], [A], [B], "One.", [A], [A], "Two."), [], call_id=call_id)
    capabilities = [ProcessHistory(trim), GuardCapability(app.guard)]
    app.agent = pydantic_ai.Agent(app.agent.model, tools=[charge], capabilities=capabilities)
    assert [app.send("Go."), app.send("Again.")] == ["One.", "Two."] and ledger == list("ABA" if kept else "AB")


@pytest.mark.parametrize("host", ["langchain", "pydantic-ai"])
def test_a_new_reply_that_looks_like_a_forgotten_one_is_not_taken_for_its_replay(tmp_path, charge, ledger, host):
    told = []

    def asks_until_it_has_charged(results):
        told.append(results[-1:])
        return "Done." if results[-1:] == ["charged A"] else [A]

    app = APPS[host](tmp_path, asks_until_it_has_charged, [charge], call_id="0")
    for _ in range(2):
        assert app.send("Go.") == "Done."
        for history in filter(Path.is_file, tmp_path.iterdir()):
            history.unlink()
    assert ledger == ["A", "A"] and "was not run" in told[3][0]


def test_a_graph_that_forgets_each_turn_can_act_again(tmp_path, charge, ledger):
    app = APPS["graph"](tmp_path, replies([A], "One.", [A], [A]), [charge])
    for _ in range(2):
        app.run({"messages": [RemoveMessage(id=REMOVE_ALL_MESSAGES), HumanMessage("Go.")]})
    assert ledger == ["A", "A"] and "was not run" in app.results[0]
