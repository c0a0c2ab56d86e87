"""OpenAI Agents SDK + SQLiteSession, tracing disabled."""

import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

from agents import (
    Agent,
    Model,
    ModelResponse,
    OpenAIChatCompletionsModel,
    RunConfig,
    Runner,
    SQLiteSession,
    Usage,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText
from workload import charge, is_database, lookup, next_step, noop

set_tracing_disabled(True)


class Fake(Model):
    async def get_response(self, system_instructions, input, *args, **kwargs):
        if i := next_step(input[-1].get("output")):
            item = ResponseFunctionToolCall(
                type="function_call", name="noop", call_id=f"c{i}", arguments=json.dumps({"i": i})
            )
        else:
            item = ResponseOutputMessage(
                id="m",
                type="message",
                role="assistant",
                status="completed",
                content=[ResponseOutputText(type="output_text", text="done", annotations=[])],
            )
        return ModelResponse(output=[item], usage=Usage(), response_id=None)

    def stream_response(self, *args, **kwargs):
        raise NotImplementedError


@asynccontextmanager
async def connect(path, url, variant, crash=False):
    model = (
        OpenAIChatCompletionsModel("mock", AsyncOpenAI(base_url=url, api_key="none", max_retries=0)) if url else Fake()
    )
    tools = [function_tool(noop)]
    if crash:
        child = Agent(name="child", model=model, tools=[function_tool(charge)])
        tools = [function_tool(lookup), function_tool(charge), child.as_tool("delegate", "Hand over the task.")]
    agent = Agent(name="parent", model=model, tools=tools)
    if variant == "guard":
        from outlast import Guard
        from outlast.integrations.openai_agents import guard_agent

        guard_agent(agent, Guard(f"{path}.guard"))
    sessions = {}

    if is_database(path):
        from agents.extensions.memory import SQLAlchemySession
        from sqlalchemy.ext.asyncio import create_async_engine

        engine = create_async_engine(path.replace("postgresql://", "postgresql+psycopg://"), pool_size=20)
        await SQLAlchemySession("first", engine=engine, create_tables=True).get_items()

    def session(name):
        if is_database(path):
            return SQLAlchemySession(name, engine=engine)
        if name not in sessions:
            sessions[name] = SQLiteSession(name, path)
        return sessions[name]

    async def send(name, text):
        config = RunConfig(group_id=name)
        result = await Runner.run(agent, text, session=session(name), max_turns=100_000, run_config=config)
        return "waiting" if result.interruptions else result.final_output

    async def load(name):
        return len(await session(name).get_items())

    try:  # RunState covers planned pauses only; after a kill, all one can do is run with no new input.
        yield SimpleNamespace(send=send, resume=lambda name: send(name, []), load=load)
    finally:
        for opened in sessions.values():
            opened.close()
        if is_database(path):
            await engine.dispose()
