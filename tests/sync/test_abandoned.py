"""An exception in the caller of a blocking call, as a worker's time limit raises it."""

import asyncio
import ctypes
import random
import signal
import threading
import time
from contextlib import suppress

import pytest
from billiard.exceptions import SoftTimeLimitExceeded

from outlast import Agent, Guard, Happened, Held, NotHappened, Session, sync, tool
from tests.support.agents import Watched, call

LIMITS = [SoftTimeLimitExceeded, TimeoutError, SystemExit]


@pytest.fixture
def time_limit():
    """Gives a function that makes a signal handler raise in the test's thread."""
    errors = []

    def handler(number, frame):
        raise errors.pop()

    def reach(error):
        errors.append(error)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    earlier = signal.signal(signal.SIGUSR1, handler)
    yield reach
    signal.signal(signal.SIGUSR1, earlier)


def set_from_another_thread(error):
    """As Dramatiq does."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(threading.main_thread().ident), ctypes.py_object(error))


@pytest.mark.parametrize(("error", "by_signal"), [*((each, True) for each in LIMITS), (TimeoutError, False)])
def test_the_turn_is_suspended_and_runs_in_no_later_call(tmp_path, time_limit, error, by_signal):
    later_call, paid, looks = threading.Event(), [], []

    @tool(read_only=True)
    async def look():
        if not looks:
            looks.append(1)
            (time_limit if by_signal else set_from_another_thread)(error)
        while not later_call.is_set():
            await asyncio.sleep(0.001)

    async def linger():
        later_call.set()
        await asyncio.sleep(0.05)

    agent = Agent(
        Watched([call("look")], [call("pay", "d")], "Done."), tools=[look, tool(lambda: paid.append(1), name="pay")]
    )
    with pytest.raises(error):
        agent.run_sync("Pay.", session="s", store=tmp_path)
    assert Session("s", store=tmp_path).sync.result().status == "suspended"
    Agent(Watched([call("linger")], "Done."), tools=[linger]).run_sync("Another user.", store=tmp_path)
    assert paid == []
    assert agent.session("s", store=tmp_path).sync.resume().output == "Done." and paid == [1]


def test_a_limit_at_any_instant_leaves_the_session_free_and_pays_nothing_twice(any_store, time_limit):
    chance = random.Random(0)
    paid = []

    @tool(settle=0)
    async def pay(order: int):
        paid.append(order)

    for trial in range(15):
        paid.clear()
        model = Watched(*([call("pay", str(n), order=n)] for n in range(4)), "Done.")
        session = Agent(model, tools=[pay]).session(f"s{trial}", store=any_store).sync
        timer = threading.Timer(chance.uniform(0.001, 0.03), time_limit, [SoftTimeLimitExceeded])
        with suppress(SoftTimeLimitExceeded):
            timer.start()
            session.run("Pay.", "request")
            while True:
                time.sleep(0.001)
        assert sync.sessions(store=any_store, state=["running", "crashed"]) == []
        for each in session.run("Pay.", "request").unknown:
            session.resolve(each.id, Happened(None) if each.arguments["order"] in paid else NotHappened())
        result = session.run("Pay.", "request")
        assert result.output == "Done." or (result.reason, len(paid)) == ("ruled_out", 3), result
        assert len(paid) == len(set(paid)) >= 3


@pytest.mark.parametrize("error", [*LIMITS, KeyboardInterrupt])
@pytest.mark.parametrize("kind", ["in the caller's thread", "in another thread", "async"])
@pytest.mark.parametrize("options", [{"unknown_on": [KeyError]}, {"if_interrupted": "retry"}], ids=str)
def test_a_guarded_call_is_left_in_doubt_and_not_retried(tmp_path, time_limit, error, kind, options):
    paid, may_end = [], threading.Event()

    def pay():
        paid.append(1)
        time_limit(error)
        may_end.wait(60)

    async def pay_async():
        paid.append(1)
        time_limit(error)
        await asyncio.Event().wait()

    timeout = 60 if kind == "in another thread" else None
    guard, made = Guard(tmp_path), tool(pay_async if kind == "async" else pay, timeout=timeout, **options)
    with pytest.raises(error):
        guard.call_sync(made, scope="s")
    assert [each.kind for each in guard.session("s").sync.pending()] == ["unknown_outcome"]
    if "unknown_on" in options:
        with pytest.raises(Held):
            guard.call_sync(made, scope="s")
    assert paid == [1]
    may_end.set()
