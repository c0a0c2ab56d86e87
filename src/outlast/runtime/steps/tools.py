"""The tools of a resumable call's steps, and of their undos. They are known only from running the call's body."""

import inspect
import re
from collections.abc import Callable
from typing import Any

from outlast.core.operations.operation import Operation
from outlast.core.steps.endings import value_of
from outlast.runtime.agent_run import AgentRun
from outlast.runtime.operations.relations import RepeatFinder
from outlast.toolsets.context import ToolContext
from outlast.toolsets.tool import AnyTool, Tool, tool


def name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, Tool):
        return function.name
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    return re.sub(r"[^A-Za-z0-9_-]", "", name)[:64] or "step"


class StepTools:
    def __init__(self, run: AgentRun, parent: AnyTool | None) -> None:
        self._run, self._parent = run, parent
        self.functions: dict[str, Callable[..., Any]] = {}
        """By the name of the step."""
        self._relations: dict[int, tuple[Callable[..., Any], RepeatFinder]] = {}

    def relations(self, name: str) -> RepeatFinder | None:
        """Making a tool of a plain function is slow, so that is left until its step has to run."""
        if (function := self.functions.get(name)) is None:
            return None
        if id(function) not in self._relations:
            made = function if isinstance(function, Tool) else self._agents_own(function) or _as_tool(function)
            self._relations[id(function)] = (function, RepeatFinder(self._run, made, self._parent))
        return self._relations[id(function)][1]

    def _agents_own(self, function: Callable[..., Any]) -> AnyTool | None:
        """A plain function that the agent also has as a tool is that tool, with its options."""
        found = self._run.tools.get(name_of(function))
        return found if found and found.function == function and not found.resumable else None

    def is_private(self, name: str) -> bool:
        relations = self.relations(name)
        return relations is None or self._run.tools.get(relations.tool.name) is not relations.tool

    def for_step(self, step: Operation) -> RepeatFinder | None:
        """The tool that made a recorded step. New code may no longer reach the step, or may give it another tool."""
        if (relations := self.relations(step.name)) and step.tool in relations.tool.names:
            return relations
        own = None if step.proposal and step.proposal.private else self._run.tool(step.tool)
        return RepeatFinder(self._run, own, self._parent) if own else None

    def for_undo(self, step: Operation) -> RepeatFinder:
        """An undo is a tool with none of its step's options."""
        relations = self.for_step(step)
        made_by = relations.tool if relations else None

        def undo(ctx: ToolContext) -> Any:
            if made_by is None or made_by.undo is None:
                raise LookupError(f"the code no longer has {step.tool} with an undo for the step {step.name!r}")
            return made_by.undo(ctx, made_by.bound | made_by.validate(step.arguments), value_of(step))

        async def undo_async(ctx: ToolContext) -> Any:
            return await undo(ctx)

        function = undo if made_by and made_by.undo and not inspect.iscoroutinefunction(made_by.undo) else undo_async
        return RepeatFinder(self._run, Tool(function, step.tool, _OnlyContext(), {"if_interrupted": "ask"}))


_made: dict[Callable[..., Any], AnyTool] = {}


def _as_tool(function: Callable[..., Any]) -> AnyTool:
    """A function that is defined at the top of a module is made a tool once. Any other may hold a call's data."""
    if not inspect.isfunction(function) or "<" in function.__qualname__:
        return tool(function, name=name_of(function))
    if function not in _made:
        _made[function] = tool(function, name=name_of(function))
    return _made[function]


class _OnlyContext:
    def __init__(self) -> None:
        self.description, self.context_parameters = "", ["ctx"]
        self.schema: dict[str, Any] = {}

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {}
