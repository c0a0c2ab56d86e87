"""The options of `@tool` act on MCP tools too, whether they come from code or from a file."""

import json
import sys

import pytest

from outlast import Agent
from outlast.mcp import NotSent, load_servers
from tests.support import forks
from tests.support.agents import Watched, call
from tests.support.mcp_rig import SCRIPT, outcomes, rig_fixture  # noqa: F401


@pytest.fixture(params=["code", "file"])
def server_with(request, rig):
    def make(**tools):
        if request.param == "code":
            return rig.server(tools=tools)
        ours = {"prefix": "", "tools": tools}
        entry = {"command": sys.executable, "args": [SCRIPT, str(rig.folder), "legacy"], "outlast": ours}
        (rig.folder / "mcp.json").write_text(json.dumps({"mcpServers": {"s": entry}}, default=lambda e: e.__name__))
        return load_servers(rig.folder / "mcp.json")[0]

    return make


async def test_with_fails_on_an_error_result_holds_the_repeat(rig, server_with):
    session = rig.session([server_with(fail={"fails_on": [NotSent]})], call("fail"), call("fail", "again"))
    assert (await session.run("Go")).status == "waiting"
    assert (await outcomes(session), rig.called) == (["unknown"], ["fail"])


async def test_a_read_only_call_whose_server_dies_fails_and_may_be_made_again(rig, server_with):
    session = rig.session([server_with(die_once={"read_only": True})], call("die_once"), call("die_once", "again"))
    await session.run("Go")
    assert (await outcomes(session), rig.called) == (["error", "ok"], ["die_once"] * 2)


async def test_a_doubt_follows_an_alias(rig, server_with):
    session = rig.session([server_with()], call("die"))
    await session.run("Go")
    rig.reply({"tools/list": {"tools": [{"name": "renamed"}]}})
    server = server_with(renamed={"aliases": ["die"], "settle": 5})
    agent = Agent(Watched(*[call("renamed", order="7")] * 3), tools=[server])
    assert (await agent.run("Again", session=session.id, store=rig.folder / "store")).status == "waiting"
    assert rig.called == ["die"]
    async with server.connect() as [tool]:
        assert tool.settle == 5


def test_keep_alive_lasts_from_one_run_sync_to_the_next(rig):
    program = f"""
import sys
from outlast import Agent
from outlast.mcp import MCPServer
from outlast.testing import ScriptedModel, ToolCall

server = MCPServer(sys.executable, [{SCRIPT!r}, ".", "legacy"], keep_alive=600)
for _ in range(2):
    Agent(ScriptedModel([ToolCall("1", "data", {{}}), "Done."]), tools=[server]).run_sync("Go", store="store")
"""
    done = forks.run([sys.executable, "-c", program], cwd=rig.folder, capture_output=True, preload=["outlast.mcp"])
    assert (done.returncode, done.stderr) == (0, b"")
    assert (rig.called, len(rig.log("started"))) == (["data", "data"], 1)
