"""The journal oracle's reading of resumable calls: their steps, waits and undos. It imports no Outlast."""

import hashlib
import json
from itertools import takewhile

from tests.simulation import ledger as rules
from tests.simulation.ledger import ROOT, Call, Ledger, time_of

UNDO = "undo is complete, newest first"
FIRST_ANSWER_STANDS = "the first of answer and expiry stands"


def _succeeded(call):
    """A late result counts too, although the step was already closed as not started."""
    late = call.resolution and call.resolution["happened"] and call.resolution["by"] == "late_result"
    return call.result and not (call.resolution if late else call.result).get("is_error")


def _to_undo(call):
    """The steps that ran, have an undo, and have not had it proposed yet, oldest first."""
    proposed = {step.step_name for step in call.steps if step.kind == "undo"}
    ran = [step for step in call.steps if step.kind == "step" and step.started_as("undoable") and _succeeded(step)]
    return sorted((step for step in ran if step.step_name not in proposed), key=lambda step: step.result["seq"])


def _reversal_id(call_id):
    """No event names the operation that a person's undo opens."""
    return hashlib.blake2b(f'["{call_id}","reversal",""]'.encode(), digest_size=16).hexdigest()[:12]


class StepLedger(Ledger):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._queued, self._recorded_signals, self._acknowledged_signals = [], set(), {}
        self.deployed, self.interruptions = False, 0
        """Whether the code has ever changed, and how often a writer has died or failed."""
        self._answers_by_question = {}
        self._taken, self._missed_deadlines = set(), []

    @property
    def _cancelling(self):
        stopping = self.journals[ROOT].stopping
        return bool(stopping and stopping["reason"] == "cancelled")

    def _proposed(self, journal, event):
        parent, kind, name = journal.open.get(event["parent"]), event["kind"], event["name"]
        self.require(parent and parent.started_as("resumable"), rules.INTENT_FIRST, "no open body proposed", event)
        self.require(event["call"] not in self.calls, rules.NO_BLIND_REPEAT, "a step was proposed twice:", event)
        self.count(f"proposed: {kind}")
        if kind == "undo":
            self.require(parent.failed or self._cancelling, UNDO, parent, "is undone with no failure or cancel")
            unsettled = [step for step in parent.steps if step.started_as("undoable") and not step.result]
            self.require(not unsettled, UNDO, "an undo is proposed before these are settled:", *unsettled)
            self.require([step.step_name for step in _to_undo(parent)][-1:] == [name], UNDO, "out of turn:", event)
        else:
            self.require(not parent.failed, UNDO, parent, "took a step after it had failed")
        step = Call(event["call"], journal, event["tool"], event["arguments"], kind=kind, parent=parent, step_name=name)
        step.until = event.get("until")
        self.calls[step.id] = journal.open[step.id] = step
        parent.steps.append(step)

    def _undo_requested(self, root, event):
        """It opens a call that has already failed, with the steps that the partly done one left standing."""
        partial = self.calls[event["call"]]
        is_partial = partial.doubts and partial.doubts[-1].get("kind") == "partial" and not partial.resolution
        self.require(is_partial, UNDO, partial, "is not partly done, but is to be undone")
        call = Call(_reversal_id(partial.id), root, partial.name, partial.arguments, kind="reversal", failed=True)
        self.require(not partial.reversal, UNDO, partial, "is to be undone twice")
        call.starts.append({"resumable": True})
        self.calls[call.id] = root.open[call.id] = partial.reversal = call
        for left in partial.doubts[-1]["steps"]:
            seq, stands = left.get("seq", 0), left.get("undoable")
            if unsure := self.calls.get(left.get("doubt") or left.get("undo")):
                self.require(found := unsure.resolution, UNDO, partial, "is to be undone while in doubt about", unsure)
                happened = found["happened"] and not found.get("is_error")
                stands = stands and happened == ("doubt" in left)
                seq = max(seq, found["seq"]) if "doubt" in left else seq
            if stands:
                step = Call("", root, left["tool"], left["arguments"], kind="step", step_name=left["name"])
                step.starts, step.result = [{"undoable": True}], {"seq": seq}
                call.steps.append(step)

    def _doubt(self, root, event):
        super()._doubt(root, event)
        call, kind = self.calls[event["call"]], event.get("kind", "call")
        healthy = call.kind not in ("call", "step", "undo", "reversal", "conflict") or (call.steps and kind == "call")
        self.require(not healthy, rules.ONLY_WHAT_IS_PROVED, call, "has no effect of its own, yet is in doubt")
        if kind == "stuck":
            explained = self.interruptions >= 3 if event["cause"].startswith("its process stopped") else self.deployed
            self.require(explained, rules.ONLY_WHAT_IS_PROVED, call, "is stuck for no reason:", event["cause"])

    def _turn_stopping(self, journal, event):
        waiting = journal.turn.get("talks") and journal.open_in_turn and not journal.stopping
        self.require(not waiting or event["reason"] != "superseded", rules.MAIL, "a prompt withdrew", *journal.open)
        super()._turn_stopping(journal, event)

    def _body_failed(self, journal, event):
        self._open_call(journal, event, rules.EVERY_CALL_ANSWERED).failed = True

    def _body_ended(self, call, event):
        left_open = [step for step in call.steps if not step.result]
        self.require(not left_open, rules.EVERY_CALL_ANSWERED, call, "ended before", *left_open)
        if _succeeded(call):
            return
        decided = call.cancelled or any(found["happened"] and found["by"] == "person" for found in call.resolutions)
        stopping = call.kind != "reversal" and call.session.stopping
        if not decided and (stopping["reason"] == "cancelled" if stopping else call.failed):
            self.require(not _to_undo(call), UNDO, call, "ended with no undo of", *_to_undo(call))
        undone = {step.step_name for step in call.steps if step.kind == "undo" and _succeeded(step)}
        acted = [step for step in call.steps if any(run.acted and not run.request.missed for run in step.runs)]
        if any(step.kind == "step" and step.step_name not in undone for step in acted):
            self.count("result: partly done")
            self.require("partly done" in event["content"], rules.ONLY_WHAT_IS_PROVED, call, "hides an effect:", event)
            self.require(call.doubt, rules.NO_BLIND_REPEAT, call, "is partly done, but the root has no doubt on record")

    # Waits

    def _signal(self, _, event):
        given_back = not event.get("item")
        self.require(given_back or event["value"] not in self._recorded_signals, rules.MAIL, "came twice:", event)
        self._recorded_signals.add(event["value"])
        self._queued.append(event["value"])

    def _answer(self, _, event):
        if event.get("signal"):
            self.require(event["value"] in self._queued, rules.MAIL, "no queued signal fits", event)
            older = takewhile(event["value"].__ne__, self._queued)
            self.require(self._taken >= set(older), rules.MAIL, event["value"], "jumped the queue of signals")
            self._queued = [value for value in self._queued if value != event["value"]]
            self._taken.add(event["value"])
        self._answers_by_question[event["question"]] = event
        # The root's line may be durable before that of the child whose wait takes a signal that was queued.
        if (call := self.calls.get(event["call"])) and call.kind != "token":
            self.require(not call.answers, FIRST_ANSWER_STANDS, call, "was answered twice")
            call.answers.append(event)

    def _wait_ended(self, call, event):
        inherited = any(step["name"] == call.step_name for step in call.parent.starts[-1].get("steps", ()))
        if event.get("outcome") or inherited or call.kind == "token":
            return  # It was withdrawn, is carried over from a partly done call, or waits for nothing.
        answer = self._answers_by_question.get(call.arguments.get("token", call.id))
        if call.kind == "timer" or event.get("form") == "unusable":
            self.count(f"wait: {call.kind} fell due")
            due = call.until and time_of(event["ts"]) >= time_of(call.until)
            self.require(due and not answer, FIRST_ANSWER_STANDS, call, "ended before its time:", event)
            if call.kind == "signal":
                self._missed_deadlines.append(call)
        else:
            self.count(f"wait: {call.kind} answered")
            self.require(answer and json.loads(event["content"]) == answer["value"], rules.MAIL, call, "got", event)
            in_time = not call.until or time_of(answer["posted"]) <= time_of(call.until)
            self.require(in_time, FIRST_ANSWER_STANDS, call, "took an answer that was sent after its deadline")

    def signalled(self, value, time):
        self._acknowledged_signals.setdefault(value, time)

    def check_signals(self):
        for value, time in self._acknowledged_signals.items():
            self.require(value in self._recorded_signals, rules.MAIL, "an acknowledged signal is lost:", value)
            for call in self._missed_deadlines:
                passed_over = time <= time_of(call.until) and value not in self._taken
                self.require(not passed_over, FIRST_ANSWER_STANDS, call, "expired although", value, "came in time")
