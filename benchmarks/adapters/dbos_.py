"""Pydantic AI + DBOSDurability on SQLite. Tools are @DBOS.step.

DBOS has workflows, not sessions. The glue here: one workflow per turn, which returns the
history; the next turn starts from the newest successful one.
"""

import asyncio
import uuid
from contextlib import asynccontextmanager
from types import SimpleNamespace

from dbos import DBOS, SetWorkflowID
from pydantic_ai import Agent, ModelMessagesTypeAdapter, ModelResponse, TextPart, ToolCallPart, UsageLimits
from pydantic_ai.durable_exec.dbos import DBOSDurability
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.usage import RequestUsage
from workload import charge, is_database, lookup, next_step, noop

UNLIMITED = UsageLimits(request_limit=None)


async def fake(messages, info):
    last = messages[-1].parts[-1]
    i = next_step(last.content if last.part_kind == "tool-return" else None)
    part = ToolCallPart("noop", {"i": i}, f"c{i}") if i else TextPart("done")
    # Without usage, FunctionModel estimates tokens over the whole history on every step.
    return ModelResponse(parts=[part], usage=RequestUsage(input_tokens=1, output_tokens=1))


def make_model(url):
    if url is None:
        return FunctionModel(fake)
    return OpenAIChatModel("mock", provider=OpenAIProvider(base_url=url, api_key="none"))


@asynccontextmanager
async def connect(path, url, variant, crash=False):
    DBOS(
        config={
            "name": "bench",
            "system_database_url": path if is_database(path) else f"sqlite:///{path}",
            "application_version": "1",
            "enable_otlp": False,
            "log_level": "WARNING",
        }
    )
    step = DBOS.step()
    model = make_model(url)
    tools = [step(noop)]
    if crash:
        charge_step = step(charge)
        child = Agent(model, name="child", tools=[charge_step], capabilities=[DBOSDurability()])

        async def delegate(input: str) -> str:
            """Hand the task to a sub-agent."""
            return (await child.run(input)).output

        tools = [step(lookup), charge_step, delegate]
    agent = Agent(model, name="parent", tools=tools, capabilities=[DBOSDurability()])

    @DBOS.workflow()
    async def turn(text, history):
        result = await agent.run(
            text, usage_limits=UNLIMITED, message_history=ModelMessagesTypeAdapter.validate_json(history)
        )
        return result.output, result.all_messages_json()

    latest = {}

    async def turns(session, **filters):
        return await DBOS.list_workflows_async(workflow_id_prefix=f"{session}/", **filters)

    async def history(session):
        done = await turns(session, status="SUCCESS")
        return done[-1].output[1] if done else b"[]"

    async def send(session, text):
        past = await history(session) if crash else latest.get(session, b"[]")
        with SetWorkflowID(f"{session}/{uuid.uuid4().hex}"):
            answer, latest[session] = await turn(text, past)
        return answer

    async def resume(session):  # launch() has already begun recovery; wait for it
        handle = await DBOS.retrieve_workflow_async((await turns(session))[0].workflow_id)
        return (await handle.get_result())[0]

    async def load(session):
        return len(ModelMessagesTypeAdapter.validate_json(await history(session)))

    async def settle(session):
        """A new message starts a new workflow, while `launch` recovers the old one in the background."""
        for workflow in await turns(session):
            await (await DBOS.retrieve_workflow_async(workflow.workflow_id)).get_result()

    DBOS.launch()
    try:
        yield SimpleNamespace(send=send, resume=resume, load=load, settle=settle)
    finally:
        await asyncio.to_thread(DBOS.destroy)
