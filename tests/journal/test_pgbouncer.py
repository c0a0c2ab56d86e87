"""The PostgreSQL store behind a real PgBouncer."""

import asyncio
import signal
from contextlib import ExitStack

import psycopg
import pytest

from outlast import Agent, tool
from outlast.errors import StoreError
from outlast.journal.postgres import PostgresStore, pool
from outlast.testing import ScriptedModel
from tests.support.agents import call
from tests.support.pgbouncer import pgbouncer
from tests.support.postgres import sql
from tests.support.stores import eventually, head, line, read_all, try_acquire, writer_process

both_modes = pytest.mark.parametrize("mode", ["session", "transaction"])


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def pooled(postgres_url, stack):
    return lambda mode, size=20: stack.enter_context(pgbouncer(postgres_url, mode, size))


@pytest.fixture
def connect(stack):
    def connect(url, **options):
        stack.callback((store := PostgresStore(url, **options)).close)
        return store

    return connect


def alter_database(url, setting):
    sql(url, f"alter database {url.rpartition('/')[2]} set {setting}")


def paying_agent(paid, orders):
    @tool(identity=["order"])
    async def pay(order: int) -> str:
        paid.append(order)
        return "Paid."

    return Agent(ScriptedModel([*(call("pay", f"c{order}", order=order) for order in orders), "Done."]), tools=[pay])


async def test_transaction_mode_runs_many_stores_and_leaves_nothing_on_the_server(pooled, connect):
    url, paid = pooled("transaction", size=2), []
    stores = [connect(url) for _ in range(4)]  # They also race to make the schema.
    agents = [paying_agent(paid, range(10 * number, 10 * number + 10)) for number in range(4)]
    runs = (agent.run("Go.", session=f"s{n}", store=stores[n]) for n, agent in enumerate(agents))
    assert [result.status for result in await asyncio.gather(*runs)] == ["completed"] * 4
    assert (await paying_agent(paid, [7]).run("Go.", session="again", store=stores[3])).status == "waiting"
    assert sorted(paid) == list(range(40))

    leftovers = """
        select name from pg_settings where source = 'session'
            and name not in ('application_name', 'client_encoding') and name not like 'transaction%'
        union all select name from pg_prepared_statements union all select pg_listening_channels()
        union all select mode from pg_locks where locktype = 'advisory'
    """
    with psycopg.connect(url) as first, psycopg.connect(url) as second:  # Each holds one of the server's connections.
        assert first.execute(leftovers).fetchall() == second.execute(leftovers).fetchall() == []


@pytest.mark.parametrize("mode", ["direct", "transaction"])
async def test_appends_are_durable_though_the_default_is_not(postgres_url, pooled, connect, mode):
    alter_database(postgres_url, "synchronous_commit = off")
    url = postgres_url if mode == "direct" else pooled(mode, size=1)
    await (store := connect(url)).read("s")
    for table in "chunks", "inbox":
        sql(postgres_url, f"alter table outlast.{table} add sync text default current_setting('synchronous_commit')")
    await paying_agent([], [1]).run("Go.", session="s", store=store)
    await asyncio.gather(*(paying_agent([], [n]).run("Go.", session=f"s{n}", store=store) for n in range(2, 5)))
    await store.post("s", b"mail")
    assert sql(url, "select sync from outlast.chunks union select sync from outlast.inbox") == [("on",)]
    acquire = "select current_setting('synchronous_commit') from outlast.acquire(%s, gen_random_uuid(), 7, null)"
    assert sql(url, acquire, "s") == sql(url, acquire, "new") == [("on",)]
    assert sql(url, "show synchronous_commit") == [("off",)]


async def test_another_default_isolation_is_refused_before_any_tool_runs(postgres_url, pooled, connect):
    alter_database(postgres_url, "default_transaction_isolation = serializable")
    paid = []
    with pytest.raises(StoreError, match=r"PgBouncer.*not serializable.*alter role postgres set"):
        await paying_agent(paid, [1]).run("Go.", session="s", store=connect(pooled("transaction")))
    assert paid == []


async def test_idle_connections_go_back_to_a_pooler_in_session_mode(pooled, connect, monkeypatch):
    monkeypatch.setattr(pool, "_IDLE_SECONDS", 0.1)
    url, paid = pooled("session", size=4), []
    async with asyncio.timeout(60):
        for number in range(3):
            store = connect(url, connections=4)
            await asyncio.gather(*(store.read("s") for _ in range(4)))
            await paying_agent(paid, [number]).run("Go.", session=f"s{number}", store=store)
    assert paid == [0, 1, 2]


@both_modes
async def test_mail_appends_takeovers_and_a_close_are_noticed(pooled, connect, mode):
    url = pooled(mode)
    store, other = connect(url, grace=3600), connect(url)
    writer = await store.acquire("s")
    await (log := await writer.open("s", 0)).append(head())
    following = asyncio.create_task(other.wait("s", len(head())))
    assert await try_acquire(other) is None
    await other.post("s", b"mail")
    await eventually(writer.has_mail)
    assert not following.done()
    await log.append(line())
    await asyncio.wait_for(following, 20)

    await writer.clear_mail([b"mail"])
    await other.acquire("s", takeover=1)
    await eventually(writer.has_mail)

    await store.acquire("t")
    store.close()
    await other.acquire("t")


@both_modes
async def test_a_silent_process_loses_its_session_after_the_grace(postgres_url, pooled, connect, mode, capfd):
    store = connect(url := pooled(mode))
    with writer_process(url) as process:
        process.send_signal(signal.SIGSTOP)  # As with a vanished machine, the pooler keeps its connections open.
        assert await try_acquire(store) is None

        async def is_free_a_grace_later():
            sql(postgres_url, "update outlast.processes set grace = '0' where pid = %s", process.pid)
            return await try_acquire(store)

        assert await is_free_a_grace_later() or await is_free_a_grace_later()  # One renewal may have been on its way.
        process.send_signal(signal.SIGCONT)
        assert process.communicate(b"\n")[0] == b""
    assert "WriterDisplaced" in capfd.readouterr().err
    assert await read_all(store) == head()


@pytest.mark.slow
async def test_a_living_process_keeps_its_session_with_no_grace_and_no_lock(pooled, connect):
    url = pooled("transaction")
    await connect(url, grace=0).acquire("s")
    other = connect(url)
    for _ in range(8):
        await asyncio.sleep(0.5)
        assert await try_acquire(other) is None
