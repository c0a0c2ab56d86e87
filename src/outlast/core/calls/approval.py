"""Whether a call has the approvals that it needs, and how to ask for them."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from msgspec.structs import replace

from outlast import events as ev
from outlast.core.calls.facts import Action, CheckApproval, Facts, Record, Run
from outlast.core.calls.rules import Rules
from outlast.core.ledger.caps import CapUse
from outlast.core.operations import amendments
from outlast.core.operations.operation import Operation
from outlast.core.text import digest


def approval(operation: Operation, facts: Facts, tool: Rules, now: datetime) -> Action | None:
    """None if the call may run with the arguments that it has now."""
    review, asked = operation.review, operation.review.last_approval
    if asked and asked.question not in review.answers:
        return [asked]
    is_approved = asked is not None and amendments.approves(operation, asked, facts.shown)
    if asked and is_approved and (operation.started or not _is_edit(review.answers[asked.question])):
        return None
    if tool.may_need_approval and facts.needs_approval is None:
        return CheckApproval()
    said, detail = facts.needs_approval or 0, None
    needed = (asked.approvers if asked else 1) if isinstance(said, str) else said
    if is_approved:  # By one person's edit, which starts the count again.
        if needed <= 1:
            return None
    elif asked:
        by_hook = review.edit and not review.edit.decision and review.edit.seq > asked.seq
        changer = "a hook" if by_hook else "a deploy"
        detail = f"This call was approved, but {changer} has changed the arguments that it would run with."
    elif not needed:
        return None
    elif isinstance(said, str):
        detail = f"Its approval function {said}"
    request = request_approval(operation, tool, facts.shown, detail, now)
    return [replace(request, approvers=max(needed, 1), approved_by=review.approved_by if is_approved else ())]


def _is_edit(answer: ev.Event) -> bool:
    return isinstance(answer, ev.Decided) and answer.arguments is not None


def request_approval(
    operation: Operation, tool: Rules, shown: dict[str, Any] | None, detail: str | None, now: datetime
) -> ev.CallWaiting:
    # The call's bare id names its doubt, which a late click on this request must not answer.
    question = f"{operation.id}.{digest(len(operation.review.questions), shown)[:6]}"
    until = None if tool.approval_timeout is None else now + timedelta(seconds=tool.approval_timeout)
    return ev.CallWaiting(operation.id, operation.tool, None, detail, "approval", question, shown, until)


def caps_in_force(operation: Operation, facts: Facts) -> list[CapUse]:
    """An approval lifts only the caps that its request told of, and only for the arguments that it showed."""
    lifted = {
        name
        for asked in operation.review.questions.values()
        if asked.over_caps
        and (answer := operation.review.answers.get(asked.question))
        and not _is_edit(answer)
        and amendments.approves(operation, asked, facts.shown)
        for name in asked.over_caps
    }
    return [use for use in facts.caps if use.name not in lifted]


def over_cap_request(
    operation: Operation, facts: Facts, tool: Rules, planned: Run | Record, passed: Sequence[CapUse], now: datetime
) -> ev.CallWaiting:
    """If the call is about to ask for approval anyway, one request covers both."""
    why, names = " ".join(map(_describe, passed)), tuple(use.name for use in passed)
    if isinstance(planned, list) and isinstance(wait := planned[-1], ev.CallWaiting):
        return wait if wait.seq else replace(wait, detail=f"{why} {wait.detail or ''}".strip(), over_caps=names)
    earlier = operation.review.last_approval
    request = request_approval(operation, tool, facts.shown, why, now)
    return replace(request, over_caps=names, approvers=earlier.approvers if earlier else 1)


def _describe(use: CapUse) -> str:
    """It gives no total, since that comes from other sessions."""
    cap = use.cap
    if use.amount is None:
        return f"This call has a cap on {cap.sum}, which is not a number here."
    each = f" for each {' and '.join(cap.by)}" if cap.by else ""
    window = "" if cap.seconds is None else f" in {timedelta(seconds=cap.seconds)}".removesuffix(", 0:00:00")
    return f"This call would pass the cap of {cap.limit} {f'on {cap.sum}' if cap.sum else 'calls'}{each}{window}."
