"""Sessions that share a commit on PostgreSQL, and do not share their troubles."""

import asyncio
from contextlib import ExitStack, closing

import psycopg
import pytest

from outlast.errors import JournalWriteError, WriterDisplaced
from outlast.journal.postgres import PostgresStore
from tests.support.pgbouncer import pgbouncer
from tests.support.postgres import Proxy, sql
from tests.support.stores import head, line, read_all, rest

IDS = [f"s{n}" for n in range(10)]


@pytest.fixture(params=["direct", "pooled"])
def store(request, postgres_url):
    with ExitStack() as stack:
        url = postgres_url
        if request.param == "pooled":
            url = stack.enter_context(pgbouncer(url, "transaction", size=3))
        yield stack.enter_context(closing(PostgresStore(url)))


async def begin_all(store):
    async def begin(id):
        log = await (await store.acquire(id)).open(id, 0)
        await log.append(head(id))
        return log

    return await asyncio.gather(*map(begin, IDS))


def append_to_all(logs, lines):
    return [asyncio.create_task(log.append(lines)) for log in logs]


async def bodies(store):
    return [(await read_all(store, id)).removeprefix(head(id)) for id in IDS]


async def test_the_first_append_goes_alone_and_the_others_share_a_commit(store, postgres_url):
    await asyncio.gather(*append_to_all(await begin_all(store), line()))
    commits = "select count(*) from outlast.chunks where lines = %s group by xmin::text order by 1"
    assert sql(postgres_url, commits, line()) == [(1,), (9,)]


async def test_a_displaced_writer_or_an_error_fails_only_its_own_append(store, postgres_url):
    logs = await begin_all(store)
    await store.acquire("s3", takeover=1)
    sql(postgres_url, "insert into outlast.chunks values ('s6', %s, default, 'other')", len(head("s6") + line()))
    errors = await asyncio.gather(*append_to_all(logs, line()), return_exceptions=True)
    assert {id: type(error) for id, error in zip(IDS, errors, strict=True) if error} == {
        "s3": WriterDisplaced,
        "s6": JournalWriteError,
    }
    written = sql(postgres_url, "select session_id from outlast.chunks where lines = %s order by 1", line())
    assert [id for (id,) in written] == [id for id in IDS if id not in ("s3", "s6")]


async def test_a_locked_session_holds_up_no_other_and_causes_no_deadlock(store, postgres_url):
    logs = await begin_all(store)
    with psycopg.connect(postgres_url) as obstacle:
        obstacle.execute("select from outlast.trees where id = 's9' for update")
        *others, stuck = append_to_all(logs, rest())
        await asyncio.sleep(0.02)
        await asyncio.to_thread(obstacle.execute, "select from outlast.sessions where id = 's1' for update")
        done, _ = await asyncio.wait(others[2:], timeout=20)
        assert len(done) == 7 and not stuck.done()
    await asyncio.gather(*others, stuck)
    assert await bodies(store) == [rest()] * 10


async def test_a_group_may_be_larger_than_the_buffers_in_both_directions(store):
    logs, large = await begin_all(store), line(text="x" * 3_000_000)
    await logs[0].append(large)
    reads = [asyncio.create_task(store.read("s0", len(head("s0")))) for _ in range(5)]
    await asyncio.gather(*append_to_all(logs[1:4], large))
    assert await asyncio.gather(*reads) == [large] * 5
    assert await bodies(store) == [large] * 4 + [b""] * 6


async def test_a_cancelled_caller_leaves_its_group_alone(store):
    await begin_all(store)
    for steps in range(1, 5):
        reads = [asyncio.create_task(store.read(id)) for id in IDS]
        for _ in range(steps):
            await asyncio.sleep(0)
        for read in reads[1::2]:
            read.cancel()
        assert await asyncio.gather(*reads[::2]) == [head(id) for id in IDS[::2]]


async def test_a_group_whose_reply_was_lost_counts_once(postgres_url):
    async with Proxy(postgres_url) as proxy:
        store = PostgresStore(proxy.url)
        logs = await begin_all(store)
        proxy.lose_reply_to = b"s7"
        await asyncio.gather(*append_to_all(logs, rest()))
        assert (proxy.lost, await bodies(store)) == (1, [rest()] * 10)
        await asyncio.to_thread(store.close)


async def test_a_crash_of_the_server_loses_no_append_of_any_group(postgres_url, postgres_cluster):
    with closing(PostgresStore(postgres_url)) as store:
        logs, count = await begin_all(store), 0
        restart = asyncio.create_task(asyncio.to_thread(postgres_cluster.restart))
        while not restart.done():
            await asyncio.gather(*append_to_all(logs, line(n=count)))
            count += 1
        await restart
        assert await bodies(store) == [b"".join(line(n=n) for n in range(count))] * 10
