"""The floor: no runtime, only two synced appends a step, each through `asyncio.to_thread`."""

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

    async def send(session, text):
        descriptor, result = os.open(f"{path}/{session}", os.O_WRONLY | os.O_APPEND | os.O_CREAT), None
        while i := next_step(result):
            await asyncio.to_thread(append, descriptor, b'{"name":"noop","arguments":{"i":%d}}\n' % i)
            result = await noop(i)
            await asyncio.to_thread(append, descriptor, result.encode() + b"\n")
        os.close(descriptor)
        return "done"

    yield SimpleNamespace(send=send)
