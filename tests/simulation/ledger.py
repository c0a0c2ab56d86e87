"""The oracle's own reading of the journals: raw JSON, line by line as it becomes durable. It imports no Outlast."""

import json
import re
from dataclasses import dataclass, field
from datetime import datetime

ROOT = "root"
SECRET = "sk-simulated-secret"

INTENT_FIRST = "1 intent first"
RESULTS_AS_THEY_ARRIVE = "2 results as they arrive"
NO_BLIND_REPEAT = "3 no blind repeat"
EVERY_CALL_ANSWERED = "4 every call answered"
ONLY_WHAT_IS_PROVED = "5 only what is proved"
ONE_WRITER = "6 one writer"
APPEND_ONLY = "7 append only"
OWNED_CHILDREN = "8 owned children"
JOURNAL_IS_DATA = "9 the journal is data"
STABLE_PREFIX = "10 stable prefix"
MAIL = "mail arrives once, in order"
RUNS_END = "every run ends"
NO_SURPRISE = "no unexpected error"


@dataclass(eq=False)
class Call:
    id: str
    session: "Journal"
    name: str
    arguments: dict
    broken: bool = False
    reply: int = 0
    """The `seq` of the reply that asked for it."""
    unknown_before: list = field(default_factory=list)
    """The calls that were in doubt for the request that produced it."""
    starts: list = field(default_factory=list)
    runs: list = field(default_factory=list)
    key: str | None = None
    result: dict | None = None
    doubt: dict | None = None
    doubts: list = field(default_factory=list)
    resolution: dict | None = None
    """Of its latest doubt."""
    resolutions: list = field(default_factory=list)
    questions: dict = field(default_factory=dict)
    decisions: dict = field(default_factory=dict)
    """By the name of the question."""
    answers: list = field(default_factory=list)
    kind: str = "call"
    parent: "Call | None" = None
    step_name: str = ""
    steps: list = field(default_factory=list)
    """Of a resumable call: its steps, waits and undos."""
    until: str | None = None
    failed: bool = False
    reversal: "Call | None" = None
    """Of a partly done call: the operation that undoes it for a person."""
    receipt: dict | None = None
    cancelled: bool = False
    child: str | None = None
    delivered: bool = False

    def started_as(self, option):
        return bool(self.starts and self.starts[-1].get(option))

    def __str__(self):
        return f"{self.name}({self.arguments}) [{self.id} in {self.session.id}]"


@dataclass(eq=False)
class Journal:
    id: str
    lines: bytes = b""
    seq: int = 0
    last: dict | None = None
    turn: dict | None = None
    stopping: dict | None = None
    open: dict = field(default_factory=dict)
    untold: list = field(default_factory=list)
    """The background calls that have ended, and of which the model has had no notice."""
    results: dict = field(default_factory=dict)
    queue: list = field(default_factory=list)
    inputs: list = field(default_factory=list)
    """The prompts and messages delivered since the history was last cut."""
    answers: list = field(default_factory=list)
    completed_at: dict = field(default_factory=dict)
    """By the answer, the `seq` at which its turn ended."""
    owes_a_turn: bool = False
    settled_at: str = ""
    """The time of the last thing that the model was given, which no later request can predate."""
    told_at: str = ""
    unknown_in_request: list = field(default_factory=list)
    previous_request: tuple | None = None
    """None once an event allows the prefix to change."""

    @property
    def open_in_turn(self):
        """A person's undo belongs to no turn."""
        return [id for id, call in self.open.items() if (call.parent or call).kind != "reversal"]

    @property
    def unanswered(self):
        return [call for call in self.open.values() if call.kind == "call" and not call.receipt]


class Ledger:
    def __init__(self, fail, count, trace):
        self._fail, self.count, self.trace = fail, count, trace
        self.journals = {ROOT: Journal(ROOT)}
        self.calls, self.doubted = {}, {}
        self.owners, self.confirmed = {}, set()
        self.messages, self.items, self.request_ids = [], set(), set()
        self.sessions_by_input = {}
        self.questions = {}
        """Each `call_waiting` that names a question, by that name."""
        self.shown = []
        """The question and the arguments of each call that a person set out to approve or deny."""

    def require(self, condition, invariant, *problem):
        if not condition:
            self._fail(invariant, " ".join(map(str, problem)))

    def stored(self):
        return b"".join(journal.lines for journal in self.journals.values())

    def durable(self, session_id, data):
        journal = self.journals.get(session_id) or self.journals.setdefault(session_id, Journal(session_id))
        self.require(data.startswith(journal.lines), APPEND_ONLY, "synced lines changed in", session_id)
        new = data[len(journal.lines) : data.rfind(b"\n") + 1]
        self.require(SECRET.encode() not in new, JOURNAL_IS_DATA, "a secret is stored in", session_id)
        journal.lines += new
        for line in new.decode().split("\n")[:-1]:
            self.trace(session_id, line)
            try:
                event = json.loads(line)
            except ValueError:
                self._fail(APPEND_ONLY, f"{session_id} holds a line that is no JSON: {line!r}")
            self._read(journal, event)

    def _read(self, journal, event):
        journal.seq += 1
        kind = event["type"]
        self.require(event["seq"] == journal.seq, APPEND_ONLY, "seq", journal.seq, "of", journal.id, "is", event)
        self.require((kind == "session_start") == (journal.seq == 1), APPEND_ONLY, "misplaced", event)
        if item := event.get("item"):
            self.require(item not in self.items, MAIL, "an inbox item came twice:", event)
            self.items.add(item)
        self.count(f"event: {kind}")
        if read := getattr(self, f"_{kind}", None):
            read(journal, event)
        journal.last = event

    def _open_call(self, journal, event, invariant):
        self.require(event["call"] in journal.open, invariant, "its call is not open:", event)
        return journal.open[event["call"]]

    # Turns

    def _turn_start(self, journal, event):
        self.require(not journal.turn, EVERY_CALL_ANSWERED, "a turn began inside another in", journal.id)
        journal.turn, journal.settled_at, journal.owes_a_turn = event, instant(event), False
        self._steered(journal, event)
        if "prompt" in event:
            self._deliver(journal, event["prompt"])
        if journal.id != ROOT:
            self._delivery(journal, event)
        elif request_id := event.get("request_id"):
            self.require(request_id not in self.request_ids, MAIL, "a request began two turns:", event)
            self.request_ids.add(request_id)

    def _message(self, journal, event):
        self.require(event["content"] not in self.messages, MAIL, "a message came twice:", event)
        self.messages.append(event["content"])
        journal.queue.append(event["content"])

    def _steered(self, journal, _):
        while journal.queue:
            self._deliver(journal, journal.queue.pop(0))

    def _deliver(self, journal, text):
        journal.inputs.append(text)
        self.sessions_by_input[text] = journal

    def _reply(self, journal, event):
        self.require(journal.turn and not journal.unanswered, EVERY_CALL_ANSWERED, "a reply came too soon:", event)
        if "replies_allowed" in journal.turn:
            self.require(journal.turn["replies_allowed"], MAIL, "the turn went on after an acknowledged cancel")
            journal.turn["replies_allowed"] -= 1
        journal.answers.append("".join(part["text"] for part in event["parts"] if part["kind"] == "text"))
        for part in event["parts"]:
            if part["kind"] == "call":
                self.require(part["id"] not in self.calls, EVERY_CALL_ANSWERED, "two calls share", part["id"])
                broken = "fault" in part or event.get("stop") == "truncated"
                name, arguments, unknown = part["name"], part["arguments"], journal.unknown_in_request
                call = Call(part["id"], journal, name, arguments, broken, event["seq"], unknown)
                self.calls[call.id] = journal.open[call.id] = call

    def _notice(self, journal, event):
        self.count(f"notice: {event['topic']}")
        if event["topic"] == "resolutions":
            journal.told_at = instant(event)
        if event["topic"] == "tasks":
            told = re.findall(r"^Task (\w+),", event["text"], re.MULTILINE)
            ended = [call.id for call in journal.untold]
            self.require(sorted(told) == sorted(ended), EVERY_CALL_ANSWERED, "the tasks", ended, "ended, but", event)
            journal.untold, journal.settled_at = [], instant(event)

    def _turn_stopping(self, journal, event):
        journal.stopping = journal.stopping or event

    def _turn_end(self, journal, event):
        self.require(journal.turn and not journal.open_in_turn, EVERY_CALL_ANSWERED, "a turn ended with", *journal.open)
        status = journal.stopping["status"] if journal.stopping else "completed"
        self.require(event["status"] == status, MAIL, "a turn that was to be", status, "ended with", event)
        self.count(f"turn: {status} {event.get('reason', '').partition(' (')[0]}".strip())
        if status == "completed":
            journal.completed_at[journal.answers[-1]] = event["seq"]
        last_word = status != "completed" or not journal.untold
        self.require(last_word, EVERY_CALL_ANSWERED, "a turn completed with no notice of", *journal.untold)
        journal.turn, journal.stopping, journal.untold = None, None, []

    def _configured(self, journal, _):
        journal.previous_request = None

    _reasoning_dropped = _configured

    def _compaction(self, journal, _):
        journal.previous_request, journal.inputs = None, []

    _rewind = _compaction

    # Calls

    def _call_started(self, journal, event):
        call = self._open_call(journal, event, NO_BLIND_REPEAT)
        self.require(not journal.stopping or call.kind == "undo", MAIL, call, "started after its turn was stopped")
        freed = call.resolution and not call.resolution["happened"]
        call.starts.append(event | {"freed": freed})
        if freed:
            call.doubt = call.resolution = None
            del self.doubted[call.id]

    def _call_result(self, journal, event):
        call = self._open_call(journal, event, EVERY_CALL_ANSWERED)
        call.result = journal.results[event["seq"]] = event
        del journal.open[call.id]
        if call.receipt:
            journal.untold.append(call)
        elif call.kind == "call":
            journal.settled_at = instant(event)
        outcome, text = event.get("outcome"), event["content"]
        if outcome:
            self.count(f"result: {outcome}{' delegation' if call.child else ''}")
            self.require(f"[{outcome}]" in text and event.get("is_error"), ONLY_WHAT_IS_PROVED, "unclear:", event)
        if call.child:
            self._settlement(call, event)
        elif call.started_as("resumable"):
            self._body_ended(call, event)
        elif call.kind not in ("call", "step", "undo"):
            self._wait_ended(call, event)
        elif call.started_as("read_only"):
            self.require(outcome != "unknown", ONLY_WHAT_IS_PROVED, call, "only reads, yet is said to be unknown")
        elif outcome == "not_started":
            cleared = not call.starts or (call.resolution and not call.resolution["happened"])
            acted = any(run.acted and not run.request.missed for run in call.runs)
            self.require(cleared and not acted, ONLY_WHAT_IS_PROVED, call, "is said not to have started")
        elif outcome == "unknown":
            self.require(call.starts, ONLY_WHAT_IS_PROVED, call, "never started, yet is said to be unknown")
            self.require(call.doubt, NO_BLIND_REPEAT, call, "is unknown, but the root has no doubt on record")
        elif call.starts:
            real = [run.output for run in call.runs if run.output]
            real += [found["content"] for found in call.resolutions if found["happened"]]
            refused = event.get("is_error") and call.resolution and not call.resolution["happened"]
            self.require(
                refused or any(output in text for output in real), ONLY_WHAT_IS_PROVED, call, "never gave", text
            )
        elif "was not run, because the earlier" in text:
            self.count("gate: repeat answered from the first call")
            found = [found for c in self.calls.values() for found in c.resolutions if found["happened"]]
            earlier = self.calls.get(event.get("repeats"))
            is_true = (earlier and earlier.starts) or any(each["content"][:20] in text for each in found)
            self.require(is_true, ONLY_WHAT_IS_PROVED, "made up:", text)

    def _call_waiting(self, journal, event):
        call, doubt = self._open_call(journal, event, EVERY_CALL_ANSWERED), event.get("doubt")
        self.count(f"waits for: {event.get('kind', 'a person') if doubt != call.id else 'its own doubt'}")
        if question := event.get("question"):
            call.questions[question] = self.questions[plain_name(question)] = event

    def _call_receipt(self, journal, event):
        call = self._open_call(journal, event, EVERY_CALL_ANSWERED)
        self.require(not call.receipt, EVERY_CALL_ANSWERED, call, "got two receipts")
        call.receipt = journal.results[event["seq"]] = event
        journal.settled_at = instant(event)

    def _call_edited(self, journal, event):
        self._open_call(journal, event, INTENT_FIRST).arguments = event["arguments"]

    def _task_cancelled(self, journal, event):
        self._open_call(journal, event, EVERY_CALL_ANSWERED).cancelled = True

    def _doubt(self, root, event):
        self.count(f"doubt: {event.get('kind', 'call')}")
        if event.get("kind") == "conflict":
            self.calls[event["call"]] = Call(event["call"], root, event["tool"], {}, kind="conflict")
        # A child's start is durable before its doubt can arise, so the call is known.
        self.require(event["call"] in self.calls, INTENT_FIRST, "a doubt about no recorded call:", event)
        call = self.doubted[event["call"]] = self.calls[event["call"]]
        self.require(not call.started_as("read_only"), ONLY_WHAT_IS_PROVED, call, "only reads, yet is in doubt")
        if not call.doubt or call.resolution:
            call.doubt, call.resolution = event, None
        self.require(call.key in (None, event["key"]), NO_BLIND_REPEAT, call, "is doubted under another key")
        call.key = event["key"]
        call.doubts.append(event)

    def _resolution(self, root, event):
        call = self.calls[event["call"]]
        overrides = event.get("overrides") and event["by"] in ("late_result", "retry", "person")
        in_doubt = overrides or (call.doubt and not call.resolution)
        self.require(in_doubt, MAIL, call, "is not in doubt, but got", event)
        self.count(f"resolved: {'happened' if event['happened'] else 'not happened'}, by {event['by']}")
        call.resolution = event
        call.resolutions.append(event)
        root.owes_a_turn |= bool(event.get("follow_up") and not root.turn)

    def _decision(self, _, event):
        call, question = self.calls[event["call"]], event["question"]
        self.require(question not in call.decisions, MAIL, call, "was decided twice")
        self.require(question in call.questions, MAIL, call, "was never asked", question)
        seen = (plain_name(question), call.questions[question].get("arguments", call.arguments)) in self.shown
        self.require(seen, MAIL, call, "got a decision that was meant for another call")
        call.decisions[question] = event

    # Children

    def _child_prepared(self, journal, event):
        call, child = self._open_call(journal, event, OWNED_CHILDREN), event["agent_id"]
        self.require(not call.child, OWNED_CHILDREN, call, "was prepared twice")
        self.require(all(other.child != child for other in journal.open.values()), OWNED_CHILDREN, child, "is busy")
        owner = journal if event.get("follow_up") else None
        self.require(self.owners.get(child) is owner, OWNED_CHILDREN, "the wrong owner for", event)
        self.count(f"child: {'follow-up' if owner else 'start' if journal.id == ROOT else 'nested start'}")
        if any(other.child for other in journal.open.values()):
            self.count("child: beside another")
        call.child, self.owners[child] = child, journal

    def _child_confirmed(self, _, event):
        child = self.journals.get(event["agent_id"])
        self.require(child and child.seq, OWNED_CHILDREN, "confirmed before its journal was synced:", event)
        self.require(child.id not in self.confirmed, OWNED_CHILDREN, child.id, "was confirmed twice")
        self.confirmed.add(child.id)

    def _delivery(self, child, event):
        self.require(child.id in self.confirmed, OWNED_CHILDREN, child.id, "got a message before it was confirmed")
        call = next((call for call in self.owners[child.id].open.values() if call.child == child.id), None)
        self.require(call and call.arguments["message"] == event["prompt"], INTENT_FIRST, "nobody sent", event)
        self.require(not call.delivered, OWNED_CHILDREN, call, "was delivered twice")
        call.delivered = True

    def _settlement(self, call, event):
        child = self.journals.get(call.child)
        self.require(not (child and child.turn), OWNED_CHILDREN, call, "was answered while its child still ran")
        self.require(call.delivered == (event.get("outcome") != "not_started"), ONLY_WHAT_IS_PROVED, call, "got", event)
        if child and child.seq:
            self.require(child.id in self.confirmed, OWNED_CHILDREN, child.id, "exists, but was given up")
        if not event.get("is_error"):
            self.require(child.answers[-1] in event["content"], ONLY_WHAT_IS_PROVED, child.id, "never said", event)


def plain_name(question):
    """A hold is named after its doubt and its call. Its pending id and its line in the journal may add numbers."""
    return re.sub(r"\.\d+", "", question) if "-" in question else question


def time_of(text):
    return datetime.fromisoformat(text)


def instant(event):
    """Its time, in a form that sorts."""
    whole, _, fraction = event["ts"].removesuffix("Z").partition(".")
    return f"{whole}.{fraction:0<6}"
