"""An operation is one intended effect: a model's call, a guarded call, a step, an undo, or a wait inside a tool.

Only events move it, by the table in `phases.py`. `calls/actions.py` decides what comes next.

A sub-agent's operation has its events in two journals. Its own journal has the start, the waits and the result. The
root has the doubts and the answers, so that one fold sees every doubt in the tree. Both reach it through `apply`.
"""

from collections.abc import Callable
from datetime import datetime
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from outlast import events as ev
from outlast.core import ids
from outlast.core.equality import fingerprint
from outlast.core.operations.phases import (
    IDLE,
    TRANSITIONS,
    Closed,
    Delegated,
    Inconsistent,
    Phase,
    Running,
    Trigger,
    Waiting,
)
from outlast.messages import Call

Answer = ev.Decided | ev.Answered | ev.Expired | ev.Released
WAIT_KINDS: dict[str, ev.WaitKind] = {
    "timer": "timer", "signal": "signal", "callback": "callback", "question": "question",
}  # fmt: skip
"""The kinds of operation that do nothing but wait, each with its kind of wait."""


class Doubt(Struct, eq=False):
    """An operation may have taken effect. This can outlast the operation's result, its turn and its session."""

    event: ev.Doubted
    """About its latest attempt."""
    first_seq: int
    """The root's `seq` when it first fell into doubt."""
    resolution: ev.Resolved | None = None
    ruled_out: tuple[int, ...] = ()
    """The attempts that were declared not to have happened. A late result may still contradict that."""
    repeated: bool = False
    """Whether something has run on the strength of such a declaration."""

    @property
    def id(self) -> str:
        return self.event.call

    @property
    def happened(self) -> ev.Resolved | None:
        """The resolution that says that it took effect, if there is one."""
        return self.resolution if self.resolution and self.resolution.happened else None

    def note_attempt(self) -> None:
        self.repeated |= bool(self.ruled_out)

    def renew(self, event: ev.Doubted) -> None:
        """Another attempt is in doubt. One before it that may still be running stays so."""
        self.note_attempt()
        left_running = event.left_running or (self.event.left_running and not self.resolution)
        self.event, self.resolution = replace(event, left_running=left_running), None

    def resolve(self, event: ev.Resolved) -> None:
        if self.resolution and not event.overrides:
            raise Inconsistent(f"call {self.id} is not in doubt")
        self.resolution = event
        if event.happened:
            self.ruled_out = tuple(attempt for attempt in self.ruled_out if attempt != event.ran)
        else:
            self.ruled_out += (self.event.attempt,)


class Review(Struct):
    """What hooks and people have been asked about an operation, and what they have said."""

    questions: dict[str, ev.CallWaiting] = {}
    answers: dict[str, Answer] = {}
    edit: ev.CallEdited | None = None
    """The latest change to its arguments."""
    edited_at: int = 0
    """The root's `seq` at a person's latest edit."""
    checked: bool = False
    """Whether the `call` hooks have seen its present arguments."""
    approvals: dict[str, tuple[str, ...]] = {}
    """For each request, the people who have approved it so far."""

    @property
    def last_approval(self) -> ev.CallWaiting | None:
        return next((wait for wait in reversed(self.questions.values()) if wait.kind == "approval"), None)

    @property
    def approved_by(self) -> tuple[str, ...]:
        """The names of those who have approved the newest request."""
        asked = self.last_approval if self.questions else None
        return self.approvals.get(asked.question, asked.approved_by) if asked else ()

    @property
    def all_approvers(self) -> tuple[str, ...]:
        """Those too who have freed it from a hold. An edit makes it another call, which none has freed yet."""
        if not self.approvals:
            return ()
        edited = self.edit.seq if self.edit else 0
        holds = (id for id, wait in self.questions.items() if wait.kind != "approval" and wait.seq > edited)
        freed_by = (name for id in holds for name in self.approvals.get(id, ()))
        return tuple(dict.fromkeys([*freed_by, *self.approved_by]))

    def counts(self, name: str | None, asked: ev.CallWaiting) -> bool:
        """Whether an approval under this name would bring the request nearer to enough."""
        return asked.approvers == 1 or (name is not None and _plain(name) not in map(_plain, self.approved_by))

    def answered(self, event: Answer) -> None:
        """A request for several approvers stays open until the last of them. A denial or an edit ends it."""
        asked = self.questions.get(event.question)
        if asked and isinstance(event, ev.Decided) and event.approved:
            before = self.approvals.get(event.question, asked.approved_by) if event.arguments is None else ()
            names = self.approvals[event.question] = (*before, event.by) if event.by else before
            if event.arguments is None and asked.approvers > max(len(names), 1):
                return
        self.answers[event.question] = event


def _plain(name: str) -> str:
    return name.strip().casefold()


class BodyProgress(Struct):
    """How far the function of a resumable call has come."""

    steps: "dict[str, Operation]" = {}
    """Its steps and waits by name, in the order in which they were reached."""
    undos: "dict[str, Operation]" = {}
    failure: str | None = None
    """What it raised."""


class Reversal(Struct, frozen=True):
    """What an operation that undoes a partly done call knows of that call. See `reversal.py`."""

    doubt: ev.Doubted
    by: str | None


class Operation:
    """Several parts of a state refer to one operation, so it is no `Struct`: a snapshot keeps it once, by its id."""

    id: str
    tool: str
    arguments: dict[str, Any]
    nonce: str
    seq: int
    """The event that proposed it."""
    as_of: int
    """The root's `seq` when it was asked for. The gate judges it by the doubts that were open then."""
    asked_at: datetime | None
    """When the event that proposed it was recorded."""
    call: Call | None
    """The part of a reply that proposed it, if a model did. Otherwise it has a `proposal`."""
    proposal: ev.Proposed | None
    parent: "Operation | None"
    phase: Phase = IDLE
    review: Review
    body: BodyProgress
    started: ev.CallStarted | None = None
    """Its latest attempt."""
    process: str | None = None
    """The one that started that attempt."""
    borrowed_key: str | None = None
    doubt: Doubt | None = None
    receipt: ev.CallReceipt | None = None
    cancelled: bool = False
    abandoned: ev.Abandoned | None = None
    match_keys: tuple[str, ...] = ()
    """Those under which a repeat finds it, from when it starts or goes to the background."""
    reversal: Reversal | None = None
    stands_for: str | None = None
    """For a step of a reversal: the id under which it ran."""

    _own_key = _fingerprint = ""  # Caches. They have no annotation, so no snapshot keeps them.

    def __init__(
        self,
        asked: Call | ev.Proposed,
        nonce: str,
        seq: int,
        as_of: int = 0,
        parent: "Operation | None" = None,
        replied_at: datetime | None = None,
    ) -> None:
        if isinstance(asked, Call):
            self.id, self.tool, self.call, self.proposal = asked.id, asked.name, asked, None
            self.asked_at = replied_at
        else:
            self.id, self.tool, self.call, self.proposal = asked.call, asked.tool, None, asked
            self.asked_at = asked.ts
            if parent:
                (parent.body.undos if asked.kind == "undo" else parent.body.steps)[asked.name] = self
        self.arguments, self.nonce, self.seq, self.as_of, self.parent = asked.arguments, nonce, seq, as_of, parent
        self.review, self.body = Review(), BodyProgress()

    @property
    def kind(self) -> ev.OperationKind:
        return self.proposal.kind if self.proposal else "call"

    @property
    def name(self) -> str:
        """What its parent calls it."""
        return self.proposal.name if self.proposal else ""

    @property
    def key(self) -> str:
        self._own_key = self._own_key or ids.call_key(self.nonce, self.id)
        return self.borrowed_key or self._own_key

    @property
    def fingerprint(self) -> str:
        """Of its arguments as they were given."""
        self._fingerprint = self._fingerprint or fingerprint(self.arguments)
        return self._fingerprint

    @property
    def attempt(self) -> int:
        return self.started.attempt if self.started else 0

    @property
    def needs_writer(self) -> bool:
        """What is part of a turn or of a body is finished by the writer that started it, or not at all."""
        return self.call is not None or self.parent is not None

    @property
    def resumable(self) -> bool:
        """Whether it has started as a resumable call."""
        return self.started is not None and self.started.resumable

    @property
    def wait(self) -> ev.CallWaiting | None:
        return self.phase.wait if type(self.phase) is Waiting else None

    @property
    def child(self) -> ev.ChildPrepared | None:
        return self.phase.child if type(self.phase) is Delegated else None

    @property
    def result(self) -> ev.CallResult | None:
        return self.phase.result if type(self.phase) is Closed else None

    @property
    def unresolved(self) -> ev.Doubted | None:
        """Its doubt, while nothing has settled it."""
        return self.doubt.event if self.doubt and not self.doubt.resolution else None

    @property
    def happened(self) -> ev.Resolved | None:
        return self.doubt.happened if self.doubt else None

    @property
    def success(self) -> ev.CallResult | ev.Resolved | None:
        """The event that holds its output, if it is known to have worked."""
        return next((found for found in (self.result, self.happened) if found and not found.is_error), None)

    @property
    def under_way(self) -> bool:
        """Whether the process that started it is running it, or is about to verify or retry it."""
        return self.started is not None and type(self.phase) not in (Waiting, Closed)

    @property
    def was_paused(self) -> bool:
        """Whether it is a guarded call that has started, and that its host may make again."""
        return self.started is not None and self.kind == "guarded" and type(self.phase) is Waiting

    @property
    def may_be_acting(self) -> bool:
        """Whether an attempt with an effect of its own is running. If its process has died, that is a doubt."""
        started = self.started
        if type(self.phase) is not Running or started is None or started.read_only or started.resumable:
            return False
        return not (self.happened and not self.happened.is_error)  # An earlier attempt is known to have worked.

    def apply(self, event: ev.Event) -> None:
        _FOLDS[type(event)](self, event)

    def note_progress(self) -> None:
        """Its body has recorded something new, so it is not what keeps stopping its process."""
        if type(self.phase) is Running:
            self.phase.entries = 0

    def _move(self, trigger: Trigger, phase: Phase) -> None:
        if TRANSITIONS[type(self.phase)].get(trigger) is not type(phase):
            now = type(self.phase).__name__.lower()
            raise Inconsistent(f"call {self.id} is {now}, so {trigger.value!r} cannot follow")
        self.phase = phase

    # Events of its own journal

    def _waiting(self, event: ev.CallWaiting) -> None:
        self._move(Trigger.WAIT, Waiting(event))
        if event.takes_answer:
            self.review.questions[event.question] = event

    def _edited(self, event: ev.CallEdited) -> None:
        self._move(Trigger.EDIT, IDLE)
        review, self.arguments = self.review, event.arguments
        self._fingerprint = ""
        review.edit, review.edited_at, review.checked = event, event.decision or review.edited_at, not event.decision

    def _checked(self, _: ev.CallChecked) -> None:
        self.review.checked = True

    def _started(self, event: ev.CallStarted) -> None:
        if self.doubt:
            if self.doubt.happened and type(self.phase) is not Running:
                raise Inconsistent(f"call {self.id} is known to have happened, so it cannot start")
            self.doubt.note_attempt()
        self._move(Trigger.START, Running())
        self.started, self.borrowed_key = event, event.key or self.borrowed_key

    def _body_entered(self, _: ev.BodyEntered) -> None:
        self._move(Trigger.START, Running(self.phase.entries + 1 if type(self.phase) is Running else 1))

    def _body_failed(self, event: ev.BodyFailed) -> None:
        self.body.failure = event.error
        self.note_progress()

    def _child_prepared(self, event: ev.ChildPrepared) -> None:
        self._move(Trigger.DELEGATE, Delegated(event))

    def _receipt(self, event: ev.CallReceipt) -> None:
        self.receipt = event

    def _task_cancelled(self, _: ev.TaskCancelled) -> None:
        self.cancelled = True

    def _abandoned(self, event: ev.Abandoned) -> None:
        self.abandoned = event

    def _result(self, event: ev.CallResult) -> None:
        self._move(Trigger.CLOSE, Closed(event))

    # Events of the root. When a child is loaded they follow all its own, so they may concern an earlier attempt.

    def _doubted(self, event: ev.Doubted) -> None:
        if self.doubt:
            self.doubt.renew(event)
        else:
            self.doubt = Doubt(event, event.seq)
        if type(self.phase) is Running and event.attempt >= self.attempt:
            self._move(Trigger.INTERRUPT, IDLE)

    def _resolved(self, event: ev.Resolved) -> None:
        if self.doubt is None:
            raise Inconsistent(f"call {self.id} is not in doubt")
        self.doubt.resolve(event)
        if (
            (wait := self.wait)
            and self.doubt.event.attempt >= self.attempt
            and (event.happened or wait.doubt == self.id)
        ):
            self._move(Trigger.RESOLVE, IDLE)

    def _repeated(self, _: ev.Repeated) -> None:
        if self.doubt:
            self.doubt.repeated = True

    def _answered(self, event: Answer) -> None:
        self.review.answered(event)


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
    ev.Released: Operation._answered,
}
