"""An operation is one intended effect: a model's call, a step, an undo, or a wait inside a resumable tool.

`TRANSITIONS` holds every move that an operation can make, and only events move it. `actions.py` decides what comes
next.

A sub-agent's operation has its events in two journals. Its own journal has the start, the waits and the result. The
root has the doubts and the answers, so that one fold sees every doubt in the tree. Both reach it through `apply`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from msgspec.structs import replace

from outlast import events as ev
from outlast.core import ids
from outlast.messages import Call


class Inconsistent(ValueError):
    """An event cannot follow those before it."""


class Phase(Enum):
    PROPOSED = "proposed"
    WAITING = "waiting"
    RUNNING = "running"
    IN_DOUBT = "in doubt"
    SETTLED = "settled"


class Trigger(Enum):
    WAIT = "waits"
    EDIT = "gets other arguments"
    START = "starts"
    INTERRUPT = "is interrupted"
    RULE_OUT = "did not happen, and may run"
    RESOLVE = "outcome found"
    FINISH = "gets its result"
    REPORT = "reported as unknown"


TRANSITIONS: dict[Phase, dict[Trigger, Phase]] = {
    Phase.PROPOSED: {
        Trigger.WAIT: Phase.WAITING,  # For an approval, or because it may repeat a call that is in doubt.
        Trigger.EDIT: Phase.PROPOSED,  # By a hook.
        Trigger.START: Phase.RUNNING,
        Trigger.RESOLVE: Phase.SETTLED,  # A late result shows that it happened after all.
        Trigger.FINISH: Phase.SETTLED,  # It is refused, withdrawn, or answered from an earlier call.
        Trigger.REPORT: Phase.IN_DOUBT,  # A resumable call ends partly done.
    },
    Phase.WAITING: {
        Trigger.WAIT: Phase.WAITING,  # One question is answered, and another follows.
        Trigger.EDIT: Phase.PROPOSED,  # By the person who approves it.
        Trigger.START: Phase.RUNNING,
        Trigger.RULE_OUT: Phase.PROPOSED,
        Trigger.RESOLVE: Phase.SETTLED,
        Trigger.FINISH: Phase.SETTLED,
        Trigger.REPORT: Phase.IN_DOUBT,
    },
    Phase.RUNNING: {
        Trigger.WAIT: Phase.WAITING,  # A resumable call suspends.
        Trigger.START: Phase.RUNNING,  # What has no effect of its own starts again without a doubt.
        Trigger.INTERRUPT: Phase.IN_DOUBT,
        Trigger.FINISH: Phase.SETTLED,
        Trigger.REPORT: Phase.IN_DOUBT,  # A retry failed, which proves nothing about the attempt before it.
    },
    Phase.IN_DOUBT: {
        Trigger.WAIT: Phase.WAITING,  # For a person, or until `verify` can be trusted.
        Trigger.START: Phase.RUNNING,  # Its policy is to retry.
        Trigger.RULE_OUT: Phase.PROPOSED,
        Trigger.RESOLVE: Phase.SETTLED,
        Trigger.REPORT: Phase.IN_DOUBT,
    },
    Phase.SETTLED: {
        Trigger.RESOLVE: Phase.SETTLED,  # A late result overrides an earlier resolution.
        Trigger.FINISH: Phase.SETTLED,
        Trigger.REPORT: Phase.IN_DOUBT,
    },
}

Answer = ev.Decided | ev.Answered | ev.Expired
WAIT_KINDS: dict[str, ev.WaitKind] = {
    "timer": "timer", "signal": "signal", "callback": "callback", "question": "question",
}  # fmt: skip
"""The kinds of operation that do nothing but wait, each with its kind of wait."""


@dataclass(slots=True, eq=False)
class Operation:
    id: str
    tool: str
    arguments: dict[str, Any]
    nonce: str = ""
    as_of: int = 0
    """The root's `seq` when it was asked for. The gate judges it by the doubts that were open then."""
    seq: int = 0
    """The event that proposed it."""
    call: Call | None = None
    """The part of a reply that proposed it, if a model did."""
    proposal: ev.Proposed | None = None
    parent: "Operation | None" = None
    phase: Phase = Phase.PROPOSED

    edit: ev.CallEdited | None = None
    """The latest change to its arguments."""
    edited_at: int = 0
    """The root's `seq` at a person's latest edit."""
    checked: bool = False
    """Whether the `call` hooks have seen its present arguments."""
    started: ev.CallStarted | None = None
    """Its latest attempt."""
    borrowed_key: str | None = None
    child: ev.ChildPrepared | None = None
    receipt: ev.CallReceipt | None = None
    cancelled: bool = False
    abandoned: ev.Abandoned | None = None
    result: ev.CallResult | None = None

    wait: ev.CallWaiting | None = None
    """What it waits for, while it is `WAITING`."""
    questions: dict[str, ev.CallWaiting] = field(default_factory=dict)
    answers: dict[str, Answer] = field(default_factory=dict)

    doubt: ev.Doubted | None = None
    doubted_at: int = 0
    """The root's `seq` at its first doubt."""
    resolution: ev.Resolved | None = None
    ruled_out: tuple[int, ...] = ()
    """The attempts that were declared not to have happened. A late result may still contradict that."""
    repeated: bool = False
    """Whether something has run on the strength of such a declaration."""

    steps: "dict[str, Operation]" = field(default_factory=dict)
    """For a resumable call, its steps and waits by name, in the order in which they were reached."""
    undos: "dict[str, Operation]" = field(default_factory=dict)
    failure: str | None = None
    """What its body raised."""
    entries: int = 0
    """How often its body has been entered since it last recorded anything."""

    @classmethod
    def from_doubt(cls, doubt: ev.Doubted) -> "Operation":
        """What the root knows of an operation that ran in another journal."""
        return cls(doubt.call, doubt.tool, doubt.arguments, borrowed_key=doubt.key, phase=Phase.RUNNING)

    @property
    def kind(self) -> ev.OperationKind:
        return self.proposal.kind if self.proposal else "call"

    @property
    def name(self) -> str:
        """What its parent calls it."""
        return self.proposal.name if self.proposal else ""

    @property
    def key(self) -> str:
        return self.borrowed_key or ids.call_key(self.nonce, self.id)

    @property
    def attempt(self) -> int:
        return self.started.attempt if self.started else 0

    @property
    def resumable(self) -> bool:
        """Whether it has started as a resumable call."""
        return self.started is not None and self.started.resumable

    @property
    def unresolved(self) -> ev.Doubted | None:
        """Its doubt, while nothing has settled it."""
        return None if self.resolution else self.doubt

    @property
    def happened(self) -> ev.Resolved | None:
        """The resolution that says that it took effect, if there is one."""
        return self.resolution if self.resolution and self.resolution.happened else None

    @property
    def may_be_acting(self) -> bool:
        """Whether an attempt with an effect of its own is under way. If its writer has died, that is a doubt."""
        started = self.started
        if self.phase is not Phase.RUNNING or started is None or started.read_only or started.resumable:
            return False
        return not (self.happened and not self.happened.is_error)  # An earlier attempt is known to have worked.

    def apply(self, event: ev.Event) -> None:
        _FOLDS[type(event)](self, event)

    def _move(self, trigger: Trigger) -> None:
        if (phase := TRANSITIONS[self.phase].get(trigger)) is None:
            raise Inconsistent(f"call {self.id} is {self.phase.value}, so {trigger.value!r} cannot follow")
        self.phase, self.wait = phase, None

    # Events of its own journal

    def _waiting(self, event: ev.CallWaiting) -> None:
        self._move(Trigger.WAIT)
        self.wait, self.entries = event, 0
        if event.takes_answer:
            self.questions[event.question] = event

    def _edited(self, event: ev.CallEdited) -> None:
        self._move(Trigger.EDIT)
        self.edit, self.arguments, self.edited_at = event, event.arguments, event.decision or self.edited_at
        self.checked = not event.decision

    def _checked(self, _: ev.CallChecked) -> None:
        self.checked = True

    def _started(self, event: ev.CallStarted) -> None:
        self._move(Trigger.START)
        self.repeated |= bool(self.ruled_out)
        self.started, self.borrowed_key, self.entries = event, event.key or self.borrowed_key, 1

    def _body_entered(self, _: ev.BodyEntered) -> None:
        self._move(Trigger.START)
        self.entries += 1

    def _body_failed(self, event: ev.BodyFailed) -> None:
        self.failure, self.entries = event.error, 0

    def _child_prepared(self, event: ev.ChildPrepared) -> None:
        self._move(Trigger.START)
        self.child = event

    def _receipt(self, event: ev.CallReceipt) -> None:
        self.receipt = event

    def _task_cancelled(self, _: ev.TaskCancelled) -> None:
        self.cancelled = True

    def _abandoned(self, event: ev.Abandoned) -> None:
        self.abandoned = event

    def _result(self, event: ev.CallResult) -> None:
        self._move(Trigger.REPORT if self.unresolved else Trigger.FINISH)
        self.result = event

    # Events of the root. When a child is loaded they follow all its own, so they may concern an earlier attempt.

    def _doubted(self, event: ev.Doubted) -> None:
        if earlier := self.unresolved:
            event = replace(event, left_running=event.left_running or earlier.left_running)
        self.doubt, self.resolution, self.doubted_at = event, None, self.doubted_at or event.seq
        if not self.seq:  # Only its doubts are seen here, so a new one implies a new attempt.
            self.phase, self.repeated = Phase.RUNNING, self.repeated or bool(self.ruled_out)
        if self.phase is Phase.RUNNING and event.attempt >= self.attempt:
            self._move(Trigger.INTERRUPT)

    def _resolved(self, event: ev.Resolved) -> None:
        if self.doubt is None or (self.resolution and not event.overrides):
            raise Inconsistent(f"call {self.id} is not in doubt")
        self.resolution = event
        if not event.happened:
            self.ruled_out += (self.doubt.attempt,)
        elif event.ran in self.ruled_out:
            self.ruled_out = tuple(attempt for attempt in self.ruled_out if attempt != event.ran)
        if self.phase is Phase.RUNNING or self.doubt.attempt < self.attempt:
            return
        if event.happened or self.result or not self.seq:
            self._move(Trigger.RESOLVE)
        elif self.phase is Phase.IN_DOUBT or (self.wait and self.wait.doubt == self.id):
            self._move(Trigger.RULE_OUT)

    def _repeated(self, _: ev.Repeated) -> None:
        self.repeated = True

    def _answered(self, event: Answer) -> None:
        self.answers[event.question] = event


_FOLDS: dict[type[ev.Event], Callable[[Operation, Any], None]] = {
    ev.CallWaiting: Operation._waiting,
    ev.CallChecked: Operation._checked,
    ev.CallEdited: Operation._edited,
    ev.CallStarted: Operation._started,
    ev.BodyEntered: Operation._body_entered,
    ev.BodyFailed: Operation._body_failed,
    ev.ChildPrepared: Operation._child_prepared,
    ev.CallReceipt: Operation._receipt,
    ev.TaskCancelled: Operation._task_cancelled,
    ev.Abandoned: Operation._abandoned,
    ev.CallResult: Operation._result,
    ev.Doubted: Operation._doubted,
    ev.Resolved: Operation._resolved,
    ev.Repeated: Operation._repeated,
    ev.Decided: Operation._answered,
    ev.Answered: Operation._answered,
    ev.Expired: Operation._answered,
}
