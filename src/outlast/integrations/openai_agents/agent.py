"""`guard_agent`. The SDK has no middleware, so the guard goes into the agent's tools and hooks."""

from collections import Counter
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, TypeVar
from uuid import uuid4

from agents import Agent, AgentHooks, FunctionTool, ItemHelpers, ModelResponse, RunContextWrapper

from outlast.errors import UsageError
from outlast.guard import Guard
from outlast.guard.host import Host
from outlast.integrations.history import CallRef, HostMessage, dangling
from outlast.integrations.openai_agents import internals, runs
from outlast.integrations.openai_agents.attempts import HOST_ERRORS, HandlerOutcome, SubAgentPaused
from outlast.integrations.openai_agents.tools import NO_RESULT, GuardedTool, OutlastTool, decode
from outlast.toolsets.tool import Tool, ToolOptions

AgentT = TypeVar("AgentT", bound=Agent[Any])


def guard_agent(agent: AgentT, guard: Guard | None = None, tools: Mapping[str, ToolOptions] | None = None) -> AgentT:
    """Keep an agent from repeating a tool call blindly. Its scope is `RunConfig.group_id`.

    This changes the agent, and returns it. It covers the function tools and MCP servers of the agent, of its clones,
    and of the agents that it hands off to or uses as tools. A hold is an interruption.

    An approval answers only the question that was open when the run paused. The SDK pauses once for each call, so at a
    second question the model is told that the call is held. An SDK session drops a call that has no output, so the
    model learns of it only by asking again. Results that only the provider keeps, as with `previous_response_id`, count
    as left out of the request.

    If you have guarded one of the other agents separately, it keeps its own options. They must include this agent's, or
    the run raises `UsageError`.

    Args:
        guard: The default is a `Guard` on the default store.
        tools: `@tool` options by tool name.
    """
    if not isinstance(agent, Agent):
        raise UsageError(f"guard_agent takes an agents.Agent, not {type(agent).__name__}.")
    internals.check()
    encode, error_of = HandlerOutcome.encode, HandlerOutcome.failure
    host = Host(guard, tools, passes=[SubAgentPaused], encode=encode, error_of=error_of, errors=HOST_ERRORS)
    _guard(agent, host, root=agent)
    return agent


def _guard(agent: Agent[Any], host: Host, root: Agent[Any]) -> None:
    """The agent gets a subclass of its own. `clone` keeps that, and it sees the tools of MCP servers too."""
    kind: Any = getattr(agent, "outlast_base", type(agent))

    async def get_all_tools(self: Agent[Any], run_context: RunContextWrapper[Any]) -> list[Any]:
        _prepare(self, host, root)  # Tools, hooks and handoffs may have been added since.
        runs.begin(run_context)
        tools = await kind.get_all_tools(self, run_context)
        others = [other for other in _reachable(root) if other is not self]
        host.known_names.update(_names(tools), *(_names(each.tools) for each in (self, *others)))
        for other in others:
            _check_options(other, host, _names(tools))
        if not any(other.mcp_servers for other in others):  # Their tools are listed only once those agents run.
            host.check_names()
        guarded = {id(tool): GuardedTool(tool, self, host) for tool in tools if isinstance(tool, FunctionTool)}
        runs.offer(run_context, {each.outer.qualified_name: each for each in guarded.values()})
        return [guarded[id(tool)].outer if id(tool) in guarded else tool for tool in tools]

    members = {"outlast_base": kind, "outlast_host": host, "get_all_tools": get_all_tools}
    agent.__class__ = type(kind.__name__, (kind,), members)
    _prepare(agent, host, root)


def _prepare(agent: Any, host: Host, root: Agent[Any]) -> None:
    if any(isinstance(tool, Tool) for tool in agent.tools):
        agent.tools = [OutlastTool.of(tool) if isinstance(tool, Tool) else tool for tool in agent.tools]
    if not (isinstance(agent.hooks, _HistoryHooks) and agent.hooks.host is host):
        agent.hooks = _HistoryHooks(
            host, root, agent.hooks.own if isinstance(agent.hooks, _HistoryHooks) else agent.hooks or AgentHooks()
        )
    for other in internals.neighbours(agent):
        if not hasattr(other, "outlast_base"):
            _guard(other, host, root)


def _check_options(other: Agent[Any], host: Host, own_tools: list[str]) -> None:
    """An agent that was guarded by itself keeps its own options. It must not thereby lose an approval or a cap."""
    theirs: Host = getattr(other, "outlast_host", host)
    on_its_servers = (name for name in host.options if other.mcp_servers and name not in own_tools)
    for name in (*_names(other.tools), *on_its_servers) if theirs is not host else ():
        has = theirs.options.get(name, {})
        if missing := [option for option, value in host.options.get(name, {}).items() if value and not has.get(option)]:
            raise UsageError(
                f"The agent {other.name!r} has been guarded without the option `{missing[0]}` of the tool {name!r}. "
                "Give its guard_agent the same options, or guard only the agent that the run starts with."
            )


def _names(tools: list[Any]) -> list[str]:
    return [tool.qualified_name for tool in tools if isinstance(tool, FunctionTool)]


def _reachable(agent: Agent[Any]) -> list[Agent[Any]]:
    found = [agent]
    for each in found:
        found += [other for other in internals.neighbours(each) if not any(other is known for known in found)]
    return found


class _HistoryHooks(AgentHooks[Any]):
    """Follows the run's history, and passes each event on to the agent's own hooks."""

    def __init__(self, host: Host, root: Agent[Any], own: Any) -> None:
        self.host, self.root, self.own = host, root, own
        for name in ("on_start", "on_tool_start", "on_tool_end"):
            setattr(self, name, getattr(own, name))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "own"), name)

    async def on_handoff(self, context: RunContextWrapper[Any], agent: Agent[Any], source: Agent[Any]) -> None:
        """A `Handoff` that was built by hand shows its target only now."""
        if not hasattr(agent, "outlast_base"):
            _guard(agent, self.host, self.root)
        await self.own.on_handoff(context, agent=agent, source=source)

    async def on_llm_start(
        self, context: RunContextWrapper[Any], agent: Agent[Any], system_prompt: str | None, input_items: list[Any]
    ) -> None:
        run = runs.run_of(context)
        if run.reply is None:
            run.results.saved = list((Counter(_successes(input_items)) - Counter(run.results.unsaved)).elements())
            await self.host.mark_seen(run.scope, run.results.saved)
            await self._record_rejections(run.scope, context, input_items)
        await self._mend(run.scope, input_items)
        run.results.show(_successes(input_items))
        run.exchange = list(map(_entry, _since_compaction(input_items)))
        await self.own.on_llm_start(context, agent, system_prompt, input_items)

    async def on_llm_end(self, context: RunContextWrapper[Any], agent: Agent[Any], response: ModelResponse) -> None:
        run = runs.run_of(context)
        calls = [item for item in response.output if item.type == "function_call"]
        run.reply = uuid4().hex  # The SDK replays a reply only from a `RunState`, which keeps this.
        asked = [_entry(call.model_dump()).calls[0] for call in calls]
        run.exchange.append(HostMessage(asked))
        await self.own.on_llm_end(context, agent, response)
        for call, named in zip(calls, asked, strict=True):
            if tool := run.tools.get(named.tool):
                await tool.admit(context, call)

    async def on_end(self, context: Any, agent: Agent[Any], output: Any) -> None:
        await self.own.on_end(context, agent, output)
        run = runs.run_of(context)
        await self.host.mark_seen(run.scope, run.results.all)

    async def _record_rejections(self, scope: str, context: RunContextWrapper[Any], items: list[Any]) -> None:
        """The SDK answers a rejected call itself. The question of an approved call has been answered by now."""
        for item in filter(_is_output, items):
            if (note := runs.read_note(context, item["call_id"])) and note.pending_id:
                await self.host.reject(scope, item["call_id"], note.pending_id, str(item["output"]))

    async def _mend(self, scope: str, items: list[Any]) -> None:
        """Follow each call with an output. This list is the one that the SDK is about to send."""
        items[:] = _in_order(items)
        seen = _successes(items)
        for index, [call] in reversed(dangling(map(_entry, items)).items()):
            output = decode(await self.host.recorded(scope, call.id, call.tool, seen))
            while index < len(items) and _entry(items[index]).calls:  # The calls of one reply stay together.
                index += 1
            asked: Any = SimpleNamespace(call_id=call.id)
            items.insert(index, ItemHelpers.tool_call_output_item(asked, output))


def _is_output(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") == "function_call_output"


def _role(item: Any) -> str | None:
    return item.get("role") if isinstance(item, dict) else None


def _entry(item: Any) -> HostMessage:
    if isinstance(item, dict) and item.get("type") == "function_call":
        name = ".".join(filter(None, (item.get("namespace"), item["name"])))
        return HostMessage([CallRef(item["call_id"], name, item.get("arguments"))])
    return HostMessage(answers=[item["call_id"]], successes=_successes([item])) if _is_output(item) else HostMessage()


def _in_order(items: list[Any]) -> list[Any]:
    """Move each output back to its call. A paused run that is resumed after a newer one saves its outputs too late."""
    steps: list[list[Any]] = [[]]
    step_of_call: dict[str, list[Any]] = {}
    for previous, item in zip([None, *items], items, strict=False):
        if _is_output(item):
            step_of_call.pop(item["call_id"], steps[-1]).append(item)
            continue
        if _is_output(previous) or _role(item) == "user" or (_role(item) and _role(previous)):
            steps.append([])
        steps[-1].append(item)
        step_of_call.update((call.id, steps[-1]) for call in _entry(item).calls)
    return [item for step in steps for item in step]


def _since_compaction(items: list[Any]) -> list[Any]:
    """The provider puts its summary in the place of all that comes before it."""
    summaries = (
        index for index, item in enumerate(items) if isinstance(item, dict) and item.get("type") == "compaction"
    )
    return items[max(summaries, default=0) :]


def _successes(items: list[Any]) -> list[str]:
    return [item["call_id"] for item in filter(_is_output, items) if not str(item["output"]).startswith(NO_RESULT)]
