"""Reading the model replies of a recorded session and of its sub-agents."""

import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from outlast import events as ev
from outlast.errors import ModelError, SessionNotFound
from outlast.journal import Store, StoreLike, codec, open_store
from outlast.messages import Call, Reply, ToolCall, ToolMessage, text_of
from outlast.models import Request
from outlast.runtime import event_loops
from outlast.runtime.definition import AgentDefinition

A = TypeVar("A", bound=AgentDefinition)


def copy_tree(agent: A, change: Callable[[AgentDefinition], None]) -> A:
    """Copy an agent and all its sub-agents, and apply `change` to each copy."""
    twins: dict[AgentDefinition, Any] = {}

    def twin_of(original: AgentDefinition) -> Any:
        if original not in twins:  # An agent may be its own sub-agent.
            twin = twins[original] = copy.copy(original)
            twin.subagents = [twin_of(child) for child in original.subagents]
            change(twin)
        return twins[original]

    root: A = twin_of(agent)
    return root


class RecordedTurns:
    """The prompts and model replies of one journal."""

    def __init__(self, events: list[ev.Event]) -> None:
        self.agent = next(event.agent for event in events if isinstance(event, ev.SessionStart))
        self.prompts = [text_of(event.prompt) for event in events if isinstance(event, ev.TurnStart) and event.prompt]
        self.replies = [event for event in events if isinstance(event, ev.Replied)]
        self.summary = next((event.summary for event in events if isinstance(event, ev.Compacted)), None)
        labels = {part.id: part.label for reply in self.replies for part in reply.parts if isinstance(part, Call)}
        self.children: dict[str, list[str]] = {}
        """For each child, the labels of the calls that went to it."""
        for event in events:
            if isinstance(event, ev.ChildPrepared):
                self.children.setdefault(event.agent_id, []).append(labels[event.call])

    def reply(self, request: Request) -> Reply:
        if request.replies >= len(self.replies):
            raise ModelError(f"The recording of {self.agent} has {len(self.replies)} replies, and they are used up.")
        event = self.replies[request.replies]
        parts = (self._call(part, request) if isinstance(part, Call) else part for part in event.parts)
        return Reply(tuple(parts), event.stop, event.usage, event.detail, event.context_tokens)

    def _call(self, call: Call, request: Request) -> ToolCall:
        if call.fault:
            return ToolCall(call.label, call.name, "{")  # It did not run then, and must not run now.
        # A follow-up names its child, whose id differs in each run.
        labels = self.children.get(str(call.arguments.get("agent_id")), ())
        for message in request.messages if labels else ():
            if isinstance(message, ToolMessage) and message.label in labels:
                agent_id = text_of(message.content).partition("\n")[0].removeprefix("agent_id: ")
                return ToolCall(call.label, call.name, call.arguments | {"agent_id": agent_id})
        return ToolCall(call.label, call.name, call.arguments)


def read_tree(journal: str | os.PathLike[str], store: StoreLike) -> list[RecordedTurns]:
    """Read a session's recording, followed by those of its descendants."""
    path = Path(journal)
    source, id = (path.parent, path.stem) if path.suffix == ".jsonl" and store is None else (store, str(journal))
    return event_loops.run(_read(open_store(source), id))  # The caller may be inside an event loop.


async def _read(store: Store, id: str) -> list[RecordedTurns]:
    events = [event async for event in codec.scan(store, id)]
    if not events:
        raise SessionNotFound(f"There is no session {id} at {store.locate(id)}.")
    made = [event.agent_id for event in events if isinstance(event, ev.ChildConfirmed)]
    return [RecordedTurns(events), *[session for child in made for session in await _read(store, child)]]
