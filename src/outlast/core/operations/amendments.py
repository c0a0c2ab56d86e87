"""Calls that run with other arguments than were asked for, because a person or a hook changed them."""

import re
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from outlast import events as ev
from outlast.core.operations.doubts import call_text
from outlast.core.operations.operation import Operation
from outlast.core.text import as_json
from outlast.errors import UsageError
from outlast.messages import Text, ToolMessage

UNFIT_EDIT = "The edited arguments cannot run. Edit them again, or deny the call."
"""How the request that follows such an edit begins."""
_STAND_IN = re.compile(r'"(\*{10}|<binary, in base64: [^"]*>)"')
"""What is shown in place of a secret or of binary data."""


def unchanged(edit: Mapping[str, Any], shown: dict[str, Any]) -> set[str]:
    return {name for name in edit if name in shown and edit[name] == shown[name]}


def restored(edit: Mapping[str, Any], shown: dict[str, Any], asked: dict[str, Any]) -> dict[str, Any]:
    """An edit in which each argument that was left as it was shown is again as it was asked for.

    What is shown has been validated, and may hold stand-ins, so it need not give the same value a second time.
    """
    arguments, kept = dict(sorted(edit.items())), unchanged(edit, shown)
    for name in edit.keys() & shown.keys():
        stand_ins = _STAND_IN.findall(as_json(shown[name]))
        if name in kept and name in asked:
            arguments[name] = asked[name]
        elif name in kept and stand_ins:
            del arguments[name]  # It is the default.
        elif any(each in repr(edit[name]) for each in stand_ins):
            raise UsageError(f"{name} holds a secret or binary data, which was not shown, so it cannot be edited.")
    return arguments


def unapplied(operation: Operation) -> ev.CallEdited | None:
    """A person's edit is in the root's journal. This event brings it into the journal of the call."""
    wait = operation.wait
    answer = operation.review.answers.get(wait.question) if wait else None
    if not isinstance(answer, ev.Decided) or answer.arguments is None:
        return None
    if operation.review.edit and operation.review.edit.decision == answer.seq:
        return None
    return ev.CallEdited(operation.id, answer.arguments, answer.seq)


def approves(operation: Operation, asked: ev.CallWaiting, shown: dict[str, Any] | None) -> bool:
    """Whether the answer to this request covers the call's present arguments. An edit approves only itself."""
    answer, edit = operation.review.answers[asked.question], operation.review.edit
    if isinstance(answer, ev.Decided) and answer.arguments is not None:
        applied = edit is not None and edit.decision == answer.seq
        return applied and (asked.arguments is None or _knew_defaults(operation, asked, answer.arguments, shown or {}))
    return asked.arguments in (None, shown)


def _knew_defaults(operation: Operation, asked: ev.CallWaiting, edit: dict[str, Any], shown: dict[str, Any]) -> bool:
    """Whether each argument that an edit leaves out was shown with this default, or was dropped from the call.

    Any other is a default that a deploy has added or changed, and which nobody has approved. Likewise, an argument
    that was restored must still give what was shown.
    """
    seen: dict[str, Any] = {}
    for request in reversed(operation.review.questions.values()):
        if request.kind == "approval" and request.seq <= asked.seq:
            seen = (request.arguments or {}) | seen
            if not (request.detail or "").startswith(UNFIT_EDIT):  # Those show no defaults, so the one before counts.
                break
    original = (operation.call or operation.proposal or operation).arguments
    defaults = (name for name in shown if name not in edit and name not in original)
    converted = (name for name in edit if name in original and original[name] == edit[name] != shown.get(name))
    return all(name in seen and seen[name] == shown.get(name) for name in (*defaults, *converted))


def note(call: Operation) -> str:
    """What the model must know of changes to a call and its steps. It would otherwise report what it had asked for."""
    return "".join(
        f"[Outlast] {'A person' if each.review.edit.decision else 'The application'} changed "
        f"{'this call' if each is call else f'the step {each.name!r}'} to {call_text(each.tool, each.arguments)}.\n"
        for each in (call, *call.body.steps.values())
        if each.review.edit
    )


def noted(call: Operation, message: ToolMessage) -> ToolMessage:
    if not (call.review.edit or call.body.steps) or not (text := note(call)):
        return message
    content = message.content
    return replace(message, content=text + content if isinstance(content, str) else (Text(text), *content))
