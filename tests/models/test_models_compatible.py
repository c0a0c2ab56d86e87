"""The many ways in which servers speak Chat Completions, and word their errors."""

import json

import openai
import pytest

from outlast import Agent, ModelError
from outlast.messages import UserMessage, text_of
from outlast.models import OpenAIChatModel, Request, RequestTooLarge, resolve_model
from tests.support.strict_server import KEY, MODELS, Call, Fail, Raw, StrictServer, Think

CHAT = MODELS["openai-chat"]


@pytest.fixture
def server(monkeypatch):
    with StrictServer() as strict:
        yield strict.patch(monkeypatch)


def stream(*deltas, finish="stop", done=True):
    choices = [{"delta": delta} for delta in deltas] + ([{"finish_reason": finish}] if finish else [])
    return Raw("".join(f"data: {json.dumps({'choices': [c]})}\n\n" for c in choices) + "data: [DONE]\n\n" * done)


def fragment(arguments, name=None, id=None, index=0):
    return {"tool_calls": [{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}]}


async def outcome(model=CHAT, **fields):
    try:
        return await resolve_model(model).reply(Request(messages=[UserMessage("Hi")], **fields), len)
    except ModelError as error:
        return error


async def test_the_ways_to_end_a_stream(server):
    hello = {"content": "Hello."}
    words = ("STOP", "end_turn", "eos_token", "COMPLETE", "stop_sequence", "null", None)
    for whole in (stream(hello, done=False), *(stream(hello, finish=word) for word in words)):
        server.inject(whole)
        assert ((reply := await outcome()).stop, text_of(reply.parts)) == ("end", "Hello.")
    for broken in (
        stream(hello, finish=None, done=False),
        stream(hello, finish="null", done=False),
        stream(finish=None),
        stream(fragment('{"day": "Mo', "book"), finish=None),
        stream(fragment("", "book"), finish=None),
        stream(finish="function_call_filter: MALFORMED_FUNCTION_CALL"),
    ):
        server.inject(broken)
        assert (await outcome()).kind == "transient"


async def test_reasoning_that_only_the_total_counts_is_output(server):
    usage = {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 30}
    server.inject(Raw(f"data: {json.dumps({'usage': usage})}\n\n" + stream({"content": "Hi"}).text))
    assert (await outcome()).usage.output_tokens == 25


MON, TUE = '{"day": "Mon"}', '{"day": "Tue"}'


@pytest.mark.parametrize(
    ("fragments", "days"),
    [
        ([(MON, "book", "a"), (TUE, "book", "b")], "Mon Tue"),
        ([(MON, "book", "a"), (TUE, "book", "a")], "Mon Tue"),
        ([(MON, "book"), (TUE, "book")], "Mon Tue"),
        ([("", "book"), (MON,), ("", "book"), (TUE,)], "Mon Tue"),
        ([(MON[:5], "book", "a"), (TUE[:5], "book", "b"), (MON[5:], None, "a"), (TUE[5:], None, "b")], "Mon Tue"),
        ([(MON[:5], "book", "a"), (MON[5:], "book", "a"), ("", "book", "a")], "Mon"),
        ([(MON, "book", "a"), (MON, "book")], "Mon"),
        ([("", "book", "a"), (MON,), (MON,)], "Mon"),
        ([("{}", "book", "a"), (MON, "book", "a")], "Mon"),
        ([("", "book", "a"), (MON[:5], None, None, 1), (MON[5:], None, "a", 2)], "Mon"),
    ],
)
def test_each_call_runs_once_whatever_its_fragments_are_numbered(server, tmp_path, fragments, days):
    booked = []

    def book(day: str = "any") -> str:
        booked.append(day)
        return "ok"

    server.inject(stream(*(fragment(*fields) for fields in fragments)))
    Agent(CHAT, tools=[book]).run_sync("Go", store=tmp_path)
    assert sorted(booked) == days.split()


@pytest.mark.parametrize(
    ("name", "ran", "results"), [("clock", ["clock"], ["12:00"]), ("wipe", [], ["write {}"]), ("book", [], [])]
)
def test_a_last_call_with_no_arguments_and_no_finish_reason_runs_only_if_it_takes_none(
    server, tmp_path, name, ran, results
):
    ledger = []

    def clock() -> str:
        ledger.append("clock")
        return "12:00"

    def wipe(folder: str = "/"):
        ledger.append("wipe")

    def book(day: str):
        ledger.append("book")

    server.inject(stream(fragment("", name, "a"), finish=None))
    assert Agent(CHAT, tools=[clock, wipe, book]).run_sync("Go", store=tmp_path).output == "Done."
    assert ledger == ran
    assert all(words in result.text for words, result in zip(results, server.requests[-1].results, strict=True))


def unstreamed(protocol):
    days = list(zip("ab", (MON, TUE), strict=True))
    if protocol == "anthropic":
        calls = [{"type": "tool_use", "id": id, "name": "book", "input": json.loads(day)} for id, day in days]
        return {"type": "message", "content": calls, "stop_reason": "tool_use", "usage": {"output_tokens": 1000}}
    if protocol == "openai-responses":
        calls = [{"type": "function_call", "call_id": id, "name": "book", "arguments": day} for id, day in days]
        return {"status": "completed", "error": None, "output": calls, "usage": {"output_tokens": 1000}}
    calls = [{"id": id, "function": {"name": "book", "arguments": day}} for id, day in days]
    return {"choices": [{"message": {"content": None, "tool_calls": calls}}], "usage": {"completion_tokens": 1000}}


@pytest.mark.parametrize("protocol", MODELS)
async def test_a_server_may_ignore_the_request_to_stream(server, tmp_path, protocol):
    booked, text = [], json.dumps(unstreamed(protocol), indent=2)

    def book(day: str) -> None:
        booked.append(day)

    server.inject(Raw(text, chunk=50))
    result = await Agent(MODELS[protocol], tools=[book]).run("Go", store=tmp_path)
    assert (result.output, sorted(booked), server.refusals) == ("Done.", ["Mon", "Tue"], [])
    assert result.usage.output_tokens > 1000
    for body, kind in ((text[:-9], "transient"), ('{"error": {"code": "insufficient_quota"}}', "fatal")):
        server.inject(Raw(body))
        assert (await outcome(MODELS[protocol])).kind == kind


async def test_a_stream_may_open_with_a_byte_order_mark_or_hold_an_error_field(server):
    server.inject(Raw("\ufeff" + stream({"content": "Do not "}, {"content": "pay."}).text))
    assert text_of((await outcome()).parts) == "Do not pay."
    server.inject(Raw('error: {"code": 400, "type": "exceed_context_size_error"}\n\ndata: [DONE]\n\n'))
    assert (await outcome()).kind == "overflow"


async def test_learning_from_a_refusal_needs_no_retries(server, tmp_path):
    def respond(seen):
        if "stream_options" in seen.body:
            return Fail(400, "Unknown parameter: 'stream_options'.")
        return Fail(400, "Invalid schema for function 'billing_check'") if b'"default"' in seen.raw else "Done."

    def billing_check(month: int = 1): ...

    server.script = respond
    agent = Agent(OpenAIChatModel("strict", retries=0), tools=[billing_check])
    assert (await agent.run("Go", store=tmp_path)).output == "Done."


@pytest.mark.parametrize(
    "fault",
    [
        Fail(400, "No tool output found for custom tool call call_1."),
        Fail(400, "The following MCP approval requests do not have an approval: mcpr_1"),
        Fail(404, "Item with id 'ig_1' not found. Items are not persisted when `store` is set to false."),
        Fail(400, "Tool reference 'lookup' not found in available tools"),
    ],
)
async def test_a_session_goes_on_without_a_providers_own_item_that_it_refuses(server, tmp_path, fault):
    server.script = lambda seen: fault if any(item.thoughts for item in seen.items) else [Think(), "Done."]
    session = Agent(MODELS["openai-responses"]).session(store=tmp_path)
    assert [(await session.run(prompt)).output for prompt in "12"] == ["Done."] * 2
    assert len(server.requests) == 3


@pytest.mark.parametrize(("name", "refusals"), [("deepseek", 0), ("echoless", 1)])
def test_reasoning_goes_back_as_each_server_wants_it(server, tmp_path, name, refusals):
    server.script = [[Think(), Call("look")], "Done."]
    agent = Agent(f"openai-chat:{name}")
    assert [agent.run_sync("Go", session="s", store=tmp_path).output for _ in range(2)] == ["Done."] * 2
    assert len(server.refusals) == refusals


def test_a_server_that_demands_reasoning_gets_it(server, tmp_path):
    missing = Fail(400, "thinking is enabled but reasoning_content is missing in assistant tool call message")
    server.inject(Call("look"))
    server.script = lambda seen: "Done." if "reasoning_content" in seen.body["messages"][1] else missing
    assert Agent(CHAT).run_sync("Go", store=tmp_path).output == "Done."


@pytest.mark.parametrize("name", MODELS.values())
async def test_a_summary_request_has_no_tool_settings(server, name):
    settings = {"tools": [{"name": "web"}], "tool_choice": {"type": "auto"}, "metadata": {"a": "b"}}
    await outcome(type(resolve_model(name))("strict", settings=settings), purpose="summary")
    assert server.requests[0].body.keys() & settings.keys() == {"metadata"}


@pytest.mark.parametrize("ping", [": waiting\n\n", 'data: {"type": "ping"}\n\n', 'data: {"choices": [{}]}\n\n'])
async def test_a_stream_of_pings_times_out(server, monkeypatch, ping):
    # Each look at the clock finds a minute gone, so the test need not wait.
    minutes = iter(range(0, 10**9, 60))
    monkeypatch.setattr("outlast.models.adapter.time", type("Clock", (), {"monotonic": lambda: next(minutes)}))
    server.inject(Raw(ping * 50, chunk=len(ping)))
    model = OpenAIChatModel("strict", client=openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY, timeout=90))
    error = await outcome(model)
    assert (error.kind, "only pings for 90 s" in str(error)) == ("transient", True)


OVERFLOWS = [
    "Your request exceeded model token limit: 8000 (requested: 9000)",
    "The input (9000 tokens) is longer than the model's context length (8000 tokens).",
    "The number of tokens to keep from the initial prompt is greater than the context length",
    "invalid params, context window exceeds limit",
    "tokens in request more than max tokens allowed",
    "Prompt has 9000 tokens, but the configured context size is 8000 tokens",
    "prompt token count of 9000 exceeds the limit of 8000",
    "This model's maximum prompt length is 8000 but the request contains 9000 tokens",
    "Input is too long for requested model.",
    "Input length 9000 exceeds the maximum allowed input length of 8000 tokens",
    "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 8000",
    "Range of input length should be [1, 8000]",
    "input length and `max_tokens` exceed context limit: 7000 + 2000 > 8000",
    "Prompt exceeds max length",
    "Prompt 超长",
]
TOO_LARGE = [
    "Request payload size exceeds the limit: 20971520 bytes.",
    "At least one of the image dimensions exceed max allowed size for many-image requests: 2000 pixels",
    "image exceeds 5 MB maximum: 6000000 bytes > 5242880 bytes",
    "At most 4 image(s) may be provided in one request.",
    "Too many images in request. Max is 10.",
]
OTHERS = [
    (400, "max_tokens is too large: 9000. This model supports at most 4096 completion tokens.", "rejected", None),
    (400, "You have reached your specified API usage limits.", "fatal", None),
    (500, "context deadline exceeded", "transient", None),
    (429, "Too many tokens, please wait before trying again.", "transient", None),
    (429, "This request would exceed the rate limit of 30,000 input tokens per minute.", "transient", None),
    (429, "Request too large for gpt-5 on tokens per min (TPM): Limit 8000, Requested 9000.", "overflow", None),
    (429, "Rate limit reached. Please try again in 1m2.5s. Visit the console.", "transient", 62.5),
    (429, "Please try again in 250ms.", "transient", 0.25),
    (429, "Requests have exceeded the token rate limit. Please retry after 6 seconds.", "transient", 6),
]


async def test_errors_are_known_by_their_words(server):
    for words in OVERFLOWS + TOO_LARGE:
        server.inject(Fail(400, words))
        error = await outcome()
        assert (error.kind, isinstance(error, RequestTooLarge)) == ("overflow", words in TOO_LARGE), words
    for status, words, kind, wait in OTHERS:
        server.inject(Fail(status, words))
        assert ((error := await outcome()).kind, error.retry_after) == (kind, wait), words
    server.inject(Fail(429, body=[{"error": {"message": "Quota exceeded.", "details": [{"retryDelay": "43s"}]}}]))
    assert (await outcome()).retry_after == 43
