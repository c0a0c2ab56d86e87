"""`GuardMiddleware`: the guard around each tool call, and a mended history for each model request."""

import asyncio
import inspect
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, ToolMessage
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand
from langgraph.prebuilt.tool_node import ToolCallRequest, ToolNode

from outlast.errors import OutcomeUnknown, ToolError
from outlast.guard import Guard, Held
from outlast.guard.host import Host, HostCall, RecordedResult, blocking
from outlast.integrations.history import CallRef, Delivered, HostMessage, Results, dangling, reply_id, visible
from outlast.integrations.langchain import internals, results
from outlast.integrations.langchain.errors import HOST_ERRORS, ErrorWatcher
from outlast.integrations.langchain.pause import NodePause
from outlast.integrations.shared import missing_scope, not_run
from outlast.runtime.guarded.caller import with_context
from outlast.toolsets.tool import AnyTool, Tool, ToolOptions

_SENT = "outlast_results_sent"
"""A key of a reply's metadata: the call ids of the results in its request, if that left out one that the state has."""


class GuardMiddleware(AgentMiddleware[Any, Any, Any]):
    """Keeps an agent from repeating a tool call blindly. Its scope is the `thread_id`, and a hold is an interrupt.

    List it last, so that the retries of other middleware pass through it.

    An interrupt also takes `Happened(output)`, `NotHappened()`, True or False, and asks again with a `problem` for any
    other value. LangGraph offers an answer with no interrupt id again on every resume, so a repeat of it is ignored:
    give the id to use one answer twice in a step. Sub-agents share their parent's thread, so a tool that several call
    at once needs an `identity`.

    With `durability="exit"` or no checkpointer, the guard can mistake a result that was trimmed in mid-turn for one
    that was lost.

    Args:
        guard: The default is a `Guard` on the default store.
        tools: `@tool` options by tool name.
    """

    def __init__(self, guard: Guard | None = None, tools: Mapping[str, ToolOptions] | None = None) -> None:
        internals.check()
        self._host = Host(
            guard,
            tools,
            passes=[GraphBubbleUp],
            encode=_HandlerResult.encode,
            error_of=_HandlerResult.failure,
            errors=HOST_ERRORS,
        )
        self.guard = self._host.guard
        self._running: dict[tuple[str, str], set[asyncio.Future[None]]] = {}

    def tool_node(self, tools: Sequence[BaseTool | Callable[..., Any]], **options: Any) -> ToolNode:
        """A guarded `ToolNode`, for a graph of your own. It takes the same options."""
        node = ToolNode(tools, wrap_tool_call=self.wrap_tool_call, awrap_tool_call=self.awrap_tool_call, **options)
        self._host.known_names.update(node.tools_by_name)
        return node

    def mend(self, messages: Sequence[AnyMessage]) -> list[AnyMessage]:
        """The history for a model node of your own to send. Each dangling call gets its result, or an honest note."""
        return blocking(self._mend(ensure_config(), messages))

    async def amend(self, messages: Sequence[AnyMessage]) -> list[AnyMessage]:
        """`mend`, for an async node."""
        return await self._mend(ensure_config(), messages)

    async def _mend(self, config: RunnableConfig, messages: Sequence[AnyMessage]) -> list[AnyMessage]:
        scope, missing, seen = _scope(config), dangling(map(_entry, messages)), _successes(messages)
        mended: list[AnyMessage] = []
        for index, message in enumerate(messages):
            mended.append(message)
            for call in missing.get(index, ()):
                mended.append(results.message_for(await self._host.recorded(scope, call.id, call.tool, seen), call))
        has_landed = _saves_each_step(config) and config["configurable"].get(internals.DURABILITY) == "sync"
        saved = Counter(_by_turn(mended).saved) | Counter(seen if has_landed else ())
        await self._host.mark_seen(scope, list(saved.elements()))
        _delivered(config).sent = _readable(mended)
        return mended

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        response = handler(request := request.override(messages=self.mend(request.messages)))
        blocking(self._replied(ensure_config(), request, response))
        return _noting_sent(request, response)

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        response = await handler(request := request.override(messages=await self.amend(request.messages)))
        await self._replied(ensure_config(), request, response)
        return _noting_sent(request, response)

    async def _replied(self, config: RunnableConfig, request: ModelRequest[Any], response: ModelResponse[Any]) -> None:
        """This comes after the request, to give a checkpoint that is written in the background time to land."""
        if _saves_each_step(config) or not dangling(map(_entry, response.result)):
            history = request.state["messages"]
            seen = _successes(history) + _delivered(config).trimmed(map(_entry, history))
            await self._host.mark_seen(_scope(config), seen)

    def _guarded(self, request: ToolCallRequest) -> "_ToolRequest":
        """The names are checked here, since other middleware may hide tools from a model request."""
        self._host.check_names(tool.name for tool in (*request.runtime.tools, request.tool) if tool)
        if tool := request.tool:
            self._host.check_arguments(tool.name, partial(_schema, tool))
        return _ToolRequest(request, self._host)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        guarded = self._guarded(request)
        if (place := guarded.pause.checkpoint) and (checkpointer := guarded.pause.checkpointer):
            blocking(guarded.pause.pass_on_answer(self._host, checkpointer.get_tuple(place)))

        def run(arguments: dict[str, Any]) -> _HandlerResult:
            with guarded.attempting(arguments) as (edited, attempt):
                attempt.result = handler(edited)
            return attempt

        try:
            return guarded.result(self._host.run_sync(guarded.host_call, run))
        except (Held, OutcomeUnknown, ToolError) as error:
            return guarded.pause_or_tell(error)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        guarded = self._guarded(request)

        async def run(arguments: dict[str, Any]) -> _HandlerResult:
            with guarded.attempting(arguments) as (edited, attempt):
                attempt.result = await handler(edited)
            return attempt

        try:
            with self._side_by_side(guarded.node) as siblings:
                if (place := guarded.pause.checkpoint) and (checkpointer := guarded.pause.checkpointer):
                    await guarded.pause.pass_on_answer(self._host, await checkpointer.aget_tuple(place))
                try:
                    return guarded.result(await self._host.run(guarded.host_call, run))
                except (Held, OutcomeUnknown, ToolError) as error:
                    return guarded.pause_or_tell(error)
        except GraphInterrupt:
            if siblings:  # A ToolNode would abandon them in mid-call, which leaves their outcomes unknown.
                await asyncio.wait(siblings)
            raise

    @contextmanager
    def _side_by_side(self, node: tuple[str, str]) -> Iterator[set[asyncio.Future[None]]]:
        """The calls of this run of a node that have not ended yet."""
        calls, mine = self._running.setdefault(node, set()), asyncio.get_running_loop().create_future()
        calls.add(mine)
        try:
            yield calls
        finally:
            mine.set_result(None)
            calls.remove(mine)
            if not calls:
                self._running.pop(node, None)


@dataclass
class _HandlerResult:
    call_id: str
    errors: ErrorWatcher
    result: Any = None
    """A `ParentCommand` is one too. It ends the call, unlike the other exceptions that pass through a graph."""

    def encode(self) -> Any:
        return results.encode(self.result, self.call_id)

    def failure(self) -> BaseException | None:
        return None if isinstance(self.result, ParentCommand) else self.errors.failure(self.result)


class _ToolRequest:
    """A `ToolCallRequest`, in the guard's terms."""

    def __init__(self, request: ToolCallRequest, host: Host) -> None:
        config, asked = request.runtime.config, request.tool_call
        self._request, self._host, scope = request, host, _scope(config)
        self.call = call = CallRef(asked["id"] or "", asked["name"], asked["args"])
        self.node = scope, str(id(config.get("configurable", {}).get(internals.SCRATCHPAD, request)))
        self.pause = NodePause(config, scope, call)
        function = getattr(request.tool, "func", None)
        self._definition = function if isinstance(function, Tool) else None
        self.host_call = HostCall(scope, call.tool, call.arguments, call.id, definition=self._definition)
        self._delivered, self._step = _delivered(config), config.get("metadata", {}).get("langgraph_step", 0)
        if history := _history_up_to(call, request.state):
            *earlier, reply = history
            if self._delivered.before is None:
                self._delivered.before = _successes(earlier)
            shown = Results(_successes(earlier)) if _saves_each_step(config) else _by_turn(earlier)
            shown.unsaved += self._delivered.trimmed(map(_entry, earlier), self._step)
            asked_in = reply_id(reply.id or [len(earlier), self._step], _entry(reply).calls)
            sent = reply.response_metadata.get(_SENT, self._delivered.sent)
            held = visible(list(map(_entry, history)), call.id, host.identity_of(self.host_call), sent)
            self.host_call = replace(
                self.host_call, reply=asked_in, seen=shown.saved, unsaved=shown.unsaved, visible=held
            )

    @contextmanager
    def attempting(self, arguments: dict[str, Any]) -> Iterator[tuple[ToolCallRequest, _HandlerResult]]:
        """Call the handler inside this, and give the attempt its result."""
        request = self._request
        if self._definition:
            request = request.override(tool=_bound(self._definition, with_context(self._definition, arguments)))
        else:
            request = request.override(tool_call={**request.tool_call, "args": arguments})
        errors = ErrorWatcher(self.call.tool, request.tool, partial(self._host.leaves_doubt, self.host_call))
        attempt = _HandlerResult(self.call.id, errors)
        try:
            with errors.watching():
                yield request, attempt
        except ParentCommand as handoff:
            attempt.result = handoff

    def result(self, answer: _HandlerResult | RecordedResult) -> Any:
        if not (answer.is_error if isinstance(answer, RecordedResult) else answer.failure()):
            self._delivered.since.add((self._step, self.call.id))
        result = results.decode(answer, self.call) if isinstance(answer, RecordedResult) else answer.result
        if isinstance(result, ParentCommand):
            raise result
        return result

    def pause_or_tell(self, error: Held | OutcomeUnknown | ToolError) -> Any:
        if isinstance(error, Held) and self.pause.checkpointer:
            raise self.pause.interrupt(error.pending) from None
        return self.result(not_run(error))


def _bound(tool: AnyTool, arguments: dict[str, Any]) -> BaseTool:
    """A `@tool` function with the arguments that Outlast has validated. LangChain's callbacks still see the call."""
    function = partial(tool.function, **arguments)

    async def run_async(**_: Any) -> Any:
        value = function() if tool.is_async else await asyncio.to_thread(function)
        return await value if inspect.isawaitable(value) else value

    def run(**_: Any) -> Any:
        return blocking(value) if inspect.iscoroutine(value := function()) else value

    schema = tool.parameters.schema
    return StructuredTool(
        name=tool.name, description=tool.description, args_schema=schema, func=run, coroutine=run_async
    )


def _schema(tool: BaseTool) -> dict[str, Any]:
    if isinstance(tool.args_schema, dict):
        return tool.args_schema
    return {"properties": tool.args, "additionalProperties": "kwargs" in tool.args}


def _noting_sent(request: ModelRequest[Any], response: ModelResponse[Any]) -> ModelResponse[Any]:
    """Middleware may trim a request and not the state. The reply's calls may then run in another process."""
    if Counter(_successes(request.state["messages"])) <= Counter(sent := _readable(request.messages)):
        return response
    noted = [
        each.model_copy(update={"response_metadata": each.response_metadata | {_SENT: sent}})
        if _entry(each).calls
        else each
        for each in response.result
    ]
    return replace(response, result=noted)


def _scope(config: RunnableConfig) -> str:
    if (thread := config.get("configurable", {}).get("thread_id")) in (None, ""):
        raise missing_scope("thread_id", 'agent.invoke(input, {"configurable": {"thread_id": "ticket-7"}})')
    return str(thread)


_runs: weakref.WeakKeyDictionary[Any, dict[tuple[str, str], Delivered]] = weakref.WeakKeyDictionary()


def _delivered(config: RunnableConfig) -> Delivered:
    """A node gets no id for its graph's run, but each run has its own stream writer. Subgraphs may share it."""
    settings = config.get("configurable", {})
    writer = getattr(settings.get(internals.RUNTIME), "stream_writer", None)
    if not getattr(writer, "__qualname__", "").startswith("Pregel."):
        return Delivered()
    graph = _scope(config), settings.get("checkpoint_ns", "").rpartition("|")[0]
    return _runs.setdefault(writer, {}).setdefault(graph, Delivered())


def _saves_each_step(config: RunnableConfig) -> bool:
    settings = config.get("configurable", {})
    return bool(settings.get(internals.CHECKPOINTER)) and settings.get(internals.DURABILITY) != "exit"


def _entry(message: object) -> HostMessage:
    if isinstance(message, AIMessage):
        return HostMessage([CallRef(call["id"] or "", call["name"], call["args"]) for call in message.tool_calls])
    if isinstance(message, ToolMessage):
        return HostMessage(answers=[message.tool_call_id], successes=_successes([message]))
    return HostMessage()


def _successes(messages: Iterable[object]) -> list[str]:
    return [each.tool_call_id for each in messages if isinstance(each, ToolMessage) and each.status != "error"]


def _readable(messages: Sequence[object]) -> list[str]:
    """`ContextEditingMiddleware` leaves a placeholder where it has cleared a result."""
    found = (each for each in messages if isinstance(each, ToolMessage))
    return _successes(each for each in found if not each.response_metadata.get("context_editing", {}).get("cleared"))


def _by_turn(messages: Sequence[object]) -> Results:
    """Whatever came before the user's last message was loaded from storage."""
    turn = max((index for index, each in enumerate(messages) if isinstance(each, HumanMessage)), default=0)
    return Results(_successes(messages[:turn]), _successes(messages[turn:]))


def _history_up_to(call: CallRef, state: Any) -> list[Any]:
    """The messages up to the reply that made this call. A graph may keep them under any key, or not at all."""
    fields = state if isinstance(state, Mapping) else getattr(state, "__dict__", {"messages": state})
    for messages in (each for each in (fields.get("messages"), *fields.values()) if isinstance(each, list)):
        for index in reversed(range(len(messages))):
            if any(each.id == call.id for each in _entry(messages[index]).calls):
                return messages[: index + 1]
    return []
