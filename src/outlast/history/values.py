"""Small functions over the JSON values in a history."""

import re
from typing import Any

import msgspec

from outlast.core.text import as_json, clip

Json = dict[str, Any]

MAX_DEPTH = 100

_ILLEGAL = re.compile(r"[^A-Za-z0-9_-]")


def is_legal(name: str) -> bool:
    return bool(name) and not _ILLEGAL.search(name)


def legal(name: str, length: int) -> str:
    """The nearest id or name that every provider takes."""
    return _ILLEGAL.sub("_", name[:length]) or "unnamed"


def shown(value: object) -> str:
    """A value for a sentence: quoted, short, and without control characters."""
    return clip(repr(value), 80)


def too_deep(value: Any, room: int = MAX_DEPTH) -> bool:
    if not isinstance(value, dict | list | tuple):
        return False
    return room == 0 or any(too_deep(item, room - 1) for item in (value.values() if isinstance(value, dict) else value))


def without(data: Json, key: str) -> Json:
    return {name: value for name, value in data.items() if name != key}


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else as_json(value)


def parsed_object(text: Any) -> Json | None:
    try:
        value = msgspec.json.decode(text) if isinstance(text, str) else None
    except (msgspec.DecodeError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def as_arguments(value: Any) -> Json:
    """A call's arguments as an object. What is no object, or cannot be parsed into one, is kept under one key."""
    if isinstance(value, dict):
        return value
    if value is None or value == "":
        return {}
    parsed = parsed_object(value)
    # The object must leave room for the message around it.
    return {"raw_arguments": value} if parsed is None or too_deep(parsed, MAX_DEPTH - 10) else parsed


def blocks_of(content: Any) -> list[Json]:
    """Any content as a list of typed blocks."""
    if isinstance(content, list) and all(isinstance(b, dict) and isinstance(b.get("type"), str) for b in content):
        return content
    return [] if content is None else [{"type": "text", "text": as_text(content)}]


def text_in(content: Any) -> str:
    """Any content as text, with a note for each block that is none."""
    return "\n".join(
        block["text"] if isinstance(block.get("text"), str) else left_out(block["type"]) for block in blocks_of(content)
    )


def left_out(what: object) -> str:
    return f"[Left out: content of type {shown(what)}.]"
