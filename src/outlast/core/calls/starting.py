"""What a call must pass before it starts: the hooks, the gate, and its approval."""

from datetime import datetime, timedelta
from typing import Any

from msgspec.structs import replace

from outlast import events as ev
from outlast.core.calls import tasks
from outlast.core.calls.facts import Action, Builtin, CheckApproval, CheckCall, Delegate, Facts, Record, Run
from outlast.core.calls.gate import Match, Rules, may_retry
from outlast.core.calls.interruptions import by_verify
from outlast.core.operations import amendments
from outlast.core.operations.doubts import (
    MAX_ATTEMPTS,
    call_text,
    signature,
    verdict,
)
from outlast.core.operations.operation import Doubt, Operation
from outlast.core.steps import endings
from outlast.core.text import digest


def towards_start(operation: Operation, facts: Facts, tool: Rules, now: datetime) -> Action:
    if tool.kind == "builtin":
        return Builtin()
    start = ev.CallStarted(
        operation.id,
        operation.tool,
        operation.attempt + 1,
        "retry" if tool.read_only else tool.if_interrupted,
        verifiable=tool.verifiable,
        identity=tool.identity,
        read_only=tool.read_only,
        undoable=tool.undoable,
        resumable=tool.resumable,
    )
    run = Run([*_repeats(operation.doubt, operation), start] if operation.doubt else [start])
    if operation.kind == "undo":
        return run
    if facts.has_checks and not (operation.review.checked or operation.started):
        return CheckCall()
    if facts.open_task:
        return [tasks.already_open(operation, facts.open_task)]
    may_be_held = facts.shared.doubts or facts.open_undos or operation.proposal
    if may_be_held and not tool.read_only and (not operation.started or operation.started.read_only):
        if not isinstance(gated := _gate(operation, facts, tool, start, now), Run):
            return gated
        run = gated
    if (tool.may_need_approval or operation.review.questions) and (action := approval(operation, facts, tool, now)):
        return action
    return Delegate() if tool.kind == "delegation" else endings.Enter(run.events) if tool.resumable else run


def _repeats(earlier: Doubt, operation: Operation) -> Record:
    """If a late result comes for `earlier`, this record shows that a person must be told."""
    may_come = earlier.ruled_out and earlier.event.left_running and not earlier.repeated
    return [ev.Repeated(earlier.id, operation.id)] if may_come else []


def _gate(operation: Operation, facts: Facts, tool: Rules, start: ev.CallStarted, now: datetime) -> Action:
    """Hold a call that may repeat one in doubt, answer it from that call's outcome, or let it run."""
    if facts.open_undos:
        return [ev.CallWaiting(operation.id, operation.tool, kind="undo", on=facts.open_undos)]
    before: Record = []
    for match in facts.earlier():
        earlier, doubt = match.doubt, match.doubt.event
        if endings.belongs_to(operation, earlier.id):
            continue
        before += _repeats(earlier, operation)
        same_call = match.by == "arguments" and match.relation == "same"
        reworded = match.by == "identity" and match.relation == "same" and not start.continues
        goes_on = (same_call or reworded) and tool.resumable and doubt.steps
        if goes_on and not earlier.happened:
            start = endings.continuing(start, doubt)
        # It was freed to finish the earlier call's work. If that is finished by now, it could only start over.
        freed = _freed(operation, earlier) and not (goes_on and earlier.happened)
        if freed or not _was_open(earlier, operation):
            continue
        if earlier.happened:
            if doubt.kind != "undo" and (action := _already_happened(operation, match, earlier.happened)):
                return action
        elif earlier.resolution or (same_call and may_retry(tool, doubt) and doubt.attempt < MAX_ATTEMPTS):
            # Reuse the earlier call's key only if that call will never be retried. Otherwise two calls could run
            # under one key.
            closed = earlier.resolution.news if earlier.resolution else not facts.is_open(earlier.id)
            if same_call and closed and doubt.key and not tool.resumable:
                start = replace(start, key=doubt.key, attempt=doubt.attempt + 1)
        else:
            return by_verify(doubt, operation, facts, now) or [_hold(operation, earlier, "doubt")]
    caution = operation.proposal and operation.proposal.caution
    if caution and f"{operation.id}.again" not in operation.review.answers:
        question = f"{operation.id}.again"
        return [ev.CallWaiting(operation.id, operation.tool, detail=caution, kind="repeat", question=question)]
    return Run([*before, start])


def _was_open(earlier: Doubt, operation: Operation) -> bool:
    """Whether the doubt was open when the call was asked for. If it was settled later, the caller did not know."""
    if operation.proposal and operation.proposal.follows == earlier.id:
        return True
    if not earlier.resolution and earlier.event.kind in ("undo", "conflict"):
        return True
    if operation.kind == "guarded":
        return True  # Its host is told of no resolution, so it is matched only with calls that the host has not seen.
    resolution, asked_at = earlier.resolution, (operation.as_of, operation.review.edited_at)  # An edit asks anew.
    return any(earlier.first_seq <= seq and (not resolution or resolution.seq > seq) for seq in asked_at)


def _freed(operation: Operation, earlier: Doubt) -> bool:
    """Whether a person has said that this call, with its present arguments, may run in spite of that doubt."""
    edited = operation.review.edit.seq if operation.review.edit else 0
    holds = (
        name for name, wait in operation.review.questions.items() if wait.doubt == earlier.id and wait.seq > edited
    )
    return any(name in operation.review.answers for name in holds)


def _hold(operation: Operation, earlier: Doubt, kind: ev.WaitKind, detail: str | None = None) -> ev.CallWaiting:
    question = f"{earlier.id}-{operation.id}" + (f".{operation.review.edit.seq}" if operation.review.edit else "")
    return ev.CallWaiting(operation.id, operation.tool, earlier.id, detail, kind, question)


def _already_happened(operation: Operation, match: Match, found: ev.Resolved) -> Record | None:
    equal = match.by == "arguments" and match.relation != "vanished"
    earlier = f"the earlier call {signature(match.doubt.event)} {verdict(found)}"
    if operation.call:
        text = f"This call was not run, because {earlier}"
        if not equal:
            text += "\nThe two calls differ. If you meant this one as a separate action, ask for it again."
        return [ev.CallResult(operation.id, operation.tool, text, found.is_error)]
    # A program cannot read an explanation and ask again, so a step gets the earlier value only if it is the same call.
    if equal:
        return [ev.CallResult(operation.id, operation.tool, found.content, found.is_error, form=found.form)]
    if match.by == "name" and operation.parent:
        return None
    detail = f"{call_text(operation.tool, operation.arguments)} may be a repeat, since {earlier}"
    return [_hold(operation, match.doubt, "repeat", detail)]


def approval(operation: Operation, facts: Facts, tool: Rules, now: datetime) -> Action | None:
    """None if the call may run with the arguments that it has now."""
    asked = last_approval(operation)
    detail = None
    if asked:
        if asked.question not in operation.review.answers:
            return [asked]
        if amendments.approves(operation, asked, facts.shown):
            return None
        by_hook = operation.review.edit and not operation.review.edit.decision and operation.review.edit.seq > asked.seq
        changer = "a hook" if by_hook else "a deploy"
        detail = f"This call was approved, but {changer} has changed the arguments that it would run with."
    elif not tool.may_need_approval or facts.needs_approval is False:
        return None
    elif facts.needs_approval is None:
        return CheckApproval()
    elif isinstance(facts.needs_approval, str):
        detail = f"Its approval function raised {facts.needs_approval}"
    return [request_approval(operation, tool, facts.shown, detail, now)]


def request_approval(
    operation: Operation, tool: Rules, shown: dict[str, Any] | None, detail: str | None, now: datetime
) -> ev.CallWaiting:
    first = not last_approval(operation) and not operation.started
    question = operation.id if first else f"{operation.id}.{digest(len(operation.review.questions), shown)[:6]}"
    until = None if tool.approval_timeout is None else now + timedelta(seconds=tool.approval_timeout)
    return ev.CallWaiting(operation.id, operation.tool, None, detail, "approval", question, shown, until)


def last_approval(operation: Operation) -> ev.CallWaiting | None:
    return next((wait for wait in reversed(operation.review.questions.values()) if wait.kind == "approval"), None)
