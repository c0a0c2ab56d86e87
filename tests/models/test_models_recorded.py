"""Real traffic: the adapters parse every stream, and the strict rules pass what providers accepted."""

import json

import pytest

from outlast.errors import ModelError
from outlast.messages import Opaque, ToolCall, UserMessage, text_of
from outlast.models import Request, resolve_model
from tests.support.recorded import records
from tests.support.strict_server import MODELS, PROTOCOLS, Raw, StrictServer, refusal


def values(node, key):
    """Every value under this key, at any depth."""
    if isinstance(node, dict):
        return [node[key]] if node.get(key) else values(list(node.values()), key)
    return [found for child in node for found in values(child, key)] if isinstance(node, list) else []


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_every_recorded_stream_parses(monkeypatch, protocol):
    streams = [record for record in records(protocol) if "stream" in record]
    assert streams
    model = resolve_model(MODELS[protocol])
    with StrictServer() as server:
        server.patch(monkeypatch)
        for record in streams:
            events = [json.loads(line[6:]) for line in record["stream"].split("\n") if line.startswith("data: {")]
            server.inject(Raw(record["stream"], chunk=997))
            deltas = []
            attempt = model.reply(Request(messages=[UserMessage("Hi")]), deltas.append)
            if any(event.get("error") for event in events):
                with pytest.raises(ModelError):
                    await attempt
                continue
            reply = await attempt
            calls = [part for part in reply.parts if isinstance(part, ToolCall)]
            assert reply.parts and reply.stop == ("tool_use" if calls else "end"), record["case"]
            assert text_of(reply.parts) == "".join(deltas), record["case"]
            assert all(call.id and call.name and isinstance(json.loads(call.arguments), dict) for call in calls)
            assert bool(reply.usage.output_tokens) == bool(values(events, "usage")), record["case"]
            kept = [part.data for part in reply.parts if isinstance(part, Opaque)]
            assert values(kept, "signature") == values(events, "signature")
            ended = [event for event in events if event.get("type") == "response.output_item.done"]
            blocks = values(events, "content_block")
            assert values(kept, "encrypted_content") == values(ended + blocks, "encrypted_content")


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_strict_rules_pass_accepted_requests(protocol):
    whole = [
        record
        for record in records(protocol)
        if record["status"] == 200 and not any(map(record["request"].get, ("previous_response_id", "conversation")))
    ]
    verdicts = [(record["case"], refusal(protocol, record["request"])) for record in whole]
    assert whole and [verdict for verdict in verdicts if verdict[1]] == []


USER = {"role": "user", "content": "Hi"}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "t", "input": {}}]}
RESULT = {"type": "tool_result", "tool_use_id": "a"}
THOUGHT = {"type": "thinking", "thinking": "", "signature": "s"}
CHAT_CALL = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "t", "arguments": "{}"}}]}


@pytest.mark.parametrize(
    ("protocol", "history", "rule"),
    [
        ("anthropic", [USER, USE, USER], "a-answered"),
        ("anthropic", [{"role": "user", "content": [RESULT]}], "a-orphan"),
        ("anthropic", [USER, USE, USER, {"role": "user", "content": [RESULT]}], "a-results-first"),
        ("anthropic", [USER, USE, {"role": "user", "content": [RESULT | {"is_error": True}]}], "a-error-result"),
        ("anthropic", [{"role": "user", "content": " "}], "a-blank"),
        ("anthropic", [{"role": "user", "content": "\ud83d"}], "surrogate"),
        ("anthropic", [USER, {"role": "assistant", "content": [THOUGHT]}, USER], "a-think-last"),
        ("openai-chat", [USER, CHAT_CALL, USER], "c-answered"),
        ("openai-chat", [USER, {"role": "tool", "tool_call_id": "a", "content": ""}], "c-orphan"),
        ("openai-chat", [USER, {"role": "assistant"}], "c-empty"),
        ("openai-responses", [{"type": "function_call", "call_id": "a", "name": "t", "arguments": ""}], "r-answered"),
        ("openai-responses", [{"type": "function_call_output", "call_id": "a", "output": ""}], "r-orphan"),
        ("openai-responses", [{"type": "reasoning", "id": "rs_1"}, USER], "r-reason-next"),
    ],
)
def test_the_strict_rules_refuse_broken_histories(protocol, history, rule):
    assert refusal(protocol, {"messages": history, "input": history}).endswith(f"[{rule}]")
