"""What a provider's error means for the next try."""

import json
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from outlast.errors import ModelError, ModelErrorKind

_OVERFLOW = re.compile(
    r"prompt (is )?too long|input is too long|context_length_exceeded|maximum (context|prompt|model) length"
    r"|exceed_context_size|exceeds? (the )?(available |model's )?context (window|limit|size|length)"
    r"|context (size|length) (has been )?exceeded|input token count|reduce the length of the messages"
    r"|request too large for",
    re.IGNORECASE,
)
_REASONING = re.compile(
    r"signature.{0,40}thinking|thinking.{0,200}(signature|cannot be modified|prefix)|redacted_thinking"
    r"|thought.signature|encrypted.content|required .reasoning. item|type .reasoning. was provided|id .rs_",
    re.IGNORECASE,
)
_FUTILE = re.compile(
    r"insufficient_quota|spend_limit|credit balance|billing_|model_not_found|api.key.(not.valid|invalid)|PerDay",
    re.IGNORECASE,
)
# An error inside a stream comes under status 200, and only its name says what it is.
_STATUS_OF_NAME = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "request_too_large": 413,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_exceeded": 429,
    "server_error": 500,
    "server_is_overloaded": 503,
    "slow_down": 503,
}


def refusal(status: int, body: Any, headers: Mapping[str, str]) -> ModelError:
    """The error for a response with a failing status."""
    if status == 401:  # Its text often quotes the key.
        return ModelError("the provider refused the API key (HTTP 401).")
    kind = _kind(status, json.dumps(body, default=str))
    match headers.get("x-should-retry"), kind:
        case "true", "fatal" | "rejected":
            kind = "transient"
        case "false", "transient":
            kind = "fatal"
    return ModelError(f"{_message(body)} (HTTP {status})", kind, _retry_after(headers))


def stream_error(error: Any, default_status: int = 500) -> ModelError:
    """The error for an event in a stream that began well."""
    fields = error if isinstance(error, dict) else {}
    names = [str(fields.get(key)) for key in ("code", "type")]
    statuses = (int(name) if re.fullmatch(r"[45]\d\d", name) else _STATUS_OF_NAME.get(name) for name in names)
    status = next(filter(None, statuses), default_status)
    if status == 401:
        return refusal(status, error, {})
    return ModelError(f"{_message(error)} (in the reply's stream)", _kind(status, json.dumps(error)))


def _kind(status: int, text: str) -> ModelErrorKind:
    if status in (402, 403) or _FUTILE.search(text):
        return "fatal"
    if _OVERFLOW.search(text):
        return "overflow"
    if status in (408, 409, 429) or status >= 500 or "tool_use_failed" in text:
        return "transient"
    if _REASONING.search(text):
        return "reasoning"
    return "rejected" if status in (400, 413, 422) else "fatal"


def _message(body: Any) -> str:
    match body:
        case {"error": dict() | str() as inner} | {"message": str() as inner} | [inner]:
            return _message(inner)
    return " ".join(str(body or "no reason was given").split())


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) * unit):
                return max(seconds, 0)
    with suppress(KeyError, ValueError):
        return max(parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(), 0)
    return None
