"""OpenAI's Responses API, used without any state on the server."""

import re
from itertools import pairwise
from typing import Any, ClassVar

from msgspec.structs import replace

from outlast.core.text import as_json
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
from outlast.models.base import Request
from outlast.models.codec import Decoder, Encoder, Endpoint, finish, with_remarks_marked
from outlast.models.output_formats import openai_format
from outlast.models.sdk_transport import OpenAIAdapter
from outlast.models.wire import Json

_STOPS: dict[str, Stop] = {
    "completed": "end",
    "tool_use": "tool_use",
    "max_output_tokens": "truncated",
    "max_messages": "truncated",
    "reasoning_deadline_exceeded": "truncated",
    "steered": "pause",
    "commentary": "pause",
}
_ENDS = {"response.completed", "response.incomplete", "response.failed", "response.cancelled"}
_ITEM_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")


class _ResponsesDecoder(Decoder):
    def __init__(self) -> None:
        self._items: list[Json] = []
        self._response: Json = {}

    def events_of(self, body: Json) -> list[Json]:
        return [{"type": f"response.{body.get('status') or 'completed'}", "response": body}]

    def take(self, event: Json) -> str:
        kind = event.get("type", "")
        if kind == "response.output_text.delta":
            return str(event["delta"])
        if kind == "response.output_item.done":
            self._items.append(event["item"])
        elif kind in _ENDS:
            self._response = {"status": kind.removeprefix("response.")}
            self._response |= {key: value for key, value in event["response"].items() if value}
            self.done = True
        return ""

    def is_ping(self, event: Json) -> bool:
        return event.get("type") in ("response.in_progress", "response.queued") or super().is_ping(event)

    def usage(self) -> Usage:
        usage = self._response.get("usage", {})
        counts = usage | (usage.get("input_tokens_details") or {})
        names = ("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens")
        return Usage(*(counts.get(name) or 0 for name in names))

    def reply(self) -> Reply:
        response = self._response
        if response["status"] == "failed":
            error = response.get("error")
            raise failures.stream_error(error, default_status=400 if error else 500)
        items, output = self._items, response.get("output", [])
        if len(output) > len(items):  # An item that was cut short may have had no event for its end.
            ended = {item["id"]: item for item in items if item.get("id")}
            items = [ended.get(item.get("id"), item) for item in output]
        parts = [_reply_part(item, before) for before, item in pairwise([{}, *items])]
        reason = response.get("incomplete_details", {}).get("reason") or response["status"]
        reply = finish(with_remarks_marked(parts, _is_server_call), _reason(reason, items), _STOPS, self.usage())
        # The usage of a reply in which the provider ran tools is the sum of several samplings.
        return replace(reply, context_tokens=0) if any(map(_is_server_call, items)) else reply


def _is_server_call(item: Json) -> bool:
    return str(item["type"]).endswith("_call") and item["type"] != "function_call"


def _reply_part(item: Json, before: Json) -> Text | ToolCall | Opaque:
    extra = {key: item[key] for key in ("id", "phase", "namespace") if item.get(key)}
    if before.get("type") == "reasoning":
        extra["follows"] = before.get("id")
    if item["type"] == "function_call":
        return ToolCall(item.get("call_id") or "", item.get("name") or "", item.get("arguments") or "", extra or None)
    if item["type"] != "message":
        return Opaque(item)
    content = item.get("content") or ()
    if annotations := [annotation for piece in content for annotation in piece.get("annotations") or ()]:
        extra["annotations"] = annotations
    text = "".join(piece.get("text") or piece.get("refusal") or "" for piece in content)
    return Text(text, extra or None, commentary=_is_commentary(item))


def _is_commentary(message: Json) -> bool:
    """As in OpenAI's SDK, any phase but the final answer, even one that is not yet known."""
    return message.get("phase") not in (None, "final_answer")


def _reason(stated: str, items: list[Json]) -> str:
    """Why a reply ended. The API says "completed" for several cases that only the items tell apart."""
    messages = [item for item in items if item["type"] == "message"]
    if any(piece.get("type") == "refusal" for message in messages for piece in message.get("content") or ()):
        return "refusal"
    if stated != "completed":
        return stated
    if calls := [item for item in items if item["type"] == "function_call"]:
        return "max_output_tokens" if any(call.get("status") == "incomplete" for call in calls) else "tool_use"
    return "commentary" if messages and all(map(_is_commentary, messages)) else stated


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


class _ResponsesEncoder(Encoder):
    history_field = "input"
    optional_fields: ClassVar = {
        "prompt_cache_key": "prompt_cache_key",
        "include": r"['\"`]include\b|Encrypted content is not supported",
        "text": r"text\.format|response_format|json_schema",
    }
    format_field = "text"
    tool_settings = frozenset({"tool_choice", "parallel_tool_calls", "max_tool_calls"})
    turn_settings = frozenset({"tools", "context_management", "text.format"})

    def __init__(self, endpoint: Endpoint, request: Request) -> None:
        super().__init__(endpoint, request)
        self._item_ids: set[str] = set()
        native = openai_format(request, endpoint)
        functions = [{"name": t.name, "description": t.description, "parameters": t.schema} for t in self.tools]
        self.fixed = {
            "model": endpoint.model,
            "stream": True,
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": wire.cache_key(request),
            "instructions": wire.system_text(request) or None,
            "tools": [{"type": "function", **function, "strict": False} for function in functions] or None,
            "text": native and {"format": {"type": "json_schema", **native}},
        }

    def user(self, message: UserMessage, request: Request) -> list[Json]:
        return [{"role": "user", "content": [_part(piece) for piece in wire.pieces(message.content)]}]

    def assistant(self, message: AssistantMessage, request: Request) -> list[Json]:
        own, parts = message.origin == self.endpoint.name, list(message.parts)
        while parts and _is_reasoning(parts[-1]):  # Reasoning must lead to an item.
            parts.pop()
        linked = own and _can_link(parts, self._item_ids)
        if linked:
            self._item_ids.update(filter(None, map(_item_id, parts)))
        kept = ("id", "phase", "namespace") if linked else ("phase", "namespace") if own else ()
        items: list[Json] = []
        for part in parts:
            if isinstance(part, Opaque):
                items += [part.data] if linked else []
                continue
            extra = {key: value for key, value in (part.extra or {}).items() if key in kept}
            if isinstance(part, Call):
                call = {"call_id": part.label, "name": part.name, "arguments": as_json(part.arguments)}
                items.append({"type": "function_call", **call, **extra})
            elif "id" in extra:
                annotations = (part.extra or {}).get("annotations", [])
                content = [{"type": "output_text", "text": part.text, "annotations": annotations}]
                items.append(
                    {"type": "message", "role": "assistant", "status": "completed", "content": content, **extra}
                )
            elif part.text.strip():
                items.append({"type": "message", "role": "assistant", "content": part.text, **extra})
        return items

    def results(self, results: list[ToolMessage]) -> list[Json]:
        items = []
        for result in results:
            output: Any = wire.result_text(result)
            if wire.attachments(result.content):
                output = [_part(piece) for piece in wire.pieces(result.content)]
            items.append({"type": "function_call_output", "call_id": result.label, "output": output})
        return items


class OpenAIResponsesModel(OpenAIAdapter):
    """A model behind OpenAI's Responses API, or a server that speaks it."""

    size_limits = wire.OPENAI_LIMITS

    _prefix = "openai"
    _encoder = _ResponsesEncoder
    _decoder = _ResponsesDecoder
    _path = "/responses"
