"""For tests that use a `Store` directly. Run as a module, it is a writer for them to kill."""

import asyncio
import inspect
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from outlast.errors import SessionBusy
from tests.support import forks

SECRET = "secret-text"


def open_store(where):
    if where.startswith("postgresql://"):
        from outlast.journal.postgres import PostgresStore

        return PostgresStore(where)
    from outlast.journal.files import FileStore

    return FileStore(Path(where))


class ReleasedStore:
    """A user's store, which has no optional ability."""

    def __init__(self, store):
        self._store = store
        for name in "locate", "read", "wait", "create", "acquire", "post", "inbox", "summary", "summaries":
            setattr(self, name, getattr(store, name))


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


def holds_text(where, text):
    """Whether any file of a folder, or any row of a database, holds the text."""
    if not where.startswith("postgresql://"):
        return any(text.encode() in path.read_bytes() for path in Path(where).rglob("*") if path.is_file())
    from tests.support.postgres import sql

    tables = sql(where, "select tablename from pg_tables where schemaname = 'outlast'")
    rows = str(sql(where, " union all ".join(f"select t::text from outlast.{table} as t" for (table,) in tables)))
    return text in rows or text.encode().hex() in rows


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


@contextmanager
def writer_process(where, mode):
    """A process that holds session "s" by the time the block begins."""
    command, pipe = [sys.executable, "-m", __name__, where, mode], subprocess.PIPE
    with forks.Popen(command, cwd=Path(__file__).parents[2], stdin=pipe, stdout=pipe) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            yield process
        finally:
            process.kill()


async def _write(where, mode):
    store = open_store(where)
    writer = await store.acquire("s")
    log = await writer.open("s", 0)
    await log.append(head())
    if mode == "own":
        await log.append(line(owner=await store.owner()))
    if mode == "fork" and os.fork() == 0:
        print("ready", flush=True)
        sys.stdin.read()
        os._exit(0)
    if mode != "fork":
        print("ready", flush=True)
    if mode != "append":
        sys.stdin.readline()
    for number in range(sys.maxsize):
        await log.append(line(n=number))
        print(number, flush=True)


if __name__ == "__main__":
    asyncio.run(_write(*sys.argv[1:]))
