"""The tools that the runtime answers itself, from the state of the session. None of them has an effect outside it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from outlast import events as ev
from outlast.core.operations.doubts import refusal
from outlast.core.operations.operation import Operation
from outlast.core.prompt.compaction import list_children
from outlast.core.state.history import more
from outlast.core.text import clip
from outlast.core.values import Limits
from outlast.messages import ToolMessage, text_of
from outlast.runtime.sessions.journal import Journal
from outlast.toolsets.tool import AnyTool, Tool

READ_RESULT = "read_result"


@dataclass(frozen=True)
class BuiltinCall:
    """A built-in tool gets this in place of a `ToolContext`, and returns the events to record."""

    journal: Journal
    limits: Limits
    operation: Operation

    def answer(self, text: str) -> list[ev.Event]:
        return [ev.CallResult(self.operation.id, self.operation.tool, text)]

    def refuse(self, text: str) -> list[ev.Event]:
        return [refusal(self.operation, text)]


@cache
def builtin(function: Callable[..., Any]) -> AnyTool:
    from outlast.toolsets.hints import Signature

    made: AnyTool = Tool(function, function.__name__, Signature(function, function.__name__, BuiltinCall), {})
    made.kind = "builtin"
    return made


def delegation_tool(name: str, description: str, background: bool) -> AnyTool:
    made: AnyTool = Tool(delegate, name, builtin(delegate).parameters, {"background": background})
    made.kind, made.description = "delegation", f"{description}\n\n{made.description}".strip()
    return made


def delegate(message: str, agent_id: str | None = None) -> None:
    """Hand a task to this sub-agent and get its answer.

    Args:
        message: The task or follow-up. The sub-agent sees nothing else of this conversation.
        agent_id: To continue an earlier sub-agent, the id that its result gave. Leave it out to start a new one.
    """


async def list_agents(call: BuiltinCall) -> list[ev.Event]:
    """List your sub-agents, each with its agent_id and last status."""
    return call.answer(list_children(call.journal.state) or "You have no sub-agents yet.")


async def read_result(call: BuiltinCall, id: int, offset: int = 0) -> list[ev.Event]:
    """Read on in a tool result that was cut.

    Args:
        id: The id that the cut result gave.
        offset: The character to start at.
    """
    journal = call.journal
    await journal.sync()
    event = await journal.event(id)
    result = event.message if isinstance(event, ev.Imported) else event
    # The result of a step is not the model's to read, and is never cut.
    readable = isinstance(result, ToolMessage) or (isinstance(result, ev.CallResult) and result.shown is not None)
    if not isinstance(result, ev.CallResult | ToolMessage) or not readable or id in journal.state.withheld:
        return call.refuse(f"There is no result with id={id} to read.")
    whole = text_of(result.content)
    if not 0 <= offset < len(whole):
        return call.refuse(f"The offset must be from 0 to {len(whole) - 1}.")
    end = offset + (call.limits.result_chars or len(whole))
    return call.answer(whole[offset:end] + (more(id, end, len(whole)) if end < len(whole) else ""))


async def wait_for_task(call: BuiltinCall, task_id: str | None = None) -> list[ev.Event]:
    """Wait until a background task has ended, or a message from the user comes.

    Args:
        task_id: The task that its receipt named. Leave it out to wait for whichever task ends first.
    """
    state, operation = call.journal.state, call.operation
    turn = state.open_turn
    tasks = [task for task in turn.tasks.values() if task_id in (None, task.id) and task is not operation]
    if not tasks:
        return call.refuse(_no_task(task_id))
    if any(task.result for task in tasks):
        return call.answer("A task has ended. A notice with its outcome follows.")
    if state.inputs.queue:
        return call.answer("The wait ended early, because a message came. The tasks go on.")
    return [ev.CallWaiting(operation.id, operation.tool, kind="operations", on=tuple(task.id for task in tasks))]


async def cancel_task(call: BuiltinCall, task_id: str) -> list[ev.Event]:
    """Stop a background task. What it has already done stays done.

    Args:
        task_id: The task that its receipt named.
    """
    if (task := call.journal.state.open_turn.tasks.get(task_id)) is None:
        return call.refuse(_no_task(task_id))
    if task.result:
        return call.answer("That task has already ended. A notice with its outcome follows.")
    return [ev.TaskCancelled(task.id), *call.answer("The task is being stopped. A notice will say how it ended.")]


TASK_TOOLS: tuple[Callable[..., Any], ...] = wait_for_task, cancel_task


def _no_task(task_id: str | None) -> str:
    return "No background task is open." if task_id is None else f"No task {clip(task_id, 100)!r} is open."
