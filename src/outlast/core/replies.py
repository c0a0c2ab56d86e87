"""Whatever a model sent, made legal for every provider before it is recorded."""

import json
import re
from collections.abc import Container
from typing import Any

import msgspec

from outlast.core import ids
from outlast.core.text import as_json, clip, scrub
from outlast.events import Replied
from outlast.messages import Call, Opaque, Reply, Text, ToolCall

MAX_NESTING = 100
_LABEL = re.compile(r"[A-Za-z0-9_-]{1,40}")
_TRUNCATED = "The reply reached the output limit and was cut off, so this call was not run. Send it again, shorter."


def record_of(reply: Reply, *, nonce: str, seq: int, taken: Container[str], as_of: int) -> Replied:
    """The event for a reply. `taken` holds the labels that the history already uses."""
    if reply.stop == "refused":
        return Replied((), reply.stop, reply.usage, detail=reply.detail)
    parts: list[Text | Call | Opaque] = []
    labels: set[str] = set()
    seen: set[tuple[str, str, bytes, str | None]] = set()
    for index, part in enumerate(reply.parts):
        if not isinstance(part, ToolCall):
            parts.append(part)
            continue
        label, name = str(part.id), str(part.name or "")
        arguments, fault = _arguments(part.arguments)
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
    return Replied(tuple(parts), stop, reply.usage, as_of)


def _arguments(raw: Any) -> tuple[dict[str, Any], str | None]:
    try:
        value = json.loads(raw.strip() or "{}") if isinstance(raw, str) else raw
        if value is None:
            return {}, None
        if not isinstance(value, dict):
            raise ValueError("they are not a JSON object")
        _check(value, MAX_NESTING)
        return msgspec.json.decode(as_json(value)), None
    except (ValueError, TypeError, RecursionError) as error:
        sent = f" You sent: {scrub(clip(raw, 300))}" if isinstance(raw, str) else ""
        return {}, f"The arguments are invalid ({error}), so the call was not run.{sent}"


def _check(value: Any, levels: int) -> None:
    if isinstance(value, float) and value - value != 0:
        raise ValueError(f"{value} is not a JSON number")
    if isinstance(value, dict | list):
        if not levels:
            raise ValueError(f"they nest deeper than {MAX_NESTING} levels")
        for item in value.values() if isinstance(value, dict) else value:
            _check(item, levels - 1)
