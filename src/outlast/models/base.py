"""What the runtime asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import force_setattr, replace

from outlast.errors import ModelError, ModelErrorKind
from outlast.messages import NO_USAGE, Message, Reply, SizeLimits, Usage
from outlast.models.prices import Prices


class ToolSpec(Struct, frozen=True):
    """What a model is told about a tool. `schema` is the JSON Schema of its arguments."""

    name: str
    description: str
    schema: dict[str, Any]


class Memo(dict[str, Any]):
    """A `Request.memo` that knows which history it is for, so that a changed copy of the request cannot inherit it."""

    def __init__(self, kept: dict[str, Any] | None = None) -> None:
        self.messages: Sequence[Message] | None = None
        self.prefix: tuple[Any, ...] = ()
        self.kept = {} if kept is None else kept
        """What `Request.keep` stored. Changed copies share it, since `recall` checks each entry."""
        self._is_spoiled = False

    def lend(self, request: "Request") -> "Request":
        """The request for one attempt, with this memo, and with lists that the model may change in place."""
        if self._is_spoiled:
            self.clear()
        self.messages, self._is_spoiled = None, False
        messages, tools = _WatchedList(request.messages), _WatchedList(request.tools)
        messages.on_change = tools.on_change = self._spoil
        return replace(request, messages=messages, tools=tools, memo=self)

    def _spoil(self) -> None:
        """What is stored now does not fit the changed request, and what is stored next will not fit the next one."""
        self.clear()
        self._is_spoiled = True


def _reporting(change: Callable[..., Any]) -> Any:
    def method(self: "_WatchedList", *arguments: Any, **options: Any) -> Any:
        self.on_change()
        return change(self, *arguments, **options)

    return method


class _WatchedList(list[Any]):
    """A list that reports each change in place."""

    on_change: Callable[[], None]

    __setitem__, __delitem__ = _reporting(list.__setitem__), _reporting(list.__delitem__)
    __iadd__, __imul__ = _reporting(list.__iadd__), _reporting(list.__imul__)
    append, extend, insert = _reporting(list.append), _reporting(list.extend), _reporting(list.insert)
    pop, remove, clear = _reporting(list.pop), _reporting(list.remove), _reporting(list.clear)
    sort, reverse = _reporting(list.sort), _reporting(list.reverse)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # A copy or a pickle is a plain list.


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
    memo: dict[str, Any] = field(default_factory=dict)
    """For the model to keep encoded bytes in. It comes back for as long as only `messages` grows.

    A copy of the request with other messages, instructions, tools or schema gets an empty one.
    """
    cache_key: str = ""
    """The same for every request of a session."""
    replies: int = 0
    """How many replies the session has had."""
    purpose: Literal["turn", "summary"] = "turn"

    def __post_init__(self) -> None:
        if not isinstance(memo := self.memo, Memo):
            return
        if memo.messages is None:
            memo.messages, memo.prefix = self.messages, self._prefix()
        elif memo.messages is not self.messages or memo.prefix != self._prefix():
            force_setattr(self, "memo", Memo(memo.kept))
            self.__post_init__()

    def _prefix(self) -> tuple[Any, ...]:
        return self.instructions, list(self.tools), self.output_schema, self.bound_from, self.purpose

    def keep(self, key: str, value: Any) -> None:
        """Store what was worked out from this request, such as its encoded messages, for `recall` on the next."""
        getattr(self.memo, "kept", self.memo)[key] = (value, list(self.messages), self._prefix())

    def recall(self, key: str) -> Any:
        """Take out what `keep` stored, if this request only adds messages to that one. Otherwise return None."""
        value, messages, prefix = getattr(self.memo, "kept", self.memo).pop(key, (None, [], ()))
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
    """How often a transient error is tried again."""
    size_limits: SizeLimits | None = None
    """Outlast keeps requests within these by leaving out old attachments."""
    prices: Prices | bool | None = None
    """What its tokens cost, or True to look that up by name. Either turns on `Usage.dollars`."""

    @abstractmethod
    async def reply(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        """Make one attempt, passing text to `on_text` as it arrives. Raise `ModelError` unless it ends properly."""
