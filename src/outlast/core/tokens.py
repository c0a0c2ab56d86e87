"""Callback tokens. Whoever holds one can answer its callback, so it is masked wherever it is only shown."""

import re
from typing import Any

import msgspec

from outlast.core.ids import is_session_id
from outlast.core.text import as_json

_MARK = "~cb"
_SECRET = re.compile(r"~cb[0-9a-f]{32}")
_SHOWN = re.compile(r"(?:~|%7[Ee])cb[0-9a-f]{8,32}")
"""A secret that has been cut short counts too, since its last few digits could be guessed."""
_UNFINISHED = re.compile(r"(?:%7?|(?:~|%7[Ee])(?:c|cb[0-9a-f]{0,31})?)\Z")


def make(root_id: str, secret: str) -> str:
    """`secret` is 32 random hex digits. The token is safe in a URL's path."""
    return f"{root_id}{_MARK}{secret}"


def root_of(token: object) -> str | None:
    """The root session that a token names, or None if it is not shaped like a token."""
    if not isinstance(token, str):
        return None
    root_id, mark, secret = token.partition(_MARK)
    return root_id if is_session_id(root_id) and _SECRET.fullmatch(mark + secret) else None


def mask(text: str) -> str:
    return _SHOWN.sub("~[masked]", text)


def mask_data(data: Any) -> Any:
    """A copy of JSON data, with its tokens masked."""
    return msgspec.json.decode(mask(as_json(data)))


def split_unfinished(text: str) -> tuple[str, str]:
    """Streamed text as what may be sent, and an end that may become a secret. `mask` needs a secret in one piece."""
    found = _UNFINISHED.search(text)
    return (text[: found.start()], found[0]) if found else (text, "")
