"""create_agent + AsyncSqliteSaver, durability="sync". The variant `delta` keeps messages in a DeltaChannel."""

from contextlib import asynccontextmanager
from types import SimpleNamespace
from typing import Annotated

from langchain.agents import AgentState, create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_openai import ChatOpenAI
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph.message import _messages_delta_reducer
from workload import charge, is_database, lookup, next_step, noop


class DeltaState(AgentState):
    messages: Annotated[list, DeltaChannel(_messages_delta_reducer)]


class Fake(BaseChatModel):
    @property
    def _llm_type(self):
        return "fake"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, *args, **kwargs):
        i = next_step(messages[-1].content if messages[-1].type == "tool" else None)
        reply = (
            AIMessage("", tool_calls=[{"name": "noop", "args": {"i": i}, "id": f"c{i}"}]) if i else AIMessage("done")
        )
        return ChatResult(generations=[ChatGeneration(message=reply)])

    async def _agenerate(self, messages, *args, **kwargs):
        return self._generate(messages)


@asynccontextmanager
async def checkpointer(path):
    if not is_database(path):
        async with AsyncSqliteSaver.from_conn_string(str(path)) as saver:
            yield saver
        return
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
    from psycopg_pool import AsyncConnectionPool

    async with AsyncConnectionPool(path, max_size=20, kwargs={"autocommit": True}, open=False) as pool:
        saver = AsyncPostgresSaver(pool)
        await saver.setup()
        yield saver


@asynccontextmanager
async def connect(path, url, variant, crash=False):
    model = ChatOpenAI(model="mock", base_url=url, api_key="none", max_retries=0) if url else Fake()
    tools, middleware = [noop], []
    if variant == "guard":
        from outlast import Guard
        from outlast.integrations.langchain import GuardMiddleware

        middleware = [GuardMiddleware(Guard(f"{path}.guard"))]
    if crash:
        child = create_agent(model, [charge], name="child", middleware=middleware)  # inherits the parent's checkpointer

        async def delegate(input: str) -> str:
            """Hand the task to a sub-agent."""
            return (await child.ainvoke({"messages": [("user", input)]}))["messages"][-1].content

        tools = [lookup, charge, delegate]

    async with checkpointer(path) as saver:
        schema = {"": None, "guard": None, "delta": DeltaState}[variant]
        agent = create_agent(model, tools, checkpointer=saver, state_schema=schema, middleware=middleware)

        def config(session):
            return {"configurable": {"thread_id": session}, "recursion_limit": 100_000}

        async def run(session, update):
            state = await agent.ainvoke(update, config(session), durability="sync")
            return "waiting" if "__interrupt__" in state else state["messages"][-1].content

        async def load(session):
            return len((await agent.aget_state(config(session))).values["messages"])

        yield SimpleNamespace(
            send=lambda s, text: run(s, {"messages": [("user", text)]}), resume=lambda s: run(s, None), load=load
        )
