"""Whatever a model sent, made legal for every provider before it is recorded."""

import json
import math
import re
from collections.abc import Container
from typing import Any

import msgspec

from outlast.core import ids
from outlast.core.text import as_json, clip, describe, scrub
from outlast.errors import ModelError
from outlast.events import Replied
from outlast.messages import NO_USAGE, Call, Opaque, Reply, Stop, Text, ToolCall, Usage

MAX_NESTING = 100
_LABEL = re.compile(r"[A-Za-z0-9_-]{1,40}")
_TRUNCATED = "The reply reached the output limit and was cut off, so this call was not run. Send it again, shorter."
# A model of the user's own may pass on its provider's word, so the common ones are understood.
_STOPS: dict[str, Stop] = {
    **dict.fromkeys(("end", "stop", "end_turn", "stop_sequence", "completed"), "end"),
    **dict.fromkeys(("tool_use", "tool_calls", "function_call"), "tool_use"),
    **dict.fromkeys(("truncated", "length", "max_tokens"), "truncated"),
    **dict.fromkeys(("pause", "pause_turn"), "pause"),
    "refused": "refused",
}


def checked(reply: Any, model: str) -> Reply:
    """The reply with each field of its declared type, so that it reads back from a journal as it was written.

    An unknown stop reason counts as a refusal, which runs nothing. What cannot be mended raises `ModelError`.
    """
    try:
        if not isinstance(reply, Reply):
            raise TypeError(f"it is a {type(reply).__name__}, not a Reply")
        word = (reply.stop if isinstance(reply.stop, str) else repr(reply.stop)).lower()
        stop = _STOPS.get(word, "refused")
        detail = reply.detail if word in _STOPS else reply.detail or word
        return Reply(
            tuple(map(_checked_part, [reply.parts] if isinstance(reply.parts, str) else reply.parts)),
            stop,
            checked_usage(reply.usage),
            None if detail is None else _plain(str(detail)),
            None if reply.context_tokens is None else _count(reply.context_tokens),
            model if reply.model is None else _plain(reply.model),
        )
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise ModelError(f"{model} gave a reply that cannot be recorded ({describe(error)}).") from error


def checked_usage(usage: Any) -> Usage:
    if usage is None or usage is NO_USAGE:
        return NO_USAGE
    if type(usage) is not Usage:
        raise TypeError(f"its usage is a {type(usage).__name__}, not a Usage")
    a, b, c, d = usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens
    e = usage.cache_write_1h_tokens
    are_ints = type(a) is type(b) is type(c) is type(d) is type(e) is int
    if usage.dollars is None and are_ints and 0 <= a | b | c | d < 2**63 and 0 <= e <= d:
        return usage
    dollars = None if usage.dollars is None else float(usage.dollars)
    if dollars is not None and not 0 <= dollars < 2**63:
        raise ValueError(f"{dollars} is not an amount of dollars")
    return Usage(_count(a), _count(b), _count(c), _count(d), dollars, min(_count(e), _count(d)))


def _count(tokens: Any) -> int:
    if not -math.inf < (number := float(str(tokens or 0))) < 2**63:
        raise ValueError(f"{number} is not a count of tokens")
    return max(round(number), 0)  # Some servers send -1 or null for a count that they do not know.


def _checked_part(part: Any) -> Text | ToolCall | Opaque:
    if type(part) is ToolCall and part.extra is None:
        return part
    if isinstance(part, ToolCall | Call):
        label = part.label if isinstance(part, Call) else part.id
        return ToolCall(label, part.name, part.arguments, None if part.extra is None else _json_object(part.extra))
    if isinstance(part, Text):
        text = "" if part.text is None else _plain(part.text)
        return Text(text, None if part.extra is None else _json_object(part.extra), bool(part.commentary))
    if isinstance(part, Opaque):
        return Opaque(_json_object(part.data))
    if isinstance(part, str):
        return Text(_plain(part))
    raise TypeError(f"a part is a {type(part).__name__}, not a Text, a ToolCall or an Opaque")


def _plain(text: Any) -> str:
    if not isinstance(text, str):
        raise TypeError(f"a {type(text).__name__} stands where a string belongs")
    return str.__str__(text)  # A subclass of str could not be encoded.


def _json_object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise TypeError(f"a {type(value).__name__} stands where a dict belongs")
    _check(value, MAX_NESTING)
    try:
        encoded: bytes | str = msgspec.json.encode(value)
    except UnicodeEncodeError:  # Lone surrogates are rare, and looking for them first would cost more.
        encoded = as_json(value)
    copy: dict[str, Any] = msgspec.json.decode(encoded)
    return copy


def record_of(reply: Reply, *, nonce: str, seq: int, taken: Container[str], as_of: int) -> Replied:
    """The event for a checked reply. `taken` holds the labels that the history already uses."""
    if reply.stop == "refused":
        return Replied((), reply.stop, reply.usage, detail=reply.detail, context_tokens=reply.context_tokens)
    parts: list[Text | Call | Opaque] = []
    labels: set[str] = set()
    seen: set[tuple[str, str, bytes, str | None]] = set()
    for index, part in enumerate(reply.parts):
        if not isinstance(part, ToolCall):
            parts.append(part)
            continue
        label, name = str(part.id), str(part.name or "")
        arguments, fault = _arguments(part.arguments)
        if len(reply.parts) > 1:  # Some servers send one call twice.
            alike = (label, name, msgspec.json.encode(arguments, order="sorted"), fault)
            if alike in seen:
                continue
            seen.add(alike)
        if not ids.NAME.fullmatch(name):
            # The fault stops a mended name from reaching a real tool that happens to bear it.
            fault = f"There is no tool named {clip(name, 100)!r}, so nothing was run."
            name = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64] or "unnamed"
        minted = ids.call_id(nonce, seq, index, (name, arguments))
        if not _LABEL.fullmatch(label) or label in taken or label in labels:
            label = f"call_{minted}"
        labels.add(label)
        parts.append(
            Call(minted, label, name, arguments, _TRUNCATED if reply.stop == "truncated" else fault, part.extra)
        )
    stop = "end" if labels and reply.stop == "tool_use" else reply.stop
    if stop == "end" and not labels and _is_only_commentary(parts):
        stop = "pause"  # The model has said what it will do, and has not answered yet.
    return Replied(tuple(parts), stop, reply.usage, as_of, context_tokens=reply.context_tokens)


def _is_only_commentary(parts: list[Text | Call | Opaque]) -> bool:
    return {part.commentary for part in parts if isinstance(part, Text) and part.text.strip()} == {True}


def _arguments(raw: Any) -> tuple[dict[str, Any], str | None]:
    try:
        value = json.loads(raw.strip() or "{}") if isinstance(raw, str) else raw
        if value is None:
            return {}, None
        if not isinstance(value, dict):
            raise ValueError("they are not a JSON object")
        return _json_object(value), None
    except (ValueError, TypeError, RecursionError, msgspec.MsgspecError) as error:
        sent = f" You sent: {scrub(clip(raw, 300))}" if isinstance(raw, str) else ""
        return {}, f"The arguments are invalid ({error}), so the call was not run.{sent}"


def _check(value: Any, levels: int) -> None:
    if isinstance(value, float) and value - value != 0:
        raise ValueError(f"{value} is not a JSON number")
    if isinstance(value, (dict, list, tuple)):
        if not levels:
            raise ValueError(f"they nest deeper than {MAX_NESTING} levels")
        for item in value.values() if isinstance(value, dict) else value:
            if not isinstance(item, (str, int)):
                _check(item, levels - 1)
