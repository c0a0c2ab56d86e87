"""What an inbox item adds to the journal. Mail can be late or come twice, so each item is judged when it is read."""

from msgspec.structs import replace

from outlast import events as ev
from outlast.core import ids, notifications, pending, waits
from outlast.core.family import Family
from outlast.core.operation import Answer, Operation


def admit(family: Family, mail: ev.Posted) -> list[ev.Event]:
    """The events to record in the root for this mail: none if its moment has passed."""
    root = family.root
    if root.has_ended or mail.item in root.items:
        return []
    match mail:
        case ev.MessageQueued() | ev.InputRefused():
            counts = mail.request_id not in root.requests
        case ev.Signalled():
            counts = mail.request_id not in root.shared.signal_requests
        case ev.TurnStopping() | ev.SuspendRequested():
            turn = root.turn
            undoing = isinstance(mail, ev.SuspendRequested) and family.owes_undo(root)
            counts = turn is not None and turn.seq == mail.turn and (undoing or not turn.stopping)
        case ev.Notified():
            counts = mail.delivery not in root.shared.notified
        case ev.GaveUp():
            counts = mail.turn == notifications.work_in_hand(root)
        case ev.Resolved():
            return _resolution(family, mail)
        case _:
            counts = _is_awaited(family, mail)
    return [mail] if counts else []


def _is_awaited(family: Family, mail: Answer) -> bool:
    if isinstance(mail, ev.Decided):
        waiting = (q.wait for q in pending.holding_up(family) if q.operation and q.operation.id == mail.call)
        return any(wait and wait.question == mail.question and waits.in_time(mail, wait) for wait in waiting)
    if token := family.root.shared.tokens.get(mail.question):
        if token.answer:
            return False
        waiting = (operation.wait for _, operation in family.open_operations())
        wait = next((wait for wait in waiting if wait and wait.question == mail.question), None)
        return wait is None or isinstance(mail, ev.Expired) or waits.in_time(mail, wait)
    operation = family.find(mail.call)
    wait = operation.wait if operation else None
    if not operation or not wait or wait.question != mail.question:
        return False
    if waits.answer_to(operation, wait, family.root.shared):
        return False
    return isinstance(mail, ev.Expired) or waits.in_time(mail, wait)


def _resolution(family: Family, mail: ev.Resolved) -> list[ev.Event]:
    operation = family.root.doubts.get(mail.call)
    if operation is None or operation.doubt is None:
        return []
    mail = replace(mail, news=not family.is_open(mail.call))
    if mail.by == "late_result" and not mail.is_error and operation.ruled_out:
        ran = mail.ran or operation.ruled_out[0]  # An older Outlast does not say which attempt it was.
        if ran in operation.ruled_out:
            return _contradiction(family, operation, operation.doubt, replace(mail, ran=ran))
    stale = (operation.resolution and not mail.overrides) or mail.attempt not in (None, operation.doubt.attempt)
    return [] if stale else [mail]


def _contradiction(family: Family, operation: Operation, doubt: ev.Doubted, late: ev.Resolved) -> list[ev.Event]:
    """A call returned after it had been declared not to have happened. Its result outranks that opinion."""
    late = replace(late, overrides=operation.resolution is not None)
    own = family.find(operation.id)
    if operation.repeated or (own and own.repeated):
        trouble = "It has been repeated, so it may have taken effect twice"
    elif doubt.kind == "step" and not _is_part_of_open_call(family, operation.id):
        trouble = "The call that it was a step of has ended, so nothing has undone it or gone on from it"
    else:
        return [late]
    cause = f"it returned a result after it had been declared not to have happened. {trouble}"
    id = ids.step_id(doubt.call, "conflict", str(late.ran))
    return [replace(doubt, call=id, cause=cause, attempt=1, policy="ask", left_running=False, kind="conflict"), late]


def _is_part_of_open_call(family: Family, step_id: str) -> bool:
    return any(step.id == step_id for _, call in family.open_operations() for step in call.steps.values())
