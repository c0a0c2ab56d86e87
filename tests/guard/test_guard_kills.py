"""The guard across real processes, judged by a ledger file."""

import asyncio
import json
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from datetime import timedelta

import pytest

from outlast import CallRefused, Guard, Happened, Held, NotHappened, tool
from outlast.core.calls import claiming
from outlast.journal import FileStore
from outlast.runtime.sessions.journal import Journal
from outlast.testing import Clock
from tests.support import forks, guarded
from tests.support.agents import events_of
from tests.support.command import ROOT, Outlast
from tests.support.disks import CancellingDisk
from tests.support.served import Served

SCOPE = "thread 1"
FIRST = ("7", {"call_id": "c1", "reply": "r1", "seen": []})
REPEATS = {
    "same id": ({"order": "7"}, FIRST[1]),
    "new id": ({"order": "7"}, {"call_id": "c2", "reply": "r2", "seen": []}),
    "reworded": ({"order": "7", "note": "again"}, {"call_id": "c2", "reply": "r2", "seen": []}),
}


class Shop:
    def __init__(self, store, folder):
        self.store, self.ledger = store, str(folder / "ledger")
        self.guard = Guard(store)
        self.session = self.guard.session(SCOPE)

    @contextmanager
    def process(self, calls=(FIRST,), **how):
        orders = json.dumps({"store": self.store, "ledger": self.ledger, "calls": calls, **how})
        command = [sys.executable, "-m", "tests.support.guarded", orders]
        with forks.Popen(command, cwd=ROOT, preload=["outlast.toolsets.hints", "outlast.journal.postgres"]) as process:
            try:
                yield process
            finally:
                process.kill()

    def kill(self, point):
        with self.process(die=point) as process:
            assert process.wait() == -signal.SIGKILL

    async def repeat(self, kind, verify=False):
        arguments, how = REPEATS[kind]
        return await self.guard.call(guarded.payment(self.ledger, verify), arguments, scope=SCOPE, **how)

    async def paying(self, process):
        while not self.paid:
            assert process.poll() is None
            await asyncio.sleep(0.01)

    @property
    def paid(self):
        return [order for order, _ in guarded.lines(self.ledger)]


@pytest.fixture
def shop(any_store, tmp_path):
    return Shop(any_store, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", REPEATS)
@pytest.mark.parametrize("point", ["before the effect", "after the effect", "after the return"])
async def test_a_kill_at_any_point_leaves_one_payment(shop, point, kind):
    shop.kill(point)
    if point != "after the return":
        with pytest.raises(Held) as held:
            await shop.repeat(kind)
        assert shop.paid == ([] if point == "before the effect" else ["7"])
        await shop.session.resolve(held.value.pending.id, Happened("paid") if shop.paid else NotHappened())
    if kind == "reworded" and shop.paid:
        with pytest.raises(Held, match="may be a repeat"):
            await shop.repeat(kind)
    else:
        assert await shop.repeat(kind) == "paid"
    assert shop.paid == ["7"]


@pytest.mark.slow
@pytest.mark.parametrize("point", ["before the effect", "after the effect"])
async def test_verify_needs_no_person(shop, point):
    shop.kill(point)
    assert await shop.repeat("new id", verify=True) == "paid"
    assert shop.paid == ["7"]
    assert (await shop.guard.store.summary(shop.session.id)).settled


async def test_a_call_is_in_doubt_only_once_its_process_is_gone(shop, monkeypatch):
    monkeypatch.setattr(claiming, "RUNNING_SECONDS", 600)
    with shop.process(pause=True) as process:
        await shop.paying(process)
        with pytest.raises(Held) as other:
            await shop.guard.call(tool(lambda: None, name="other", approval=True), scope=SCOPE)
        await shop.session.deny(other.value.pending.id)  # An operator takes the writer, and recovers what it can.
        assert await shop.session.pending() == []
        assert "doubt" not in [event.type async for event in shop.session.events()]
        repeat = asyncio.create_task(shop.repeat("new id"))
        assert not (await asyncio.wait([repeat], timeout=0.1))[0]
    with pytest.raises(Held) as held:
        await repeat
    assert not held.value.pending.still_running
    assert shop.paid == ["7"]


@pytest.mark.slow
async def test_a_repeat_gets_the_result_of_a_call_that_another_process_is_running(shop):
    with shop.process(pause=True) as process:
        await shop.paying(process)
        repeat = asyncio.create_task(shop.repeat("new id"))
        assert not (await asyncio.wait([repeat], timeout=0.1))[0]
        open(f"{shop.ledger}.go", "w").close()
        assert await repeat == "paid"
        assert process.wait() == 0
    assert shop.paid == ["7"]


@pytest.mark.slow
async def test_two_processes_with_the_same_calls_make_each_once_and_are_never_held(shop):
    calls = [(str(n), {"call_id": f"c{n}"}) for n in range(40)]
    with shop.process(calls) as one, shop.process(calls[::-1] + calls) as other:
        assert (one.wait(), other.wait()) == (0, 0)
    assert sorted(shop.paid, key=int) == [order for order, _ in calls]
    assert (await shop.guard.store.summary(shop.session.id)).settled


async def test_an_operator_finds_and_resolves_a_killed_call_that_nobody_has_repeated(tmp_path):
    shop = Shop(str(tmp_path / "store"), tmp_path)
    shop.kill("after the effect")
    [summary] = await shop.guard.store.summaries(unsettled=True)
    assert (summary.is_scope, summary.runnable, summary.undecided) == (True, False, 1)
    outlast = Outlast(tmp_path, OUTLAST_STORE=shop.store)
    [pending] = await shop.session.pending()
    assert pending.id in outlast("pending").stdout
    outlast("resolve", summary.id, pending.id, "--happened", "--output", "paid")
    assert "Resolved by a person" in outlast("show", summary.id).stdout
    assert await shop.repeat("new id") == "paid"
    assert shop.paid == ["7"]


@pytest.mark.slow
async def test_the_server_shows_and_decides_a_scope_and_never_runs_it(tmp_path):
    shop = Shop(str(tmp_path / "store"), tmp_path)
    shop.kill("after the effect")
    with pytest.raises(Held) as held:
        await shop.repeat("new id")
    pending = held.value.pending
    with Served(tmp_path) as served:
        assert pending.id in served.client.get(f"sessions/{pending.session_id}").text
        answer = {"happened": True, "output": "paid"}
        served.client.post(
            f"sessions/{pending.session_id}/pending/{pending.id}/resolve", json=answer
        ).raise_for_status()
    assert await shop.repeat("new id") == "paid"
    assert shop.paid == ["7"]


async def test_a_live_process_records_the_end_of_its_call_once_the_disk_has_room(tmp_path):
    shop = Shop(str(tmp_path / "store"), tmp_path)
    with shop.process(fill_disk=True) as process:
        await shop.paying(process)
        assert await shop.repeat("same id") == "paid"
        assert process.poll() is None and shop.paid == ["7"]


async def test_a_scope_forgets_the_doubts_that_can_no_longer_matter(tmp_path):
    @tool(identity=["order"])
    def pay(order: int) -> None:
        raise TimeoutError

    guard = Guard(tmp_path)
    session = guard.session(SCOPE)
    for order in range(5):
        with pytest.raises(TimeoutError):
            await guard.call(pay, {"order": order}, scope=SCOPE, call_id=f"a{order}", reply="a", seen=[])
        await session.resolve((await session.pending())[0].id, Happened("paid"))
        assert await guard.call(pay, {"order": order}, scope=SCOPE, call_id=f"b{order}", reply="b", seen=[]) == "paid"
        await guard.call(
            tool(lambda: 1, name="look", read_only=True),
            scope=SCOPE,
            call_id=f"c{order}",
            reply="c",
            seen=[f"b{order}"],
        )
    await (journal := Journal(guard.store, session.id)).refresh()
    assert journal.state.shared.doubts == {}


@pytest.mark.parametrize("hours", [23, 25])
async def test_with_no_history_a_result_counts_as_lost_for_a_day_after_its_process_has_ended(shop, hours):
    async def again(id):
        return await shop.guard.call(guarded.payment(shop.ledger), {"order": "7"}, scope=SCOPE, call_id=id)

    with shop.process([("7", {"call_id": "c1"})]) as process:
        assert process.wait() == 0
    while await shop.guard.store.process_state(await started_by(shop.session)) == "alive":
        await asyncio.sleep(0.01)
    with Clock() as clock:
        clock.advance(timedelta(hours=hours))
        for _ in range(2 * (hours < 24)):  # A retried job repeats its call id, and gets the same notice.
            with pytest.raises(CallRefused, match="did take effect"):
                await again("c2")
        assert shop.paid == ["7"]
        assert await again("c3") == "paid" and shop.paid == ["7", "7"]


async def test_a_process_that_is_given_the_recorded_result_has_seen_it(tmp_path):
    shop = Shop(str(tmp_path / "store"), tmp_path)
    with shop.process([("7", {"call_id": "c1"})]) as process:
        assert process.wait() == 0
    for id in "c1", "c2":
        assert await shop.guard.call(guarded.payment(shop.ledger), {"order": "7"}, scope=SCOPE, call_id=id) == "paid"
    assert shop.paid == ["7", "7"]


@pytest.mark.parametrize("id", ["c2", "c3"])
async def test_a_notice_counts_as_lost_once_its_process_has_ended(tmp_path, id):
    async def again(id):
        return await shop.guard.call(guarded.payment(shop.ledger), {"order": "7"}, scope=SCOPE, call_id=id)

    shop = Shop(str(tmp_path / "store"), tmp_path)
    for call_id, point in ("c1", "after the return"), ("c2", "at a notice"):
        with shop.process([("7", {"call_id": call_id})], die=point) as process:
            assert process.wait() == -signal.SIGKILL
    with suppress(CallRefused):
        await again(id)
    assert shop.paid == ["7"]
    assert await again("c4") == "paid" and shop.paid == ["7", "7"]


async def test_a_notice_counts_for_good_once_its_process_has_exited_by_itself(any_store, tmp_path):
    shop = Shop(any_store, tmp_path)

    def exit_code(call_id, die=None):
        orders = {"store": shop.store, "ledger": shop.ledger, "calls": [("7", {"call_id": call_id})], "die": die}
        command = [sys.executable, "-m", "tests.support.guarded", json.dumps(orders)]
        return subprocess.run(command, cwd=ROOT, capture_output=True).returncode

    assert [exit_code("c1"), exit_code("c2", "by an exception at a notice"), exit_code("c3")] == [0, 1, 1]
    assert shop.paid == ["7"]
    assert exit_code("c4") == 0 and shop.paid == ["7", "7"]


async def test_a_recorded_result_whose_caller_was_cancelled_is_still_unseen(tmp_path):
    tasks = []
    shop = Shop(str(tmp_path / "store"), tmp_path)
    with shop.process([("7", {"call_id": "c1"})], die="after the return") as process:
        assert process.wait() == -signal.SIGKILL
    guard, pay = (
        Guard(FileStore(shop.store, CancellingDisk(tmp_path / "store", b'"seen"', tasks))),
        guarded.payment(shop.ledger),
    )
    tasks.append(asyncio.create_task(guard.call(pay, {"order": "7"}, scope=SCOPE, call_id="c1")))
    with pytest.raises(asyncio.CancelledError):
        await tasks[0]
    with suppress(CallRefused):
        await guard.call(pay, {"order": "7"}, scope=SCOPE, call_id="c2")
    assert shop.paid == ["7"]


async def started_by(session):
    return (await events_of(session, "call_started"))[0].owner
