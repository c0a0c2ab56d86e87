"""What the page costs its server on a large store: python benchmarks/page.py [SESSIONS [EVENTS [WAITING]]]"""

import asyncio
import sys
import tempfile
import time
from pathlib import Path

import httpx2
from server import scripted

from outlast import Agent, ToolCall, tool
from outlast.server import create_app
from outlast.testing import ScriptedModel


@tool(approval=True)
def refund(order: str) -> str:
    """Refund an order."""
    return "Refunded."


def copy(store, id, count):
    journal = Path(store, f"{id}.jsonl").read_text()
    for number in range(count):
        Path(store, f"{id}{number}.jsonl").write_text(journal.replace(f'"{id}"', f'"{id}{number}"'))


async def main(sessions=100_000, events=10_000, waiting=500):
    with tempfile.TemporaryDirectory() as store:
        await scripted(events // 3).run("go", session="long", store=store)
        await scripted(1).run("go", session="short", store=store)
        asking = Agent(ScriptedModel([ToolCall("c", "refund", {"order": "7"})]), tools=[refund])
        await asking.run("go", session="asks", store=store)
        copy(store, "short", sessions - waiting)
        copy(store, "asks", waiting)
        transport = httpx2.ASGITransport(create_app(store=store, token="t"))
        async with httpx2.AsyncClient(transport=transport, headers={"Authorization": "Bearer t"}) as client:
            for view in ("sessions", "sessions?q=t9999", "", "?q=asks49", "sessions/long", "sessions/long?q=nowhere"):
                times = []
                for _ in range(11):
                    began = time.process_time()
                    (await client.get(f"http://127.0.0.1/view/{view}")).raise_for_status()
                    times.append((time.process_time() - began) * 1000)
                print(f"#/{view:26} CPU: first {times[0]:6.0f} ms, then a median of {sorted(times[1:])[5]:4.0f} ms")


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
