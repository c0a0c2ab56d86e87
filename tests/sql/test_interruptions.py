"""However a database tool is interrupted, there is one row, the right result and nothing pending."""

import asyncio
import itertools
import signal
import sys
import threading
from pathlib import Path

import pytest
from sqlalchemy import Connection, event, text

from outlast import CallRefused, Guard, Session
from outlast.sql import Database
from tests.sql.shop import CREDIT, WAYS, ask, credit_tool, credits, engine_for, query
from tests.support import forks
from tests.support.pgbouncer import pgbouncer
from tests.support.postgres import Proxy
from tests.support.stores import eventually

MOMENTS = ["before the key", "in the tool", "before the commit", "after the commit"]
QUICK = {("call", "sync", "before the commit"), ("step", "async", "after the commit")}
KILLS = [
    pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow)
    for case in itertools.product(WAYS, ["sync", "async"], MOMENTS)
]


def kill(url, store, way, mode, when):
    command = [sys.executable, "-m", "tests.sql.shop", url, store, way, mode, when]
    done = forks.run(command, cwd=Path(__file__).parents[2], capture_output=True, preload=["outlast.sql"])
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert len(credits(url)) == (when == "after the commit")


@pytest.mark.parametrize(("way", "mode", "when"), KILLS)
async def test_a_kill(url, store, way, mode, when, caplog):
    kill(url, store, way, mode, when)
    async with engine_for(url, mode == "async") as engine:
        assert await ask(way, credit_tool(engine), store) == "Credited 500."
    assert credits(url) == [("7", 500)]
    doubt, resolution = (record for record in caplog.records if hasattr(record, "outlast_event"))
    assert (doubt.outlast_event, doubt.call_id) == ("doubt", resolution.call_id)
    verified = "happened, by verify." if when == "after the commit" else "not happened, by verify."
    assert resolution.getMessage().endswith(f"resolved as {'happened, by retry.' if way == 'guard' else verified}")


# A step is not told of another session's success: the ledger holds it for a person, with or without a kill.
@pytest.mark.parametrize(
    ("way", "when"), [*((way, MOMENTS[2]) for way in WAYS), ("call", MOMENTS[3]), ("guard", MOMENTS[3])]
)
async def test_another_session_settles_the_killed_call_that_holds_it(url, store, way, when):
    kill(url, store, way, "sync", when)
    async with engine_for(url) as engine:
        if when == "before the commit":
            assert await ask(way, credit_tool(engine), store, session="other") == "Credited 500."
        elif way == "call":
            assert "has already been done" in await ask(way, credit_tool(engine), store, session="other")
        else:
            with pytest.raises(CallRefused, match="has already been done"):
                await ask(way, credit_tool(engine), store, session="other")
    assert credits(url) == [("7", 500)]


async def test_another_session_takes_over_from_a_process_that_may_still_live(postgres, is_async):
    kill(postgres, postgres, "call", "sync", "before the commit")
    query(postgres, "update outlast.processes set machine = 'another', grace = '0'")
    async with engine_for(postgres, is_async) as engine:
        assert await ask("call", credit_tool(engine), postgres, session="other", cents=600) == "Credited 600."
        assert "another call has taken its place" in await ask("call", credit_tool(engine), postgres)
    assert credits(postgres) == [("7", 600)]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("lost", [b"COMMIT", b"insert into credits"])
async def test_a_connection_that_is_cut_in_place_of_a_reply(postgres, store, way, is_async, lost):
    query(postgres, Database.DDL)
    async with Proxy(postgres) as proxy, engine_for(proxy.url, is_async) as engine:
        runs, proxy.lose_reply_to = [], lost
        assert await ask(way, credit_tool(engine, lambda: runs.append(1)), store) == "Credited 500."
    assert (proxy.lost, len(runs), credits(postgres)) == (1, 1, [("7", 500)])


@pytest.mark.parametrize("way", WAYS)
async def test_a_first_attempt_that_outlives_its_timeout_is_waited_for(url, store, way):
    runs, is_wanted = [], threading.Event()

    def dawdle():
        runs.append(1)
        event.listen(engine, "checkout", lambda *_: is_wanted.set())
        assert is_wanted.wait(60)

    async with engine_for(url) as engine:
        assert await ask(way, credit_tool(engine, dawdle, timeout=0.5), store) == "Credited 500."
    assert (len(runs), credits(url)) == (1, [("7", 500)])


@pytest.mark.parametrize("way", WAYS)
async def test_a_first_attempt_that_reaches_the_database_after_the_second_does_nothing(url, store, way):
    checkouts, may_go_on, runs = itertools.count(), threading.Event(), []
    async with engine_for(url) as engine:
        event.listen(engine, "checkout", lambda *_: next(checkouts) or may_go_on.wait(60))
        assert await ask(way, credit_tool(engine, lambda: runs.append(1), timeout=0.5), store) == "Credited 500."
        may_go_on.set()
        await eventually(lambda: not engine.pool.checkedout())
    await asyncio.sleep(0.1)  # For a late result, which would be taken for a second effect.
    assert await (Guard(store).session("s") if way == "guard" else Session("s", store=store)).pending() == []
    assert (len(runs), credits(url)) == (1, [("7", 500)])


async def test_an_attempt_that_was_ruled_out_cannot_commit_beside_the_call_that_replaced_it(url, store):
    checkouts, may_go_on = itertools.count(), threading.Event()
    async with engine_for(url) as engine:
        event.listen(engine, "checkout", lambda *_: next(checkouts) or may_go_on.wait(60))
        credit = credit_tool(engine)
        first = asyncio.create_task(ask("guard", credit, store))
        await eventually(engine.pool.checkedout)
        first.cancel()
        await asyncio.wait([first])
        assert await ask("guard", credit, store, session="other", cents=600) == "Credited 600."
        may_go_on.set()
        await eventually(lambda: not engine.pool.checkedout())
    assert credits(url) == [("7", 600)]


async def test_a_deadlock_is_tried_again(postgres, store):
    query(postgres, "insert into credits values ('a', 1), ('b', 1)")
    query(postgres, f"alter database {postgres.rpartition('/')[2]} set deadlock_timeout = '20ms'")
    both, runs = threading.Barrier(2, timeout=60), []
    add = text("update credits set cents = cents + 1 where order_id = :order")
    async with engine_for(postgres) as engine:

        @Database(engine).tool
        def add_to_both(first: str, second: str, connection: Connection) -> None:
            runs.append(first)
            connection.execute(add, {"order": first})
            if runs.count(first) == 1:
                both.wait()
            connection.execute(add, {"order": second})

        calls = (Guard(store).call(add_to_both, {"first": x, "second": y}, scope=x) for x, y in ("ab", "ba"))
        await asyncio.gather(*calls)
    assert len(runs) > 2 and credits(postgres) == [("a", 3), ("b", 3)]


async def test_a_serialization_failure_is_tried_again(postgres, store, is_async):
    query(postgres, "create sequence tries")
    query(
        postgres,
        """create function refuse() returns trigger language plpgsql as $$ begin
            if nextval('tries') <= 4 then raise serialization_failure; end if; return null;
        end $$;
        create constraint trigger refuse after insert on credits initially deferred
        for each row execute function refuse()
        """,
    )
    async with engine_for(postgres, is_async) as engine:
        assert await ask("call", credit_tool(engine), store) == "Credited 500."
    assert (credits(postgres), query(postgres, "select last_value from tries")) == ([("7", 500)], [(5,)])


async def test_calls_that_contend_each_count_once(url, store):
    """They also race to create the table."""
    impatient = {"connect_args": {"timeout": 0}} if url.startswith("sqlite") else {"isolation_level": "SERIALIZABLE"}

    def next_number(order: str, connection: Connection) -> int:
        number = connection.scalar(text("select count(*) from credits")) + 1
        connection.execute(CREDIT, {"order_id": "n", "cents": number})
        return number

    async with engine_for(url, **impatient) as engine:
        tools = {order: Database(engine).tool(next_number) for order in "abcdef"}
        calls = (Guard(store).call(each, {"order": order}, scope=order) for order, each in tools.items())
        assert sorted(await asyncio.gather(*calls)) == [1, 2, 3, 4, 5, 6]
    assert credits(url) == [("n", number) for number in range(1, 7)]


async def test_it_works_through_a_pooler_in_transaction_mode(postgres, store):
    with pgbouncer(postgres, "transaction", size=1) as pooled:
        async with engine_for(pooled, connect_args={"prepare_threshold": None}) as engine:
            assert await ask("step", credit_tool(engine), store) == "Credited 500."
    assert credits(postgres) == [("7", 500)]
