"""How one attempt at an operation ended."""

from typing import Any, Literal

from msgspec import Struct

from outlast import events as ev
from outlast.messages import Content


class Succeeded(Struct, frozen=True):
    content: Content
    form: ev.ValueForm = "text"


class Failed(Struct, frozen=True):
    """It is known to have had no effect."""

    content: Content


class Unknown(Struct, frozen=True):
    """It may have taken effect."""

    cause: str
    left_running: bool = False
    """Whether it may yet do so."""
    quotes_error: bool = False
    """Whether `cause` holds the text of the tool's exception."""


KnownOutcome = Succeeded | Failed
AttemptOutcome = Succeeded | Failed | Unknown


def resolution(
    call: str, outcome: KnownOutcome, by: Literal["person", "verify", "late_result"], **more: Any
) -> ev.Resolved:
    """The record that a call in doubt had this outcome."""
    if isinstance(outcome, Failed):
        return ev.Resolved(call, True, by, outcome.content, is_error=True, **more)
    return ev.Resolved(call, True, by, outcome.content, form=outcome.form, **more)
