"""MCP servers as they really behave, and how long a connection to one lasts."""

import asyncio
import base64
import json
import os
import signal

import pytest

from outlast import Attachment
from outlast.mcp import MCPServer
from outlast.toolsets.mcp import http, link, stdio
from outlast.toolsets.mcp.results import output_of
from tests.support.agents import call, until
from tests.support.mcp_rig import exists, outcomes, rig_fixture  # noqa: F401

TRANSPORTS = ["legacy", "legacy-json", "legacy-sse"]
JPEG = b"\xff\xd8\xff\xe0\xfb\xff\xfe"


def text(words):
    return {"type": "text", "text": words}


def image(data, label="image/png"):
    return {
        "type": "image",
        "data": data if isinstance(data, str) else base64.b64encode(data).decode(),
        "mimeType": label,
    }


def blob(data, label="application/octet-stream"):
    return {"type": "resource", "resource": {"uri": "x:y", "blob": base64.b64encode(data).decode(), "mimeType": label}}


def page(*names, **more):
    return {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in names], **more}


async def names_of(server):
    async with server.connect() as tools:
        return [tool.name for tool in tools]


@pytest.mark.parametrize(
    ("texts", "structured", "output"),
    [
        (["Found 1."], {"ids": [7]}, 'Found 1.\n{"ids":[7]}'),
        (["Found 1."], {"result": 7}, 'Found 1.\n{"result":7}'),
        (['{ "a": 1,  "b": 2 }'], {"b": 2, "a": 1}, '{ "a": 1,  "b": 2 }'),
        (["7"], {"result": "7"}, "7"),
        (["1", "2"], {"result": [1, 2]}, "1\n2"),
        ([], {"result": []}, '{"result":[]}'),
        (["Done."], {}, "Done."),
    ],
)
def test_structured_content_is_kept_unless_the_text_repeats_it(texts, structured, output):
    assert output_of({"content": list(map(text, texts)), "structuredContent": structured}) == output


@pytest.mark.parametrize(
    ("block", "output"),
    [
        (image(JPEG), [Attachment(JPEG, "image/jpeg")]),
        (image("data:image/png;base64," + base64.b64encode(JPEG).decode()), [Attachment(JPEG, "image/jpeg")]),
        (image(base64.urlsafe_b64encode(JPEG).decode().rstrip("="), None), [Attachment(JPEG, "image/jpeg")]),
        (blob(b"%PDF-1.7"), [Attachment(b"%PDF-1.7", "application/pdf")]),
        (blob("a,é\n".encode("utf-8-sig"), "application/pdf"), "a,é\n"),
        (image(b"<svg/>", "image/svg+xml"), "<svg/>"),
        ({"type": "video", "url": "x"}, '{"type":"video","url":"x"}'),
    ],
    ids=range(7),
)
def test_bytes_are_believed_over_labels(block, output):
    assert output_of({"content": [block]}) == output


@pytest.mark.parametrize("data", [b"", b"\0\1\2", b"\xfe\xfe", "é"])
def test_an_image_that_is_none_is_left_out(data):
    assert output_of({"content": [image(data)]}).startswith("[Left out: content labelled image/png")


@pytest.mark.parametrize("mode", TRANSPORTS)
async def test_an_odd_answer_is_still_an_answer(rig, mode):
    rig.reply(
        {
            "tools/list": r'{"tools":[{"name":"cut","description":"\ud83d"},{"name":"odd","outputSchema":{}}]}',
            "tools/call cut": r'{"content":[{"type":"text","text":"\ud83d \uDE00 \ud83d\ude00 \\ud83d ' + '\udcff"}]}',
            "tools/call odd": {"content": [{"type": "text"}, text("Sent.")], "isError": None},
        }
    )
    session = rig.session([rig.server(mode)], call("cut"), call("odd"))
    await session.run("Go")
    assert await outcomes(session) == ["ok", "ok"]
    assert rig.model.results == ["\ufffd \ufffd 😀 \\ud83d \ufffd", '{"type":"text"}\nSent.']


@pytest.mark.parametrize("mode", TRANSPORTS)
async def test_an_answer_past_the_limit_is_unknown(rig, mode, monkeypatch):
    monkeypatch.setattr(stdio if mode == "legacy" else http, "MAX_MESSAGE_BYTES", 10_000)
    rig.reply({"tools/call data": {"content": [text("x" * 10_000)]}})
    session = rig.session([rig.server(mode)], call("data"), call("env"))
    await session.run("Go")
    assert await outcomes(session) == ["unknown", "ok"]


@pytest.mark.parametrize("mode", TRANSPORTS)
@pytest.mark.parametrize("how", ["timeout", "cancel"])
async def test_the_server_is_told_of_a_call_that_was_given_up(rig, mode, how):
    session = rig.session([rig.server(mode, timeout=0.3 if how == "timeout" else None)], call("hang"))
    running = asyncio.create_task(session.run("Go"))
    if how == "cancel":
        await until(lambda: rig.called)
        await session.cancel()
    await running
    assert await outcomes(session) == ["unknown"]
    assert rig.methods.count("notifications/cancelled") == 1


@pytest.mark.parametrize(
    ("replies", "names"),
    [
        ({"tools/list": page("a", nextCursor=""), "tools/list ": page("b")}, ["a", "b"]),
        ({"tools/list": page("a", nextCursor="2"), "tools/list 2": page("b", nextCursor="")}, ["a", "b"]),
        ({"tools/list": page("a", nextCursor=""), "tools/list ": None}, ["a"]),
        ({"tools/list": page(nextCursor="2"), "tools/list 2": page("b", nextCursor="3")}, ["b"]),
        ({"tools/list": None}, []),
        ({"tools/list": {"tools": None}}, []),
    ],
    ids=[
        "empty cursor",
        "empty cursor starts over",
        "empty cursor refused",
        "an empty page in a circle",
        "no tools",
        "null",
    ],
)
async def test_lists_of_tools(rig, replies, names):
    rig.reply(replies)
    assert await names_of(rig.server()) == names


async def test_a_server_that_declares_no_tools_need_not_answer(rig, monkeypatch):
    monkeypatch.setattr(link, "UNDECLARED_LIST_SECONDS", 0.05)
    rig.reply({"tools/list": "silence"})
    assert await names_of(rig.server()) == []


async def test_a_server_that_ignores_discovery_is_greeted_the_old_way(rig, monkeypatch):
    monkeypatch.setattr(link, "DISCOVER_SECONDS", 0.05)
    rig.reply({"server/discover": "silence"})
    assert "refund" in await names_of(rig.server())


async def test_a_tool_for_the_app_alone_is_not_offered_and_does_not_run(rig):
    metas = {
        "buy": {"ui": {"visibility": ["app"]}},
        "look": {"ui": {"visibility": ["app", "model"]}},
        "show": {"ui": {}},
    }
    rig.reply({"tools/list": {"tools": [{"name": name, "_meta": meta} for name, meta in metas.items()]}})
    await rig.session([rig.server()], call("buy")).run("Go")
    assert ([spec.name for spec in rig.model.last.tools], rig.called) == (["look", "show"], [])


async def test_a_list_that_arrives_as_text_is_sent_as_a_list(rig):
    schema = {"properties": {"tags": {"type": "array"}, "note": {"type": "string"}}}
    rig.reply({"tools/list": {"tools": [{"name": "tag", "inputSchema": schema}]}})
    await rig.session([rig.server()], call("tag", tags='["a"]', note="[]")).run("Go")
    assert [entry["arguments"] for entry in rig.log("tool")] == [{"tags": ["a"], "note": "[]"}]


async def test_an_optional_server_is_left_out_until_it_is_back(rig, caplog):
    rig.reply({"initialize": None})
    session = rig.session([rig.server(optional=True, include=["data"])], "Sorry.", call("data"))
    assert (await session.run("Go")).output == "Sorry."
    assert (list(rig.model.last.tools), rig.alive) == ([], [])
    assert "without its tools" in caplog.text
    rig.reply({})
    await session.run("Again")
    assert rig.called == ["data"]


async def test_sessions_inside_a_block_share_one_connection(rig):
    async with rig.server() as server:
        await asyncio.gather(*(rig.session([server], call("data")).run("Go") for _ in range(3)))
        await rig.session([server], call("data")).run("Go")
        assert len(rig.alive) == 1
    assert (len(rig.log("started")), rig.called, rig.alive) == (1, ["data"] * 4, [])
    await rig.session([server], call("data")).run("Go")
    assert (len(rig.log("started")), rig.alive) == (2, [])


async def test_a_kept_connection_is_listed_anew_and_replaced_if_it_died(rig):
    async with rig.server() as server:
        assert "data" in await names_of(server)
        rig.reply({"tools/list": page("new")})
        assert await names_of(server) == ["new"]
        os.kill(*rig.alive, signal.SIGKILL)
        session = rig.session([server], call("new"))
        await session.run("Go")
    assert await outcomes(session) == ["ok"]


async def test_keep_alive_ends_when_the_server_is_idle(rig):
    server = rig.server(keep_alive=0.2)
    await names_of(server)
    async with server.connect():
        await asyncio.sleep(0.3)
        assert len(rig.alive) == len(rig.log("started")) == 1
    await until(lambda: not rig.alive)


def test_a_kept_connection_ends_with_its_event_loop(rig):
    server = rig.server(keep_alive=float("inf"))
    for _ in range(2):
        asyncio.run(rig.session([server], call("data")).run("Go"))
        assert not rig.alive
    assert rig.called == ["data", "data"]


@pytest.mark.parametrize("keep_alive", [0, 600])
async def test_connecting_can_be_cancelled_at_any_point(rig, keep_alive, monkeypatch):
    started, open_process = [], stdio.subprocess.Popen

    def noting(*arguments, **options):
        started.append(open_process(*arguments, **options))
        return started[-1]

    monkeypatch.setattr(stdio.subprocess, "Popen", noting)
    rig.reply({"initialize": "silence"})
    server, tasks = rig.server(keep_alive=keep_alive), asyncio.all_tasks()
    for steps in [*range(12), None]:
        connecting = asyncio.create_task(names_of(server))
        for _ in range(steps or 0):
            await asyncio.sleep(0)
        if steps is None:
            await until(lambda: "initialize" in rig.methods)
        connecting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await connecting
        assert not any(exists(process.pid) for process in started)
    assert started
    assert asyncio.all_tasks() == tasks


async def test_a_server_that_will_not_exit_is_killed_even_after_a_second_cancel(rig, monkeypatch):
    monkeypatch.setattr(stdio, "EXIT_SECONDS", 0.1)
    note = json.dumps({"started": True})[:-1] + ", \"pid\": '$$'}"
    script = f"trap '' TERM; echo '{note}' >> log; exec sleep 600"
    connecting = asyncio.create_task(names_of(MCPServer("sh", ["-c", script], cwd=rig.folder)))
    await until(lambda: rig.alive)
    while not connecting.done():
        connecting.cancel()
        await asyncio.sleep(0)
    await until(lambda: not rig.alive)
