"""Reading a Chat Completions stream, in the many forms that compatible servers give it."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field

from outlast.core.text import as_json
from outlast.errors import ModelError
from outlast.messages import NO_USAGE, Opaque, Reply, Stop, Text, ToolCall, Usage
from outlast.models.codec import Decoder, finish
from outlast.models.transport import DONE
from outlast.models.wire import Json

# Gateways pass on the words of the provider behind them, in any case.
_STOPS: dict[str, Stop] = {
    **dict.fromkeys(("stop", "end", "end_turn", "stop_sequence", "eos", "eos_token", "end_of_text"), "end"),
    **dict.fromkeys(("complete", "completed", "finish", "finished", "done", "normal", "success"), "end"),
    **dict.fromkeys(("stop_token", "stop_word", "stopped", "eot", "end_of_turn", "end_of_sequence"), "end"),
    **dict.fromkeys(("tool_calls", "tool_call", "tool_use", "function_call", "function_calls"), "tool_use"),
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens", "max_completion_tokens"), "truncated"),
}
_FULL_WINDOW = ("model_length", "model_context_window_exceeded", "context_length_exceeded")
_FAILED = re.compile(r"error|insufficient_system_resource|malformed|unexpected_tool_call|abort|timeout|overloaded")


@dataclass
class _PartialCall:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra: Json | None = None

    def has_whole_arguments(self) -> bool:
        if not self.arguments or not "".join(self.arguments[-3:]).rstrip().endswith("}"):
            return False
        try:
            return isinstance(json.loads("".join(self.arguments)), dict)
        except ValueError:
            return False


class ChatDecoder(Decoder):
    def __init__(self) -> None:
        self._texts: defaultdict[str, list[str]] = defaultdict(list)
        self._details: list[Json] = []
        self._annotations: list[Json] = []
        self._calls: list[_PartialCall] = []
        self._by_index: dict[int, _PartialCall] = {}
        self._usage = NO_USAGE
        self._reason = ""

    def events_of(self, body: Json) -> list[Json]:
        choice = body["choices"][0]
        # These calls are whole, so none continues another, and one without arguments has none.
        calls = [
            call
            | {"index": index, "function": call["function"] | {"arguments": call["function"].get("arguments") or "{}"}}
            for index, call in enumerate(choice["message"].get("tool_calls") or ())
        ]
        return [body | {"choices": [choice | {"delta": choice["message"] | {"tool_calls": calls}}]}, {"type": DONE}]

    def is_ping(self, event: Json) -> bool:
        return not any(
            _finish_reason(choice) or any(value for key, value in _delta(choice).items() if key != "role")
            for choice in event.get("choices") or ()
        )

    def is_complete(self) -> bool:
        """Some servers send only a finish reason, and some only `[DONE]`. A stream that was cut has neither."""
        return self.done or bool(self._reason)

    def usage(self) -> Usage:
        return self._usage

    def take(self, event: Json) -> str:
        self.done = event.get("type") == DONE
        if usage := event.get("usage") or (event.get("x_groq") or {}).get("usage"):
            cache = usage.get("prompt_tokens_details") or {}
            prompt = usage.get("prompt_tokens") or 0
            self._usage = Usage(
                prompt,
                # Gemini and xAI count reasoning in the total alone.
                max(usage.get("completion_tokens") or 0, (usage.get("total_tokens") or 0) - prompt),
                cache.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or 0,
                cache.get("cache_write_tokens") or 0,
            )
        for choice in event.get("choices") or ():
            if not choice.get("index"):
                return self._take_choice(choice)
        return ""

    def _take_choice(self, choice: Json) -> str:
        # A later "stop" must not hide that the reply was cut off or filtered.
        if (reason := _finish_reason(choice)) and _STOPS.get(self._reason or "stop") in ("end", "tool_use"):
            self._reason = reason
        delta = _delta(choice)
        if len(delta) > 1 or "content" not in delta:
            self._take_all_but_content(delta)
        text = delta.get("content") or ""
        if isinstance(text, list):  # Mistral sends chunks.
            self._texts["thinking"] += [piece.get("text", "") for chunk in text for piece in chunk.get("thinking", ())]
            text = "".join(chunk.get("text", "") for chunk in text)
        self._texts["content"].append(text)
        return str(text)

    def _take_all_but_content(self, delta: Json) -> None:
        for key in ("reasoning_content", "reasoning", "refusal"):
            if isinstance(delta.get(key), str):
                self._texts[key].append(delta[key])
        self._details += delta.get("reasoning_details") or ()
        self._annotations += delta.get("annotations") or ()
        for fragment in delta.get("tool_calls") or ():
            self._take_call(fragment)
        if delta.get("function_call"):
            self._take_call({"index": 0, "function": delta["function_call"]})
        if delta.get("extra_content") and self._calls:  # Gemini may send a signature after its call.
            self._calls[0].extra = self._calls[0].extra or {"extra_content": delta["extra_content"]}

    def _take_call(self, fragment: Json) -> None:
        function = fragment.get("function") or {}
        index, id, name = fragment.get("index"), fragment.get("id") or "", function.get("name") or ""
        arguments = function.get("arguments") or ""
        arguments = arguments if isinstance(arguments, str) else as_json(arguments)
        previous = self._by_index.get(index or 0)
        if (call := self._call_continued(index, id, name, arguments)) is None:
            # Under the same id, a call that the server merely repeats runs once.
            self._calls.append(call := _PartialCall(id or (previous.id if previous else "")))
        elif arguments.startswith("{") and call.has_whole_arguments() and "".join(call.arguments) in ("{}", arguments):
            call.arguments.clear()  # The server sent a placeholder first, or sends the whole again.
        self._by_index[index or 0] = call
        call.id, call.name = call.id or id, call.name or name
        if arguments:
            call.arguments.append(arguments)
        if fragment.get("extra_content"):
            call.extra = {"extra_content": fragment["extra_content"]}

    def _call_continued(self, index: int | None, id: str, name: str, arguments: str) -> _PartialCall | None:
        """The call that a fragment adds to, or None if it starts one.

        Servers may give every call the index 0 or none, leave ids out, or repeat the id and name in every fragment.
        """
        call = self._by_index.get(index or 0)
        if call is None and self._calls and not name and id in ("", self._calls[-1].id):
            # Some gateways number the fragments. Without its arguments, the call before would run with its defaults.
            return None if self._calls[-1].has_whole_arguments() else self._calls[-1]
        if call and id and id != call.id:
            if earlier := next((other for other in reversed(self._calls) if other.id == id), None):
                call = earlier
            elif name and call.name and call.id:
                return None
        if call is None or not (name and call.name):
            return call
        if name != call.name or (index is None and not id):
            return None
        if id and call.arguments == ["{}"]:
            return call
        # With the same name and no id to tell by, only finished arguments show that another call begins.
        starts_again = arguments.lstrip().startswith("{") or not (arguments or id)
        return None if starts_again and call.has_whole_arguments() else call

    def reply(self) -> Reply:
        if self._reason in _FULL_WINDOW:
            raise ModelError("the reply ran into the end of the context window.", "overflow")
        reasoning: Json = {key: text for key, texts in self._texts.items() if (text := "".join(texts))}
        content, refusal = reasoning.pop("content", ""), reasoning.pop("refusal", "")
        # With no finish reason, only the reply itself can show that it is whole.
        is_whole = self._reason or (self._settle(self._calls[-1]) if self._calls else content or refusal)
        if _FAILED.search(self._reason) or not is_whole:
            raise ModelError(f"the reply failed ({self._reason or 'no finish reason'}).", "transient")
        if self._details:
            reasoning = {"reasoning_details": _joined(self._details)}
        parts: list[Text | ToolCall | Opaque] = [Opaque(reasoning)] if reasoning else []
        if content or refusal:
            parts.append(Text(content + refusal, {"annotations": self._annotations} if self._annotations else None))
        parts += [ToolCall(call.id, call.name, "".join(call.arguments), call.extra) for call in self._calls]
        return finish(parts, "refusal" if refusal else self._reason or "stop", _STOPS, self._usage)

    def _settle(self, call: _PartialCall) -> bool:
        """Whether the call that ends a stream with no finish reason can be kept.

        If no arguments came, the model gave none or the stream was cut before them. Only the tool's schema can tell.
        """
        schema = next((tool.schema for tool in self.tools if tool.name == call.name), None)
        if call.arguments or schema is None or schema.get("required"):
            return call.has_whole_arguments()
        if schema["properties"] or schema.get("additionalProperties"):
            # Running it with its defaults would be a guess. As invalid JSON, it goes back to the model instead.
            call.arguments.append("no arguments; if you mean none, write {}")
        return True


def _finish_reason(choice: Json) -> str:
    """Empty until the reply ends. Some servers spell that as the string "null"."""
    reason = (choice.get("finish_reason") or "").lower()
    return "" if reason in ("null", "none") else reason


def _delta(choice: Json) -> Json:
    return choice.get("delta") or {}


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
