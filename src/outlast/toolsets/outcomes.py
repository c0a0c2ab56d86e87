"""What a tool's return value or exception means."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from outlast.core.text import clip, describe, scrub
from outlast.errors import OutcomeUnknown, UsageError
from outlast.messages import Attachment, Content, Text

# By package and name, so that none of these libraries is imported.
_HTTPX = {"TimeoutException", "ReadError", "WriteError", "CloseError", "RemoteProtocolError"}
_TIMEOUTS_AND_LOST_CONNECTIONS = {
    "builtins": {"TimeoutError", "ConnectionError"},
    "asyncio": {"IncompleteReadError"},
    "http": {"IncompleteRead"},
    "smtplib": {"SMTPServerDisconnected"},
    "ssl": {"SSLEOFError"},
    "subprocess": {"TimeoutExpired"},
    "aiohttp": {"ServerDisconnectedError", "ClientPayloadError"},
    "requests": {"Timeout", "ConnectionError", "ChunkedEncodingError"},
    "urllib3": {"ReadTimeoutError", "ProtocolError"},
    **dict.fromkeys(("httpx", "httpx2", "httpcore", "httpcore2"), _HTTPX),
}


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
        # No error: a model that reads one would run the call again.
        return Known(f"The call did run, but its result could not be encoded ({scrub(clip(describe(error), 300))}).")


def raised(error: BaseException, unknown_on: tuple[type[BaseException], ...] | None) -> Known | Unknown:
    if isinstance(error, ToolFailed):
        return Known(error.content, is_error=True)
    for link in _chain(error):
        if isinstance(link, OutcomeUnknown) or (_lost(link) if unknown_on is None else isinstance(link, unknown_on)):
            return Unknown(f"it raised {scrub(clip(describe(error), 500))}")
    return Known(f"The call failed: {scrub(describe(error))}", is_error=True)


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


def _lost(error: BaseException) -> bool:
    return not isinstance(error, ConnectionRefusedError) and any(
        kind.__name__ in _TIMEOUTS_AND_LOST_CONNECTIONS.get(kind.__module__.partition(".")[0], ())
        for kind in type(error).__mro__
    )


def _chain(error: BaseException) -> Iterator[BaseException]:
    seen, waiting = set(), [error]
    while waiting:
        link = waiting.pop()
        if id(link) not in seen:
            seen.add(id(link))
            yield link
            waiting += filter(None, (link.__cause__, link.__context__))
            waiting += link.exceptions if isinstance(link, BaseExceptionGroup) else ()
