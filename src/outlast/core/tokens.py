"""Callback tokens. Whoever holds one can answer its callback, so it is masked wherever it is only shown."""

import re

from outlast.core.ids import is_session_id

_MARK = "~cb"
_SECRET = re.compile(r"(?:~|%7[Ee])cb[0-9a-f]{32}")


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
    return _SECRET.sub("~[masked]", text)
