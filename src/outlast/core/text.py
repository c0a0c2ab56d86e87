"""Small rules for text that enters a journal."""

import hashlib
import re
from typing import Any

import msgspec

from outlast.messages import Attachment, as_reference

_SURROGATES = re.compile("[\ud800-\udfff]")


def scrub(value: Any) -> Any:
    """JSON-like data with each lone surrogate replaced by U+FFFD."""
    if isinstance(value, str):
        if value.isascii() or not _SURROGATES.search(value):
            return value
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {scrub(key): scrub(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [scrub(item) for item in value]
    return value


def as_json(value: Any) -> str:
    try:
        return msgspec.json.encode(value).decode()
    except UnicodeEncodeError:  # A lone surrogate is rare, and looking for one first would cost more.
        return msgspec.json.encode(scrub(value)).decode()


def digest(*values: Any) -> str:
    """128 bits, in hex. It is the same for content whether or not its attachments have been loaded."""
    named = [list(map(_by_name, value)) if type(value) is tuple else value for value in values]
    return hashlib.blake2b(msgspec.json.encode(named), digest_size=16).hexdigest()


def _by_name(part: Any) -> Any:
    return as_reference(part) if isinstance(part, Attachment) else part


def clip(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def describe(error: BaseException) -> str:
    try:
        message = str(error)
    except Exception:  # An exception's own __str__ is user code too.
        message = ""
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
