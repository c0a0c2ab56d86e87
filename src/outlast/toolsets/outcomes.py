"""What a tool's return value or exception means."""

from typing import Any

from outlast.core.operations.outcome import Failed, Succeeded, Unknown
from outlast.core.text import as_json, clip, describe, scrub
from outlast.errors import OutcomeUnknown, UsageError
from outlast.messages import Attachment, Content, Text
from outlast.toolsets import uncertainty
from outlast.toolsets.values import json_value

ExceptionTypes = tuple[type[BaseException], ...]


class ToolFailed(Exception):
    """A failure whose content the model gets as it is."""

    def __init__(self, content: Content) -> None:
        self.content = content


def returned(value: Any) -> Succeeded:
    """A value as a model is shown it, marked with how a step could read it."""
    try:
        content = content_of(value)
    except Exception as error:
        return unencodable(error)
    if isinstance(value, str):
        return Succeeded(content)
    return Succeeded(content, "json" if isinstance(content, str) else "unusable")


def unencodable(error: Exception) -> Succeeded:
    """This is no failure, since a model that reads an error would run the call again."""
    why = scrub(clip(describe(error), 300))
    return Succeeded(f"The call did run, but its result could not be encoded ({why}).", "unusable")


def as_data(plain: Any) -> Succeeded:
    """JSON data as a program gets it back."""
    return Succeeded(plain) if isinstance(plain, str) else Succeeded(as_json(plain), "json")


def step_value(value: Any) -> Succeeded:
    """A step that returns what cannot be stored has still had its effect, so this is no failure."""
    try:
        return as_data(json_value(value, "It ran, but its value"))
    except UsageError as error:
        return Succeeded(str(error), "unusable")


def raised(
    error: BaseException,
    unknown_on: ExceptionTypes | None,
    fails_on: ExceptionTypes | None = None,
    ambient: BaseException | None = None,
) -> Failed | Unknown:
    """A plain failure, or an unknown outcome if the call may have taken effect.

    `ambient` is the exception that was being handled when the call began. Python chains it to whatever the call
    raises, but it says nothing about the call.
    """
    links = uncertainty.chain(error, ambient)
    if (
        any(isinstance(link, (OutcomeUnknown, *(unknown_on or ()))) for link in links)
        or (fails_on is not None and not _is_only(error, fails_on))
        or ((unknown_on is None or fails_on is not None) and uncertainty.may_have_arrived(links))
    ):
        return Unknown(f"it raised {scrub(clip(describe(error), 500))}", quotes_error=True)
    if isinstance(error, ToolFailed):
        return Failed(error.content)
    return Failed(f"The call failed: {scrub(describe(error))}")


def _is_only(error: BaseException, kinds: ExceptionTypes) -> bool:
    """Whether the error is of these kinds, or is a group of nothing else."""
    return isinstance(error, kinds) or (
        isinstance(error, BaseExceptionGroup) and all(_is_only(member, kinds) for member in error.exceptions)
    )


def content_of(value: Any) -> Content:
    """A string as it is, attachments with whatever is listed beside them, and anything else as JSON."""
    if isinstance(value, str):
        return str.__str__(scrub(value))
    parts = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(part, Attachment) for part in parts):
        return tuple(part if isinstance(part, Attachment) else Text(str(content_of(part))) for part in parts)
    from outlast.toolsets.hints import to_json

    return to_json(value)


def prompt_of(prompt: Any) -> Content:
    parts = prompt if isinstance(prompt, list | tuple) else [prompt]
    if not all(isinstance(part, str | Attachment) for part in parts):
        raise UsageError("A prompt is a string, an Attachment, or a list of those.")
    if not any(isinstance(part, Attachment) or part.strip() for part in parts):
        raise UsageError("The prompt is empty.")
    return content_of(parts if any(isinstance(part, Attachment) for part in parts) else "\n\n".join(parts))
