"""What an inbox item adds to the journal. Mail can be late or come twice, so each item is judged when it is read."""

from msgspec.structs import replace

from outlast import events as ev
from outlast.core import ids
from outlast.core.operations import reversal
from outlast.core.operations.operation import Answer, Doubt
from outlast.core.state.inputs import UnansweredMessage
from outlast.core.steps import waits
from outlast.core.text import digest
from outlast.core.tree import notifications, pending
from outlast.core.tree.state import TreeState


def admit(tree: TreeState, mail: ev.Posted) -> list[ev.Event]:
    """The events to record in the root for this mail: none if its moment has passed."""
    root = tree.root
    if root.has_ended or mail.item in root.items:
        return []
    match mail:
        case ev.MessageQueued(interactive=True) if mail.request_id not in root.inputs.requests:
            return [_unless_repeated(root.inputs.unanswered, mail)]
        case ev.MessageQueued() | ev.InputRefused():
            counts = mail.request_id not in root.inputs.requests
        case ev.Signalled():
            counts = mail.request_id not in root.shared.signal_requests
        case ev.TurnStopping() | ev.SuspendRequested():
            turn = root.turn
            undoing = isinstance(mail, ev.SuspendRequested) and tree.owes_undo(root)
            counts = turn is not None and turn.seq == mail.turn and (undoing or not turn.stopping)
        case ev.Notified():
            counts = mail.delivery not in root.shared.notified
        case ev.GaveUp():
            counts = mail.turn == notifications.work_in_hand(root)
        case ev.UndoRequested():
            counts = mail.call in root.shared.unresolved and not obstacle_to_undo(
                tree, root.shared.doubts[mail.call].event
            )
        case ev.Resolved():
            return _resolution(tree, mail)
        case _:
            counts = _is_awaited(tree, mail)
    return [mail] if counts else []


def _unless_repeated(earlier: UnansweredMessage | None, mail: ev.MessageQueued) -> ev.Event:
    """A double click sends one message under two request ids."""
    if earlier is None or earlier.digest != digest(mail.content):
        return mail
    reason = "it repeats the message that is being answered"
    return ev.InputRefused(reason, mail.request_id, repeats=earlier.request_id, item=mail.item, posted=mail.posted)


def obstacle_to_undo(tree: TreeState, doubt: ev.Doubted) -> str | None:
    """Why a person cannot have this call undone now. One operation at a time has a call's steps."""
    for _, operation in tree.open_operations() if doubt.kind == "partial" else ():
        if operation.id == doubt.call:
            return "it has not ended yet. Resume the session first"
        if operation.started and operation.started.continues == doubt.call:
            return "another call has taken over its steps"
    return reversal.obstacle(doubt, tree.root.shared.doubts)


def _is_awaited(tree: TreeState, mail: Answer) -> bool:
    if isinstance(mail, ev.Decided):
        for _, asker, asked, *_ in pending.holding_up(tree, mail.call):
            if asker and asked and (asker.id, asked.question) == (mail.call, mail.question):
                is_another = not mail.approved or mail.arguments is not None or asker.review.counts(mail.by, asked)
                return is_another and waits.in_time(mail, asked)
        return False
    if token := tree.root.shared.tokens.get(mail.question):
        if token.answer:
            return False
        waiting = (operation.wait for _, operation in tree.open_operations())
        wait = next((wait for wait in waiting if wait and wait.question == mail.question), None)
        return wait is None or isinstance(mail, ev.Expired) or waits.in_time(mail, wait)
    operation = tree.find(mail.call)
    wait = operation.wait if operation else None
    if not operation or not wait or wait.question != mail.question:
        return False
    if isinstance(mail, ev.Expired):  # A signal that is queued in time still counts.
        return not waits.answer_to(operation, wait, tree.root.shared)
    return wait.question not in operation.review.answers and waits.in_time(mail, wait)


def _resolution(tree: TreeState, mail: ev.Resolved) -> list[ev.Event]:
    if (doubt := tree.root.shared.doubts.get(mail.call)) is None:
        return []
    if mail.call in tree.reversals() and not mail.overrides:  # Only the end of its reversal settles it.
        return []
    mail = replace(mail, news=not tree.is_open(mail.call))
    if mail.by == "late_result" and not mail.is_error and doubt.ruled_out:
        ran = mail.ran or doubt.ruled_out[0]  # If it names no attempt, assume the worst.
        if ran in doubt.ruled_out:
            return _contradiction(tree, doubt, replace(mail, ran=ran))
    stale = (doubt.resolution and not mail.overrides) or mail.attempt not in (None, doubt.event.attempt)
    return [] if stale else [mail]


def _contradiction(tree: TreeState, doubt: Doubt, late: ev.Resolved) -> list[ev.Event]:
    """A call returned after it had been declared not to have happened. Its result outranks that opinion."""
    late = replace(late, overrides=doubt.resolution is not None)
    own = tree.find(doubt.id)
    if doubt.repeated or (own and own.doubt and own.doubt.repeated):
        trouble = "It has been repeated, so it may have taken effect twice"
    elif doubt.event.kind == "step" and not _is_part_of_open_call(tree, doubt.id):
        trouble = "The call that it was a step of has ended, so nothing has undone it or gone on from it"
    else:
        return [late]
    cause = f"it returned a result after it had been declared not to have happened. {trouble}"
    id = ids.step_id(doubt.id, "conflict", str(late.ran))
    conflict = replace(doubt.event, call=id, cause=cause, attempt=1, policy="ask", left_running=False, kind="conflict")
    return [conflict, late]


def _is_part_of_open_call(tree: TreeState, step_id: str) -> bool:
    return any(step.id == step_id for _, call in tree.open_operations() for step in call.body.steps.values())
