"""What comes next for a turn. `actions.py` decides for each of its operations."""

from datetime import datetime
from enum import Enum, auto

from outlast import events as ev
from outlast.core.calls import tasks
from outlast.core.operations.doubts import signature, verdict
from outlast.core.state.session import State
from outlast.core.state.turn import Turn
from outlast.core.text import digest
from outlast.core.tree import pending
from outlast.core.tree.state import TreeState
from outlast.core.values import Limits
from outlast.messages import Content

WARN_AFTER_FAILED_ROUNDS = 5
STOP_AFTER_FAILED_ROUNDS = 10
MAX_MALFORMED = 3
MAX_PAUSES = 10
MAX_INVALID_ANSWERS = 3


class RunStart(Enum):
    """What a call of `run` or `resume` does to a root session."""

    START = auto()
    RESUME = auto()
    SUPERSEDE = auto()
    """End the open turn, and then start one."""
    TALK = auto()
    """Give the prompt to the open turn as a message."""
    UNDO = auto()
    """Undo a partly done call. That needs no turn, and the model hears of it in the next one."""
    END_RUN = auto()
    """No work is left, but the last writer died before it had recorded that."""
    NOTHING = auto()


def entry_for_prompt(tree: TreeState, prompt: Content, request_id: str | None, now: datetime) -> RunStart:
    """For a prompt whose request id, if it has one, is new."""
    state = tree.root
    # Without a request id, the same prompt is a retry if its turn is open, or ended but never returned to its caller.
    unfinished = state.last if state.turn or not state.runs.last_stop else None
    if request_id is None and unfinished and unfinished.prompt == digest(prompt):
        return entry_for_resume(tree, now)
    if not state.turn:
        return RunStart.START
    if (tree.talks(state) and state.turn.open and not state.turn.stopping) or tree.owes_undo(state):
        return RunStart.TALK
    return RunStart.SUPERSEDE


def entry_for_resume(tree: TreeState, now: datetime) -> RunStart:
    state = tree.root
    if state.end:
        return RunStart.NOTHING
    if state.turn:
        # A list goes by the last line, so one that says runnable must be replaced even if there is no work.
        listed_as_runnable = not state.runs.last_stop or state.runs.last_stop.runnable
        return RunStart.RESUME if listed_as_runnable or tree.runnable(state, now) else RunStart.NOTHING
    if state.inputs.queue or state.shared.follow_up:
        return RunStart.START
    if tree.ready_reversal(state):
        return RunStart.UNDO
    return RunStart.NOTHING if state.runs.last_stop else RunStart.END_RUN


class TurnStep(Enum):
    ASK = auto()
    CHECK_INPUT = auto()
    WORK = auto()
    WAIT = auto()
    RECONCILE = auto()
    GIVE_RECEIPTS = auto()
    """Make the waiting calls background tasks, so that the model can reply to a message."""
    FINISH = auto()
    CLOSE = auto()


def next_for_turn(
    state: State, tree: TreeState, limits: Limits, overspent: str | None, now: datetime, has_input_hook: bool = False
) -> TurnStep | ev.Event:
    """An event to record, or a step to take. `overspent` names a budget that this turn or one above has used up."""
    turn = state.open_turn
    if turn.stopping:
        if not tree.owes_undo(state):
            return TurnStep.CLOSE
        return TurnStep.WAIT if tree.waiting(state, now) else TurnStep.WORK
    for operation in tree.awake(state, turn.unanswered, now):
        if not tree.blocked(state, operation, now):
            return stop(turn, overspent) if overspent and not _children_at_work(turn) else TurnStep.WORK
    reply = turn.reply
    if turn.unreported or (reply and reply.stop == "tool_use"):
        return TurnStep.RECONCILE
    if turn.unanswered:
        if overspent:
            return stop(turn, overspent)
        if tree.owes_reply(state):
            return TurnStep.CHECK_INPUT if has_input_hook and state.inputs.unchecked else _make_way(turn, tree)
        return TurnStep.WAIT if tree.waiting(state, now) else TurnStep.WORK
    reason = overspent or _exhausted(turn, limits)
    if reply and reply.stop == "refused":
        return stop(turn, f"refused ({reply.detail})" if reply.detail else "refused")
    if reply and reply.stop == "truncated":
        return stop(turn, "truncated")
    answered = reply is not None and reply.stop == "end"
    if answered and not turn.tasks and (reason or not state.inputs.queue):
        return TurnStep.FINISH
    if reason:
        running = not all(tree.blocked(state, task, now) for task in turn.open.values())
        return TurnStep.WORK if running and not overspent else stop(turn, reason)
    if turn.finished_tasks:
        return tasks.notice(turn.finished_tasks, state.withheld)
    if answered and not state.inputs.queue:
        return TurnStep.WAIT if tree.waiting(state, now) else TurnStep.WORK
    if tree.root.shared.resolved and (notice := _resolutions(state, tree.root)):
        return notice
    if has_input_hook and state.inputs.unchecked:
        return TurnStep.CHECK_INPUT
    return (turn.failed_rounds and _warning(turn)) or (ev.Steered() if state.inputs.queue else TurnStep.ASK)


def stop(turn: Turn, reason: str) -> ev.TurnStopping:
    return ev.TurnStopping(turn.seq, "stopped", reason)


def _make_way(turn: Turn, tree: TreeState) -> TurnStep | ev.TurnStopping:
    """A person who writes instead of deciding withdraws what they were asked, unless that would abandon work."""
    asks = not tree.talks(tree.root) and any(item.operation for item in pending.holding_up(tree))
    if asks and len(turn.open) == len(turn.unanswered):
        return ev.TurnStopping(turn.seq, "cancelled", "superseded")
    return TurnStep.GIVE_RECEIPTS


def _children_at_work(turn: Turn) -> bool:
    # They stop themselves, and may have an answer already.
    return any(operation.child for operation in turn.unanswered.values())


def _exhausted(turn: Turn, limits: Limits) -> str | None:
    if turn.failed_rounds >= STOP_AFTER_FAILED_ROUNDS:
        return "circuit_breaker"
    if turn.stalls >= (MAX_PAUSES if turn.reply else MAX_MALFORMED):
        return "paused" if turn.reply else "malformed-stop-reason"
    if turn.invalid_answers >= MAX_INVALID_ANSWERS:
        return "invalid_output"
    return "steps" if limits.steps is not None and turn.steps >= limits.steps else None


def _resolutions(state: State, root: State) -> ev.Notice | None:
    """Tell the model what became of the calls whose outcome it was told is unknown."""
    untold: dict[str, str] = {}
    for seq, id in reversed(root.shared.resolved):
        if seq <= state.history.told_through_seq:
            break
        if (doubt := root.shared.doubts.get(id)) and doubt.resolution:
            call = signature(doubt.event)
            untold[id] = f"[Outlast] The call {call}, whose outcome was unknown, {verdict(doubt.resolution)}"
    return ev.Notice("resolutions", "\n".join(reversed(untold.values())), root.seq, tuple(untold)) if untold else None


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
