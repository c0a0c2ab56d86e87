"""Which mail each of a person's verbs makes for a pending question."""

from typing import Any

from outlast import events as ev
from outlast.core.operations.outcome import Succeeded
from outlast.core.text import clip
from outlast.core.tree.pending import PendingItem
from outlast.errors import UsageError

_VERBS = {
    "approval": "an approval: approve or deny it instead",
    "unknown_outcome": "an unknown outcome: resolve it instead",
    "question": "a question: answer it instead",
}


def _wrong_verb(question: PendingItem) -> UsageError:
    return UsageError(f"{question.pending.id} is {_VERBS[question.pending.kind]}.")


def decision(
    question: PendingItem,
    approved: bool,
    reason: str | None,
    by: str | None = None,
    arguments: dict[str, Any] | None = None,
) -> ev.Decided | ev.Resolved:
    operation, wait, doubt = question.operation, question.wait, question.doubt
    if arguments is not None and not (operation and wait and wait.kind == "approval" and not operation.started):
        raise UsageError(
            f"{question.pending.id} takes no arguments. Only a call that waits for approval, and has never started, "
            "can be edited."
        )
    if operation and wait and wait.kind != "question":
        return ev.Decided(operation.id, approved, reason, wait.question, by, arguments)
    if not doubt or doubt.kind not in ("undo", "stuck"):
        raise _wrong_verb(question)
    if approved:
        return ev.Resolved(doubt.call, False, "person", attempt=doubt.attempt, person=by)
    text = "A person gave this call up." + (f" The reason given: {reason}" if reason else "")
    return ev.Resolved(doubt.call, True, "person", text, is_error=True, attempt=doubt.attempt, person=by)


def resolution(question: PendingItem, found: Succeeded | None, follow_up: bool, by: str | None = None) -> ev.Resolved:
    """`found` is the result of a call that happened."""
    if (doubt := question.doubt) is None:
        raise _wrong_verb(question)
    content, form = (found.content, found.form) if found else ("", "text")
    return ev.Resolved(
        doubt.call,
        found is not None,
        "person",
        content,
        attempt=doubt.attempt,
        form=form,
        follow_up=follow_up,
        person=by,
    )


def answer(question: PendingItem, value: Any, by: str | None = None) -> ev.Answered:
    import jsonschema

    operation, wait, schema = question.operation, question.wait, question.pending.schema
    if not operation or not wait or schema is None:
        raise _wrong_verb(question)
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    if error := jsonschema.exceptions.best_match(validator.iter_errors(value)):
        raise UsageError(f"The answer does not fit the question, at {error.json_path}: {clip(error.message, 500)}.")
    return ev.Answered(operation.id, wait.question, value, by=by)
