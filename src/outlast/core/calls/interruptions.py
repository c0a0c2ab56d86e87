"""What follows when an attempt has no result: `verify`, the tool's policy, or a person."""

from datetime import datetime, timedelta

from msgspec.structs import replace

from outlast import events as ev
from outlast.core.calls.facts import Action, Facts, Pause, Verify, is_wait
from outlast.core.operations.doubts import (
    CRASH,
    MAX_ATTEMPTS,
    doubt_id,
    refusal,
    synthetic,
    trusts_absence,
)
from outlast.core.operations.operation import Operation
from outlast.core.operations.phases import Running

FIRST_BACKOFF = 0.5
LONGEST_PAUSE = 5.0
"""A longer wait for `settle` becomes a timer, which holds no process."""


def after_interruption(operation: Operation, facts: Facts, now: datetime) -> Action | None:
    """None if the call has not been interrupted, or may run again."""
    tool, started = facts.tool, operation.started
    if started and started.read_only and isinstance(operation.phase, Running):
        if started.attempt >= MAX_ATTEMPTS:
            cause = facts.interruption or CRASH
            return [refusal(operation, f"The call failed {started.attempt} times. The last time, {cause}.")]
        return _backoff(operation, facts) if facts.interruption else None
    if (doubt := operation.unresolved) is None:
        return None
    if action := by_verify(doubt, operation, facts, now):
        return action
    policies = {doubt.policy, tool.if_interrupted if tool else "report"}
    retry = policies == {"retry"} and not facts.problem and operation.kind != "undo"
    # A step or an undo has no model to report to.
    if "ask" in policies or doubt.attempt >= MAX_ATTEMPTS or (operation.parent and not retry):
        return [wait_for_person(operation)]
    if not retry:
        cause = facts.findings.get(doubt_id(doubt), doubt.cause)
        return [synthetic(operation, "exception-before-results", "unknown", cause)]
    return None if doubt.cause == CRASH else _backoff(operation, facts)  # A restart has been pause enough.


def wait_for_person(operation: Operation) -> ev.CallWaiting:
    return ev.CallWaiting(operation.id, operation.tool, doubt=operation.id)


def _backoff(operation: Operation, facts: Facts) -> Pause | None:
    name = f"backoff {operation.attempt}"
    return None if name in facts.paused else Pause(name, FIRST_BACKOFF * 2 ** (operation.attempt - 1))


def by_verify(doubt: ev.Doubted, waiter: Operation, facts: Facts, now: datetime) -> Action | None:
    """What `verify` can do about a doubt that `waiter` needs settled. None if it can do nothing more."""
    if doubt.kind in ("undo", "conflict") or (tool := facts.verifier(doubt)) is None:
        return None
    if (name := doubt_id(doubt)) not in facts.verified:
        return Verify(doubt)
    if name in facts.fenced and not doubt.inherited:  # The session that a fork came from would try it again.
        doubt = replace(doubt, left_running=False)
    if (absent_at := facts.verified[name]) is None or not trusts_absence(doubt) or doubt.steps:
        return None
    settled_at = doubt.ts + timedelta(seconds=tool.settle)
    if not tool.settle or absent_at >= settled_at or name in facts.paused:
        return [ev.Resolved(doubt.call, False, "verify", attempt=doubt.attempt)]
    if (seconds := min((settled_at - now).total_seconds(), tool.settle)) <= LONGEST_PAUSE:
        return Pause(name, max(seconds, 0))
    return [ev.CallWaiting(waiter.id, waiter.tool, doubt.call, kind="timer", until=settled_at)]


def verify_before_closing(operation: Operation, facts: Facts, now: datetime) -> Action | None:
    """For a turn that a new prompt is about to end: what `verify` can settle at once."""
    action = by_verify(doubt, operation, facts, now) if (doubt := operation.unresolved) else None
    return None if isinstance(action, list) and is_wait(action) else action
