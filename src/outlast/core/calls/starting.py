"""What a call must pass before it starts: the hooks, the gate, and its approval."""

from datetime import datetime, timedelta
from typing import Any

from msgspec.structs import replace

from outlast import events as ev
from outlast.core.calls.facts import Action, Builtin, CheckApproval, CheckCall, Delegate, Facts, Run
from outlast.core.calls.gate import note_repeat, pass_gate
from outlast.core.calls.rules import Rules
from outlast.core.operations import amendments
from outlast.core.operations.operation import Operation
from outlast.core.state.matches import recorded_match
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
    if facts.match and facts.match != (recorded_match(start, operation.arguments) or operation.fingerprint):
        start = replace(start, match=facts.match)
    run = Run([*note_repeat(operation.doubt, operation), start] if operation.doubt else [start])
    if operation.kind == "undo":
        return run
    if facts.has_checks and not (operation.review.checked or operation.started):
        return CheckCall()
    if not tool.read_only and (not operation.started or operation.started.read_only):
        if not isinstance(gated := pass_gate(operation, facts, tool, start, now), Run):
            return gated
        run = gated
    if (tool.may_need_approval or operation.review.questions) and (action := approval(operation, facts, tool, now)):
        return action
    return Delegate() if tool.kind == "delegation" else endings.Enter(run.events) if tool.resumable else run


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
        detail = f"Its approval function {facts.needs_approval}"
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
