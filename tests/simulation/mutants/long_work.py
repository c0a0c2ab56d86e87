"""Faults in steps, waits, undo and background work."""

from collections import deque
from datetime import timedelta
from functools import partial

from msgspec.structs import replace

from outlast import events as ev
from outlast.core.calls import actions, tasks
from outlast.core.operations import reversal
from outlast.core.steps import endings, waits
from outlast.core.tree import mail
from outlast.core.tree.state import TreeState
from outlast.core.turns.decide import RunStart
from outlast.runtime.sessions import tree
from outlast.runtime.sessions.journal import Journal
from outlast.runtime.turns import calls, commands
from tests.simulation import ledger as rules
from tests.simulation.business import ACCOUNTED_FOR, APPROVED_AS_SHOWN, PAID_ONCE, UNDONE_ONCE
from tests.simulation.mutants import planting
from tests.simulation.mutants.planting import focused_on
from tests.simulation.scenario import has_long_work, is_about_payments
from tests.simulation.steps import FIRST_ANSWER_STANDS, UNDO
from tests.simulation.waits import WAITS_KEPT

mutant = partial(planting.mutant, suits=lambda seed: has_long_work(seed) and is_about_payments(seed))


# Steps


@mutant(PAID_ONCE, endings, "continuing", suits=focused_on("partly done"))
def start_a_partly_done_call_afresh(real, start, doubt):
    return start


@mutant(ACCOUNTED_FOR, endings.Endings, "left_behind", suits=focused_on("partly done"))
def hide_what_is_left_behind(real, self):
    return ""


@mutant(PAID_ONCE, actions, "after_interruption")
def run_an_interrupted_step_again(real, operation, *rest):
    return None if operation.kind == "step" else real(operation, *rest)


@mutant(UNDONE_ONCE, calls, "_misfit", suits=focused_on("bad deploys"))
def unwind_after_a_bad_deploy(real, *args):
    return None


# Undo


@mutant(UNDO, endings, "to_undo")
def undo_oldest_first(real, call):
    return real(call)[::-1]


@mutant(UNDO, TreeState, "owes_undo")
def cancel_without_undoing(real, self, state):
    return False


@mutant(UNDONE_ONCE, endings, "continuing", suits=focused_on("lost undos"))
def go_on_from_an_undone_step(real, start, doubt):
    return real(start, replace(doubt, steps=tuple(replace(step, undo=None) for step in doubt.steps)))


@mutant(UNDONE_ONCE, actions, "after_interruption", suits=focused_on("lost undos"))
def retry_an_undo(real, operation, *rest):
    return None if operation.kind == "undo" else real(operation, *rest)


@mutant(UNDONE_ONCE, endings.Endings, "_hand_over", suits=focused_on("a person's undo"))
def leave_an_undone_call_partly_done(real, self, result):
    return [] if self.call.reversal else real(self, result)


@mutant(UNDO, reversal, "obstacle", suits=focused_on("a person's undo, and crashes"))
def undo_while_a_step_may_still_land(real, doubt, doubts):
    return None if reversal.has_undo(doubt) else real(doubt, doubts)


@mutant(ACCOUNTED_FOR, reversal, "_add_step", suits=focused_on("a person's undo"))
def leave_a_step_out_of_a_persons_undo(real, call, found, stands):
    if not found.name.endswith("3"):
        real(call, found, stands)


# Waits


@mutant(WAITS_KEPT, waits, "is_due", suits=focused_on("sleeps"))
def wake_early(real, wait, now):
    return real(wait, now and now + timedelta(seconds=0.5))


@mutant(rules.RUNS_END, TreeState, "wake_at", suits=focused_on("sleeps"))
def forget_when_to_wake(real, self, state):
    return None


@mutant(WAITS_KEPT, tree, "_without_tokens", suits=focused_on("callbacks"))
def show_the_model_a_token(real, result):
    return result


@mutant(WAITS_KEPT, waits, "answer_to", suits=focused_on("callbacks"))
def lose_a_callbacks_value(real, operation, wait, shared):
    answer = real(operation, wait, shared)
    return replace(answer, value=None) if isinstance(answer, ev.Answered) and wait.kind == "callback" else answer


@mutant(WAITS_KEPT, Journal, "record")
def leave_a_signal_queued(real, self, event):
    recorded = real(self, event)
    if isinstance(event, ev.Answered) and event.signal:
        queue = self.state.shared.signals
        queue[event.signal] = deque([ev.Signalled(event.signal, event.value, posted=event.posted)])
    return recorded


@mutant(rules.MAIL, mail, "admit")
def drop_an_early_signal(real, tree_state, item):
    awaited = any(operation.kind == "signal" for _, operation in tree_state.open_operations())
    return [] if isinstance(item, ev.Signalled) and not awaited else real(tree_state, item)


@mutant(FIRST_ANSWER_STANDS, waits, "in_time", suits=focused_on("late signals"))
def take_a_signal_after_the_deadline(real, item, wait):
    return True


@mutant(APPROVED_AS_SHOWN, Journal, "record", suits=focused_on("expiring approvals"))
def take_expiry_for_approval(real, self, event):
    recorded = real(self, event)
    if isinstance(event, ev.Expired) and (operation := self.state.open.get(event.call)) and operation.review.questions:
        operation.review.answers[event.question] = ev.Decided(event.call, True)
    return recorded


# Background work


@mutant(PAID_ONCE, TreeState, "running_matches", suits=focused_on("background tasks"))
def run_a_repeat_of_an_open_task(real, *args):
    return ()


@mutant(rules.MAIL, commands, "entry_for_prompt", suits=focused_on("expiring approvals"))
def withdraw_a_wait_to_talk(real, *args):
    return RunStart.SUPERSEDE if (entry := real(*args)) is RunStart.TALK else entry


@mutant(rules.EVERY_CALL_ANSWERED, tasks, "notice", suits=focused_on("background tasks"))
def report_only_one_task(real, finished, withheld):
    return real(finished[:1], withheld)
