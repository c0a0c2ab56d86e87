"""Calling one hook, and reading its answer. Whatever goes wrong is a refusal."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from outlast.core.text import clip, scrub
from outlast.messages import Content, Text
from outlast.runtime.jobs import Interrupted, called
from outlast.runtime.sessions.journal import log
from outlast.toolsets.context import ToolContext
from outlast.toolsets.hooks import Hook, Refuse, Replace

HOOK_SECONDS = 60
HookInvoker = Callable[..., Awaitable[Any]]


class Asker(NamedTuple):
    """With `AgentRun.called` as its `call`, a stop of the turn interrupts the hook, and `Interrupted` is raised."""

    kind: str
    context: ToolContext
    call: HookInvoker = called

    async def ask(self, hook: Hook, value: Any, convert: Callable[[Any], Any]) -> Replace | Refuse | None:
        """`convert` checks a replacement, and gives it the form in which it is recorded."""
        try:
            answer = await self.call(hook, self.context, value, timeout=HOOK_SECONDS)
            if isinstance(answer, Replace):
                return Replace(convert(answer.value))
            if isinstance(answer, Refuse):
                return Refuse(clip(scrub(str(answer.reason)), 2_000))
            if answer is not None:
                raise TypeError(f"A hook returns None, Replace(...) or Refuse(...), not {type(answer).__name__}.")
            return None
        except Interrupted:
            raise
        except Exception as error:
            log.warning("The %s hook failed in session %s.", self.kind, self.context.session_id, exc_info=True)
            # The error's message is not recorded, since it may quote the very text that the hook was to remove.
            return Refuse(f"the {self.kind} hook failed with {type(error).__name__}")


def plain(content: Content) -> Any:
    """Content as a hook gets it, which is the form in which a user gives it."""
    return content if isinstance(content, str) else [part.text if isinstance(part, Text) else part for part in content]
