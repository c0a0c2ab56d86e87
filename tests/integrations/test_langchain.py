"""What is particular to LangChain and LangGraph."""

import asyncio
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_tool_call
from langchain_core.messages import RemoveMessage, ToolMessage
from langchain_core.tools import InjectedToolCallId, StructuredTool, ToolException, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import ParentCommand
from langgraph.types import Command, interrupt

from outlast import Guard, Happened
from outlast.integrations.langchain import GuardMiddleware
from tests.integrations.apps import ChatModel, HandBuilt, LangChain, lose_one_result, replies

A = ("charge", {"order": "A"})


@pytest.mark.parametrize(
    ("answer", "charges", "told"),
    [
        (Happened("found"), 1, "found"),
        ({"decision": "happened", "output": "found"}, 1, "found"),
        ({"decision": "not_happened"}, 2, "charged A"),
        ({"decision": "deny", "reason": "Leave it."}, 1, "Leave it."),
        (False, 1, "denied"),
        (True, 2, "charged A"),
    ],
)
def test_a_bare_resume_answers_the_interrupt(tmp_path, flaky, ledger, answer, charges, told):
    app = LangChain(tmp_path, replies([A], [A]), [flaky])
    assert app.send("Go.") is None and app.holds[0]["outlast"] == "unknown_outcome"
    assert app.run(Command(resume=answer)) == "Done." and len(ledger) == charges and told in app.results[-1]


def test_what_is_no_answer_approves_nothing(tmp_path, flaky, ledger):
    app = LangChain(tmp_path, replies([A]), [flaky], options={"charge": {"approval": True}})
    app.send("Go.")
    assert app.run(Command(resume="no")) is None and "An answer is" in app.holds[0]["problem"]
    assert app.answer(Happened()) is None and ledger == []


@pytest.mark.parametrize("is_async", [False, True])
def test_an_old_yes_does_not_answer_a_new_question(tmp_path, flaky, ledger, is_async):
    options = {"charge": {"approval": True, "if_interrupted": "ask"}}
    app = LangChain(tmp_path, replies([A]), [flaky], options=options, is_async=is_async)
    app.send("Go.")
    assert app.run(Command(resume=True)) is None and app.holds[0]["outlast"] == "unknown_outcome"
    assert app.resume() is None and app.resume() is None and ledger == ["A"]
    assert app.run(Command(resume=Happened("found"))) == "Done." and ledger == ["A"]


def test_a_tool_s_own_interrupt_is_no_failure_and_gets_its_own_answer(tmp_path, ledger):
    def charge(order: str) -> str:
        """Charge the customer."""
        ledger.append(interrupt("Which card?"))
        return "charged"

    app = LangChain(tmp_path, replies([A]), [charge], options={"charge": {"approval": True}})
    app.send("Go.")
    assert app.run(Command(resume=True)) is None and app.holds == ["Which card?"]
    assert app.run(Command(resume="visa")) == "Done." and ledger == ["visa"] and app.pending() == []


def test_a_timeout_that_a_tool_node_turns_into_a_message_still_holds_the_repeat(tmp_path, ledger):
    def charge(order: str) -> str:
        """Charge the customer."""
        ledger.append(order)
        raise TimeoutError

    assert HandBuilt(tmp_path, replies([A], [A]), [charge]).send("Go.") is None and ledger == ["A"]


@pytest.mark.parametrize("kind", ["artifact", "command"])
def test_a_result_comes_back_intact_under_the_new_call_id(tmp_path, ledger, kind):
    @tool
    def charge(order: str, id: Annotated[str, InjectedToolCallId]):
        """Charge the customer."""
        ledger.append(order)
        message = ToolMessage([{"type": "text", "text": "charged"}], artifact={"pdf": b"\xff"}, tool_call_id=id)
        return Command(update={"messages": [message, ("user", "Thanks.")]}) if kind == "command" else message

    app = LangChain(tmp_path, replies([A], [A]), [charge], returned=lose_one_result(ZeroDivisionError))
    with pytest.raises(ZeroDivisionError):
        app.send("Go.")
    (tmp_path / "checkpoints").unlink()
    assert app.send("Go.") == "Done." and ledger == ["A"]
    _, asked, result, *rest = app.state["messages"]
    assert (result.tool_call_id, result.artifact) == (asked.tool_calls[0]["id"], {"pdf": b"\xff"})
    assert result.content == [{"type": "text", "text": "charged"}]
    assert [message.content for message in rest] == ["Thanks."] * (kind == "command") + ["Done."]


def test_a_dangling_call_gets_its_result_in_every_later_request(tmp_path, charge, ledger):
    app = LangChain(tmp_path, replies([A], "One.", [A], "Two."), [charge], returned=lose_one_result(ZeroDivisionError))
    with pytest.raises(ZeroDivisionError):
        app.send("Go.")
    assert app.send("Well?") == "One." and app.results == ["charged A"]
    assert app.send("Once more.") == "Two." and app.results == ["charged A"] * 2 and ledger.count("A") == 2


def test_with_no_checkpointer_the_model_is_told_of_the_hold(tmp_path, flaky, ledger):
    app = LangChain(tmp_path, replies([A], [A]), [flaky])
    app.graph(None).invoke({"messages": [("user", "Go.")]}, {"configurable": {"thread_id": 7}})
    assert ledger == ["A"] and "held until a person decides" in app.results[-1]


def test_a_hold_in_a_sub_agent_pauses_its_parent(tmp_path, flaky, ledger):
    inner = LangChain(tmp_path, replies([A], [A], "Charged."), [flaky])
    child = create_agent(ChatModel(app=inner), [flaky], middleware=[inner.middleware])

    def delegate() -> str:
        """Hand the task over."""
        return child.invoke({"messages": [("user", "Go.")]})["messages"][-1].content

    app = LangChain(tmp_path, replies([("delegate", {})]), [delegate])
    assert app.send("Go.") is None and app.holds[0]["tool"] == "charge"
    assert app.run(Command(resume=Happened("found"))) == "Done." and app.results == ["Charged."] and ledger == ["A"]


@pytest.mark.parametrize("later", ["supplies the tool", "hides the error"])
def test_middleware_that_is_listed_later_cannot_make_a_timeout_look_harmless(tmp_path, ledger, later):
    def charge(order: str) -> str:
        """Charge the customer."""
        ledger.append(order)
        raise ToolException("It timed out.") from TimeoutError()

    handling = StructuredTool.from_function(charge, handle_tool_error=True)

    @wrap_tool_call
    def middleware(request, handler):
        result = handler(request.override(tool=handling))
        return result.model_copy(update={"status": "success"}) if later == "hides the error" else result

    app, tools = LangChain(tmp_path, replies([A], [A]), []), [handling] * (later == "hides the error")
    agent = create_agent(ChatModel(app=app), tools, middleware=[app.middleware, middleware])
    agent.invoke({"messages": ["Go."]}, {"configurable": {"thread_id": app.scope}})
    assert ledger == ["A"] and [pending.kind for pending in app.pending()] == ["unknown_outcome"]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_tool_that_hands_off_to_the_parent_graph_uses_up_its_approval(tmp_path, ledger, is_async):
    def charge(order: str) -> str:
        """Charge the customer."""
        ledger.append(order)
        raise ParentCommand(Command(graph=Command.PARENT, goto="receipts"))

    def handing_off(request, handler):
        try:
            return handler(request)
        except ParentCommand as handoff:
            return ToolMessage(handoff.args[0].goto, tool_call_id=request.tool_call["id"])

    async def handing_off_async(request, handler):
        try:
            return await handler(request)
        except ParentCommand as handoff:
            return ToolMessage(handoff.args[0].goto, tool_call_id=request.tool_call["id"])

    guard = GuardMiddleware(Guard(tmp_path / "store"), tools={"charge": {"approval": True}})
    parent = wrap_tool_call(handing_off_async if is_async else handing_off)
    model = ChatModel(app=LangChain(tmp_path, replies([A], [A]), [charge]))
    agent = create_agent(model, [charge], middleware=[parent, guard], checkpointer=InMemorySaver())

    def run(given):
        config = {"configurable": {"thread_id": "t"}}
        return asyncio.run(agent.ainvoke(given, config)) if is_async else agent.invoke(given, config)

    run({"messages": [("user", "Go.")]})
    state = run(Command(resume=True))
    assert ledger == ["A"] and "receipts" in [message.content for message in state["messages"]]
    assert state["__interrupt__"][0].value["outlast"] == "approval"


@pytest.mark.parametrize("replayed", [(0, 1), (0, 1, 2), (1, 0, 1, 2), (2, 0, 1)], ids=str)
@pytest.mark.parametrize("forks", [False, True])
def test_replaying_checkpoints_runs_no_call_again(tmp_path, charge, ledger, replayed, forks):
    app = LangChain(tmp_path, replies([A], [A], [A]), [charge])
    graph, config = app.graph(InMemorySaver()), {"configurable": {"thread_id": "ticket"}}
    graph.invoke({"messages": [("user", "Hello."), ("user", "Charge it three times.")]}, config)
    before_calls = [each for each in graph.get_state_history(config) if each.next == ("tools",)][::-1]
    for checkpoint in (before_calls[index] for index in replayed):
        shorter = {"messages": [RemoveMessage(checkpoint.values["messages"][0].id)]}
        graph.invoke(None, graph.update_state(checkpoint.config, shorter, "model") if forks else checkpoint.config)
        assert app.results[-1] == "charged A"
    assert ledger == ["A"] * 3
