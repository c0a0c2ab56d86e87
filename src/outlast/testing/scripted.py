"""A model that follows a script, or a recording."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from outlast.errors import ModelError, UsageError
from outlast.journal import StoreLike
from outlast.messages import NO_USAGE, Reply, Text, ToolCall, Usage, text_of
from outlast.models import Model, Prices, Request
from outlast.runtime.definition import AgentDefinition
from outlast.testing.recorded import A, RecordedTurns, copy_tree, read_tree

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


class RecordedModel(ScriptedModel):
    """Replays one agent. If it had several sessions, the first message of a request tells them apart."""

    prices = Prices(0, 0)
    """So that a replay works under `Limits.dollars`. The recorded dollars are kept."""

    def __init__(self, sessions: list[RecordedTurns], agent: str) -> None:
        self._agent, self._sessions = agent, [session for session in sessions if session.agent == agent]
        super().__init__((), summary=next((session.summary for session in self._sessions if session.summary), None))

    def _line(self, request: Request) -> Any:
        if request.purpose == "summary":
            return super()._line(request)
        opening = text_of(getattr(request.messages[0], "content", ""))
        fitting = [session for session in self._sessions if opening in session.prompts or len(self._sessions) == 1]
        if not fitting:
            raise ModelError(f"The recording has no session of {self._agent} that begins with {opening[:100]!r}.")
        return min(fitting, key=lambda session: session.prompts[:1] != [opening]).reply(request)


def replay(agent: A, journal: str | os.PathLike[str], *, store: StoreLike = None) -> A:
    """A copy of the agent in which it and each sub-agent give the replies of a recorded session.

    Sub-agents are matched by name and first message, so two that share both get the same replies.

    Args:
        journal: The path of a `.jsonl` journal, or the id of a session in `store`.
    """
    sessions = read_tree(journal, store)
    if sessions[0].agent != agent.name:
        raise UsageError(f"The recording is of the agent {sessions[0].agent!r}, not of {agent.name!r}.")

    def change(twin: AgentDefinition) -> None:
        twin.model = RecordedModel(sessions, twin.name)

    return copy_tree(agent, change)
