"""Made-up journals, and other helpers of the store contract's tests."""

import asyncio
import inspect
import itertools
import json
import os
import signal
import traceback
from contextlib import aclosing, contextmanager
from datetime import UTC, datetime
from types import SimpleNamespace

from outlast.errors import SessionBusy
from outlast.journal import SessionQuery
from outlast.journal.ready import watch_ready

SECRET = "secret-text"
NOON = "2030-01-01T12:00:00+02:00"
FILLER = b'{"type": "note", "text": "%b"}\n' % (b"x" * 10_000)


def line(type="note", **fields):
    return json.dumps({"type": type, "ts": "2026-01-01T00:00:00Z", **fields}).encode() + b"\n"


def head(session_id="s", **fields):
    return line("session_start", seq=1, format=1, id=session_id, agent="a", **fields)


def rest(reason="completed", **fields):
    return line("in_flight_end", reason=reason, **fields)


async def pieces(*each):
    for piece in each:
        yield piece


async def read_all(store, session_id="s"):
    data = b""
    while more := await store.read(session_id, len(data)):
        assert more.endswith(b"\n")
        data += more
    return data


async def plant_tree(store):
    """Session "s" with a child, a grandchild, mail, a blob and snapshots, all of which hold `SECRET`."""
    for session_id, parent, child in ("s", None, "c"), ("c", "s", "g"), ("g", "c", "never-made"):
        first = head(session_id, parent=parent, root=parent and "s")
        lines = first, line(text=SECRET), line("child_prepared", agent_id=child), rest(detail=SECRET)
        await store.create(session_id, pieces(*lines))
        await store.save_snapshot("s", session_id, SECRET.encode())
    await store.post("s", line(text=SECRET)[:-1], claim=SECRET)
    await store.put_blob("s", SECRET.encode())


async def eventually(probe):
    """The first true answer of a function, sync or async."""
    async with asyncio.timeout(60):
        while True:
            answer = probe()
            if answer := await answer if inspect.isawaitable(answer) else answer:
                return answer
            await asyncio.sleep(0.01)


async def try_acquire(store, root_id="s"):
    try:
        return await store.acquire(root_id)
    except SessionBusy:
        return None


async def write(store, session_id, lines):
    writer = await store.acquire(session_id)
    log = await writer.open(session_id, len(await read_all(store, session_id)))
    await log.append(lines)
    await log.close()
    await writer.release()


async def summaries(store, **filters):
    return (await store.sessions(SessionQuery(**{"order": "id", **filters}))).sessions


async def listed(store, **filters):
    return [summary.id for summary in await summaries(store, **filters)]


async def ready(store, now=None, agent=None):
    async with aclosing(watch_ready(store, agent, lambda: now or datetime.now(UTC))) as watch:
        return sorted(summary.id for summary in await anext(watch))


@contextmanager
def forked(work):
    """A process that runs `work(report, until_the_end)`, which gets two descriptors. It is killed as the block ends.

    The block begins once the process has written a line, its `id`, to `report`.
    """
    (reports, report), (until_the_end, end) = os.pipe(), os.pipe()
    if not (pid := os.fork()):
        try:
            os.close(end)
            asyncio.run(work(report, until_the_end))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(report)
    os.close(until_the_end)

    def kill():
        os.kill(pid, signal.SIGKILL)

    try:
        with open(reports, encoding="utf-8") as lines:
            process_id = lines.readline().strip()
            assert process_id, "the forked process failed"
            yield SimpleNamespace(id=process_id, reports=lines, kill=kill)
    finally:
        kill()
        os.waitpid(pid, 0)
        os.close(end)


def forked_writer(open_store, mode):
    """A process that holds session "s" by the time the block begins, and then does as `mode` says.

    "append" goes on appending, and reports the number of each line. "pause" waits, and "fork" waits with a child.
    """
    return forked(lambda *pipes: _hold(open_store(), mode, *pipes))


async def _hold(store, mode, report, until_the_end):
    writer = await store.acquire("s")
    log = await writer.open("s", 0)
    await log.append(head())
    process_id = await store.process_id()
    if mode != "fork" or not os.fork():
        os.write(report, f"{process_id}\n".encode())
    if mode != "append":
        os.read(until_the_end, 1)
        os._exit(0)
    for number in itertools.count():
        await log.append(line(n=number))
        os.write(report, b"%d\n" % number)
