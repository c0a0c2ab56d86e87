"""Which mail each of a person's verbs makes for a pending question."""

import json
from collections.abc import Container
from contextlib import suppress
from typing import Any

from outlast import events as ev
from outlast.core.operations import amendments
from outlast.core.operations.outcome import Succeeded
from outlast.core.tree.pending import PendingItem
from outlast.core.values import Happened, NotHappened
from outlast.errors import UsageError
from outlast.toolsets import outcomes, results
from outlast.toolsets.values import for_journal

_VERBS = {
    "approval": "an approval: approve or deny it instead",
    "unknown_outcome": "an unknown outcome: resolve it instead",
    "repeat": "a call that is held by an earlier one: approve or deny it, or resolve that one in its own session",
    "question": "a question: answer it instead",
}


def typed_value(value: object, what: str) -> Any:
    """The JSON data for a receiver whose type is known here only by its schema."""
    from outlast.toolsets.hints import for_schema

    return for_journal(value, what, for_schema)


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
    if operation and arguments is not None:
        shown = question.pending.arguments
        if problem := _misfit(arguments, question, amendments.unchanged(arguments, shown)):
            raise UsageError(f"The arguments do not fit {operation.tool}, {problem}.")
        arguments = amendments.restored(arguments, shown, operation.arguments)
    if (
        operation
        and wait
        and approved
        and not (by if arguments is not None else operation.review.counts(by, wait))
        and wait.approvers > 1
    ):
        so_far = f" It has that of {', '.join(operation.review.approved_by)}." if operation.review.approved_by else ""
        raise UsageError(f"{question.pending.id} needs the approval of {wait.approvers} people, each by name.{so_far}")
    if operation and wait and wait.kind != "question":
        return ev.Decided(operation.id, approved, reason, wait.question, by, arguments)
    if not doubt or doubt.kind not in ("undo", "stuck"):
        raise _wrong_verb(question)
    if approved:
        return ev.Resolved(doubt.call, False, "person", attempt=doubt.attempt, person=by)
    text = "A person gave this call up." + (f" The reason given: {reason}" if reason else "")
    return ev.Resolved(doubt.call, True, "person", text, is_error=True, attempt=doubt.attempt, person=by)


def resolution(
    question: PendingItem, outcome: Happened | NotHappened, follow_up: bool, by: str | None = None
) -> ev.Resolved:
    if (doubt := question.doubt) is None:
        raise _wrong_verb(question)
    found = _result(question, outcome.output) if isinstance(outcome, Happened) else None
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


def _result(question: PendingItem, output: Any) -> Succeeded:
    """A model can read text and attachments, whatever its tool returns. A program needs the declared type."""
    if not question.for_program:
        found = outcomes.returned(Happened().output if output is None else output)
        if found.form == "unusable" and isinstance(found.content, str):
            raise UsageError(f"The output cannot be encoded: it is of type {type(output).__name__}.")
        if found.form != "json" or not _misfit(found.content, question):
            return found
    data = typed_value(output, "The output")
    if (problem := _misfit(data, question)) and isinstance(data, str):
        with suppress(ValueError, RecursionError):  # It was typed, into a terminal or a text box.
            problem = _misfit(data := typed_value(json.loads(data), "The output"), question)
    if problem:
        raise UsageError(f"The output must be what {question.pending.tool} returns, and does not fit {problem}.")
    return results.as_data(data)


def answer(question: PendingItem, value: Any, by: str | None = None) -> ev.Answered:
    operation, wait = question.operation, question.wait
    if not operation or not wait or wait.kind != "question":
        raise _wrong_verb(question)
    if problem := _misfit(value, question):
        raise UsageError(f"The answer does not fit the question, {problem}.")
    return ev.Answered(operation.id, wait.question, value, by=by)


def _misfit(value: Any, question: PendingItem, unchanged: Container[str] = ()) -> str | None:
    if question.pending.schema is None:
        return None
    from outlast.toolsets.schema_checks import misfit

    return misfit(value, question.pending.schema, unchanged)
