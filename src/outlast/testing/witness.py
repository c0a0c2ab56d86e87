"""What really happened in one trial, seen from outside its processes, and whether the journals agree."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from outlast import events as ev
from outlast.core.operations.outcome import AttemptOutcome, KnownOutcome, Succeeded
from outlast.core.text import clip
from outlast.core.values import Happened, NotHappened, Pending
from outlast.messages import text_of
from outlast.reports.calls import CallHistory, CallRecord
from outlast.reports.timeline import Timeline
from outlast.toolsets.context import ToolContext
from outlast.toolsets.tool import AnyTool

Answer = bool | Happened | NotHappened | None


@dataclass
class Execution:
    """One entry into a tool's function."""

    call: str
    key: str
    name: str
    outcome: AttemptOutcome | None = None
    value: Any = None

    @property
    def returned(self) -> bool:
        return isinstance(self.outcome, Succeeded)


class Witness:
    def __init__(self, judge_verify: bool) -> None:
        self.problems: list[str] = []
        self.warnings: list[str] = []
        self.timeline: list[str] = []
        self.executions: list[Execution] = []
        self.calls: dict[str, CallRecord] = {}
        """Of all the sessions. Steps, undos and waits are among them."""
        self.journals: dict[str, bytes] = {}
        """The bytes that each journal has acknowledged."""
        self._judge_verify = judge_verify
        self._failed = False
        # Ids are random and parallel work has no order, so names come from a call's place in its own session.
        self._names: dict[str, str] = {}
        self._paths: dict[str, str] = {}
        self._counts: Counter[tuple[str, str]] = Counter()
        self._starts: dict[tuple[str, str, int], ev.CallStarted] = {}
        self._cleared: set[str] = set()
        self._answered: set[str] = set()
        self._doubts: dict[str, ev.Doubted] = {}
        """The latest under each key."""
        self._bodies: dict[str, list[Counter[str]]] = {}
        """For each resumable call, what each run of its body reached."""
        self._timelines: defaultdict[str, Timeline] = defaultdict(Timeline)
        self._histories: defaultdict[str, CallHistory] = defaultdict(CallHistory)

    @property
    def waits(self) -> list[ev.Proposed]:
        """The signals, callbacks and questions that are open."""
        proposals = (call.proposal for call in self.calls.values() if not call.result)
        return [each for each in proposals if each and each.kind in ("signal", "callback", "question")]

    @property
    def has_tasks(self) -> bool:
        return any(call.receipt for call in self.calls.values())

    def name(self, session_id: str, event: ev.Event) -> str:
        """What to call an event that is about to be appended. It is the same in every run."""
        if isinstance(event, ev.Proposed):
            own = f"undo {event.name}" if event.kind == "undo" else event.name
            self._names[event.call] = f"{self._names[event.parent or '']}/{own}"
        if name := self._names.get(getattr(event, "call", "")):
            return self._nth(event.type, name)
        return self._nth(event.type, self._paths.get(session_id, ""))

    def _nth(self, what: str, owner: str) -> str:
        self._counts[what, owner] += 1
        count = self._counts[what, owner]
        return what + (f" {count}" if count > 1 else "") + (f" of {owner}" if owner else "")

    def appended(self, session_id: str, event: ev.Event, line: bytes) -> None:
        path = self._paths.get(session_id, "")
        self.journals[session_id] = self.journals.get(session_id, b"") + line
        calls = self._histories[session_id].add(event)
        self.calls |= {call.id: call for call in calls}
        for entry in self._timelines[session_id].feed(event):
            self.tell(f"{path and f'[{path}] '}{entry.kind}: {entry.title}  {entry.body}")
        match event:
            case ev.SessionStart():
                self._require(not event.parent or path, f"Owned children: no parent recorded {session_id}.")
            case ev.Replied():
                for call in calls:
                    self._counts[f"#{call.tool}", path] += 1
                    self._names[call.id] = f"{path and f'{path}/'}{call.tool}#{self._counts[f'#{call.tool}', path]}"
            case ev.Proposed() if event.caution and not event.follows:
                self._warn(event.parent or "", f"it reached the new step {event.name!r}. {event.caution}")
            case ev.Doubted():
                self._doubts[event.key] = event
                if event.kind == "stuck":
                    self._warn(event.call, f"{event.cause}.")
            case ev.ChildPrepared() if not event.follow_up:
                name = self._names[event.call]
                self._require(name not in self._paths.values(), f"Owned children: {name} was started twice.")
                self._paths[event.agent_id] = name
            case ev.CallStarted():
                self._starts[session_id, calls[0].key, event.attempt] = event
            case ev.Resolved() if event.call in self.calls:
                self._resolved(event)
            case ev.CallResult():
                self._result(event)

    def _resolved(self, event: ev.Resolved) -> None:
        call = self.calls[event.call]
        name, key = self._names[call.id], call.key
        if not event.happened:
            self._cleared.add(key)
        if event.by != "verify" or not self._judge_verify or event.call in self._bodies:
            return
        if event.happened:
            # One that looks up by arguments rightly finds the work of an equal call.
            ran = [self.calls[execution.call] for execution in self.executions]
            found = any((other.tool, other.arguments) == (call.tool, call.arguments) for other in ran)
            self._require(found, f"verify lied: it said Happened of {name}, which had not run.")
        else:
            done = any(execution.returned for execution in self._under(key))
            self._require(not done, f"verify lied: it said NotHappened of {name}, which had run to its end.")

    def verify_failed(self, tool: AnyTool, how: str) -> None:
        """The runtime takes that for "cannot tell", which would hide a `verify` that never works."""
        self._require(not self._judge_verify, f"The verify of {tool.name} {how}. If it cannot tell, it returns None.")

    def _result(self, event: ev.CallResult) -> None:
        name = self._names[event.call]
        self._require(event.call not in self._answered, f"Every call answered: {name} got two results.")
        self._answered.add(event.call)
        self._failed |= event.is_error
        if event.outcome == "not_started" and (key := self.calls[event.call].key) not in self._cleared:
            self._require(not self._under(key), f"Only what is proved: {name} ran, and the model was told otherwise.")

    def execution(self, tool: AnyTool, context: ToolContext) -> Execution | None:
        """Name the execution that is about to begin, unless it must not."""
        key = context.idempotency_key
        start = self._starts.get((context.session_id, key, context.attempt))
        if start is None:
            self.problems.append(f"Intent first: {tool.name} was called with no record of its start.")
            return None
        return Execution(start.call, key, self._nth("the effect", self._names[start.call]))

    def began(self, tool: AnyTool, execution: Execution) -> None:
        name, key = self._names[execution.call], execution.key
        self._require(execution.call not in self._answered, f"Results as they arrive: {name} ran after its result.")
        again = any(earlier.key == key or earlier.call == execution.call for earlier in self.executions)
        allowed = key in self._cleared or (tool.if_interrupted == "retry" and self._under(key))
        self._require(allowed or not again, f"No blind repeat: {name} ran under a used key, and nothing allowed it.")
        self._cleared.discard(key)
        self.executions.append(execution)
        self.tell(f"> {name} runs{' AGAIN' if again else ''}")

    def body_entered(self, call: str) -> Counter[str]:
        self._bodies.setdefault(call, []).append(reached := Counter[str]())
        return reached

    def body_returned(self, call: str) -> None:
        *earlier, last = self._bodies[call]
        if missed := [what for reached in earlier for what in reached - last]:
            self._warn(call, f"it returned without reaching {missed[0]}, which an earlier run had reached.")

    def _warn(self, call: str, how: str) -> None:
        self.warnings.append(f"The body of {self._names[call]} differs when it runs again: {how}")

    def is_stuck(self, pending: Pending) -> bool:
        return self._doubt_kind(pending) == "stuck"

    def _doubt_kind(self, pending: Pending) -> str | None:
        doubt = self._doubts.get(pending.idempotency_key or "")
        return doubt.kind if doubt else None

    def truth(self, pending: Pending) -> Answer:
        """Approve, or say what became of a call. None if the tool itself could not tell."""
        if pending.kind in ("approval", "repeat"):
            return pending.kind == "approval"
        if pending.kind == "question" or self.is_stuck(pending):
            return None
        executions = self._under(pending.idempotency_key)
        for execution in reversed(executions):
            if self._doubt_kind(pending) == "undo" and isinstance(execution.outcome, KnownOutcome):
                return Happened(execution.value) if execution.returned else False  # A failed undo is abandoned.
            if isinstance(execution.outcome, KnownOutcome):
                if not execution.returned and pending.schema and self._doubt_kind(pending) == "step":
                    return NotHappened()  # It failed, and the text of its error is not what the step returns.
                return Happened(execution.value if execution.returned else text_of(execution.outcome.content))
        return None if executions else NotHappened()

    def finished(self) -> None:
        for call in self.calls.keys() - self._answered:
            self.problems.append(f"Every call answered: {self._names[call]} has no result.")

    def only_failures(self) -> bool:
        return self._failed and not any(execution.returned for execution in self.executions)

    def hints(self, unknown: list[Pending]) -> list[str]:
        """The likely causes of a failed check."""
        done = Counter(execution.call for execution in self.executions if execution.returned)
        twice = [self._names[call] for call, count in done.items() if count > 1]
        calls = [pending for pending in unknown if self._doubt_kind(pending) != "partial"]
        lost = [pending.tool for pending in calls if not self._under(pending.idempotency_key)]
        return [
            f'{name} ran twice. That is safe, and if_interrupted="retry" is right, only if a repeat changes nothing.'
            for name in twice
        ] + [
            f"A call of {tool} never ran, and the model was told that its outcome is unknown. To have it done, give "
            'the tool a verify, or if_interrupted="ask". Or let the check allow for trial.unknown.'
            for tool in lost
        ]

    def tell(self, line: str) -> None:
        self.timeline.append(clip(" ".join(line[:400].split()), 160))

    def _under(self, key: str | None) -> list[Execution]:
        return [execution for execution in self.executions if execution.key == key]

    def _require(self, holds: object, problem: str) -> None:
        if not holds:
            self.problems.append(problem)
