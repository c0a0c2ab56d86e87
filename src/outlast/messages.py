"""A conversation in a form that belongs to no provider."""

import hashlib
import mimetypes
from pathlib import Path
from typing import Any, Literal, Self

from msgspec import Struct

from outlast.errors import UsageError

MEDIA_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
"""The media types that an attachment may have."""
MAX_ATTACHMENT_BYTES = 32 * 2**20
"""The size limit of one attachment."""


class _Part(Struct, frozen=True, omit_defaults=True, gc=False, tag_field="kind"):
    pass


class Text(_Part, frozen=True, tag="text"):
    """A piece of text in a message or a reply."""

    text: str
    extra: dict[str, Any] | None = None
    """Provider fields that return with the part, to the model that wrote it alone."""
    commentary: bool = False
    """Whether the model marked it as a remark on its progress. It stays in the history, but is no part of an answer."""


class Blob(Struct, frozen=True, gc=False):
    """Bytes that a store keeps beside a journal. Their name is their SHA-256 in hex."""

    name: str
    size: int


class Attachment(_Part, frozen=True, tag="attachment"):
    """An image or a PDF, in a prompt or a tool's result."""

    data: bytes
    media_type: str
    name: str | None = None
    blob: Blob | None = None
    """Takes the place of `data` in a journal's line. What a model or a reader of events gets has its `data`."""

    def __post_init__(self) -> None:
        if self.media_type not in MEDIA_TYPES:
            raise UsageError(f"An attachment must be one of {', '.join(MEDIA_TYPES)}, not {self.media_type!r}.")
        if not isinstance(self.name, str | None):
            raise UsageError(f"An attachment's name must be a string, not {self.name!r}.")
        if not isinstance(self.data, bytes) or not 0 < self.size <= MAX_ATTACHMENT_BYTES:
            raise UsageError(f"An attachment's data must be bytes: at least one, at most {MAX_ATTACHMENT_BYTES:,}.")

    @property
    def size(self) -> int:
        """In bytes."""
        return self.blob.size if self.blob else len(self.data)

    @classmethod
    def from_path(cls, path: str | Path) -> Self:
        """Read a file, and take its type from its name."""
        path = Path(path)
        try:
            with path.open("rb") as file:
                data = file.read(MAX_ATTACHMENT_BYTES + 1)
        except OSError as error:
            raise UsageError(f"Cannot read the attachment {path}: {error.strerror}.") from error
        # Python lists WebP only from 3.13.
        known = "image/webp" if path.suffix.lower() == ".webp" else mimetypes.guess_type(path)[0]
        return cls(data, known or path.name, path.name)


def as_reference(attachment: Attachment) -> Attachment:
    """The attachment with the name of its bytes in their place."""
    blob = attachment.blob or Blob(hashlib.sha256(attachment.data).hexdigest(), attachment.size)
    return Attachment(b"", attachment.media_type, attachment.name, blob)


class Opaque(_Part, frozen=True, tag="opaque"):
    """A provider's block that must return verbatim, such as signed thinking."""

    data: dict[str, Any]


class ToolCall(Struct, frozen=True, omit_defaults=True):
    """A call as a model wrote it. Any field may be illegal, and `arguments` may be raw, even broken, JSON."""

    id: str
    name: str
    arguments: Any
    extra: dict[str, Any] | None = None


class Call(_Part, frozen=True, tag="call"):
    """A call as it is recorded: legal in every protocol."""

    id: str
    """Minted by the runtime. Unique in the tree of sessions."""
    label: str
    """The id on the wire: the model's own, unless that was illegal or taken."""
    name: str
    arguments: dict[str, Any]
    fault: str | None = None
    """Why the call must not run, if it came cut off or broken."""
    extra: dict[str, Any] | None = None


Content = str | tuple[Text | Attachment, ...]
"""What a prompt or a result holds: plain text, or text with attachments."""


class _Message(Struct, frozen=True, omit_defaults=True, kw_only=True, gc=False, tag_field="role"):
    seq: int = 0
    """The event that this message comes from."""


class UserMessage(_Message, frozen=True, tag="user"):
    """A prompt, a steering message, or a notice from Outlast."""

    content: Content


class AssistantMessage(_Message, frozen=True, tag="assistant"):
    """A reply from the model, as it appears in the history."""

    parts: tuple[Text | Call | Opaque, ...]
    origin: str = ""
    """The `Model.name` that wrote it. Opaque parts and `extra` fields go to no other model."""


class ToolMessage(_Message, frozen=True, tag="tool"):
    """The result of the call that has this `label`."""

    label: str
    name: str
    content: Content
    is_error: bool = False


Message = UserMessage | AssistantMessage | ToolMessage
"""One entry of the history that a model is sent."""


class Usage(Struct, frozen=True, omit_defaults=True, gc=False):
    """Tokens, as providers report them. `input_tokens` includes those read from and written to the cache."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    dollars: float | None = None
    """What the priced requests cost. None if no request was priced."""
    cache_write_1h_tokens: int = 0
    """Those of `cache_write_tokens` that Anthropic keeps for an hour, which cost more."""
    unpriced_tokens: int = 0
    """In a sum of priced and unpriced requests: those of `total_tokens` that `dollars` leaves out."""

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        is_priced = self.dollars is not None or other.dollars is not None
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.dollars if other.dollars is None else (self.dollars or 0) + other.dollars,
            self.cache_write_1h_tokens + other.cache_write_1h_tokens,
            _unpriced(self) + _unpriced(other) if is_priced else 0,
        )


def _unpriced(usage: Usage) -> int:
    return usage.total_tokens if usage.dollars is None else usage.unpriced_tokens


NO_USAGE = Usage()
"""A usage of zero tokens."""

Stop = Literal["end", "tool_use", "truncated", "pause", "refused"]
"""Why a reply ended. `pause` asks to be sent back as it is. `refused` covers filters and unknown reasons."""


class Reply(Struct, frozen=True):
    """What a model wrote, once its stream has ended properly."""

    parts: tuple[Text | ToolCall | Opaque, ...]
    stop: Stop = "end"
    usage: Usage = NO_USAGE
    """All that was billed for it."""
    detail: str | None = None
    """The provider's own word for a `refused` reply."""
    context_tokens: int | None = None
    """The size of the history with this reply, if `usage` does not show it, as when it sums a server's search loop.

    0 says that the size is unknown, so that Outlast's own estimate is used.
    """
    model: str | None = None
    """The `name` of the model that wrote it, if that may differ from the one that was asked, as behind a wrapper."""


class SizeLimits(Struct, frozen=True, kw_only=True):
    """What a provider accepts in one request, apart from tokens. `None` means no known limit.

    To make a request fit, Outlast first drops attachments that are too large by themselves. Then it drops the oldest
    until half of the limit is free, since each change costs the provider's prompt cache. It compacts a history that is
    mostly text, and drops the newest attachments last. The store keeps the originals.
    """

    request_bytes: int | None = None
    """The whole body, in which attachments are base64."""
    images: int | None = None
    image_bytes: int | None = None
    """One image, as base64."""


def text_of(content: str | tuple[Text | Attachment | Call | ToolCall | Opaque, ...]) -> str:
    """The text alone."""
    return content if isinstance(content, str) else "".join(part.text for part in content if isinstance(part, Text))
