"""The ledger's say on an attempt: its rivals in other sessions, and its tool's caps. This comes before all else."""

from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from msgspec.structs import replace

from outlast import events as ev
from outlast.core.calls.approval import caps_in_force, over_cap_request
from outlast.core.calls.facts import Action, AskLedger, Facts, LoadDoubt, Pause, Record, ResolveElsewhere, Run
from outlast.core.calls.interruptions import LONGEST_PAUSE, by_verify
from outlast.core.calls.repeats import EarlierCall, Standing, Verdict, judge
from outlast.core.calls.rules import Rules
from outlast.core.ledger.caps import CapUse, charges_of, millionths
from outlast.core.ledger.claims import HOLD_SECONDS, Bound, Claim, Refusal, Rival
from outlast.core.operations.doubts import refusal
from outlast.core.operations.operation import Operation
from outlast.core.steps.endings import Enter
from outlast.core.text import digest

RUNNING_SECONDS = 60.0
"""How long a call waits for a running match in another session, before it is held."""
_EVER = datetime.fromtimestamp(0, UTC)
_DONE_ELSEWHERE = "This call was not run, because the same action has already been done. Do not ask for it again."
_REPLACED = "This call was not run again, because another call has taken its place. Do not ask for it again."
_STANDINGS: dict[ev.EffectState, Standing] = {
    "running": "running", "parked": "parked", "unknown": "unknown", "ruled_out": "ruled_out", "done": "done",
}  # fmt: skip


def claim(operation: Operation, facts: Facts, tool: Rules, planned: Run | Record, now: datetime) -> Action:
    """`planned` is what its own session would have it do. Only an attempt claims: anything else just checks."""
    answer, done_since = facts.refusal, _done_since(operation, tool, now)
    if answer:
        outcome = _after_refusal(answer, operation, facts, tool, planned, done_since, now)
        if not isinstance(outcome, _GoOn):
            return outcome
        planned = outcome.planned
    last = planned.events[-1] if isinstance(planned, Run) else None
    start, claimant = last if isinstance(last, ev.CallStarted) else None, facts.claimant
    identity = facts.match if tool.identity is not None else None
    given = identity if identity and tool.folder else operation.fingerprint  # In another folder, it is another action.
    wanted = Claim(
        root_id=claimant.root_id,
        session_id=facts.session_id,
        call=operation.id,
        attempt=operation.attempt + 1,
        seq=0,
        process="",
        at=now,
        key=(start and start.key) or operation.key,
        tools=tool.names,
        identity=identity,
        arguments=(given, facts.match) if facts.match and not identity else (given,),
        context=claimant.context,
        done_since=done_since,
        own_tree=bool(tool.once),
        series=None if tool.once else claimant.series,
        held_by=tuple(_holds(operation)) if operation.review.questions else (),
        passed={rival.id: rival.state for rival in answer.rivals} if answer else {},
        replaces=start.replaces if start else (),
        charges=charges_of(facts.caps) if facts.caps else (),
        bounds=_bounds(operation, facts, now) if facts.caps else (),
        only_check=start is None,
    )
    return AskLedger(wanted, Enter(planned.events) if tool.resumable and isinstance(planned, Run) else planned, answer)


class _GoOn(NamedTuple):
    """Nothing in the ledger's answer stops the call, so it claims again."""

    planned: Run | Record


def _after_refusal(
    answer: Refusal,
    operation: Operation,
    facts: Facts,
    tool: Rules,
    planned: Run | Record,
    done_since: datetime | None,
    now: datetime,
) -> Action | _GoOn:
    if answer.replaced:
        return [refusal(operation, _REPLACED)]
    holds, replaced = _holds(operation), []
    told_of = planned[-1].repeats if isinstance(planned, list) and isinstance(planned[-1], ev.CallResult) else None
    for rival in answer.rivals:
        if rival.was_resolved and told_of and rival.call == told_of:
            continue  # It is about to be told how that call was resolved, and nobody need be asked a second time.
        match judge(operation.kind, _as_earlier(rival, operation, facts, holds, done_since)):
            case Verdict.TAKE_OVER:
                replaced.append(rival)
            case Verdict.WAIT if (waited := (now - (facts.refused_at or now)).total_seconds()) < RUNNING_SECONDS:
                return Pause("a running match", min(0.005 + waited / 4, 0.5))
            case Verdict.HOLD:
                return _by_its_verify(rival, operation, facts, tool, now) or [_hold(operation, rival)]
            case Verdict.NOTICE:
                return [ev.CallResult(operation.id, operation.tool, _DONE_ELSEWHERE, repeats=rival.id)]
            case Verdict.WAIT | Verdict.ASK:
                return [_hold(operation, rival)]
    if answer.overdrawn:
        return _over_cap(operation, facts, tool, planned, answer, now)
    if not (isinstance(planned, Run) and isinstance(start := planned.events[-1], ev.CallStarted)):
        return _GoOn(planned)
    if start.key and not operation.started and any(r.key == start.key and r.state == "done" for r in answer.rivals):
        # Another session has used the key that it would take over, so a service would ignore this second action.
        start = replace(start, key=None, attempt=1)
    return _GoOn(Run([*planned.events[:-1], _in_place_of(replaced, start, operation) if replaced else start]))


def _done_since(operation: Operation, tool: Rules, now: datetime) -> datetime | None:
    """No success expires once a call has been asked for. A host asks anew each time, unless it awaits an approval."""
    if tool.identity is None or tool.once is False:
        return None
    seconds = HOLD_SECONDS if tool.once is None else tool.once
    asked = operation.asked_at or now
    if operation.kind == "guarded":
        asked = next((wait.ts for wait in operation.review.questions.values() if wait.kind == "approval"), now)
    return _EVER if seconds is True or seconds >= asked.timestamp() else asked - timedelta(seconds=seconds)


def _holds(operation: Operation) -> dict[str, list[ev.CallWaiting]]:
    """By the effect that held it. An edit makes it another call, which none has held yet."""
    review, holds = operation.review, dict[str, list[ev.CallWaiting]]()
    for wait in review.questions.values():
        if wait.effect and wait.seq > (review.edit.seq if review.edit else 0):
            holds.setdefault(wait.effect, []).append(wait)
    return holds


def _as_earlier(
    rival: Rival, asker: Operation, facts: Facts, holds: dict[str, list[ev.CallWaiting]], done_since: datetime | None
) -> EarlierCall:
    own = holds.get(rival.id, [])
    freed = any(isinstance(asker.review.answers.get(wait.question), ev.Decided) for wait in own)
    encloses = rival.key in facts.claimant.enclosing or bool(asker.parent and asker.parent.key == rival.key)
    # The asker's own gate has judged a doubt that it inherited, but no attempt after one that was resolved there.
    is_in_doubt = rival.state == "unknown" or (rival.state == "parked" and not rival.by_identity)  # It was cut off.
    copy = facts.shared.doubts.get(rival.call) if is_in_doubt else None
    is_inherited = copy is not None and not (copy.resolution and rival.attempt > copy.event.attempt)
    was_held = rival.id in facts.foreign_doubts or any(wait.effect_state != "done" for wait in own)
    has_happened = rival.state == "done" and rival.was_resolved and was_held
    is_recent = done_since is not None and (rival.ended is None or rival.ended > done_since)
    is_stale = rival.state == "done" and rival.by_identity and not (is_recent or has_happened)
    passes = freed or is_inherited or is_stale or (encloses and rival.state != "done") or rival.state not in _STANDINGS
    standing = _STANDINGS.get(rival.state, "done")
    return EarlierCall(rival.id, standing, "identity", passes, "elsewhere", has_happened=has_happened)


def _in_place_of(rivals: list[Rival], start: ev.CallStarted, operation: Operation) -> ev.CallStarted:
    """Under the same key, a service that gets the earlier request after all can tell that the two are one."""
    is_first = not (operation.started or start.key or start.resumable)
    key = next((rival.key for rival in rivals if rival.same_arguments and rival.key and is_first), start.key)
    return replace(start, key=key, replaces=tuple(rival.id for rival in rivals))


def _hold(operation: Operation, rival: Rival) -> ev.CallWaiting:
    wait, review = operation.wait, operation.review
    if wait and (wait.effect, wait.effect_state) == (rival.id, rival.state) and wait.question not in review.answers:
        return wait
    question = f"{operation.id}.{digest(len(review.questions), rival.id)[:6]}"
    return ev.CallWaiting(
        operation.id, operation.tool, kind="effect", question=question, effect=rival.id, effect_state=rival.state
    )


def _by_its_verify(rival: Rival, operation: Operation, facts: Facts, tool: Rules, now: datetime) -> Action | None:
    """Only the agent that made a call can say what became of it."""
    if not tool.verifiable or rival.agent != facts.claimant.agent:
        return None
    if rival.id not in facts.foreign_doubts:
        return LoadDoubt(rival)
    if (doubt := facts.foreign_doubts[rival.id]) is None:
        return None
    match action := by_verify(doubt, operation, facts, now):
        case [ev.Resolved() as resolution]:
            return ResolveElsewhere(resolution)
        case [ev.CallWaiting() as timer]:
            return [replace(timer, doubt=None)]
    return action


def _bounds(operation: Operation, facts: Facts, now: datetime) -> tuple[Bound, ...]:
    return tuple(_bound(use, now) for use in caps_in_force(operation, facts))


def _bound(use: CapUse, now: datetime) -> Bound:
    since = None if use.cap.seconds is None else now - timedelta(seconds=use.cap.seconds)
    return Bound(use.counter, -1 if use.amount is None else millionths(use.cap.limit) or 0, since)


def _over_cap(
    operation: Operation, facts: Facts, tool: Rules, planned: Run | Record, answer: Refusal, now: datetime
) -> Action:
    turns, passed, caps = [], [], caps_in_force(operation, facts)
    for index, oldest in answer.overdrawn.items():
        cap = caps[index].cap
        if cap.wait and cap.seconds and oldest:
            turns.append(oldest + timedelta(seconds=cap.seconds))
        else:
            passed.append(caps[index])
    asks_anyway = (
        isinstance(planned, list) and isinstance(wait := planned[-1], ev.CallWaiting) and wait.kind == "approval"
    )
    if passed and (asks_anyway or isinstance(planned, Run)):
        return [over_cap_request(operation, facts, tool, planned, passed, now)]
    if isinstance(planned, list):
        return planned
    if (seconds := (max(turns) - now).total_seconds()) <= LONGEST_PAUSE:
        return Pause("its turn under a cap", max(seconds, 0.001))
    names = tuple(caps[index].name for index in answer.overdrawn)
    return [ev.CallWaiting(operation.id, operation.tool, kind="timer", until=max(turns), over_caps=names)]
