"""Chat Completions, as OpenAI and the many compatible servers speak it: the model, and how its requests are written."""

import base64
import hashlib
import re
from typing import Any, ClassVar

from outlast.core.text import as_json
from outlast.messages import AssistantMessage, Attachment, Call, Opaque, ToolMessage, UserMessage, text_of
from outlast.models import wire
from outlast.models.base import Request
from outlast.models.codec import Encoder, Endpoint
from outlast.models.dialects import CLAUDE, Dialect
from outlast.models.openai_chat_replies import ChatDecoder
from outlast.models.output_formats import openai_format
from outlast.models.sdk_transport import OpenAIAdapter
from outlast.models.wire import Json

_MISTRAL = re.compile(r"(mis|mix|minis|codes|devs|magis|pix)tral")
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_AFTER_RESULTS: Json = {"role": "assistant", "content": "OK."}
_UNKNOWN_FIELD = re.compile(
    r"extra|not (permitted|allowed|supported)|unsupported|unknown|unrecognized|unexpected|additional prop",
    re.IGNORECASE,
)
_WITH_REASONING, _WITH_SIGNATURES = "with reasoning_content", "with thought signatures"


class _ChatEncoder(Encoder):
    optional_fields: ClassVar = {
        "prompt_cache_key": "prompt_cache_key",
        "stream_options": "stream_options",
        "response_format": "response_format|json_schema",
    }
    format_field = "response_format"
    demands: ClassVar = {  # For a server behind a name that does not give its provider away.
        _WITH_REASONING: r"reasoning_content.{0,60}(must be passed|missing|required)"
        r"|[Mm]issing.{0,10}reasoning_content",
        _WITH_SIGNATURES: r"missing a .?thought.signature",
    }
    tool_settings = frozenset({"tool_choice", "parallel_tool_calls"})
    turn_settings = frozenset({"tools", "web_search_options", "response_format", "prediction", "stop"})

    def __init__(self, endpoint: Endpoint, request: Request) -> None:
        super().__init__(endpoint, request)
        server = f"{endpoint.host} {endpoint.model}".lower()
        self._is_mistral = bool(_MISTRAL.search(server))
        self._needs_reasoning = "deepseek" in server or _WITH_REASONING in endpoint.quirks
        self._needs_signatures = "gemini" in server or _WITH_SIGNATURES in endpoint.quirks
        self._echoed: set[str] = set()
        """The fields beyond OpenAI's own that the history holds."""
        native = openai_format(request, endpoint)
        functions = [{"name": t.name, "description": t.description, "parameters": t.schema} for t in self.tools]
        self.fixed = {
            "model": endpoint.model,
            "stream": True,
            "stream_options": None if endpoint.host.endswith("mistral.ai") else {"include_usage": True},
            # Other servers cache by prefix without it, and some refuse fields that they do not know.
            "prompt_cache_key": wire.cache_key(request) if wire.is_openai(endpoint.host) else None,
            "tools": [{"type": "function", "function": function} for function in functions] or None,
            "response_format": native and {"type": "json_schema", "json_schema": native},
        }

    def dialect(self) -> Dialect:
        return CLAUDE if "claude" in self.endpoint.model.lower() else Dialect()

    def quirks_in(self, refusal: str) -> set[str]:
        quirks = super().quirks_in(refusal)
        # Some servers refuse the very fields that they send.
        if quirks.isdisjoint(self.demands) and _UNKNOWN_FIELD.search(refusal):
            quirks |= {f"without {name}" for name in self._echoed if re.search(rf"\b{name}\b", refusal)}
        return quirks

    def opening(self, request: Request) -> list[Json]:
        text = wire.system_text(request)
        return [{"role": "system", "content": text}] if text else []

    def user(self, message: UserMessage, request: Request) -> list[Json]:
        after_results = self.index and isinstance(request.messages[self.index - 1], ToolMessage)
        bridge = [_AFTER_RESULTS] if after_results and self._is_mistral else []
        return [*bridge, _user_message(wire.pieces(message.content))]

    def assistant(self, message: AssistantMessage, request: Request) -> list[Json]:
        own = message.origin == self.endpoint.name
        calls = [part for part in message.parts if isinstance(part, Call)]
        reasoning: Json = {}
        for part in message.parts:
            if own and isinstance(part, Opaque):
                reasoning |= part.data
        text = text_of(message.parts)
        content: Any = text if text.strip() else None if calls else wire.EMPTY
        if thinking := reasoning.pop("thinking", None):
            content = [{"type": "thinking", "thinking": [_part(thinking)]}, *([_part(content)] if content else [])]
        # DeepSeek wants reasoning with every reply, even one that another model wrote, and some versions refuse "".
        if _WITH_REASONING in self.endpoint.quirks or (self._needs_reasoning and not reasoning):
            reasoning.setdefault("reasoning_content", " ")
        item = {"role": "assistant", "content": content, **self._accepted(reasoning)}
        if calls:
            extras = [(call.extra or {}) if own else {} for call in calls]
            if self._needs_signatures and "reasoning_details" not in item:
                extras[0] = {"extra_content": _UNSIGNED} | extras[0]
            item["tool_calls"] = [self._call(call, extra) for call, extra in zip(calls, extras, strict=True)]
        return [item]

    def _call(self, call: Call, extra: Json) -> Json:
        function = {"name": call.name, "arguments": as_json(call.arguments)}
        return {"id": self._label(call.label), "type": "function", "function": function, **self._accepted(extra)}

    def _accepted(self, fields: Json) -> Json:
        """The fields that this server has not refused."""
        self._echoed.update(fields)
        return {name: value for name, value in fields.items() if f"without {name}" not in self.endpoint.quirks}

    def _label(self, label: str) -> str:
        """Mistral's ids are nine letters or digits."""
        if not self._is_mistral or (len(label) == 9 and label.isalnum()):
            return label
        return base64.b64encode(hashlib.sha256(label.encode()).digest(), b"xy")[:9].decode()

    def results(self, results: list[ToolMessage]) -> list[Json]:
        items = [
            {"role": "tool", "tool_call_id": self._label(result.label), "content": wire.result_text(result)}
            for result in results
        ]
        # A tool message takes text alone.
        if moved := [piece for result in results for piece in wire.moved_attachments(result)]:
            items += [_AFTER_RESULTS] if self._is_mistral else []
            items.append(_user_message(moved))
        return items


def _part(piece: str | Attachment) -> Json:
    if isinstance(piece, str):
        return {"type": "text", "text": piece}
    if piece.media_type == "application/pdf":
        return {"type": "file", "file": wire.pdf_fields(piece)}
    return {"type": "image_url", "image_url": {"url": wire.data_url(piece)}}


def _user_message(pieces: list[str | Attachment]) -> Json:
    plain = len(pieces) == 1 and isinstance(pieces[0], str)
    return {"role": "user", "content": pieces[0] if plain else [_part(piece) for piece in pieces]}


class OpenAIChatModel(OpenAIAdapter):
    """A model behind any Chat Completions server: OpenAI, vLLM, Ollama, llama.cpp and others.

    If the host or the name says Mistral, DeepSeek or Gemini, requests follow that provider's rules for call ids and
    reasoning. A stream must end with a finish reason or `[DONE]`. A stop reason that is not known counts as a refusal.
    """

    size_limits = wire.OPENAI_LIMITS

    _prefix = "openai-chat"
    _encoder = _ChatEncoder
    _decoder = ChatDecoder
    _path = "/chat/completions"
