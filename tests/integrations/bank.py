"""A real MCP server over HTTP, behind a gateway that fails once, at the first call of a tool."""

import asyncio
import socket
from contextlib import asynccontextmanager, suppress

import uvicorn
from mcp.server.mcpserver import MCPServer

FAULTS = ["request-lost", "server-stalls", "reply-lost", "reply-cut-short", "gateway-error"]
BAD_GATEWAY = b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class Bank:
    def __init__(self, fault):
        self.fault, self.paid, self.requests = fault, [], 0
        self.closing, self.relays = asyncio.Event(), set()

    async def refund(self, order: str) -> str:
        self.paid.append(order)
        if len(self.paid) == 1 and self.fault == "server-stalls":
            await self.closing.wait()
        if len(self.paid) == 1 and self.fault == "declines":
            raise ValueError("Declined.")
        return "Refunded."

    @asynccontextmanager
    async def serving(self):
        mcp = MCPServer("bank", log_level="CRITICAL")
        mcp.add_tool(self.refund)
        server = uvicorn.Server(uvicorn.Config(mcp.streamable_http_app(json_response=True), log_config=None))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.address = listener.getsockname()
            serving = asyncio.create_task(server.serve([listener]))
            async with await asyncio.start_server(self.relay, "127.0.0.1", 0) as gateway:
                self.url = f"http://127.0.0.1:{gateway.sockets[0].getsockname()[1]}/mcp"
                try:
                    yield self
                finally:
                    self.closing.set()
                    server.should_exit = True
                    await asyncio.gather(serving, *self.relays)

    async def relay(self, from_client, to_client):
        self.relays.add(asyncio.current_task())
        from_server, to_server = await asyncio.open_connection(*self.address)
        fault = None

        async def requests():
            nonlocal fault
            while data := await from_client.read(65536):
                if b'"tools/call"' in data:
                    self.requests += 1
                    fault = self.fault if self.requests == 1 else None
                if fault == "request-lost":
                    return
                to_server.write(data)

        async def replies():
            while data := await from_server.read(65536):
                if fault in (broken := {"reply-lost": b"", "reply-cut-short": data[:-5], "gateway-error": BAD_GATEWAY}):
                    return to_client.write(broken[fault])
                to_client.write(data)

        tasks = [asyncio.create_task(each) for each in (requests(), replies(), self.closing.wait())]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for writer in (to_client, to_server):
            writer.close()
            with suppress(ConnectionError):
                await writer.wait_closed()
