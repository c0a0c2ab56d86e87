"""What must hold for any history: recorded ones, and generated ones after damage."""

import copy
import json
import random
import re

import msgspec
import pytest

from outlast.errors import UsageError
from outlast.history import repair
from outlast.history.convert import to_messages
from outlast.messages import AssistantMessage, Call, ToolMessage, UserMessage
from tests.history.test_history import FORMATS, FOUND, REASONING, SEARCH, THINKING, calls, errors, mended, results, says
from tests.support.recorded import records
from tests.support.strict_gemini import history_refusal
from tests.support.strict_server import refusal

KEYS = {"anthropic": "messages", "openai-chat": "messages", "openai-responses": "input", "gemini": "contents"}


def accepted(format):
    """The recorded histories that a provider took, and that came whole."""
    requests = [record["request"] for record in records(format) if record["status"] == 200]
    return [body[KEYS[format]] for body in requests if not body.keys() & {"previous_response_id", "conversation"}]


def generated(format, rng):
    history = []
    for turn in range(rng.randint(1, 3)):
        history += says(format, "user", f"Question {turn}")
        for step in range(rng.randint(0, 3)):
            ids = [f"call_{turn}_{step}_{n}" for n in range(rng.randint(1, 3))]
            reply = calls(format, *ids)
            if format == "anthropic":
                reply[0]["content"][:0] = rng.choice([[], [THINKING], [SEARCH, FOUND]])
            elif format == "openai-responses" and rng.random() < 0.5:
                reply = [
                    REASONING | {"id": f"rs_{ids[0]}"},
                    *(item | {"id": f"fc_{item['call_id']}"} for item in reply),
                ]
            history += reply + results(format, *ids)
        history += says(format, "assistant", f"Answer {turn}")
    return history + says(format, "user", "Thanks")


def damaged(history, rng):
    """Drop, double, reorder and cut messages, and the parts inside them."""
    history = copy.deepcopy(history)
    for _ in range(rng.randint(1, 4)):
        inner = [m[key] for m in history for key in ("content", "parts", "tool_calls") if isinstance(m.get(key), list)]
        items = rng.choice(inner) if inner and rng.random() < 0.4 else history
        if not items:
            continue
        here, there = rng.randrange(len(items)), rng.randrange(len(items))
        match rng.choice(["drop", "double", "repeat", "move", "cut head", "cut tail"]):
            case "drop" if items is not history or len(items) > 1:
                del items[here]
            case "double":
                items.insert(here, copy.deepcopy(items[here]))
            case "repeat":
                items.insert(there, copy.deepcopy(items[here]))
            case "move":
                items.insert(there, items.pop(here))
            case "cut head":
                del items[:here]
            case "cut tail":
                del items[here + 1 :]
    return history


def strict_refusal(history, format):
    return history_refusal(history) if format == "gemini" else refusal(format, {KEYS[format]: history})


def assert_sendable(messages):
    """The promises of `Request.messages`."""
    assert not messages or isinstance(messages[0], UserMessage)
    msgspec.json.encode(messages)  # Refuses a lone surrogate.
    owed, labels = [], []
    for message in messages:
        if isinstance(message, ToolMessage):
            assert (message.label, message.name) == owed.pop(0)
            continue
        assert owed == []
        for part in message.parts if isinstance(message, AssistantMessage) else ():
            if isinstance(part, Call):
                assert re.fullmatch(r"[\w-]{1,40} [\w-]{1,64}", f"{part.label} {part.name}", re.ASCII)
                assert isinstance(part.arguments, dict)
                owed.append((part.label, part.name))
                labels.append(part.label)
    assert owed == []
    assert len(set(labels)) == len(labels)


@pytest.mark.parametrize("format", FORMATS)
def test_what_a_provider_accepted_has_no_error_and_is_unchanged(format):
    histories = accepted(format)
    assert len(histories) > 100
    for history in histories:
        assert errors(history, format) == []
        assert mended(history, format) == history
        assert_sendable(to_messages(history, format))


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_damaged_histories_are_mended(format):
    broken = 0
    for seed in range(500):
        rng = random.Random(seed)
        sound = generated(format, rng)
        assert errors(sound, format) == []
        history = damaged(sound, rng)
        broken += bool(errors(history, format))
        repaired = mended(history, format)
        assert strict_refusal(repaired, format) is None, seed
        words = re.compile(r"paid call_\w+|Question \d|Answer \d")
        assert set(words.findall(str(repaired))) == set(words.findall(str(history))), seed
        assert_sendable(to_messages(history, format))
    assert broken > 250


@pytest.mark.parametrize("format", FORMATS)
def test_damaged_recordings_are_mended(format):
    rng = random.Random(0)
    for history in [history for history in accepted(format) if len(history) > 2] * 3:
        if strict_refusal(history, format):  # Some recordings have had their files cut short.
            continue
        history = damaged(history, rng)
        assert strict_refusal(mended(history, format), format) is None, history
        assert_sendable(to_messages(history, format))


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_damaged_histories_that_reuse_ids_are_mended(format):
    for seed in range(500):
        rng = random.Random(seed)
        text = re.sub(r'"call_\d_\d_(\d)"', rng.choice([r'"c\1"', '"c"', '""']), json.dumps(generated(format, rng)))
        history = damaged(json.loads(text), rng)
        assert strict_refusal(mended(history, format), format) is None, seed
        assert_sendable(to_messages(history, format))


def fields(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from fields(item)


@pytest.mark.parametrize("format", FORMATS)
def test_any_value_in_any_field_is_mended_or_refused(format):
    junk = [None, "", " ", "a b", "\ud800", 7, True, [], {}, [[]], [{}], {"type": []}, "user", "system", "reasoning"]
    refused = 0
    for seed in range(500):
        rng = random.Random(seed)
        history = copy.deepcopy(generated(format, rng))
        for holder, key in rng.sample(list(fields(history)), 2):
            holder[key] = copy.deepcopy(rng.choice(junk))
        try:
            repair(history, format=format)
        except UsageError:
            refused += 1
        else:
            mended(history, format)
            assert_sendable(to_messages(history, format))
    assert 0 < refused < 500
