"""What a stopped turn had in flight, and what `resume` will do, from its journals alone."""

from typing import Any

from msgspec import Struct

from outlast import events as ev
from outlast.core.operations.doubts import MAX_ATTEMPTS
from outlast.core.operations.operation import WAIT_KINDS, Operation
from outlast.core.state.session import State
from outlast.runtime import clock
from outlast.runtime.sessions.tree import TreeReader


class Interruption(Struct, frozen=True):
    session_id: str
    tool: str | None
    """None if it is about the turn, and not about a call."""
    arguments: dict[str, Any] | None
    known: str
    on_resume: str


def diagnose(view: TreeReader, state: State) -> list[Interruption]:
    turn = state.turn
    if not turn or not turn.open:
        return [Interruption(state.id, None, None, *_between_calls(view, state))]
    found = []
    for call in dict.fromkeys([*turn.batch, *state.open.values()]):
        if call.kind in WAIT_KINDS and view.state.blocked(state, call, clock.now()):
            continue  # `open_waits` lists it.
        known, plan = _delegation(view, state, call) if call.child else _call(view, state, call)
        if call.result:
            known, plan = "It has its result.", "keeps that."
        elif _stopping(view, state) and call.kind != "undo":
            undoes = view.state.owes_undo(view.root.state)
            plan = f"{'undoes the finished steps' if undoes else 'runs nothing'}, and finishes stopping the turn."
        found.append(Interruption(state.id, call.tool, call.arguments, known, plan))
        if not call.result and (delivered := view.state.delivery(call)) and delivered[0].turn:
            found += diagnose(view, delivered[0])
    return found


def _stopping(view: TreeReader, state: State) -> bool:
    return any(each.turn and each.turn.stopping for each in (view.root.state, state))


def _between_calls(view: TreeReader, state: State) -> tuple[str, str]:
    if not state.turn:
        return "No turn is open.", "starts one with the queued messages." if state.inputs.queue else "calls nothing."
    if _stopping(view, state):
        return "No call is open.", "finishes stopping the turn."
    if state.turn.reply and state.turn.reply.stop == "end" and not state.inputs.queue:
        return "The model's answer is on record.", "ends the turn with it."
    return "No call is open. A reply that was being written has run nothing.", "asks the model."


def _delegation(view: TreeReader, state: State, call: Operation) -> tuple[str, str]:
    child = call.child.agent_id if call.child else ""
    handle, delivered = state.children.get(child), view.state.delivery(call)
    if child in view.unreadable and handle and handle.phase == "running":
        return f"The journal of {child} cannot be read.", "tells the model that the outcome is unknown."
    if not delivered:
        return f"The message has not reached {child}.", "delivers it, once."
    if delivered[1].end:
        return f"{child} has ended its turn.", "passes on its result."
    return f"{child} has the message, and is at work on it.", "goes on inside that same sub-agent."


def _call(view: TreeReader, state: State, call: Operation) -> tuple[str, str]:
    if call.kind in WAIT_KINDS:
        return "It has its answer, or its time has come.", "goes on from there."
    resolution = call.doubt.resolution if call.doubt and not call.may_be_acting else None
    if call.kind == "undo" and call.started and not resolution:
        return "This undo started and did not finish.", "waits for a person to run it again or abandon it."
    if (started := call.started) is None:
        if view.state.blocked(state, call):
            return "It has not started.", "waits for a person."
        if decisions := [answer for answer in call.review.answers.values() if isinstance(answer, ev.Decided)]:
            approved = "It is approved, and has not started.", "runs it."
            return approved if decisions[-1].approved else ("It is denied.", "tells the model so.")
        return "It has not started.", "runs it, unless it is invalid, needs approval or may repeat an earlier call."
    if started.resumable and not call.unresolved:
        return "It is resumable, and has no effect of its own.", "runs its body again, and no finished step."
    if started.read_only:
        return "It started and has no result, but it only reads.", "runs it again."
    if resolution and resolution.happened:
        return "It is known to have happened.", "gives the model its output, and does not run it again."
    if resolution:
        return "It is known not to have happened.", "runs it again, under the same key."
    if started.policy == "ask" or call.attempt >= MAX_ATTEMPTS or (call.parent and started.policy == "report"):
        plan = "waits for a person to resolve it."
    elif started.policy == "retry":
        plan = "runs it again under the same key, as its tool allows."
    else:
        plan = "does not run it again. It tells the model that the outcome is unknown, and holds any repeat."
    attempts = "" if call.attempt == 1 else f" {call.attempt} times"
    known = f"It started{attempts} and has no result, so it may have taken effect."
    return known, f"asks the tool's verify. If that cannot tell, it {plan}" if started.verifiable else plan
