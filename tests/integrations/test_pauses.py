"""A pause in LangGraph or the Agents SDK approves nothing by itself, and lets no repeat through."""

import asyncio

import agents
import pytest
from langgraph.types import Command, interrupt

from outlast import UsageError
from outlast.integrations.openai_agents import guard_agent
from tests.integrations.apps import HandBuilt, LangChain, OpenAIAgents, replies

A, B = ("charge", {"order": "A"}), ("charge", {"order": "B"})
APPROVAL = {"charge": {"approval": True}}


@pytest.fixture
def confirming(ledger):
    def charge(order: str, note: str = "") -> str:
        """Charge the customer."""
        interrupt("Which card?")
        ledger.append(order)
        return f"charged {order}"

    return charge


@pytest.mark.parametrize("is_async", [False, True])
def test_a_reply_that_asks_twice_pays_once_though_the_tool_interrupts(tmp_path, confirming, ledger, is_async):
    app = LangChain(tmp_path, replies([A, A]), [confirming], is_async=is_async)
    output = app.send("Go.")
    while output is None:
        output = app.answer("visa")
    assert ledger == ["A"] and "was not run" in " ".join(app.results)


def test_a_call_that_was_left_paused_does_not_repeat_one_that_is_now_in_doubt(tmp_path, ledger):
    def charge(order: str, note: str = "") -> str:
        """Charge the customer."""
        if not (note or ledger):
            interrupt("Which card?")
        ledger.append(order)
        raise TimeoutError

    script = replies([A], [("charge", {"order": "A", "note": "visa"})], [A])
    app = HandBuilt(tmp_path, script, [charge], options={"charge": {"identity": ["order"]}})
    app.send("Go.")
    app.send("Use my Visa.")
    assert ledger == ["A"] and app.holds[0]["outlast"] == "unknown_outcome"


def test_a_call_that_was_freed_from_a_doubt_stays_so_through_its_own_interrupt(tmp_path, ledger):
    def charge(order: str) -> str:
        """Charge the customer."""
        ledger.append(interrupt("Which card?") if ledger else order)
        if len(ledger) == 1:
            raise TimeoutError
        return "charged"

    app = HandBuilt(tmp_path, replies([A], [A]), [charge])
    app.send("Go.")
    assert app.answer(True) is None and app.answer("visa") == "Done." and ledger == ["A", "visa"]


@pytest.mark.parametrize("yes", [True, {"decision": "approve", "roles": ("manager",)}])
def test_a_bare_yes_approves_one_call_of_a_node(tmp_path, charge, ledger, yes):
    app = HandBuilt(tmp_path, replies([A, B]), [charge], options=APPROVAL)
    app.send("Go.")
    assert app.run(Command(resume=yes)) is None
    app.resume()
    assert len(ledger) == 1


def resumed(app, *approved):
    """Approve the calls for these orders, and leave the others undecided."""
    state = asyncio.run(agents.RunState.from_string(app.agent, app.paused))
    for item in state.get_interruptions():
        if any(order in item.arguments for order in approved):
            state.approve(item)
    return app.send(state)


def test_a_resume_approves_no_call_that_was_left_undecided(tmp_path, charge, ledger):
    app = OpenAIAgents(tmp_path, replies([A, B]), [charge], options=APPROVAL)
    app.send("Go.")
    assert resumed(app, "A") is None and resumed(app) is None and ledger == ["A"]
    assert resumed(app, "B") == "Done." and ledger == ["A", "B"]


@pytest.mark.parametrize("link", ["handoff", "as_tool"])
def test_options_are_not_dropped_for_an_agent_that_is_already_guarded(tmp_path, charge, ledger, link):
    other = OpenAIAgents(tmp_path, replies([A], "Charged."), [charge]).agent
    first = ("transfer_to_clerk", {}) if link == "handoff" else ("clerk", {"input": "Go."})
    app = OpenAIAgents(tmp_path, replies([first]), [], guarded=False)
    app.agent.name = "desk"
    app.agent.handoffs.append(other) if link == "handoff" else app.agent.tools.append(other.as_tool("clerk", "."))
    guard_agent(app.agent, app.guard, APPROVAL)
    with pytest.raises(UsageError, match="guarded without"):
        app.send("Go.")
    assert ledger == []
    guard_agent(other, app.guard, APPROVAL)
    assert app.send("Go.") is None and ledger == []
