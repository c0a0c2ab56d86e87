"""One line for each thing that an operator would want to know. Arguments, results and errors' texts stay out of it."""

import logging
from typing import Any

from outlast import events as ev
from outlast.core.state.session import State

log = logging.getLogger("outlast")
NOTABLE = frozenset({ev.Doubted, ev.Resolved, ev.CallWaiting, ev.CallResult, ev.TurnEnd, ev.InFlightEnd})


def note(
    level: int, event: str, text: str, state: State, *, exc_info: BaseException | None = None, **names: Any
) -> None:
    """`text` may refer to any of the `extra` fields, as in `%(tool)s`."""
    if log.isEnabledFor(level):
        start = state.start
        extra = {
            "outlast_event": event,
            "session_id": start.id,
            "root_id": start.root or start.id,
            "agent": start.agent,
        }
        log.log(level, f"Session %(session_id)s: {text}", extra | names, extra=extra | names, exc_info=exc_info)


def observe(event: ev.Event, state: State) -> None:
    """For an event that has just become durable, so that nothing is logged twice or logged and then lost."""
    match event:
        case ev.CallResult(repeats=str()):
            text = "a repeat of %(tool)s was not run, and got a notice."
            note(logging.INFO, "recorded_answer", text, state, tool=event.tool, call_id=event.call)
        case ev.Doubted():
            text = "the outcome of a call to %(tool)s is unknown."
            note(
                logging.WARNING, "doubt", text, state, tool=event.tool, call_id=event.call, session_id=event.session_id
            )
        case ev.Resolved():
            # Whoever was warned of a doubt must see that it is over, unless a person has just said so.
            level = logging.INFO if event.by == "person" else logging.WARNING
            outcome = "not happened" if not event.happened else "an error" if event.is_error else "happened"
            text = "an unknown outcome was resolved as %(outcome)s, by %(by)s."
            note(level, "resolution", text, state, outcome=outcome, by=event.by, call_id=event.call)
        case ev.CallWaiting(kind="doubt" | "repeat" | "effect") if event.doubt != event.call:
            text = "a call to %(tool)s is held, since it may be a repeat."
            note(logging.INFO, "hold", text, state, tool=event.tool, call_id=event.call)
        case ev.TurnEnd(status="stopped"):
            # A provider's or a hook's words follow in brackets.
            note(
                logging.WARNING, "stopped", "its turn stopped: %(reason)s.", state, reason=str(event.reason).split()[0]
            )
        case ev.InFlightEnd(reason="failed"):
            note(logging.WARNING, "stopped", "its turn failed, and can be resumed.", state, reason="failed")
