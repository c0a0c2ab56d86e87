"""Pydantic AI with Outlast's guard, for the crash cases.

Pydantic AI stores nothing. The glue here writes the history to a file before each tool call and after each run.
"""

import os
from contextlib import asynccontextmanager
from types import SimpleNamespace

from pydantic_ai import Agent, DeferredToolRequests, ModelMessagesTypeAdapter, RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from workload import charge, lookup

from outlast import Guard
from outlast.integrations.pydantic_ai import GuardCapability


@asynccontextmanager
async def connect(path, url, variant, crash=True):
    def save(messages):
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_bytes(ModelMessagesTypeAdapter.dump_json(messages))
        draft.replace(path)

    class SaveCalls(AbstractCapability):
        async def before_tool_execute(self, ctx, *, args, **call):
            save(ctx.messages)
            return args

    model = OpenAIChatModel("mock", provider=OpenAIProvider(base_url=url, api_key="none"))
    guard = GuardCapability(Guard(f"{path}.guard"))
    child = Agent(model, tools=[charge], capabilities=[guard])

    async def delegate(ctx: RunContext, input: str) -> str:
        """Hand the task to a sub-agent."""
        return (await child.run(input, conversation_id=ctx.conversation_id)).output

    tools, outputs = [lookup, charge, delegate], [str, DeferredToolRequests]
    agent = Agent(model, tools=tools, output_type=outputs, capabilities=[SaveCalls(), guard])

    async def send(session, text):
        history = ModelMessagesTypeAdapter.validate_json(path.read_bytes()) if path.exists() else None
        result = await agent.run(text, message_history=history, conversation_id=session)
        save(result.all_messages())
        return result.output if isinstance(result.output, str) else "waiting"

    yield SimpleNamespace(send=send, resume=lambda session: send(session, None))
