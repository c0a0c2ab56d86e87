"""What only the PostgreSQL store does, and how it fails."""

import asyncio
import logging
import os
import signal
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from uuid import uuid4

import msgspec
import psycopg
import pytest

from outlast import Agent, Guard, events, tool
from outlast.errors import JournalWriteError, SessionBusy, StoreError, UsageError, WriterDisplaced
from outlast.journal.postgres import PostgresStore, group_commit, ledger, schema
from outlast.journal.query import SessionQuery
from outlast.testing import ScriptedModel
from tests.support.agents import call
from tests.support.postgres import PASSWORD, Proxy, free_port, sql
from tests.support.stores import eventually, head, line, pieces, read_all, rest, try_acquire, writer_process


@pytest.fixture
def connect(postgres_url):
    stores = []

    def connect(url=postgres_url, **options):
        stores.append(PostgresStore(url, **options))
        return stores[-1]

    yield connect
    for store in stores:
        store.close()


async def begin(store, session_id="s", **options):
    writer = await store.acquire(session_id, **options)
    log = await writer.open(session_id, 0)
    await log.append(head(session_id))
    return writer, log


async def is_running(store):
    return (await store.summary("s")).state == "running"


def count_connections(url):
    query = "select count(*) from pg_stat_activity where datname = current_database() and application_name = 'outlast'"
    return sql(url, query)[0][0]


@pytest.fixture
async def proxy(postgres_url):
    async with Proxy(postgres_url) as proxy:
        yield proxy


@pytest.mark.parametrize("same_process", [False, True])
async def test_a_displaced_writer_records_nothing(connect, same_process):
    store = connect()
    old, log = await begin(store)
    await store.post("s", b"mail")
    new = await (store if same_process else connect()).acquire("s", takeover=1)
    for attempt in log.append(line()), log.append(rest()), old.clear_mail([b"mail"]):
        with pytest.raises(WriterDisplaced):
            await attempt
    await old.release()
    assert await try_acquire(connect()) is None
    await (await new.open("s", len(head()))).append(line(n=2))
    assert (await read_all(store), await store.inbox("s")) == (head() + line(n=2), [b"mail"])


async def test_an_idle_writer_learns_that_it_was_displaced(connect):
    store = connect()
    writer, _ = await begin(store)
    await connect().acquire("s", takeover=1)
    await eventually(writer.has_mail)
    assert await store.inbox("s") == []  # A reader in the same process is not troubled.
    with pytest.raises(WriterDisplaced):
        await writer.clear_mail([])


async def test_an_older_token_is_refused_even_with_no_writer(connect):
    store, token = connect(), 2**70
    await (await store.acquire("s", takeover=token)).release()
    await (await store.acquire("s")).release()
    with pytest.raises(SessionBusy, match="token"):
        await store.acquire("s", takeover=token - 1)
    await store.acquire("s", takeover=token)
    await connect().acquire("s", takeover=token + 1)


async def test_a_frozen_writer_keeps_its_lock_until_taken_over_and_is_fenced_on_waking(connect, postgres_url, capfd):
    store = connect()
    with writer_process(postgres_url) as process:
        process.send_signal(signal.SIGSTOP)
        assert await try_acquire(store) is None
        await (await store.acquire("s", takeover=1)).release()
        assert not await is_running(store)
        process.send_signal(signal.SIGCONT)
        assert process.communicate(b"\n")[0] == b""
    assert "WriterDisplaced" in capfd.readouterr().err
    assert await read_all(store) == head()


async def test_a_takeover_waits_for_an_append_that_has_passed_the_fence(connect, postgres_url):
    _, log = await begin(connect())

    def blocked():
        return sql(postgres_url, "select count(*) from pg_locks where not granted")[0][0]

    with psycopg.connect(postgres_url) as obstacle:
        obstacle.execute("lock table outlast.chunks in share mode")
        append = asyncio.create_task(log.append(line()))
        await eventually(blocked)
        takeover = asyncio.create_task(connect().acquire("s", takeover=1))
        await eventually(lambda: takeover.done() or blocked() == 2)
        assert not takeover.done()
    await (await takeover).open("s", len(head() + line()))
    await append


async def test_a_writer_that_read_too_little_cannot_open(connect):
    writer, _ = await begin(connect())
    with pytest.raises(JournalWriteError, match="changed"):
        await writer.open("s", 0)


async def test_a_commit_whose_reply_was_lost_counts_once(connect, proxy):
    store, lines = connect(proxy.url), [head(), line(n=1), rest()]
    proxy.lose_reply_to = (await store.process_id()).removeprefix("postgres-").encode()  # It is sent to acquire.
    log = await (await store.acquire("s")).open("s", 0)
    for each in lines:
        proxy.lose_reply_to = each
        await log.append(each)
    proxy.lose_reply_to = b"my-decision"
    assert await store.post("s", b"my-decision", "claim") is None
    await store.create("warm", pieces(head("warm")))
    proxy.lose_reply_to = b"COMMIT"
    await store.create("t", pieces(head("t")))
    assert proxy.lost == 6
    assert (await read_all(store), await store.inbox("s")) == (b"".join(lines), [b"my-decision"])
    assert await read_all(store, "t") == head("t")
    await asyncio.to_thread(store.close)


async def test_a_last_append_whose_reply_was_lost_counts_once_whoever_has_written_since(connect, proxy, monkeypatch):
    store, other, execute = connect(proxy.url), connect(), group_commit.execute
    writer, log = await begin(store)

    async def after_another_writer(statements, cursor):
        if proxy.lost:
            monkeypatch.undo()
            await (await (await other.acquire("s")).open("s", len(head() + rest()))).append(line())
        return await execute(statements, cursor)

    monkeypatch.setattr(group_commit, "execute", after_another_writer)
    writer.expect_release()
    proxy.lose_reply_to = rest()
    await log.append(rest())
    await writer.release()
    assert (proxy.lost, await read_all(other), await is_running(other)) == (1, head() + rest() + line(), True)
    await asyncio.to_thread(store.close)


async def test_a_displaced_writer_does_not_take_an_equal_last_append_for_its_own(connect):
    old, log = await begin(connect())
    new = await connect().acquire("s", takeover=1)
    new.expect_release()
    await (await new.open("s", len(head()))).append(rest())
    old.expect_release()
    with pytest.raises(WriterDisplaced):
        await log.append(rest())


@pytest.mark.parametrize("commit", [b"call_started", b"call_result", b"turn_end"])
async def test_a_turn_that_loses_the_reply_to_a_commit_runs_its_tool_once(connect, proxy, commit):
    store, runs = connect(proxy.url), []

    async def charge() -> str:
        runs.append(1)
        return "charged"

    proxy.lose_reply_to = commit
    result = await Agent(ScriptedModel([[call("charge")], "Done."]), tools=[charge]).run("Go.", store=store)
    assert (result.output, runs, proxy.lost) == ("Done.", [1], 1)
    await asyncio.to_thread(store.close)


async def test_a_restart_in_mid_write_loses_nothing_and_the_lock_is_taken_again(connect, postgres_cluster):
    store, other = connect(), connect()
    writer, log = await begin(store)
    restart, count = asyncio.create_task(asyncio.to_thread(postgres_cluster.restart)), 0
    while not restart.done():
        await log.append(line(n=count))
        count += 1
    await restart
    await log.append(line(n=count))
    assert await read_all(other) == head() + b"".join(line(n=n) for n in range(count + 1))
    await eventually(lambda: is_running(other))
    assert await try_acquire(other) is None
    await other.post("s", b"mail")
    await eventually(writer.has_mail)


async def test_a_long_outage_ends_the_writer_and_its_session_is_freed_afterwards(connect, postgres_cluster):
    store, other = connect(patience=0.2), connect()
    writer, log = await begin(store)
    postgres_cluster.stop()
    with pytest.raises(JournalWriteError, match="not acknowledged"):
        await log.append(line())
    await writer.release()
    postgres_cluster.start()
    with pytest.raises(JournalWriteError):
        await log.append(line())
    await begin(store, "t")  # The process shows as alive again.
    await eventually(lambda: try_acquire(other))
    assert await read_all(store) == head()


async def test_cancelled_calls_leave_no_lock_and_use_up_no_connection(connect):
    store = connect(connections=1)
    await begin(store)
    for steps in range(12):
        tasks = [asyncio.create_task(store.acquire(f"t{steps}-{n}")) for n in range(3)]
        for _ in range(steps):
            await asyncio.sleep(0)
        for n, task in [(n, task) for n, task in enumerate(tasks) if task.cancel()]:
            await asyncio.wait([task])
            assert task.cancelled()
            await store.acquire(f"t{steps}-{n}")


async def test_appends_notify_only_while_somebody_follows(connect, postgres_url):
    store, follower = connect(), connect()
    _, log = await begin(store)
    with psycopg.connect(postgres_url, autocommit=True) as listener:
        listener.execute("listen outlast")
        await log.append(line())
        await store.post("s", b"mail")
        waiting = asyncio.create_task(follower.wait("s", len(head() + line())))
        await eventually(lambda: sql(postgres_url, "select 1 from pg_locks where locktype='advisory' and objsubid=2"))
        assert not waiting.done()
        await log.append(line())
        await asyncio.wait_for(waiting, 20)
        heard = [notice.payload for notice in listener.notifies(timeout=20, stop_after=3)]
    assert heard == ["outbox", "mail s", "grew s"]


async def test_the_outbox_holds_each_root_with_work_once(connect):
    store = connect()
    _, log = await begin(store)
    await log.append(rest())
    await store.create("idle", pieces(head("idle"), rest()))
    assert await store.outbox() == {}
    await log.append(rest("suspended", runnable=True))
    await store.create("copied", pieces(head("copied"), rest("suspended", runnable=True)))
    for _ in range(3):
        await store.post("mailed", b"mail")
    assert list(await store.outbox()) == ["s", "copied", "mailed"]
    await store.acknowledge(await store.outbox(limit=2))
    assert list(await store.outbox()) == ["mailed"]


async def test_mail_whose_maker_is_gone_goes_to_the_only_agent_or_waits_to_be_claimed(connect):
    store = connect()
    maker = await store.acquire("unmade")
    await store.post("unmade", b"mail")
    assert await store.outbox(agent="a") == {}
    await maker.release()
    await store.create("s", pieces(head(), rest()))
    assert (list(await store.outbox(agent="a")), await store.outbox(agent="b")) == (["unmade"], {})
    await Agent(ScriptedModel(["Hello."]), name="b").run("Hello.", store=store)
    assert await store.outbox(agent="a") == await store.outbox(agent="b") == {}
    assert list(await store.outbox()) == ["unmade"]


async def test_a_wake_up_between_reading_and_acknowledging_is_kept(connect):
    store, relay = connect(), connect()
    waiting = asyncio.create_task(relay.wait_for_outbox())
    await store.post("s", b"first")
    await asyncio.wait_for(waiting, 20)
    entries = await relay.outbox()
    await store.post("s", b"second")
    await relay.acknowledge(entries)
    await asyncio.wait_for(relay.wait_for_outbox(), 20)
    assert list(await relay.outbox()) == ["s"]


async def test_many_first_users_make_the_schema_once(connect):
    stores = [connect() for _ in range(16)]
    await asyncio.gather(*(begin(store, f"s{n}") for n, store in enumerate(stores)))
    assert len(await stores[0].summaries(states=["running"])) == 16


@pytest.mark.slow
@pytest.mark.parametrize("filters", [{"unsettled": True}, {"states": ["crashed"]}, {"limit": 1}])
async def test_a_list_reads_only_the_sessions_that_it_shows(connect, postgres_url, filters):
    store = connect()
    await store.create("a", pieces(head("a")))
    many = "select 's' || n, 's' || n, head, 'completed', true from outlast.sessions, generate_series(1, 20000) as n"
    sql(postgres_url, f"insert into outlast.sessions (id, root_id, head, reason, settled) {many}; analyze")
    store.close()

    def rows_read():
        counts = "select seq_tup_read + idx_tup_fetch from pg_stat_user_tables where relname = 'sessions'"
        return sql(postgres_url, counts)[0][0]

    await eventually(lambda: count_connections(postgres_url) == 0)  # A connection reports its counts as it ends.
    before = rows_read()
    assert [summary.id for summary in await store.summaries(**filters)] == ["a"]
    store.close()
    await eventually(lambda: rows_read() > before)
    assert rows_read() - before < 100


async def test_running_sessions_share_a_few_connections(connect, postgres_url):
    store = connect(connections=3)
    await asyncio.gather(*(begin(store, f"s{n}") for n in range(100)))
    assert count_connections(postgres_url) == 4
    store.close()
    await eventually(lambda: count_connections(postgres_url) == 0)


def test_event_loops_take_turns_with_one_connection(connect):
    store = connect(connections=1)

    async def read_and_give_up_some():
        reads = [asyncio.create_task(store.read("s")) for _ in range(40)]
        await asyncio.sleep(0)
        for each in reads[1::2]:
            each.cancel()
        return await asyncio.wait_for(asyncio.gather(*reads[::2]), 60)

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(lambda _: asyncio.run(read_and_give_up_some()), range(3))) == [[b""] * 20] * 3


@tool
async def ship(order: int) -> str:
    return "shipped"


@pytest.fixture
def queries(monkeypatch):
    made, execute, send = [], psycopg.AsyncRawCursor.execute, group_commit.execute

    def noting(cursor, query, *parameters):
        made.append(query)
        return execute(cursor, query, *parameters)

    def noting_all(statements, cursor):
        made.extend(statement.query for statement in statements)
        return send(statements, cursor)

    monkeypatch.setattr(psycopg.AsyncRawCursor, "execute", noting)
    monkeypatch.setattr(group_commit, "execute", noting_all)
    monkeypatch.setattr(ledger, "execute", noting_all)
    monkeypatch.setattr(ledger, "_TRUSTED_SECONDS", 600)
    return made


async def test_a_guarded_call_makes_four_queries(connect, queries):
    guard = Guard(connect())
    await guard.call(ship, {"order": 1}, scope="s")
    queries.clear()
    await guard.call(ship, {"order": 2}, scope="s")
    functions = [query.partition("outlast.")[2].partition("(")[0] for query in queries]
    assert functions == ["acquire", "append"] * 2


async def test_calls_that_wait_for_a_connection_share_one_look_at_the_doubts(connect, queries):
    guard = Guard(connect(connections=1))
    await asyncio.gather(*(guard.call(ship, {"order": n}, scope=f"s{n}") for n in range(10)))
    assert sum("outlast.urgent" in query for query in queries) == 1


def test_successive_loops_leak_nothing(connect, postgres_url):
    store = connect()

    async def turn(name):
        await (await begin(store, name))[0].release()

    asyncio.run(turn("first"))
    files, threads = len(os.listdir("/dev/fd")), threading.active_count()
    for number in range(20):
        asyncio.run(turn(str(number)))
    assert len(os.listdir("/dev/fd")) <= files and threading.active_count() <= threads
    assert count_connections(postgres_url) == 2


def python(code, *arguments):
    return subprocess.run([sys.executable, "-X", "dev", "-c", code, *arguments], capture_output=True, text=True)


def test_a_process_exits_quietly_and_its_forked_child_can_use_the_store(postgres_url):
    code = """if True:
        import asyncio, os, sys, warnings
        from outlast.journal.postgres import PostgresStore
        warnings.filterwarnings("ignore", ".*use of fork")
        store = PostgresStore(sys.argv[1])
        asyncio.run(store.acquire("parent"))
        if os.fork():
            os.wait()
        asyncio.run(store.post("s", b"mail"))
        asyncio.run(store.acquire(str(os.getpid())))
        print(len(asyncio.run(store.inbox("s"))))
    """
    done = python(code, postgres_url)
    errors = [each for each in done.stderr.splitlines() if not each.startswith("Executing <")]  # Slow callbacks.
    assert (done.returncode, done.stdout, errors) == (0, "1\n2\n", [])


def test_without_psycopg_the_extra_is_named():
    done = python("import sys; sys.modules['psycopg'] = None; import outlast.journal.postgres")
    assert "MissingExtra: This needs the 'postgres' extra" in done.stderr


async def test_ids_come_back_as_text_from_a_database_with_no_encoding(connect, postgres_cluster):
    sql(postgres_cluster.url(), "create database plain encoding 'SQL_ASCII' template template0")
    store = connect(postgres_cluster.url("plain"))
    await store.create("s", pieces(head()))
    assert [summary.id for summary in await store.summaries()] == list(await store.outbox()) == ["s"]


async def test_a_newer_schema_is_refused_and_left_alone(connect, postgres_url):
    await connect().read("s")
    sql(postgres_url, "update outlast.version set number = 99")
    with pytest.raises(StoreError, match="schema version 99"):
        await connect().acquire("s")
    assert sql(postgres_url, "select number, (select count(*) from outlast.trees) from outlast.version") == [(99, 0)]


async def test_missing_rights_are_named_and_an_empty_schema_of_ones_own_is_enough(connect, postgres_url):
    sql(postgres_url, f"create role guest login password '{PASSWORD}'")
    store = connect(postgres_url.replace("//postgres:", "//guest:"))
    with pytest.raises(StoreError, match="permission denied for database"):
        await store.acquire("s")
    sql(postgres_url, "create schema outlast authorization guest")
    await begin(store)
    assert await is_running(store)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("password", "authentication failed"), ("database", "does not exist"), ("port", "refused")],
)
async def test_a_failed_connection_names_its_cause_and_no_password(connect, postgres_url, caplog, fault, cause):
    caplog.set_level(logging.DEBUG, "psycopg")
    urls = {
        "password": postgres_url.replace(PASSWORD, f"{PASSWORD}-not"),
        "database": f"{postgres_url}-not",
        "port": f"postgresql://127.0.0.1:{free_port()}/db?password={PASSWORD}",
    }
    store = connect(urls[fault])
    for query in store.read("s"), store.acquire("s"), store.wait("s", 0), store.create("s", pieces(head())):
        with pytest.raises(StoreError, match=cause) as caught:
            await query
        assert "hunter2" not in "".join(traceback.format_exception(caught.value)) + caplog.text + store.locate("s")


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hunter2%zz@127.0.0.1/db",
        "postgresql://me:a@hunter2@127.0.0.1/db",
        "postgresql://me:1/hunter2@127.0.0.1/db",
        "postgresql://me:hunter2/db",
        "postgresql://me:hunter2@[::1/db",
        "postgresql://me:hunter2@127.0.0.1/db?nonsense=1",
        "password=hunter2",
    ],
)
def test_a_malformed_url_is_refused_without_being_quoted(url):
    with pytest.raises(UsageError, match="URL cannot be read") as caught:
        PostgresStore(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


# Migrations


def as_first_release(url):
    """The database as the first release leaves it, with a suspended, a finished and a crashed session."""
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(f"create schema outlast; {schema.migrations()[0]}".encode())
    for session_id, reason in ("paused", "suspended"), ("done", "completed"), ("crashed", None):
        write_as_first_release(url, session_id, reason)


def write_as_first_release(url, session_id, reason):
    epoch, runnable = uuid4(), reason == "suspended"
    closing = reason and msgspec.json.encode({"type": "in_flight_end", "reason": reason, "runnable": runnable})
    lines = head(session_id) + (closing + b"\n" if closing else b"")
    sql(url, "select outlast.acquire(%s, %s, 7, null)", session_id, epoch)
    listing = session_id, b'{"agent":"a"}', closing, reason or "open", reason == "completed", runnable
    sql(url, f"select outlast.append({'%s, ' * 10}%s)", session_id, epoch, session_id, len(lines), lines, *listing)


async def test_many_stores_migrate_once_and_keep_the_rights_of_other_roles(connect, postgres_url):
    as_first_release(postgres_url)
    sql(postgres_url, f"create role writer login password '{PASSWORD}'; grant usage on schema outlast to writer")
    sql(postgres_url, "grant all on all tables in schema outlast to writer")
    pages = await asyncio.gather(*(connect().sessions(SessionQuery()) for _ in range(6)))
    assert {tuple(summary.id for summary in page.sessions) for page in pages} == {("crashed", "done", "paused")}
    numbers = [number for (number,) in sql(postgres_url, "select number from outlast.migrations order by 1")]
    assert numbers == list(range(2, len(schema.migrations()) + 1))
    assert sql(postgres_url, "select number from outlast.version") == [(len(schema.migrations()),)]

    store = connect(postgres_url.replace("//postgres:", "//writer:"))
    await store.create("later", pieces(head("later"), rest("suspended", runnable=True)))
    ready = await store.sessions(SessionQuery(ready_at=datetime.now(UTC), counts=True))
    assert [summary.id for summary in ready.sessions] == ["later", "crashed", "paused"]
    assert ready.counts == {"suspended": 2, "completed": 1, "crashed": 1}
    await store.acquire("crashed")


async def test_a_migration_wakes_what_the_first_release_gave_up_as_damaged(connect, postgres_url):
    as_first_release(postgres_url)
    sql(postgres_url, "update outlast.sessions set given_up = 'why' where id in ('paused', 'crashed')")
    sql(postgres_url, "update outlast.sessions set reason = 'damaged' where id = 'paused'; delete from outlast.outbox")
    store = connect()
    assert list(await store.outbox()) == ["paused"]
    assert [await store.given_up(id) for id in ("paused", "crashed")] == [None, "why"]


async def test_a_migration_gives_way_to_writers_and_one_that_fails_changes_nothing(connect, postgres_url, monkeypatch):
    as_first_release(postgres_url)
    with monkeypatch.context() as broken:
        broken.setattr(schema, "migrations", partial(list, [*schema.migrations(), "select 1 / 0"]))
        with pytest.raises(StoreError, match="division by zero"):
            await connect().read("done")
    assert sql(postgres_url, "select to_regclass('outlast.counts')") == [(None,)]
    with psycopg.connect(postgres_url) as writer:
        writer.execute("lock outlast.inbox in row exclusive mode")
        migrating = asyncio.create_task(connect().read("done"))
        await eventually(lambda: sql(postgres_url, "select 1 from pg_locks where not granted"))
        await asyncio.to_thread(writer.execute, "update outlast.trees set takeover = 1")  # The opposite order.
    assert await migrating


async def test_only_a_release_that_reads_a_format_can_list_it_as_damaged(connect, postgres_url):
    store, closing = connect(), rest("suspended", runnable=True)
    for session_id, format in ("ours", events.FORMAT), ("theirs", events.FORMAT + 1):
        await store.create(session_id, pieces(head(session_id), line("format", format=format), closing))
        await store.give_up(session_id, "why", damaged=True)
    listed = sql(postgres_url, "select id, reason, runnable from outlast.sessions order by id")
    assert listed == [("ours", "damaged", False), ("theirs", "suspended", True)]


# Lost connections


async def test_a_lost_lock_is_kept_for_the_grace_and_its_writer_may_then_be_alive(connect, postgres_url, proxy):
    store, other = connect(proxy.url, patience=0), connect()
    _, log = await begin(store)
    process = await store.process_id()
    proxy.cut()
    await eventually(lambda: not sql(postgres_url, "select 1 from outlast.locked_holders"))
    assert (await try_acquire(other), await is_running(other), await other.process_state(process)) == (
        None,
        True,
        "silent",
    )
    assert (await other.sessions(SessionQuery(ready_at=datetime.now(UTC)))).sessions == []

    sql(postgres_url, "update outlast.processes set grace = '0'")
    assert (await is_running(other), await other.process_state(process)) == (False, "lost")
    await (await other.acquire("s")).release()
    proxy.is_cut = False
    with pytest.raises(WriterDisplaced):
        await log.append(line())


async def test_the_store_needs_no_thread_of_the_default_executor(connect, postgres_url):
    loop, release = asyncio.get_running_loop(), threading.Event()
    loop.set_default_executor(ThreadPoolExecutor(1))
    blocked = loop.run_in_executor(None, release.wait)
    store = connect(postgres_url.replace("127.0.0.1", "localhost"), connections=2)
    try:
        async with asyncio.timeout(30):
            followers = [asyncio.create_task(store.wait("s", 0)) for _ in range(4)]
            await begin(store)
            await asyncio.gather(*followers)
    finally:
        release.set()
        await blocked
    assert await is_running(store)


async def test_a_server_that_takes_no_writes_is_passed_over_or_left(connect, postgres_url, postgres_cluster):
    def take_writes(answer):
        database = postgres_url.rpartition("/")[2]
        sql(postgres_cluster.url(), f"alter database {database} set default_transaction_read_only = {not answer}")

    await connect().read("s")
    take_writes(False)
    address = f"127.0.0.1:{postgres_cluster.port}"
    with pytest.raises(StoreError, match="read-only"):
        await connect(postgres_url.replace(address, f"{address},{address}")).read("s")
    store = connect()
    assert await store.summaries() == []  # A standby that is named alone may be read.
    take_writes(True)
    await store.post("s", b"mail")
    assert await store.inbox("s") == [b"mail"]
