"""The `output` hook. It sees a reply before it is recorded, so no reader of the journal can get ahead of it."""

from typing import Any

from msgspec.structs import replace

from outlast import events as ev
from outlast.core.operations.outcome import Succeeded
from outlast.messages import Opaque, Reply, Text, ToolCall, text_of
from outlast.runtime.agent_run import AgentRun
from outlast.runtime.hooks import calls
from outlast.runtime.hooks.asking import Asker
from outlast.toolsets.hooks import Refuse
from outlast.toolsets.outcomes import content_of

Parts = tuple[Text | ToolCall | Opaque, ...]


async def checked(run: AgentRun, reply: Reply) -> Reply:
    """The reply as it may be stored. Its text is streamed now, in one piece."""
    parts = reply.parts
    if reply.stop == "refused":
        return reply
    for commentary in (True, False):  # Remarks on its progress must stay apart from the answer.
        if (hook := run.agent.hooks.output) and (text := _text(parts, commentary)).strip():
            answer = await Asker("output", run.context(), run.called).ask(hook, text, _as_text)
            if isinstance(answer, Refuse):
                return replace(reply, parts=(), stop="refused", detail=answer.reason)
            parts = _rewritten(parts, commentary, answer.value) if answer else parts
    # An answer that was cut short or paused is stored as well, so it counts too.
    has_calls = any(isinstance(part, ToolCall) for part in parts)
    is_answer = not has_calls if reply.stop == "end" else bool(_text(parts, False))
    if is_answer and (above := run.parent) and above.result_hooks and (call := run.call):
        # A sub-agent's answer is the result of its parent's call. This is where it would first reach the disk.
        context = above.context(call.id, call.key, 1, tool=call.tool)
        result = await calls.result(above.result_hooks, context, Succeeded(_text(parts, False)))
        parts = _rewritten(parts, False, text_of(result.content))
    if (text := text_of(parts)) and not (run.parent and run.parent.hides_text_below):
        run.journal.emit(ev.TextDelta(text))
    return replace(reply, parts=parts)


def _text(parts: Parts, commentary: bool) -> str:
    return "".join(part.text for part in parts if isinstance(part, Text) and part.commentary == commentary)


def _as_text(value: Any) -> str:
    if not isinstance(content := content_of(value), str):
        raise TypeError("A reply cannot hold an attachment.")
    return content


def _rewritten(parts: Parts, commentary: bool, text: str) -> Parts:
    """The new text takes the place of the first piece of the old, and the other pieces go."""
    if text == _text(parts, commentary):
        return parts
    old = [at for at, part in enumerate(parts) if isinstance(part, Text) and part.commentary == commentary]
    first, new = old[0] if old else len(parts), [Text(text, commentary=commentary)] if text else []
    return (*parts[:first], *new, *(part for at, part in enumerate(parts) if at > first and at not in old))
