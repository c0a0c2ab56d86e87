"""What is particular to Pydantic AI."""

from dataclasses import replace
from datetime import UTC, datetime

import pydantic_ai
import pytest
from pydantic_ai import ApprovalRequired, BinaryContent, ModelRetry, RunContext, ToolReturn
from pydantic_ai.models.function import FunctionModel

from outlast import OutcomeUnknown, UsageError
from outlast.integrations.pydantic_ai import GuardCapability
from tests.integrations.apps import PydanticAI, lose_one_result, replies

A = ("charge", {"order": "A"})
pytestmark = pytest.mark.filterwarnings("error::pydantic_ai.exceptions.MessageHistoryMutatedWarning")


def test_metadata_resolves_an_unknown_outcome(tmp_path, flaky, ledger):
    app = PydanticAI(tmp_path, replies([A], [A]), [flaky])
    assert app.send("Go.") is None and app.holds[0]["outlast"] == "unknown_outcome"
    assert app.answer({"decision": "happened", "output": "found"}) == "Done."
    assert ledger == ["A"] and app.results[-1] == "found"


def test_a_run_that_cannot_pause_tells_the_model(tmp_path, flaky, ledger):
    app = PydanticAI(tmp_path, replies([A], [A]), [flaky])
    assert app.send("Go.", output_type=str) == "Done."
    assert ledger == ["A"] and "held until a person decides" in app.results[-1]


@pytest.mark.parametrize("whose", ["tool", "guard"])
def test_a_replayed_approval_does_not_approve_a_repeat(tmp_path, ledger, whose):
    def charge(ctx: RunContext, order: str) -> str:
        if whose == "tool" and not ctx.tool_call_approved:
            raise ApprovalRequired({"mine": True})
        ledger.append(order)
        raise OutcomeUnknown

    app = PydanticAI(tmp_path, replies([A]), [charge], options={"charge": {"approval": whose == "guard"}})
    assert app.send("Go.") is None
    paused, history = app.result, app.path.read_bytes()
    for _ in range(3):
        app.result = paused
        app.path.write_bytes(history)
        app.answer(True)
    assert ledger == ["A"] and app.holds[0]["outlast"] == "unknown_outcome"


def test_model_retry_is_a_plain_failure(tmp_path, ledger):
    def charge(order: str) -> str:
        ledger.append(order)
        if len(ledger) == 1:
            raise ModelRetry("The card was declined.")
        return "charged"

    app = PydanticAI(tmp_path, replies([A], [A]), [charge])
    assert app.send("Go.") == "Done." and "declined" in app.results[0] and app.results[1] == "charged"


def test_a_tool_return_comes_back_intact(tmp_path, ledger):
    receipt = BinaryContent(b"\xff\x00", media_type="application/pdf")

    def charge(order: str) -> ToolReturn:
        ledger.append(order)
        return ToolReturn({"cents": 5}, content=["The receipt:", receipt], metadata={"id": 1})

    app = PydanticAI(tmp_path, replies([A], [A]), [charge], returned=lose_one_result(ZeroDivisionError))
    with pytest.raises(ZeroDivisionError):
        app.send("Go.")
    assert app.send("Go.") == "Done." and ledger == ["A"]
    result, shown = app.result.all_messages()[2].parts
    assert (result.content, result.metadata) == ({"cents": 5}, {"id": 1}) and shown.content[-1].data == receipt.data


@pytest.mark.parametrize("finished", [True, False])
def test_a_dangling_call_gets_what_the_journal_knows(tmp_path, charge, finished):
    options = {"charge": {"approval": not finished}}
    lose = lose_one_result(ZeroDivisionError)
    app = PydanticAI(tmp_path, replies([A]), [charge], options=options, saves_calls=True, returned=lose)
    if finished:
        with pytest.raises(ZeroDivisionError):
            app.send("Go.")
    else:
        app.send("Go.")
    assert app.send("Well?") == "Done." and ("charged A" if finished else "not") in app.results[0]


def test_a_made_up_conversation_id_is_refused_also_for_one_run_s_capability(tmp_path, charge):
    app = PydanticAI(tmp_path, replies([A]), [])
    agent = pydantic_ai.Agent(FunctionModel(app.model), tools=[charge])
    for options in ({}, {"conversation_id": "new"}):
        with pytest.raises(UsageError, match="conversation_id"):
            agent.run_sync("Go.", capabilities=[GuardCapability(app.guard)], **options)


def test_an_approval_may_come_with_a_new_prompt(tmp_path, charge, ledger):
    app = PydanticAI(tmp_path, replies([A]), [charge], options={"charge": {"approval": True}}, call_id="a")
    app.send("Go.")
    assert (
        app.send("And thanks.", deferred_tool_results=pydantic_ai.DeferredToolResults(approvals={"a": True})) == "Done."
    )
    assert ledger == ["A"] and {message.state for message in app.result.all_messages()} == {"complete"}


def test_a_new_prompt_after_one_of_two_calls_was_held(tmp_path, charge, ledger):
    options = {"charge": {"approval": lambda given: given["order"] == "B"}}
    app = PydanticAI(tmp_path, replies([A, ("charge", {"order": "B"})]), [charge], options=options)
    assert app.send("Go.") is None and app.send("Never mind.") == "Done."
    assert ledger == ["A"] and len(app.results) == 2 and "charged A" in app.results


def test_old_approvals_run_nothing_when_a_front_end_has_lost_the_times(tmp_path, charge, ledger):
    app = PydanticAI(tmp_path, replies([A], "One.", [A]), [pydantic_ai.Tool(charge, requires_approval=True)])

    def approve(paused):
        app.result = paused
        times = {pydantic_ai.ModelResponse: {"timestamp": datetime.now(UTC)}}
        app.save([replace(message, **times.get(type(message), {})) for message in paused.all_messages()])
        app.answer(True)

    pauses = []
    for _ in range(2):
        app.send("Go.")
        pauses.append(app.result)
        approve(app.result)
    for paused in pauses * 2:
        approve(paused)
    assert ledger == ["A", "A"]
