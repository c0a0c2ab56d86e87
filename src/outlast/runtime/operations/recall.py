"""Reading an earlier call back from its journal, for the notice that a repeat of it gets."""

from contextlib import suppress
from typing import Any

from outlast import events as ev
from outlast.core.calls.facts import Recalled
from outlast.core.operations.doubts import quoted
from outlast.errors import JournalDamaged
from outlast.messages import AssistantMessage, Call, ToolMessage
from outlast.runtime.sessions.journal import Journal


async def recall(journal: Journal, success: ev.Success) -> Recalled:
    """`journal` is the one that holds the call, and has been folded."""
    asked = result = None
    with suppress(JournalDamaged):
        asked, result = [
            None if seq in journal.state.withheld else await journal.event(seq)
            for seq in (success.asked, success.result)
        ]
    found = result.message if isinstance(result, ev.Imported) else result
    arguments = _arguments(asked, success.call)
    if isinstance(asked, ev.Proposed | ev.Doubted) and asked.kind == "step":
        return Recalled(arguments, None)  # A step's value is for its body, and not for a model.
    if isinstance(found, ToolMessage) or (
        isinstance(found, ev.CallResult | ev.Resolved) and found.call == success.call
    ):
        return Recalled(arguments, quoted(found.content))
    return Recalled(arguments, None)


def _arguments(event: ev.Event | None, id: str) -> dict[str, Any] | None:
    match event.message if isinstance(event, ev.Imported) else event:
        case ev.Replied(parts=parts) | AssistantMessage(parts=parts):
            return next((part.arguments for part in parts if isinstance(part, Call) and part.id == id), None)
        case ev.Proposed() | ev.CallEdited() | ev.Doubted() as asked if asked.call == id:
            return asked.arguments
    return None
