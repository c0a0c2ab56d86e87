"""Native Gemini, through the real SDK, against a server that enforces Google's rules and against recorded traffic."""

import asyncio
import json
import sys
from dataclasses import dataclass
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from outlast import Agent, Attachment, ModelError, UsageError, tool
from outlast.errors import MissingExtra
from outlast.messages import Opaque, Text, ToolCall, UserMessage, text_of
from outlast.models import Request, RequestTooLarge, ToolSpec, google_transport
from outlast.models.google import GoogleModel
from tests.support.recorded import records
from tests.support.strict_gemini import StrictGemini, chunk, decoded, error, history_refusal
from tests.support.strict_server import KEY, PDF, PNG, Answer, Call, Cut, Hang, Raw

NAME, OLD = "gemini-3-strict", "gemini-2.5-strict"
HI = Request(messages=[UserMessage("Hi")])
REFUND = Call("refund", {"order": 7})


@pytest.fixture
def server(monkeypatch):
    with StrictGemini(thinking=True) as server:
        yield server.patch(monkeypatch)


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(paid):
    def refund(order: int) -> str:
        paid.append(order)
        return '{"$ref": "receipt"}'

    return refund


async def ask(request=HI, **options):
    return await GoogleModel(NAME, **options).reply(request, lambda text: None)


@pytest.mark.parametrize("api", ["gemini", "vertex"])
async def test_a_turn_with_parallel_calls_returns_every_signature(server, tmp_path, refund, paid, api):
    server.script = [["Paying.", REFUND, REFUND, Call("refund", {"order": 8}, "own-id")], "Done.", "Bye."]
    model = GoogleModel(NAME, client=server.vertex_client() if api == "vertex" else None)
    session = Agent(model, instructions="Be brief.", tools=[refund]).session(store=tmp_path)
    result = await session.run("Refund")
    assert (result.output, sorted(paid), result.usage.output_tokens) == ("Done.", [7, 8], 20)
    await session.run("Thanks")
    last = server.requests[-1]
    assert (server.refusals, last.protocol, last.system) == ([], api, "Be brief.")
    assert [item.thoughts for item in last.items if item.role == "assistant"] == [1, 1]
    assert last.results[-1].call.id == "own-id"
    signatures = [part.get("thoughtSignature") for turn in last.body["contents"] for part in turn["parts"]]
    assert [len(decoded(signature)) for signature in signatures if signature] == [32, 32]
    assert b"c2tpcF90" not in last.raw  # The placeholder.


def test_one_model_serves_several_event_loops(server, tmp_path):
    agent = Agent(GoogleModel(NAME, retries=0))
    assert [agent.run_sync("Hi", store=tmp_path).output for _ in range(2)] == ["Done.", "Done."]


async def test_a_session_moves_from_the_gemini_api_to_vertex(server, tmp_path, refund, paid):
    server.script = [REFUND, "Done.", "Bye."]
    await Agent(GoogleModel(NAME), tools=[refund]).run("Refund", session="s", store=tmp_path)
    vertex = Agent(GoogleModel(NAME, client=server.vertex_client()), tools=[refund])
    assert ((await vertex.run("Thanks", session="s", store=tmp_path)).output, paid) == ("Bye.", [7])
    assert [refusal[-10:] for refusal in server.refusals] == ["[g-origin]"]


@pytest.mark.parametrize(("name", "nested"), [(NAME, 2), (OLD, 0)])
async def test_files_reach_the_model(server, tmp_path, name, nested):
    def scan():
        return [Attachment(PNG, "image/png"), Attachment(PDF, "application/pdf")]

    server.script = [Call("scan"), "Done."]
    await Agent(GoogleModel(name), tools=[scan]).run(["Look", Attachment(PNG, "image/png")], store=tmp_path)
    last = server.requests[-1]
    assert (server.refusals, sum(item.attachments for item in last.items)) == ([], 3)
    assert last.results[0].attachments == nested


async def test_a_refused_gif_becomes_a_note(server, tmp_path):
    result = await Agent(GoogleModel(NAME)).run(["Look", Attachment(b"GIF89a", "image/gif")], store=tmp_path)
    assert (result.output, len(server.refusals)) == ("Done.", 1)
    assert "GIF image is left out" in server.requests[-1].last.text


class Address(BaseModel):
    city: str


class Verdict(BaseModel):
    kind: Literal["verdict"]
    amount: float = Field(gt=0)
    address: Address = Field(description="Where to")


@pytest.mark.parametrize(("name", "native"), [(NAME, True), (OLD, False)])
async def test_typed_output_beside_tools(server, tmp_path, refund, name, native):
    verdict = Verdict(kind="verdict", amount=3, address=Address(city="Oslo"))
    server.script = [REFUND, verdict.model_dump_json()]
    result = await Agent(GoogleModel(name), tools=[refund], output_type=Verdict).run("Refund", store=tmp_path)
    last = server.requests[-1]
    assert (result.output, server.refusals) == (verdict, [])
    assert ("responseJsonSchema" in last.body["generationConfig"], "amount" in last.system) == (native, True)


@dataclass
class Total:
    sum: int


async def test_a_refused_output_schema_is_left_to_the_instructions(server, tmp_path):
    server.script = ['{"sum": 3}']
    server.inject(error(400, "The specified schema produces a constraint that has too many states for serving."))
    model = GoogleModel(NAME, settings={"generation_config": {"max_output_tokens": 99}})
    assert (await Agent(model, output_type=Total).run("Add", store=tmp_path)).output == Total(3)
    first, second = (seen.body["generationConfig"] for seen in server.requests)
    assert (len(first), second) == (3, {"maxOutputTokens": 99})


async def test_text_before_a_search_is_not_the_answer(server):
    parts = [{"text": "Let me compute."}, {"executableCode": {"code": "1+2"}}, {"text": "3"}]
    usage = {"promptTokenCount": 9, "toolUsePromptTokenCount": 500_000, "candidatesTokenCount": 1}
    server.inject(Raw(chunk(*parts, finish="STOP", usage=usage)))
    reply = await ask()
    assert reply.parts == (Text("Let me compute.", commentary=True), Opaque(parts[1]), Text("3"))
    assert (reply.usage.input_tokens, reply.context_tokens) == (500_009, 10)


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [{"properties": {"id": {"const": 7}}, "required": ["id"]}, {"required": ["title"]}]},
        {"properties": {"page[size]": {"type": "integer", "exclusiveMinimum": 0}, "2nd": {"type": "array"}}},
        {"properties": {"point": {"type": "array", "items": [{"type": "number"}, {"type": "string"}]}}},
        {"properties": {"a": {"$ref": "#/definitions/A", "default": 1}}, "definitions": {"A": {"enum": [1, None]}}},
        {"$schema": "draft-07", "required": ["undeclared"], "patternProperties": {"^x": {"const": True}}},
        {"properties": {"const": {"allOf": [{"$ref": "#/$defs/A"}]}}, "$defs": {"A": {"not": {"type": "null"}}}},
    ],
)
async def test_any_legal_schema_is_accepted(server, schema):
    original = json.dumps(schema)
    await ask(Request(messages=HI.messages, tools=[ToolSpec("find", "", schema)]))
    assert (server.refusals, json.dumps(schema)) == ([], original)


async def test_names_that_gemini_refuses_are_changed_on_the_wire_alone(server, tmp_path):
    class Query(BaseModel):
        size: int = Field(alias="page[size]")

    @tool(name="2fa")
    def second_factor(query: Query) -> int:
        return query.size

    def script(seen):
        return seen.last.text if seen.results else Call(seen.tools[0], {"query": {"page_size": 5}})

    server.script = script
    assert (await Agent(GoogleModel(NAME), tools=[second_factor]).run("Go", store=tmp_path)).output == "5"
    assert server.refusals == []


@pytest.mark.parametrize(
    "fault",
    [
        Cut(),
        Cut(clean=True),
        Answer(REFUND, stop="MALFORMED_FUNCTION_CALL"),
        Answer(REFUND, stop="UNEXPECTED_TOOL_CALL"),
        Raw(chunk({"functionCall": {"name": "refund"}}) + 'data: {"error": {"code": 503, "message": "Busy"}}\n\n'),
        Raw("data: <html>\n\n"),
        Raw('data: {"candidates": 7}\n\n'),
    ],
)
async def test_a_reply_that_does_not_end_well_is_transient(server, fault):
    server.script = [REFUND]
    server.inject(fault)
    with pytest.raises(ModelError) as raised:
        await ask()
    assert (raised.value.kind, len(server.requests)) == ("transient", 1)


@pytest.mark.filterwarnings("ignore:.*is not a valid FinishReason")
@pytest.mark.parametrize("stop", ["truncated", "refused", "A_NEW_REASON"])
async def test_a_cut_off_or_refused_reply_runs_nothing(server, tmp_path, refund, paid, stop):
    server.script = [Answer(REFUND, stop=stop), "Done."]
    result = await Agent(GoogleModel(NAME), tools=[refund]).run("Refund", store=tmp_path)
    assert (result.status, paid, server.refusals) == ("completed" if stop == "truncated" else "stopped", [], [])


async def test_a_long_reply_is_continued_with_its_token_but_not_for_ever(server):
    usage = {"promptTokenCount": 5, "candidatesTokenCount": 2}
    piece = Raw(chunk({"text": "a"}, finish="CONTINUATION", usage=usage, continuationToken="dG9r"))
    server.inject(piece, Raw(chunk({"text": "b"}, finish="STOP", usage=usage)))
    reply = await ask()
    assert (text_of(reply.parts), reply.stop, reply.usage.total_tokens, reply.context_tokens) == ("ab", "end", 14, 9)
    assert [seen.body.get("continuationToken") for seen in server.requests] == [None, "dG9r"]
    server.inject(piece, Raw(chunk({"text": "b"})))
    with pytest.raises(ModelError, match="ended early"):
        await ask()
    server.script = [piece]
    assert (await ask()).stop == "truncated"


@pytest.mark.parametrize(
    ("fault", "kind", "wait"),
    [
        (error(429, "You exceeded your current quota.", {"retryDelay": "17s"}), "transient", 17),
        (error(429, "You exceeded your current quota.", {"quotaId": "RequestsPerDayPerProject"}), "fatal", None),
        (error(503, "The model is overloaded."), "transient", None),
        (error(400, "The input token count (9) exceeds the maximum number of tokens allowed (8)."), "overflow", None),
        (error(400, "Corrupted thought signature."), "reasoning", None),
        (error(403, f"Consumer 'api_key:{KEY}' has been suspended."), "fatal", None),
        (error(404, "models/gemini is not found."), "fatal", None),
        (Answer(stop="MISSING_THOUGHT_SIGNATURE"), "reasoning", None),
    ],
)
async def test_errors_say_what_may_help(server, fault, kind, wait):
    server.inject(fault)
    with pytest.raises(ModelError, match=f"^google:{NAME}: ") as raised:
        await ask()
    assert (raised.value.kind, raised.value.retry_after, len(server.requests)) == (kind, wait, 1)
    assert KEY not in str(raised.value)


async def test_too_many_bytes_are_told_from_too_many_tokens(server):
    server.inject(error(400, "Request payload size exceeds the limit: 20971520 bytes."))
    with pytest.raises(RequestTooLarge):
        await ask()


async def test_a_full_window_is_summarised_without_tool_settings(server, tmp_path, refund):
    server.window, server.script = 4000, ["Noted."]
    model = GoogleModel(NAME, settings={"toolConfig": {"functionCallingConfig": {"mode": "AUTO"}}})
    session = Agent(model, tools=[refund]).session(store=tmp_path)
    for turn in range(7):
        assert (await session.run(f"Part {turn}: " + "x" * 3000)).output == "Noted."
    assert server.overflows and server.refusals == []
    assert any(not seen.tools for seen in server.requests)


async def test_a_silent_or_cancelled_stream_is_closed(server, monkeypatch):
    hang = server.inject(Hang())
    attempt = asyncio.create_task(ask())
    await asyncio.to_thread(hang.reached.wait, 20)
    attempt.cancel()
    await asyncio.to_thread(server.wait_for, lambda: not server.open_connections, 20)
    monkeypatch.setattr(google_transport.GoogleConnection, "idle_seconds", 0.05)
    server.inject(Hang())
    with pytest.raises(ModelError, match="TimeoutError") as raised:
        await ask()
    assert raised.value.kind == "transient"


@pytest.mark.parametrize(("key", "advice"), [("", "set GEMINI_API_KEY"), ("wrong", "API key not valid")])
async def test_a_missing_or_wrong_key_is_named(server, monkeypatch, key, advice):
    monkeypatch.setenv("GOOGLE_API_KEY", key)
    with pytest.raises(ModelError, match=advice) as raised:
        await ask()
    assert raised.value.kind == "fatal"


def test_bad_arguments_are_refused_at_once(monkeypatch):
    for name, options, cause in [
        (NAME, {"client": object()}, "google.genai.Client"),
        (NAME, {"settings": {"contents": []}}, "writes 'contents' itself"),
        (NAME, {"settings": {"temperature": 0}}, "inside the setting 'generationConfig'"),
        ("gemini?key=1", {}, "goes into a URL"),
    ]:
        with pytest.raises(UsageError, match=cause):
            GoogleModel(name, **options)
    monkeypatch.setitem(sys.modules, "google.genai", None)
    with pytest.raises(MissingExtra, match="google"):
        GoogleModel(NAME)


async def test_every_recorded_reply_parses(server):
    """A reply that was recorded whole has the shape of one event, so it is served as a stream of one."""
    model, replies = GoogleModel(NAME), [record for record in records("gemini") if record["status"] == 200]
    assert len(replies) > 200
    for record in replies:
        stream = record.get("stream") or f"data: {json.dumps(record['response'])}\n\n"
        events = [json.loads(line[6:]) for line in stream.split("\n") if line.startswith("data: ")]
        candidates = [candidate for event in events for candidate in event.get("candidates", ())]
        sent = [part for candidate in candidates for part in candidate.get("content", {}).get("parts", ())]
        reason = candidates[-1]["finishReason"] if candidates else "blocked"
        server.inject(Raw(stream))
        deltas = []
        if reason == "UNEXPECTED_TOOL_CALL":
            with pytest.raises(ModelError, match=reason):
                await model.reply(HI, deltas.append)
            continue
        reply = await model.reply(HI, deltas.append)
        calls = [
            (part["functionCall"]["name"], part["functionCall"]["args"] or "{}")
            for part in sent
            if "functionCall" in part
        ]
        text = "".join(part.get("text", "") for part in sent if not part.get("thought"))
        stop = {"STOP": "tool_use" if calls else "end", "MAX_TOKENS": "truncated"}.get(reason, "refused")
        assert (reply.stop, text_of(reply.parts), "".join(deltas)) == (stop, text, text), record["case"]
        assert [(part.name, part.arguments) for part in reply.parts if isinstance(part, ToolCall)] == calls
        assert reply.usage.total_tokens == events[-1]["usageMetadata"].get("totalTokenCount", 0), record["case"]
        kept = [part.data if isinstance(part, Opaque) else part.extra or {} for part in reply.parts]
        assert signatures(kept) == signatures(sent), record["case"]
        assert server_parts(kept) == server_parts(sent), record["case"]


def signatures(parts):
    return [decoded(part["thoughtSignature"]) for part in parts if "thoughtSignature" in part]


def server_parts(parts):
    keys = ("toolCall", "toolResponse", "executableCode", "codeExecutionResult")
    return [part[key] for part in parts for key in keys if key in part]


def test_the_strict_rules_pass_what_google_accepted():
    accepted = [record for record in records("gemini") if record["status"] == 200]
    assert {history_refusal(record["request"]["contents"]) for record in accepted} == {None}


async def test_sources_are_kept_with_the_answer_and_not_sent_back(server, tmp_path):
    first, second = ({"web": {"uri": f"https://example.com/{page}"}} for page in "ab")
    opening = chunk({"text": "It "}, groundingMetadata={"groundingChunks": [first]})
    server.inject(Raw(opening + chunk({"text": "is."}, finish="STOP", groundingMetadata={"groundingChunks": [second]})))
    session = Agent(GoogleModel(NAME)).session(store=tmp_path)
    await session.run("Is it?")
    [reply] = [event async for event in session.events() if event.type == "reply"]
    assert reply.parts == (Text("It is.", {"groundingMetadata": {"groundingChunks": [first, second]}}),)
    await session.run("Sure?")
    assert b"example.com" not in server.requests[-1].raw


def test_arguments_in_pieces_are_refused_since_a_call_would_run_without_them():
    with pytest.raises(UsageError, match="in one piece"):
        GoogleModel(NAME, settings={"tool_config": {"functionCallingConfig": {"streamFunctionCallArguments": True}}})
