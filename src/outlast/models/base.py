"""What the runtime asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal

from msgspec import Struct, field

from outlast.messages import Message, Reply


class ToolSpec(Struct, frozen=True):
    name: str
    description: str
    schema: dict[str, Any]


class Request(Struct, frozen=True, kw_only=True):
    """One request. `messages` is the live history: copy it to keep it.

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
    """For the model to keep encoded bytes in. It comes back for as long as only `messages` grows."""
    cache_key: str = ""
    """The same for every request of a session."""
    replies: int = 0
    """How many replies the session has had."""
    purpose: Literal["turn", "summary"] = "turn"


class Model(ABC):
    """A source of replies. One object serves many sessions at once, in any event loop."""

    name: str
    """`protocol:model`. It is journaled, so it holds no secret."""
    retries: int = 5
    """How often a transient error is tried again."""

    @abstractmethod
    async def reply(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        """Make one attempt, passing text to `on_text` as it arrives. Raise `ModelError` unless it ends properly."""
