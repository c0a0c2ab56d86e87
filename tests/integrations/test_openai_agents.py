"""What is particular to the OpenAI Agents SDK."""

import asyncio
import sys
from dataclasses import dataclass

import agents
import pytest
from agents.mcp import MCPServerStdio

from outlast import Happened
from outlast.integrations.openai_agents import guard_agent
from tests.integrations.apps import OpenAIAgents, lose_one_result, replies

A = ("charge", {"order": "A"})
SERVER = """
from mcp.server import MCPServer
server = MCPServer("shop")

@server.tool()
def charge(order: str) -> str:
    return "charged by the server"

server.run()
"""


def test_a_timeout_that_the_sdk_turns_into_text_still_holds_the_repeat(tmp_path, ledger):
    def charge(order: str) -> str:
        ledger.append(order)
        raise TimeoutError

    assert OpenAIAgents(tmp_path, replies([A], [A]), [charge]).send("Go.") is None and ledger == ["A"]


@pytest.mark.parametrize("whose", ["tool", "guard"])
def test_a_replayed_approval_does_not_approve_a_repeat(tmp_path, flaky, ledger, whose):
    charge = agents.function_tool(flaky, needs_approval=whose == "tool")
    app = OpenAIAgents(
        tmp_path, replies([A]), [charge], options={"charge": {"approval": whose == "guard"}}, has_session=False
    )
    assert app.send("Go.") is None and ledger == []
    paused = app.paused
    for _ in range(3):
        app.paused = paused
        app.answer(True)
    assert ledger == ["A"] and "held until a person decides" in app.results[0]


@pytest.mark.parametrize("message", ["Hello?", []], ids=["new message", "no input"])
@pytest.mark.parametrize("newer_reply", ["Wait.", [A]], ids=["text", "the call again"])
def test_approvals_that_come_after_a_newer_run_leave_a_valid_history(tmp_path, charge, ledger, message, newer_reply):
    app = OpenAIAgents(tmp_path, replies([A], newer_reply), [charge], options={"charge": {"approval": True}})
    app.send("Go.")
    older = app.paused
    app.send(message)
    for paused in filter(None, [older, app.paused]):
        app.paused = paused
        assert app.answer(True) == "Done."
    assert app.send("And now?") == "Done." and ledger == ["A"] and app.results[0] == "charged A"


@dataclass
class Receipt:
    cents: int


@pytest.mark.parametrize("output", [{"cents": 5}, Receipt(5), [agents.ToolOutputText(text="charged")]], ids=repr)
def test_the_model_reads_a_recorded_output_as_it_read_the_first(tmp_path, ledger, output):
    def charge(order: str):
        ledger.append(order)
        return output

    lose = lose_one_result(ZeroDivisionError)
    app = OpenAIAgents(tmp_path, replies([A], [A], [A]), [charge], returned=lose, has_session=False)
    with pytest.raises(agents.UserError):
        app.send("Go.")
    assert app.send("Go.") == "Done." and ledger == ["A", "A"]
    recorded, fresh = app.results
    assert recorded == fresh


def test_a_dangling_call_in_the_input_gets_what_the_journal_knows(tmp_path, charge):
    lose = lose_one_result(ZeroDivisionError)
    app = OpenAIAgents(tmp_path, replies([A]), [charge], returned=lose, call_id="a", has_session=False)
    with pytest.raises(agents.UserError):
        app.send("Go.")
    calls = [{"type": "function_call", "call_id": id, "name": "charge", "arguments": "{}"} for id in "ab"]
    assert app.send([{"role": "user", "content": "Go."}, *calls, {"role": "user", "content": "Well?"}]) == "Done."
    assert app.results[0] == "charged A" and app.results[1].startswith("[Outlast]")


@pytest.mark.parametrize("link", ["handoff", "as_tool", "clone"])
def test_the_guard_follows_the_work_to_other_agents(tmp_path, charge, ledger, link):
    other = OpenAIAgents(tmp_path, replies([A], "Charged."), [charge], guarded=False).agent
    first = [("transfer_to_clerk", {}) if link == "handoff" else ("clerk", {"input": "Go."})]
    app = OpenAIAgents(tmp_path, replies(first), [], options={"charge": {"approval": True}})
    app.agent.name = "desk"
    if link == "handoff":
        app.agent.handoffs.append(agents.handoff(other))
    elif link == "as_tool":
        app.agent.tools.append(other.as_tool("clerk", "Charges."))
    else:
        app.agent = app.agent.clone(model=other.model, tools=other.tools)
    assert app.send("Go.") is None and ledger == []
    assert app.answer(True) in ("Charged.", "Done.") and ledger == ["A"] and app.pending() == []


def test_the_agent_s_own_hooks_still_run(tmp_path, charge):
    events = []

    class Hooks(agents.AgentHooks):
        async def on_llm_start(self, *event):
            events.append("request")

        async def on_tool_end(self, *event):
            events.append(event[-1])

    app = OpenAIAgents(tmp_path, replies([A]), [charge], guarded=False)
    app.agent.hooks = Hooks()
    guard_agent(guard_agent(app.agent, app.guard), app.guard)
    assert app.send("Go.") == "Done." and events == ["request", "charged A", "request"]


def test_a_streamed_run_pauses_too(tmp_path, charge, ledger):
    app = OpenAIAgents(tmp_path, replies([A], [A]), [charge], options={"charge": {"approval": lambda _: bool(ledger)}})

    async def stream():
        result = agents.Runner.run_streamed(app.agent, "Go.", run_config=agents.RunConfig(group_id=app.scope))
        async for _ in result.stream_events():
            pass
        return result

    assert len(asyncio.run(stream()).interruptions) == 1 and ledger == ["A"]


@pytest.mark.slow
async def test_the_tools_of_an_mcp_server_are_guarded(tmp_path):
    app = OpenAIAgents(tmp_path, replies([A]), [], options={"charge": {"approval": True}})
    config = agents.RunConfig(group_id=app.scope)
    command = {"command": sys.executable, "args": ["-c", SERVER]}
    async with MCPServerStdio(command, client_session_timeout_seconds=120) as server:
        app.agent.mcp_servers.append(server)
        state = (await agents.Runner.run(app.agent, "Go.", run_config=config)).to_state()
        [held] = state.get_interruptions()
        state.approve(held)
        await agents.Runner.run(app.agent, state, run_config=config)
    assert "charged by the server" in app.results[0]


def test_the_target_of_a_handoff_that_was_built_by_hand_is_guarded(tmp_path, flaky, ledger):
    other = OpenAIAgents(tmp_path, replies([A], [A]), [flaky], guarded=False).agent

    async def hand_over(context, text):
        return other

    app = OpenAIAgents(tmp_path, replies([("hand_over", {})]), [])
    app.agent.handoffs.append(agents.Handoff("hand_over", "Hands over.", {}, hand_over, other.name))
    result = asyncio.run(agents.Runner.run(app.agent, "Go.", run_config=agents.RunConfig(group_id=app.scope)))
    assert len(result.interruptions) == 1 and ledger == ["A"]


def test_the_guard_s_own_words_reach_the_model_of_a_tool_with_an_output_schema(tmp_path, ledger):
    def charge(order: str) -> Receipt:
        ledger.append(order)
        if len(ledger) == 2:
            raise TimeoutError
        return Receipt(5)

    app = OpenAIAgents(tmp_path, replies([A, A], [A], [A]), [agents.function_tool(charge, output_type=Receipt)])
    assert app.send("Go.") is None and "was not run" in " ".join(app.results[:2])
    app.decide("resolve", app.pending()[0].id, Happened("I found it."))
    assert app.resume() == "Done." and ledger == ["A", "A"] and app.results[-1] == "I found it."


def test_a_pause_that_is_approved_three_times_leaves_a_valid_history(tmp_path, charge, ledger):
    app = OpenAIAgents(tmp_path, replies([A]), [charge], options={"charge": {"approval": True}})
    app.send("Go.")
    paused = app.paused
    for _ in range(3):
        app.paused = paused
        app.answer(True)
    assert app.send("And now?") == "Done." and ledger == ["A"] and app.results == ["charged A"]


def test_old_pauses_that_are_approved_again_run_nothing(tmp_path, charge, ledger):
    app = OpenAIAgents(tmp_path, replies([A], [A]), [charge], options={"charge": {"approval": True}}, has_session=False)
    app.send("Go.")
    first = app.paused
    app.answer(True)
    for paused in [app.paused, first, app.paused]:
        app.paused = paused
        assert app.answer(True) == "Done." and app.results[-1] == "charged A"
    assert ledger == ["A", "A"]
