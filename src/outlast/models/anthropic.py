"""Anthropic's Messages API: the model, and how its requests are written."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, ClassVar

import msgspec

from outlast.messages import AssistantMessage, Attachment, Call, Opaque, SizeLimits, Text, ToolMessage, UserMessage
from outlast.models import wire
from outlast.models.anthropic_replies import THINKING, AnthropicDecoder, is_server_call
from outlast.models.base import Request
from outlast.models.codec import Encoder, Endpoint
from outlast.models.dialects import CLAUDE, Dialect
from outlast.models.output_formats import anthropic_format
from outlast.models.sdk_transport import SDKAdapter
from outlast.models.wire import Json

_MAX_TOKENS = 16_384
_CACHE_REACH = 20
"""How many blocks back from a cache marker the server looks for a cached prefix."""
_END_OF_BLOCKS = b"}]}"
# Some hosts refuse calls in the history unless a tool is declared.
_NO_TOOLS: Json = {
    "tools": [{"name": "none", "description": "No tool is available.", "input_schema": {"type": "object"}}],
    "tool_choice": {"type": "none"},
}

_Part = Text | Call | Opaque


class _MessagesEncoder(Encoder):
    optional_fields: ClassVar = {
        "cache_control": "cache_control",
        "output_config": r"output.(config|format)|[Gg]rammar|[Ss]chema is too complex|Schemas contains? too many",
    }
    format_field = "output_config"
    tool_settings = frozenset({"tool_choice"})
    turn_settings = frozenset(
        {"tools", "mcp_servers", "container", "context_management", "stop_sequences", "output_config.format"}
    )

    def __init__(self, endpoint: Endpoint, request: Request) -> None:
        super().__init__(endpoint, request)
        tools = [{"name": t.name, "description": t.description, "input_schema": t.schema} for t in self.tools]
        self.fixed = {
            "model": endpoint.model,
            "stream": True,
            "max_tokens": _MAX_TOKENS + ((self.settings.get("thinking") or {}).get("budget_tokens") or 0),
            "cache_control": {"type": "ephemeral"},
            "system": wire.system_text(request) or None,
            "output_config": anthropic_format(request.output_schema),
            "tools": tools or None,
        }
        self._container: Json | None = None
        self._open_server_calls: set[str] = set()
        self._previous_end = 0
        """Where the last block of the previous request ends in `items`, just before its closing brace."""
        self._new_blocks = 0
        """How many blocks have come since then."""
        self._markers: list[tuple[int, Json]] = []
        """The cache markers of this request, each with its place in `items`."""

    def dialect(self) -> Dialect:
        return CLAUDE

    def fields(self) -> Json:
        fields = dict(self.fixed)
        if self.has_calls and not self.tools and not self.settings.get("tools"):
            fields |= _NO_TOOLS
        if self._container and (self._open_server_calls or not _has_expired(self._container)):
            id = self._container.get("id")
            fields["container"] = {"id": id} if isinstance(self.settings.get("container"), dict) else id
        return fields

    def adjust(self, fields: Json, request: Request) -> Json:
        if fields.get("thinking", {}).get("type") == "enabled" and not self._turn_opens_with_thinking(request):
            del fields["thinking"]
        self._markers = []
        if (control := fields.get("cache_control")) and self._new_blocks >= _CACHE_REACH and self._previous_end:
            # After many parallel calls, the last request's cache entry is out of reach unless it has its own marker.
            self._markers.append((self._previous_end, control))
        if control and self.endpoint.cloud:  # Bedrock and Vertex may take a marker only on a block.
            del fields["cache_control"]
            if self.items.endswith(_END_OF_BLOCKS):
                self._markers.append((len(self.items) - len(_END_OF_BLOCKS), control))
        return fields

    def history(self) -> Iterator[bytes | bytearray]:
        start = 0
        for end, control in self._markers:
            yield self.items[start:end] + b',"cache_control":' + msgspec.json.encode(control)
            start = end
        yield self.items[start:] if start else self.items

    def _turn_opens_with_thinking(self, request: Request) -> bool:
        """Manual thinking cannot start in the middle of a tool turn, so it stays off until that turn is over."""
        opens, answered = True, False
        for index in reversed(range(len(request.messages))):
            message = request.messages[index]
            if isinstance(message, AssistantMessage):
                if not answered:
                    break
                first = next((p for p in message.parts if not isinstance(p, Text) or p.text.strip()), None)
                opens = _is_thinking(first) and message.origin == self.endpoint.name and index >= request.bound_from
            answered = isinstance(message, ToolMessage)
        return opens

    def resumes(self, message: AssistantMessage) -> bool:
        return message.origin == self.endpoint.name and any(
            isinstance(part, Opaque) and part.data.get("type") not in ("fallback", *THINKING) for part in message.parts
        )

    def user(self, message: UserMessage, request: Request) -> list[Json]:
        return self._user_turn([_block(piece) for piece in wire.pieces(message.content)])

    def results(self, results: list[ToolMessage]) -> list[Json]:
        blocks: list[Json] = []
        for result in results:
            content: Any = wire.result_text(result)
            if wire.attachments(result.content) and not result.is_error:
                content = [_block(piece) for piece in wire.pieces(result.content)]
            flag = {"is_error": True} if result.is_error else {}
            blocks.append({"type": "tool_result", "tool_use_id": result.label, "content": content, **flag})
        # An error result takes text alone.
        blocks += [_block(piece) for result in results if result.is_error for piece in wire.moved_attachments(result)]
        return self._user_turn(blocks)

    def _user_turn(self, blocks: list[Json]) -> list[Json]:
        self._new_blocks += len(blocks)
        return [{"role": "user", "content": blocks}]

    def assistant(self, message: AssistantMessage, request: Request) -> list[Json]:
        own = message.origin == self.endpoint.name
        parts = (
            self._sendable_parts(message, request) if own else [p for p in message.parts if not isinstance(p, Opaque)]
        )
        blocks: list[Json] = []
        for at, part in enumerate(parts):
            if isinstance(part, Opaque):
                blocks.append(part.data)
                continue
            extra = (part.extra or {}) if own else {}
            self._container = extra.get("container", self._container)
            if isinstance(part, Call):
                blocks.append({"type": "tool_use", "id": part.label, "name": part.name, "input": part.arguments})
                if extra.get("caller", {}).get("tool_id") in self._open_server_calls:
                    blocks[-1]["caller"] = extra["caller"]
            elif part.text.strip():
                blocks.append(_block(part.text) | {key: extra[key] for key in extra.keys() & {"citations"}})
            elif at and _is_thinking(parts[at - 1]) and any(map(_is_thinking, parts[at:])):
                blocks.append(_block(wire.EMPTY))  # Two runs of thinking must not become one.
        if not blocks or blocks[-1].get("type") in THINKING:
            blocks.append(_block(wire.EMPTY))
        if self.resumes(message) and blocks[-1].get("type") == "text":
            blocks[-1]["text"] = blocks[-1]["text"].rstrip()
        if not isinstance(request.messages[self.index - 1], AssistantMessage):
            self._previous_end, self._new_blocks = len(self.items) - len(_END_OF_BLOCKS), 0
        self._new_blocks += len(blocks)
        return [{"role": "assistant", "content": blocks}]

    def _sendable_parts(self, message: AssistantMessage, request: Request) -> list[_Part]:
        """The model's own reply, with blank text in place of the blocks that the server would refuse."""
        parts: list[_Part] = []
        for part in message.parts:
            keep = True
            if _is_thinking(part):
                keep = self.index >= request.bound_from
            elif isinstance(part, Opaque) and is_server_call(part.data):
                if keep := self._can_finish(part.data["id"], request):
                    self._open_server_calls.add(part.data["id"])
            elif isinstance(part, Opaque) and "tool_use_id" in part.data:
                keep = part.data["tool_use_id"] in self._open_server_calls
                self._open_server_calls.discard(part.data["tool_use_id"])
            parts.append(part if keep else Text(""))
        return parts

    def _can_finish(self, call_id: str, request: Request) -> bool:
        """Whether a server tool's call has its result, or may yet get it. Only tool results may come in between."""
        for index in range(self.index, len(request.messages)):
            match message := request.messages[index]:
                case UserMessage():
                    return False
                case ToolMessage() if message.is_error and wire.attachments(message.content):
                    return False
                case AssistantMessage():
                    if message.origin != self.endpoint.name:
                        return False
                    if any(isinstance(p, Opaque) and p.data.get("tool_use_id") == call_id for p in message.parts):
                        return True
                    if not self.resumes(message) and not any(isinstance(part, Call) for part in message.parts):
                        return False
        self.reusable = False  # If the user speaks next, the call has to go.
        return True


def _block(piece: str | Attachment) -> Json:
    if isinstance(piece, str):
        return {"type": "text", "text": piece}
    source = {"type": "base64", "media_type": piece.media_type, "data": wire.base64_of(piece)}
    return {"type": "document" if piece.media_type == "application/pdf" else "image", "source": source}


def _is_thinking(part: object) -> bool:
    return isinstance(part, Opaque) and part.data.get("type") in THINKING


def _has_expired(container: Json) -> bool:
    try:
        return datetime.fromisoformat(container["expires_at"]) <= datetime.now(UTC)
    except (KeyError, TypeError, ValueError):
        return False


class AnthropicModel(SDKAdapter):
    """A model behind Anthropic's Messages API, or a server that speaks it.

    `max_tokens` is 16,384 by default, plus any thinking budget. Signatures cover all that comes before them, so
    thinking from before a compaction, or a change of tools or instructions, is left out. The Bedrock and Vertex clients
    encode the whole history again for each request.

    If Anthropic's code execution calls the agent's own tools, those calls have the usual guarantees. With the setting
    `fallbacks`, the calls of a model that declined halfway are not run.
    """

    size_limits = SizeLimits(request_bytes=32_000_000, images=100, image_bytes=5 * 2**20)

    _prefix = "anthropic"
    _encoder = _MessagesEncoder
    _decoder = AnthropicDecoder
    _sdk = "anthropic"
    _client_class = "AsyncAnthropic"
    _path = "/v1/messages"
