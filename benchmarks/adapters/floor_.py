"""The floor: no runtime, only two synced appends a step, made in the cheapest known way.

That is on the event loop itself for one session. Many sessions use threads, so that their syncs overlap.
"""

import asyncio
import fcntl
import os
import sys
from contextlib import asynccontextmanager
from types import SimpleNamespace

from workload import next_step, noop


def append(descriptor, line):
    os.write(descriptor, line)
    if sys.platform == "darwin":
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fdatasync(descriptor)


@asynccontextmanager
async def connect(path, url, variant, crash=False):
    os.mkdir(path)
    sessions = set()

    async def synced(descriptor, line):
        if len(sessions) > 1:
            await asyncio.to_thread(append, descriptor, line)
        else:
            append(descriptor, line)

    async def send(session, text):
        descriptor, result = os.open(f"{path}/{session}", os.O_WRONLY | os.O_APPEND | os.O_CREAT), None
        sessions.add(session)
        await asyncio.sleep(0)  # So that sessions which start together see each other.
        while i := next_step(result):
            await synced(descriptor, b'{"name":"noop","arguments":{"i":%d}}\n' % i)
            result = await noop(i)
            await synced(descriptor, result.encode() + b"\n")
        sessions.remove(session)
        os.close(descriptor)
        return "done"

    yield SimpleNamespace(send=send)
