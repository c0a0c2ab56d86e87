"""Chat Completions, as OpenAI and the many compatible servers speak it."""

import base64
import hashlib
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, ClassVar

from outlast.errors import ModelError
from outlast.messages import (
    NO_USAGE,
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
    text_of,
)
from outlast.models import wire
from outlast.models.adapter import Adapter, Encoding, Parser, finish
from outlast.models.base import Request
from outlast.models.wire import Json

_STOPS: dict[str, Stop] = {
    "stop": "end",
    "eos": "end",
    "tool_calls": "tool_use",
    "function_call": "tool_use",
    "length": "truncated",
}
_MISTRAL = re.compile(r"(mis|mix|minis|codes|devs|magis|pix)tral", re.IGNORECASE)
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_AFTER_RESULTS: Json = {"role": "assistant", "content": "OK."}


@dataclass
class _Draft:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra: Json | None = None


class _Parser(Parser):
    def __init__(self) -> None:
        self.texts: defaultdict[str, list[str]] = defaultdict(list)
        self.details: list[Json] = []
        self.calls: list[_Draft] = []
        self.by_index: dict[int, _Draft] = {}
        self.usage = NO_USAGE
        self.reason: str | None = None

    def feed(self, data: str) -> str:
        self.done = data == "[DONE]"
        return "" if self.done else super().feed(data)

    def take(self, event: Json) -> str:
        if usage := event.get("usage"):
            cache = usage.get("prompt_tokens_details") or {}
            self.usage = Usage(
                usage.get("prompt_tokens") or 0,
                usage.get("completion_tokens") or 0,
                cache.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or 0,
                cache.get("cache_write_tokens") or 0,
            )
        choice = next((choice for choice in event.get("choices") or () if not choice.get("index")), None)
        if choice is None:
            return ""
        self.reason = choice.get("finish_reason") or self.reason
        delta = choice.get("delta") or {}
        for key in ("reasoning_content", "reasoning", "refusal"):
            if isinstance(delta.get(key), str):
                self.texts[key].append(delta[key])
        self.details += delta.get("reasoning_details") or ()
        for fragment in delta.get("tool_calls") or ():
            self._take_call(fragment)
        if delta.get("function_call"):
            self._take_call({"index": 0, "function": delta["function_call"]})
        if delta.get("extra_content") and self.calls:  # Gemini may send a signature after its call.
            self.calls[0].extra = self.calls[0].extra or {"extra_content": delta["extra_content"]}
        text = delta.get("content") or ""
        if isinstance(text, list):  # Mistral's chunks
            self.texts["thinking"] += [piece.get("text", "") for chunk in text for piece in chunk.get("thinking", ())]
            text = "".join(chunk.get("text", "") for chunk in text)
        self.texts["content"].append(text)
        return str(text)

    def _take_call(self, fragment: Json) -> None:
        function = fragment.get("function") or {}
        index, label, name = fragment.get("index"), fragment.get("id"), function.get("name")
        if index is not None:
            call = self.by_index.get(index)
            if call and name and call.name and label and label != call.id:  # Some servers number every call 0.
                call = None
        else:  # Gemini numbers none, and a name opens each.
            call = None if name or not self.calls else next((c for c in self.calls if c.id == label), self.calls[-1])
        if call is None:
            self.calls.append(call := _Draft())
            self.by_index[index or 0] = call
        call.id, call.name = call.id or label or "", call.name or name or ""
        if arguments := function.get("arguments"):
            call.arguments.append(arguments if isinstance(arguments, str) else wire.dumps(arguments))
        if fragment.get("extra_content"):
            call.extra = {"extra_content": fragment["extra_content"]}

    def reply(self) -> Reply:
        if self.reason in ("model_length", "model_context_window_exceeded"):
            raise ModelError("the reply ran into the end of the context window.", "overflow")
        if self.reason in (None, "error", "insufficient_system_resource"):
            raise ModelError(f"the reply failed ({self.reason or 'no finish reason'}).", "transient")
        reasoning: Json = {key: text for key, texts in self.texts.items() if (text := "".join(texts))}
        content, refusal = reasoning.pop("content", ""), reasoning.pop("refusal", "")
        if self.details:
            reasoning = {"reasoning_details": _joined(self.details)}
        parts: list[Text | ToolCall | Opaque] = [Opaque(reasoning)] if reasoning else []
        if content or refusal:
            parts.append(Text(content + refusal))
        parts += [ToolCall(call.id, call.name, "".join(call.arguments), call.extra) for call in self.calls]
        return finish(parts, "refusal" if refusal else str(self.reason), _STOPS, self.usage)


def _joined(fragments: list[Json]) -> list[Json]:
    """OpenRouter streams readable reasoning in pieces, with the signature last, and encrypted reasoning whole."""
    details: list[Json] = []
    for piece in fragments:
        last = details[-1] if details else {}
        same = all(last.get(key) == piece.get(key) for key in ("type", "index"))
        if details and same and "data" not in piece and not last.get("signature"):
            texts = {key: (last.get(key) or "") + piece[key] for key in ("text", "summary") if piece.get(key)}
            last |= {key: value for key, value in piece.items() if value} | texts
        else:
            details.append(piece)
    return details


def _part(piece: str | Attachment) -> Json:
    if isinstance(piece, str):
        return {"type": "text", "text": piece}
    if piece.media_type == "application/pdf":
        return {"type": "file", "file": wire.pdf_fields(piece)}
    return {"type": "image_url", "image_url": {"url": wire.data_url(piece)}}


def _user_message(pieces: list[str | Attachment]) -> Json:
    plain = len(pieces) == 1 and isinstance(pieces[0], str)
    return {"role": "user", "content": pieces[0] if plain else [_part(piece) for piece in pieces]}


class OpenAIChatModel(Adapter):
    """A model behind any Chat Completions server: OpenAI, vLLM, Ollama, llama.cpp and others."""

    _prefix = "openai-chat"
    _sdk = "openai"
    _client_class = "AsyncOpenAI"
    _path = "/chat/completions"
    _options: ClassVar = {"security": {"bearer_auth": True}}
    _parser = _Parser
    _optional: ClassVar = {
        "prompt_cache_key": "prompt_cache_key",
        "stream_options": "stream_options",
        "response_format": "response_format|json_schema",
    }

    def _is_mistral(self, encoding: Encoding) -> bool:
        return bool(_MISTRAL.search(f"{encoding.host} {self._model}"))

    def _label(self, label: str, encoding: Encoding) -> str:
        """Mistral's ids are nine letters or digits."""
        if not self._is_mistral(encoding) or (len(label) == 9 and label.isalnum()):
            return label
        return base64.b64encode(hashlib.sha256(label.encode()).digest(), b"xy")[:9].decode()

    def _fields(self, request: Request, encoding: Encoding) -> Json:
        if not encoding.derived:
            native = wire.openai_format(request, encoding.host, self._model)
            functions = [{"name": t.name, "description": t.description, "parameters": t.schema} for t in request.tools]
            encoding.derived = {
                "stream_options": None if encoding.host.endswith("mistral.ai") else {"include_usage": True},
                # Other servers cache by prefix without it, and some refuse fields that they do not know.
                "prompt_cache_key": wire.cache_key(request) if wire.is_openai(encoding.host) else None,
                "tools": [{"type": "function", "function": function} for function in functions] or None,
                "response_format": native and {"type": "json_schema", "json_schema": native},
            }
        return encoding.derived

    def _opening(self, request: Request) -> list[Json]:
        text = wire.system_text(request)
        return [{"role": "system", "content": text}] if text else []

    def _user(self, message: UserMessage, request: Request, encoding: Encoding) -> list[Json]:
        after_results = encoding.count and isinstance(request.messages[encoding.count - 1], ToolMessage)
        bridge = [_AFTER_RESULTS] if after_results and self._is_mistral(encoding) else []
        return [*bridge, _user_message(wire.pieces(message.content))]

    def _assistant(self, message: AssistantMessage, request: Request, encoding: Encoding) -> list[Json]:
        own, server = message.origin == self.name, f"{encoding.host} {self._model}".lower()
        calls: list[Json] = [
            {
                "id": self._label(part.label, encoding),
                "type": "function",
                "function": {"name": part.name, "arguments": wire.dumps(part.arguments)},
                **(part.extra or {} if own else {}),
            }
            for part in message.parts
            if isinstance(part, Call)
        ]
        text = text_of(message.parts)
        item: dict[str, Any] = {"role": "assistant", "content": text if text.strip() else None if calls else wire.EMPTY}
        for part in message.parts:
            if own and isinstance(part, Opaque):
                item |= part.data
        if thinking := item.pop("thinking", None):
            said = [_part(item["content"])] if item["content"] else []
            item["content"] = [{"type": "thinking", "thinking": [_part(thinking)]}, *said]
        if calls:
            item["tool_calls"] = calls
            # These two want reasoning with every call, even one that another model made.
            if "deepseek" in server and not item.keys() & {"reasoning", "reasoning_details"}:
                item.setdefault("reasoning_content", "")
            if "gemini" in server and "reasoning_details" not in item:
                calls[0].setdefault("extra_content", _UNSIGNED)
        return [item]

    def _results(self, results: list[ToolMessage], encoding: Encoding) -> list[Json]:
        items = [
            {"role": "tool", "tool_call_id": self._label(result.label, encoding), "content": wire.result_text(result)}
            for result in results
        ]
        # A tool message takes text alone.
        if moved := [piece for result in results for piece in wire.moved_attachments(result)]:
            items += [_AFTER_RESULTS] if self._is_mistral(encoding) else []
            items.append(_user_message(moved))
        return items
