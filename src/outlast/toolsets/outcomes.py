"""What a tool's return value or exception means."""

from typing import Any, NamedTuple

from outlast.core.text import clip, describe, scrub
from outlast.errors import OutcomeUnknown, UsageError
from outlast.messages import Attachment, Content, Text
from outlast.toolsets import uncertainty

ExceptionTypes = tuple[type[BaseException], ...]


class ToolFailed(Exception):
    """A failure whose content the model gets as it is."""

    def __init__(self, content: Content) -> None:
        self.content = content


class Known(NamedTuple):
    content: Content
    is_error: bool = False


class Unknown(NamedTuple):
    cause: str


def returned(value: Any) -> Known:
    try:
        return Known(content_of(value))
    except Exception as error:
        # This is not marked as an error, since a model that reads an error would run the call again.
        return Known(f"The call did run, but its result could not be encoded ({scrub(clip(describe(error), 300))}).")


def raised(
    error: BaseException,
    unknown_on: ExceptionTypes | None,
    fails_on: ExceptionTypes | None = None,
    ambient: BaseException | None = None,
) -> Known | Unknown:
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
        return Unknown(f"it raised {scrub(clip(describe(error), 500))}")
    if isinstance(error, ToolFailed):
        return Known(error.content, is_error=True)
    return Known(f"The call failed: {scrub(describe(error))}", is_error=True)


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
