"""The adapters' requests, against the strict server."""

import asyncio
import json
import os
import subprocess
import sys

import anthropic
import msgspec
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast import messages as m
from outlast.errors import ModelError, UsageError
from outlast.models import AnthropicModel, OpenAIChatModel, OpenAIResponsesModel, Request, ToolSpec, resolve_model
from outlast.models.base import Kept
from tests.support.strict_server import KEY, MODELS, PDF, PNG, Answer, Call, Fail, Hang, StrictServer, Think

TOOLS = (ToolSpec("look", "Look it up.", {"type": "object", "properties": {"q": {"type": "string"}}}),)
IMAGE, DOCUMENT = m.Attachment(PNG, "image/png"), m.Attachment(PDF, "application/pdf", "a.pdf")
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}, "required": ["n"]}
every_model = pytest.mark.parametrize("name", MODELS.values())


@pytest.fixture
def server(monkeypatch):
    with StrictServer() as strict:
        yield strict.patch(monkeypatch)


class Talk:
    """Keeps a history as the runtime does."""

    def __init__(self, server, model, prompt="Hello", **fields):
        self.server, self.model, self.deltas = server, resolve_model(model), []
        self.request = Request(messages=[m.UserMessage(prompt)], **{"tools": TOOLS, "cache_key": "s"} | fields)

    def change(self, model=None, **fields):
        self.model = resolve_model(model or self.model)
        self.request = msgspec.structs.replace(self.request, kept=Kept(), **fields)

    def say(self, content):
        self.request.messages.append(m.UserMessage(content))

    async def step(self, *parts, result="found", is_error=False):
        self.server.inject(Answer(*parts))
        reply = await self.model.reply(self.request, self.deltas.append)
        history = self.request.messages
        kept = [
            m.Call("id", f"call_{len(history)}_{at}", part.name, json.loads(part.arguments), extra=part.extra)
            if isinstance(part, m.ToolCall)
            else part
            for at, part in enumerate(reply.parts)
        ]
        stored = msgspec.json.encode(m.AssistantMessage(tuple(kept), self.model.name))
        history.append(msgspec.json.decode(stored, type=m.AssistantMessage))
        history += [m.ToolMessage(c.label, c.name, result, is_error) for c in kept if isinstance(c, m.Call)]
        return reply

    @property
    def sent(self):
        return self.server.requests[-1]

    @property
    def thoughts(self):
        return sum(item.thoughts for item in self.sent.items)


@every_model
async def test_a_tool_round(server, name):
    talk = Talk(server, name, instructions="Be brief.")
    reply = await talk.step("Looking\u2028é", Call("look", {"q": "a"}, "x y"), Call("bad name", "", "x y"))
    assert (reply.stop, reply.usage) == ("tool_use", m.Usage(talk.sent.tokens, 10))
    assert [(c.id, c.name, c.arguments) for c in reply.parts[1:]] == [
        ("x y", "look", '{"q": "a"}'),
        ("x y", "bad name", "{}"),
    ]
    assert talk.deltas == ["Look", "ing\u2028é"]
    talk = Talk(server, name, instructions="Be brief.")
    await talk.step(Call("look", {"q": "a"}), Call("look", {"q": "b"}))
    assert (await talk.step("Done.")).stop == "end"
    assert (talk.sent.system, talk.sent.tools) == ("Be brief.", ["look"])
    assert [(item.call.arguments["q"], item.text) for item in talk.sent.results] == [("a", "found"), ("b", "found")]


@every_model
async def test_each_request_extends_the_last_on_one_connection(server, name):
    talk = Talk(server, name)
    for _ in range(3):
        await talk.step(Think(), Call("look"), Call("look"), result=(IMAGE,))
        talk.say("And?")
    await talk.step("Done.")
    for before, after in zip(server.requests, server.requests[1:], strict=False):
        assert after.raw.startswith(before.raw.removesuffix(b"]}"))
    warm = talk.sent.raw
    talk.request.messages.pop()
    talk.change()
    await talk.step("Done.")
    assert talk.sent.raw == warm
    assert len({seen.connection for seen in server.requests}) == 1


@every_model
async def test_a_message_is_encoded_once_unless_it_changes(server, name, monkeypatch):
    encoded = []
    monkeypatch.setattr("outlast.models.wire.pieces", lambda content: encoded.append(content) or [content])
    talk = Talk(server, name)
    await talk.step(Call("look"))
    await talk.step(Call("look"))
    talk.request.messages[0] = m.UserMessage("Redacted")
    await talk.step("Done.")
    assert (encoded, talk.sent.items[0].text) == (["Hello", "Redacted"], "Redacted")


texts = st.sampled_from(["", " \n", "text ", "\x00\u2028"])
contents = texts | st.lists(texts.map(m.Text) | st.sampled_from([IMAGE, DOCUMENT]), max_size=3).map(tuple)
steps = st.tuples(
    st.sampled_from([*MODELS.values(), "anthropic:other", "openai:other"])
    | st.sampled_from(["openai-chat:mistral", "openai-chat:deepseek", "openai-chat:gemini"]),
    st.lists(texts | texts.map(Think) | st.just(Call("look")), max_size=5),
    contents,
    st.booleans(),
    st.lists(contents, max_size=2),
    st.sampled_from([None, None, (), TOOLS]),
)


def test_any_history_is_legal_everywhere(server):
    async def play(prompt, script):
        talk = Talk(server, script[0][0], prompt)
        for name, parts, result, is_error, prompts, tools in script:
            talk.change(name)
            if tools is not None:
                talk.change(tools=tools, bound_from=len(talk.request.messages))
            await talk.step(
                *(part for part in parts if talk.request.tools or not isinstance(part, Call)),
                result=result,
                is_error=is_error,
            )
            for content in prompts:
                talk.say(content)
        for name in MODELS.values():
            await resolve_model(name).reply(msgspec.structs.replace(talk.request, kept=Kept()), talk.deltas.append)

    with asyncio.Runner() as runner:

        @settings(max_examples=60, derandomize=True, deadline=None, database=None)
        @given(contents, st.lists(steps, min_size=1, max_size=6))
        def check(prompt, script):
            runner.run(play(prompt, script))

        check()
    assert server.refusals == []


@every_model
@pytest.mark.parametrize("is_error", [False, True])
async def test_attachments_reach_the_model(server, name, is_error):
    talk = Talk(server, name, (m.Text("See"), IMAGE, DOCUMENT))
    await talk.step(Call("look"), Call("look"), result=(IMAGE, DOCUMENT), is_error=is_error)
    await talk.step("Done.")
    assert sum(item.attachments for item in talk.sent.items) == 6
    talk.say((m.Attachment(PNG[:20], "image/png"),))
    with pytest.raises(ModelError, match="Could not process") as caught:
        await talk.step("No.")
    assert caught.value.kind == "rejected"


@pytest.mark.parametrize("name", ["anthropic:strict", "openai:strict"])
async def test_signed_reasoning_returns_to_its_model_alone(server, name):
    talk = Talk(server, name)
    first = await talk.step(Think("a"), Call("look"), Think(""), " ", Think("c"), Call("look"))
    await talk.step("Done.")
    assert talk.thoughts == 3
    places = [talk.sent.raw.index(msgspec.json.encode(p.data)) for p in first.parts if isinstance(p, m.Opaque)]
    assert places == sorted(places)
    for other in (f"{name}-2", "openai-chat:strict"):
        talk.change(other)
        await talk.step("Done.")
        assert talk.thoughts == 0


async def test_thinking_bound_to_another_prefix_is_dropped_and_manual_thinking_rests(server):
    talk = Talk(server, AnthropicModel("strict", settings={"thinking": {"type": "enabled", "budget_tokens": 20_000}}))
    await talk.step(Think(), Call("look"))
    await talk.step(Call("look"))
    assert "thinking" in talk.sent.body
    talk.change(instructions="New.")
    with pytest.raises(ModelError) as caught:
        await talk.model.reply(talk.request, print)
    assert caught.value.kind == "reasoning"
    talk.change(bound_from=len(talk.request.messages))
    await talk.step("Done.")
    assert (talk.thoughts, "thinking" in talk.sent.body) == (0, False)
    talk.say("More")
    await talk.step(Think(), Call("look"))
    await talk.step("Done.")
    assert (talk.thoughts, "thinking" in talk.sent.body) == (1, True)


@pytest.mark.parametrize("lost", [0, 1])
async def test_reasoning_and_item_ids_go_together(server, lost):
    talk = Talk(server, "openai:strict")
    await talk.step(Think(), "Looking", Call("look"))
    whole = talk.request.messages[1]
    talk.request.messages[1] = msgspec.structs.replace(whole, parts=whole.parts[:lost] + whole.parts[lost + 1 :])
    await talk.step("Done.")
    assert talk.sent.body["store"] is False
    assert [item for item in talk.sent.body["input"] if "id" in item] == []


async def test_compatible_servers_get_their_own_reasoning_back(server):
    talk = Talk(server, "openai-chat:deepseek")
    await talk.step(Think("Hm."), Call("look"))
    await talk.step("Done.")
    assert talk.sent.body["messages"][1]["reasoning_content"] == "Hm."
    talk = Talk(server, "openai-chat:gemini")
    reply = await talk.step(Call("look", {"q": "a"}), Call("look", {"q": "b"}))
    await talk.step("Done.")
    assert [json.loads(call.arguments)["q"] for call in reply.parts] == ["a", "b"]
    assert talk.sent.body["messages"][1]["tool_calls"][0]["extra_content"] == reply.parts[0].extra["extra_content"]


async def test_a_paused_turn_goes_back_as_it_is_unless_it_was_abandoned(server):
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
    talk = Talk(server, "anthropic:strict")
    talk.request.messages.append(m.AssistantMessage((m.Text("Searching"), m.Opaque(search)), "anthropic:strict"))
    await talk.model.reply(talk.request, talk.deltas.append)
    assert talk.sent.body["messages"][-1]["content"][-1] == search
    talk.say("Never mind")
    await talk.step("Done.")
    assert b"srvtoolu_1" not in talk.sent.raw


@pytest.mark.parametrize(
    ("name", "tools", "schema", "native"),
    [
        ("anthropic:strict", TOOLS, SCHEMA, True),
        ("anthropic:strict", (), {"type": "object", "additionalProperties": {"type": "integer"}}, False),
        ("openai:gpt-5", TOOLS, SCHEMA, True),
        ("openai:local", TOOLS, SCHEMA, False),
        ("openai-chat:gpt-5", TOOLS, SCHEMA, True),
        ("openai-chat:local", (), SCHEMA, True),
        ("openai-chat:local", TOOLS, SCHEMA, False),
    ],
)
async def test_typed_output(server, name, tools, schema, native):
    talk = Talk(server, name, tools=tools, output_schema=schema)
    await talk.step("{}")
    assert json.loads(talk.sent.system.splitlines()[-1]) == schema
    assert (b'"json_schema"' in talk.sent.raw) == (b'"additionalProperties":false' in talk.sent.raw) == native


async def test_caching_is_on_and_settings_merge(server):
    await Talk(server, "anthropic:strict").step("Hi")
    await Talk(server, "openai:strict", cache_key="k" * 200).step("Hi")
    chosen = {"cache_control": None, "max_tokens": 7, "output_config": {"effort": "low"}, "tools": [{"name": "web"}]}
    await Talk(server, AnthropicModel("strict", settings=chosen), output_schema=SCHEMA).step("Hi")
    default, keyed, merged = (seen.body for seen in server.requests)
    assert default["cache_control"] == {"type": "ephemeral"}
    assert 0 < len(keyed["prompt_cache_key"]) <= 64
    assert ("cache_control" in merged, merged["max_tokens"]) == (False, 7)
    assert (set(merged["output_config"]), server.requests[-1].tools) == ({"effort", "format"}, ["look", "web"])


@every_model
async def test_many_sessions_share_a_model_and_a_cancel_frees_its_connection(server, name):
    model, hang = resolve_model(name), server.inject(Hang())
    stuck = asyncio.create_task(model.reply(Request(messages=[m.UserMessage("Hi")]), len))
    assert await asyncio.to_thread(hang.reached.wait, 60)
    server.script = lambda seen: seen.last.text
    replies = await asyncio.gather(*(model.reply(Request(messages=[m.UserMessage(str(n))]), len) for n in range(20)))
    assert [reply.parts[0].text for reply in replies] == [str(n) for n in range(20)]
    before = server.open_connections
    stuck.cancel()
    with pytest.raises(asyncio.CancelledError):
        await stuck
    hang.release.set()
    await asyncio.to_thread(server.wait_for, lambda: server.open_connections < before)


def test_your_own_client_serves_successive_loops():
    with StrictServer() as server:
        for model in (
            AnthropicModel("strict", client=anthropic.AsyncAnthropic(api_key=KEY, base_url=server.url)),
            OpenAIChatModel("strict", client=openai.AsyncOpenAI(api_key=KEY, base_url=f"{server.url}/v1")),
        ):
            for _ in range(2):
                assert asyncio.run(Talk(server, model).step("Hi")).parts == (m.Text("Hi"),)
                server.wait_for(lambda: server.open_connections == 0)


async def test_your_own_http_client_is_used(server):
    async def note(request):
        paths.append(request.url.path)

    paths = []
    async with openai.AsyncOpenAI(
        http_client=openai.DefaultAsyncHttpxClient(event_hooks={"request": [note]})
    ) as client:
        await Talk(server, OpenAIResponsesModel("strict", client=client)).step("Hi")
    assert paths == ["/v1/responses"]


async def test_a_request_has_the_headers_and_cookies_that_the_sdk_would_send(server, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-1")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Team: refunds\nauthorization: {KEY}")
    prepared = Talk(server, "openai:strict")
    for route in "ab":
        server.inject(Fail(503, headers={"set-cookie": f"route={route}"}))
        with pytest.raises(ModelError):
            await prepared.model.reply(prepared.request, len)
    await prepared.step("Hi")
    await Talk(server, OpenAIResponsesModel("strict", client=openai.AsyncOpenAI())).step("Hi")
    ours, sdks = (seen.headers for seen in server.requests[-2:])
    assert ours == {name: values for name, values in sdks.items() if not name.startswith("x-stainless-")}
    assert [ours[name] for name in ("openai-organization", "x-team", "cookie")] == [["org-1"], ["refunds"], ["route=b"]]


@pytest.mark.slow
def test_sdks_load_late_and_loops_end_quietly(server):
    program = f"""
import asyncio, gc, sys
from outlast.messages import UserMessage
from outlast.models import Request, resolve_model
models = [resolve_model(name) for name in {list(MODELS.values())}]
assert not {{"anthropic", "openai", "httpx2"}} & set(sys.modules)
for model in models * 2:
    asyncio.run(model.reply(Request(messages=[UserMessage("Hi")]), len))
    gc.collect()
"""
    command = [sys.executable, "-W", "always::ResourceWarning", "-c", program]
    done = subprocess.run(command, env=os.environ | server.env(), capture_output=True, text=True)
    assert (done.returncode, done.stderr, len(server.requests)) == (0, "", 6)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: resolve_model("gpt-5"), "'openai:NAME'"),
        (lambda: resolve_model("anthropic:"), "'anthropic:NAME'"),
        (lambda: resolve_model(None), "NoneType"),
        (lambda: resolve_model("openai: x"), "space"),
        (lambda: AnthropicModel("x", settings={"messages": []}), "'messages'"),
        (lambda: AnthropicModel("x", settings={"a": object()}), "JSON"),
        (lambda: AnthropicModel("x", settings={"thinking": True}), "thinking"),
        (lambda: AnthropicModel("x", retries=-1), "retries"),
        (lambda: OpenAIChatModel("x", client=openai.OpenAI(api_key=KEY)), "AsyncOpenAI"),
    ],
)
def test_a_bad_definition_names_its_cause(make, cause):
    with pytest.raises(UsageError, match=cause):
        make()


def test_a_name_may_hold_colons():
    assert resolve_model("openai-chat:llama3:8b").name == "openai-chat:llama3:8b"
