"""The tools of a resumable call's steps, and of their undos. They are known only from running the call's body."""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from outlast.core.operations.operation import Operation
from outlast.runtime.agent_run import AgentRun
from outlast.runtime.operations.relations import RepeatFinder
from outlast.toolsets import results
from outlast.toolsets.context import ToolContext
from outlast.toolsets.tool import AnyTool, Tool, function_name, tool
from outlast.toolsets.values import arguments_for, is_flat


def name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, Tool):
        return function.name
    return re.sub(r"[^A-Za-z0-9_-]", "", function_name(function))[:64] or "step"


class StepTools:
    def __init__(self, run: AgentRun, parent: AnyTool | None) -> None:
        self._run, self._parent = run, parent
        self.functions: dict[str, Callable[..., Any]] = {}
        """By the name of the step."""
        self._relations: dict[int, tuple[Callable[..., Any], RepeatFinder]] = {}

    def relations(self, name: str) -> RepeatFinder | None:
        """Making a tool of a plain function is slow, so that is left until its step has to run."""
        return None if (function := self.functions.get(name)) is None else self._relations_of(function)

    def arguments(self, name: str, function: Callable[..., Any], given: dict[str, Any]) -> dict[str, Any]:
        """The JSON data from which the step will get the arguments that it is given."""
        parameters = self._relations_of(function).tool.parameters
        return arguments_for(parameters, given, f"The arguments of step {name!r}")

    def arguments_again(self, step: Operation, function: Callable[..., Any], given: dict[str, Any]) -> dict[str, Any]:
        """For a step that is on record: its recorded arguments if they stand for these, and otherwise others."""
        recorded = (step.proposal or step).arguments
        if is_flat(given):
            return given
        from outlast.toolsets.json_forms import shown

        if (described := shown(given)) != recorded:
            with suppress(Exception):  # Its types may have changed since, and a validator may raise anything.
                data, read = self.arguments(step.name, function, given), self._relations_of(function).tool.validate
                if data == recorded:
                    return recorded
                now, then = read(data), read(recorded)
                if data.keys() == recorded.keys() and all(now[name] == then[name] for name in data):
                    return recorded
        return dict(described)

    def _relations_of(self, function: Callable[..., Any]) -> RepeatFinder:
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
            found = step.success
            usable = found and found.form != "unusable"
            output = results.read(made_by, results.data_of(found), found.form) if found and usable else None
            return made_by.undo(ctx, made_by.bound | made_by.validate(step.arguments), output)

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
