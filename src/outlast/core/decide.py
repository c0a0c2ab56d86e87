"""What comes next for an open turn."""

from enum import Enum, auto

from outlast import events as ev
from outlast.core.family import Family
from outlast.core.gate import signature, verdict
from outlast.core.state import State, Turn
from outlast.core.values import Limits

WARN_AFTER_FAILED_ROUNDS = 5
STOP_AFTER_FAILED_ROUNDS = 10
MAX_MALFORMED = 3
MAX_PAUSES = 10
MAX_INVALID_ANSWERS = 3


class Step(Enum):
    ASK = auto()
    WORK = auto()
    WAIT = auto()
    RECONCILE = auto()
    FINISH = auto()
    CLOSE = auto()


def next_for_turn(state: State, family: Family, limits: Limits, overspent: str | None) -> Step | ev.Event:
    """An event to record, or a step to take. `overspent` names a budget that this turn or one above has used up."""
    turn = state.open_turn
    if turn.stopping:
        return Step.CLOSE
    if turn.open and not family.waiting(state):
        return stop(turn, overspent) if overspent and not _children_at_work(turn) else Step.WORK
    reply = turn.reply
    if turn.unreported or (reply and reply.stop == "tool_use"):
        return Step.RECONCILE
    if turn.open:
        return stop(turn, overspent) if overspent else Step.WAIT
    reason = overspent or _exhausted(turn, limits)
    if reply and reply.stop == "refused":
        return stop(turn, f"refused ({reply.detail})" if reply.detail else "refused")
    if reply and reply.stop == "truncated":
        return stop(turn, "truncated")
    if reply and reply.stop == "end" and (reason or not state.queue):
        return Step.FINISH
    if reason:
        return stop(turn, reason)
    return _news(state, family.root) or _warning(turn) or (ev.Steered() if state.queue else Step.ASK)


def stop(turn: Turn, reason: str) -> ev.TurnStopping:
    return ev.TurnStopping(turn.seq, "stopped", reason)


def _children_at_work(turn: Turn) -> bool:
    # They stop themselves, and may have an answer already.
    return any(call.child for call in turn.open.values())


def _exhausted(turn: Turn, limits: Limits) -> str | None:
    if turn.failed_rounds >= STOP_AFTER_FAILED_ROUNDS:
        return "circuit_breaker"
    if turn.stalls >= (MAX_PAUSES if turn.reply else MAX_MALFORMED):
        return "paused" if turn.reply else "malformed-stop-reason"
    if turn.invalid_answers >= MAX_INVALID_ANSWERS:
        return "invalid_output"
    return "steps" if limits.steps is not None and turn.steps >= limits.steps else None


def _news(state: State, root: State) -> ev.Notice | None:
    lines = [
        f"[Outlast] The call {signature(doubt.record)}, whose outcome was unknown, {verdict(doubt.resolution)}"
        for doubt in root.doubts.values()
        if doubt.resolution and doubt.resolution.news and doubt.resolution.seq > state.context.heard
    ]
    return ev.Notice("resolutions", "\n".join(lines), heard=root.seq) if lines else None


def _warning(turn: Turn) -> ev.Notice | None:
    if turn.failed_rounds < WARN_AFTER_FAILED_ROUNDS or turn.warned:
        return None
    return ev.Notice(
        "failures",
        f"[Outlast] Every tool call has failed for {turn.failed_rounds} rounds in a row, and the turn stops at "
        f"{STOP_AFTER_FAILED_ROUNDS}. Try another way, or tell the user what is wrong.",
    )


def reconciliations(turn: Turn, timestamp: int) -> list[ev.ReconciliationEvent]:
    """The events owed for synthetic results and for a malformed reply."""
    owed = []
    for reason in dict.fromkeys(reason for _, reason in turn.unreported):
        calls = [call for call, why in turn.unreported if why == reason]
        labels, names = [call.label for call in calls], [call.name for call in calls]
        owed.append(ev.ReconciliationEvent(len(calls), labels, names, reason, timestamp))
    if turn.reply and turn.reply.stop == "tool_use":
        owed.append(ev.ReconciliationEvent(0, [], [], "malformed-stop-reason", timestamp, is_malformed=True))
    return owed
