"""Outlast on its file store. Compaction is off, so that it carries the whole history as the others do."""

import os
from contextlib import asynccontextmanager
from types import SimpleNamespace

from workload import charge, lookup, next_step, noop

from outlast import Agent, Limits, Model, ToolCall, Usage
from outlast.messages import Reply, Text, ToolMessage

WHOLE_HISTORY = Limits(context_tokens=None)
TWO_TOKENS = Usage(1, 1)


class Fake(Model):
    name = "fake"

    def __init__(self, usage=TWO_TOKENS):
        self.usage = usage

    async def reply(self, request, on_text):
        if request.purpose == "summary":
            return Reply((Text("Many calls were made."),), "end", self.usage)
        last = request.messages[-1]
        if i := next_step(last.content if isinstance(last, ToolMessage) else None):
            return Reply((ToolCall(f"c{i}", "noop", {"i": i}),), "tool_use", self.usage)
        return Reply((Text("done"),), "end", self.usage)


def outcome(result):
    return result.output if result.status == "completed" else result.status


@asynccontextmanager
async def connect(path, url, variant, crash=False):
    if url:
        os.environ.update(OPENAI_BASE_URL=url, OPENAI_API_KEY="none")
    model = "openai-chat:mock" if url else Fake()
    if crash:
        child = Agent(model, name="delegate", description="Hand over the task.", tools=[charge])
        agent = Agent(model, tools=[lookup, charge], subagents=[child], limits=WHOLE_HISTORY)
    else:
        agent = Agent(model, tools=[noop], limits=None if variant == "defaults" else WHOLE_HISTORY)

    async def send(session, text):
        return outcome(await agent.run(text, session=session, store=path))

    async def resume(session):
        return outcome(await agent.session(session, store=path).resume())

    # With no work left, `resume` takes the lock, folds the whole journal and returns the last result.
    yield SimpleNamespace(send=send, resume=resume, load=resume)
