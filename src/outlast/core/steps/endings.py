"""Resumable calls: what is left to undo, and what a call leaves behind when it ends."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from msgspec.structs import replace

from outlast import events as ev
from outlast.core import ids
from outlast.core.operations.doubts import call_text, closing_result, doubt_about, synthetic
from outlast.core.operations.operation import Doubt, Operation
from outlast.core.state.shared import SharedState
from outlast.core.steps import waits
from outlast.core.text import as_json, clip
from outlast.messages import Content, text_of

_LISTED = 20


class Ending(NamedTuple):
    """An operation is to end without running any further."""

    reason: ev.ReconciliationReason
    settles_doubts: bool = False
    """Whether an undo follows. A step in doubt is then settled first, since it could land after the undo."""


class Enter(NamedTuple):
    """Record these, and run the body from its top."""

    events: list[ev.Event]


class Unwind:
    """Settle the open steps, and then undo the finished ones."""


def belongs_to(step: Operation, call_id: str) -> bool:
    """Whether the call is this step's parent, or the partly done call that its parent continues."""
    parent = step.parent
    return parent is not None and call_id in (parent.id, parent.started and parent.started.continues)


def continuing(start: ev.CallStarted, doubt: ev.Doubted) -> ev.CallStarted:
    """The start of a call that goes on from the steps of a partly done one."""
    return replace(start, continues=doubt.call, steps=doubt.steps)


def _ran(step: Operation) -> bool:
    """Whether the step itself had an effect. One that was answered from another call did not."""
    if not step.started or step.started.read_only:
        return False
    return step.success is not None


def _undone(call: Operation, step: Operation) -> bool:
    undo = call.body.undos.get(step.name)
    return undo is not None and undo.success is not None


def _needs_undo(call: Operation, step: Operation) -> bool:
    """Whether the step has an undo that has no result yet, and has had its effect or may have."""
    undo = call.body.undos.get(step.name)
    if not step.started or not step.started.undoable or (undo and undo.result):
        return False
    return not step.result or _ran(step)


def owes_undo(call: Operation) -> bool:
    return any(_needs_undo(call, step) for step in call.body.steps.values())


def to_undo(call: Operation) -> list[Operation]:
    """The finished steps that are still to be undone, newest first."""
    finished = [(step.result.seq, step) for step in call.body.steps.values() if step.result and _needs_undo(call, step)]
    return [step for _, step in sorted(finished, key=lambda entry: -entry[0])]


def undo_of(call: Operation, step: Operation) -> ev.Proposed:
    private = bool(step.proposal and step.proposal.private)
    id = ids.step_id(call.id, "undo", step.name)
    return ev.Proposed(id, "undo", step.tool, step.arguments, call.id, step.name, private=private)


@dataclass(frozen=True)
class Endings:
    """The events for each way in which a resumable call that has started can end."""

    call: Operation
    session_id: str
    agent_path: str
    shared: SharedState

    def completed(self, content: Content) -> list[ev.Event]:
        if note := self._undone_note():  # A person said that a stuck call was finished, after a cancel began its undo.
            content = text_of(content) + note
        unknown = [step for step in self.call.body.steps.values() if step.unresolved]
        if unknown:
            names = ", ".join(repr(step.name) for step in unknown[:_LISTED])
            content = f"{text_of(content)}\n[Outlast] These of its steps may have taken effect: {names}."
        result = ev.CallResult(self.call.id, self.call.tool, content)
        own = [*self._void_tokens(), *_settled(self.call.doubt, result)]
        return [*self._close_steps("loop-exit-with-tool-use"), *own, *self._hand_over(result), result]

    def stuck(self, why: str) -> list[ev.Event]:
        """Nothing runs and nothing is undone until a person has looked: a bad deploy must not unwind every call."""
        return [self.doubt("stuck", why), ev.CallWaiting(self.call.id, self.call.tool, doubt=self.call.id)]

    def ended_early(
        self, reason: ev.ReconciliationReason | None, why: str = "The call was given up."
    ) -> list[ev.Event]:
        """`reason` is None if the call failed, and is not being ended with its turn."""
        call, left, notes = self.call, self.left_behind(), self._undone_note()
        if left:
            notes += f"\n[Outlast] The call is partly done: {left}. Do not simply repeat it."
        if call.body.failure is not None or reason is None:
            text = call.body.failure or (text_of(call.happened.content) if call.happened else why)
            result = ev.CallResult(call.id, call.tool, text + notes, is_error=True)
        else:
            result = synthetic(call, reason, "unknown" if left else "not_started")
            if not left and notes:
                result = replace(result, outcome="undone", content=f"[undone] The call to {call.tool} ended early.")
            elif not left:
                result = replace(result, content=f"[not_started] The call to {call.tool} ended early, with no effect.")
            result = replace(result, content=text_of(result.content) + notes)
        own: list[ev.Event] = [self.doubt("partial", f"it is partly done: {left}")] if left else self._void_tokens()
        own += [] if left else _settled(call.doubt, result)
        return [*self._close_steps(reason or "exception-before-results"), *own, *self._hand_over(result), result]

    def doubt(self, kind: Literal["partial", "stuck"], cause: str) -> ev.Doubted:
        doubt = doubt_about(self.call, self.session_id, self.agent_path, cause)
        # An answer names its doubt by the attempt. A new question needs a new number, or a late "give it up" for a
        # stuck call would settle what the call left behind, and a repeat would start over.
        last = self.call.doubt
        least = last.event.attempt + bool(last.resolution or last.event.kind != kind) if last else 0
        steps = tuple(self._finished_steps())
        void = self._void_steps(steps) if any(step.undoable for step in steps) else ()
        return replace(doubt, kind=kind, steps=steps, void_steps=void, attempt=max(doubt.attempt, least))

    def _void_steps(self, finished: tuple[ev.FinishedStep, ...]) -> tuple[ev.FinishedStep, ...]:
        """What else the body was told on its way to those steps, here or in the call that this one continues."""
        earlier = self._continued
        void = {step.name: step for step in earlier.event.void_steps} if earlier else {}
        for step in self.call.body.steps.values():
            if step.result and (step.abandoned or not step.result.synthetic):
                void[step.name] = _as_it_ran(_finished(step, step.result, None, []), step, None)
        for name in (step.name for step in finished):
            void.pop(name, None)
        return tuple(void.values())

    @property
    def _continued(self) -> Doubt | None:
        return self.shared.doubts.get(self.call.started.continues or "") if self.call.started else None

    def left_behind(self) -> str:
        """In words, the effects that stand and the callbacks that may still come. Empty if there are none."""
        left = []
        for step in self._finished_steps():
            if step.doubt:
                left.append(f"{clip(call_text(step.tool, step.arguments), 200)} may have taken effect")
            elif step.undo and step.kind == "step":
                left.append(f"{clip(call_text(step.tool, step.arguments), 200)} ran, and may have been undone")
            elif step.effect:
                left.append(f"{clip(call_text(step.tool, step.arguments), 200)} ran and was not undone")
            elif step.kind == "token" and self._outstanding(step):
                left.append(f"the callback {step.name!r} is outstanding")
        return "; ".join(left[:_LISTED]) + (f"; and {len(left) - _LISTED} more" if len(left) > _LISTED else "")

    def _undone_note(self) -> str:
        undone = [repr(step.name) for step in self.call.body.steps.values() if _undone(self.call, step)]
        return f"\n[Outlast] These steps were undone: {', '.join(undone[:_LISTED])}." if undone else ""

    def _finished_steps(self) -> Iterator[ev.FinishedStep]:
        """What a later call need not do again: this call's steps, and those that it had inherited itself."""
        call = self.call
        inherited = {step.name: step for step in call.started.steps} if call.started else {}
        void = {step.name for step in call.reversal.doubt.void_steps} if call.reversal else ()
        for step in call.body.steps.values():
            earlier, result = inherited.get(step.name), step.success
            if step.name in void:
                continue
            if _is_unknown(step):
                unknown = ev.FinishedStep(step.name, step.kind, step.tool, step.arguments, doubt=step.id, seq=step.seq)
                yield replace(unknown, undoable=_undoable(step))
            elif step.abandoned and step.kind != "step":
                pass  # A later call must wait afresh.
            elif result:
                undos = self._undos_that_void(step)
                if not any(undo.success for undo in undos):
                    finished = _finished(step, result, earlier if not step.started else None, undos)
                    yield _as_it_ran(finished, step, earlier)
            elif earlier and not step.started:
                continue  # It never ran here, so what was inherited still stands.
            inherited.pop(step.name, None)
        yield from inherited.values()

    def _undos_that_void(self, step: Operation) -> list[Operation]:
        """The undos after which a finished step says nothing of the next try.

        A step has its own. The answer to a wait may be about any work that came before it, and the answer to a
        callback is about the steps that were given its token.
        """
        call = self.call
        if step.kind == "step" or not call.body.undos:
            return [call.body.undos[step.name]] if step.name in call.body.undos else []
        if step.kind != "token":
            # In a damaged journal an undo's step may be lost. It may have come before the wait, so it counts.
            return [
                undo
                for name, undo in call.body.undos.items()
                if name not in call.body.steps or call.body.steps[name].seq < step.seq
            ]
        token = text_of(step.result.content) if step.result else ""
        if not (issued := self.shared.tokens.get(token)) or issued.answer is None:
            return []
        users = [each.name for each in call.body.steps.values() if _ran(each) and token in as_json(each.arguments)]
        undos = [undo for name in users if (undo := call.body.undos.get(name)) and (undo.success or _is_unknown(undo))]
        return undos if len(undos) == len(users) else []

    def _outstanding(self, step: ev.FinishedStep) -> bool:
        token = self.shared.tokens.get(text_of(step.content))
        return token is not None and token.answer is None

    def _void_tokens(self) -> list[ev.Event]:
        tokens = (step for step in self._finished_steps() if step.kind == "token" and self._outstanding(step))
        return [ev.Expired(self.call.id, text_of(step.content)) for step in tokens]

    def _close_steps(self, reason: ev.ReconciliationReason) -> Iterator[ev.Event]:
        for step in (*self.call.body.steps.values(), *self.call.body.undos.values()):
            if not step.result:
                yield from (*waits.withdrawal(step), closing_result(step, reason))

    def _hand_over(self, result: ev.CallResult) -> list[ev.Event]:
        """The call that this one continued is over too. Whatever it left behind is now this call's."""
        settled = _settled(self._continued, result)
        if reversal := self.call.reversal:
            # The model has nothing to hear until the last undo has ended, so a follow-up waits for that.
            answers = (undo.doubt.resolution for undo in self.call.body.undos.values() if undo.doubt)
            follow_up = any(answer and answer.follow_up for answer in answers)
            return [
                replace(each, by="person", person=reversal.by, overrides=True, follow_up=follow_up) for each in settled
            ]
        return [*settled]


def _is_unknown(operation: Operation) -> bool:
    return bool(operation.unresolved or operation.may_be_acting)


def _undoable(step: Operation) -> ev.UndoableStep | None:
    if not step.started or not step.started.undoable or step.started.read_only:
        return None
    return ev.UndoableStep(step.stands_for or step.id, step.match_keys)


def _finished(
    step: Operation, result: ev.CallResult | ev.Resolved, inherited: ev.FinishedStep | None, undos: list[Operation]
) -> ev.FinishedStep:
    effect = step.kind == "step" and not (step.started and step.started.read_only)
    return ev.FinishedStep(
        step.name,
        step.kind,
        step.tool,
        step.arguments,
        result.content,
        result.form,
        effect=inherited.effect or bool(inherited.doubt) if inherited else effect,
        undo=next((undo.id for undo in undos if _is_unknown(undo)), None),
        undoable=inherited.undoable if inherited else _undoable(step),
        seq=step.result.seq if step.result else step.seq,
        is_error=result.is_error,
        abandoned_after=step.abandoned.after if step.abandoned else None,
    )


def _as_it_ran(finished: ev.FinishedStep, step: Operation, earlier: ev.FinishedStep | None) -> ev.FinishedStep:
    """An edited step keeps both the arguments that it ran with and those that its body gives."""
    if step.review.edit and step.proposal:
        return replace(finished, asked=step.proposal.arguments)
    if earlier and earlier.asked is not None and not step.started:
        return replace(finished, arguments=earlier.arguments, asked=earlier.asked)
    return finished


def _settled(doubt: Doubt | None, result: ev.CallResult) -> list[ev.Resolved]:
    """Close a resumable call's doubt, so that no later call goes on from the steps that it lists."""
    if doubt is None or doubt.happened:
        return []
    return [ev.Resolved(doubt.id, True, "retry", result.content, result.is_error, overrides=bool(doubt.resolution))]
