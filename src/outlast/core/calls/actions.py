"""What comes next for one operation: a pure function of the operation, some facts and the time.

The runtime runs all user code (validators, `approval`, `verify`, the tool) and hands in the answers as `Facts`.
"""

from datetime import datetime

from msgspec.structs import replace

from outlast import events as ev
from outlast.core.calls import tasks
from outlast.core.calls.approval import approval, request_approval
from outlast.core.calls.facts import Action, AskLedger, Delegate, Facts, Record, Run, is_wait
from outlast.core.calls.interruptions import after_interruption, by_verify, wait_for_person
from outlast.core.calls.starting import towards_start
from outlast.core.operations import amendments
from outlast.core.operations.doubts import (
    MAX_ATTEMPTS,
    closing_result,
    doubt_about,
    refusal,
)
from outlast.core.operations.operation import WAIT_KINDS, Operation
from outlast.core.operations.outcome import AttemptOutcome, Failed, Succeeded, Unknown
from outlast.core.operations.phases import Delegated, Inconsistent, Running
from outlast.core.steps import endings, waits
from outlast.core.text import clip
from outlast.messages import text_of


def next_action(operation: Operation, facts: Facts, now: datetime) -> Action:
    """For an open operation that is not blocked, and whose attempt, if it was interrupted, is on record as a doubt."""
    if isinstance(operation.phase, Delegated):
        return Delegate()
    if operation.resumable:
        return _next_for_body(operation, facts, now)
    if operation.happened:
        return [closing_result(operation, "exception-before-results")]
    if facts.ending:
        return _end_early(operation, facts, facts.ending, now)
    if operation.kind in WAIT_KINDS:
        return waits.next_for_wait(operation, facts.shared)
    if operation.review.questions and (refused := _refusal_text(operation)):
        return [refusal(operation, f"{refused}, so it was not run.{_reason_given(operation)}")]
    if operation.review.questions and (expiry := _expiry(operation, now)):
        return expiry
    if (operation.started or operation.doubt) and (action := after_interruption(operation, facts, now)):
        return action
    if edit := amendments.unapplied(operation):
        return [edit]
    if facts.problem and facts.tool and operation.review.edited_at and not operation.started:
        detail = f"{amendments.UNFIT_EDIT} {facts.problem}"
        return [request_approval(operation, facts.tool, operation.arguments, clip(detail, 2_000), now)]
    if facts.problem or facts.tool is None:
        return [refusal(operation, facts.problem or "Its tool is gone, so the call was not run.")]
    action = towards_start(operation, facts, facts.tool, now)
    if facts.tool.background and operation.call and not operation.receipt and _starts_or_waits(action):
        return [tasks.receipt(operation, facts.match)]
    return action


def closing_events(operation: Operation, facts: Facts) -> Record:
    """What `next_action` gives for an `ending` that settles no doubts. It needs no tool, so any writer can close."""
    action = next_action(operation, facts, datetime.min)
    if not isinstance(action, list):
        raise Inconsistent(f"call {operation.id} cannot be closed")
    return action


def _starts_or_waits(action: Action) -> bool:
    if isinstance(action, AskLedger):
        action = action.granted
    return isinstance(action, Run | Delegate | endings.Enter) or (isinstance(action, list) and is_wait(action))


def _next_for_body(operation: Operation, facts: Facts, now: datetime) -> Action:
    """For a resumable call that has started."""
    body, found = endings.Endings(operation, facts.session_id, facts.agent_path, facts.shared), operation.happened
    if found and not found.is_error:
        return body.completed(found.content)
    ending = facts.ending
    was_closing = operation.doubt and operation.doubt.event.kind == "partial"
    if found or was_closing:  # If it is found to have failed, a person gave it up.
        return body.ended_early(ending.reason if ending else None)
    if (ending.settles_doubts if ending else operation.body.failure is not None) and endings.owes_undo(operation):
        return endings.Unwind()
    if ending or operation.body.failure is not None:
        return body.ended_early(ending.reason if ending else None)
    if operation.unresolved:
        return [wait_for_person(operation)]
    if refused := _refusal_text(operation):
        return body.ended_early(None, f"{refused}, so it went no further.{_reason_given(operation)}")
    if expiry := _expiry(operation, now):
        return expiry
    if facts.tool is None or not facts.tool.resumable:
        return body.stuck("its tool is gone, or is no longer resumable")
    if facts.problem:
        return body.stuck("its arguments no longer fit its tool")
    if operation.review.last_approval and (request := approval(operation, facts, facts.tool, now)):
        return request  # A deploy has changed the defaults that the rest of the body would run with.
    if operation.doubt and operation.started and operation.doubt.event.attempt >= operation.attempt:
        return endings.Enter([replace(operation.started, attempt=operation.doubt.event.attempt + 1)])
    if isinstance(operation.phase, Running) and operation.phase.entries >= MAX_ATTEMPTS:
        return body.stuck(f"its process stopped {MAX_ATTEMPTS} times in its body, which recorded nothing new")
    return endings.Enter([ev.BodyEntered(operation.id)])


def conclude(operation: Operation, outcome: AttemptOutcome, facts: Facts) -> Record:
    """What to record when an attempt ends. A success also settles the earlier attempts under its key."""
    id, tool, open_doubts = operation.id, operation.tool, facts.shared.unresolved
    earlier = [call for call, key in open_doubts.items() if key == operation.key] if open_doubts else []
    match outcome:
        case Succeeded(content, form):
            result = ev.CallResult(id, tool, content, form=form if operation.proposal else "text")
            return [*(ev.Resolved(call, True, "retry", content, form=form) for call in earlier), result]
        case Failed(content) if operation.parent and (earlier or operation.kind == "undo"):
            # A body must not go on as if such a step had had no effect, or as if such an undo had worked.
            cause = f"attempt {operation.attempt} ended in an error ({clip(text_of(content), 500)})"
            return [doubt_about(operation, facts.session_id, facts.agent_path, cause)]
        case Failed(content):
            content = f"{text_of(content)}\nAn earlier attempt may have taken effect." if earlier else content
            return [ev.CallResult(id, tool, content, is_error=True)]
        case Unknown(cause, left_running):
            doubt = doubt_about(operation, facts.session_id, facts.agent_path, cause, left_running)
            return [doubt] if operation.may_be_acting else []


def _end_early(operation: Operation, facts: Facts, ending: endings.Ending, now: datetime) -> Action:
    if (doubt := operation.unresolved) and ending.settles_doubts:
        return by_verify(doubt, operation, facts, now) or [wait_for_person(operation)]
    return [*waits.withdrawal(operation), closing_result(operation, ending.reason)]


def _refusal_text(operation: Operation) -> str | None:
    """How the call was refused, if it was."""
    for answer in operation.review.answers.values():
        if isinstance(answer, ev.Expired):
            return "Nobody approved this call before its approval expired"
        if isinstance(answer, ev.Decided) and not answer.approved:
            return "A person denied this call"
    return None


def _reason_given(operation: Operation) -> str:
    reasons = (answer.reason for answer in operation.review.answers.values() if isinstance(answer, ev.Decided))
    return "".join(f" The reason given: {reason}" for reason in reasons if reason)


def _expiry(operation: Operation, now: datetime) -> waits.Expire | None:
    wait = operation.wait
    if wait and wait.kind == "approval" and wait.question not in operation.review.answers and waits.is_due(wait, now):
        return waits.Expire(ev.Expired(operation.id, wait.question))
    return None
