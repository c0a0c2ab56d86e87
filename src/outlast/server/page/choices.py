"""What a card asks, which buttons it has, and what each of them says that it will do."""

from dataclasses import dataclass, replace
from typing import Literal

from outlast.core.values import Pending
from outlast.messages import ToolCall
from outlast.server.page.fields import Field, field
from outlast.server.page.render import call_text

_KINDS = {
    "approval": "Approval",
    "repeat": "Possible repeat",
    "unknown_outcome": "Unknown outcome",
    "question": "Question",
}
_HEADINGS = {
    "undo": "Was {} undone?",
    "stuck": "{} cannot go on",
    "partial": "{} is partly done",
    "conflict": "{} may have taken effect twice",
}
_TWICE = "If the first call did take effect, it happens twice."
_REPEATS = {
    "done": "This has been done already. Approving does it a second time.",
    "running": "The earlier call is still running. If it succeeds, approving does this a second time.",
    "unknown": "The earlier call may have taken effect. If it did, approving does this a second time. "
    "If you can, first settle that call in its own session.",
    "failed": "The earlier call has since failed. This one is judged afresh when its session goes on.",
    "undone": "The earlier call has since been undone. This one is judged afresh when its session goes on.",
    None: "This was done or begun in a session that can no longer be shown. Approving may do it a second time.",
}
"""By the state of the earlier call."""


@dataclass(frozen=True)
class Button:
    label: str
    verb: Literal["approve", "deny", "resolve", "undo", "answer"]
    done: str
    """What the page says afterwards."""
    body: dict[str, bool] | None = None
    confirm: str = ""
    """The warning that a person must accept first."""
    about: str = ""
    """What it means besides its label. If this changes, a click from before is void."""
    style: str = ""
    not_by: tuple[str, ...] | None = None
    """Set if it needs a person's name, which must be none of these."""


@dataclass(frozen=True)
class Choice:
    """One form of a card. Enter in its text box presses the first button."""

    key: str
    buttons: list[Button]
    field: Field | None = None
    """The value that is sent with it."""
    hint: str = ""
    folded_under: str = ""
    """What a person must claim, by opening a fold with these words, to see the buttons."""


@dataclass(frozen=True)
class Situation:
    """All that the meaning of a card's buttons depends on."""

    pending: Pending
    session_id: str
    is_scope: bool
    trouble: str | None
    """The kind of the doubt, if there is one."""
    runs_again: bool
    """Whether the call starts again once it is said not to have happened."""
    freed: list[ToolCall]
    """The held calls that then go on."""
    is_idle: bool
    """Whether the session has no turn, so that its model would hear of a resolution only with the next message."""
    said_since: str | None
    """The user's newest message, if it came after the call was asked for."""

    @property
    def name(self) -> str:
        return f"{_short_call(self.pending.tool, self.pending.arguments)} in {self.session_id}"

    @property
    def subject(self) -> str:
        return f"the undo of {self.name}" if self.trouble == "undo" else self.name

    @property
    def kind(self) -> str:
        return "Over a cap" if self.pending.over_cap else _KINDS[self.pending.kind]

    @property
    def repeat_warning(self) -> str:
        return _REPEATS[self.pending.earlier.state if self.pending.earlier else None]

    @property
    def badge(self) -> str:
        return "Still running" if self.pending.still_running and not self.pending.held else self.kind

    @property
    def doubt_heading(self) -> str:
        return _HEADINGS.get(self.trouble or "", "Did {} take effect?").format(self.pending.tool)


def answer(case: Situation) -> Choice:
    button = Button("Send the answer", "answer", f"Answered the question of {case.name}", style="primary")
    return Choice("answer", [button], field("value", "Answer", case.pending.schema, required=True))


def approve_edited(case: Situation) -> Choice | None:
    asked = case.pending
    label = "Approve these arguments" if case.is_scope else "Approve and run with these arguments"
    button = replace(_approve(case), label=label, done=f"Approved {asked.tool} in {case.session_id} with the arguments")
    if asked.approvers > 1 or asked.over_cap:
        again = "An edit is judged afresh. It runs if your approval is enough for it, and otherwise a new card asks."
        confirm, not_by = f"{again} {button.confirm}".strip(), () if asked.approvers > 1 else None
        button = replace(button, label="Approve these arguments", confirm=confirm, not_by=not_by)
    arguments = field("arguments", "Arguments", asked.schema, required=True, value=asked.arguments)
    return Choice("edit", [button], arguments) if arguments.fields else None


def choices(case: Situation) -> list[Choice]:
    """For an approval or an unknown outcome, in the order in which they are shown."""
    if case.pending.kind == "repeat":
        return [_repeat(case), _deny("Deny", f"Denied {case.name}")]
    if case.pending.kind == "approval":
        return [Choice("approve", [_approve(case)]), _deny("Deny", f"Denied {case.name}")]
    return [*_about_outcome(case), *([_undo(case)] if case.pending.undoable else [])]


def _about_outcome(case: Situation) -> list[Choice]:
    if held := case.pending.held:
        return [_happened(case), _not_happened(case), *_about_held(case, held)]
    match case.trouble:
        case "undo":
            found = [_undo_again(case), _deny("Abandon the undo", f"Gave up {case.subject}"), _happened(case)]
        case "stuck":
            again = Button("Try it again", "approve", f"Started again: {case.name}")
            found = [Choice("again", [again]), _deny("Give it up", f"Gave up {case.name}")]
        case "conflict":
            found = [_happened(case)]
        case _ if case.is_idle and not case.is_scope and not case.pending.still_running:
            return _with_follow_ups(case)
        case _:
            return [_happened(case), _not_happened(case)]
    return [*found, _not_happened(case)] if case.pending.still_running else found


def _approve(case: Situation) -> Button:
    # A guard has no turn to resume. The call runs when its host asks for it again.
    asked, done = case.pending, f"Approved {case.name}"
    label = "Approve: let its caller run it" if case.is_scope else "Approve and run"
    label += " over the cap" if asked.over_cap else ""
    if (count := len(asked.approved_by) + 1) < asked.approvers:
        label, done = f"Approve, as {count} of {asked.approvers}", f"{done}. It runs only once {asked.approvers} have"
    not_by = asked.approved_by if asked.approvers > 1 else None
    return _heeding_user(case, Button(label, "approve", done, style="primary", not_by=not_by))


def _repeat(case: Situation) -> Choice:
    state = case.pending.earlier.state if case.pending.earlier else None
    what = {"done": "do it a second time", "failed": "do it now", "undone": "do it again"}.get(
        state or "", "do it, perhaps a second time"
    )
    label = f"Approve: let its caller {what}" if case.is_scope else f"Approve: {what}"
    confirm = f"{case.repeat_warning} Let {case.name} go on?"
    button = Button(label, "approve", f"Released {case.name}", confirm=confirm, about=confirm, style="danger")
    return Choice("approve", [_heeding_user(case, button)])


def _heeding_user(case: Situation, button: Button) -> Button:
    if case.said_since is None:
        return button
    # A new message pushes the buttons down, so Approve may now be where Deny was.
    question = button.confirm or f"Approve {case.pending.tool} in {case.session_id} all the same?"
    return replace(button, confirm=f"The user has since said: “{_short(case.said_since)}” {question}")


def _deny(label: str, done: str) -> Choice:
    return Choice("deny", [Button(label, "deny", done)], field("reason", "Reason", {"type": "string"}, required=False))


def _undo(case: Situation) -> Choice:
    confirm = f"This undoes the finished steps of {case.name}, newest first. Those that have no undo stay as they are."
    return Choice("undo", [Button("Undo its finished steps", "undo", f"Asked to undo {case.name}", confirm=confirm)])


def _undo_again(case: Situation) -> Choice:
    confirm = f"If the first undo of {case.name} did take effect, it happens twice."
    return Choice("again", [Button("Run the undo again", "approve", f"Started again: {case.subject}", confirm=confirm)])


def _about_held(case: Situation, held: ToolCall) -> list[Choice]:
    name = f"the held call {_short_call(held.name, held.arguments)} in {case.session_id}"
    confirm = f"This runs {name}, although the earlier call may have taken effect."
    free = Button("They are separate: run the held call too", "approve", f"Released {name}", confirm=confirm)
    return [Choice("free", [free]), _deny("Deny the held call", f"Denied {name}")]


def _happened(case: Situation) -> Choice:
    if case.freed:
        effect = "do not repeat it"
    elif case.runs_again:
        effect = "go on without running it again"
    else:
        effect = "only record that"
    labels = {"conflict": "I have checked: close this", "undo": f"It was undone: {effect}"}
    label = labels.get(case.trouble or "", f"It happened: {effect}")
    buttons = [Button(label, "resolve", f"Recorded that {case.subject} happened", {"happened": True})]
    # Without a result, the call gets a sentence. That is enough for a model, but a program needs the declared type.
    schema = case.pending.schema
    required = schema is not None and schema.get("type") != "string" and (case.is_scope or case.trouble == "step")
    return Choice("happened", buttons, field("output", "Its result", schema, required))


def _not_happened(case: Situation) -> Choice:
    will_run = [case.name] if case.runs_again else []
    will_run += [_short_call(held.name, held.arguments) for held in case.freed]
    done, confirm, hint = f"Recorded that {case.name} did not happen", "", ""
    if will_run:
        done += ", so a call may now run"
        confirm = f"This lets {' and '.join(will_run)} run. {_TWICE}"
    else:
        asker = "Its caller" if case.is_scope else "Once it is told, the model"
        hint = f"Nothing runs now. {asker} may ask for the call again."
    folded_under = ""
    if case.pending.still_running:
        confirm = "It may still be running. " + (confirm or f"Record that {case.name} did not happen?")
        folded_under = "I know that it has stopped, with no effect"
    label = f"It did not happen: {_effect_of_not_happened(case)}"
    buttons = [Button(label, "resolve", done, {"happened": False}, confirm, about=confirm)]
    return Choice("not happened", buttons, hint=hint, folded_under=folded_under)


def _with_follow_ups(case: Situation) -> list[Choice]:
    """Each answer also gets a button that starts a turn, in which the model can act on it."""

    def add(choice: Choice, label: str, confirm: str = "") -> Choice:
        [plain] = choice.buttons
        body, done = {**(plain.body or {}), "follow_up": True}, f"{plain.done}, and asked for a turn to tell the model"
        return replace(choice, buttons=[plain, Button(label, "resolve", done, body, confirm)])

    confirm = f"This starts a turn, in which the model may run {case.name} again. {_TWICE}"
    not_happened = replace(_not_happened(case), hint="Once it is told, the model may ask for the call again.")
    return [
        add(_happened(case), "It happened: tell the model now"),
        add(not_happened, "It did not happen: tell the model now", confirm),
    ]


def _effect_of_not_happened(case: Situation) -> str:
    if not (case.runs_again or case.freed):
        return "only record that"
    if case.is_scope:
        return "let its caller run it"
    if case.runs_again:
        return "run it again, and then the held call" if case.freed else "run it again"
    return "run the held call"


def _short_call(tool: str, arguments: dict[str, object]) -> str:
    return _short(call_text(tool, arguments))


def _short(text: str) -> str:
    return text if len(text) <= 300 else f"{text[:297]}..."
