"""Real workers, PostgreSQL and Temporal, with each of them killed, frozen or restarted."""

import asyncio
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from temporalio.client import Client, WorkflowExecutionStatus

from outlast import Agent, Happened, Session, ToolCall
from outlast.errors import JournalDamaged, RequestConflict, SessionNotFound, UsageError
from outlast.fleet import Fleet, GivenUp
from outlast.fleet.worker import run_worker
from outlast.journal.postgres import PostgresStore
from outlast.runtime.sessions import scratch
from outlast.testing import ScriptedModel
from tests.fleet import shop
from tests.fleet.chaos import chaos
from tests.fleet.rig import Rig, follow_the_plan, until
from tests.support.hook import Hook
from tests.support.postgres import PASSWORD, free_port, sql
from tests.support.stores import head, pieces, rest
from tests.support.strict_server import Fail
from tests.support.temporal import Temporal

pytestmark = pytest.mark.slow

PATIENT = ("--heartbeat-timeout", "120")
"""For workers that must not be taken for dead, however loaded the machine is."""


@pytest.fixture(scope="module")
def temporal():
    with Temporal() as server:
        yield server


@pytest.fixture
def rig(tmp_path, postgres_url, temporal):
    temporal.start()
    with Rig(tmp_path, postgres_url, temporal) as rig:
        yield rig
        assert rig.model.refusals == []
        assert all(PASSWORD not in rig.log(worker) for worker in rig.workers.values())


async def workflow_of(rig, session):
    client = await Client.connect(rig.temporal.address)
    return client.get_workflow_handle(f"outlast-shop-{await rig.store.identity()}/{session}")


async def closed(rig, session):
    """How the session's workflow ended, once no wake-up is left."""
    handle = await workflow_of(rig, session)

    async def status():
        if not await rig.store.outbox(agent="shop"):
            found = (await handle.describe()).status
            return found != WorkflowExecutionStatus.RUNNING and found.name

    return await until(status)


async def test_a_worker_killed_in_mid_tool_is_replaced_and_nothing_repeats(rig):
    await rig.start(2)
    rig.hold("a")
    request = await rig.fleet.submit("<clerk charge a> <charge b>", session="s")
    (await rig.busy_with("a")).kill()

    [pending] = (await rig.fleet.result("s", request)).pending
    assert (pending.kind, pending.idempotency_key) == ("unknown_outcome", rig.ledger()[0]["key"])
    await rig.session("s").resolve(pending.id, Happened("done:a."))
    assert (await rig.fleet.result("s", request)).output == "done:a. done:b."
    assert rig.effects() == {"a": 1, "b": 1}
    assert len(await rig.events("s", "child_prepared")) == 1


async def test_a_frozen_worker_is_taken_over_and_does_nothing_more_on_waking(rig):
    workers = await rig.start(2)
    rig.hold("a")
    request = await rig.fleet.submit("<ship a> <charge b>", session="s")
    frozen = await rig.busy_with("a")
    frozen.send_signal(signal.SIGSTOP)
    assert await rig.busy_with("a", call=1) is not frozen
    rig.release("a")
    assert (await rig.fleet.result("s", request)).status == "completed"
    before = [event async for event in rig.session("s").events()][-1].seq

    frozen.send_signal(signal.SIGCONT)
    workers.remove(frozen)
    workers[0].kill()
    assert (await rig.fleet.run("<charge c>", session="next")).status == "completed"  # It is of use again.
    frozen.terminate()
    assert await asyncio.to_thread(frozen.wait) == 0
    since = {event.type async for event in rig.session("s").events(before)}
    assert since <= {"in_flight_start", "resolution", "in_flight_end"}  # At most its late result.
    assert rig.effects() == {"a": 1, "b": 1, "c": 1}


@pytest.mark.parametrize("workers", [2, 1], ids=["another-took-over", "it-gets-its-own-retry"])
async def test_a_thawed_workers_late_result_settles_the_doubt(rig, workers):
    await rig.start(workers)
    rig.hold("a")
    await rig.fleet.submit("<charge a> <charge b>", session="s", request_id="r")
    frozen = await rig.busy_with("a")
    frozen.send_signal(signal.SIGSTOP)
    if workers == 1:
        await asyncio.sleep(2 * rig.heartbeat)
        frozen.send_signal(signal.SIGCONT)
    [doubt] = await until(lambda: rig.events("s", "doubt"))
    rig.release("a")
    frozen.send_signal(signal.SIGCONT)

    [resolution] = await until(lambda: rig.events("s", "resolution"))
    assert (resolution.call, resolution.by, resolution.happened) == (doubt.call, "late_result", True)
    assert (await rig.fleet.result("s", "r")).status == "completed"
    assert rig.effects() == {"a": 1, "b": 1}


async def test_a_worker_tells_its_webhook_of_an_approval_and_of_giving_up(rig):
    with Hook() as hook:
        await rig.start(1, *PATIENT, "--webhook", hook.url, OUTLAST_WEBHOOK_SECRET=hook.secret)
        result = await rig.fleet.run("<refund a>", session="asks", context={"user": "ann"})
        [told] = await until(lambda: hook.received)
        assert (told["pending"]["id"], told["context"]) == (result.pending[0].id, {"user": "ann"})
        rig.model.script = lambda seen: Fail(401)
        with pytest.raises(GivenUp):
            await rig.fleet.run("<charge b>", session="fails")
        await until(lambda: rig.events("fails", "notified"))
        assert await closed(rig, "fails") == "FAILED"
    assert [(told["session_id"], told["kind"]) for told in hook.received] == [
        ("asks", "pending"),
        ("fails", "given_up"),
    ]


async def test_a_slow_tool_on_a_healthy_worker_is_not_taken_over(rig):
    await rig.start(1, "--heartbeat-timeout", "5")
    await rig.fleet.run("<charge warm>", session="warm")
    rig.hold("a")
    request = await rig.fleet.submit("<charge a>", session="s")
    await rig.busy_with("a")
    handle = await workflow_of(rig, "s")

    async def outlasted():
        [activity] = (await handle.describe()).raw_description.pending_activities
        return activity.last_heartbeat_time.seconds - activity.last_started_time.seconds > 7 or activity.attempt > 1

    await until(outlasted)
    rig.release("a")
    assert (await rig.fleet.result("s", request)).status == "completed"
    assert await rig.events("s", "doubt") == []


async def test_a_postgres_restart_in_mid_tool_loses_nothing(rig, postgres_cluster):
    await rig.start(1, *PATIENT)
    rig.hold("a")
    request = await rig.fleet.submit("<charge a> <charge b>", session="s")
    await rig.busy_with("a")
    postgres_cluster.stop()
    rig.release("a")
    await asyncio.to_thread(postgres_cluster.start)

    assert (await rig.fleet.result("s", request)).status == "completed"
    assert (await rig.fleet.run("<charge c>", session="next")).status == "completed"
    assert rig.effects() == {"a": 1, "b": 1, "c": 1}


async def test_what_is_sent_while_temporal_is_down_runs_after_its_restart(rig):
    [worker] = await rig.start(1)
    [pending] = (await rig.fleet.run("<refund a>", session="waits", request_id="r")).pending
    rig.hold("b")
    await rig.fleet.submit("<ship b>", session="runs", request_id="r")
    await rig.busy_with("b")

    rig.temporal.stop()
    await rig.session("waits").approve(pending.id)
    await rig.fleet.submit("<charge c>", session="new", request_id="r")
    await until(lambda: "stay in the outbox" in rig.log(worker))
    await asyncio.to_thread(rig.temporal.start)
    rig.release("b")

    assert [(await rig.fleet.result(id, "r")).status for id in ("waits", "runs", "new")] == ["completed"] * 3
    assert rig.effects() == {"a": 1, "b": 1, "c": 1}


async def test_a_rolling_deploy_suspends_what_runs_and_keeps_what_waits(rig):
    [old] = await rig.start(1, *PATIENT, "--max-concurrent-activities", "1", "--grace", "120")
    [pending] = (await rig.fleet.run("<clerk refund a>", session="waits", request_id="r")).pending
    assert await closed(rig, "waits") == "COMPLETED"
    rig.hold("b")
    await rig.fleet.submit("<charge b> <charge c>", session="runs", request_id="r")
    await rig.busy_with("b")  # In the only slot, so the waiting session has none.

    [new] = await rig.start(1, *PATIENT, agent="tests.fleet.shop:redeployed")
    old.terminate()
    await until(lambda: rig.events("runs", "suspend"))
    rig.release("b")
    assert await asyncio.to_thread(old.wait) == 0
    await rig.session("waits").approve(pending.id)

    assert [(await rig.fleet.result(id, "r")).status for id in ("waits", "runs")] == ["completed"] * 2
    assert sorted((line["order"], line["pid"]) for line in rig.ledger()) == [
        ("a", new.pid), ("b", old.pid), ("c", new.pid)
    ]  # fmt: skip
    assert await rig.events("runs", "doubt") == []


async def test_mail_reaches_a_session_whether_it_runs_or_its_sender_died(rig):
    await rig.start(1, *PATIENT)
    rig.hold("a")
    first = await rig.fleet.submit("<charge a> <charge never>", session="s")
    await rig.busy_with("a")
    assert await rig.session("s").cancel()
    assert (await rig.fleet.result("s", first)).status == "cancelled"
    assert await closed(rig, "s") == "COMPLETED"

    # All that a sender leaves if it dies just after its write.
    await rig.store.post(
        "s", b'{"type":"message","item":"i","content":"done:a. done:never. <ship b>","request_id":"2"}'
    )
    assert (await rig.fleet.result("s", "2")).status == "completed"
    assert rig.effects() == {"a": 1, "b": 1}
    history = (await (await workflow_of(rig, "s")).fetch_history()).events
    assert b"ship b" not in b"".join(event.SerializeToString() for event in history)


async def test_mail_that_outlives_the_maker_of_its_session_is_run(rig):
    async def leave_unmade(id):
        maker = await rig.store.acquire(id)
        await rig.session(id).send(f"<charge {id}>", "mail")
        await maker.release()

    await leave_unmade("alone")
    await rig.start(1, *PATIENT)
    await rig.busy_with("alone")

    await Agent(ScriptedModel(["Hello."]), name="another").run("Hello.", store=rig.store)
    for id in ("resumed", "repeated", "awaited"):
        await leave_unmade(id)
    await rig.fleet.resume("resumed")
    await rig.fleet.submit("<charge repeated>", session="repeated", request_id="mail")
    assert (await rig.fleet.result("awaited", "mail")).output == "done:awaited."
    await until(lambda: rig.effects() == {"alone": 1, "resumed": 1, "repeated": 1, "awaited": 1})


async def test_a_refused_key_is_given_up_and_a_passing_failure_is_not(rig):
    await rig.start(1, *PATIENT)
    rig.model.script = lambda seen: Fail(401)
    with pytest.raises(GivenUp, match="refused the API key"):
        await rig.fleet.run("<charge a>", session="s", request_id="r")
    assert await closed(rig, "s") == "FAILED"
    summary = await rig.store.summary("s")
    assert summary.state == "failed" and "refused the API key" in summary.detail

    failures = len(await rig.events("s", "in_flight_end"))
    rig.model.script = lambda seen: Fail(503, headers={"retry-after-ms": "1"})
    await rig.fleet.submit("<charge a>", session="s", request_id="r")

    async def failed_again():
        return len(await rig.events("s", "in_flight_end")) > failures

    await until(failed_again)
    rig.model.script = follow_the_plan
    assert (await rig.fleet.result("s", "r")).output == "done:a."


async def test_a_bug_is_given_up_after_a_few_attempts(rig):
    await rig.start(1, *PATIENT, agent="tests.fleet.shop:buggy")
    with pytest.raises(GivenUp, match="ZeroDivisionError"):
        await rig.fleet.run("Hello.", session="s")
    assert 1 < [end.reason for end in await rig.events("s", "in_flight_end")].count("failed") < 10


async def test_a_damaged_journal_is_given_up_and_listed_with_the_cause(rig):
    await rig.fleet.submit("<charge a>", session="s")
    last = "stop = (select max(stop) from outlast.chunks)"
    sql(rig.url, f"update outlast.chunks set lines = overlay(lines placing '?' from 1) where {last}")
    await rig.start(1, *PATIENT)
    assert await closed(rig, "s") == "FAILED"
    [summary] = await rig.store.summaries(states=["damaged"])
    assert "is damaged" in summary.detail and not summary.runnable
    with pytest.raises(JournalDamaged):
        await rig.fleet.result("s")
    assert rig.ledger() == []


async def test_temporal_keeps_a_sleepers_timer_across_a_workers_death(rig):
    [first] = await rig.start(1, SHOP_SLEEP="3")
    asleep = await rig.fleet.run("<scrap a>", session="s", request_id="r", wait=False)
    assert (asleep.status, asleep.pending) == ("waiting", [])
    handle = await workflow_of(rig, "s")

    async def has(kind):
        return any(event.HasField(f"{kind}_event_attributes") for event in (await handle.fetch_history()).events)

    await until(lambda: has("timer_started"))
    first.kill()
    await rig.start(1, *PATIENT)
    assert (await rig.fleet.result("s", "r")).status == "completed"
    assert await has("timer_fired") and await closed(rig, "s") == "COMPLETED"
    assert rig.effects() == {"a-booked": 1, "a-booked-undone": 1}
    assert (await rig.events("s", "body_failed"))[0].ts >= asleep.wake_at


async def test_a_sleeper_is_undone_when_a_sender_with_no_agent_cancels_it(rig):
    await rig.start(1, *PATIENT, SHOP_SLEEP="3600")
    await rig.fleet.run("<scrap a>", session="s", request_id="r", wait=False)
    assert await Session("s", store=rig.store).cancel()
    assert (await rig.fleet.result("s", "r")).status == "cancelled"
    assert await closed(rig, "s") == "COMPLETED"
    assert rig.effects() == {"a-booked": 1, "a-booked-undone": 1}


async def test_workers_fire_each_instant_of_a_schedule_once(rig):
    await rig.start(2, *PATIENT, agent="tests.fleet.shop:scheduled")

    async def completed():
        found = await rig.store.summaries(states=["completed"])
        return len(found) >= 3 and found

    for summary in await until(completed):
        assert len(await rig.events(summary.id, "call_started")) == 1
    keys = [line["key"] for line in rig.ledger()]
    assert len(keys) == len(set(keys)) >= 3


async def test_a_session_that_is_too_new_is_left_to_a_newer_worker(rig):
    await rig.fleet.submit("<charge a>", session="s")
    await rig.store.post("s", b'{"type":"mail","format":99}')
    [worker] = await rig.start(1, *PATIENT)
    await until(lambda: rig.log(worker).count("left to a newer worker") >= 2)
    assert await rig.store.given_up("s") is None and rig.ledger() == []


async def test_giving_up_is_fenced_and_only_stranded_sessions_are_woken(postgres_url):
    store, now = PostgresStore(postgres_url), datetime.now(UTC)
    closings = {
        "failed": rest("failed", runnable=True),
        "done": rest(),
        "overdue": rest("waiting", wake_at=(now - timedelta(seconds=9)).isoformat()),
        "asleep": rest("waiting", wake_at=now.isoformat()),
        "damaged": rest(),
    }
    for id, closing in closings.items():
        await store.create(id, pieces(head(id), closing))
    assert not await store.give_up("done", "why")
    successor = await store.acquire("failed", takeover=2)
    assert not await store.give_up("failed", "why", takeover=2)
    await successor.release()
    assert not await store.give_up("failed", "why", damaged=True, takeover=1)
    assert await store.given_up("failed") is None and (await store.summary("failed")).state == "failed"
    assert await store.give_up("failed", "why", takeover=2) and await store.give_up("damaged", "why", damaged=True)

    await store.acknowledge(await store.outbox())
    await store.wake_stranded("a", now - timedelta(seconds=5))
    assert list(await store.outbox()) == ["overdue"]
    store.close()


async def test_the_relay_needs_no_thread_of_the_default_executor(rig):
    agent, stop, release = Agent(ScriptedModel(["Done."]), name="shop"), asyncio.Event(), threading.Event()
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    client = await Client.connect(rig.temporal.address)
    hog = asyncio.create_task(asyncio.to_thread(release.wait))
    worker = asyncio.create_task(run_worker(agent, client, stop, store=rig.store))
    try:
        async with asyncio.timeout(60):
            for id in "abc":
                assert (await Fleet(agent, store=rig.store).run("Go", session=id)).output == "Done."
    finally:
        release.set()
        stop.set()
        await asyncio.gather(hog, worker)


async def test_a_worker_removes_the_scratch_folder_of_a_session_that_another_machine_deleted(
    rig, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    agent, stop = Agent(ScriptedModel(["Done."]), name="shop"), asyncio.Event()
    for id in "ab":
        await agent.run("Go", session=id, store=rig.store)
        scratch.make(rig.store, id, "key")
    await rig.store.delete("a")

    async def is_removed():
        return scratch.roots(rig.store) == ["b"]

    worker = asyncio.create_task(run_worker(agent, await Client.connect(rig.temporal.address), stop, store=rig.store))
    try:
        await until(is_removed)
    finally:
        stop.set()
        await worker


async def test_the_submit_command_and_workers_of_two_agents_in_one_database(rig):
    await Fleet(shop.clerk, store=rig.store).submit("<charge theirs>", session="other")
    await rig.start(1, *PATIENT)
    submit = ("submit", "-A", "tests.fleet.shop:agent", "--session", "s")
    waiting = await rig.command(*submit, "<refund a>", "--request-id", "r", "--wait", "--json")
    [pending] = json.loads(waiting.stdout)["pending"]
    assert waiting.returncode == 3
    await rig.session("s").approve(pending["id"])
    done = await rig.command(*submit, "--wait")
    assert (done.returncode, done.stdout, done.stderr) == (0, "done:a.\n", "")

    assert rig.effects() == {"a": 1} and list(await rig.store.outbox(agent="clerk")) == ["other"]
    await rig.start(1, *PATIENT, agent="tests.fleet.shop:clerk")
    assert (await Fleet(shop.clerk, store=rig.store).result("other")).output == "done:theirs."


async def test_a_worker_that_cannot_start_names_the_cause(rig):
    worker, nobody = ("worker", "-A", "tests.fleet.shop:agent", "--temporal"), f"127.0.0.1:{free_port()}"
    faults = {
        f"Cannot reach Temporal at {nobody}": [nobody],
        "namespace 'missing'": [rig.temporal.address, "--namespace", "missing"],
        "through PostgreSQL": [rig.temporal.address, "--store", str(rig.folder)],
        "Connection refused": [rig.temporal.address, "--store", f"postgresql://u:{PASSWORD}@{nobody}/db"],
        "heartbeat timeout": [rig.temporal.address, "--heartbeat-timeout", "0"],
    }
    results = await asyncio.gather(*(rig.command(*worker, *options) for options in faults.values()))
    for cause, result in zip(faults, results, strict=True):
        assert result.returncode in (1, 2) and cause in result.stderr, result.stderr
        assert "Traceback" not in result.stderr and PASSWORD not in result.stderr


async def test_a_worker_takes_mutual_tls_from_temporals_own_variables(rig):
    async with rig.temporal.behind_tls() as (address, variables):
        refused = await rig.command("worker", "-A", "tests.fleet.shop:agent", "--temporal", address)
        assert f"Cannot reach Temporal at {address}" in refused.stderr
        rig.env |= variables
        await rig.start(1, "--temporal", address, *PATIENT)
        assert (await rig.fleet.run("<charge 7>", session="s")).output == "done:7."


async def test_the_result_of_an_ended_turn_lists_its_unknown_outcomes(postgres_url):
    def refund() -> str:
        raise TimeoutError

    agent = Agent(ScriptedModel([ToolCall("1", "refund", {}), "Refunded."]), tools=[refund])
    ran = await agent.run("Go", session="s", request_id="1", store=postgres_url)
    assert [each.tool for each in ran.unknown] == ["refund"]
    assert await Fleet(agent, store=postgres_url).result("s", "1") == ran


async def test_the_client_refuses_what_could_never_be_answered(postgres_url):
    agent = Agent(ScriptedModel(["One.", "Two."]))
    fleet = Fleet(agent, store=postgres_url)
    for ask in (fleet.result, fleet.resume):
        with pytest.raises(SessionNotFound):
            await ask("s")
    await agent.run("first", session="s", request_id="1", store=postgres_url)
    await agent.run("second", session="s", store=postgres_url)
    assert (await fleet.run("first", session="s", request_id="1")).output == "One."
    with pytest.raises(RequestConflict):
        await fleet.submit("another", session="s", request_id="1")
    with pytest.raises(UsageError, match="no request"):
        await fleet.result("s", "2")


async def test_a_small_chaos_run(rig):
    figures, problems = await chaos(rig, sessions=12, faults=2)
    assert problems == []
    assert (figures["completed"], figures["waiting"]) == (10, 2)
    assert figures["callbacks"] >= 10 and figures["undos"] >= 10
