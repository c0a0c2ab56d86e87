"""An agent's definition, as the runtime sees it."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

from outlast import events as ev
from outlast.core.answers import typed_answer
from outlast.core.ids import NAME
from outlast.core.text import scrub
from outlast.core.values import Limits
from outlast.errors import UsageError
from outlast.models import Model, resolve_model
from outlast.runtime.jobs import in_background
from outlast.runtime.sessions.journal import Listener
from outlast.toolsets.tool import AnyTool, Tool, Toolset, tool

if TYPE_CHECKING:
    from outlast.toolsets.hints import Shape

READ_RESULT, LIST_AGENTS = "read_result", "list_agents"
Models = str | Model | Sequence[str | Model]


class AgentDefinition:
    def __init__(
        self,
        model: Models,
        name: str,
        description: str,
        instructions: str,
        tools: Iterable[Callable[..., Any] | Toolset],
        subagents: Iterable["AgentDefinition"],
        output_type: Any,
        limits: Limits | None,
        on_event: Listener | None,
    ) -> None:
        if not isinstance(name, str) or not NAME.fullmatch(name):
            raise UsageError(f"An agent's name has 1 to 64 ASCII letters, digits, '_' and '-', unlike {name!r}.")
        if not isinstance(instructions or "", str) or not isinstance(limits, Limits | None):
            raise UsageError("An agent's instructions must be a string, and its limits a Limits.")
        self.model = model
        self.name, self.description, self.instructions = name, description, scrub(instructions or "")
        self.tools = [item if isinstance(item, Tool | Toolset) else tool(item) for item in tools]
        self.subagents = list(subagents)
        self.limits, self.on_event = limits or Limits(), on_event
        self.output: Shape | None = None
        if output_type not in (None, str):
            from outlast.toolsets import hints

            self.output = hints.Shape(output_type, "the output type")
        if not all(isinstance(child, AgentDefinition) for child in self.subagents):
            raise UsageError("Each of subagents must be an Agent.")
        self._by_name(item for item in self.tools if isinstance(item, Tool))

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
            yield self._by_name(tools)

    def _by_name(self, tools: Iterable[AnyTool]) -> dict[str, AnyTool]:
        found: dict[str, AnyTool] = {}
        for item in (*tools, *map(_delegation_tool, self.subagents)):
            if item.name in found:
                raise UsageError(f"The agent {self.name} has two tools or sub-agents named {item.name!r}.")
            if item.name == READ_RESULT or (item.name == LIST_AGENTS and self.subagents):
                raise UsageError(f"The name {item.name!r} belongs to a tool of Outlast's own: choose another.")
            found[item.name] = item
        return found | {LIST_AGENTS: builtin(list_agents)} if self.subagents else found


class _Hook:
    """An `on_event`, sync or async."""

    def __init__(self, function: Listener) -> None:
        self.function = function

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Hook) and self.function == other.function

    def __call__(self, event: ev.Event) -> None:
        if inspect.isawaitable(pending := self.function(event)):
            in_background(pending)


# The runtime answers these calls itself. The functions only declare them.


def delegate(message: str, agent_id: str | None = None) -> None:
    """Hand a task to this sub-agent and get its answer.

    Args:
        message: The task or follow-up. The sub-agent sees nothing else of this conversation.
        agent_id: To continue an earlier sub-agent, the id that its result gave. Leave it out to start a new one.
    """


def list_agents() -> None:
    """List your sub-agents, each with its agent_id and last status."""


def read_result(id: int, offset: int = 0) -> None:
    """Read on in a tool result that was cut.

    Args:
        id: The id that the cut result gave.
        offset: The character to start at.
    """


@cache
def builtin(declaration: Callable[..., None]) -> AnyTool:
    return tool(declaration)


def _delegation_tool(child: AgentDefinition) -> AnyTool:
    made: AnyTool = Tool(delegate, child.name, builtin(delegate).parameters, {})
    made.description = f"{child.description}\n\n{made.description}".strip()
    return made
