"""A real MCP server: `python mcp_server.py FOLDER MODE`.

The modes `stdio`, `http` and `json` use the SDK. `legacy`, `legacy-json` and `legacy-sse` speak the protocol of 2025
without it, so they start at once and can misbehave: FOLDER/replies maps a method, or a method and a cursor or tool, to
the raw JSON of its result.

It notes each start and each call in FOLDER/log. Over HTTP it listens on the port in FOLDER/port, or writes one there.
While FOLDER/status exists, the SDK's server answers each call with that HTTP status, as a gateway would.
"""

import base64
import gzip
import json
import os
import random
import signal
import socket
import sys
from pathlib import Path

FOLDER, MODE = Path(sys.argv[1]), [*sys.argv, "stdio"][2]
KEY = "outlast/idempotency-key"
ORDER = {"type": "object", "properties": {"order": {"type": "string", "x-mcp-header": "Order"}}, "required": ["order"]}
SCHEMAS = {"refund": ORDER, "remote": {"type": "object", "properties": {"x": {"$ref": os.environ.get("REF", "#")}}}}
NAMES = ["refund", "remote", "die", "die_once", "hang", "fail", "refuse", "picture", "data", "ask", "env"]
PNG = b"\x89PNG\r\n\x1a\n"
NAMES += ["a.b", "a_b", "files/read", "x" * 70]


def note(**entry):
    with open(FOLDER / "log", "a") as log:
        log.write(json.dumps(entry | {"pid": os.getpid()}) + "\n")


def note_call(name, arguments, meta):
    first = f'"tool": "{name}"' not in (FOLDER / "log").read_text()
    note(tool=name, arguments=arguments, key=meta[KEY])
    if name == "die" or (name == "die_once" and first):
        os.kill(os.getpid(), signal.SIGKILL)


def listed(name):
    hints = {"idempotentHint": name == "die_once", "readOnlyHint": name == "hang"}
    return {"name": name, "inputSchema": SCHEMAS.get(name, {"type": "object"}), "annotations": hints}


def text_of(name):
    return os.environ.get("GREETING", "") if name == "env" else f"did {name}"


def legacy_reply(request):
    """The bytes of the answer, or None for silence."""
    method, params = request["method"], request.get("params") or {}
    name = params.get("name", params.get("cursor"))
    note(method=method)
    if method == "tools/call":
        note_call(name, params.get("arguments"), params["_meta"])
    usual = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": {"name": "", "version": ""}},
        "tools/list": {"tools": list(map(listed, NAMES))},
        "tools/call": {"content": [{"type": "text", "text": text_of(name)}], "isError": name == "fail"},
    }
    replies = {key: json.dumps(result) for key, result in usual.items()} | {"tools/call hang": "silence"}
    if (FOLDER / "replies").exists():
        replies |= json.loads((FOLDER / "replies").read_text())
    result = replies.get(f"{method} {name}", replies.get(method))
    if "id" not in request or result == "silence":
        return None
    body = f'"result":{result}' if result else '"error":{"code":-32601,"message":"Method not found"}'
    return f'{{"jsonrpc":"2.0","id":{json.dumps(request["id"])},{body}}}'.encode(errors="surrogateescape")


def legacy():
    print("Starting up...", flush=True)
    for request in map(json.loads, sys.stdin):
        if reply := legacy_reply(request):
            sys.stdout.buffer.write(reply + b"\r\n")
            sys.stdout.flush()


def legacy_http():
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            reply = legacy_reply(request)
            if "id" in request and not reply:
                self.rfile.read()
                return
            self.send_response(200 if reply else 202)
            self.send_header("content-type", "text/event-stream" if MODE == "legacy-sse" else "text/plain")
            self.send_header("content-encoding", "gzip")
            self.end_headers()
            if reply:
                self.wfile.write(gzip.compress(b"data: %s\r\n\r\n" % reply if MODE == "legacy-sse" else reply))

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    (FOLDER / "port").write_text(str(server.server_port))
    print("listening", flush=True)
    server.serve_forever()


async def modern():
    import mcp_types as types
    import uvicorn
    from mcp import MCPError
    from mcp.server import Server
    from mcp.server.stdio import stdio_server
    from starlette.responses import Response

    random.shuffle(NAMES)

    async def list_tools(_, params):
        start = int((params and params.cursor) or 0)
        tools = [types.Tool.model_validate(listed(name)) for name in NAMES[start : start + 4]]
        return types.ListToolsResult(tools=tools, next_cursor=str(start + 4) if start + 4 < len(NAMES) else None)

    async def call_tool(_, params):
        name = params.name
        note_call(name, params.arguments, params.meta)
        if name == "hang":
            await asyncio.sleep(600)
        if name == "refuse":
            raise MCPError(types.INVALID_PARAMS, "No such account")
        if name == "ask":
            return types.InputRequiredResult(request_state="again")
        if name == "data":
            return types.CallToolResult(content=[], structured_content={"n": 1})
        content = [types.TextContent(text=text_of(name))]
        if name == "picture":
            content += [
                types.ImageContent(data=base64.b64encode(data).decode(), mime_type="image/bmp")
                for data in (PNG, b"BM\0")
            ]
        return types.CallToolResult(content=content, is_error=name == "fail")

    server = Server("test", on_list_tools=list_tools, on_call_tool=call_tool)
    if MODE == "stdio":
        async with stdio_server() as streams:
            return await server.run(*streams, server.create_initialization_options())
    inner = server.streamable_http_app(json_response=MODE == "json")

    async def app(scope, receive, send):
        headers, status = dict(scope.get("headers", ())), FOLDER / "status"
        if scope["type"] == "http" and headers.get(b"authorization") != b"Bearer s3cret":
            return await Response(status_code=401)(scope, receive, send)
        if headers.get(b"mcp-name") == b"refund" and b"mcp-param-order" not in headers:
            return await Response(status_code=400)(scope, receive, send)
        if headers.get(b"mcp-method") == b"tools/call" and status.exists():
            return await Response(status_code=int(status.read_text()))(scope, receive, send)
        return await inner(scope, receive, send)

    port = FOLDER / "port"
    listener = socket.create_server(("127.0.0.1", int(port.read_text()) if port.exists() else 0))
    port.write_text(str(listener.getsockname()[1]))
    print("listening", flush=True)
    await uvicorn.Server(uvicorn.Config(app, log_level="critical")).serve([listener])


note(started=True)
if MODE.startswith("legacy"):
    legacy() if MODE == "legacy" else legacy_http()
else:
    import asyncio

    asyncio.run(modern())
