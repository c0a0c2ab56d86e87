"""What a provider's error means for the next try."""

import json
import math
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from outlast.errors import ModelError, ModelErrorKind
from outlast.models.base import AttachmentTooLarge, RequestTooLarge


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


# Every server has its own words for a full context window, so these match the idea rather than whole sentences.
_INPUT = r"\b(prompts?|inputs?|messages|conversation|request|context|history)\b"
_TOO_MUCH = r"(exceed|too (long|large|big|many)|(longer|larger|greater|more) than|overflow|(not|n't) fit|over the)"
_WINDOW = (
    r"(context[ _](window|limit|size|length)|(sequence|model|prompt|input)[ _]len(gth)?\b|\bn_ctx|num_ctx|max_seq_len"
    r"|token[ _](limit|count)|(input|prompt|total|message) tokens|max(imum)? (context|tokens allowed))"
)
_OVERFLOW = _any_of(
    rf"{_TOO_MUCH}.{{0,100}}{_WINDOW}",
    rf"{_WINDOW}.{{0,100}}{_TOO_MUCH}",
    rf"{_INPUT} (is |are |was )?too long",
    rf"{_INPUT}.{{0,40}}\btokens\b.{{0,40}}{_TOO_MUCH}",
    r"(maximum|max|configured) (context|prompt|model|input) (length|size|window)|exceed_context_size|context.overflow",
    r"context (window )?is full|input token count|reduce the length of the (messages|prompt|input)",
    r"range of input length|`inputs` (tokens|must have less)|prompt.{0,20} exceeds|tokens_limit_reached",
    r"prompt_too_long|too many (\w+ )?tokens|max_tokens must be at least 1, got -|too large for model",
    r"超长|超[出过].{0,20}(长度|上下文)|tokens.{0,40}context (window|length) of",
    r"exceeds the (maximum )?limit of \d+ tokens",
)
# OpenAI and Groq say this, as 429 or 413, when one request has more tokens than a minute allows. No wait helps.
_OVER_RATE_LIMIT = _any_of("request too large for")
_RATE_LIMIT = _any_of(r"rate.?limit|throttl|per.?(min|sec|hour)|\b[TR]PM\b")
# These are about `max_tokens` alone, which no shorter history mends.
_OUTPUT_LIMIT = _any_of(r"(at most \d+|maximum allowed number of) (completion|output) tokens|max_tokens is too large")
_TOO_LARGE = _any_of(
    r"request_too_large|(payload|entity|request|body)( size)? (is )?too (large|big)|request exceeds the maximum size",
    r"(payload|request|body) size exceeds|too many total text bytes|many-image requests|too (many|much) (images|media)",
    r"(max(imum)?( of)?|at most|up to|more than) \d+ (image|PDF page|document)|number of images|total image size",
)
_ATTACHMENT_TOO_LARGE = _any_of(
    r"image (size )?exceeds \d+ ?MB|image_file_too_large|image_too_large|dimensions exceed max allowed size: ",
    r"\b(image|pdf)( dimensions?| resolution| size)? (is |are )?too (large|big)|image is below \d+ ?MB",
)
# A block or an item that a model wrote was refused when it came back. The history works without any of them.
_REASONING = _any_of(
    r"signature.{0,40}thinking|thinking.{0,200}(signature|cannot be modified|prefix)|redacted_thinking",
    r"thought.signature|encrypted.(content|index)|required .reasoning. item|type .reasoning. was provided|id .rs_",
    r"container.{0,80}(expired|not found|is required)|(srv|mcp)toolu_|\.citations\.|for citation",
    r"Items are not persisted|No tool output found for (?!function)|MCP approval request",
    r"Tool reference .{0,80}not found",
)
_FUTILE = _any_of(
    r"insufficient_quota|spend_limit|credit balance|model_not_found|api.key.(not.valid|invalid)|PerDay",
    r"API usage limits|insufficient (balance|credits)|billing_(error|hard_limit|not_active|disabled)",
)
_MALFORMED_CALL = _any_of("tool_use_failed|output_parse_failed")
_TOOL_DEFINITION = _any_of(
    r"\btools[.\[](?P<index>\d+)\]?\.(custom\.|function\.)?(input_schema|parameters)",
    r"function_?declarations\[(?P<declaration>\d+)\]",
    r"schema for function '(?P<name>[\w-]+)'",
    r"tools\.function\.parameters|JSON schema conversion failed|'tools': array too long|maximum (number of )?tools",
)
_WAIT = _any_of(r"(?:(?:try again|retry) (?:in|after)|retry_?(?:Delay|after)\W+)\s*((?:\d+(?:\.\d+)? ?[a-z]* ?)+)")
_DURATION = re.compile(r"(\d+(?:\.\d+)?) ?(ms|milli|m|h|d|)", re.IGNORECASE)
_UNIT_SECONDS = {"ms": 0.001, "milli": 0.001, "": 1, "m": 60, "h": 3600, "d": 86_400}
# An error inside a stream comes under status 200, and only its name says what it is.
_STATUS_OF_NAME = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "validationException": 400,
    "request_too_large": 413,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "too_many_requests": 429,
    "throttlingException": 429,
    "server_error": 500,
    "server_is_overloaded": 503,
    "slow_down": 503,
    "vector_store_timeout": 504,
}
_MAX_BODY_CHARS = 10_000


class ProviderRefusal(ModelError):
    """An error that the provider sent. `body` is all that it said, since details may lie outside the message."""

    body = ""


def refusal(status: int, body: Any, headers: Mapping[str, str]) -> ModelError:
    """The error for a response with a failing status."""
    return _error(status, body, headers, f"HTTP {status}")


def stream_error(error: Any, default_status: int = 500) -> ModelError:
    """The error for an event in a stream that began well."""
    fields = error if isinstance(error, dict) else {}
    names = [str(fields.get(key)) for key in ("code", "type")]
    statuses = (int(name) if re.fullmatch(r"[45]\d\d", name) else _STATUS_OF_NAME.get(name) for name in names)
    return _error(next(filter(None, statuses), default_status), error, {}, "in the reply's stream")


def is_about_tools(text: str) -> bool:
    return bool(_TOOL_DEFINITION.search(text))


def tool_advice(text: str, tools: Sequence[str]) -> str | None:
    """What to do if a refusal is about the definition of a tool, which no change to the history can mend."""
    if not (found := _TOOL_DEFINITION.search(text)):
        return None
    position = found["index"] or found["declaration"]
    if name := found["name"] or (position and int(position) < len(tools) and tools[int(position)]):
        return f"The provider refuses the schema of the tool {name!r}: change it, or leave that tool out."
    return "The provider refuses the agent's tools: leave some out."


def _error(status: int, body: Any, headers: Mapping[str, str], place: str) -> ModelError:
    if status == 401:  # Its text often quotes the key.
        return ModelError("the provider refused the API key (HTTP 401).")
    text, message = json.dumps(body, default=str, ensure_ascii=False)[:_MAX_BODY_CHARS], f"{_message(body)} ({place})"
    kind = _kind(status, text)
    if kind == "rejected" and _ATTACHMENT_TOO_LARGE.search(text):
        return AttachmentTooLarge(message)
    if kind == "rejected" and (status == 413 or _TOO_LARGE.search(text)):
        return RequestTooLarge(message)
    match headers.get("x-should-retry"), kind:
        case "true", "fatal" | "rejected":
            kind = "transient"
        case "false", "transient":
            kind = "fatal"
    wait = _wait_in_headers(headers)
    error = ProviderRefusal(message, kind, _wait_in_body(text) if wait is None and kind == "transient" else wait)
    error.body = text
    return error


def _kind(status: int, text: str) -> ModelErrorKind:
    if status in (402, 403) or _FUTILE.search(text):
        return "fatal"
    if _OVER_RATE_LIMIT.search(text):
        return "overflow"
    if is_about_tools(text):  # llama.cpp says so with status 500.
        return "rejected"
    is_rate_limit = (status == 429 and "context" not in text.lower()) or _RATE_LIMIT.search(text)
    if _OVERFLOW.search(text) and not is_rate_limit and not _OUTPUT_LIMIT.search(text):
        return "overflow"
    if status in (408, 409, 424, 429, 498) or status >= 500 or _MALFORMED_CALL.search(text):
        return "transient"
    if _REASONING.search(text):
        return "reasoning"
    return "rejected" if status in (400, 413, 422) else "fatal"


def _message(body: Any) -> str:
    match body:
        case {"error": dict() | str() as inner} | {"message": str() as inner} | [inner]:
            return _message(inner)
    return " ".join(str(body or "no reason was given").split())


def _wait_in_headers(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) * unit):
                return max(seconds, 0)
    with suppress(KeyError, ValueError):
        return max(parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(), 0)
    return None


def _wait_in_body(text: str) -> float | None:
    """The wait in words such as "try again in 1m2.5s" or "retry after 6 seconds", or in Google's `retryDelay`."""
    if not (found := _WAIT.search(text)):
        return None
    return sum(float(number) * _UNIT_SECONDS[unit.lower()] for number, unit in _DURATION.findall(found[1]))
