"""A model that follows a script."""

import os
from collections.abc import Callable, Iterable, Sequence

from outlast.errors import ModelError, UsageError
from outlast.journal import StoreLike
from outlast.messages import NO_USAGE, Reply, Text, ToolCall, Usage
from outlast.models import Model, Request

Line = str | ToolCall | Sequence[ToolCall | str] | Reply


class ScriptedModel(Model):
    """A model that gives prepared replies in order, for tests.

    It picks each reply by how many the session has had, so it keeps its place across a restart.

    Args:
        replies: Each is a string, a list of `ToolCall`, or a function of the `Request` that returns one of those.
        usage: The token usage that each reply reports.
        summary: Its answer when asked for a compaction's summary. Without one, that request fails.
    """

    name = "scripted"

    def __init__(
        self,
        replies: Iterable[Line | Callable[[Request], Line]],
        *,
        usage: Usage = NO_USAGE,
        summary: str | None = None,
    ) -> None:
        if isinstance(replies, str):
            raise UsageError("ScriptedModel takes a list of replies, not one string.")
        self._replies, self._usage, self._summary = list(replies), usage, summary

    @staticmethod
    def from_journal(
        journal: str | os.PathLike[str], *, store: StoreLike = None, agent: str | None = None
    ) -> "ScriptedModel":
        """A model that repeats the replies of a recorded session. To cover sub-agents too, use `replay`.

        Args:
            journal: The path of a `.jsonl` journal, or the id of a session in `store`.
            agent: The name of a sub-agent, to get its replies instead of the root agent's.
        """
        from outlast.testing.recorded import RecordedModel, read_tree

        sessions = read_tree(journal, store)
        if agent is not None and all(session.agent != agent for session in sessions):
            raise UsageError(f"No agent named {agent!r} took part in the recording.")
        return RecordedModel(sessions, agent or sessions[0].agent)

    async def reply(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        reply = self._as_reply(self._line(request))
        for part in reply.parts:
            if isinstance(part, Text):
                on_text(part.text)
        return reply

    def _line(self, request: Request) -> Line:
        if request.purpose == "summary":
            if self._summary is None:
                raise ModelError("The script has no summary.")
            return self._summary
        if request.replies >= len(self._replies):
            raise ModelError(f"The script has {len(self._replies)} replies, and this session has had them all.")
        line = self._replies[request.replies]
        return line(request) if callable(line) else line

    def _as_reply(self, line: Line) -> Reply:
        if isinstance(line, Reply):
            return line
        if isinstance(line, str):
            return Reply((Text(line),), "end", self._usage)
        parts = [line] if isinstance(line, ToolCall) else line
        return Reply(tuple(Text(part) if isinstance(part, str) else part for part in parts), "tool_use", self._usage)
