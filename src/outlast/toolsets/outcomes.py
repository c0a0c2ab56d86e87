"""What a tool's return value or exception means."""

from collections.abc import Callable
from typing import Any, NamedTuple

from outlast.core.operations.outcome import Failed, Succeeded, Unknown
from outlast.core.text import clip, describe, scrub
from outlast.errors import OutcomeUnknown, ToolError, UsageError
from outlast.messages import Attachment, Content, Text
from outlast.toolsets.tool import AnyTool

ExceptionTypes = tuple[type[BaseException], ...]


class ToolFailed(Exception):
    """An MCP failure, whose content the model gets as it is."""

    def __init__(self, content: Content) -> None:
        self.content = content


class HostErrors(NamedTuple):
    """How the framework that runs a tool reports errors."""

    signals: ExceptionTypes = ()
    """The exceptions by which a tool tells the model that it has failed."""
    unwrap: Callable[[BaseException], BaseException] = lambda error: error
    """The exception that the framework has made this one out of, or else the same one."""


NO_HOST = HostErrors()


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


def raised(
    error: BaseException, tool: AnyTool, host: HostErrors = NO_HOST, ambient: BaseException | None = None
) -> Failed | Unknown:
    """An exception is no proof that the tool did nothing, unless its author, its host or its server says so.

    `ambient` is the exception that was being handled when the call began. Python chains it to whatever the call
    raises, but it says nothing about the call.
    """
    judged = host.unwrap(error)
    if tool.read_only:
        has_failed = True
    elif shows_doubt(error, tool, ambient):
        has_failed = False
    elif _is_only(judged, (ToolError,)):
        has_failed = True
    elif tool.fails_on is not None:
        has_failed = _is_only(judged, (ToolError, *tool.fails_on))
    else:
        has_failed = _is_only(judged, (ToolFailed, *host.signals)) or tool.unknown_on is not None
    if has_failed:
        return failure(judged)
    return Unknown(f"it raised {scrub(clip(describe(error), 500))}", quotes_error=True)


def failure(error: BaseException) -> Failed:
    if isinstance(error, ToolFailed):
        return Failed(error.content)
    message = str(error) if isinstance(error, ToolError) and error.args else describe(error)
    return Failed(f"The call failed: {scrub(message)}")


def shows_doubt(error: BaseException, tool: AnyTool, ambient: BaseException | None = None) -> bool:
    """Whether the chain itself tells of a request that got no answer."""
    # Imported here, as they are slow to load and only an error needs them.
    import asyncio
    import http.client
    import smtplib
    import ssl
    import subprocess

    timeouts = (TimeoutError, subprocess.TimeoutExpired)
    cut_short = (asyncio.IncompleteReadError, http.client.IncompleteRead, smtplib.SMTPServerDisconnected)
    lost = (ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError, *cut_short)
    return any(
        isinstance(link, (OutcomeUnknown, *timeouts, *(tool.unknown_on or ())))
        or (isinstance(link, lost) and not isinstance(link, ConnectionRefusedError))
        for link in chain(error, ambient)
    )


def chain(error: BaseException, ambient: BaseException | None = None) -> list[BaseException]:
    """The error and all that led to it, outermost first, without `ambient` and what led to that."""
    seen = set() if ambient is None else {id(link) for link in chain(ambient)}
    seen.add(id(error))
    links = [error]
    for link in links:
        if isinstance(link, ToolFailed):  # Our own MCP client has judged what led to it, such as a slow connect.
            continue
        members = link.exceptions if isinstance(link, BaseExceptionGroup) else ()
        for earlier in (link.__cause__, link.__context__, *members):
            if earlier is not None and id(earlier) not in seen:
                seen.add(id(earlier))
                links.append(earlier)
    return links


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
    from outlast.toolsets.json_forms import to_json

    return to_json(value)


def prompt_of(prompt: Any) -> Content:
    parts = prompt if isinstance(prompt, list | tuple) else [prompt]
    if not all(isinstance(part, str | Attachment) for part in parts):
        raise UsageError("A prompt is a string, an Attachment, or a list of those.")
    if not any(isinstance(part, Attachment) or part.strip() for part in parts):
        raise UsageError("The prompt is empty.")
    return content_of(parts if any(isinstance(part, Attachment) for part in parts) else "\n\n".join(parts))
