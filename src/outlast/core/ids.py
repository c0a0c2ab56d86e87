"""Session ids, and the identities that derive from a session's nonce."""

import re

from outlast.core.text import clip, digest
from outlast.errors import UsageError

NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
"""What every provider accepts as a tool's name."""
_SESSION_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,127}")


def is_session_id(text: object) -> bool:
    return isinstance(text, str) and _SESSION_ID.fullmatch(text) is not None and ".." not in text


def check_session_id(text: str) -> str:
    if not is_session_id(text):
        raise UsageError(
            f"{clip(repr(text), 150)} is not a session id: use at most 128 letters, digits and '._@-', "
            "start with a letter or digit, and leave out '..'."
        )
    return text


def call_id(nonce: str, seq: int, index: int, content: object = None) -> str:
    """With its content in the id, an approval of a call that a crash unrecorded fits no other at the same place."""
    return digest(nonce, seq, index, content)[:12]


def call_key(nonce: str, call: str) -> str:
    """Shaped as a version 4 UUID, which is the one form that every service takes."""
    bits = digest(nonce, call)
    return f"{bits[:8]}-{bits[8:12]}-4{bits[13:16]}-8{bits[17:20]}-{bits[20:]}"


def child_id(name: str, operation_id: str) -> str:
    return f"{name}-{digest(operation_id)[:16]}".lstrip("_-")


def step_id(parent: str, kind: str, name: str) -> str:
    """The same on every replay, whatever the order in which the steps are reached."""
    return digest(parent, kind, name)[:12]
