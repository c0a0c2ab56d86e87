"""With no fault, a run gives the same requests, history and tool state with the guard as without."""

import itertools
import json
import uuid
from types import SimpleNamespace

import agents
import pydantic
import pydantic_ai
import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tools import BaseTool, StructuredTool, ToolException

from tests.integrations.apps import APPS, replies

VARYING = {"id", "timestamp", "request_timestamp", "duration", "run_id"}


def refund(order, dollars):
    return "refund", {"order": order, "dollars": dollars}


LOOK = ("look", {})
SCRIPT = [
    *([refund(order, 80)] for order in "123"),
    [LOOK],
    [refund("4", "many")],
    [refund("4", "5"), LOOK],
    [refund("4", "5")],
    [("look", {"order": "none"})],
    "One.",
    [refund("4", "5")],
    "Two.",
]
UNREADABLE = ["", " ", "null", "[1]", '{"order": "7', '{"order": "7"}{"order": "8"}']


class Refund(BaseTool):
    name: str = "refund"
    description: str = "Refund an order, within a budget."
    args_schema: type = pydantic.create_model("Arguments", order=str, dollars=int)
    budget: int = 100
    handle_tool_error: bool = True
    handle_validation_error: bool = True

    def _run(self, order: str, dollars: int) -> str:
        if dollars > self.budget:
            raise ToolException("That is over the budget.")
        self.budget -= dollars
        return "paid"


def langchain_tools(log):
    class Logger(BaseCallbackHandler):
        def on_tool_end(self, output, **details):
            log.append(output.content)

    def look(order: str = "") -> tuple[str, dict]:
        """Look an order up."""
        if order == "none":
            raise ToolException
        return "shipped", {"carrier": "post"}

    till = Refund(callbacks=[Logger()])
    options = {"response_format": "content_and_artifact", "handle_tool_error": "No such order."}
    return till, [till, StructuredTool.from_function(look, **options)]


def plain_tools(log):
    till = SimpleNamespace(budget=100)

    def refund(order: str, dollars: int) -> dict:
        """Refund an order, within a budget."""
        if is_paid := dollars <= till.budget:
            till.budget -= dollars
        return {"paid": is_paid}

    def look(order: str = "") -> list:
        """Look an order up."""
        log.append(order)
        return ["shipped"]

    return till, [refund, look]


def steady(value):
    if isinstance(value, dict):
        return {key: steady(each) for key, each in value.items() if key not in VARYING}
    return list(map(steady, value)) if isinstance(value, list | tuple) else value


def history_of(app):
    if isinstance(app, APPS["langchain"]):
        return [message.model_dump() for message in app.state["messages"]]
    return json.loads(app.path.read_text()) if isinstance(app, APPS["pydantic-ai"]) else app.result.to_input_list()


@pytest.fixture
def compare(tmp_path, monkeypatch):
    def observe(host, script, make_tools, guarded):
        ids, log, requests = itertools.count(), [], []
        fake = SimpleNamespace(uuid4=lambda: uuid.UUID(int=next(ids) << 80))
        monkeypatch.setattr("tests.integrations.apps.uuid", fake)
        (folder := tmp_path / str(guarded)).mkdir()
        till, tools = make_tools(log)
        app = APPS[host](folder, replies(*script), tools, guarded=guarded)
        reply = app.reply
        app.reply = lambda messages: (requests.append(messages), reply(messages))[1]
        outputs = [app.send("Go."), app.send("Again.")]
        assert app.pending() == []
        return {
            "outputs": outputs,
            "budget": till.budget,
            "log": log,
            "sent": requests,
            "kept": steady(history_of(app)),
        }

    def compare(*case):
        plain, guarded = observe(*case, False), observe(*case, True)
        assert guarded == plain
        return guarded

    return compare


@pytest.mark.parametrize("host", [host for host in APPS if "no-session" not in host])
def test_the_guard_changes_nothing(compare, host):
    seen = compare(host, SCRIPT, plain_tools if host.startswith(("pydantic", "openai")) else langchain_tools)
    assert seen["outputs"] == ["One.", "Two."] and seen["budget"] == 5


@pytest.mark.parametrize("host", ["pydantic-ai", "openai-agents"])  # LangChain runs no call that it cannot parse.
def test_nor_for_empty_or_malformed_arguments(compare, monkeypatch, host):
    monkeypatch.setattr("tests.integrations.apps.refusal", lambda *request: None)  # Some providers refuse these.

    def tools(log):
        till, (refund, look) = plain_tools(log)
        return till, [refund, pydantic_ai.Tool(look, max_retries=20) if host == "pydantic-ai" else look]

    script = [*([("look", text)] for text in UNREADABLE), [("look", "{"), ("look", {"order": "9"})]]
    seen = compare(host, script, tools)
    assert seen["outputs"] == ["Done.", "Done."] and (seen["log"][0], seen["log"][-1]) == ("", "9")


def test_a_tool_that_reads_malformed_arguments_itself_is_still_guarded(tmp_path, ledger):
    async def charge(context, text):
        ledger.append(text)
        raise TimeoutError

    lenient = agents.FunctionTool("charge", "Charges.", {"type": "object", "properties": {}}, charge)
    app = APPS["openai-agents"](tmp_path, replies(*[[("charge", "{'order': 7}")]] * 2), [lenient])
    with pytest.raises(agents.UserError):
        app.send("Go.")
    assert app.send("Go.") is None and ledger == ["{'order': 7}"]


@pytest.mark.parametrize("whose", ["tool", "guard"])
def test_empty_arguments_still_need_their_approval(tmp_path, ledger, whose):
    def close_books() -> str:
        ledger.append("closed")
        return "closed"

    tools = [agents.function_tool(close_books, needs_approval=whose == "tool")]
    options = {"close_books": {"approval": whose == "guard"}}
    app = APPS["openai-agents"](tmp_path, replies([("close_books", "")]), tools, options=options)
    assert app.send("Go.") is None and ledger == []
    assert app.answer(True) == "Done." and ledger == ["closed"]
