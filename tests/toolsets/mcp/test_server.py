import asyncio
import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from outlast import Agent, Attachment, Happened, OutlastError, UsageError
from outlast.mcp import MCPServer, load_servers
from outlast.testing import crash_test
from tests.support.agents import Watched, call, events_of, until
from tests.support.mcp_rig import SCRIPT, exists, outcomes, rig_fixture  # noqa: F401


@pytest.mark.parametrize("mode", [pytest.param("stdio", marks=pytest.mark.slow), "http"])
async def test_results_of_every_kind(rig, mode):
    names = ["fail", "refuse", "ask", "picture", "data", "files_read"]
    session = rig.session([rig.server(mode)], call("refund", order="7"), call("refund", order=7), *map(call, names))
    assert (await session.run("Go")).output == "Done."
    assert await outcomes(session) == ["ok", "error", "error", "unknown", "unknown", "ok", "ok", "ok"]
    refunded, invalid, failed, refused, asked, picture, data, _ = rig.model.results
    assert (refunded, failed, data) == ("did refund", "did fail", '{"n":1}')
    assert "$.order: 7 is not of type 'string'" in invalid
    assert "No such account" in refused
    assert "more input" in asked
    assert "image/bmp" in picture
    assert Attachment(b"\x89PNG\r\n\x1a\n", "image/png") in (await events_of(session, "call_result"))[5].content
    # The invalid call was never sent, and the one that asked for input was not sent again.
    assert rig.called == ["refund", "fail", "refuse", "ask", "picture", "data", "files/read"]
    assert len({entry["key"] for entry in rig.log("key")}) == 7
    assert len(rig.log("started")) == 1


async def test_every_page_is_read_and_names_are_legal_distinct_and_in_one_order(rig):
    async def names(server):
        async with server.connect() as tools:
            return [tool.name for tool in tools]

    server = rig.server("http", prefix="shop_")
    first, second = await asyncio.gather(names(server), names(server))
    assert first == second
    assert len(set(first)) == 15
    assert {"shop_a_b", "shop_files_read"} <= set(first)


async def test_a_remote_reference_is_not_fetched(rig):
    with socket.create_server(("127.0.0.1", 0)) as trap:
        trap.setblocking(False)
        server = rig.server(env={"REF": f"http://127.0.0.1:{trap.getsockname()[1]}/schema"})
        await rig.session([server], call("remote", x=1)).run("Go")
        with pytest.raises(BlockingIOError):
            trap.accept()
    assert rig.model.results == ["did remote"]


@pytest.mark.parametrize("mode", ["legacy", "http", "json"])
async def test_a_server_killed_in_mid_call_leaves_a_doubt_and_the_next_call_reconnects(rig, mode):
    def restart(_):
        if mode != "legacy":
            rig.stop()
            rig.listen(mode)
        return call("refund", order="7")

    session = rig.session([rig.server(mode)], call("die"), restart, call("die"))
    result = await session.run("Go")
    assert await outcomes(session) == ["unknown", "ok"]
    assert rig.called == ["die", "refund"]
    [pending] = result.pending  # The gate holds the model's repeat.
    assert pending.held
    assert pending.idempotency_key == rig.log("key")[0]["key"]


async def test_silence_is_unknown_and_its_server_is_replaced(rig):
    server = rig.server(tools={"hang": {"timeout": 0.5}})
    session = rig.session([server], call("hang"), call("refund", order="7"))
    await session.run("Go")
    assert await outcomes(session) == ["unknown", "ok"]
    assert len(rig.log("started")) == 2


async def test_a_server_that_dies_between_calls_puts_nothing_in_doubt(rig):
    async def kill():
        [pid] = rig.alive
        os.kill(pid, signal.SIGKILL)
        await until(lambda: not exists(pid))

    session = rig.session([rig.server(), kill], call("kill"), call("refund", order="7"))
    await session.run("Go")
    assert await outcomes(session) == ["ok", "ok"]


async def test_http_failures_are_unknown_only_if_the_call_may_have_run(rig):
    def answered_with(status, name):
        def reply(_):
            (rig.folder / "status").write_text(str(status))
            return call(name)

        return reply

    def stopped(_):
        rig.stop()
        return call("fail")

    session = rig.session([rig.server("http")], answered_with(429, "data"), answered_with(504, "env"), stopped)
    await session.run("Go")
    assert await outcomes(session) == ["error", "unknown", "error"]
    assert "HTTP 429" in rig.model.results[0]
    assert "was not run" in rig.model.results[2]


async def test_a_retry_that_cannot_connect_keeps_the_doubt(rig):
    session = rig.session([rig.server("http", if_interrupted="retry")], call("die"))
    assert [pending.kind for pending in (await session.run("Go")).pending] == ["unknown_outcome"]


@pytest.mark.parametrize("trusted", [True, False])
async def test_hints_count_only_if_trusted(rig, trusted):
    session = rig.session([rig.server(trust_hints=trusted)], call("die_once"))
    await session.run("Go")
    assert await outcomes(session) == ["ok" if trusted else "unknown"]
    assert rig.called == ["die_once"] * (2 if trusted else 1)
    assert len({entry["key"] for entry in rig.log("key")}) == 1


def test_a_waiting_session_holds_no_process_and_resumes_in_another_loop(rig):
    server = rig.server(approval=True, include=["refund", "data"], tools={"data": {"approval": False}})
    session = rig.session([server], call("data"), call("refund", order="7"))
    [pending] = asyncio.run(session.run("Go")).pending
    assert (rig.called, rig.alive) == (["data"], [])
    asyncio.run(session.approve(pending.id))
    assert asyncio.run(session.resume()).output == "Done."
    assert rig.called == ["data", "refund"]
    assert [spec.name for spec in rig.model.last.tools] == ["data", "refund"]


async def test_a_cancel_interrupts_a_call_and_stops_the_server(rig):
    session = rig.session([rig.server()], call("hang"))
    running = asyncio.create_task(session.run("Go"))
    await until(lambda: rig.called)
    await session.cancel()
    assert (await running).status == "cancelled"
    assert await outcomes(session) == ["unknown"]


def test_the_crash_kit_reaches_its_tools(rig):
    def verify(ctx, arguments):
        return Happened() if any(entry["key"] == ctx.idempotency_key for entry in rig.log("key")) else None

    agent = Agent(Watched(call("refund", order="7"), "Done."), tools=[rig.server("http", settle=0, verify=verify)])
    [trial] = crash_test(agent, "Go", only="after the effect of refund#1")
    assert (rig.called, trial.unknown) == (["refund"], [])


async def test_options_for_a_tool_that_is_not_there_stop_the_turn(rig):
    session = rig.session([rig.server("legacy", tools={"refnud": {"approval": True}})], call("refund", order="7"))
    with pytest.raises(UsageError, match=r"no tool named 'refnud'.*refund"):
        await session.run("Go")
    assert not rig.model.requests


async def test_a_server_that_cannot_be_reached_is_a_clear_error_with_no_secret(rig):
    for server, cause in [
        (MCPServer("no-such-program", ["--token", "s3cret"]), "No such file"),
        (MCPServer(sys.executable, ["-c", "pass"]), "it has ended"),
        (MCPServer(sys.executable, ["-c", "import sys; sys.stdin.read()"], connect_timeout=0.2), "within 0.2 s"),
        (MCPServer(url=rig.listen() + "?token=s3cret"), "HTTP 401"),
    ]:
        with pytest.raises(OutlastError, match=f"Cannot connect to the MCP server .*{cause}") as caught:
            await rig.session([server]).run("Go")
        assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either a command"),
        ({"command": "x", "url": "http://127.0.0.1/"}, "either a command"),
        ({"command": "http://127.0.0.1/"}, "url="),
        ({"url": "localhost:80"}, "must start with"),
        ({"url": "http://127.0.0.1/", "headers": {"Authorization": "Bearer\xa0x"}}, "'Authorization' must be"),
        ({"command": "x", "aproval": True}, "no option 'aproval'"),
        ({"command": "x", "tools": {"t": {"aproval": True}}}, "no option 'aproval'"),
        ({"command": "x", "if_interrupted": "rerty"}, "if_interrupted must be"),
        ({"command": "x", "tools": {"t": {"timeout": 0}}}, "timeout must be"),
        ({"command": "x", "tools": ["t"]}, "use include"),
        ({"command": "x", "tools": {"t": {"resumable": True}}}, "cannot be resumable"),
        ({"command": "x", "keep_alive": -1}, "keep_alive must be"),
        ({"command": "x", "aliases": ["old"]}, "aliases belong to one tool"),
        ({"command": "x", "prefix": "a."}, "a prefix"),
        ({"command": ["x", "-y"]}, "must be a string"),
        ({"command": "x", "args": ["--port", 80]}, "must be a string"),
        ({"command": "x", "env": {"PORT": 80}}, "must be a string"),
    ],
)
def test_bad_definitions(options, message):
    with pytest.raises(UsageError, match=message):
        MCPServer(**options)


async def test_a_config_file_as_windows_saves_it(rig, monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cret")
    servers = {
        "my shop": {
            "command": sys.executable,
            "args": [SCRIPT, str(rig.folder), "legacy"],
            "env": {"GREETING": "${NONE:-é}"},
        },
        "web": {
            "type": "http",
            "url": rig.listen(),
            "headers": {"Authorization": "Bearer ${TOKEN}"},
            "autoApprove": [],
        },
        "off": {"command": "no-such-program", "disabled": True},
    }
    path = rig.folder / "mcp.json"
    path.write_text(json.dumps({"mcpServers": servers}, indent=2, ensure_ascii=False), "utf-8-sig", newline="\r\n")
    tools = load_servers(path, {"web": {"tools": {"refund": {"approval": True}}}})
    result = await rig.session(tools, call("my_shop_env"), call("web_refund", order="7")).run("Go")
    assert rig.model.results == ["é"]
    assert [pending.tool for pending in result.pending] == ["web_refund"]
    with pytest.raises(UsageError, match="no server named 'wbe'"):
        load_servers(path, {"wbe": {"approval": True}})


@pytest.mark.parametrize(
    ("servers", "message"),
    [
        ("{", "not valid JSON.*line 1"),
        ("[]", "must hold an object"),
        ('{"a": {"command": "x"}, "a": {"command": "y"}}', "'a' appears twice"),
        ('{"a": 1}', "server 'a': Expected `object`"),
        ('{"a": {"command": "x", "args": "-y"}}', "args"),
        ('{"a": {"command": "${OUTLAST_UNSET}"}}', "OUTLAST_UNSET is not set"),
        ('{"a": {"type": "sse", "url": "http://127.0.0.1/"}}', "SSE"),
        ('{"a": {"command": "x", "outlast": {"aproval": true}}}', "unknown field `aproval`"),
        ('{"a": {"command": "x", "outlast": {"tools": {"t": {"read_only": "no"}}}}}', "read_only"),
        ('{"a": {"command": "x", "approval": true}}', "'approval' has no effect"),
        ('{"a": {"command": "x", "tools": {"t": {"approval": true}}}}', "'tools' has no effect"),
    ],
)
def test_bad_config_files(tmp_path, servers, message):
    (tmp_path / "mcp.json").write_text(f'{{"mcpServers": {servers}}}')
    with pytest.raises(UsageError, match=message):
        load_servers(tmp_path / "mcp.json")


async def test_options_in_the_file_are_merged_with_those_in_the_code(rig):
    ours = {"prefix": "", "unknown_on": ["ErrorResult"], "tools": {"refund": {"approval": True, "timeout": 5}}}
    entry = {"command": sys.executable, "args": [SCRIPT, str(rig.folder), "legacy"], "outlast": ours}
    (rig.folder / "mcp.json").write_text(json.dumps({"mcpServers": {"shop": entry}}))
    servers = load_servers(rig.folder / "mcp.json", {"shop": {"tools": {"refund": {"timeout": 9}}}})
    session = rig.session(servers, call("fail"), call("refund", order="7"))
    assert [pending.kind for pending in (await session.run("Go")).pending] == ["approval"]
    assert await outcomes(session) == ["unknown"]
    async with servers[0].connect() as tools:
        assert [tool.timeout for tool in tools if tool.name == "refund"] == [9]


def test_a_missing_library_names_the_extra():
    code = "import sys; sys.modules['mcp'] = None; import outlast.mcp; outlast.mcp.MCPServer(url='http://127.0.0.1')"
    assert "MissingExtra: This needs the 'mcp' extra" in subprocess.getoutput(f'"{sys.executable}" -c "{code}"')
