"""What comes next for one operation: a pure function of the operation, some facts and the time.

The runtime runs all user code (validators, `approval`, `verify`, the tool) and hands in the answers as `Facts`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from msgspec.structs import replace

from outlast import events as ev
from outlast.core import amendments, steps, tasks, waits
from outlast.core.doubts import (
    CRASH,
    MAX_ATTEMPTS,
    call_text,
    closing_result,
    doubt_about,
    doubt_id,
    refusal,
    signature,
    trusts_absence,
    verdict,
)
from outlast.core.gate import Match, Rules, may_retry
from outlast.core.operation import WAIT_KINDS, Inconsistent, Operation, Phase
from outlast.core.shared import Shared
from outlast.core.text import clip, digest
from outlast.messages import Content, text_of

FIRST_BACKOFF = 0.5
LONGEST_PAUSE = 5.0
"""A longer wait for `settle` becomes a timer, which holds no process."""


class Returned(NamedTuple):
    """How an attempt ended, if that is known."""

    content: Content
    is_error: bool = False
    form: ev.ValueForm = "text"


@dataclass(slots=True)
class Facts:
    session_id: str
    owner: str
    shared: Shared
    tool: Rules | None
    problem: str | None = None
    """Why the call cannot run: its tool is gone, or its arguments are invalid."""
    ending: steps.Ending | None = None
    interruption: str | None = None
    """Why a read-only attempt gave no result."""
    has_checks: bool = False
    """Whether a `call` hook, or its tool's `enabled`, has a say."""
    shown: dict[str, Any] | None = None
    """The validated arguments as JSON, for a call that may need approval."""
    needs_approval: bool | str | None = None
    """What `approval` said, or what it raised. None until it has been asked."""
    earlier: Callable[[], Iterable[Match]] = tuple
    """The calls in doubt that this one may repeat."""
    verifier: Callable[[ev.Doubted], Rules | None] = lambda _: None
    """The tool that made a call in doubt, if its `verify` can be asked from here."""
    verified: dict[str, datetime | None] = field(default_factory=dict)
    """The doubts that `verify` was asked about and did not settle. A time says when it answered `NotHappened`."""
    paused: set[str] = field(default_factory=set)
    """The names of the pauses that have been made."""
    is_open: Callable[[str], bool] = lambda _: False
    open_undos: tuple[str, ...] = ()
    """The undos of this tool that have no result yet."""
    open_task: Operation | None = None
    """The background call that this one repeats."""


class Run(NamedTuple):
    """Record these, the last of which is the start, and then call the tool."""

    events: list[ev.Event]


class Verify(NamedTuple):
    """Ask the `verify` of the tool that made this call."""

    doubt: ev.Doubted


class Pause(NamedTuple):
    """Sleep briefly, without ending the run."""

    name: str
    seconds: float


class CheckCall:
    """Ask the `call` hooks."""


class CheckApproval:
    """Call the tool's `approval` function."""


class Delegate:
    """Start the sub-agent, or let it go on. `delegation.py` decides how."""


class Builtin:
    """Call one of the runtime's own tools, which needs no start on record."""


Record = list[ev.Event]
Action = (
    Record
    | Run
    | Verify
    | Pause
    | CheckCall
    | CheckApproval
    | Delegate
    | Builtin
    | waits.Expire
    | steps.Enter
    | steps.Unwind
)


def next_action(operation: Operation, facts: Facts, now: datetime) -> Action:
    """For an open operation that is not blocked, and whose attempt, if it was interrupted, is on record as a doubt."""
    if operation.child:
        return Delegate()
    if operation.resumable:
        return _next_for_body(operation, facts)
    if operation.happened:
        return [closing_result(operation, "exception-before-results")]
    if facts.ending:
        return _end_early(operation, facts, facts.ending, now)
    if operation.kind in WAIT_KINDS:
        return waits.next_for_wait(operation, facts.shared)
    if operation.questions and (action := _refused(operation, now)):
        return action
    if (operation.started or operation.doubt) and (action := _after_interruption(operation, facts, now)):
        return action
    if edit := amendments.unapplied(operation):
        return [edit]
    if facts.problem and facts.tool and operation.edited_at and not operation.started:
        detail = f"The edited arguments cannot run. Edit them again, or deny the call. {facts.problem}"
        return [_request_approval(operation, facts.tool, operation.arguments, clip(detail, 2_000), now)]
    if facts.problem or facts.tool is None:
        return [refusal(operation, facts.problem or "Its tool is gone, so the call was not run.")]
    action = _towards_start(operation, facts, facts.tool, now)
    if facts.tool.background and operation.call and not operation.receipt and _starts_or_waits(action):
        return [tasks.receipt(operation)]
    return action


def closing_events(operation: Operation, facts: Facts) -> Record:
    """What `next_action` gives for an `ending` that settles no doubts. It needs no tool, so any writer can close."""
    action = next_action(operation, facts, datetime.min)
    if not isinstance(action, list):
        raise Inconsistent(f"call {operation.id} cannot be closed")
    return action


def _starts_or_waits(action: Action) -> bool:
    return isinstance(action, Run | Delegate | steps.Enter) or (isinstance(action, list) and _is_wait(action))


def _is_wait(events: Record) -> bool:
    return isinstance(events[-1], ev.CallWaiting)


def _next_for_body(operation: Operation, facts: Facts) -> Action:
    """For a resumable call that has started."""
    body, found = steps.Endings(operation, facts.session_id, facts.owner, facts.shared), operation.happened
    if found and not found.is_error:
        return body.completed(found.content)
    ending = facts.ending
    if found or (operation.doubt and operation.doubt.kind == "partial"):  # A person gave it up, or it was closing.
        return body.ended_early(ending.reason if ending else None)
    if (ending.settles_doubts if ending else operation.failure is not None) and steps.owes_undo(operation):
        return steps.Unwind()
    if ending or operation.failure is not None:
        return body.ended_early(ending.reason if ending else None)
    if operation.unresolved:
        return [_wait_for_person(operation)]
    if facts.tool is None or not facts.tool.resumable:
        return body.stuck("its tool is gone, or is no longer resumable")
    if facts.problem:
        return body.stuck("its arguments no longer fit its tool")
    if operation.doubt and operation.started and operation.phase is Phase.PROPOSED:
        return steps.Enter([replace(operation.started, attempt=operation.doubt.attempt + 1)])
    if operation.entries >= MAX_ATTEMPTS:
        return body.stuck(f"its process stopped {MAX_ATTEMPTS} times in its body, which recorded nothing new")
    return steps.Enter([ev.BodyEntered(operation.id)])


def finish(operation: Operation, returned: Returned, facts: Facts) -> Record:
    """What to record when an attempt returns. A success also settles the earlier attempts under its key."""
    content, is_error, form = returned
    result = ev.CallResult(operation.id, operation.tool, content, is_error, form=form if operation.proposal else "text")
    if not (is_error or facts.shared.by_key):
        return [result]
    earlier = [each for each in facts.shared.by_key.get(operation.key, ()) if each.unresolved]
    if is_error and operation.parent and (earlier or operation.kind == "undo"):
        # A body must not go on as if such a step had had no effect, or as if such an undo had worked.
        cause = f"attempt {operation.attempt} ended in an error ({clip(text_of(content), 500)})"
        return [doubt_about(operation, facts.session_id, facts.owner, cause)]
    if earlier and is_error:
        return [replace(result, content=f"{text_of(content)}\nAn earlier attempt may have taken effect.")]
    return [*(ev.Resolved(each.id, True, "retry", content, form=form) for each in earlier), result]


def _end_early(operation: Operation, facts: Facts, ending: steps.Ending, now: datetime) -> Action:
    if (doubt := operation.unresolved) and ending.settles_doubts:
        return _verify(doubt, operation, facts, now) or [_wait_for_person(operation)]
    return [*waits.withdrawal(operation), closing_result(operation, ending.reason)]


def _refused(operation: Operation, now: datetime) -> Action | None:
    for answer in operation.answers.values():
        if isinstance(answer, ev.Expired):
            return [refusal(operation, "Nobody approved this call before its approval expired, so it was not run.")]
        if isinstance(answer, ev.Decided) and not answer.approved:
            reason = f" The reason given: {answer.reason}" if answer.reason else ""
            return [refusal(operation, f"A person denied this call, so it was not run.{reason}")]
    wait = operation.wait
    if wait and wait.kind == "approval" and wait.question not in operation.answers and waits.is_due(wait, now):
        return waits.Expire(ev.Expired(operation.id, wait.question))
    return None


# After an interruption


def _after_interruption(operation: Operation, facts: Facts, now: datetime) -> Action | None:
    """None if the call has not been interrupted, or may run again."""
    tool, started = facts.tool, operation.started
    if started and started.read_only and operation.phase is Phase.RUNNING:
        if started.attempt >= MAX_ATTEMPTS:
            cause = facts.interruption or CRASH
            return [refusal(operation, f"The call failed {started.attempt} times. The last time, {cause}.")]
        return _backoff(operation, facts) if facts.interruption else None
    if (doubt := operation.unresolved) is None:
        return None
    if action := _verify(doubt, operation, facts, now):
        return action
    policies = {doubt.policy, tool.if_interrupted if tool else "report"}
    retry = policies == {"retry"} and not facts.problem and operation.kind != "undo"
    # A step or an undo has no model to report to.
    if "ask" in policies or doubt.attempt >= MAX_ATTEMPTS or (operation.parent and not retry):
        return [_wait_for_person(operation)]
    if not retry:
        return [closing_result(operation, "exception-before-results")]
    return None if doubt.cause == CRASH else _backoff(operation, facts)  # A restart has been pause enough.


def _wait_for_person(operation: Operation) -> ev.CallWaiting:
    return ev.CallWaiting(operation.id, operation.tool, doubt=operation.id)


def _backoff(operation: Operation, facts: Facts) -> Pause | None:
    name = f"backoff {operation.attempt}"
    return None if name in facts.paused else Pause(name, FIRST_BACKOFF * 2 ** (operation.attempt - 1))


def _verify(doubt: ev.Doubted, waiter: Operation, facts: Facts, now: datetime) -> Action | None:
    """What `verify` can do about a doubt that `waiter` needs settled. None if it can do nothing more."""
    if doubt.kind in ("undo", "conflict") or (tool := facts.verifier(doubt)) is None:
        return None
    if (name := doubt_id(doubt)) not in facts.verified:
        return Verify(doubt)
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
    action = _verify(doubt, operation, facts, now) if (doubt := operation.unresolved) else None
    return None if isinstance(action, list) and _is_wait(action) else action


# Before a start


def _towards_start(operation: Operation, facts: Facts, tool: Rules, now: datetime) -> Action:
    if tool.kind == "builtin":
        return Builtin()
    start = ev.CallStarted(
        operation.id,
        operation.tool,
        operation.attempt + 1,
        "retry" if tool.read_only else tool.if_interrupted,
        verifiable=tool.verifiable,
        identity=tool.identity,
        read_only=tool.read_only,
        undoable=tool.undoable,
        resumable=tool.resumable,
    )
    run = Run([*_repeats(operation, operation), start] if operation.ruled_out else [start])
    if operation.kind == "undo":
        return run
    if facts.has_checks and not (operation.checked or operation.started):
        return CheckCall()
    if facts.open_task:
        return [tasks.already_open(operation, facts.open_task)]
    may_be_held = facts.shared.doubts or facts.open_undos or operation.proposal
    if may_be_held and not tool.read_only and (not operation.started or operation.started.read_only):
        if not isinstance(gated := _gate(operation, facts, tool, start, now), Run):
            return gated
        run = gated
    if (tool.may_need_approval or operation.questions) and (action := _approval(operation, facts, tool, now)):
        return action
    return Delegate() if tool.kind == "delegation" else steps.Enter(run.events) if tool.resumable else run


def _repeats(earlier: Operation, operation: Operation) -> Record:
    """If a late result comes for `earlier`, this record shows that a person must be told."""
    may_come = earlier.ruled_out and earlier.doubt and earlier.doubt.left_running and not earlier.repeated
    return [ev.Repeated(earlier.id, operation.id)] if may_come else []


def _gate(operation: Operation, facts: Facts, tool: Rules, start: ev.CallStarted, now: datetime) -> Action:
    """Hold a call that may repeat one in doubt, answer it from that call's outcome, or let it run."""
    if facts.open_undos:
        return [ev.CallWaiting(operation.id, operation.tool, kind="undo", on=facts.open_undos)]
    before: Record = []
    for match in facts.earlier():
        earlier, doubt = match.operation, match.doubt
        if steps.belongs_to(operation, earlier):
            continue
        before += _repeats(earlier, operation)
        same_call = match.by == "arguments" and match.relation == "same"
        if same_call and tool.resumable and doubt.steps and not earlier.happened:
            start = steps.continuing(start, doubt)
        if not _was_open(earlier, operation) or _freed(operation, earlier):
            continue
        if earlier.happened:
            if doubt.kind != "undo" and (action := _already_happened(operation, match, earlier.happened)):
                return action
        elif earlier.resolution or (same_call and may_retry(tool, doubt) and doubt.attempt < MAX_ATTEMPTS):
            # Reuse the earlier call's key only if that call will never be retried. Otherwise two calls could run
            # under one key.
            closed = earlier.resolution.news if earlier.resolution else not facts.is_open(earlier.id)
            if same_call and closed and doubt.key and not tool.resumable:
                start = replace(start, key=doubt.key, attempt=doubt.attempt + 1)
        else:
            return _verify(doubt, operation, facts, now) or [_hold(operation, earlier, "doubt")]
    caution = operation.proposal and operation.proposal.caution
    if caution and f"{operation.id}.again" not in operation.answers:
        question = f"{operation.id}.again"
        return [ev.CallWaiting(operation.id, operation.tool, detail=caution, kind="repeat", question=question)]
    return Run([*before, start])


def _was_open(earlier: Operation, operation: Operation) -> bool:
    """Whether the doubt was open when the call was asked for. If it was settled later, the caller did not know."""
    if operation.proposal and operation.proposal.follows == earlier.id:
        return True
    if earlier.unresolved and earlier.unresolved.kind in ("undo", "conflict"):
        return True
    if operation.kind == "guarded":
        return True  # Its host is told of no resolution, so it is matched only with calls that the host has not seen.
    resolution, asked_at = earlier.resolution, (operation.as_of, operation.edited_at)  # An edit asks anew.
    return any(earlier.doubted_at <= seq and (not resolution or resolution.seq > seq) for seq in asked_at)


def _freed(operation: Operation, earlier: Operation) -> bool:
    """Whether a person has said that this call, with its present arguments, may run in spite of that doubt."""
    edited = operation.edit.seq if operation.edit else 0
    holds = (name for name, wait in operation.questions.items() if wait.doubt == earlier.id and wait.seq > edited)
    return any(name in operation.answers for name in holds)


def _hold(operation: Operation, earlier: Operation, kind: ev.WaitKind, detail: str | None = None) -> ev.CallWaiting:
    question = f"{earlier.id}-{operation.id}" + (f".{operation.edit.seq}" if operation.edit else "")
    return ev.CallWaiting(operation.id, operation.tool, earlier.id, detail, kind, question)


def _already_happened(operation: Operation, match: Match, found: ev.Resolved) -> Record | None:
    equal = match.by == "arguments" and match.relation != "vanished"
    earlier = f"the earlier call {signature(match.doubt)} {verdict(found)}"
    if operation.call:
        text = f"This call was not run, because {earlier}"
        if not equal:
            text += "\nThe two calls differ. If you meant this one as a separate action, ask for it again."
        return [ev.CallResult(operation.id, operation.tool, text, found.is_error)]
    # A program cannot read an explanation and ask again, so a step gets the earlier value only if it is the same call.
    if equal:
        return [ev.CallResult(operation.id, operation.tool, found.content, found.is_error, form=found.form)]
    if match.by == "name" and operation.parent:
        return None
    detail = f"{call_text(operation.tool, operation.arguments)} may be a repeat, since {earlier}"
    return [_hold(operation, match.operation, "repeat", detail)]


def _approval(operation: Operation, facts: Facts, tool: Rules, now: datetime) -> Action | None:
    """None if the call may run with the arguments that it has now."""
    asked = last_approval(operation)
    detail = None
    if asked:
        if asked.question not in operation.answers:
            return [asked]
        if amendments.approves(operation, asked, facts.shown):
            return None
        by_hook = operation.edit and not operation.edit.decision and operation.edit.seq > asked.seq
        changer = "a hook" if by_hook else "a deploy"
        detail = f"This call was approved, but {changer} has changed the arguments that it would run with."
    elif not tool.may_need_approval or facts.needs_approval is False:
        return None
    elif facts.needs_approval is None:
        return CheckApproval()
    elif isinstance(facts.needs_approval, str):
        detail = f"Its approval function raised {facts.needs_approval}"
    return [_request_approval(operation, tool, facts.shown, detail, now)]


def _request_approval(
    operation: Operation, tool: Rules, shown: dict[str, Any] | None, detail: str | None, now: datetime
) -> ev.CallWaiting:
    first = not last_approval(operation) and not operation.started
    question = operation.id if first else f"{operation.id}.{digest(len(operation.questions), shown)[:6]}"
    until = None if tool.approval_timeout is None else now + timedelta(seconds=tool.approval_timeout)
    return ev.CallWaiting(operation.id, operation.tool, None, detail, "approval", question, shown, until)


def last_approval(operation: Operation) -> ev.CallWaiting | None:
    return next((wait for wait in reversed(operation.questions.values()) if wait.waits_for == "approval"), None)
