"""The guard in one process. Every test is judged by a ledger of effects."""

import asyncio
import gc
import os
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from outlast import (
    Agent,
    CallRefused,
    Cap,
    Guard,
    Happened,
    Held,
    NotHappened,
    OutcomeUnknown,
    OutlastError,
    SessionBusy,
    ToolContext,
    UsageError,
    current_key,
    otel,
    tool,
)
from outlast.admin.moving import move
from outlast.core.calls import claiming
from outlast.errors import ToolError
from outlast.guard.host import Host, HostCall, RecordedResult
from outlast.journal import FileStore
from outlast.journal.disk import Disk
from outlast.runtime.guarded import scopes
from outlast.testing import Clock, ScriptedModel
from tests.support.agents import events_of
from tests.support.disks import CancellingDisk


class Shop:
    """`faults` are raised in turn, each after its refund has been paid."""

    def __init__(self, store, *faults, **options):
        self.guard, self.ledger, self.keys, self.faults = Guard(store), [], [], list(faults)
        self.session = self.guard.session("s")
        self.entered, self.may_finish = asyncio.Event(), asyncio.Event()
        self.may_finish.set()

        @tool(**options)
        async def refund(order: str, note: str = "") -> dict:
            self.ledger.append(order)
            self.keys.append(current_key())
            number = len(self.ledger)
            self.entered.set()
            await self.may_finish.wait()
            if self.faults:
                raise self.faults.pop(0)
            return {"refund": number}

        self.refund = refund

    async def call(self, id, order="7", note="", **how):
        return await self.guard.call(self.refund, {"order": order, "note": note}, scope="s", call_id=id, **how)

    async def held(self, id, order="7", note="", **how):
        with pytest.raises(Held) as raised:
            await self.call(id, order, note, **how)
        return raised.value.pending

    async def notice(self, id, order="7", note="", **how):
        with pytest.raises(CallRefused, match="did take effect") as raised:
            await self.call(id, order, note, **how)
        return str(raised.value)

    async def doubt(self, id="c1", **how):
        with pytest.raises(TimeoutError):
            await self.call(id, **how)

    async def running(self, id="c1", **how):
        self.may_finish.clear()
        task = asyncio.create_task(self.call(id, **how))
        await self.entered.wait()
        return task


async def test_the_same_id_and_arguments_replay_and_anything_else_runs(any_store):
    shop = Shop(any_store)
    assert [await shop.call("c1"), await shop.call("c1")] == [{"refund": 1}] * 2
    await shop.call("c1", "8")
    await shop.call("c2")
    await shop.call(None)
    await shop.call(None)
    assert shop.ledger == ["7", "8", "7", "7", "7"]
    assert len(set(shop.keys)) == 5
    summary = await shop.guard.store.summary(shop.session.id)
    assert (summary.is_scope, summary.state, summary.settled) == (True, "idle", True)


async def test_every_result_of_a_long_scope_replays(any_store):
    guard, ledger = Guard(any_store), []

    def export(size: int):
        ledger.append(size)
        return "é" * size

    sizes = [1, 9_000, 2, 70_000, 3, 20_000, 4, 40_000, 5]
    for size in sizes * 2:
        assert await guard.call(export, {"size": size}, scope="s", call_id="c") == "é" * size
    assert ledger == sizes


async def test_any_string_is_a_scope_of_its_own(tmp_path):
    guard, ledger = Guard(tmp_path / "store"), []

    def note(text: str):
        ledger.append(text)

    names = ["a", "A", "a/", "../a", " ", "\x00", "\ud800", "\ud801", "é" * 10_000, "x" * 200 + "1", "x" * 200 + "2"]
    for scope in names * 2:
        await guard.call(note, {"text": "x"}, scope=scope, call_id="c")
    assert len(ledger) == len(await guard.store.summaries()) == len(names)
    assert os.listdir(tmp_path) == ["store"]


@pytest.mark.parametrize(
    "how",
    [{"scope": ""}, {"scope": None}, {"call_id": 7}, {"seen": []}, {"arguments": [1]}, {"arguments": {"a": object()}}],
)
async def test_bad_requests_are_refused_before_anything_is_written(tmp_path, how):
    shop = Shop(tmp_path)
    with pytest.raises(UsageError):
        await shop.guard.call(shop.refund, **{"arguments": {"order": "7"}, "scope": "s"} | how)
    assert shop.ledger == await shop.guard.store.summaries() == []


async def test_what_a_guard_cannot_honour_is_refused(tmp_path):
    for options in {"resumable": True}, {"background": True}, {"undo": print}:
        with pytest.raises(UsageError, match=f"`{min(options)}` works only"):
            await Shop(tmp_path, **options).call("c1")
    with pytest.raises(UsageError, match="no option 'identiy'"):
        Guard(tmp_path, tools={"refund": {"identiy": ["order"]}})
    with pytest.raises(CallRefused, match="arguments are invalid"):
        await Shop(tmp_path).call("c1", order=["7"])
    with pytest.raises(UsageError, match="No guarded call"):
        current_key()


async def test_a_scope_takes_no_message_signal_or_turn(tmp_path):
    shop = Shop(tmp_path)
    await shop.call("c1")
    as_an_agents = Agent(ScriptedModel(["Hello."])).session(shop.session.id, store=tmp_path)
    for verb in shop.session.send, shop.session.signal, shop.session.run, as_an_agents.send, as_an_agents.run:
        with pytest.raises(UsageError):
            await verb("hello")
    assert await shop.call("c2") == {"refund": 2}


async def test_each_attempt_has_a_span_and_a_replay_has_none(tmp_path):
    exporter, provider, shop = InMemorySpanExporter(), TracerProvider(), Shop(tmp_path)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    otel.configure(tracer_provider=provider)
    try:
        assert await shop.call("c1") == await shop.call("c1")
        shop.faults.append(TimeoutError())
        await shop.doubt("c2")
    finally:
        otel.configure()
    spans = exporter.get_finished_spans()
    assert [
        (each.name, each.attributes["gen_ai.tool.call.id"], each.attributes.get("error.type")) for each in spans
    ] == [
        ("execute_tool refund", "c1", None),
        ("execute_tool refund", "c2", "outcome_unknown"),
    ]


def test_a_sync_caller_keeps_its_thread_its_result_and_its_exception(tmp_path):
    guard, database, error = Guard(tmp_path, deps="deps"), sqlite3.connect(":memory:"), KeyError("gone")
    rows = iter([1, 2])

    def read(ctx: ToolContext):
        database.execute("select 1")  # It works only in the thread that made it.
        asyncio.run(asyncio.sleep(0))
        assert (ctx.deps, ctx.idempotency_key) == ("deps", current_key())
        return rows

    def fail():
        raise error

    async def under_a_loop():
        return guard.call_sync(tool(lambda: threading.get_ident(), name="where"), scope="s")

    assert guard.call_sync(read, scope="s") is rows
    assert list(rows) == [1, 2]
    with pytest.raises(KeyError) as raised:
        guard.call_sync(fail, scope="s")
    assert raised.value is error
    assert asyncio.run(under_a_loop()) == threading.get_ident()
    database.close()


async def test_a_plain_failure_may_run_again_under_the_same_id(tmp_path):
    shop = Shop(tmp_path, ToolError("declined"))
    with pytest.raises(ToolError, match="declined"):
        await shop.call("c1")
    assert await shop.call("c1") == {"refund": 2}


# Doubts


@pytest.mark.parametrize("id", ["c1", "c2", None])
async def test_a_doubt_holds_a_repeat_until_it_is_resolved(any_store, id):
    shop = Shop(any_store, TimeoutError())
    await shop.doubt()
    pending = await shop.held(id)
    assert (pending.kind, pending.idempotency_key) == ("unknown_outcome", shop.keys[0])
    size = len(await shop.guard.store.read(shop.session.id))
    assert [await shop.held(id)] == await shop.session.pending() == [pending]
    assert len(await shop.guard.store.read(shop.session.id)) == size
    summary = await shop.guard.store.summary(shop.session.id)
    assert (summary.state, summary.undecided, summary.runnable) == ("waiting", 1, False)

    await shop.session.resolve(pending.id, Happened({"refund": "found"}))
    assert [await shop.call(id), await shop.call("c1")] == [{"refund": "found"}] * 2
    await shop.call("c3", "8")
    assert shop.ledger == ["7", "8"]
    assert (await shop.guard.store.summary(shop.session.id)).settled


async def test_a_call_that_did_not_happen_runs_once_under_its_key(tmp_path):
    shop = Shop(tmp_path, TimeoutError())
    await shop.doubt()
    await shop.session.resolve((await shop.session.pending())[0].id, NotHappened())
    assert await shop.call("c2") == await shop.call("c1") == {"refund": 2}
    await shop.call("c3")
    assert shop.keys[0] == shop.keys[1] != shop.keys[2]


async def test_a_reworded_repeat_stays_held_when_another_caller_takes_the_result(tmp_path):
    shop = Shop(tmp_path, TimeoutError())
    await shop.doubt()
    first = await shop.held("c2", note="again")
    await shop.session.resolve(first.id, Happened({"refund": 1}))
    assert await shop.call("c1") == {"refund": 1}
    second = await shop.held("c2", note="again")
    assert second.id != first.id
    await shop.session.deny(second.id, "It is the same refund.")
    for _ in range(2):
        with pytest.raises(CallRefused, match=r"same refund.*did take effect"):
            await shop.call("c2", note="again")
    assert shop.ledger == ["7"]


async def test_identity_from_the_option_map_lets_other_orders_run(tmp_path):
    shop = Shop(tmp_path, TimeoutError())
    shop.guard = Guard(tmp_path, tools={"refund": {"identity": ["order"]}})
    await shop.doubt()
    await shop.call("c2", "8")
    await shop.held("c3", note="again")
    assert shop.ledger == ["7", "8"]


async def test_a_doubt_follows_an_alias(tmp_path):
    await Shop(tmp_path, TimeoutError()).doubt()
    await Shop(tmp_path, name="pay_back", aliases=["refund"]).held("c2")


async def test_ask_holds_at_once(tmp_path):
    shop = Shop(tmp_path, TimeoutError(), if_interrupted="ask")
    await shop.session.approve((await shop.held("c1")).id)
    assert await shop.call("c1") == {"refund": 2}


async def test_retry_uses_one_key_and_stops_after_three_attempts(tmp_path, monkeypatch):
    monkeypatch.setattr("outlast.core.calls.interruptions.FIRST_BACKOFF", 0)
    shop = Shop(tmp_path, *[TimeoutError()] * 4, if_interrupted="retry")
    await shop.doubt()
    await shop.held("c2")
    await shop.session.approve((await shop.held("c3", "8")).id)
    assert await shop.call("c3", "8") == {"refund": 5}
    assert shop.keys == [shop.keys[0]] * 3 + [shop.keys[3]] * 2


async def test_a_read_only_call_is_never_in_doubt(tmp_path):
    shop = Shop(tmp_path, TimeoutError(), read_only=True)
    await shop.doubt()
    assert await shop.session.pending() == []
    assert await shop.call("c2", reply="r", seen=[]) != await shop.call("c3", reply="r2", seen=[])


async def test_verify_settles_a_doubt_within_the_call(tmp_path):
    shop = Shop(tmp_path, TimeoutError(), verify=lambda ctx, arguments: Happened({"keys": [ctx.idempotency_key]}))
    assert await shop.call("c1") == {"keys": shop.keys}


async def test_absence_counts_only_after_the_call_has_settled(tmp_path):
    shop = Shop(tmp_path, TimeoutError(), verify=lambda *_: NotHappened(), settle=60)
    with Clock() as clock:
        await shop.doubt()
        await shop.held("c1")
        clock.advance(timedelta(seconds=61))
        assert await shop.call("c1") == {"refund": 2}
    assert shop.keys[0] == shop.keys[1]


async def test_fails_on_makes_other_errors_doubts(tmp_path):
    shop = Shop(tmp_path, KeyError(), fails_on=[ValueError])
    with pytest.raises(KeyError):
        await shop.call("c1")
    await shop.held("c1")


async def test_a_thread_that_outlives_its_timeout_answers_the_repeat(tmp_path):
    guard, ledger, go_on = Guard(tmp_path), [], threading.Event()

    @tool(timeout=0.02)
    def slow():
        go_on.wait()
        ledger.append("paid")
        return "late"

    with pytest.raises(OutcomeUnknown, match="timed out"):
        await guard.call(slow, scope="s", call_id="c1")
    assert (await guard.session("s").pending())[0].still_running
    go_on.set()
    while await guard.session("s").pending():
        await asyncio.sleep(0.01)
    assert await guard.call(slow, scope="s", call_id="c2") == "late"
    assert ledger == ["paid"]


async def test_a_late_result_still_answers_after_the_retry_has_failed(tmp_path, monkeypatch):
    monkeypatch.setattr("outlast.core.calls.interruptions.FIRST_BACKOFF", 0)
    guard, ledger, retried = Guard(tmp_path), [], threading.Event()

    @tool(timeout=0.3, if_interrupted="retry")
    def slow(ctx: ToolContext):
        if ctx.attempt == 1:
            retried.wait()
            ledger.append(ctx.idempotency_key)
            return "late"
        retried.set()
        while asyncio.run(guard.session("s").pending()):
            time.sleep(0.005)
        raise ToolError("The key is in use.")

    with suppress(ToolError):
        await guard.call(slow, scope="s", call_id="c1")
    assert await guard.call(slow, scope="s", call_id="c2") == "late"
    assert len(ledger) == 1


@pytest.mark.parametrize("passes", range(0, 60, 3))
async def test_cancelling_at_any_point_repeats_nothing_and_invents_no_doubt(tmp_path, passes):
    shop = Shop(tmp_path)
    task = asyncio.create_task(shop.call("c1"))
    for _ in range(passes):
        await asyncio.sleep(0.0002)
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    assert await shop.call("c1") == {"refund": 1}


@pytest.mark.parametrize("id", ["c1", "c2", None])
async def test_a_result_whose_caller_was_cancelled_while_it_was_stored_answers_the_repeat(tmp_path, id):
    class CancellingAfterRefund(Disk):
        async def offload(self, function, *args, **_):
            if shop.ledger and tasks:
                tasks.pop().cancel()
                await asyncio.sleep(0)
            return function(*args)

    shop = Shop(FileStore(tmp_path, CancellingAfterRefund()), identity=["order"])
    tasks = [asyncio.create_task(shop.call("c1"))]
    with pytest.raises(asyncio.CancelledError):
        await tasks[0]
    assert await shop.call(id) == {"refund": 1}
    assert await shop.call("c4") == {"refund": 2}


async def test_a_call_that_is_cancelled_as_its_start_is_stored_holds_nothing_and_uses_no_cap(tmp_path):
    tasks = []
    shop = Shop(
        FileStore(tmp_path, CancellingDisk(tmp_path, b"call_started", tasks)), identity=["order"], caps=[Cap(1)]
    )
    tasks.append(asyncio.create_task(shop.call("c1")))
    with pytest.raises(asyncio.CancelledError):
        await tasks[0]
    assert shop.ledger == []
    await shop.guard.call(shop.refund, {"order": "7"}, scope="another")
    await shop.held("c1")
    assert shop.ledger == ["7"]


async def test_a_call_that_arrived_before_its_twin_was_answered_has_not_seen_that_answer(tmp_path):
    shop = Shop(tmp_path)
    task = await shop.running()
    task.cancel()
    await asyncio.wait([task])
    shop.may_finish.set()
    [doubt] = await shop.session.pending()
    await shop.session.resolve(doubt.id, Happened({"refund": 1}))
    twins = [shop.call(None), shop.call(None)]
    first, second = await asyncio.gather(*twins, return_exceptions=True)
    assert first == {"refund": 1} and isinstance(second, CallRefused)
    assert shop.ledger == ["7"]


async def test_a_call_whose_notice_was_lost_does_not_run_beside_its_sibling(tmp_path):
    shop = Shop(tmp_path)
    await shop.call("c1", reply="r1", seen=[])
    await shop.notice("c2", reply="r1", seen=[])
    await shop.notice("c2", reply="r1", seen=["c1"])
    assert shop.ledger == ["7"]


async def test_cancelling_a_running_tool_leaves_a_doubt(tmp_path):
    shop = Shop(tmp_path)
    task = await shop.running()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert "cancelled" in (await shop.held("c2")).message


# Approvals


async def test_an_approval_covers_one_run_of_those_arguments_under_any_id(any_store):
    shop = Shop(any_store, approval=lambda arguments: arguments["order"] != "free")
    await shop.call("c0", "free")
    await shop.session.approve((await shop.held("c1")).id)
    await shop.held("c1", "8")
    await shop.call("c2")
    await shop.held("c3")
    assert shop.ledger == ["free", "7"]


async def test_freeing_a_held_call_does_not_approve_it(tmp_path):
    await Shop(tmp_path, TimeoutError()).doubt()
    shop = Shop(tmp_path, approval=True)
    await shop.session.approve((await shop.held("c2")).id)
    assert (await shop.held("c2")).kind == "approval"


async def test_an_edited_call_runs_as_edited_and_replays_as_asked(tmp_path):
    shop = Shop(tmp_path, approval=True)
    with pytest.raises(UsageError, match="order"):
        await shop.session.approve((await shop.held("c1")).id, arguments={"order": ["wrong"]})
    await shop.session.approve((await shop.held("c1")).id, arguments={"order": "8"})
    assert await shop.call("c1") == await shop.call("c1")
    assert shop.ledger == ["8"]


async def test_an_approval_expires(tmp_path):
    shop = Shop(tmp_path, approval=True, approval_timeout=60)
    with Clock() as clock:
        await shop.held("c1")
        clock.advance(timedelta(seconds=61))
        assert await shop.session.pending() == []
        with pytest.raises(CallRefused, match="expired"):
            await shop.call("c1")


# Seen and unseen results


async def test_an_unseen_result_answers_an_equal_repeat_and_holds_another(any_store):
    shop = Shop(any_store)
    await shop.call("c1", reply="r1", seen=[])
    await shop.held("c2", note="again", reply="r2", seen=[])
    assert await shop.call("c3", reply="r3", seen=[]) == {"refund": 1}
    assert await shop.call("c4", reply="r4", seen=["c3"]) == {"refund": 2}


async def test_a_seen_result_is_never_returned_again_even_if_the_history_is_trimmed(tmp_path):
    shop = Shop(tmp_path)
    await shop.call("c1", reply="r1", seen=[])
    await Host(shop.guard).mark_seen("s", ["c1"])
    again = HostCall("s", "refund", {"order": "7", "note": ""}, "c1", "r2", seen=[])
    assert (await Host(shop.guard).run(again, lambda _: "a new action")).is_notice


async def test_a_loop_that_has_gone_back_to_before_a_seen_result_gets_a_notice(tmp_path):
    shop = Shop(tmp_path)
    await shop.call("c1", reply="r1", seen=[])
    await shop.call("c2", "8", reply="r2", seen=["c1"])
    await shop.notice("c3", reply="r3", seen=["c2"])
    await shop.notice("c4", reply="r4", seen=["c2"])  # It has lost the first notice too.
    assert shop.ledger == ["7", "8"]
    assert await shop.call("c5", reply="r5", seen=["c2", "c4"]) == {"refund": 3}


async def test_a_reply_has_not_seen_a_result_that_it_shares_with_another_reply(tmp_path):
    shop = Shop(tmp_path)
    shop.may_finish.clear()
    first = asyncio.create_task(shop.call("a", reply="r1"))
    await shop.entered.wait()
    second = asyncio.create_task(shop.call("b", reply="r2"))
    while not any(event.type == "claimed" and event.call_id == "b" for event in await events_of(shop.session)):
        await asyncio.sleep(0.001)
    shop.may_finish.set()
    assert await first == await second == {"refund": 1}
    await shop.notice("a2", reply="r1")
    await shop.notice("b2", reply="r2")
    await shop.notice("a3", reply="r1")
    assert shop.ledger == ["7"]


async def test_a_notice_whose_caller_was_cancelled_is_given_again(tmp_path):
    tasks = []
    shop = Shop(FileStore(tmp_path, CancellingDisk(tmp_path, b"was not run", tasks)))
    await shop.call("c1", reply="r1", seen=[])
    await shop.call("c2", "8", reply="r2", seen=["c1"])
    tasks.append(asyncio.create_task(shop.call("c3", reply="r3", seen=["c2"])))
    with pytest.raises(asyncio.CancelledError):
        await tasks[0]
    await shop.notice("c4", reply="r4", seen=["c2"])
    assert shop.ledger == ["7", "8"]


async def test_a_reply_that_asks_twice_gets_one_effect_even_if_its_results_are_lost(tmp_path):
    shop = Shop(tmp_path)
    for reply in "r1", "r2":
        how = {"reply": reply, "seen": []}
        calls = [shop.call(id + reply, order, **how) for id, order in [("a", "7"), ("b", "7"), ("c", "8")]]
        answers = await asyncio.gather(*calls, return_exceptions=True)
        assert sorted(type(answer).__name__ for answer in answers) == ["CallRefused", "dict", "dict"]
    assert sorted(shop.ledger) == ["7", "8"]
    await shop.call("d", reply="r3", seen=["ar2", "br2", "cr2"])
    assert sorted(shop.ledger) == ["7", "7", "8"]


@pytest.mark.parametrize("seen", [None, ["a"]])
async def test_the_later_calls_of_a_reply_have_not_seen_the_results_of_its_first(tmp_path, seen):
    shop = Shop(tmp_path)
    await shop.call("a", reply="r1", seen=seen and [])
    for twin in "b", "c":
        assert '{"refund":1}' in await shop.notice(twin, reply="r1", seen=seen)
    assert await shop.call("d", reply="r2", seen=seen) == {"refund": 2}


async def test_a_notice_about_a_lost_result_counts_once_the_history_has_it(tmp_path):
    shop = Shop(tmp_path, identity=["order"])
    await shop.call("a", reply="r1", seen=[])
    await shop.notice("b", note="reworded", reply="r2", seen=[])
    await shop.notice("c", note="reworded", reply="r3", seen=[])
    assert await shop.call("d", note="reworded", reply="r4", seen=["c"]) == {"refund": 2}


async def lose_a_result_twice(shop):
    for id, reply in ("a", "r1"), ("b", "r2"), ("c", "r3"):
        assert await shop.call(id, reply=reply, seen=[]) == {"refund": 1}


async def test_a_result_that_was_lost_twice_counts_once_the_history_has_it(tmp_path):
    await lose_a_result_twice(shop := Shop(tmp_path))
    assert await shop.call("d", reply="r4", seen=["c"]) == {"refund": 2}


async def test_a_reply_has_not_seen_its_own_answer_however_often_that_was_lost_before(tmp_path):
    await lose_a_result_twice(shop := Shop(tmp_path))
    await shop.notice("d", reply="r3", seen=["b", "c"])
    assert shop.ledger == ["7"]


async def test_a_call_that_was_answered_does_not_run_when_a_second_worker_makes_it(tmp_path):
    await lose_a_result_twice(shop := Shop(tmp_path))
    assert await shop.call("b", reply="r2", seen=["a"]) == {"refund": 1}  # The first worker has saved "a" after all.
    assert shop.ledger == ["7"]


@pytest.mark.parametrize("trims", [False, True])
async def test_a_slow_worker_gets_its_own_result_and_not_a_later_one_that_was_lost(tmp_path, trims):
    shop = Shop(tmp_path)

    async def call(id, seen):
        if not trims:
            return await shop.call(id, reply=f"reply-{id}", seen=seen)
        request = HostCall("s", "refund", {"order": "7"}, id, f"reply-{id}", seen, visible=seen)
        answer = await Host(shop.guard).run(request, lambda arguments: shop.refund.function(**arguments))
        return answer.value if isinstance(answer, RecordedResult) else answer

    answers = [await call("a", []), await call("b", ["a"]), await call("a", []), await call("c", ["a"])]
    assert [answer["refund"] for answer in answers] == [1, 2, 1, 2]


async def test_a_reply_cannot_ask_twice_although_another_has_acted_in_between(tmp_path):
    shop = Shop(tmp_path, identity=["order"])
    await shop.call("a", reply="r1")
    await shop.call("b", reply="r2")
    await shop.notice("c", note="reworded", reply="r1")
    assert await shop.call("d", reply="r3") == {"refund": 3}


class CancellingShop(Shop):
    def __init__(self, folder):
        self.tasks = []
        self.disk = CancellingDisk(folder, b"", self.tasks)
        super().__init__(FileStore(folder, self.disk), identity=["order"])

    async def cancelled(self, once_stored, id, **how):
        self.disk._mark = once_stored
        self.tasks.append(task := asyncio.create_task(self.call(id, **how)))
        with pytest.raises(asyncio.CancelledError):
            await task


async def test_a_reply_that_got_a_cancelled_callers_result_cannot_ask_twice(tmp_path):
    await (shop := CancellingShop(tmp_path)).cancelled(b"call_result", "a", reply="r1")
    assert await shop.call("b", reply="r2") == {"refund": 1}
    await shop.notice("c", reply="r2")
    assert await shop.call("d", reply="r3") == {"refund": 2}


@pytest.mark.parametrize(("once_stored", "id", "note"), [(b'"seen"', "a", ""), (b"was not run", "b", "reworded")])
async def test_a_result_is_not_seen_after_two_callers_were_cancelled(tmp_path, once_stored, id, note):
    await (shop := CancellingShop(tmp_path)).cancelled(b"call_result", "a")
    await shop.cancelled(once_stored, id, note=note)
    await shop.notice("c")
    assert await shop.call("d") == {"refund": 2}


async def test_replaying_an_earlier_call_does_not_deliver_a_cancelled_callers_result(tmp_path):
    await (shop := CancellingShop(tmp_path)).call("a")
    await shop.cancelled(rb"refund\":2", "b")
    assert await shop.call("a") == {"refund": 1}
    assert '{"refund":2}' in await shop.notice("c")


async def test_a_reused_id_does_not_make_a_lost_result_seen(tmp_path):
    shop = Shop(tmp_path)
    await shop.call("call_0", reply="r1", seen=[])
    await shop.call("call_0", reply="r2", seen=["call_0"])
    assert await shop.call("call_0", reply="r3", seen=["call_0"]) == {"refund": 2}
    await shop.guard.call(tool(lambda: 1, name="other"), scope="s", call_id="call_0", reply="r4", seen=["call_0"])
    assert await shop.call("call_0", reply="r5", seen=["call_0"] * 2) == {"refund": 2}


async def test_a_lost_result_holds_other_calls_only_until_a_person_has_looked(tmp_path):
    shop = Shop(tmp_path)
    await shop.call("c1", reply="r1", seen=[])
    await shop.session.approve((await shop.held("c2", "8", reply="r2", seen=[])).id)
    await shop.call("c2", "8", reply="r2", seen=[])
    await shop.call("c3", "9", reply="r3", seen=["c2"])
    await shop.call("c4", "7", reply="r4", seen=["c2", "c3"])
    assert shop.ledger == ["7", "8", "9"]


# Side by side


async def test_a_repeat_of_a_running_call_waits_for_its_result(any_store):
    shop = Shop(any_store, identity=["order"])
    first = await shop.running()
    others = [shop.call("c1"), shop.call("c2"), shop.call(None), shop.notice("c3", note="again"), shop.call("c4", "8")]
    rest = asyncio.gather(*others)
    while len(shop.ledger) < 2:
        await asyncio.sleep(0.01)
    assert await shop.session.pending() == []
    shop.may_finish.set()
    assert [await first, *(await rest)[:3]] == [{"refund": 1}] * 4
    assert shop.ledger == ["7", "8"]


async def test_a_repeat_does_not_wait_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(claiming, "RUNNING_SECONDS", 0.02)
    shop = Shop(tmp_path)
    first = await shop.running()
    with pytest.raises(CallRefused, match="still running"):
        await shop.call("c2")
    shop.may_finish.set()
    assert await first == await shop.call("c2")


def test_threads_run_different_calls_at_once_and_each_call_once(any_store):
    guard, ledger, together = Guard(any_store), [], threading.Barrier(6, timeout=60)

    def pay(order: int):
        ledger.append(order)
        together.wait()
        return order

    def call(n):
        return guard.call_sync(pay, {"order": n % 6}, scope="s", call_id=str(n % 6))

    with ThreadPoolExecutor(18) as pool:
        assert list(pool.map(call, range(18))) == [n % 6 for n in range(18)]
    assert sorted(ledger) == list(range(6))


async def test_a_tool_may_make_a_guarded_call_like_its_own(tmp_path):
    guard, keys = Guard(tmp_path), []

    async def nested():
        keys.append(current_key())
        return await guard.call(nested, scope="s") if len(keys) == 1 else "done"

    assert await guard.call(nested, scope="s") == "done"
    assert len(set(keys)) == 2


# The store


class FailingDisk(Disk):
    failing, syncs = False, 0

    def sync_folder(self, path):
        self.syncs += 1
        super().sync_folder(path)

    def sync(self, descriptor):
        self.syncs += 1
        if self.failing:
            raise OSError(5, "Input/output error")
        super().sync(descriptor)


async def test_a_call_takes_two_syncs_unless_another_writer_has_touched_the_journal(tmp_path):
    shop = Shop(FileStore(tmp_path, disk := FailingDisk()))

    async def syncs_of_a_call():
        disk.syncs = 0
        await shop.call(None)
        return disk.syncs

    await shop.call(None)
    assert await syncs_of_a_call() == 2
    await Shop(tmp_path).call(None)
    assert await syncs_of_a_call() == 4  # The other writer's lines might not have been durable.


async def test_a_store_that_cannot_be_written_runs_nothing_and_loses_no_result(tmp_path):
    shop = Shop(FileStore(tmp_path, disk := FailingDisk()))
    await shop.call("c0", "6")
    disk.failing = True
    with pytest.raises(OutlastError, match="Input/output error"):
        await shop.call("c1")
    disk.failing = False
    assert shop.ledger == ["6"]
    shop.entered.clear()
    task = await shop.running()
    disk.failing = True
    shop.may_finish.set()
    assert await task == {"refund": 2}
    disk.failing = False
    await shop.held("c1")


@pytest.mark.slow
async def test_many_scopes_and_calls_leave_little_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(scopes, "KEPT_SCOPES", 3)
    shop = Shop(tmp_path)

    def in_use():
        gc.collect()
        journals = [each for each in gc.get_objects() if type(each) is scopes.ScopeJournal]
        return len(os.listdir("/dev/fd")), sum(each.store is shop.guard.store for each in journals)

    await shop.call("c1")
    descriptors, _ = in_use()
    for n in range(20):
        await shop.guard.call(shop.refund, {"order": "7"}, scope=str(n))
    after = in_use()
    assert after[0] <= descriptors
    assert after[1] == 3
    assert await shop.call("c1") == {"refund": 1}


# What the plug-ins use


class Pause(Exception):
    pass


async def test_a_hosts_pause_is_no_failure_and_keeps_the_key_and_the_approval(tmp_path):
    host, keys = Host(Guard(tmp_path), {"a.b/c": {"approval": True}}, passes=[Pause], encode=vars), []
    call = HostCall("s", "a.b/c", {"n": 1}, "c1", "r1", [])
    result = Pause()
    result.text = "done"

    async def handler(arguments):
        keys.append(current_key())
        if len(keys) == 1:
            raise Pause from TimeoutError()
        return result

    pending = await host.check(call)
    assert [await host.answer("s", pending.id, True), await host.answer("s", pending.id, False)] == [True, False]
    assert await host.check(call) is None
    with pytest.raises(Pause):
        await host.run(call, handler)
    assert await host.guard.session("s").pending() == []
    assert await host.run(call, handler) is result
    assert await host.check(call) is None
    assert await host.run(call, handler) == RecordedResult({"text": "done"}, form="json")
    assert keys == [keys[0]] * 2


async def test_a_result_that_the_host_has_not_saved_still_answers_after_the_run_is_lost(tmp_path):
    host, ledger = Host(Guard(tmp_path)), []

    async def charge(reply, order, seen, unsaved):
        call = HostCall("s", "charge", {"order": order}, "call_0", reply, seen, unsaved=unsaved)
        await host.run(call, lambda arguments: ledger.append(arguments["order"]))

    for run in "ab":
        await charge(f"{run}1", "7", [], [])
        await charge(f"{run}2", "8", [], ["call_0"])
    await charge("c1", "7", ["call_0"] * 2, [])
    assert ledger == ["7", "8", "7"]


async def test_a_result_that_stands_for_a_timeout_is_a_doubt(tmp_path):
    host = Host(Guard(tmp_path), error_of=lambda result: TimeoutError(result))
    call = HostCall("s", "pay", {}, "c1")
    assert host.run_sync(call, lambda _: "no answer") == "no answer"
    assert (await host.check(call)).kind == "unknown_outcome"


async def test_a_dangling_call_gets_only_what_the_journal_proves(tmp_path):
    shop = Shop(tmp_path, TimeoutError())
    host = Host(shop.guard)
    assert (await host.recorded("s", "c1", "refund")).text.startswith("[unknown]")
    assert await shop.guard.store.summaries() == []
    await shop.doubt(reply="r1", seen=[])
    pending = await shop.held("c2", reply="r2", seen=[])
    assert (await host.recorded("s", "c1", "refund")).text.startswith("[unknown]")
    assert (await host.recorded("s", "c2", "refund")).text.startswith("[not_started]")
    await host.answer("s", pending.id, Happened({"refund": 1}))
    assert await host.recorded("s", "c1", "refund") == RecordedResult({"refund": 1}, form="json")
    await shop.call("c3", "8", reply="r3", seen=["c1"])
    assert await host.recorded("s", "c1", "refund") == RecordedResult({"refund": 1}, form="json")


async def test_a_long_scope_gets_a_snapshot_that_keeps_its_doubts_and_results(tmp_path):
    shop = Shop(tmp_path, TimeoutError(), identity=["order"])
    await shop.doubt()
    await shop.call("c2", "8", reply="r2", seen=[])
    await shop.call("c3", "9")
    for _ in range(6):
        await shop.guard.call(tool(lambda: "x" * 100_000, name="export"), scope="s")
    assert await shop.guard.store.load_snapshot(shop.session.id, shop.session.id)
    shop.guard = Guard(tmp_path)
    await shop.held("c4")
    assert await shop.call("c5", "8", reply="r5", seen=[]) == {"refund": 2}
    assert await shop.call("c3", "9") == {"refund": 3}


@pytest.mark.parametrize("verb", ["copy", "end", "delete"])
async def test_a_scope_is_not_closed_under_a_running_call(any_store, tmp_path, verb):
    guard, started, answered = Guard(any_store), asyncio.Event(), asyncio.Event()
    session = guard.session("t")
    close = {
        "copy": lambda: move(session.id, guard.store, FileStore(tmp_path / "new")),
        "end": session.end,
        "delete": lambda: session.delete(force=True),
    }[verb]

    async def pay():
        started.set()
        await answered.wait()
        return "Paid."

    paying = asyncio.create_task(guard.call(pay, scope="t", call_id="a"))
    await started.wait()
    try:
        with pytest.raises(SessionBusy, match="call to pay"):
            await close()
    finally:
        answered.set()
        await paying
    await close()
    if verb == "copy":
        assert await Guard(tmp_path / "new").call(pay, scope="t", call_id="a") == "Paid."
