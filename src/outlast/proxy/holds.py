"""Asking the client's user about a held call, with an elicitation form."""

from typing import Any

from outlast.core.text import as_json, clip
from outlast.core.values import Happened, NotHappened, Pending
from outlast.toolsets.mcp.messages import Message, field

_APPROVAL: dict[str, bool | Happened | NotHappened] = {"Do not run it": False, "Run it": True}
_UNKNOWN: dict[str, bool | Happened | NotHappened] = {
    "The earlier call took effect": Happened(),
    "The earlier call had no effect": NotHappened(),
    "Do not run the new call": False,
    "Run the new call anyway": True,
}


def form(pending: Pending) -> Message:
    """The parameters of an `elicitation/create` request."""
    new = (pending.held.name, pending.held.arguments) if pending.held else (pending.tool, pending.arguments)
    text = f"Outlast is holding the call {new[0]}({clip(as_json(new[1]), 4_000)}). {pending.message}"
    if pending.idempotency_key:
        text += f" The earlier call's idempotency key was {pending.idempotency_key}."
    choices = list(_UNKNOWN if pending.kind == "unknown_outcome" else _APPROVAL)
    properties = {"decision": {"type": "string", "title": "Decision", "enum": choices}}
    return {"message": text, "requestedSchema": {"type": "object", "properties": properties, "required": ["decision"]}}


def answer_in(result: Any) -> bool | Happened | NotHappened | None:
    """What the user chose. None if the form was dismissed, as it is by a client that runs with no user."""
    if field(result, "action") == "decline":
        return False
    choice = field(result, "content", "decision") if field(result, "action") == "accept" else None
    return (_APPROVAL | _UNKNOWN).get(choice) if isinstance(choice, str) else None
