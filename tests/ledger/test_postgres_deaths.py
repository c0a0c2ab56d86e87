"""A job is given to another process the moment its first one dies, before PostgreSQL can know of that death."""

import asyncio
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from outlast import Agent, CallRefused, Guard, Held, tool
from outlast.journal.postgres import ledger
from outlast.testing import ScriptedModel
from tests.support import forks, guarded
from tests.support.agents import call
from tests.support.command import ROOT
from tests.support.pgbouncer import pgbouncer
from tests.support.postgres import sql
from tests.support.stores import eventually

WORKER = """if True:
    import signal, sys
    from tests.ledger.test_postgres_deaths import pay
    from outlast.runtime import event_loops

    store, paid, kind, last_point = sys.argv[1:]

    def at(point):
        if point == last_point:
            print(flush=True)
            signal.pause()

    event_loops.run(pay(store, paid, "guard", "warm", "0"))
    print(flush=True)
    input()
    event_loops.run(pay(store, paid, kind, "first", at=at))
    at("after the return")
"""


async def pay(store, paid, kind, name, order="7", at=lambda point: None):
    """Whether it was let through. The tool has no options."""
    payment = guarded.payment(paid, at=at)
    if kind == "agent":
        agent = Agent(ScriptedModel([call("pay", order=order), "Done."]), tools=[payment])
        return not (await agent.run("Pay.", session=name, store=store)).pending
    with suppress(Held, CallRefused):
        return bool(await Guard(store).call(payment, {"order": order}, scope=name))
    return False


@pytest.fixture
def paid(tmp_path):
    return str(tmp_path / "paid")


def payments(paid):
    return [order for order, _ in guarded.lines(paid)].count("7")


@contextmanager
def worker(store, paid, kind, last_point="after the effect"):
    """It is connected when the block begins."""
    command, pipe = [sys.executable, "-c", WORKER, store, paid, kind, last_point], subprocess.PIPE
    with forks.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe, preload=["outlast.journal.postgres"]) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


def let_pay(process):
    process.stdin.write(b"\n")
    process.stdin.flush()
    assert process.stdout.readline()


async def kill_elsewhere(process, url):
    """As in a container, whose successor cannot look its process id up."""
    sql(url, "update outlast.processes set machine = 'another' where pid = %s", process.pid)
    process.kill()
    locked = "select from outlast.processes join outlast.locked_holders using (holder) where pid = %s"
    await eventually(lambda: not sql(url, locked, process.pid))


@pytest.mark.parametrize("kind", ["agent", "guard"])
async def test_a_death_on_this_machine_ends_the_trust_in_a_look(postgres_url, paid, monkeypatch, kind):
    other = tool(lambda: "Done.", name="other")
    with worker(postgres_url, paid, kind) as process:
        await Guard(postgres_url).call(other, scope="a")
        await ledger.let_looks_expire()
        with monkeypatch.context() as slow:
            slow.setattr(ledger, "_TRUSTED_SECONDS", 600)
            await Guard(postgres_url).call(other, scope="b")
        let_pay(process)
    assert (await pay(postgres_url, paid, kind, "second"), payments(paid)) == (False, 1)


async def test_a_new_process_acts_only_once_the_looks_that_lack_it_have_expired(postgres_url, paid, monkeypatch):
    with worker(postgres_url, paid, "guard"):
        monkeypatch.setattr(ledger, "let_looks_expire", (expired := asyncio.Event()).wait)
        paying = asyncio.create_task(pay(postgres_url, paid, "guard", "new"))
        await asyncio.wait([paying], timeout=0.3)
        assert payments(paid) == 0
        expired.set()
        assert (await paying, payments(paid)) == (True, 1)


@pytest.mark.parametrize("kind", ["agent", "guard"])
async def test_an_equal_call_waits_out_the_grace_of_a_process_killed_elsewhere(postgres_url, paid, kind):
    with worker(postgres_url, paid, kind) as process:
        let_pay(process)
        await kill_elsewhere(process, postgres_url)
    repeat = asyncio.create_task(pay(postgres_url, paid, kind, "second"))
    assert await pay(postgres_url, paid, kind, "third", order="8")
    await asyncio.wait([repeat], timeout=0.2)
    sql(postgres_url, "update outlast.processes set grace = '0' where machine = 'another'")
    assert (await repeat, payments(paid)) == (False, 1)


async def test_a_result_given_to_a_process_killed_elsewhere_is_lost_within_its_grace(postgres_url, paid):
    with worker(postgres_url, paid, "guard", "after the return") as process:
        let_pay(process)
        await kill_elsewhere(process, postgres_url)
    assert (await pay(postgres_url, paid, "guard", "first"), payments(paid)) == (False, 1)


@pytest.mark.parametrize("last_point", ["after the effect", "after the return"])
async def test_a_living_process_holds_no_equal_call(postgres_url, paid, last_point):
    with worker(postgres_url, paid, "guard", last_point) as process:
        let_pay(process)
        scope = "first" if last_point == "after the return" else "second"
        assert (await pay(postgres_url, paid, "guard", scope), payments(paid)) == (True, 2)


@pytest.mark.slow
@pytest.mark.parametrize("is_killed", [False, True])
async def test_behind_a_pooler_only_late_renewals_show_a_death_elsewhere(postgres_url, paid, is_killed):
    with pgbouncer(postgres_url, "transaction", 20) as url, worker(url, paid, "guard", "after the return") as process:
        let_pay(process)
        if is_killed:
            await kill_elsewhere(process, postgres_url)
            process.wait()
            sql(postgres_url, "update outlast.processes set seen = seen - interval '5 seconds'")
        await pay(url, paid, "guard", "first")
        Guard(url).store.close()
    assert payments(paid) == (1 if is_killed else 2)
