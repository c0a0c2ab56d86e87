"""`Hooks`: an application's checks on what enters and leaves an agent, and the answers that they give."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, fields
from typing import Any

from outlast.errors import UsageError
from outlast.toolsets.context import ToolContext


@dataclass(frozen=True)
class Replace:
    """A hook's answer: go on with this value instead."""

    value: Any


@dataclass(frozen=True)
class Refuse:
    """A hook's answer: do not go on. The reason is recorded, and the model or the caller is told it."""

    reason: str


Hook = Callable[[ToolContext, Any], Replace | Refuse | Awaitable[Replace | Refuse | None] | None]


@dataclass(frozen=True)
class Hooks:
    """Each takes `(ctx, value)`, may be async, and returns `None`, `Replace(value)` or `Refuse(reason)`.

    A hook that raises, returns anything else or takes over a minute refuses. Only its error's type is recorded.

    A step whose call or result is refused raises `StepFailed`, and after a refused result it still counts as done for
    `undo`. `call` also sees a person's edit, but not a retry, an undo, invalid arguments or Outlast's own tools. A
    sub-agent's own hooks run before its parent's. A replaced input is matched with a retry by its `request_id` alone.
    """

    input: Hook | None = None
    """Gets each prompt and message before it is stored: a string, or a list of strings and `Attachment`s."""
    call: Hook | None = None
    """Gets a `ToolCall` for each call and step, also of sub-agents, before approval. It can replace the arguments."""
    result: Hook | None = None
    """Gets the text of each result and error, also of steps and in sub-agents, before it is stored."""
    output: Hook | None = None
    """Gets the text of each of the model's replies, before it is stored or streamed."""

    def __post_init__(self) -> None:
        for hook in fields(self):
            if (given := getattr(self, hook.name)) is not None and not callable(given):
                raise UsageError(f"The {hook.name} hook must be a function of (ctx, value), not {given!r}.")
