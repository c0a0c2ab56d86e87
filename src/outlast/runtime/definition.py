"""An agent's definition, as the runtime sees it."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING, Any

from outlast import events as ev
from outlast.core.ids import NAME
from outlast.core.prompt.answers import typed_answer
from outlast.core.text import scrub
from outlast.core.tree.notifications import Notification
from outlast.core.values import Limits
from outlast.errors import UsageError
from outlast.models import Model, resolve_model
from outlast.runtime import builtin_tools
from outlast.runtime.jobs import in_background
from outlast.runtime.schedules import Schedule, checked_schedules
from outlast.runtime.sessions.journal import Listener
from outlast.runtime.sessions.recent import RecentJournals
from outlast.toolsets.context import ToolContext
from outlast.toolsets.hooks import Hooks
from outlast.toolsets.tool import AnyTool, Tool, Toolset, tool

if TYPE_CHECKING:
    from outlast.toolsets.hints import Shape

Instructions = str | Callable[[ToolContext], str | Awaitable[str]]
Models = str | Model | Sequence[str | Model]
Tools = Iterable[Callable[..., Any] | Toolset | Iterable[AnyTool]]


class AgentDefinition:
    def __init__(
        self,
        model: Models,
        name: str,
        description: str,
        instructions: Instructions,
        tools: Tools,
        subagents: Iterable["AgentDefinition"],
        output_type: Any,
        limits: Limits | None,
        on_event: Listener | None,
        background: bool = False,
        talk_while_waiting: bool | None = None,
        *,
        deps_from: Callable[[dict[str, Any]], Any] | None = None,
        hooks: Hooks | None = None,
        on_waiting: Callable[[Notification], object] | None = None,
        schedules: Iterable[Schedule] = (),
    ) -> None:
        if not all(given is None or callable(given) for given in (deps_from, on_waiting)):
            raise UsageError("An agent's deps_from and on_waiting must be functions.")
        if not isinstance(hooks, Hooks | None):
            raise UsageError("An agent's hooks must be a Hooks(input=, call=, result=, output=).")
        self.hooks, self.on_waiting = hooks or Hooks(), on_waiting
        self.deps_from, self.schedules = deps_from, checked_schedules(name, schedules)
        if not isinstance(name, str) or not NAME.fullmatch(name):
            raise UsageError(f"An agent's name has 1 to 64 ASCII letters, digits, '_' and '-', unlike {name!r}.")
        if not (isinstance(instructions or "", str) or callable(instructions)) or not isinstance(limits, Limits | None):
            raise UsageError("An agent's instructions must be a string or a function, and its limits a Limits.")
        self.model = model
        self.name, self.description = name, description
        self.instructions: Instructions = scrub(instructions or "")
        self.tools = [each for item in tools for each in _tools_in(item)]
        self.subagents = list(subagents)
        self.limits, self.on_event = limits or Limits(), on_event
        self.background = bool(background)
        self.talk_while_waiting = None if talk_while_waiting is None else bool(talk_while_waiting)
        self.recent_journals = RecentJournals()
        self.output: Shape | None = None
        if output_type not in (None, str):
            from outlast.toolsets import hints

            self.output = hints.Shape(output_type, "the output type")
        if not all(isinstance(child, AgentDefinition) for child in self.subagents):
            raise UsageError("Each of subagents must be an Agent.")
        self.by_name(self.functions)

    @property
    def functions(self) -> list[AnyTool]:
        """The tools that need no connection."""
        return [item for item in self.tools if isinstance(item, Tool)]

    @property
    def toolsets(self) -> list[Toolset]:
        return [item for item in self.tools if isinstance(item, Toolset)]

    @property
    def model(self) -> Model:
        """The first of `models`. Setting it replaces them all."""
        return self.models[0]

    @model.setter
    def model(self, given: Models) -> None:
        listed: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
        if not listed:
            raise UsageError("An agent needs at least one model, and its list is empty.")
        self.models = tuple(map(resolve_model, listed))

    def subagent(self, name: str) -> "AgentDefinition | None":
        return next((child for child in self.subagents if child.name == name), None)

    def parse_output(self, text: str) -> Any:
        return text if self.output is None else typed_answer(text, self.output.parse)

    def listeners(self, above: tuple[Listener, ...]) -> tuple[Listener, ...]:
        """Those above, and this agent's own unless it is among them."""
        own = self.on_event and _Hook(self.on_event)
        return (*above, own) if own and own not in above else above

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[dict[str, AnyTool]]:
        """All that the model may call, by name."""
        async with AsyncExitStack() as stack:
            tools: list[AnyTool] = []
            for item in self.tools:
                tools += await stack.enter_async_context(item.connect()) if isinstance(item, Toolset) else [item]
            yield self.by_name(tools)

    def by_name(self, tools: Iterable[AnyTool]) -> dict[str, AnyTool]:
        children = (builtin_tools.delegation_tool(a.name, a.description, a.background) for a in self.subagents)
        declared = [*tools, *children]
        own: list[Callable[..., Any]] = [builtin_tools.list_agents] if self.subagents else []
        if self.talk_while_waiting or any(item.background for item in declared):
            own += builtin_tools.TASK_TOOLS
        reserved, taken = {builtin_tools.READ_RESULT, *(function.__name__ for function in own)}, set()
        for name in (name for item in declared for name in item.names):
            if name in taken:
                raise UsageError(f"The agent {self.name} has two tools or sub-agents named {name!r}.")
            if name in reserved:
                raise UsageError(f"The name {name!r} belongs to a tool of Outlast's own: choose another.")
            taken.add(name)
        return {item.name: item for item in (*declared, *map(builtin_tools.builtin, own))}


def _tools_in(item: Any) -> list[AnyTool | Toolset]:
    """An entry may hold several, as a workspace does."""
    if isinstance(item, Tool | Toolset):
        return [item]
    if isinstance(item, Iterable) and not callable(item) and not isinstance(item, str):
        return [each for part in item for each in _tools_in(part)]
    return [tool(item)]


class _Hook:
    """An `on_event`, sync or async."""

    def __init__(self, function: Listener) -> None:
        self.function = function

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Hook) and self.function == other.function

    def __call__(self, event: ev.Event) -> None:
        if inspect.isawaitable(pending := self.function(event)):
            in_background(pending)
