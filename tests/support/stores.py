"""For tests that use a `Store` directly. Run as a module, it is a writer for them to kill."""

import asyncio
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from outlast.testing.stores.journals import (
    SECRET,
    eventually,
    head,
    line,
    pieces,
    plant_tree,
    read_all,
    rest,
    try_acquire,
)
from tests.support import forks

__all__ = ["SECRET", "eventually", "head", "line", "pieces", "plant_tree", "read_all", "rest", "try_acquire"]


def open_store(where):
    if where.startswith("postgresql://"):
        from outlast.journal.postgres import PostgresStore

        return PostgresStore(where)
    from outlast.journal.files import FileStore

    return FileStore(Path(where))


def holds_text(where, text):
    """Whether any file of a folder, or any row of a database, holds the text."""
    if not where.startswith("postgresql://"):
        return any(text.encode() in path.read_bytes() for path in Path(where).rglob("*") if path.is_file())
    from tests.support.postgres import sql

    tables = sql(where, "select tablename from pg_tables where schemaname = 'outlast'")
    rows = str(sql(where, " union all ".join(f"select t::text from outlast.{table} as t" for (table,) in tables)))
    return text in rows or text.encode().hex() in rows


@contextmanager
def writer_process(where):
    """A process that holds session "s" by the time the block begins."""
    command, pipe = [sys.executable, "-m", __name__, where], subprocess.PIPE
    with forks.Popen(command, cwd=Path(__file__).parents[2], stdin=pipe, stdout=pipe) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            yield process
        finally:
            process.kill()


async def _write(where):
    store = open_store(where)
    writer = await store.acquire("s")
    log = await writer.open("s", 0)
    await log.append(head())
    print("ready", flush=True)
    sys.stdin.readline()
    for number in range(sys.maxsize):
        await log.append(line(n=number))
        print(number, flush=True)


if __name__ == "__main__":
    asyncio.run(_write(*sys.argv[1:]))
