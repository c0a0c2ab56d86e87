"""OpenAI's Responses API, used without any state on the server."""

import re
from itertools import pairwise
from typing import Any, ClassVar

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
from outlast.models import failures, wire
from outlast.models.adapter import Adapter, Encoding, Parser, finish
from outlast.models.base import Request
from outlast.models.wire import Json

_STOPS: dict[str, Stop] = {
    "completed": "end",
    "tool_use": "tool_use",
    "max_output_tokens": "truncated",
    "max_messages": "truncated",
    "reasoning_deadline_exceeded": "truncated",
    "steered": "pause",
}
_ENDS = {"response.completed", "response.incomplete", "response.failed", "response.cancelled"}
_ITEM_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")


class _Parser(Parser):
    def __init__(self) -> None:
        self.items: list[Json] = []
        self.response: Json = {}

    def take(self, event: Json) -> str:
        kind = event.get("type", "")
        if kind == "response.output_text.delta":
            return str(event["delta"])
        if kind == "response.output_item.done":
            self.items.append(event["item"])
        elif kind in _ENDS:
            self.response = event["response"]
            self.response["status"] = self.response.get("status") or kind.removeprefix("response.")
            self.done = True
        return ""

    def reply(self) -> Reply:
        response = self.response
        if response["status"] == "failed":
            raise failures.stream_error(response.get("error"), default_status=400)
        items, output = self.items, response.get("output") or []
        if len(output) > len(items):  # An item that was cut short may have had no event for its end.
            ended = {item.get("id") for item in items}
            items += [item for item in output if item.get("id") not in ended]
        reason = (response.get("incomplete_details") or {}).get("reason") or response["status"]
        parts: list[Text | ToolCall | Opaque] = []
        for before, item in pairwise([{}, *items]):
            extra = {key: item[key] for key in ("id", "phase", "namespace") if item.get(key)}
            if before.get("type") == "reasoning":
                extra["follows"] = before.get("id")
            if item["type"] == "message":
                content = item.get("content") or ()
                parts.append(Text("".join(c.get("text") or c.get("refusal") or "" for c in content), extra or None))
                if any(piece.get("type") == "refusal" for piece in content):
                    reason = "refusal"
            elif item["type"] == "function_call":
                label, name = item.get("call_id") or "", item.get("name") or ""
                parts.append(ToolCall(label, name, item.get("arguments") or "", extra or None))
                if reason in ("completed", "tool_use"):
                    reason = "max_output_tokens" if item.get("status") == "incomplete" else "tool_use"
            else:
                parts.append(Opaque(item))
        usage = response.get("usage") or {}
        counts = usage | (usage.get("input_tokens_details") or {})
        names = ("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens")
        return finish(parts, reason, _STOPS, Usage(*(counts.get(name) or 0 for name in names)))


def _part(piece: str | Attachment) -> Json:
    if isinstance(piece, str):
        return {"type": "input_text", "text": piece}
    if piece.media_type == "application/pdf":
        return {"type": "input_file", **wire.pdf_fields(piece)}
    return {"type": "input_image", "image_url": wire.data_url(piece), "detail": "auto"}


def _is_reasoning(part: Text | Call | Opaque) -> bool:
    return isinstance(part, Opaque) and part.data.get("type") == "reasoning"


def _item_id(part: Text | Call | Opaque) -> str:
    return str((part.data if isinstance(part, Opaque) else part.extra or {}).get("id") or "")


def _can_link(parts: list[Text | Call | Opaque], taken: set[str]) -> bool:
    """Whether a reply can return with its reasoning and its item ids. The API takes both or neither."""
    for part, after in pairwise(parts):
        if isinstance(part, Opaque) and _is_reasoning(part):
            if not (part.data.get("encrypted_content") or part.data.get("content")):
                return False
            if not isinstance(after, Opaque) and (after.extra or {}).get("follows") != part.data.get("id"):
                return False
    ids = [found for part in parts if (found := _item_id(part))]
    legal = len(set(ids)) == len(ids) and taken.isdisjoint(ids) and all(map(_ITEM_ID.fullmatch, ids))
    return legal and any(isinstance(part, Opaque) for part in parts)


class OpenAIResponsesModel(Adapter):
    """A model behind OpenAI's Responses API, or a server that speaks it."""

    _prefix = "openai"
    _sdk = "openai"
    _client_class = "AsyncOpenAI"
    _path = "/responses"
    _history_field = "input"
    _options: ClassVar = {"security": {"bearer_auth": True}}
    _parser = _Parser
    _optional: ClassVar = {
        "prompt_cache_key": "prompt_cache_key",
        "include": r"['\"`]include\b|Encrypted content is not supported",
        "text": r"text\.format|response_format|json_schema",
    }

    def _fields(self, request: Request, encoding: Encoding) -> Json:
        if not encoding.derived:
            native = wire.openai_format(request, encoding.host, self._model)
            functions = [{"name": t.name, "description": t.description, "parameters": t.schema} for t in request.tools]
            encoding.derived = {
                "store": False,
                "include": ["reasoning.encrypted_content"],
                "prompt_cache_key": wire.cache_key(request),
                "instructions": wire.system_text(request) or None,
                "tools": [{"type": "function", **function, "strict": False} for function in functions] or None,
                "text": native and {"format": {"type": "json_schema", **native}},
            }
        return encoding.derived

    def _user(self, message: UserMessage, request: Request, encoding: Encoding) -> list[Json]:
        return [{"role": "user", "content": [_part(piece) for piece in wire.pieces(message.content)]}]

    def _assistant(self, message: AssistantMessage, request: Request, encoding: Encoding) -> list[Json]:
        own, parts = message.origin == self.name, list(message.parts)
        while parts and _is_reasoning(parts[-1]):  # Reasoning must lead to an item.
            parts.pop()
        linked = own and _can_link(parts, encoding.item_ids)
        if linked:
            encoding.item_ids.update(filter(None, map(_item_id, parts)))
        kept = ("id", "phase", "namespace") if linked else ("phase", "namespace") if own else ()
        items: list[Json] = []
        for part in parts:
            if isinstance(part, Opaque):
                items += [part.data] if linked else []
                continue
            extra = {key: value for key, value in (part.extra or {}).items() if key in kept}
            if isinstance(part, Call):
                call = {"call_id": part.label, "name": part.name, "arguments": wire.dumps(part.arguments)}
                items.append({"type": "function_call", **call, **extra})
            elif "id" in extra:
                content = [{"type": "output_text", "text": part.text, "annotations": []}]
                items.append(
                    {"type": "message", "role": "assistant", "status": "completed", "content": content, **extra}
                )
            elif part.text.strip():
                items.append({"type": "message", "role": "assistant", "content": part.text, **extra})
        return items

    def _results(self, results: list[ToolMessage], encoding: Encoding) -> list[Json]:
        items = []
        for result in results:
            output: Any = wire.result_text(result)
            if wire.attachments(result.content):
                output = [_part(piece) for piece in wire.pieces(result.content)]
            items.append({"type": "function_call_output", "call_id": result.label, "output": output})
        return items
