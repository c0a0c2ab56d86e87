"""How Gemini's streamed replies are read."""

from msgspec.structs import replace

from outlast.errors import ModelError, ModelErrorKind
from outlast.messages import Opaque, Reply, Stop, Text, ToolCall, Usage
from outlast.models.codec import Decoder, finish, with_remarks_marked
from outlast.models.wire import Json

NAME_ESCAPE = "_."
"""Goes before a tool's name that Gemini would refuse. No tool's own name has a dot."""

CONTINUED: Json = {"type": "continued"}
"""The event that the transport puts between the streams of a reply that took several requests."""

_STOPS: dict[str, Stop] = {
    "STOP": "end",
    "MAX_TOKENS": "truncated",
    "CONTINUATION": "truncated",  # The transport has continued it as often as it will.
    "TOO_MANY_TOOL_CALLS": "pause",
}
_WORTH_ANOTHER_TRY = ("MALFORMED_FUNCTION_CALL", "MALFORMED_RESPONSE", "UNEXPECTED_TOOL_CALL", "NO_IMAGE")
SOURCES = ("groundingMetadata", "citationMetadata", "urlContextMetadata")
"""Fields that name a reply's sources. They are kept with its last text, but Gemini would refuse them in a history."""
_SERVER_CALLS = frozenset({"toolCall", "executableCode"})


class GoogleDecoder(Decoder):
    """The stream has no end marker. A reply is whole if a `finishReason` came before the stream ended."""

    def __init__(self) -> None:
        self._parts: list[Json] = []
        """The parts so far. Each `text` is a list of its pieces."""
        self._reason = self._explanation = ""
        self._counts: Json = {}
        self._sources: Json = {}
        self._earlier = Usage()

    def take(self, event: Json) -> str:
        if event is CONTINUED:
            self._earlier, self._counts, self._reason = self.usage(), {}, ""
            return ""
        self._counts |= event.get("usageMetadata", {})
        self._reason = event.get("promptFeedback", {}).get("blockReason", self._reason)
        text = ""
        for candidate in event.get("candidates", ()):
            if not candidate.get("index"):
                self._reason = candidate.get("finishReason", self._reason)
                self._explanation = candidate.get("finishMessage", self._explanation)
                for field in candidate.keys() & SOURCES:
                    _gather(self._sources.setdefault(field, {}), candidate[field])
                text += "".join(map(self._add, candidate.get("content", {}).get("parts", ())))
        return text

    def _add(self, part: Json) -> str:
        if "text" not in part:
            self._parts.append(part if part.keys() - {"thought", "thoughtSignature"} else part | {"text": []})
            return ""
        last = self._parts[-1] if self._parts else {}
        # A signature is valid only on the very part that it came with, so a signed part is never joined to another.
        if "thoughtSignature" not in part and "text" in last and last | {"text": ""} == part | {"text": ""}:
            last["text"].append(part["text"])
        elif part["text"] or "thoughtSignature" in part:
            self._parts.append(part | {"text": [part["text"]]})
        return "" if part.get("thought") else str(part["text"])

    def is_ping(self, event: Json) -> bool:
        return not event.get("candidates")

    def is_complete(self) -> bool:
        return bool(self._reason)

    def usage(self) -> Usage:
        return self._earlier + Usage(
            self._sum("promptTokenCount", "toolUsePromptTokenCount"),
            self._sum("candidatesTokenCount", "thoughtsTokenCount"),
            self._sum("cachedContentTokenCount"),
        )

    def _sum(self, *names: str) -> int:
        return sum(self._counts.get(name, 0) for name in names)

    def reply(self) -> Reply:
        if self._reason in (*_WORTH_ANOTHER_TRY, "MISSING_THOUGHT_SIGNATURE"):
            kind: ModelErrorKind = "transient" if self._reason in _WORTH_ANOTHER_TRY else "reasoning"
            raise ModelError(f"the reply ended with {self._reason}. {self._explanation}".strip(), kind)
        parts = with_remarks_marked(self._neutral_parts(), lambda part: not _SERVER_CALLS.isdisjoint(part))
        reply = finish(parts, self._reason, _STOPS, self.usage())
        if reply.stop == "end" and any(isinstance(part, ToolCall) for part in parts):
            reply = replace(reply, stop="tool_use")
        if self._earlier.total_tokens or self._sum("toolUsePromptTokenCount"):  # The bill exceeds the history.
            written = self._earlier.output_tokens + self._sum("candidatesTokenCount")
            reply = replace(reply, context_tokens=self._sum("promptTokenCount") + written)
        return reply

    def _neutral_parts(self) -> list[Text | ToolCall | Opaque]:
        parts: list[Text | ToolCall | Opaque] = []
        for place, part in enumerate(self._parts):
            extra = {key: value for key, value in part.items() if key not in ("text", "functionCall")} or None
            text = "".join(part.get("text", ()))
            if call := part.get("functionCall"):
                # Calls often have no id. Two equal ones must still count as two.
                id, name = call.get("id") or f"call_{place}", call.get("name", "").removeprefix(NAME_ESCAPE)
                parts.append(ToolCall(id, name, call.get("args"), extra))
            elif text and not part.get("thought"):
                parts.append(Text(text, extra))
            else:
                parts.append(Opaque(part | {"text": text} if "text" in part else part))
        for place, written in reversed(list(enumerate(parts))):
            if isinstance(written, Text) and (sources := {key: value for key, value in self._sources.items() if value}):
                parts[place] = replace(written, extra=(written.extra or {}) | sources)
                break
        return parts


def _gather(gathered: Json, fields: Json) -> None:
    """Add one event's sources. A list may repeat the entries of earlier events, or hold only new ones."""
    for key, value in fields.items():
        old = gathered.get(key)
        gathered[key] = old + value if isinstance(old, list) and value[: len(old)] != old else value
