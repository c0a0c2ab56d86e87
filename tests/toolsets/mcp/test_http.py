"""Sessions that end and streams that break, through the toolset and through the proxy."""

import asyncio
import json
import queue
import subprocess
import sys
import threading
import uuid
from contextlib import asynccontextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from outlast import Agent
from outlast.mcp import MCPServer
from tests.support import forks
from tests.support.agents import Watched, call
from tests.support.mcp_rig import outcomes

REFUNDED = {"content": [{"type": "text", "text": "Refunded."}]}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=None, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body.encode() if isinstance(body, str) else json.dumps(body).encode() if body else b"")

    def stream(self, events, **headers):
        self.answer(200, events, content_type="text/event-stream", **headers)

    def refuse(self, status, id=None, message="No valid session"):
        self.answer(status, {"id": id, "error": {"code": -32602, "message": message}})

    def do_GET(self):
        if last := self.headers["last-event-id"]:
            self.server.resumed_from.append(last)
            return self.server.on_resume(self)
        self.answer(405)

    def do_DELETE(self):
        self.server.sessions.discard(self.headers["mcp-session-id"])
        self.answer(200)

    def do_POST(self):
        shop, message = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        if "method" not in message:
            shop.replies.put(message)
            return self.answer(202)
        method, id, session = message["method"], message.get("id"), self.headers["mcp-session-id"]
        if self.path == "/old":
            return self.answer(307, location=shop.moved_to)
        if method == "initialize" and not session and shop.is_open:
            shop.greetings.append(message["params"])
            result = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
            return self.answer(200, {"id": id, "result": result}, mcp_session_id=uuid.uuid4().hex)
        if method == "notifications/initialized":
            shop.sessions.add(session)
        if session not in shop.sessions or self.headers["mcp-protocol-version"] != "2025-11-25":
            return shop.on_unknown_session(self, id)
        if method == "tools/call":
            shop.refunded.append(message["params"]["arguments"]["order"])
            shop.last_id = id
            return shop.on_call(self, id)
        result = {"tools": [{"name": "refund"}], "nextCursor": shop.cursor()} if method == "tools/list" else {}
        self.answer(202) if id is None else self.answer(200, {"id": id, "result": result})


class Shop(ThreadingHTTPServer):
    """Keeps its sessions in memory. Tests replace its methods."""

    request_queue_size = 50

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.is_open = f"http://127.0.0.1:{self.server_port}/mcp", True
        self.sessions, self.greetings, self.refunded, self.resumed_from = set(), [], [], []
        self.replies = queue.Queue()

    def cursor(self):
        return None

    def on_call(self, http, id):
        http.answer(200, {"id": id, "result": REFUNDED})

    def on_unknown_session(self, http, id):
        http.refuse(404)


@pytest.fixture
def shop():
    with Shop() as shop:
        threading.Thread(target=shop.serve_forever, args=(0.01,), daemon=True).start()
        yield shop
        shop.shutdown()


@asynccontextmanager
async def toolset(url, store):
    async def refund(*orders):
        model = Watched([call("refund", f"c{order}", order=order) for order in orders], "Done.")
        session = Agent(model, tools=[server]).session(store=store)
        await session.run("Go")
        return await outcomes(session)

    async with MCPServer(url=url) as server:
        async with server.connect() as tools:
            assert [tool.name for tool in tools] == ["refund"]
        # A turn lists the tools first. Without that, it is the call that meets each fault.
        server.connect = lambda: listed(tools)
        yield refund


@asynccontextmanager
async def listed(tools):
    yield tools


@asynccontextmanager
async def proxy(url, store):
    def ask(method, *each):
        for id, params in enumerate(each):
            print(json.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": params}), file=process.stdin)
        process.stdin.flush()
        return [json.loads(process.stdout.readline()) for _ in each]

    async def refund(*orders):
        calls = [{"name": "refund", "arguments": {"order": order}, "_meta": {"threadId": order}} for order in orders]
        return [
            each.get("error") or outcome(each["result"]) for each in await asyncio.to_thread(ask, "tools/call", *calls)
        ]

    def outcome(result):
        return "ok" if result == REFUNDED else "unknown" if "[unknown]" in str(result) else "error"

    command = [str(Path(sys.executable).with_name("outlast")), "mcp-proxy", "--store", str(store), "--url", url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with forks.Popen(command, preload=["mcp.server"], **pipes) as process:
        try:
            ask("initialize", {"protocolVersion": "2025-11-25", "capabilities": {}})
            print(json.dumps({"jsonrpc": "2.0", "method": "notifications/initialized"}), file=process.stdin)
            assert ask("tools/list", {})[0]["result"] == {"tools": [{"name": "refund"}]}
            yield refund
        finally:
            process.stdin.close()


@pytest.fixture(params=[toolset, proxy])
def connect(request, shop, tmp_path):
    return lambda: request.param(shop.url, tmp_path / "store")


async def test_calls_that_meet_a_restart_share_one_new_session_and_run_once(shop, connect):
    refusals = [
        lambda http, id: http.refuse(404),
        lambda http, id: http.refuse(400),
        lambda http, id: http.refuse(400, id),
        lambda http, id: http.answer(400, "Bad Request"),
    ]
    async with connect() as refund:
        for number, shop.on_unknown_session in enumerate(refusals):
            shop.sessions.clear()
            assert await refund(f"{number}a", f"{number}b") == ["ok", "ok"]
    assert sorted(shop.refunded) == [f"{number}{letter}" for number in range(4) for letter in "ab"]
    assert shop.greetings == [shop.greetings[0]] * 5
    assert not shop.sessions


async def test_a_new_session_that_is_refused_is_no_doubt_and_is_tried_again(shop, connect):
    async with connect() as refund:
        shop.sessions, shop.is_open = set(), False
        assert await refund("1") == ["error"]
        shop.is_open = True
        assert await refund("2") == ["ok"]
    assert shop.refunded == ["2"]


FAILURES = {
    "an error that names a session": lambda http, id: http.refuse(400, id, "The checkout session is gone"),
    "an error, then a restart": lambda http, id: (http.server.sessions.clear(), http.refuse(400, id, "Bad amount")),
    "a JSON-RPC error": lambda http, id: http.refuse(200, id),
    "a gateway's error": lambda http, id: (http.server.sessions.clear(), http.refuse(502)),
    "a redirect to a receipt": lambda http, id: http.answer(302, location="/receipt"),
    "a stream with no ids": lambda http, id: http.stream(": working\n\n"),
    "a restart in mid-stream": lambda http, id: (http.server.sessions.clear(), http.stream("id: 1\nretry: 1\n\n")),
}


@pytest.mark.parametrize("failure", FAILURES)
async def test_a_call_that_may_have_run_is_unknown_and_is_not_sent_again(shop, connect, failure):
    shop.on_call, shop.on_resume = FAILURES[failure], lambda http: http.refuse(404)
    async with connect() as refund:
        assert await refund("1") == ["unknown"]
    assert shop.refunded == ["1"]


async def test_a_stream_is_resumed_whether_it_is_closed_or_broken(shop, connect):
    resumptions = iter(
        [
            lambda http: http.stream('id: 2\ndata:\n\nid: 3\ndata: {"cut', content_length="999"),
            lambda http: http.answer(503),
            *[lambda http: http.stream(": not yet\n\n")] * 4,
            lambda http: http.stream(f"id: 3\ndata: {json.dumps({'id': shop.last_id, 'result': REFUNDED})}\n\n"),
        ]
    )
    shop.on_call = lambda http, id: http.stream("id: 1\nretry: 1\ndata:\n\n")
    shop.on_resume = lambda http: next(resumptions)(http)
    async with connect() as refund:
        assert await refund("1") == ["ok"]
    assert (shop.refunded, shop.resumed_from) == (["1"], ["1", *"2" * 6])


@pytest.mark.parametrize("cursor", [lambda: "1", lambda: uuid.uuid4().hex], ids=["the same", "new each time"])
async def test_a_cursor_that_never_advances_gives_each_tool_once(shop, connect, cursor):
    shop.cursor = cursor
    async with connect() as refund:
        assert await refund("1") == ["ok"]


async def test_a_redirect_is_followed_only_within_the_origin(shop, connect):
    shop.url, shop.moved_to = shop.url.replace("/mcp", "/old"), "/mcp"
    async with connect() as refund:
        assert await refund("1") == ["ok"]
        shop.moved_to = f"http://localhost:{shop.server_port}/mcp"
        assert await refund("2") == ["error"]
    assert shop.refunded == ["1"]


async def test_the_toolset_answers_a_ping_and_refuses_other_requests(shop, tmp_path):
    def ask_first(http, id):
        http.stream('data: {"id": 1, "method": "ping"}\n\ndata: {"id": 2, "method": "roots/list"}\n\n')
        replies.extend(shop.replies.get(timeout=60) for _ in range(2))
        http.wfile.write(f"data: {json.dumps({'id': id, 'result': REFUNDED})}\n\n".encode())

    shop.on_call, replies = ask_first, []
    async with toolset(shop.url, tmp_path) as refund:
        assert await refund("1") == ["ok"]
    assert (replies[0]["result"], replies[1]["error"]["code"]) == ({}, -32601)


async def test_the_proxy_passes_on_a_request_to_visit_a_url(shop, tmp_path):
    error = {"code": -32042, "message": "Sign in first."}
    shop.on_call = lambda http, id: http.answer(200, {"id": id, "error": error})
    async with proxy(shop.url, tmp_path) as refund:
        assert await refund("1") == [error]
