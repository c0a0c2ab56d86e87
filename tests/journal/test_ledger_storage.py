"""The ledger and the journals do not commit together. No kill, power cut or lost database may tell them apart."""

import asyncio
import os
import random
import shutil
import signal
from collections import Counter
from contextlib import suppress

import pytest

import outlast
from outlast import JournalWriteError, Session
from outlast import events as ev
from outlast.admin.moving import move
from outlast.journal import FileStore, folder_database
from outlast.journal.disk import Disk
from outlast.testing.stores.calls import HOUR, Script
from tests.journal.test_index import end_process, in_child
from tests.simulation.database import SimulatedDatabase
from tests.support.stores import open_store


async def with_history(store):
    """Order 1 is paid, 2 is in doubt, and 3 was paid by a session that has been deleted. Each has charged 3."""
    a, gone = await Script(store, "a").begin(), await Script(store, "gone").begin()
    await a.do("paid", 1, amount=3)
    await a.start("lost", 2, amount=3)
    await a.doubt("lost", 2)
    await a.finish("lost", is_error=True)
    await a.end()
    await gone.do("paid", 3, amount=3)
    await gone.end()
    await store.delete("gone")


async def assert_knows_the_history(store):
    b = await Script(store, "b").begin()
    assert [await b.rivals(order=order) for order in (1, 2, 3)] == [{"a": "done"}, {"a": "unknown"}, {"": "done"}]
    assert await b.ask(amount=2, limit=10) and not await b.ask(amount=1, limit=10)
    await b.stop()


@pytest.mark.parametrize("trouble", ["missing", "damaged", "stale", "reindexed"])
async def test_a_lost_database_is_rebuilt_before_a_claim_relies_on_it(tmp_path, trouble):
    store, index = FileStore(tmp_path / "store"), tmp_path / "store" / ".index"
    await (await Script(store, "first").begin()).end()
    await store.ended_holds()
    end_process()
    shutil.copytree(index, tmp_path / "backup")
    await with_history(store)
    end_process()
    if trouble == "damaged":
        (index / "index.sqlite").write_bytes(b"garbage" * 1000)
    elif trouble == "reindexed":
        await store.reindex()
    else:
        shutil.rmtree(index)
    if trouble == "stale":
        shutil.copytree(tmp_path / "backup", index)
    await assert_knows_the_history(FileStore(store.folder))


async def test_a_call_does_not_start_on_a_claim_that_a_rebuild_has_lost(tmp_path):
    a = await Script(FileStore(tmp_path), "a").begin()
    assert await a.ask() is None
    await a.store.reindex()
    with pytest.raises(JournalWriteError, match="the ledger was rebuilt"):
        await a.add(ev.Proposed("c", "step", "refund", {"order": 7}), ev.CallStarted("c", "refund"))
    await a.stop()


async def test_a_step_with_no_identity_writes_nothing_to_the_database(tmp_path):
    a = await Script(FileStore(tmp_path), "a").begin()
    await a.do("first", identity=False)
    [(connection, _)] = [each for path, each in folder_database._connections.items() if str(tmp_path) in path]
    before = connection.total_changes
    for number in range(5):
        await a.do(f"c{number}", number, identity=False)
    assert connection.total_changes == before
    await a.stop()


@pytest.mark.parametrize("seed", range(12))
async def test_a_power_cut_that_takes_any_last_commits_loses_no_start_and_strands_no_claim(tmp_path, seed):
    disk, database = Disk(), SimulatedDatabase()
    disk.database = lambda home: database
    await with_history(store := FileStore(tmp_path, disk))
    cut = await Script(store, "cut").begin()
    await cut.start("started", 4)
    await cut.ask("unstarted", 5, amount=1)
    await cut.stop()
    database.lose_power(random.Random(seed))
    disk.stamp = lambda folder: f"another boot {Disk().stamp(folder)}"
    await assert_knows_the_history(store)
    after = await Script(store, "after").begin()
    assert (await after.rivals(order=4), await after.rivals(order=5)) == ({"cut": "unknown"}, {})
    await after.stop()


async def race(where, name, paid, orders, limit):
    """Claim each order, and note every one that is really paid."""
    store = open_store(where)
    script = await Script(store, name).begin()
    for order in orders:
        with suppress(AssertionError):  # It was refused.
            await script.start(f"c{order}", order, amount=1, limit=limit, per=HOUR)
            os.write(paid, b"%d\n" % order)
            await script.finish(f"c{order}")
    await script.end()


def racer(where, name, paid, seed, orders, limit):
    return in_child(lambda: race(where, name, paid, random.Random(seed).sample(range(orders), orders), limit))


@pytest.fixture
def paid(tmp_path):
    descriptor = os.open(tmp_path / "paid", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    yield descriptor
    os.close(descriptor)


@pytest.mark.slow
async def test_sixteen_forked_processes_pay_each_order_once_and_fill_a_cap_exactly(any_store, tmp_path, paid):
    await open_store(any_store).ended_holds()
    children = [racer(any_store, f"s{n}", paid, n, 20, 15) for n in range(16)]
    assert [(await asyncio.to_thread(os.waitpid, pid, 0))[1] for pid in children] == [0] * 16
    orders = (tmp_path / "paid").read_text().split()
    assert len(orders) == len(set(orders)) == 15


@pytest.mark.slow
async def test_kills_at_any_instant_lose_no_started_claim_and_strand_no_other(any_store, tmp_path, paid):
    chance, orders = random.Random(0), 300
    for round in range(20):
        before = os.fstat(paid).st_size
        children = [racer(any_store, f"s{round}-{n}", paid, chance.random(), orders, orders) for n in range(3)]
        async with asyncio.timeout(60):
            while os.fstat(paid).st_size == before and before < 3 * orders:
                await asyncio.sleep(0.001)
        for pid in children:
            await asyncio.sleep(chance.random() * 0.004)
            os.kill(pid, signal.SIGKILL)
        assert {os.waitpid(pid, 0)[1] for pid in children} <= {0, signal.SIGKILL}
    await asyncio.sleep(0.5)  # For a server to see that the last connections have gone.
    await race(any_store, "last", paid, range(orders), orders)
    payments = Counter(map(int, (tmp_path / "paid").read_text().split()))
    effects = await outlast.effects(store=open_store(any_store), limit=None)
    assert max(payments.values()) == 1
    assert sorted(effect.arguments["order"] for effect in effects) == list(range(orders))
    assert all(effect.state == "unknown" or payments[effect.arguments["order"]] for effect in effects)
    assert {effect.state for effect in effects} == {"done", "unknown"}


async def test_a_copy_moves_a_sessions_effects_and_what_a_tombstone_retains(any_store, tmp_path):
    source, destination = FileStore(tmp_path / "source"), open_store(any_store)
    await with_history(source)
    for id in "a", "gone":
        await move(id, source, destination)
    await assert_knows_the_history(destination)
    assert [len(await outlast.effects(store=store)) for store in (source, destination)] == [0, 2]
    await move("a", destination, source)
    await assert_knows_the_history(source)
    assert [len(await outlast.effects(store=store)) for store in (source, destination)] == [2, 0]


async def test_a_tombstone_that_retains_many_effects_is_still_one(any_store):
    a = await Script(store := open_store(any_store), "a").begin()
    for order in range(30):
        await a.do(f"c{order}", order)
    await a.end()
    await Session("a", store=store).delete()
    with pytest.raises(outlast.SessionEnded, match="deleted"):
        await store.post("a", b"{}")
    assert [event.type async for event in Session("a", store=store).events()].count("retained") == 30
