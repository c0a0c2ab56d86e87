"""What a call must pass before it starts: the hooks, the gate, its approval and the ledger."""

from datetime import datetime

from msgspec.structs import replace

from outlast import events as ev
from outlast.core.calls.approval import approval
from outlast.core.calls.claiming import claim
from outlast.core.calls.facts import Action, Builtin, CheckCall, Delegate, Facts, Record, Run
from outlast.core.calls.gate import note_repeat, pass_gate
from outlast.core.calls.rules import Rules
from outlast.core.ledger.caps import charges_of
from outlast.core.operations.operation import Operation
from outlast.core.state.matches import recorded_match


def towards_start(operation: Operation, facts: Facts, tool: Rules, now: datetime) -> Action:
    if tool.kind == "builtin":
        return Builtin()
    if facts.follows:
        return [ev.CallWaiting(operation.id, operation.tool, kind="match", on=(facts.follows,))]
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
        once=tool.once,
        charges=charges_of(facts.caps) if facts.caps else (),
    )
    if facts.match and facts.match != (recorded_match(start, operation.arguments) or operation.fingerprint):
        start = replace(start, match=facts.match)
    run = Run([*note_repeat(operation.doubt, operation), start] if operation.doubt else [start])
    if operation.kind == "undo":
        return run
    if facts.has_checks and not (operation.review.checked or operation.started):
        return CheckCall()
    planned: Action = run
    if not tool.read_only and (not operation.started or operation.started.read_only or operation.was_paused):
        planned = pass_gate(operation, facts, tool, start, now)
    if isinstance(planned, Run) and (tool.may_need_approval or operation.review.questions):
        planned = approval(operation, facts, tool, now) or planned
    if tool.kind == "delegation":
        return Delegate() if isinstance(planned, Run) else planned
    if not tool.read_only and (
        isinstance(planned, Run) or (isinstance(planned, list) and _ledger_comes_first(planned))
    ):
        return claim(operation, facts, tool, planned, now)
    return planned


def _ledger_comes_first(planned: Record) -> bool:
    """It does before a notice and before any question to a person, but a brief wait or a replay needs no check."""
    last = planned[-1]
    if isinstance(last, ev.CallWaiting):
        return last.takes_answer
    return isinstance(last, ev.CallResult) and last.repeats is not None
