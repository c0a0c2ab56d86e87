"""The live history: what the model is sent."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from outlast.core.text import clip
from outlast.events import CallResult, Compacted
from outlast.messages import (
    AssistantMessage,
    Attachment,
    Call,
    Content,
    Message,
    Opaque,
    Text,
    ToolMessage,
    UserMessage,
    text_of,
)

CHARS_PER_TOKEN = 4
_ATTACHMENT_TOKENS = 1_600
_WITHHELD = "[This content was withheld.]"


@dataclass(slots=True)
class Load:
    """What some messages add to a request, in the units of `SizeLimits`."""

    messages: int = 0
    bytes: int = 0
    images: int = 0
    largest_image: int = 0

    def add(self, message: Message) -> None:
        self.messages += 1
        self.bytes += len(msgspec.json.encode(message))  # Much as on the wire: escaped text and base64.
        if not isinstance(message, AssistantMessage) and not isinstance(message.content, str):
            for part in message.content:
                if isinstance(part, Attachment) and is_image(part):
                    self.images, self.largest_image = self.images + 1, max(self.largest_image, base64_size(part))


def is_image(attachment: Attachment) -> bool:
    return attachment.media_type.startswith("image/")


def base64_size(attachment: Attachment) -> int:
    return (attachment.size + 2) // 3 * 4


class ModelHistory(msgspec.Struct, dict=True, eq=False):
    """A history that only grows. Any other change makes a new one, with no cached bytes or bound signatures."""

    messages: list[Message] = []
    bound_from: int = 0
    told_through_seq: int = 0
    """The root's `seq` up to which resolutions have been passed on."""
    counted: tuple[int, int] = (0, 0)
    """The provider's last count of tokens, and how many messages there were then."""

    def __post_init__(self) -> None:
        # These are caches, which no snapshot keeps.
        self.kept: dict[int, Any] = {}
        """For each model, the `Request.kept` that its requests share."""
        self._labels: set[str] = set()
        self._sizes = [0]
        self._load = Load()
        self._seqs: set[int] = set()
        self._seqs_read = 0

    def _catch_up(self) -> None:
        if len(self._sizes) > len(self.messages):
            return
        # On demand, so that reading a journal pays nothing for the histories that compaction has since replaced.
        for message in self.messages[len(self._sizes) - 1 :]:
            self._sizes.append(self._sizes[-1] + estimate(message))
            if isinstance(message, AssistantMessage):
                for part in message.parts:
                    if isinstance(part, Call):
                        self._labels.add(part.label)

    @property
    def labels(self) -> set[str]:
        self._catch_up()
        return self._labels

    def holds(self, seq: int) -> bool:
        """Whether one of its messages comes from this event."""
        self._seqs.update(message.seq for message in self.messages[self._seqs_read :])
        self._seqs_read = len(self.messages)
        return seq in self._seqs

    @property
    def estimate(self) -> int:
        """Its size in tokens, guessed from its length."""
        self._catch_up()
        return self._sizes[-1]

    @property
    def tokens(self) -> int:
        """The estimate, corrected upwards if the provider's last count was higher than the estimate was then."""
        self._catch_up()
        return self._sizes[-1] + max(0, self.counted[0] - self._sizes[self.counted[1]])

    @property
    def load(self) -> Load:
        for message in self.messages[self._load.messages :]:
            self._load.add(message)
        return self._load

    def rebuilt(self, messages: Iterable[Message]) -> "ModelHistory":
        kept = list(messages)
        return ModelHistory(kept, len(kept), self.told_through_seq)

    def compacted(self, event: Compacted) -> "ModelHistory":
        cut, retain = len(self.messages) - event.keep, set(event.retain)
        task = [message for message in self.messages[:cut] if message.seq in retain]
        return self.rebuilt([*task, UserMessage(event.summary, seq=event.seq), *self.messages[cut:]])

    def without(self, withheld: Container[int]) -> "ModelHistory":
        """A copy with some messages blanked."""
        copy = self.rebuilt(blanked(message) if message.seq in withheld else message for message in self.messages)
        if copy.messages == self.messages:
            copy.bound_from = self.bound_from
        return copy

    def without_attachments(self, places: Iterable[tuple[int, int]]) -> "ModelHistory":
        """A copy with a note in place of some attachments, each given as its message's `seq` and its index there."""
        dropped = set(places)
        return self.rebuilt(_without_attachments(message, dropped) for message in self.messages)

    def without_reasoning(self) -> "ModelHistory":
        return self.rebuilt(replace(m, origin="") if isinstance(m, AssistantMessage) else m for m in self.messages)


def estimate(message: Message) -> int:
    parts = message.parts if isinstance(message, AssistantMessage) else message.content
    return 4 + (len(parts) // CHARS_PER_TOKEN if isinstance(parts, str) else sum(map(_part_tokens, parts)))


def _part_tokens(part: Text | Attachment | Call | Opaque) -> int:
    if isinstance(part, Attachment):
        return _ATTACHMENT_TOKENS
    if isinstance(part, Text):
        return len(part.text) // CHARS_PER_TOKEN
    return 4 + len(msgspec.json.encode(part.data if isinstance(part, Opaque) else part.arguments)) // CHARS_PER_TOKEN


def _without_attachments(message: Message, dropped: set[tuple[int, int]]) -> Message:
    if isinstance(message, AssistantMessage) or isinstance(message.content, str):
        return message
    parts = list(message.content)
    for index, part in enumerate(parts):
        if isinstance(part, Attachment) and (message.seq, index) in dropped:
            name = clip(part.name or part.media_type, 100)
            parts[index] = Text(f"[Outlast] An attachment ({name}) was removed here, to fit the request's size limits.")
    return replace(message, content=tuple(parts))


def blanked(message: Message) -> Message:
    """The message without its content. Calls and results stay, so that they still pair."""
    if not isinstance(message, AssistantMessage):
        return replace(message, content=_WITHHELD)
    calls = (replace(part, arguments={}, extra=None) for part in message.parts if isinstance(part, Call))
    return AssistantMessage((Text(_WITHHELD), *calls), seq=message.seq)


def tool_message(call: Call, result: CallResult) -> ToolMessage:
    content = result.content if result.shown is None else cut_short(result.content, result.shown, result.seq)
    return ToolMessage(call.label, call.name, content, result.is_error, seq=result.seq)


def to_show(content: Content, limit: int | None) -> int | None:
    """How many characters of a result the model gets. None for all."""
    return limit if limit is not None and len(text_of(content)) > limit else None


def cut_short(content: Content, shown: int, seq: int) -> Content:
    whole = text_of(content)
    cut = whole[:shown] + more(seq, shown, len(whole))
    attachments = [part for part in content if isinstance(part, Attachment)] if isinstance(content, tuple) else []
    return (Text(cut), *attachments) if attachments else cut


def more(seq: int, offset: int, length: int) -> str:
    return f"\n[Cut at character {offset} of {length}. For more, call read_result with id={seq} and offset={offset}.]"
