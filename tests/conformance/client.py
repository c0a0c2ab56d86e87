"""What the conformance suite runs: `python client.py toolset|proxy STORE URL`. It calls each tool of the server."""

import asyncio
import sys
from pathlib import Path

WAY, STORE, URL = sys.argv[1:]
ARGUMENTS = {"add_numbers": {"a": 2, "b": 3}}


async def toolset():
    from outlast import Agent
    from outlast.mcp import MCPServer
    from outlast.testing import ScriptedModel, ToolCall

    def call_each(request):
        return [ToolCall(tool.name, tool.name, ARGUMENTS.get(tool.name, {})) for tool in request.tools] or "No tools."

    def report(request):
        return "Failed." if any(getattr(message, "is_error", False) for message in request.messages) else "Done."

    result = await Agent(ScriptedModel([call_each, report]), tools=[MCPServer(url=URL)]).run("Go", store=STORE)
    assert result.output in ("Done.", "No tools."), result


async def proxy():
    from mcp import Client, StdioServerParameters
    from mcp_types import ElicitResult

    async def accept_defaults(context, params):
        fields = params.requested_schema["properties"]
        return ElicitResult(action="accept", content={name: field["default"] for name, field in fields.items()})

    outlast = str(Path(sys.executable).with_name("outlast"))
    command = StdioServerParameters(command=outlast, args=["mcp-proxy", "--store", STORE, "--url", URL])
    async with Client(command, elicitation_callback=accept_defaults) as client:
        for tool in (await client.list_tools()).tools:
            result = await client.call_tool(tool.name, ARGUMENTS.get(tool.name, {}))
            assert not result.is_error, result


asyncio.run({"toolset": toolset, "proxy": proxy}[WAY]())
print("Finished.")
