"""Turn a provider's history into messages that any provider takes."""

import base64
from collections.abc import Sequence
from typing import Any

from outlast.history.draft import MADE_UP, NO_START, Piece, RepairDraft
from outlast.history.formats import mend
from outlast.history.gemini import Gemini, function_key
from outlast.history.values import Json, as_arguments, as_text, blocks_of, left_out, legal, text_in
from outlast.messages import (
    AssistantMessage,
    Attachment,
    Call,
    Content,
    Message,
    Text,
    ToolMessage,
    UserMessage,
    text_of,
)

# Blocks that mean something only to the provider that made them.
_PRIVATE = ("thinking", "redacted_thinking", "reasoning", "fallback", "additional_tools", "tool_addition")


def to_messages(messages: Sequence[Any], format: str) -> list[Message]:
    """Repair a history and convert it, as `Request.messages` must be. Each `Call.id` is left empty."""
    draft = mend(messages, format)
    answers = {piece.answer for piece in draft.pieces}
    labels: set[str] = set()
    converted: list[Message] = []
    for run in draft.runs():
        if run[0].role == "model":
            converted += _exchange(draft, run, labels)
            continue
        turns: dict[int, list[Text | Attachment]] = {}
        for piece in run:
            if piece not in answers:
                turns.setdefault(piece.index, []).extend(_parts(draft, piece))
        marker = [Text("[System]")] if run[0].role == "system" else []
        converted += [UserMessage(_content([*marker, *parts])) for parts in turns.values() if parts]
    if converted and not isinstance(converted[0], UserMessage):
        converted.insert(0, UserMessage(NO_START))
    return converted


def is_made_up(message: ToolMessage) -> bool:
    """Whether a repair, this one or an earlier one, invented the result."""
    return text_of(message.content) == MADE_UP


def _exchange(draft: RepairDraft, reply: list[Piece], labels: set[str]) -> list[Message]:
    parts: list[Text | Call] = []
    results: list[Message] = []
    for piece in reply:
        if piece.kind == "call" and piece.answer:
            call = _call(draft, piece, labels)
            content = _content(_output(draft, piece.answer))
            parts.append(call)
            results.append(
                ToolMessage(call.label, call.name, content, content == MADE_UP or _failed(draft, piece.answer))
            )
        else:
            for part in _parts(draft, piece):
                parts.append(part if isinstance(part, Text) else Text(left_out(part.media_type)))
    return [AssistantMessage(tuple(parts)), *results] if parts else []


def _call(draft: RepairDraft, piece: Piece, labels: set[str]) -> Call:
    data = piece.data
    if isinstance(draft, Gemini):
        data = data[function_key(data)]
    else:
        data = next((data[key] for key in ("function", "custom") if isinstance(data.get(key), dict)), data)
    arguments = next((data[key] for key in ("arguments", "input", "args", "action", "operation") if key in data), None)
    label, number = legal(piece.id or "call", 40), len(labels)
    while label in labels:
        label, number = f"{legal(piece.id or 'call', 30)}_{number}", number + 1
    labels.add(label)
    return Call("", label, legal(as_text(data.get("name") or data.get("type") or ""), 64), as_arguments(arguments))


def _failed(draft: RepairDraft, result: Piece) -> bool:
    if isinstance(draft, Gemini):
        return bool(result.data[function_key(result.data)]["response"].get("error"))
    return bool(result.data.get("is_error"))


def _output(draft: RepairDraft, result: Piece) -> list[Text | Attachment]:
    blocks = blocks_of(draft.content(result))
    if isinstance(draft, Gemini) and isinstance(media := result.data[function_key(result.data)].get("parts"), list):
        blocks += [part for part in media if isinstance(part, dict)]
    return [part for block in blocks for part in _block(block)]


def _parts(draft: RepairDraft, piece: Piece) -> list[Text | Attachment]:
    data = piece.data
    if piece.kind == "result" or piece.role == "tool":
        return [Text(f"[Output of the tool call {piece.id!r}, not from the user]"), *_output(draft, piece)]
    if "role" not in data or data.get("type") in _PRIVATE:
        return _block(data)
    blocks = blocks_of(data.get("content") or data.get("refusal"))
    if old_call := data.get("function_call"):
        blocks = [*blocks, {"text": f"[Called {as_text(old_call)}]"}]
    elif data["role"] == "function":
        blocks = [{"text": "[Output of that call, not from the user]"}, *blocks]
    return [part for block in blocks for part in _block(block)]


def _block(block: Json) -> list[Text | Attachment]:
    """Convert a block of any format. One function serves all four, since their keys do not collide."""
    kind = block.get("type")
    if kind in _PRIVATE or block.get("thought"):
        return []
    text = block.get("text", block.get("refusal"))
    source = block.get("source")
    if attachment := _attachment(block):
        return [attachment]
    if isinstance(text, str):
        return [Text(text)] if text else []
    if kind == "compaction" and isinstance(block.get("content"), str):
        return [Text(f"[Summary of the earlier conversation]\n{block['content']}")]
    if isinstance(source, dict) and source.get("type") in ("text", "content"):
        return [Text(text_in(source.get("data", source.get("content"))))]
    kind = kind or next((key for key, value in block.items() if value and not str(key).startswith("thought")), None)
    return [Text(left_out(kind))] if kind else []


def _attachment(block: Json) -> Attachment | None:
    """The image or PDF that a block holds inline, if it is one that can be carried."""
    inner = (block.get(key) for key in ("source", "inlineData", "inline_data", "image_url", "file"))
    holder = next((value for value in inner if isinstance(value, dict)), block)
    data = next(filter(None, map(holder.get, ("data", "url", "image_url", "file_data"))), None)
    media_type = next(filter(None, map(holder.get, ("media_type", "mimeType", "mime_type"))), "")
    name = holder.get("filename") or block.get("title")
    if isinstance(data, str) and data.startswith("data:"):
        header, _, data = data.partition(";base64,")
        media_type = header.removeprefix("data:").partition(";")[0]
    if not media_type or not isinstance(data, str | bytes):
        return None
    try:
        if isinstance(data, str):  # Gemini's SDK writes the URL-safe alphabet.
            data = base64.b64decode("".join(data.split()).replace("-", "+").replace("_", "/"), validate=True)
        return Attachment(data, media_type, name if isinstance(name, str) else None)
    except ValueError:
        return None


def _content(parts: list[Text | Attachment]) -> Content:
    texts = [part.text for part in parts if isinstance(part, Text)]
    return "\n".join(texts) if len(texts) == len(parts) else tuple(parts)
