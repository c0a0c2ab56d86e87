"""The gate: what a call does about the verdict on each earlier call that it may repeat."""

from datetime import datetime

from msgspec.structs import replace

from outlast import events as ev
from outlast.core.calls.facts import Action, Facts, Recall, Record, Run
from outlast.core.calls.interruptions import by_verify
from outlast.core.calls.repeats import EarlierCall, Likeness, Relation, Verdict, judge, standing_of
from outlast.core.calls.rules import Rules
from outlast.core.operations.doubts import ANY_TOOL, MAX_ATTEMPTS, call_text, signature, verdict
from outlast.core.operations.operation import Doubt, Operation
from outlast.core.steps import endings
from outlast.core.text import clip

# A small model repeated the call about twice as often after wordings that spoke of asking or calling "again".
_IS_DONE = (
    "It is already done. Tell the user so, and go on. Do not repeat the call, unless the user wants it done twice."
)
_DIFFERS = "The two calls differ. If you meant this one as a separate action, ask for it again."


def pass_gate(operation: Operation, facts: Facts, tool: Rules, start: ev.CallStarted, now: datetime) -> Action:
    """`Run` if nothing stops the call."""
    if facts.open_undos:
        return [ev.CallWaiting(operation.id, operation.tool, kind="undo", on=facts.open_undos)]
    before: Record = []
    for earlier in facts.earlier():
        doubt, goes_on = earlier.doubt, False
        if endings.belongs_to(operation, earlier.id):
            continue
        if doubt:
            before += note_repeat(doubt, operation)
            reworded = earlier.likeness == "identity" and earlier.relation == "same" and not start.continues
            goes_on = (earlier.is_same_call or reworded) and tool.resumable and bool(doubt.event.steps)
            if goes_on and not doubt.happened:
                start = endings.continuing(start, doubt.event)
        # It was freed to finish the earlier call's work. If that is finished by now, it could only start over.
        if _freed(operation, earlier.id) and not (goes_on and earlier.standing == "done"):
            continue
        match judge(operation.kind, earlier):
            case Verdict.TAKE_OVER if doubt:
                # Reuse the earlier call's key only if that call will never be retried. Otherwise two calls could run
                # under one key.
                closed = doubt.resolution.news if doubt.resolution else not facts.is_open(earlier.id)
                if earlier.is_same_call and closed and doubt.event.key and not tool.resumable:
                    start = replace(start, key=doubt.event.key, attempt=doubt.event.attempt + 1)
            case Verdict.WAIT:
                return [ev.CallWaiting(operation.id, operation.tool, kind="match", on=(earlier.id,))]
            case Verdict.HOLD if doubt:
                return by_verify(doubt.event, operation, facts, now) or [_hold(operation, earlier.id, "doubt")]
            case Verdict.NOTICE:
                return _notice(operation, earlier, facts)
            case Verdict.ANSWER if found := earlier.outcome:
                return [ev.CallResult(operation.id, operation.tool, found.content, found.is_error, form=found.form)]
            case Verdict.ASK:
                detail = f"{call_text(operation.tool, operation.arguments)} may be a repeat, since {_told(earlier)}"
                return [_hold(operation, earlier.id, "repeat", detail)]
    caution = operation.proposal and operation.proposal.caution
    if caution and (question := f"{operation.id}.again") not in operation.review.answers:
        return [ev.CallWaiting(operation.id, operation.tool, detail=caution, kind="repeat", question=question)]
    return Run([*before, start])


def in_doubt(
    doubt: Doubt, likeness: Likeness, relation: Relation, asker: Operation, tool: Rules, is_retrying: bool
) -> EarlierCall:
    """A call that is or was in doubt, as an asker who is told of resolutions sees it."""
    event = doubt.event
    may_retry = tool.if_interrupted == event.policy == "retry" and event.attempt < MAX_ATTEMPTS
    standing = standing_of(doubt, may_retry and likeness == "arguments" and relation == "same")
    if not doubt.resolution and (likeness != "name" or event.kind in ("undo", "conflict")):
        shown = False
    elif standing == "done" and event.kind == "undo":
        shown = True  # What was undone may be done again.
    elif likeness == "name" and may_retry and event.tool != ANY_TOOL and tool.identity is None:
        shown = is_retrying or bool(doubt.resolution and doubt.resolution.by == "retry") or not _was_open(doubt, asker)
    else:
        shown = not _was_open(doubt, asker)
    return EarlierCall(doubt.id, standing, likeness, shown, relation, doubt)


def _was_open(doubt: Doubt, asker: Operation) -> bool:
    """Whether the doubt was open when the call was asked for, or has held it since."""
    if asker.proposal and asker.proposal.follows == doubt.id:
        return True
    if any(wait.doubt == doubt.id for wait in asker.review.questions.values()):
        return True
    resolution, asked_at = doubt.resolution, (asker.as_of, asker.review.edited_at)  # An edit asks anew.
    return any(doubt.first_seq <= seq and (not resolution or resolution.seq > seq) for seq in asked_at)


def note_repeat(earlier: Doubt, operation: Operation) -> Record:
    """If a late result comes for `earlier`, this record shows that a person must be told."""
    may_come = earlier.ruled_out and earlier.event.left_running and not earlier.repeated
    return [ev.Repeated(earlier.id, operation.id)] if may_come else []


def _freed(operation: Operation, earlier: str) -> bool:
    """Whether a person has said that this call, with its present arguments, may run in spite of that one."""
    review = operation.review
    edited = review.edit.seq if review.edit else 0
    return any(
        name in review.answers for name, wait in review.questions.items() if wait.doubt == earlier and wait.seq > edited
    )


def _hold(operation: Operation, earlier: str, kind: ev.WaitKind, detail: str | None = None) -> ev.CallWaiting:
    question = f"{earlier}-{operation.id}" + (f".{operation.review.edit.seq}" if operation.review.edit else "")
    return ev.CallWaiting(operation.id, operation.tool, earlier, detail, kind, question)


def _told(earlier: EarlierCall) -> str:
    call, found = earlier.operation, earlier.outcome
    asked = signature(earlier.doubt.event) if earlier.doubt else call_text(call.tool, call.arguments) if call else ""
    return f"the earlier call {asked} {verdict(found) if found else ''}"


def _notice(operation: Operation, earlier: EarlierCall, facts: Facts) -> Action:
    id, tool, call = operation.id, operation.tool, earlier.operation
    if earlier.standing == "parked" and call:
        what = f"task {call.id}" if call.receipt else "a call that is still running"
        text = (
            f"This call was not run, because it repeats {what}, whose outcome you have not been sent yet: "
            f"{clip(call_text(call.tool, call.arguments), 300)}. Wait for {'its notice' if call.receipt else 'that'}."
        )
        return [ev.CallResult(id, tool, text, is_error=True)]
    if earlier.success is None:
        told = _told(earlier)
    elif (recalled := facts.recalled.get(earlier.id)) is None:
        return Recall(earlier.success)
    else:
        asked = f"to {tool}" if recalled.arguments is None else call_text(tool, recalled.arguments)
        output = "" if recalled.output is None else f" Its output: {recalled.output}"
        told = f"the earlier call {asked} did take effect.{output}"
    failed = bool(earlier.outcome and earlier.outcome.is_error)
    differs = earlier.success is None and (earlier.likeness != "arguments" or earlier.relation == "vanished")
    advice = f"\n{_DIFFERS}" if differs else "" if failed else f"\n{_IS_DONE}"
    # It is no error, since a model that reads an error asks again.
    return [ev.CallResult(id, tool, f"This call was not run, because {told}{advice}", failed, repeats=earlier.id)]
