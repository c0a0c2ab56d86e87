"""Schemas in each provider's dialect."""

import enum
import json
from typing import Annotated, Literal

import pydantic
import pytest
from jsonschema import Draft202012Validator

from outlast import Agent, ModelError
from outlast.messages import UserMessage
from outlast.models import Request, ToolSpec, resolve_model
from tests.support.strict_server import MODELS, Call, Fail, StrictServer

ANTHROPIC = MODELS["anthropic"]
every_model = pytest.mark.parametrize("name", MODELS.values())
TEXT, NUMBER = {"type": "string"}, {"type": "number"}


@pytest.fixture
def server(monkeypatch):
    with StrictServer() as strict:
        yield strict.patch(monkeypatch)


def having(**properties):
    return {"type": "object", "properties": properties}


async def ask(model, schema):
    return await resolve_model(model).reply(
        Request(messages=[UserMessage("Hi")], tools=[ToolSpec("t", "", schema)]), len
    )


def offered(seen):
    tool = seen.body["tools"][0]
    return tool.get("input_schema") or tool.get("function", tool)["parameters"]


# Each schema, with arguments that its translation must still allow and describe.
AWKWARD = [
    ({"oneOf": [having(id=TEXT) | {"required": ["id"]}, having(id=NUMBER, title=TEXT)]}, {"id": 1, "title": "a"}),
    ({"allOf": [{"$ref": "#/$defs/A"}, having(b=TEXT)], "$defs": {"A": having(a=TEXT)}}, {"a": "", "b": ""}),
    ({"$ref": "#/$defs/N", "$defs": {"N": having(next={"$ref": "#/$defs/N"})}}, {"next": {"next": {}}}),
    ({"anyOf": [having(a=TEXT), having(b={"$ref": "#/anyOf/0/properties/a"})]}, {"b": ""}),
    (having(to={"type": "array", "prefixItems": [TEXT, NUMBER], "items": False}), {"to": ["a", 1]}),
    (having(to={"type": "array", "items": [TEXT, NUMBER]}), {"to": ["a", 1, None]}),
    (having(names={"anyOf": [{"type": ["array", "null"]}]}), {"names": [1, "a"]}),
    (having(n=NUMBER | {"minimum": 0, "exclusiveMinimum": True, "required": True}), {"n": 1}),
    (having(name=TEXT | {"pattern": r"^(?!-)\p{L}+$"}, data=True, n={"type": "int"}), {"name": "é", "data": 1}),
    (having(type=TEXT, items=TEXT, properties=TEXT) | {"required": None, "not": {"required": ["x"]}}, {"items": ""}),
    ({"type": "object"}, {}),
    ({}, {}),
]


@every_model
async def test_an_awkward_schema_is_accepted_and_still_allows_its_arguments(server, name):
    for schema, arguments in AWKWARD:
        await ask(name, schema)
        sent = offered(server.requests[-1])
        Draft202012Validator(sent).validate(arguments)
        assert arguments.keys() <= sent["properties"].keys()


@every_model
async def test_a_legal_schema_is_sent_as_it_is_and_a_dropped_rule_is_described(server, name):
    legal = having(a=TEXT | {"default": None}, b={"type": "array", "items": {}}) | {"additionalProperties": False}
    await ask(name, legal)
    await ask(name, legal | {"oneOf": [{"required": ["a"]}, {"required": ["a", "b"]}]})
    same, changed = map(offered, server.requests)
    assert same == legal
    assert (changed["required"], '"oneOf"' in changed["description"]) == (["a"], True)


async def test_keys_are_renamed_only_where_the_schema_declares_them(server):
    row = having(**{"$top": NUMBER, "top": NUMBER, "名": TEXT, "x" * 70: TEXT})
    schema = having(rows={"type": "array", "items": {"$ref": "#/$defs/Row"}}, free={"type": "object"})
    await ask(ANTHROPIC, schema := schema | {"$defs": {"Row": row}})
    aliases = list(offered(server.requests[0])["$defs"]["Row"]["properties"])
    values = [1, 2, "a", "b"]
    server.inject(Call("t", {"rows": [aliased := dict(zip(aliases, values, strict=True))], "free": aliased}))
    (call,) = (await ask(ANTHROPIC, schema)).parts
    assert call.arguments == {"rows": [dict(zip(row["properties"], values, strict=True))], "free": aliased}


class Page(pydantic.BaseModel):
    size: int = pydantic.Field(alias="page[size]", le=10)


def test_renamed_arguments_are_validated_against_the_original_and_replayed_as_written(server, tmp_path):
    sizes = []

    def search(page: Page) -> str:
        sizes.append(page.size)
        return "ok"

    server.script = [Call("search", {"page": {"page_size": size}}) for size in (99, 5)] + ["Done."]
    Agent(ANTHROPIC, tools=[search]).run_sync("Go", store=tmp_path)
    assert sizes == [5]
    assert server.requests[-1].last.call.arguments == {"page": {"page_size": 5}}


@every_model
async def test_a_refused_schema_is_made_plainer_and_then_its_tool_is_named(server, name):
    refused = Fail(400, "tools.0.input_schema: 'minLength' is not permitted.")
    server.script = lambda seen: refused if "minLength" in offered(seen)["properties"]["a"] else "Hi"
    model, schema = resolve_model(name), having(a=TEXT | {"minLength": 2})
    with pytest.raises(ModelError, match="plainer") as first:
        await ask(model, schema)
    await ask(model, schema)
    assert "minLength" in offered(server.requests[-1])["properties"]["a"]["description"]
    server.inject(refused)
    with pytest.raises(ModelError, match="the tool 't'") as second:
        await ask(model, schema)
    assert (first.value.kind, second.value.kind) == ("transient", "fatal")


class Level(enum.Enum):
    LOW = "low"


class Rated(pydantic.BaseModel):
    level: Level = pydantic.Field(description="How bad.")


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Owner(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    home: tuple[int, int]


@every_model
@pytest.mark.parametrize("value", [Rated(level=Level.LOW), Owner(pet=Dog(kind="dog"), home=(1, 2))])
def test_output_formats_are_legal(server, tmp_path, name, value):
    server.script = [value.model_dump_json()]
    assert Agent(name, output_type=type(value)).run_sync("Go", store=tmp_path).output == value
    assert server.refusals == []


def test_a_schema_too_complex_to_compile_costs_no_other_schema_its_format(server, tmp_path):
    wide = pydantic.create_model("Wide", **{f"f{n}": (str | None, None) for n in range(17)})
    model, server.script = resolve_model(ANTHROPIC), [json.dumps({"level": "low"})]
    for output_type in (wide, Rated):
        assert Agent(model, output_type=output_type).run_sync("Go", store=tmp_path).status == "completed"
    assert ["output_config" in seen.body for seen in server.requests] == [True, False, True]
