"""What a session's past costs its readers: python benchmarks/first_screens.py [STEPS...]

The sessions are those of long_lives.py. Each figure is milliseconds of CPU for a reader that has not seen the session
before, the best of three. That of a chat message includes its turn of ten steps. Only the file store is measured.
"""

import asyncio
import contextlib
import io
import sys
import tempfile
import time
import uuid

import httpx2
from long_lives import STEPS_IN_A_TURN, UnsyncedDisk, agent

from outlast import Session
from outlast.cli.reading import show
from outlast.journal import FileStore
from outlast.server import create_app


async def timed(work):
    began = time.process_time()
    await work
    return 1000 * (time.process_time() - began)


async def shown(folder):
    with contextlib.redirect_stdout(io.StringIO()):
        return await timed(asyncio.to_thread(show, "s", store=folder))


async def served(folder, path, body=None):
    app = create_app(agent() if body else None, store=folder, token="t")
    transport = httpx2.ASGITransport(app)
    async with httpx2.AsyncClient(transport=transport, headers={"Authorization": "Bearer t"}) as client:

        async def get(path):
            (await client.get(f"http://127.0.0.1{path}")).raise_for_status()

        await get("/chat/none")  # An app's first request prepares its routes.
        if not body:
            return await timed(get(path))

        async def post():
            assert '"finishReason":"stop"' in (await client.post(f"http://127.0.0.1{path}", json=body)).text

        async with app.lifespan(app):
            return await timed(post())


def new_message():
    message = {"id": uuid.uuid4().hex, "role": "user", "parts": [{"type": "text", "text": "Go on."}]}
    return {"id": "s", "messages": [message]}


READERS = {
    "show": shown,
    "checkpoints": lambda folder: timed(Session("s", store=folder).checkpoints()),
    "chat history": lambda folder: served(folder, "/chat/s?turns=20"),
    "chat stream": lambda folder: served(folder, "/chat/s/stream"),
    "session": lambda folder: served(folder, "/sessions/s"),
    "chat message": lambda folder: served(folder, "/chat", new_message()),
    "page": lambda folder: served(folder, "/view/sessions/s"),
}


async def main(folder, lengths):
    session, done = agent().session("s", store=FileStore(folder, UnsyncedDisk())), 0
    for steps in lengths:
        while done < steps // STEPS_IN_A_TURN:
            await session.run("Go on.", f"request-{(done := done + 1)}")
        figures = [f"{name} {min([await read(folder) for _ in range(3)]):.1f}" for name, read in READERS.items()]
        print(f"after {steps:,} steps: {', '.join(figures)}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(folder, sorted(map(int, sys.argv[1:])) or [1000, 100_000]))
