"""Anthropic's Messages API."""

import json
from collections import defaultdict
from contextlib import suppress
from typing import Any, ClassVar

from outlast.errors import ModelError
from outlast.messages import (
    AssistantMessage,
    Attachment,
    Call,
    Opaque,
    Reply,
    Stop,
    Text,
    ToolCall,
    ToolMessage,
    Usage,
    UserMessage,
)
from outlast.models import wire
from outlast.models.adapter import Adapter, Encoding, Parser, finish
from outlast.models.base import Request
from outlast.models.wire import Json

_MAX_TOKENS = 16_384
_STOPS: dict[str, Stop] = {
    "end_turn": "end",
    "stop_sequence": "end",
    "tool_use": "tool_use",
    "max_tokens": "truncated",
    "pause_turn": "pause",
    "compaction": "pause",
    "server_timeout": "pause",
}
# Some hosts refuse calls in the history unless a tool is declared.
_NO_TOOLS: Json = {
    "tools": [{"name": "none", "description": "No tool is available.", "input_schema": {"type": "object"}}],
    "tool_choice": {"type": "none"},
}


class _Parser(Parser):
    def __init__(self) -> None:
        self.blocks: dict[int, Json] = {}
        self.deltas: defaultdict[int, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        self.usage: Json = {}
        self.reason: str | None = None

    def take(self, event: Json) -> str:
        match event.get("type"):
            case "content_block_delta":
                for key, value in event["delta"].items():
                    if key != "type" and isinstance(value, str):
                        self.deltas[event["index"]][key].append(value)
                return event["delta"].get("text") or ""
            case "content_block_start":
                self.blocks[event["index"]] = event["content_block"]
                return event["content_block"].get("text") or ""
            case "message_start":
                self.usage = event["message"].get("usage") or {}
            case "message_delta":
                self.usage |= {key: count for key, count in (event.get("usage") or {}).items() if count is not None}
                self.reason = event["delta"].get("stop_reason") or self.reason
            case "message_stop":
                self.done = True
        return ""

    def reply(self) -> Reply:
        if self.reason == "model_context_window_exceeded":
            raise ModelError("the reply ran into the end of the context window.", "overflow")
        if self.reason in (None, "schema_enforcement_failed"):
            raise ModelError(f"the reply failed ({self.reason or 'no stop reason'}).", "transient")
        parts: list[Text | ToolCall | Opaque] = []
        for index, block in self.blocks.items():
            block |= {key: (block.get(key) or "") + "".join(texts) for key, texts in self.deltas[index].items()}
            raw = block.pop("partial_json", "") or (json.dumps(block["input"]) if block.get("input") else "")
            if block["type"] == "text":
                parts.append(Text(block.get("text") or ""))
            elif block["type"] == "tool_use":
                parts.append(ToolCall(block.get("id") or "", block.get("name") or "", raw))
            elif block["type"] != "thinking" or block.get("signature"):
                with suppress(ValueError):  # Like unsigned thinking, a server tool's cut input cannot go back.
                    parts.append(Opaque(block | {"input": json.loads(raw)} if raw else block))
        fresh, read, written, output = (
            self.usage.get(f"{name}_tokens") or 0
            for name in ("input", "cache_read_input", "cache_creation_input", "output")
        )
        return finish(parts, str(self.reason), _STOPS, Usage(fresh + read + written, output, read, written))


def _block(piece: str | Attachment) -> Json:
    if isinstance(piece, str):
        return {"type": "text", "text": piece}
    source = {"type": "base64", "media_type": piece.media_type, "data": wire.base64_of(piece)}
    return {"type": "document" if piece.media_type == "application/pdf" else "image", "source": source}


def _is_thinking(part: object) -> bool:
    return isinstance(part, Opaque) and part.data.get("type") in ("thinking", "redacted_thinking")


def _is_server_call(part: object) -> bool:
    return isinstance(part, Opaque) and str(part.data.get("type")).endswith("_tool_use")


def _output_config(schema: Json | None) -> Json | None:
    from anthropic import transform_schema

    if schema is None or not wire.can_constrain(schema):
        return None
    return {"format": {"type": "json_schema", "schema": transform_schema(schema)}}


class AnthropicModel(Adapter):
    """A model behind Anthropic's Messages API, or a server that speaks it."""

    _prefix = "anthropic"
    _sdk = "anthropic"
    _client_class = "AsyncAnthropic"
    _path = "/v1/messages"
    _parser = _Parser
    _optional: ClassVar = {"cache_control": "cache_control", "output_config": "output.(config|format)|compiled grammar"}

    def _fields(self, request: Request, encoding: Encoding) -> Json:
        if not encoding.derived:
            encoding.derived = {
                "max_tokens": _MAX_TOKENS + ((self._settings.get("thinking") or {}).get("budget_tokens") or 0),
                "cache_control": {"type": "ephemeral"},
                "system": wire.system_text(request) or None,
                "output_config": _output_config(request.output_schema),
            }
        tools = [{"name": t.name, "description": t.description, "input_schema": t.schema} for t in request.tools]
        if encoding.has_calls and not tools and not self._settings.get("tools"):
            return encoding.derived | _NO_TOOLS
        return encoding.derived | {"tools": tools or None}

    def _settled(self, fields: Json, request: Request) -> Json:
        if fields.get("thinking", {}).get("type") == "enabled" and not self._turn_opens_with_thinking(request):
            del fields["thinking"]
        return fields

    def _turn_opens_with_thinking(self, request: Request) -> bool:
        """Manual thinking cannot start in the middle of a tool turn, so it rests until that turn is over."""
        opens, answered = True, False
        for index in reversed(range(len(request.messages))):
            message = request.messages[index]
            if isinstance(message, AssistantMessage):
                if not answered:
                    break
                first = next((p for p in message.parts if not isinstance(p, Text) or p.text.strip()), None)
                opens = _is_thinking(first) and message.origin == self.name and index >= request.bound_from
            answered = isinstance(message, ToolMessage)
        return opens

    def _paused(self, message: AssistantMessage) -> bool:
        return message.origin == self.name and any(isinstance(p, Opaque) and not _is_thinking(p) for p in message.parts)

    def _user(self, message: UserMessage, request: Request, encoding: Encoding) -> list[Json]:
        return [{"role": "user", "content": [_block(piece) for piece in wire.pieces(message.content)]}]

    def _assistant(self, message: AssistantMessage, request: Request, encoding: Encoding) -> list[Json]:
        index = encoding.count
        parts = [part for part in message.parts if message.origin == self.name or not isinstance(part, Opaque)]
        if index < request.bound_from:
            parts = [part for part in parts if not _is_thinking(part)]
        if index + 1 < len(request.messages) and isinstance(request.messages[index + 1], UserMessage):
            # A pause was abandoned. A server tool that is still open admits no new prompt.
            closed = {part.data.get("tool_use_id") for part in parts if isinstance(part, Opaque)}
            parts = [p for p in parts if not (isinstance(p, Opaque) and _is_server_call(p)) or p.data["id"] in closed]
        blocks: list[Json] = []
        for at, part in enumerate(parts):
            if isinstance(part, Call):
                blocks.append({"type": "tool_use", "id": part.label, "name": part.name, "input": part.arguments})
            elif isinstance(part, Opaque):
                blocks.append(part.data)
            elif part.text.strip():
                blocks.append(_block(part.text))
            elif at and _is_thinking(parts[at - 1]) and any(map(_is_thinking, parts[at:])):
                blocks.append(_block(wire.EMPTY))  # Two runs of thinking must not become one.
        if not blocks or _is_thinking(Opaque(blocks[-1])):
            blocks.append(_block(wire.EMPTY))
        if self._paused(message) and blocks[-1].get("type") == "text":
            blocks[-1] = _block(blocks[-1]["text"].rstrip())
        return [{"role": "assistant", "content": blocks}]

    def _results(self, results: list[ToolMessage], encoding: Encoding) -> list[Json]:
        blocks: list[Json] = []
        for result in results:
            content: Any = wire.result_text(result)
            if wire.attachments(result.content) and not result.is_error:
                content = [_block(piece) for piece in wire.pieces(result.content)]
            flag = {"is_error": True} if result.is_error else {}
            blocks.append({"type": "tool_result", "tool_use_id": result.label, "content": content, **flag})
        # An error result takes text alone.
        blocks += [_block(piece) for result in results if result.is_error for piece in wire.moved_attachments(result)]
        return [{"role": "user", "content": blocks}]
