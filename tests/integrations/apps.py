"""The same small application on each framework: a scripted model, some tools, and history that is kept on disk.

Each has `send(text)`, `resume()` and `answer(decision)`. They return the final text, or None if the run has paused,
and then `holds` has what the pause showed.
"""

import asyncio
import json
import os
import sqlite3
import uuid
from functools import partial
from pathlib import Path

import agents
import pydantic_ai
from agents.models.chatcmpl_converter import Converter
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, convert_to_openai_messages
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command
from openai.types.responses import (
    Response,
    ResponseCompletedEvent,
    ResponseFunctionToolCall,
    ResponseOutputMessage,
    ResponseOutputText,
)
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models.function import FunctionModel

from outlast import Guard, Tool
from outlast.integrations.langchain import GuardMiddleware
from outlast.integrations.openai_agents import guard_agent
from outlast.integrations.pydantic_ai import GuardCapability
from tests.support.strict_rules import refusal

agents.set_tracing_disabled(True)


def replies(*script):
    left = iter(script)
    return lambda results: next(left, "Done.")


def lose_one_result(error):
    """For `returned`: the first result that passes the guard is never saved."""
    losses = [error]

    def returned():
        if losses:
            raise losses.pop()

    return returned


def as_text(arguments):
    """A script may give the very text that its model writes."""
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


class App:
    """`script(results)` gets the text of each tool result in the history, and returns text or (tool, arguments) pairs.

    `returned()` is called when a tool's result has passed the guard, and the framework has not saved it.
    """

    scope = "ticket"

    def __init__(self, folder, script, tools, *, options=None, guarded=True, returned=lambda: None, call_id=None):
        self.folder, self.script, self.tools, self.returned = Path(folder), script, tools, returned
        self.guard, self.options, self.guarded = Guard(self.folder / "store"), options, guarded
        self.call_id, self.holds, self.results = call_id, [], []

    def reply(self, messages):
        if refused := refusal("openai-chat", {"messages": messages}):
            raise RuntimeError(f"The provider refuses this history: {refused}")
        self.results = [str(message["content"]) for message in messages if message["role"] == "tool"]
        if isinstance(reply := self.script(self.results), str):
            return reply, []
        return "", [(self.call_id or f"call_{uuid.uuid4().hex[:12]}", *call) for call in reply]

    def pending(self):
        session = self.guard.session(self.scope)
        return asyncio.run(session.pending()) if (self.folder / "store" / f"{session.id}.jsonl").exists() else []

    def decide(self, verb, *arguments, **options):
        """Answer through Outlast, as an operator would."""
        return asyncio.run(getattr(self.guard.session(self.scope), verb)(*arguments, **options))


class ChatModel(BaseChatModel):
    app: App

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **kwargs):
        self.app.offered = tools
        return self

    def _generate(self, messages, *args, **kwargs):
        text, calls = self.app.reply(convert_to_openai_messages(messages))
        reply = AIMessage(text, tool_calls=[{"id": id, "name": name, "args": args} for id, name, args in calls])
        return ChatResult(generations=[ChatGeneration(message=reply)])


class AfterTool(AgentMiddleware):
    def __init__(self, returned):
        self.returned = returned

    def wrap_tool_call(self, request, handler):
        return (handler(request), self.returned())[0]

    async def awrap_tool_call(self, request, handler):
        return (await handler(request), self.returned())[0]


class LangChain(App):
    def __init__(self, *args, durability="sync", is_async=False, **kwargs):
        super().__init__(*args, **kwargs)
        self.durability, self.is_async = durability, is_async
        self.middleware = GuardMiddleware(self.guard, self.options)

    def graph(self, saver):
        middleware = [AfterTool(self.returned), *[self.middleware] * self.guarded]
        return create_agent(ChatModel(app=self), self.tools, middleware=middleware, checkpointer=saver)

    def run(self, input):
        config, path = {"configurable": {"thread_id": self.scope}}, str(self.folder / "checkpoints")

        async def run_async():
            async with AsyncSqliteSaver.from_conn_string(path) as saver:
                return await self.graph(saver).ainvoke(input, config, durability=self.durability)

        if self.is_async:
            self.state = asyncio.run(run_async())
        else:
            with SqliteSaver.from_conn_string(path) as saver:
                self.state = self.graph(saver).invoke(input, config, durability=self.durability)
        self.interrupts = self.state.get("__interrupt__", [])
        self.holds = [interrupt.value for interrupt in self.interrupts]
        return None if self.holds else self.state["messages"][-1].content

    def send(self, text):
        return self.run({"messages": [("user", text)]})

    def resume(self):
        saver = SqliteSaver(sqlite3.connect(self.folder / "checkpoints"))
        saved = saver.get_tuple({"configurable": {"thread_id": self.scope}})
        saver.conn.close()
        return self.run(None) if saved else self.send("Go.")

    def answer(self, decision):
        return self.run(Command(resume={interrupt.id: decision for interrupt in self.interrupts}))


class HandBuilt(LangChain):
    def graph(self, saver):
        model, guard = ChatModel(app=self), self.middleware if self.guarded else None

        def think(state):
            return {"messages": [model.invoke(guard.mend(state["messages"]) if guard else state["messages"])]}

        tools = (guard.tool_node if guard else ToolNode)(self.tools, handle_tool_errors=True)
        graph = StateGraph(MessagesState).add_node(think).add_node("tools", tools | self.after_tools)
        graph.add_edge(START, "think").add_edge("tools", "think").add_conditional_edges("think", tools_condition)
        return graph.compile(checkpointer=saver)

    def after_tools(self, update):
        self.returned()
        return update


class Hooks(AbstractCapability):
    def __init__(self, app):
        self.app = app

    async def after_tool_execute(self, ctx, *, result, **call):
        self.app.returned()
        return result

    async def before_tool_execute(self, ctx, *, args, **call):
        if self.app.saves_calls:
            self.app.save(ctx.messages)
        return args


class PydanticAI(App):
    """With `saves_calls`, the history is also saved before each call. Otherwise only when a run ends."""

    def __init__(self, *args, saves_calls=False, **kwargs):
        super().__init__(*args, **kwargs)
        self.saves_calls, self.path = saves_calls, self.folder / "history.json"
        capabilities = [*[GuardCapability(self.guard, self.options)] * self.guarded, Hooks(self)]
        self.agent = pydantic_ai.Agent(FunctionModel(self.model), tools=self.tools, capabilities=capabilities)

    async def model(self, messages, info):
        self.offered, chat = info.function_tools, []
        for message in messages:
            if isinstance(message, pydantic_ai.ModelResponse):
                functions = {c.tool_call_id: {"name": c.tool_name, "arguments": c.args} for c in message.tool_calls}
                calls = [{"id": id, "function": function} for id, function in functions.items()]
                chat.append({"role": "assistant", "content": message.text, "tool_calls": calls})
                continue
            for part in message.parts:
                if isinstance(part, pydantic_ai.ToolReturnPart):
                    chat.append(
                        {"role": "tool", "tool_call_id": part.tool_call_id, "content": part.model_response_str()}
                    )
                elif isinstance(part, pydantic_ai.RetryPromptPart) and part.tool_name:
                    chat.append({"role": "tool", "tool_call_id": part.tool_call_id, "content": part.model_response()})
                else:
                    chat.append({"role": "user", "content": str(part.content)})
        text, calls = self.reply(chat)
        parts = [pydantic_ai.ToolCallPart(name, as_text(args), id) for id, name, args in calls]
        return pydantic_ai.ModelResponse(parts or [pydantic_ai.TextPart(text)])

    def save(self, messages):
        draft = self.path.with_suffix(f".{os.getpid()}")
        draft.write_bytes(pydantic_ai.ModelMessagesTypeAdapter.dump_json(messages))
        draft.replace(self.path)

    def send(self, text, **options):
        history = self.path.exists() and pydantic_ai.ModelMessagesTypeAdapter.validate_json(self.path.read_bytes())
        options = {"output_type": [str, pydantic_ai.DeferredToolRequests], "conversation_id": self.scope} | options
        self.result = result = asyncio.run(self.agent.run(text, message_history=history or None, **options))
        self.save(result.all_messages())
        self.holds = [] if isinstance(result.output, str) else list(result.output.metadata.values())
        return result.output if isinstance(result.output, str) else None

    def resume(self):
        return self.send(None if self.path.exists() else "Go.")

    def answer(self, decision):
        ids = [call.tool_call_id for call in self.result.output.approvals]
        metadata = dict.fromkeys(ids, decision) if isinstance(decision, dict) else {}
        results = pydantic_ai.DeferredToolResults(approvals=dict.fromkeys(ids, bool(decision)), metadata=metadata)
        return self.send(None, deferred_tool_results=results)


class AgentsModel(agents.Model):
    def __init__(self, app):
        self.app = app

    async def get_response(self, system_instructions, input, model_settings, tools, *args, **kwargs):
        self.app.offered = tools
        text, calls = self.app.reply(Converter.items_to_messages(input))
        content = [ResponseOutputText(type="output_text", text=text, annotations=[])]
        output = [
            ResponseFunctionToolCall(type="function_call", call_id=id, name=name, arguments=as_text(arguments))
            for id, name, arguments in calls
        ] or [ResponseOutputMessage(id="m", type="message", role="assistant", status="completed", content=content)]
        return agents.ModelResponse(output=output, usage=agents.Usage(), response_id=None)

    async def stream_response(self, *args, **kwargs):
        response = Response.model_construct(id="r", output=(await self.get_response(*args)).output, usage=None)
        yield ResponseCompletedEvent(type="response.completed", response=response, sequence_number=0)


class RunHooks(agents.RunHooks):
    def __init__(self, returned):
        self.returned = returned

    async def on_tool_end(self, *event):
        self.returned()


class OpenAIAgents(App):
    def __init__(self, *args, has_session=True, **kwargs):
        super().__init__(*args, **kwargs)
        self.has_session, self.paused = has_session, None
        tools = [
            each if isinstance(each, Tool | agents.FunctionTool) else agents.function_tool(each) for each in self.tools
        ]
        self.agent = agents.Agent("clerk", model=AgentsModel(self), tools=tools)
        if self.guarded:
            guard_agent(self.agent, self.guard, self.options)

    def send(self, input):
        session = agents.SQLiteSession("s", self.folder / "session") if self.has_session else None
        config, hooks = agents.RunConfig(group_id=self.scope), RunHooks(self.returned)
        try:
            self.result = asyncio.run(
                agents.Runner.run(self.agent, input, session=session, run_config=config, hooks=hooks)
            )
        finally:
            if session:
                session.close()
        self.holds = self.result.interruptions
        self.paused = self.result.to_state().to_string() if self.holds else None
        return None if self.holds else self.result.final_output

    def resume(self):
        """After an answer through Outlast, an approval only wakes the run."""
        return self.answer(True) if self.paused else self.send([] if self.has_session else "Go.")

    def answer(self, decision):
        state = asyncio.run(agents.RunState.from_string(self.agent, self.paused))
        for item in state.get_interruptions():
            state.approve(item) if decision else state.reject(item, rejection_message="It was denied.")
        return self.send(state)


APPS = {
    "langchain": LangChain,
    "langchain-ainvoke": partial(LangChain, is_async=True),
    "langchain-durability-async": partial(LangChain, durability="async"),
    "langchain-durability-exit": partial(LangChain, durability="exit"),
    "graph": HandBuilt,
    "graph-ainvoke": partial(HandBuilt, is_async=True),
    "pydantic-ai": PydanticAI,
    "pydantic-ai-saving-calls": partial(PydanticAI, saves_calls=True),
    "openai-agents": OpenAIAgents,
    "openai-agents-no-session": partial(OpenAIAgents, has_session=False),
}
