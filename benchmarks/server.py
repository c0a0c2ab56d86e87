"""The server beside the library, and its views at scale: python benchmarks/server.py [SESSIONS [STEPS [SCALE]]]

Steps: SESSIONS (200) sessions of STEPS (50) tool calls each run at once, on a scripted model and a file store. First
the library runs them, then `outlast serve` does, each with a listener in this process. Each rate is the best of three.

Scale: the time to the first answer, with SCALE (10,000) sessions in the store, one of which has SCALE events.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from outlast import Agent, ToolCall
from outlast.testing import ScriptedModel


async def step(number: int) -> str:
    """Do nothing."""
    return "done"


def scripted(steps):
    return Agent(ScriptedModel([*([ToolCall("c", "step", {"number": n})] for n in range(steps)), "ok"]), tools=[step])


agent = scripted(int(os.environ.get("STEPS", 0)))


@contextmanager
def serving(store, steps, sessions):
    command = [Path(sys.executable).with_name("outlast"), "serve", "-A", f"{__file__}:agent", "--store", store]
    command += ["--port", "0", "--turns", str(sessions)]
    environment = {**os.environ, "OUTLAST_TOKEN": "token", "STEPS": str(steps)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield int(process.stdout.readline().rpartition(":")[2].strip("/\n"))
        finally:
            process.terminate()


async def ask(port, request, until, body=""):
    """Read the answer as far as `until`. A bare socket leaves the processor to the server."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**28)
    headers = f"Host: x\r\nAuthorization: Bearer token\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    writer.write(f"{request} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
    assert (status := await reader.readline()).startswith(b"HTTP/1.1 20"), status
    answer = await reader.readuntil(until)
    writer.close()
    return answer


async def through_server(port, id, steps):
    await ask(port, f"POST /sessions/{id}/messages", b"}", '{"text": "go"}')
    heard = await ask(port, f"GET /sessions/{id}/events", b"event: turn_end")
    assert heard.count(b"event: call_result") == steps


async def seconds(*work):
    start = time.perf_counter()
    await asyncio.gather(*work)
    return time.perf_counter() - start


async def compare_steps(folder, sessions, steps):
    local, library, server = scripted(steps), [], []
    with serving(f"{folder}/server", steps, sessions) as port:
        for round in range(3):
            ids = [f"s{round}-{number}" for number in range(sessions)]
            library.append(await seconds(*(local.run("go", session=id, store=f"{folder}/library") for id in ids)))
            server.append(await seconds(*(through_server(port, id, steps) for id in ids)))
    print(f"{sessions} sessions of {steps} steps")
    print(f"  library {sessions * steps / min(library):8,.0f} steps/s")
    print(f"  server  {sessions * steps / min(server):8,.0f} steps/s")
    print(f"  ratio   {min(library) / min(server):8.2f}")


async def time_views(store, scale):
    await scripted(scale // 3).run("go", session="long", store=store)
    await scripted(1).run("go", session="short", store=store)
    journal = Path(store, "short.jsonl").read_text()
    for number in range(scale):
        Path(store, f"s{number}.jsonl").write_text(journal.replace('"short"', f'"s{number}"'))
    print(f"{scale:,} sessions, and a timeline of {scale:,} events")
    with serving(store, 0, 1) as port:
        for name, path, until in [
            ("a page of sessions", "/sessions", b'"next"'),
            ("a state that none is in", "/sessions?state=crashed", b'"next"'),
            ("the long session", "/sessions/long", b'"pending"'),
            ("its whole event stream", "/sessions/long/events", b"event: turn_end"),
            ("page: attention", "/view/", b"}\n"),
            ("page: sessions", "/view/sessions", b"}\n"),
            ("page: timeline", "/view/sessions/long", b"}\n"),
        ]:
            times = sorted([await seconds(ask(port, f"GET {path}", until)) for _ in range(5)])
            print(f"  {name:24} median {times[2]:6.3f} s, worst {times[-1]:6.3f} s")


async def main(sessions=200, steps=50, scale=10_000):
    with tempfile.TemporaryDirectory() as folder:
        await compare_steps(folder, sessions, steps)
        await time_views(f"{folder}/scale", scale)


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
