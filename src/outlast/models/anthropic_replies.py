"""Reading a reply of Anthropic's Messages API."""

import json
from collections import defaultdict
from contextlib import suppress

from msgspec.structs import replace

from outlast.errors import ModelError
from outlast.messages import Opaque, Reply, Stop, Text, ToolCall, Usage
from outlast.models.codec import Decoder, finish, with_remarks_marked
from outlast.models.wire import Json

THINKING = ("thinking", "redacted_thinking")

_STOPS: dict[str, Stop] = {
    "end_turn": "end",
    "stop_sequence": "end",
    "tool_use": "tool_use",
    "max_tokens": "truncated",
    "pause_turn": "pause",
    "compaction": "pause",
    "server_timeout": "pause",
}


def is_server_call(block: Json) -> bool:
    """Whether the block calls a tool that the provider runs, such as `server_tool_use` or `mcp_tool_use`."""
    return str(block.get("type")).endswith("_tool_use")


class AnthropicDecoder(Decoder):
    def __init__(self) -> None:
        self._blocks: dict[int, Json] = {}
        self._deltas: defaultdict[int, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        self._usage: Json = {}
        self._reason: str | None = None
        self._container: Json | None = None

    def events_of(self, body: Json) -> list[Json]:
        blocks = [
            {"type": "content_block_start", "index": index, "content_block": block}
            for index, block in enumerate(body["content"])
        ]
        return [{"type": "message_start", "message": body | {"content": []}}, *blocks, {"type": "message_stop"}]

    def take(self, event: Json) -> str:
        match event.get("type"):
            case "content_block_delta":
                return self._take_delta(event["index"], event["delta"])
            case "content_block_start":
                self._blocks[event["index"]] = block = event["content_block"]
                return (block.get("text") or "") if block["type"] == "text" else ""
            case "message_start":
                self._usage = dict(event["message"].get("usage") or {})
                self._container = event["message"].get("container")
                self._reason = event["message"].get("stop_reason")
                # A call that running code makes comes whole, in this event.
                whole = event["message"].get("content") or ()
                self._blocks = dict(enumerate(whole, -len(whole)))
                self._deltas.clear()  # A gateway that retries may start again in the same stream.
            case "message_delta":
                self._usage |= {key: count for key, count in (event.get("usage") or {}).items() if count is not None}
                self._reason = event["delta"].get("stop_reason") or self._reason
                self._container = event["delta"].get("container") or self._container
            case "message_stop":
                self.done = True
        return ""

    def _take_delta(self, index: int, delta: Json) -> str:
        for key, value in delta.items():
            if key == "citation":
                block = self._blocks[index]
                block["citations"] = block.get("citations") or []
                block["citations"].append(value)
            elif key != "type" and isinstance(value, str):
                self._deltas[index][key].append(value)
        return delta.get("text") or ""

    def usage(self) -> Usage:
        # The totals leave out what the server spent on compacting.
        compactions = [step for step in self._usage.get("iterations") or () if step.get("type") == "compaction"]
        return sum(map(_usage_of, compactions), _usage_of(self._usage))

    def reply(self) -> Reply:
        if self._reason == "model_context_window_exceeded":
            raise ModelError("the reply ran into the end of the context window.", "overflow")
        if self._reason in (None, "schema_enforcement_failed"):
            raise ModelError(f"the reply failed ({self._reason or 'no stop reason'}).", "transient")
        for index, block in self._blocks.items():
            block |= {key: (block.get(key) or "") + "".join(texts) for key, texts in self._deltas[index].items()}
        blocks = _without_declined(list(self._blocks.values()))
        parts = [part for block in blocks if (part := _part(block))]
        parts = with_remarks_marked(parts, lambda block: "tool_use_id" in block)
        if self._container:  # Blank text is never sent, so it can carry what belongs to the whole reply.
            parts.insert(0, Text("", {"container": self._container}))
        reply = finish(parts, str(self._reason), _STOPS, self.usage())
        return replace(reply, context_tokens=self._context_tokens())

    def _context_tokens(self) -> int | None:
        """When the server samples several times for one reply, its usage sums them, and only the last is the size."""
        steps = self._usage.get("iterations") or ()
        if samplings := [step for step in steps if step.get("type") in ("message", "fallback_message")]:
            return _usage_of(samplings[-1]).total_tokens
        looped = any("tool_use_id" in block or block["type"] == "fallback" for block in self._blocks.values())
        return 0 if looped else None


def _usage_of(counts: Json) -> Usage:
    fresh, read, written, output = (
        counts.get(f"{name}_tokens") or 0 for name in ("input", "cache_read_input", "cache_creation_input", "output")
    )
    for_an_hour = (counts.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0
    return Usage(fresh + read + written, output, read, written, cache_write_1h_tokens=for_an_hour)


def _without_declined(blocks: list[Json]) -> list[Json]:
    """Before a `fallback` block stands the work of a model that then declined. Its calls must not run.

    The next model continues its text and has seen its finished searches, so those stay.
    """
    last = max((at for at, block in enumerate(blocks) if block["type"] == "fallback"), default=0)
    answered = {block.get("tool_use_id") for block in blocks}
    kept = [
        block
        for block in blocks[:last]
        if block["type"] not in ("tool_use", "connector_text", *THINKING)
        and (not is_server_call(block) or block.get("id") in answered)
    ]
    return kept + blocks[last:]


def _part(block: Json) -> Text | ToolCall | Opaque | None:
    arguments = block.pop("partial_json", "") or (json.dumps(block["input"]) if block.get("input") else "")
    if block["type"] == "text":
        return Text(block.get("text") or "", {"citations": block["citations"]} if block.get("citations") else None)
    if block["type"] == "tool_use":
        # A call that the model's code made names that code as its caller.
        extra = {"caller": block["caller"]} if (block.get("caller") or {}).get("tool_id") else None
        return ToolCall(block.get("id") or "", block.get("name") or "", arguments, extra)
    if block["type"] != "thinking" or block.get("signature"):
        with suppress(ValueError):  # Like unsigned thinking, a server tool's cut input cannot go back.
            return Opaque(block | {"input": json.loads(arguments)} if arguments else block)
    return None
