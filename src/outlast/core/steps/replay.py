"""Comparing what a resumable tool's body asks for with what its journal holds."""

from collections.abc import Container, Hashable
from functools import cached_property

from msgspec.structs import replace

from outlast import events as ev
from outlast.core.equality import frozen
from outlast.core.operations.doubts import ANY_TOOL, call_text, closing_result
from outlast.core.operations.operation import Operation
from outlast.core.state.shared import SharedState
from outlast.core.steps import waits
from outlast.core.text import clip
from outlast.messages import text_of

LOST_STEPS = ev.FinishedStep("", "step", ANY_TOOL, {}, doubt=ANY_TOOL)
"""Among the steps of a salvaged call, this stands for those that the damage may hide."""


def with_outcomes(call: Operation) -> list[str]:
    """The names of the steps whose results a replay gives to the body, in the order of the journal."""
    finished = [(step.result.seq, name) for name, step in call.body.steps.items() if step.result and has_outcome(step)]
    return [name for _, name in sorted(finished)]


def has_outcome(step: Operation) -> bool:
    """Whether the body gets a result. A replay leaves what the body had cancelled unanswered, to be cancelled again."""
    return step.result is not None and step.result.outcome != "not_started" and not step.abandoned


def abandoning(call: Operation, step: Operation, after: float) -> list[ev.Event]:
    """What to record when a body cancels its await of a step."""
    return [] if step.abandoned else [*waits.withdrawal(step), ev.Abandoned(call.id, step.name, round(after, 3))]


def withdrawn(step: Operation) -> list[ev.Event]:
    """The result of an abandoned step that has not started. One that has started goes on to its own result."""
    unwanted = step.abandoned and not (step.started or step.result)
    return [closing_result(step, "loop-exit-with-tool-use")] if unwanted else []


def mismatch(step: Operation, proposal: ev.Proposed, aliases: Container[str]) -> str | None:
    """Why the body's request does not fit the recorded step of the same name, if it does not."""
    if step.kind != proposal.kind:
        return f"its body now asks for a {proposal.kind} named {step.name!r}, where a {step.kind} is recorded"
    other_tool = not step.result and step.tool != proposal.tool and step.tool not in aliases
    asked = step.proposal or step  # The body knows nothing of an edit.
    if step.kind == "step" and (other_tool or asked.arguments != proposal.arguments):
        now, then = (clip(call_text(each.tool, each.arguments), 300) for each in (proposal, asked))
        return f"its body now gives the step {step.name!r} as {now}, where {then} is recorded"
    return None


class RecordedSteps:
    """What was known of a call's steps when its body was entered, including those of a call that it continues."""

    def __init__(self, call: Operation) -> None:
        self._call = call
        self._inherited = {step.name: step for step in call.started.steps} if call.started else {}
        self._count = len(call.body.steps)

    def complete(self, proposal: ev.Proposed, reached: Container[str], shared: SharedState) -> ev.Proposed:
        """A new step's proposal, with whatever suggests that it has run before."""
        if proposal.kind != "step":
            return proposal
        if earlier := self._inherited.get(proposal.name):
            if earlier.doubt and earlier.arguments == proposal.arguments:
                return replace(proposal, follows=earlier.doubt)
            may_stand = (earlier.effect or earlier.doubt) and not _was_undone(earlier, shared)
            if may_stand and earlier.given != proposal.arguments:
                then = clip(call_text(earlier.tool, earlier.arguments), 300)
                return replace(proposal, caution=f"A partly done call already ran this step as {then}.")
            return proposal
        if LOST_STEPS.name in self._inherited or proposal.tool in shared.lost_steps:
            return replace(proposal, caution="A call whose journal was damaged may already have run this step.")
        known = self._names_by_call
        for name in known.get(frozen([proposal.tool, proposal.arguments]), ()) if known else ():
            if name not in reached:
                return replace(proposal, caution=f"This call already ran the same step under the name {name!r}.")
        return proposal

    @cached_property
    def _names_by_call(self) -> dict[Hashable, list[str]]:
        """The names of the steps that may have had an effect, by their tool and arguments."""
        own = [step.proposal or step for step in list(self._call.body.steps.values())[: self._count] if step.started]
        inherited = [step for step in self._inherited.values() if step.effect or step.doubt]
        names: dict[Hashable, list[str]] = {}
        for step in own + inherited:
            names.setdefault(frozen([step.tool, step.arguments]), []).append(step.name)
        return names

    def inherits(self, step: Operation, shared: SharedState) -> list[ev.Event]:
        """The events that answer a step from the call that this one continues. Empty if the step has to run."""
        earlier = self._inherited.get(step.name)
        if earlier is None or earlier.doubt or earlier.kind != step.kind or step.started:
            return []
        if step.kind in ("step", "callback", "question") and earlier.given != step.arguments:
            return []
        undo = shared.doubts.get(earlier.undo or "")
        if (undo and not undo.resolution) or _was_undone(earlier, shared):
            return []  # It was undone, or the gate holds it until that is known.
        result = ev.CallResult(step.id, step.tool, earlier.content, form=earlier.form)
        if step.kind != "token":
            return [result]
        if (token := shared.tokens.get(text_of(earlier.content))) is None:
            return []  # It belongs to the session that this one was forked from.
        failed = token.answer and (isinstance(token.answer, ev.Expired) or token.answer.error is not None)
        return issued(step, text_of(earlier.content)) if failed else [result]


def _was_undone(step: ev.FinishedStep, shared: SharedState) -> bool:
    """Whether its undo, whose outcome was unknown, has since been found to have worked."""
    undo = shared.doubts.get(step.undo or "")
    return bool(undo and undo.happened and not undo.happened.is_error)


def issued(step: Operation, token: str) -> list[ev.Event]:
    return [ev.TokenIssued(step.id, token), ev.CallResult(step.id, step.tool, token)]
