"""What a tool's exception means under each framework, whatever the framework makes of it."""

import pydantic
import pydantic_ai
import pytest
from langchain_core.tools import StructuredTool, ToolException

from outlast import tool
from outlast.errors import ToolError
from tests.integrations.apps import APPS, replies
from tests.integrations.test_every_host import HOSTS, A


def failing_once(ledger, fail):
    def charge(order: str) -> str:
        """Charge the customer."""
        ledger.append(order)
        if len(ledger) == 1:
            fail()
        return "charged"

    return charge


def raising(error, cause=None):
    def fail():
        raise error from cause

    return fail


def misread_the_response():
    pydantic.TypeAdapter(int).validate_python("no number")


def ask_in_two_runs(host, folder, charge):
    app = APPS[host](folder, replies([A], "One.", [A]), [charge])
    for _ in range(3):  # Some frameworks end a run on an unexpected exception.
        try:
            if app.send("Go.") is None:
                break
        except (KeyError, pydantic.ValidationError):
            pass
    return app


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("fail", [raising(KeyError("receipt")), misread_the_response])
def test_a_tool_that_pays_and_then_raises_is_not_run_again(tmp_path, host, ledger, fail):
    app = ask_in_two_runs(host, tmp_path, failing_once(ledger, fail))
    assert ledger == ["A"] and len(app.holds) == 1


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("wrap", [tool, lambda function: function])
def test_the_model_reads_a_tool_error_and_may_try_again(tmp_path, host, ledger, wrap):
    app = APPS[host](tmp_path, replies([A], [A]), [wrap(failing_once(ledger, raising(ToolError("No such order."))))])
    assert app.send("Go.") == "Done." and ledger == ["A", "A"] and "No such order." in app.results[0]


@pytest.mark.parametrize(("cause", "runs"), [(None, 2), (KeyError(), 2), (TimeoutError(), 1)])
@pytest.mark.parametrize("host", ["langchain", "langchain-ainvoke", "pydantic-ai"])
def test_a_tool_s_signal_is_a_failure_unless_a_timeout_led_to_it(tmp_path, host, ledger, cause, runs):
    signal = pydantic_ai.ToolFailed if host == "pydantic-ai" else ToolException
    charge = failing_once(ledger, raising(signal("It went wrong."), cause))
    if signal is ToolException:
        charge = StructuredTool.from_function(charge, handle_tool_error=True)
    APPS[host](tmp_path, replies([A], [A]), [charge]).send("Go.")
    assert len(ledger) == runs


def test_a_handled_validation_error_is_a_failure_only_before_the_tool_runs(tmp_path, ledger):
    charge = StructuredTool.from_function(failing_once(ledger, misread_the_response), handle_validation_error=True)
    app = APPS["langchain"](tmp_path, replies([("charge", {})], [A], [A]), [charge])
    assert app.send("Go.") is None and ledger == ["A"]
