"""What the guard knows about a run of the SDK, and what it keeps in a `RunState` while the run is paused."""

import inspect
import json
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from agents import AgentBase, RunConfig, RunContextWrapper, ToolApprovalItem

from outlast.integrations.history import HostMessage, Results
from outlast.integrations.openai_agents.internals import run_key
from outlast.integrations.shared import missing_scope

_NOTES = "outlast_note"


@dataclass
class HostRun:
    scope: str
    results: Results = field(default_factory=Results)
    reply: str | None = None
    """Names the model's last reply. None until this run has had one."""
    exchange: list[HostMessage] = field(default_factory=list)
    """The last request, and then its reply."""
    tools: dict[str, Any] = field(default_factory=dict)
    """The `GuardedTool`s that it offered, by name."""


_runs: dict[int, HostRun] = {}


def begin(context: RunContextWrapper[Any]) -> None:
    """Take note of the run that is calling, if it is new."""
    if (key := run_key(context)) not in _runs and (config := _callers_config()):
        _runs[key] = HostRun(scope_of(config))
        weakref.finalize(context, _runs.pop, key, None)


def offer(context: RunContextWrapper[Any], tools: dict[str, Any]) -> None:
    if run := _runs.get(run_key(context)):
        run.tools = tools


def run_of(context: RunContextWrapper[Any]) -> HostRun:
    return _runs.get(run_key(context)) or HostRun(scope_of(getattr(context, "run_config", None)))


def scope_of(config: RunConfig | None) -> str:
    if not (config and config.group_id):
        raise missing_scope("group_id", 'Runner.run(agent, input, run_config=RunConfig(group_id="ticket-7"))')
    return config.group_id


def _callers_config() -> RunConfig | None:
    """The SDK shows the `RunConfig` only to a tool that is already running, when it is too late to pause the run."""
    frame = inspect.currentframe()
    while frame:
        in_sdk = frame.f_globals.get("__name__", "").startswith("agents.")
        if in_sdk and isinstance(config := frame.f_locals.get("run_config"), RunConfig):
            return config
        frame = frame.f_back
    return None


class Note(NamedTuple):
    """What a paused call needs when it is resumed, perhaps by another process and before any hook has run."""

    reply: str | None
    saved: list[str]
    unsaved: list[str]
    pending_id: str | None
    """The guard's question, if the pause was for one. Approving the call answers that question and no other."""
    visible: list[str] | None = None


def keep_note(context: RunContextWrapper[Any], agent: AgentBase[Any], call_id: str, note: Note) -> None:
    """A `RunState` has no room for a plug-in's data. It does keep why a call was rejected, so this is such a reason."""
    call = {"type": "function_call", "name": _NOTES, "call_id": f"{_NOTES}:{call_id}", "arguments": "{}"}
    owner: Any = agent
    context.reject_tool(ToolApprovalItem(owner, call, tool_name=_NOTES), rejection_message=json.dumps(note))


def read_note(context: RunContextWrapper[Any], call_id: str) -> Note | None:
    text = context.get_rejection_message(_NOTES, f"{_NOTES}:{call_id}")
    return Note(*json.loads(text)) if text else None
