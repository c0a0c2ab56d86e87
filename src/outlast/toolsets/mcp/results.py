"""What the model gets from an MCP result.

This reads the JSON as the server sent it. The call has run by now, so an odd block becomes a note and never an error.
"""

import base64
import re
from typing import Any

import msgspec

from outlast.core.media import media_type_of
from outlast.core.text import as_json, clip
from outlast.messages import Attachment

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0e-\x1a]")


def output_of(result: dict[str, Any]) -> str | list[str | Attachment]:
    blocks = result.get("content") or []
    parts = [_part(block) for block in (blocks if isinstance(blocks, list) else [blocks])]
    structured = result.get("structuredContent")
    if structured is not None and not _repeats(structured, [part for part in parts if isinstance(part, str)]):
        parts.append(as_json(structured))
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def _repeats(structured: Any, texts: list[str]) -> bool:
    """Whether the text already says all that the structured content does, as the protocol recommends."""
    values = [_parsed(text) for text in texts]
    if isinstance(structured, dict) and list(structured) == ["result"] and structured not in values:
        # Python servers wrap any value but an object like this, and send a list as one text for each item.
        return bool(texts) and structured["result"] in (*texts, *values, texts, values)
    return structured in values or (structured == {} and bool(texts))


def _parsed(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return text


def _part(block: Any) -> str | Attachment:
    match block:
        case str(text) | {"type": "text", "text": str(text)} | {"resource": {"text": str(text)}}:
            return text
        case {"type": "image" | "audio", "data": str(encoded)}:
            return _from_bytes(encoded, block.get("mimeType"))
        case {"resource": {"blob": str(encoded)}}:
            return _from_bytes(encoded, block["resource"].get("mimeType"))
    return as_json(block)


def _from_bytes(encoded: str, label: object) -> str | Attachment:
    """The bytes decide the type, whatever the label says."""
    try:
        # Some servers send a data URL, the URL-safe alphabet, or no padding.
        data = base64.b64decode(encoded.rpartition("base64,")[2].replace("-", "+").replace("_", "/") + "==")
        if media_type := media_type_of(data):
            return Attachment(data, media_type)
        if (text := data.decode("utf-8-sig")) and not _CONTROL_CHARACTERS.search(text):
            return text
    except ValueError:  # It is not base64, is too large, or is not text.
        pass
    return (
        f"[Left out: content labelled {clip(str(label), 100)}, which is no text, image or PDF that a model can read.]"
    )
