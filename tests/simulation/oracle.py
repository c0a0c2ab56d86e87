"""Judges each effect against what was durable at that moment, and each promise at the end. It imports no Outlast."""

import re
from dataclasses import dataclass
from itertools import pairwise

from tests.simulation import ledger as rules
from tests.simulation.ledger import ROOT, instant, plain_name, time_of
from tests.simulation.steps import StepLedger

RESULT_SECONDS = 4
"""Longer than the slowest disk needs for a result, and shorter than a slow tool."""
_LABEL, _NAME = re.compile(r"[A-Za-z0-9_-]{1,40}"), re.compile(r"[A-Za-z0-9_-]{1,64}")


@dataclass(eq=False)
class Run:
    """One execution of a tool, as the outside world saw it."""

    call: rules.Call
    request: object
    acted: bool = False
    output: str | None = None


def _asks_for(call, arguments):
    return all(call.arguments.get(name) == arguments[name] for name in ("order", "cents"))


def _before_a_token(result):
    return result["content"][: result.get("shown")].partition("~cb")[0]


def _lends_its_key(earlier, call):
    """Only a call that was answered `unknown` does: one that could still run again keeps its key to itself."""
    answered = earlier.result and earlier.result.get("outcome") == "unknown"
    return answered and instant(earlier.result) < instant(earlier.resolution or call.starts[0])


class Oracle(StepLedger):
    def __init__(self, fail, count, trace, process, writer):
        """`process()` is whoever runs now, and `writer()` whoever holds the root's lock."""
        super().__init__(fail, count, trace)
        self._process, self._writer = process, writer
        self.runs_by_key = {}
        self._sessions_by_cache_key = {}
        self._sent, self._acknowledged = {}, []
        self._answers = []

    def _require_writer(self, deed):
        self.require(self._process() is self._writer(), rules.ONE_WRITER, deed, "without the lock")

    # The disk

    def creating(self, session_id):
        self.require(not self._process().reader, rules.ONE_WRITER, "a reader made a file")
        if session_id not in (None, ROOT):
            self.require(session_id in self.owners, rules.OWNED_CHILDREN, session_id, "was made before its record")
            self.require(session_id not in self.confirmed, rules.OWNED_CHILDREN, session_id, "was made again")

    def writing(self, session_id, cut_to):
        self.require(not self._process().reader, rules.ONE_WRITER, "a reader wrote")
        if session_id:
            self._require_writer("a journal was written")
            if cut_to is not None and session_id in self.journals:
                synced = len(self.journals[session_id].lines)
                self.require(cut_to >= synced, rules.APPEND_ONLY, "synced lines were cut from", session_id)

    def announced(self, session_id, seq):
        self.require(seq <= self.journals[session_id].seq, rules.APPEND_ONLY, "event", seq, "was told before its sync")

    # Tools

    def user_code(self):
        self.require(not self._process().reader, rules.JOURNAL_IS_DATA, "reading ran user code")

    def tool_began(self, request, call_id, attempt):
        kind, arguments, key = request.tool, request.arguments, request.key
        self.user_code()
        self._require_writer("a tool ran")
        call = self.calls.get(call_id)
        start = call.starts[-1] if call and call.starts else {}
        recorded = start and "ran" not in start and start.get("attempt", 1) == attempt
        # An undo belongs to its step, whatever the step's tool is called by now.
        recorded = recorded and not call.result and (call.name in kind.names or call.kind == "undo")
        recorded = recorded and _asks_for(call, arguments)
        self.require(recorded, rules.INTENT_FIRST, kind.name, arguments, "ran with no synced start")
        start["ran"] = True
        self.require(not call.broken, rules.INTENT_FIRST, call, "ran though it came broken")
        self.require(all(d["approved"] for d in call.decisions.values()), rules.MAIL, call, "ran though it was denied")
        decided = [call.questions[question]["kind"] for question in call.decisions]
        approved = "approval" in decided or not kind.needs_approval(arguments)
        self.require(approved, rules.INTENT_FIRST, call, "was not approved")
        if len(call.starts) > 1:
            self.count("tool: run again")
            allowed = start["freed"] or ((kind.policy == "retry" or kind.read_only) and attempt <= 3)
            self.require(allowed, rules.NO_BLIND_REPEAT, call, "ran again, and nobody said that it may")
            self.require(call.key in (None, key), rules.NO_BLIND_REPEAT, call, "ran again under another key")
            if not start["freed"] and call.doubts and "process stopped" not in call.doubts[-1]["cause"]:
                self.count("tool: retried after a pause")
                pause = time_of(start["ts"]) - time_of(call.doubts[-1]["ts"])
                self.require(pause.total_seconds() > 0.4, rules.NO_BLIND_REPEAT, call, "was retried with no backoff")
        elif not kind.read_only:
            self._check_gate(kind, call, key)
        for other in self.runs_by_key.setdefault(key, []):
            same = _asks_for(other.call, arguments)
            self.require(same, rules.NO_BLIND_REPEAT, call, "took the key of", other.call)
        call.key, run = key, Run(call, request)
        call.runs.append(run)
        self.runs_by_key[key].append(run)
        return run

    def body_entered(self, call_id):
        self.user_code()
        self._require_writer("a resumable tool ran")
        call = self.calls.get(call_id)
        self.require(call and call.starts and not call.result, rules.INTENT_FIRST, "a body ran with no synced start")

    def _check_gate(self, kind, call, key):
        keys = []
        for earlier in call.unknown_before:
            if not earlier.runs or any(run.request.tool != kind for run in earlier.runs) or kind.rush is not None:
                continue  # The business oracle judges repeats across tools and deploys.
            if any(call.questions[question].get("doubt") == earlier.id for question in call.decisions):
                continue
            equal = earlier.arguments == call.arguments
            cleared = any(not found["happened"] for found in earlier.resolutions)
            if equal and (cleared or kind.policy == "retry"):
                keys += [earlier.key] if _lends_its_key(earlier, call) else []
            elif kind.identity:
                alike = all(earlier.arguments[name] == call.arguments[name] for name in kind.identity)
                self.require(cleared or not alike, rules.NO_BLIND_REPEAT, call, "may repeat", earlier)
            else:
                self.require(cleared or kind.policy == "retry", rules.NO_BLIND_REPEAT, call, "may repeat", earlier)
        if keys:
            self.count("gate: repeat under the first key")
            known = any(other.key == key and other is not call for other in self.calls.values())
            self.require(known, rules.NO_BLIND_REPEAT, call, "repeats a call under a new key")

    def tool_acted(self, run):
        acted = [other.request for other in run.call.runs if other.acted or other is run]
        unforeseen = [request for request in acted if not request.missed and request.tool.policy != "retry"]
        self.require(len(unforeseen) <= 1, rules.NO_BLIND_REPEAT, run.call, "took effect twice")
        run.acted = True

    def result_due(self, run):
        if not run.request.process.troubled:
            kept = run.call.result and run.output in run.call.result["content"]
            # An error does not settle an undo or a step's retry, so there it is recorded as a doubt.
            kept = kept or (run.call.parent and any(run.output in doubt["cause"] for doubt in run.call.doubts))
            self.require(kept, rules.RESULTS_AS_THEY_ARRIVE, run.call, "finished, but its result is not synced")

    # Requests to the model, as plain JSON

    def requested(self, cache_key, prefix, messages):
        self.user_code()
        self._require_writer("the model was asked")
        said = [message["content"] for message in messages if message["role"] == "user"]
        if cache_key not in self._sessions_by_cache_key:
            found = next((self.sessions_by_input[text] for text in said if text in self.sessions_by_input), None)
            self.require(found, rules.INTENT_FIRST, "the model got input that is not synced:", said)
            self._sessions_by_cache_key[cache_key] = found
        journal = self._sessions_by_cache_key[cache_key]
        self.require(journal.turn and not journal.unanswered, rules.INTENT_FIRST, "a request ran ahead of", journal.id)
        inputs = [text for text in said if not text.startswith("[Outlast]")]
        once = len(set(inputs)) == len(inputs) and inputs[len(inputs) - len(journal.inputs) :] == journal.inputs
        self.require(once, rules.MAIL, "the model got", inputs, "for", journal.inputs)
        checked = 0
        if journal.previous_request:
            old_prefix, old = journal.previous_request
            checked = len(old)
            stable = old_prefix == prefix and messages[:checked] == old
            self.require(stable, rules.STABLE_PREFIX, "a request of", journal.id, "does not extend the one before")
        self._check_history(journal, messages, checked)
        journal.previous_request = (prefix, messages)
        self._note_doubts(journal)
        return journal

    def _check_history(self, journal, messages, checked):
        def legal(condition, problem):
            self.require(condition, rules.EVERY_CALL_ANSWERED, "a provider would refuse the history:", problem)

        legal(messages[0]["role"] == "user", "no user message comes first")
        owed, labels = [], set()
        for index, message in enumerate(messages):
            if message["role"] == "tool":
                legal(owed and owed.pop(0) == message["label"], "a result is out of place")
                if index >= checked:
                    result = journal.results.get(message["seq"])
                    shown = result and _before_a_token(result) in message["content"]
                    self.require(shown, rules.ONLY_WHAT_IS_PROVED, "no synced result says", message)
                continue
            legal(not owed, "a call has no result")
            for part in message.get("parts", ()):
                if part["kind"] == "call":
                    legal(_LABEL.fullmatch(part["label"]) and _NAME.fullmatch(part["name"]), part)
                    legal(part["label"] not in labels, "a label is used twice")
                    labels.add(part["label"])
                    owed.append(part["label"])
        legal(not owed, "a call has no result")

    def _note_doubts(self, journal):
        journal.unknown_in_request = []
        for call in self.doubted.values():
            told_unknown = call.session is journal and call.result and call.result.get("outcome") == "unknown"
            told_unknown = told_unknown and call.kind == "call" and not call.receipt
            if not call.resolution and (told_unknown or instant(call.doubt) < journal.settled_at):
                journal.unknown_in_request.append(call)
            elif told_unknown and call.resolution and instant(call.resolution) < journal.settled_at:
                told = journal.told_at >= instant(call.resolution)
                self.require(told, rules.NO_BLIND_REPEAT, "the model never heard what became of", call)

    # What callers were promised

    def returned(self, result):
        root = self.journals[ROOT]
        if result.status != "completed":
            return
        self.require(result.output in root.completed_at, rules.APPEND_ONLY, "returned before its sync:", result.output)
        listed = {pending.idempotency_key for pending in result.unknown}
        for call in self.doubted.values():
            # A person's undo takes the call over. Whatever that leaves unknown is a doubt of its own.
            if not (call.resolution or call.reversal) and call.doubt["seq"] < root.completed_at[result.output]:
                self.count("caller: told of an unknown outcome")
                self.require(call.key in listed, rules.ONLY_WHAT_IS_PROVED, "the result hides the unknown", call)

    def sending(self, text):
        self._sent.setdefault(text, list(self._acknowledged))

    def sent(self, text):
        self._acknowledged.append(text)

    def asks_about_a_repeat(self, pending_id):
        return self.questions.get(plain_name(pending_id), {}).get("kind") == "repeat"

    def deadline(self, pending):
        """A request that a crash took before its sync is made again, under the same id and with a later deadline."""
        until = self.questions.get(plain_name(pending.id), {}).get("until")
        return max(time_of(until), pending.expires_at) if until else pending.expires_at

    def deciding(self, pending_id, arguments):
        self.shown.append((plain_name(pending_id), arguments))

    def answered(self, pending_id, event_type, **fields):
        """The journal must come to hold an event of this type, with these fields."""
        self._answers.append((pending_id, event_type, fields))

    def power_lost(self):
        """A reader can see a start before its sync. If the start is lost, an answer about it has no question left."""
        self._answers = [
            (pending_id, event_type, fields)
            for pending_id, event_type, fields in self._answers
            if event_type != "resolution"
            or ((call := self._call_named_by(pending_id)) and (call.starts or call.doubts))
        ]

    def _call_named_by(self, pending_id):
        return self.calls.get(re.split("[-.]", pending_id)[0])

    def cancelled(self, turn):
        root = self.journals[ROOT]
        if turn and turn is root.turn:
            turn.setdefault("replies_allowed", 2)  # One may be unsynced, and one being written.

    def finish(self):
        for journal in self.journals.values():
            invariant = rules.RUNS_END if journal.id == ROOT else rules.OWNED_CHILDREN
            self.require(not (journal.turn or journal.queue or journal.open), invariant, journal.id, "has work left")
            self.require(not journal.owes_a_turn, rules.MAIL, "a resolution with follow_up started no turn")
            at_rest = journal.seq <= 1 or journal.last["type"] in ("in_flight_end", "session_end")
            self.require(at_rest, invariant, journal.id, "is left in flight")
        for text in self._acknowledged:
            self.require(text in self.messages, rules.MAIL, "an acknowledged message is lost:", text)
        for index, text in enumerate(self.messages):
            self.require(
                set(self._sent.get(text, ())) <= set(self.messages[:index]), rules.MAIL, text, "jumped the queue"
            )
        for pending_id, event_type, fields in self._answers:
            self._check_answer(pending_id, event_type, fields)
        self.check_signals()

    def _check_answer(self, pending_id, event_type, fields):
        question = self.questions.get(plain_name(pending_id))
        if event_type != "decision":
            call = self._call_named_by(pending_id)
        else:
            call = question and self.calls[question["call"]]
        if not call:
            return  # A reader can see a question that then never becomes durable.
        recorded = {"resolution": call.resolutions, "answer": call.answers}.get(event_type)
        if recorded is None:
            recorded = [call.decisions[name] for name in call.decisions if plain_name(name) == plain_name(pending_id)]
        if any(all(event.get(name) == value for name, value in fields.items()) for event in recorded):
            return
        # Until the writer takes an answer from the inbox, the question can be withdrawn under it.
        self.count("mail: answer overtaken")
        if event_type == "resolution":
            ended_while_stuck = ("stuck", "partial") in pairwise(doubt.get("kind") for doubt in call.doubts)
            overtaken = any(event["by"] != "person" for event in recorded) or len(call.starts) > 1 or ended_while_stuck
        else:
            settled = question and question.get("doubt") and self.calls[question["doubt"]].resolutions
            overtaken = not recorded and (call.result.get("outcome") or settled)
        self.require(overtaken, rules.MAIL, "the acknowledged answer", fields, "to", call, "is lost")
