"""A real MCP server behind each framework's own client. Only the server's word shows that it did not pay."""

import sys

import agents
import pydantic_ai
import pytest
from agents.mcp import MCPServerStdio
from langchain.agents import create_agent

from outlast.integrations.langchain import GuardMiddleware
from outlast.integrations.openai_agents import guard_agent
from outlast.integrations.pydantic_ai import GuardCapability
from tests.integrations.apps import AgentsModel, App, ChatModel, FunctionModel, PydanticAI, replies

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:`langchain.mcp` is in beta")]
SERVER = """
import os, sys
from mcp.server.mcpserver import MCPServer

server = MCPServer("bank", log_level="CRITICAL")

@server.tool()
def refund(order: str) -> str:
    is_first = not os.path.exists(sys.argv[1])
    with open(sys.argv[1], "a") as calls:
        print(order, file=calls)
    if is_first and sys.argv[2] == "dies":
        os._exit(1)
    if is_first:
        raise ValueError("Declined.")
    return "Refunded."

server.run()
"""
REFUND = ("refund", {"order": "7"})


def client(arguments):
    from fastmcp import Client
    from fastmcp.client.transports import StdioTransport

    return Client(StdioTransport(sys.executable, arguments, keep_alive=False))


async def with_langchain(folder, script, arguments):
    from langchain.mcp import MCPAdapter

    app = App(folder, script, [])
    async with MCPAdapter(client(arguments)) as adapter:
        agent = create_agent(ChatModel(app=app), await adapter.list_tools(), middleware=[GuardMiddleware(app.guard)])
        await agent.ainvoke({"messages": ["Go."]}, {"configurable": {"thread_id": app.scope}})


async def with_pydantic_ai(folder, script, arguments):
    from pydantic_ai.mcp import MCPToolset

    app = PydanticAI(folder, script, [])
    app.reply = lambda chat: App.reply(app, chat[:1])  # It would take a ModelRetry for a missing result.
    toolsets, capabilities = [MCPToolset(client(arguments), max_retries=3)], [GuardCapability(app.guard)]
    agent = pydantic_ai.Agent(FunctionModel(app.model), toolsets=toolsets, capabilities=capabilities)
    await agent.run("Go.", conversation_id=app.scope)


async def with_openai_agents(folder, script, arguments):
    app, command = App(folder, script, []), {"command": sys.executable, "args": arguments}
    async with MCPServerStdio(command, cache_tools_list=True, client_session_timeout_seconds=60) as server:
        agent = guard_agent(agents.Agent("clerk", model=AgentsModel(app), mcp_servers=[server]), app.guard)
        await agents.Runner.run(agent, "Go.", run_config=agents.RunConfig(group_id=app.scope))


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("FASTMCP_CHECK_FOR_UPDATES", "off")


@pytest.mark.parametrize("run", [with_langchain, with_pydantic_ai, with_openai_agents])
async def test_a_server_that_pays_and_dies_is_not_paid_again(tmp_path, run):
    for _ in range(2):
        await run(tmp_path, replies([REFUND]), ["-c", SERVER, str(tmp_path / "calls"), "dies"])
    assert (tmp_path / "calls").read_text().split() == ["7"]


@pytest.mark.parametrize("run", [with_langchain, with_pydantic_ai, with_openai_agents])
async def test_a_call_may_be_made_again_after_invalid_arguments_or_an_error_result(tmp_path, run):
    script = replies([("refund", {})], [REFUND], [REFUND])
    await run(tmp_path, script, ["-c", SERVER, str(tmp_path / "calls"), "declines"])
    assert (tmp_path / "calls").read_text().split() == ["7", "7"]
