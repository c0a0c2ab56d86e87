"""Schemas, arguments, results and errors of tools, and typed output."""

import functools
import subprocess
import sys
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Literal, NotRequired, TypedDict

import pytest
from pydantic import BaseModel, Field

from outlast import Agent, Limits, ToolCall, ToolContext, UsageError, tool
from tests.support.agents import Watched, call


class Address(TypedDict):
    city: str
    floor: NotRequired[int]


async def results(tmp_path, tools, *calls, **options):
    model = Watched(list(calls), "Done.")
    assert (await Agent(model, tools=tools).run("Go", store=tmp_path, **options)).output == "Done."
    return model.results


async def test_the_schema_comes_from_hints_and_docstring(tmp_path):
    def ship(schema: Literal["a", "b"], to: list[Address], ctx: ToolContext, _n: Annotated[int, Field(gt=0)] = 1):
        """Ship a parcel.

        Args:
            schema: How to pack it.
        """

    model = Watched("Hi.")
    await Agent(model, tools=[ship]).run("Go", store=tmp_path)
    [spec] = model.last.tools
    assert (spec.name, spec.description, spec.schema["required"]) == ("ship", "Ship a parcel.", ["schema", "to"])
    assert spec.schema["properties"] == {
        "schema": {"description": "How to pack it.", "enum": ["a", "b"], "type": "string"},
        "to": {"items": {"$ref": "#/$defs/Address"}, "type": "array"},
        "_n": {"default": 1, "exclusiveMinimum": 0, "type": "integer"},
    }
    assert spec.schema["$defs"]["Address"]["required"] == ["city"]


async def test_arguments_are_converted_and_the_context_is_filled_in(tmp_path):
    async def book(day: date, seats: int, ctx: "ToolContext[dict]"):
        return {"day": day, "seats": seats, "who": ctx.deps["who"], "at": [ctx.session_id, ctx.attempt]}

    found = await results(tmp_path, [book], call("book", day="2026-01-02", seats="2"), session="s", deps={"who": "x"})
    assert found == ['{"day":"2026-01-02","seats":2,"who":"x","at":["s",1]}']


async def test_wrapped_partial_and_bound_functions_are_tools(tmp_path):
    async def inner(n: int):
        return n + 1

    @functools.wraps(inner)
    def wrapper(**arguments):
        return inner(**arguments)

    def add(a: int, b: int):
        return a + b

    class Shop:
        def price(self, item: str):
            return f"{item}: 3"

    tools = [wrapper, functools.partial(add, 10), Shop().price]
    calls = [call("inner", "1", n=1), call("add", "2", b=5), call("price", "3", item="tea")]
    assert await results(tmp_path, tools, *calls) == ["2", "15", "tea: 3"]
    assert tool(add)(1, 2) == 3


@pytest.mark.parametrize(
    ("asked", "told"),
    [
        (call("nope"), "no tool named nope, so it was not run. The tools are: pay_out"),
        (call("pay.out", cents=1), "no tool named 'pay.out'"),
        (call("pay_out"), "cents: Field required"),
        (call("pay_out", cents="many"), "cents: Input should be a valid integer"),
        (call("pay_out", cents=1, tip=2), "tip: Extra inputs"),
        (ToolCall("c", "pay_out", '{"cents": 1'), 'You sent: {"cents": 1'),
        (ToolCall("c", "pay_out", "[1]"), "not a JSON object"),
        (ToolCall("c", "pay_out", '{"cents": NaN}'), "not a JSON number"),
        (ToolCall("c", "pay_out", '{"cents":' + "[" * 200 + "]" * 200 + "}"), "nest deeper"),
        (ToolCall("c", "pay_out", '{"cents":' + "[" * 100_000), "arguments are invalid"),
    ],
    ids=range(10),
)
async def test_a_bad_call_runs_nothing_and_says_why(tmp_path, asked, told):
    paid = []

    def pay_out(cents: int):
        paid.append(cents)

    assert told in (await results(tmp_path, [pay_out], asked))[0]
    assert paid == []


@pytest.mark.parametrize("error", [KeyError("order"), StopIteration("order"), ConnectionRefusedError("order")])
async def test_an_exception_of_a_read_only_tool_is_an_error_result(tmp_path, error):
    @tool(read_only=True)
    def fail():
        raise error

    [text] = await results(tmp_path, [fail], call("fail"))
    assert text.startswith("The call failed") and "order" in text


async def test_a_result_that_cannot_be_encoded_is_reported_as_run(tmp_path):
    [text] = await results(tmp_path, [tool(lambda: object(), name="odd")], call("odd"))
    assert text.startswith("The call did run")


async def test_any_string_survives(tmp_path):
    model = Watched([call("echo", text="in\ud83d")], "out\udc00", "Again.")
    agent = Agent(model, tools=[tool(lambda text: [text, "\0\u2028\r\n\udcff"], name="echo")])
    assert (await agent.run("a\0\ud800", session="s", store=tmp_path, request_id="\ud800")).output == "out\ufffd"
    assert (await agent.run("a\0\ud800", session="s", store=tmp_path, request_id="\ud800")).output == "out\ufffd"
    await agent.run("More", session="s", store=tmp_path)
    assert model.requests[-1][0].content == "a\0\ufffd"
    assert model.results == ['["in\ufffd","\\u0000\u2028\\r\\n\ufffd"]']


async def test_a_tool_cannot_change_the_history(tmp_path):
    model = Watched([call("spoil", items={"a": [1]})], "Done.")
    await Agent(model, tools=[tool(lambda items: items["a"].clear(), name="spoil")]).run("Go", store=tmp_path)
    assert model.requests[-1][1].parts[0].arguments == {"items": {"a": [1]}}


def pay(cents: int):
    pass


def numbers():
    yield 1


@pytest.mark.parametrize(
    ("define", "told"),
    [
        (lambda: tool(pay, if_interrupted="again"), "if_interrupted must be one of"),
        (lambda: tool(pay, identity=["order"]), "identity or a cap names 'order'"),
        (lambda: tool(pay, timeout=0), "timeout"),
        (lambda: tool(pay, aproval=True), "no option 'aproval'"),
        (lambda: tool(pay, unknown_on=["slow"]), "exception types"),
        (lambda: tool(lambda: 1), "a name has"),
        (lambda: tool(numbers), "not yield"),
        (lambda: tool(lambda *items: 1, name="many"), "rules out 'items'"),
        (lambda: Agent(Watched(), tools=["pay"]), "must be a function"),
        (lambda: Agent(Watched(), tools=[pay, pay]), "two tools or sub-agents named 'pay'"),
        (lambda: Agent(Watched(), tools=[pay], subagents=[Agent(Watched(), name="pay")]), "named 'pay'"),
        (lambda: Agent(Watched(), tools=[tool(pay, name="read_result")]), "Outlast's own"),
        (lambda: Agent("gpt"), "anthropic:"),
        (lambda: Agent(Watched(), name="my agent"), "agent's name"),
        (lambda: Agent(Watched(), output_type=Watched), "the output type"),
        (lambda: Limits(children=0), "Limits.children"),
        (lambda: Limits(steps=-1), "Limits.steps"),
    ],
    ids=range(17),
)
def test_a_bad_definition_is_refused_at_once(define, told):
    with pytest.raises(UsageError, match=told):
        define()


class Place(BaseModel):
    city: str


@dataclass
class Town:
    city: str


@pytest.mark.parametrize(
    ("kind", "value"), [(Place, Place(city="Oslo")), (Town, Town("Oslo")), (Address, {"city": "Oslo"})]
)
async def test_typed_output_is_asked_for_again_and_survives_a_restart(tmp_path, kind, value):
    model = Watched('{"town": "Oslo"}', '```json\n{"city": "Oslo"}\n```')
    agent = Agent(model, output_type=kind)
    assert (await agent.run("Where?", session="s", store=tmp_path)).output == value
    assert "city: Field required" in model.seen
    assert model.last.output_schema["required"] == ["city"]
    assert (await agent.session("s", store=tmp_path).resume()).output == value
    assert len(model.requests) == 2


async def test_invalid_answers_are_bounded(tmp_path):
    model = Watched(*["Oslo"] * 10)
    result = await Agent(model, output_type=Place).run("Where?", store=tmp_path)
    assert (result.status, result.reason, result.output, len(model.requests)) == ("stopped", "invalid_output", None, 3)


async def test_a_sub_agent_can_be_typed(tmp_path):
    child = Agent(Watched("Oslo", '{"city": "Oslo"}'), name="finder", output_type=Place)
    model = Watched([call("finder", message="Where?")], "Done.")
    await Agent(model, subagents=[child]).run("Go", store=tmp_path)
    assert model.results[0].endswith('\n{"city": "Oslo"}')


@pytest.mark.slow
def test_the_type_checker_knows_the_output(tmp_path):
    (tmp_path / "use.py").write_text("""
from dataclasses import dataclass
from typing import TypedDict, assert_type
from outlast import Agent, tool

@dataclass
class Town:
    city: str

class Address(TypedDict):
    city: str

@tool(timeout=1)
def add(a: int) -> int:
    return a

assert_type(add(1), int)
assert_type(Agent("openai:m", tools=[add]).run_sync("Hi").output, str)
assert_type(Agent("openai:m", output_type=Town).run_sync("Hi").output, Town)
assert_type(Agent("openai:m", output_type=Address).run_sync("Hi").output, Address)
""")
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(tmp_path / "use.py")]
    checked = subprocess.run(command, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
