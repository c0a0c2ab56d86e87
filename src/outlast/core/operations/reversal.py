"""A reversal undoes a partly done call for a person.

It is a resumable call that takes over the other's steps and has failed from the start. So it unwinds as any failed body
does, and whatever still stands afterwards is its own, as a partly done call.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from outlast import events as ev
from outlast.core import ids
from outlast.core.operations.doubts import ANY_TOOL, call_text
from outlast.core.operations.operation import Doubt, Operation, Reversal
from outlast.core.operations.phases import Closed, Waiting
from outlast.core.text import clip


def reversal_id(call: str) -> str:
    return ids.step_id(call, "reversal", "")


def has_undo(doubt: ev.Doubted) -> bool:
    """Whether it is a partly done call of this session, with a step that can be undone."""
    return doubt.kind == "partial" and not doubt.inherited and any(step.undoable for step in doubt.steps)


def obstacle(doubt: ev.Doubted, doubts: Mapping[str, Doubt]) -> str | None:
    """Why the call cannot be undone now, if it cannot."""
    if doubt.kind != "partial":
        return "it is no partly done call"
    if doubt.inherited:
        return f"it was made in session {doubt.session_id}, and only that one can undo it"
    if not has_undo(doubt):
        return "none of the steps that stand has an undo"
    for step in doubt.steps:
        if step.tool == ANY_TOOL:
            return "damage to its journal may hide a step or an undo"
        # The step could land after the undos, or its undo could run twice.
        if (id := step.doubt or step.undo) and not (id in doubts and doubts[id].resolution):
            what = clip(call_text(step.tool, step.arguments), 200)
            return f"the outcome of {what if step.doubt else 'an undo'} is unknown. Resolve that first"
    return None


def begin(request: ev.UndoRequested, doubt: ev.Doubted, doubts: Mapping[str, Doubt], nonce: str) -> Operation:
    """The reversal, with each step as its body would find it in the journal."""
    id = reversal_id(doubt.call)
    call = Operation(ev.Proposed(id, "undo", doubt.tool, doubt.arguments), nonce, request.seq)
    call.started = ev.CallStarted(  # What it leaves standing is still that action, to the ledger too.
        id, doubt.tool, policy=doubt.policy, identity=doubt.identity, match=doubt.match, charges=doubt.charges,
        resumable=True, continues=doubt.call,
    )  # fmt: skip
    call.phase = Waiting(ev.CallWaiting(id, doubt.tool, kind="undo"))
    call.body.failure = "A person has had this call undone."
    standing: list[ev.FinishedStep] = []
    void = list(doubt.void_steps)
    for step in doubt.steps:
        found = known.happened if (known := doubts.get(step.doubt or step.undo or "")) else None
        if not step.doubt:
            (void if found and not found.is_error else standing).append(replace(step, undo=None))
        elif found:
            step = replace(step, content=found.content, form=found.form, is_error=found.is_error, effect=True)
            (void if found.is_error else standing).append(replace(step, doubt=None, seq=max(step.seq, found.seq)))
    call.reversal = Reversal(replace(doubt, steps=tuple(standing), void_steps=tuple(void)), request.by)
    names = {step.name for step in standing}
    for step in sorted((*standing, *void), key=lambda step: step.seq):
        _add_step(call, step, stands=step.name in names)
    return call


def _add_step(call: Operation, found: ev.FinishedStep, stands: bool) -> None:
    id, name = ids.step_id(call.id, "step", found.name), found.name
    proposal = ev.Proposed(id, found.kind, found.tool, found.given, call.id, name, private=True)
    step = Operation(proposal, call.nonce, found.seq, parent=call)
    step.phase = Closed(ev.CallResult(id, found.tool, found.content, found.is_error, form=found.form, seq=found.seq))
    if found.asked is not None:
        step.arguments, step.review.edit = found.arguments, ev.CallEdited(id, found.arguments)
    if found.abandoned_after is not None:
        step.abandoned = ev.Abandoned(call.id, name, found.abandoned_after)
    if stands and found.kind == "step":
        step.started = ev.CallStarted(id, found.tool, read_only=not found.effect, undoable=bool(found.undoable))
    if found.undoable:
        step.stands_for, step.match_keys = found.undoable.call, found.undoable.match_keys
