"""What the runtime asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal

from msgspec import Struct, field

from outlast.errors import ModelError, ModelErrorKind
from outlast.messages import NO_USAGE, Message, Reply, SizeLimits, Usage
from outlast.models.prices import Prices

_MEMO = "Request.memo"


class ToolSpec(Struct, frozen=True):
    """What a model is told about a tool. `schema` is the JSON Schema of its arguments."""

    name: str
    description: str
    schema: dict[str, Any]


class Kept(Struct, dict=True):
    """What a model has kept from earlier requests. It has no fields, so a request that is logged leaves it out."""

    @cached_property
    def entries(self) -> dict[str, tuple[Any, list[Message], tuple[Any, ...]]]:
        """Each value, with the messages and the prefix of the request that it was worked out from."""
        return {}


class Request(Struct, frozen=True, kw_only=True):
    """One request. `messages` is a copy of the session's history.

    It starts with a user message. Each assistant message is directly followed by one tool message for each of its
    calls, in order. Labels are distinct and match `[A-Za-z0-9_-]{1,40}`, names match `[A-Za-z0-9_-]{1,64}`, and no
    string has a lone surrogate. Text may be blank, a result may be empty, and user messages may be neighbours.
    """

    messages: Sequence[Message]
    instructions: str = ""
    tools: Sequence[ToolSpec] = ()
    output_schema: dict[str, Any] | None = None
    """The JSON Schema of the final answer, if it is typed."""
    bound_from: int = 0
    """Messages before this index were written under another prefix, which voids signatures that bind it."""
    kept: Kept = field(default_factory=Kept)
    """Where `keep` and `memo` store their values. Copies of the request share it."""
    cache_key: str = ""
    """The same for every request of a session."""
    replies: int = 0
    """How many replies the session has had."""
    purpose: Literal["turn", "summary"] = "turn"

    @property
    def memo(self) -> dict[str, Any]:
        """For the model to keep encoded bytes in. It comes back for as long as only `messages` grows.

        After any other change, also one that a wrapper makes, it is empty. Each read compares the history.
        """
        memo: dict[str, Any] | None = self.recall(_MEMO)
        self.keep(_MEMO, memo := {} if memo is None else memo)
        return memo

    def _prefix(self) -> tuple[Any, ...]:
        return self.instructions, list(self.tools), self.output_schema, self.bound_from, self.purpose

    def keep(self, key: str, value: Any) -> None:
        """Store what was worked out from this request, such as its encoded messages, for `recall` on the next."""
        self.kept.entries[key] = (value, list(self.messages), self._prefix())

    def recall(self, key: str) -> Any:
        """Take out what `keep` stored, if this request only adds messages to that one. Otherwise return None."""
        value, messages, prefix = self.kept.entries.pop(key, (None, [], ()))
        # Messages that are the same objects compare by address, which costs far less than sending them.
        messages += self.messages[len(messages) :]
        return value if prefix == self._prefix() and messages == list(self.messages) else None


class BilledError(ModelError):
    """An attempt failed after the provider had begun to bill for it. Its `usage` counts, also toward limits."""

    def __init__(
        self, message: str, kind: ModelErrorKind = "fatal", retry_after: float | None = None, usage: Usage = NO_USAGE
    ) -> None:
        super().__init__(message, kind, retry_after)
        self.usage = usage


class RequestTooLarge(ModelError):
    """The provider refused a request for its bytes or its images, as with HTTP 413, and not for its tokens."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "overflow")


class AttachmentTooLarge(RequestTooLarge):
    """One attachment is too large by itself, as in pixels, so a shorter history would not help."""


class RefusalUnderstood(ModelError):
    """The model has learned how to avoid this refusal, so the next attempt does not count as a retry."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "transient", 0)


class Model(ABC):
    """A source of replies. One object serves many sessions at once, in any event loop."""

    name: str
    """`protocol:model`. It is journaled, so it holds no secret."""
    retries: int = 5
    """How often a transient error is tried again.

    The pauses double from half a second to 30 seconds. Each is cut by up to a quarter, so that sessions spread out.
    If the provider names a wait, that is used instead. One above 120 seconds, or 10 with a fallback, ends the retries.
    """
    size_limits: SizeLimits | None = None
    """Outlast keeps requests within these by leaving out old attachments."""
    prices: Prices | bool | None = None
    """What its tokens cost, or True to look that up by name. Either turns on `Usage.dollars`."""

    @abstractmethod
    async def reply(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        """Make one attempt, passing text to `on_text` as it arrives. Raise `ModelError` unless it ends properly."""
