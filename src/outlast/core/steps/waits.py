"""The operations that only wait: timers, signals, callbacks and questions."""

from datetime import datetime
from typing import NamedTuple

from outlast import events as ev
from outlast.core.operations.operation import Answer, Operation
from outlast.core.state.shared import SharedState
from outlast.core.text import as_json

EXPIRED = "It expired."
"""The content of the result of a wait whose deadline passed."""


class Expire(NamedTuple):
    """Send this through the inbox. An answer takes the same way, so only one of the two can be first."""

    mail: ev.Expired


def is_due(wait: ev.CallWaiting, now: datetime | None) -> bool:
    return wait.until is not None and now is not None and wait.until <= now


def in_time(mail: ev.Mail, wait: ev.CallWaiting) -> bool:
    return wait.until is None or mail.posted is None or mail.posted <= wait.until


def answer_to(operation: Operation, wait: ev.CallWaiting, shared: SharedState) -> Answer | None:
    """The recorded answer to a wait or, for a signal, the one that can be recorded now."""
    if wait.kind == "callback":
        token = shared.tokens.get(wait.question)
        return token.answer if token else ev.Expired(operation.id, wait.question)
    if answer := operation.review.answers.get(wait.question):
        return answer
    queue = shared.signals.get(operation.arguments["name"]) if wait.kind == "signal" else None
    if queue and in_time(queue[0], wait):
        return ev.Answered(operation.id, wait.question, queue[0].value, signal=queue[0].name, posted=queue[0].posted)
    return None


def decided_at(operation: Operation, shared: SharedState, now: datetime) -> datetime:
    """When a wait that can now end was answered or fell due. Of several such waits, the earliest ends first."""
    wait = operation.wait
    answer = wait and answer_to(operation, wait, shared)
    return (answer.posted if isinstance(answer, ev.Answered) else wait and wait.until) or now


def next_for_wait(operation: Operation, shared: SharedState) -> list[ev.Event] | Expire:
    """For a wait that has an answer, or is due."""
    wait, id, tool = operation.wait, operation.id, operation.tool
    if wait is None or wait.kind == "timer":
        return [ev.CallResult(id, tool, "null", form="json")]
    answer = answer_to(operation, wait, shared)
    if answer is None:
        return Expire(ev.Expired(id, wait.question))
    if not isinstance(answer, ev.Answered):
        return [ev.CallResult(id, tool, EXPIRED, is_error=True, form="unusable")]
    if not answer.seq:
        return [answer]
    if answer.error is not None:
        return [ev.CallResult(id, tool, answer.error, is_error=True)]
    return [ev.CallResult(id, tool, as_json(answer.value), form="json")]


def expired(result: ev.CallResult) -> bool:
    return result.is_error and result.form == "unusable"


def withdrawal(operation: Operation) -> list[ev.Event]:
    """A wait that ends early gives back a signal that it had already taken, so that no signal is lost."""
    answer = operation.review.answers.get(operation.id)
    if isinstance(answer, ev.Answered) and answer.signal is not None:
        once = f"returned by {operation.id}"  # After a crash, the same wait may be withdrawn again.
        return [ev.Signalled(answer.signal, answer.value, once, returned=True, posted=answer.posted)]
    return []
