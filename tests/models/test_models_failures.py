"""How replies end: stop reasons, broken streams and error statuses."""

import json
import traceback

import pytest

from outlast.errors import ModelError
from outlast.messages import Text, UserMessage
from outlast.models import Request, resolve_model
from tests.support.strict_server import KEY, MODELS, Answer, Call, Cut, Fail, Raw, StrictServer

ANTHROPIC, RESPONSES, CHAT = MODELS.values()
every_model = pytest.mark.parametrize("name", MODELS.values())


@pytest.fixture
def server(monkeypatch):
    with StrictServer([["Looking", Call("look", {"q": "a"})]]) as strict:
        yield strict.patch(monkeypatch)


async def ask(model, **fields):
    return await resolve_model(model).reply(Request(messages=[UserMessage("Hi")], **fields), len)


async def failure(model, **fields):
    with pytest.raises(ModelError) as caught:
        await ask(model, **fields)
    return caught.value


@every_model
@pytest.mark.parametrize("clean", [False, True])
async def test_a_stream_cut_anywhere_is_transient(server, name, clean):
    # A Chat stream that ends cleanly after its finish reason is whole.
    for after in (*range(6), -3) if name == CHAT and clean else (*range(7), -2, -1):
        server.inject(Cut(after=after, clean=clean))
        assert (await failure(name)).kind == "transient"
    assert (await ask(name)).stop == "tool_use"


@every_model
@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (Cut(error="overloaded_error"), "transient"),
        (Cut(error="insufficient_quota"), "fatal"),
        (Cut(error="context_length_exceeded"), "overflow"),
        (Cut(error="invalid_request_error"), "rejected"),
        (Raw("data: {broken\n\n"), "transient"),
        (Raw("data: []\n\n"), "transient"),
        (Raw("<html></html>"), "transient"),
    ],
)
async def test_trouble_inside_a_stream(server, name, fault, kind):
    server.inject(fault)
    assert (await failure(name)).kind == kind


STATUSES = [
    *((Fail(status), "transient") for status in (408, 409, 429, 500, 529)),
    (Fail(502, body="<html>Bad gateway</html>"), "transient"),
    (Fail(400, code="tool_use_failed"), "transient"),
    (Fail(400, headers={"x-should-retry": "true"}), "transient"),
    (Fail(500, headers={"x-should-retry": "false"}), "fatal"),
    *((Fail(status), "fatal") for status in (401, 402, 403, 404)),
    (Fail(429, code="insufficient_quota"), "fatal"),
    (Fail(429, body={"error": {"details": {"error_code": "enforced_spend_limit_reached"}}}), "fatal"),
    (Fail(400, code="model_not_found"), "fatal"),
    (Fail(400, "prompt is too long: 9 tokens > 8 maximum"), "overflow"),
    (Fail(400, code="context_length_exceeded"), "overflow"),
    (Fail(400, code="exceed_context_size_error"), "overflow"),
    (Fail(400, body={"object": "error", "message": "This model's maximum context length is 8 tokens."}), "overflow"),
    (Fail(400, body=[{"error": {"message": "The input token count (9) exceeds the maximum"}}]), "overflow"),
    (Fail(500, "the input length exceeds the context length"), "overflow"),
    (Fail(400, "messages.1.content.0: Invalid `signature` in `thinking` block"), "reasoning"),
    (Fail(400, code="invalid_encrypted_content"), "reasoning"),
    (Fail(404, "Item with id 'rs_1' not found."), "reasoning"),
    *((Fail(status), "rejected") for status in (400, 422)),
    (Fail(413), "overflow"),
]


@every_model
async def test_each_status_has_its_kind_after_one_attempt(server, name):
    for fault, kind in STATUSES:
        server.inject(fault)
        assert (await failure(name)).kind == kind, fault
    assert len(server.requests) == len(STATUSES)


@every_model
async def test_a_full_window_overflows(server, name):
    server.window = 5
    assert (await failure(name)).kind == "overflow"


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "3"}, 3),
        ({"retry-after-ms": "250", "retry-after": "1"}, 0.25),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        ({"retry-after": "nan"}, None),
        ({}, None),
    ],
)
async def test_retry_after(server, headers, seconds):
    server.inject(Fail(429, headers=headers))
    assert (await failure(CHAT)).retry_after == seconds


@pytest.mark.parametrize(
    ("name", "word", "outcome"),
    [
        (ANTHROPIC, "stop_sequence", "end"),
        (ANTHROPIC, "pause_turn", "pause"),
        (ANTHROPIC, "compaction", "pause"),
        (ANTHROPIC, "model_context_window_exceeded", "overflow"),
        (ANTHROPIC, "schema_enforcement_failed", "transient"),
        (CHAT, "function_call", "tool_use"),
        (CHAT, "insufficient_system_resource", "transient"),
        (CHAT, "error", "transient"),
        (RESPONSES, "max_messages", "truncated"),
        (RESPONSES, "reasoning_deadline_exceeded", "truncated"),
        (RESPONSES, "steered", "pause"),
    ],
)
async def test_stop_reasons(server, name, word, outcome):
    server.inject(Answer("Text", stop=word))
    try:
        assert (await ask(name)).stop == outcome
    except ModelError as error:
        assert error.kind == outcome


@every_model
async def test_a_truncated_call_stays_broken_and_a_refused_one_is_dropped(server, name):
    server.inject(Answer(Call("look", '{"q": "a'), stop="truncated"))
    reply = await ask(name)
    assert (reply.stop, reply.parts[0].arguments) == ("truncated", '{"q": "a')
    for word, details in (("refused", ("refusal", "content_filter")), ("new_word", ("new_word",))):
        server.inject(Answer(Call("look"), stop=word))
        reply = await ask(name)
        assert (reply.stop, reply.parts, reply.detail in details) == ("refused", (), True)


@pytest.mark.parametrize(("code", "kind"), [("server_error", "transient"), ("invalid_image", "rejected")])
async def test_a_failed_response(server, code, kind):
    event = {"type": "response.failed", "response": {"status": "failed", "error": {"code": code, "message": "No."}}}
    server.inject(Raw(f"data: {json.dumps(event)}\n\n"))
    assert (await failure(RESPONSES)).kind == kind


async def test_a_stream_may_have_crlf_comments_split_bytes_and_half_an_emoji(server):
    event = '{"choices": [{"delta": {"content": "é\u2028\\ud83d"},\r\ndata: "finish_reason": "stop"}]}'
    server.inject(Raw(f": ping\r\n\r\ndata:{event}\r\n\r\ndata: [DONE]", chunk=1))
    assert (await ask(CHAT)).parts == (Text("é\u2028\ud83d"),)


@pytest.mark.parametrize(
    ("name", "field"),
    [(ANTHROPIC, "cache_control"), (CHAT, "stream_options"), (RESPONSES, "prompt_cache_key"), (RESPONSES, "include")],
)
async def test_an_optional_field_that_a_server_refuses_is_left_out(server, name, field):
    model = resolve_model(name)
    server.script = lambda seen: Fail(400, f"Unknown parameter: '{field}'.") if field in seen.body else "Hi"
    error = await failure(model, cache_key="s")
    assert (error.kind, error.retry_after) == ("transient", 0)
    assert (await ask(model, cache_key="s")).stop == "end"


@every_model
async def test_a_missing_key_names_its_variable(server, monkeypatch, tmp_path, name):
    variable = "ANTHROPIC_API_KEY" if name == ANTHROPIC else "OPENAI_API_KEY"
    monkeypatch.setenv("HOME", str(tmp_path))
    for unset in (variable, "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.delenv(unset, raising=False)
    error = await failure(name)
    assert (str(error), error.kind) == (f"{name} needs an API key: set {variable}.", "fatal")


@every_model
@pytest.mark.parametrize("key", [KEY, "wrong-hunter2", "hunter2\nx", "hunter2\n", "hunter2é"])
async def test_no_error_holds_the_key(server, monkeypatch, name, key):
    for variable in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.setenv(variable, key)
    server.inject(Fail(403, f"The key {KEY} has no access."))
    error = await failure(name)
    text = "".join(traceback.format_exception(error))
    assert (error.kind, "hunter2" in text, KEY in text) == ("fatal", False, False)


@every_model
async def test_a_dropped_connection_is_transient(server, name):
    def drop(seen):
        raise ConnectionError

    server.script = drop
    error = await failure(name)
    assert (error.kind, "127.0.0.1" in str(error)) == ("transient", True)


async def test_a_wrong_base_url_shows_where_it_led(server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", f"{server.url}/v1")
    error = await failure(ANTHROPIC)
    assert error.kind == "fatal" and "base URL, which led to /v1/v1/messages" in str(error)
