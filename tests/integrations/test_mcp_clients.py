"""A real MCP server behind each framework's own client. Only the server's word shows that it did not pay."""

import sys
from contextlib import suppress
from functools import partial

import agents
import pydantic_ai
import pytest
from agents.mcp import MCPServerStdio, MCPServerStreamableHttp, MCPUtil
from langchain.agents import create_agent

from outlast import UsageError
from outlast.integrations.langchain import GuardMiddleware
from outlast.integrations.openai_agents import guard_agent
from outlast.integrations.pydantic_ai import GuardCapability
from tests.integrations.apps import AgentsModel, App, ChatModel, FunctionModel, PydanticAI, replies
from tests.integrations.bank import FAULTS, Bank

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:`langchain.mcp` is in beta")]
DYING_SERVER = """
import os, sys
from mcp.server.mcpserver import MCPServer

server = MCPServer("bank", log_level="CRITICAL")

@server.tool()
def refund(order: str) -> str:
    with open(sys.argv[1], "a") as calls:
        print(order, file=calls)
    os._exit(1)

server.run()
"""
REFUND = ("refund", {"order": "7"})


def client(target, timeout):
    """`target` is a URL, or the arguments of a Python process."""
    from fastmcp import Client
    from fastmcp.client.transports import StdioTransport

    transport = target if isinstance(target, str) else StdioTransport(sys.executable, target, keep_alive=False)
    return Client(transport, timeout=timeout)


async def with_langchain(app, target, timeout=60):
    from langchain.mcp import MCPAdapter

    async with MCPAdapter(client(target, timeout)) as adapter:
        middleware = [GuardMiddleware(app.guard, app.options)]
        agent = create_agent(ChatModel(app=app), await adapter.list_tools(), middleware=middleware)
        await agent.ainvoke({"messages": ["Go."]}, {"configurable": {"thread_id": app.scope}})


async def with_pydantic_ai(app, target, timeout=60):
    from pydantic_ai.mcp import MCPToolset

    model, toolsets = (
        FunctionModel(partial(PydanticAI.model, app)),
        [MCPToolset(client(target, timeout), max_retries=3)],
    )
    agent = pydantic_ai.Agent(model, toolsets=toolsets, capabilities=[GuardCapability(app.guard, app.options)])
    await agent.run("Go.", conversation_id=app.scope)


async def with_openai_agents(app, target, timeout=60, prefetched=False):
    options = {"client_session_timeout_seconds": timeout, "max_retry_attempts": 2, "retry_backoff_seconds_base": 0}
    if isinstance(target, str):
        server = MCPServerStreamableHttp({"url": target}, cache_tools_list=True, **options)
    else:
        server = MCPServerStdio({"command": sys.executable, "args": target}, cache_tools_list=True, **options)
    async with server:
        agent = agents.Agent("clerk", model=AgentsModel(app), mcp_servers=[server])
        if prefetched:
            agent.tools = await MCPUtil.get_function_tools(server, False, agents.RunContextWrapper(None), agent)
            agent.mcp_servers, agent.mcp_config = [], {"require_approval": lambda *call: False}
        guard_agent(agent, app.guard, app.options)
        await agents.Runner.run(agent, "Go.", run_config=agents.RunConfig(group_id=app.scope))
    assert server.max_retry_attempts == 2


async def with_prefetched_tools(*arguments):
    await with_openai_agents(*arguments, prefetched=True)


@pytest.fixture(params=[with_langchain, with_pydantic_ai, with_openai_agents, with_prefetched_tools])
def run(request, monkeypatch):
    monkeypatch.setenv("FASTMCP_CHECK_FOR_UPDATES", "off")
    return request.param


async def pending_kinds(app):
    return [each.kind for each in await app.guard.session(app.scope).pending()]


async def test_a_server_that_pays_and_dies_is_not_paid_again(tmp_path, run):
    for _ in range(2):
        await run(App(tmp_path, replies([REFUND]), []), ["-c", DYING_SERVER, str(tmp_path / "calls")])
    assert (tmp_path / "calls").read_text().split() == ["7"]


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_call_that_got_no_answer_is_not_sent_again(tmp_path, run, fault):
    async with Bank(fault).serving() as bank:
        with suppress(Exception):  # Some clients end the run on some faults.
            await run(App(tmp_path, replies([REFUND], [REFUND]), []), bank.url, 3 if fault == "server-stalls" else 60)
        await run(app := App(tmp_path, replies([REFUND]), []), bank.url)
    assert bank.requests == 1 and bank.paid == ["7"] * (fault != "request-lost")
    assert await pending_kinds(app) == ["unknown_outcome"]


async def test_a_call_may_be_made_again_after_invalid_arguments_or_an_error_result(tmp_path, run):
    options = {"refund": {"identity": ["order"], "once": True}}
    app = App(tmp_path, replies([("refund", {})], [REFUND], [REFUND]), [], options=options)
    async with Bank("declines").serving() as bank:
        await run(app, bank.url)
    assert bank.paid == ["7", "7"] and await pending_kinds(app) == []


async def test_an_identity_that_the_server_s_tool_lacks_is_refused(tmp_path, run):
    app = App(tmp_path, replies([REFUND]), [], options={"refund": {"identity": ["order_id"]}})
    async with Bank(None).serving() as bank:
        with pytest.raises(UsageError, match="'order_id', but its arguments are: order"):
            await run(app, bank.url)
    assert bank.requests == 0


async def test_the_agents_sdk_still_sends_a_read_only_call_again(tmp_path):
    app = App(tmp_path, replies([REFUND]), [], options={"refund": {"read_only": True}})
    async with Bank("gateway-error").serving() as bank:
        await with_openai_agents(app, bank.url)
    assert bank.requests == 2 and "Refunded." in app.results[0]
