"""A real MCP server: `python mcp_server.py FOLDER [stdio | http | json | legacy]`.

It notes each start and each call in FOLDER/log. Over HTTP it listens on the port in FOLDER/port, or writes one there.
While FOLDER/status exists, it answers each call with that HTTP status, as a gateway would.
"""

import asyncio
import json
import os
import random
import signal
import socket
import sys
from pathlib import Path

FOLDER, MODE = Path(sys.argv[1]), [*sys.argv, "stdio"][2]
KEY = "outlast/idempotency-key"
ORDER = {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]}
SCHEMAS = {"refund": ORDER, "remote": {"type": "object", "properties": {"x": {"$ref": os.environ.get("REF", "#")}}}}
NAMES = ["refund", "remote", "die", "die_once", "hang", "fail", "refuse", "picture", "data", "ask", "env"]
NAMES += ["a.b", "a_b", "files/read", "x" * 70]


def note(**entry):
    with open(FOLDER / "log", "a") as log:
        log.write(json.dumps(entry | {"pid": os.getpid()}) + "\n")


def legacy():
    """Speaks only the protocol of 2025, with its handshake."""
    greeting = {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": {"name": "old", "version": "1"}}
    results = {
        "initialize": greeting,
        "tools/list": {"tools": [{"name": "refund", "inputSchema": ORDER}]},
        "tools/call": {"content": [{"type": "text", "text": "old"}]},
    }
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            result = results.get(request["method"])
            reply = {"result": result} if result else {"error": {"code": -32601, "message": "Method not found"}}
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)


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
        tools = [
            types.Tool(
                name=name,
                input_schema=SCHEMAS.get(name, {"type": "object"}),
                annotations=types.ToolAnnotations(idempotent_hint=name == "die_once"),
            )
            for name in NAMES[start : start + 4]
        ]
        return types.ListToolsResult(tools=tools, next_cursor=str(start + 4) if start + 4 < len(NAMES) else None)

    async def call_tool(_, params):
        name, first = params.name, f'"{params.name}"' not in (FOLDER / "log").read_text()
        note(tool=name, arguments=params.arguments, key=params.meta[KEY])
        if name == "die" or (name == "die_once" and first):
            os.kill(os.getpid(), signal.SIGKILL)
        if name == "hang":
            await asyncio.sleep(600)
        if name == "refuse":
            raise MCPError(types.INVALID_PARAMS, "No such account")
        if name == "ask":
            return types.InputRequiredResult(request_state="again")
        if name == "data":
            return types.CallToolResult(content=[], structured_content={"n": 1})
        content = [types.TextContent(text=os.environ.get("GREETING", "") if name == "env" else f"did {name}")]
        if name == "picture":
            content += [types.ImageContent(data="cG5n", mime_type=kind) for kind in ("image/png", "image/bmp")]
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
        if headers.get(b"mcp-method") == b"tools/call" and status.exists():
            return await Response(status_code=int(status.read_text()))(scope, receive, send)
        return await inner(scope, receive, send)

    port = FOLDER / "port"
    listener = socket.create_server(("127.0.0.1", int(port.read_text()) if port.exists() else 0))
    port.write_text(str(listener.getsockname()[1]))
    print("listening", flush=True)
    await uvicorn.Server(uvicorn.Config(app, log_level="critical")).serve([listener])


note(started=True)
legacy() if MODE == "legacy" else asyncio.run(modern())
