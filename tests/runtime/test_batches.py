"""What a batch needs: a queue in front of a tool, and work that does not look finished when it is not."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from outlast import Agent, Guard, NotHappened, UsageError, tool
from tests.support.agents import Watched, call, until
from tests.support.command import Outlast


def test_the_limit_holds_across_sessions_guards_and_threads(tmp_path):
    running, peaks = set(), []

    @tool(concurrency=2)
    def post(n: int) -> None:
        running.add(n)
        peaks.append(len(running))
        time.sleep(0.02)
        running.discard(n)

    def work(n):
        if n % 2:
            return Guard(tmp_path).call_sync(post, {"n": n}, scope=f"s{n}")
        calls = [call("post", f"c{k}", n=100 * n + k + 10) for k in range(3)]
        return Agent(Watched(calls, "Done."), tools=[post]).run_sync("Go", store=tmp_path)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert (len(peaks), max(peaks)) == (12, 2)


async def test_a_queued_call_has_not_started_and_holds_up_no_other_tool(tmp_path):
    entered = []

    @tool(concurrency=1)
    async def post(n: int) -> None:
        entered.append(n)
        await asyncio.Event().wait()

    calls = [*(call("post", f"c{n}", n=n) for n in range(30)), call("other")]
    agent = Agent(Watched(calls), tools=[post, tool(lambda: entered.append("other"), name="other", read_only=True)])
    session = agent.session("s", store=tmp_path)
    turn = asyncio.create_task(session.run("Go"))
    await until(lambda: len(entered) == 2)
    await session.cancel()
    assert [item.arguments for item in (await turn).unknown] == [{"n": 0}] and set(entered) == {0, "other"}


async def test_a_thread_that_outlives_its_timeout_keeps_its_place(tmp_path):
    may_finish, entered = threading.Event(), []

    @tool(concurrency=1, timeout=0.05, identity=["n"])
    def slow(n: int) -> None:
        entered.append(n)
        may_finish.wait(30)

    agent = Agent(Watched([call("slow", n=1)], [call("slow", n=2)], "Done."), tools=[slow])
    turn = asyncio.create_task(agent.run("Go", store=tmp_path))
    await until(lambda: len(agent.model.requests) == 2)
    await asyncio.sleep(0.05)
    assert entered == [1]
    may_finish.set()
    assert (await turn).output == "Done." and entered == [1, 2]


@pytest.mark.parametrize("options", [{"concurrency": 0}, {"concurrency": True}, {"concurrency": 1, "resumable": True}])
def test_a_bad_limit_is_refused(options):
    async def post() -> None: ...

    with pytest.raises(UsageError, match="concurrency"):
        tool(post, **options)


def flaky_agent(*later, name="clerk"):
    faults = [TimeoutError()]

    def post(n: int) -> str:
        if faults:
            raise faults.pop()
        return "Posted."

    return Agent(Watched([call("post", n=1)], "Posted, I think.", *later), name=name, tools=[post])


@pytest.mark.parametrize(("replies", "left"), [(["I will leave it."], 1), ([[call("post", n=1)], "Posted."], 0)])
async def test_work_that_was_ruled_out_does_not_look_finished(any_store, replies, left):
    session = flaky_agent(*replies).session("s", store=any_store)
    [unknown] = (await session.run("Go", "request")).unknown
    await session.resolve(unknown.id, NotHappened())
    result = await session.run("Go", "request")
    assert (result.status, result.reason, result.ruled_out[0].arguments) == ("stopped", "ruled_out", {"n": 1})
    assert (await session.store.summary("s")).state == "stopped"
    result = await session.run("Finish it")
    assert (result.status, len(result.ruled_out)) == ("completed", left)


def test_a_command_shows_what_its_filters_find_and_asks_before_it_decides(tmp_path):
    def pay(n: int) -> None: ...

    outlast, store = Outlast(tmp_path), tmp_path / ".outlast"
    for n, name in enumerate(["clerk", "clerk", "other"]):
        asyncio.run(flaky_agent(name=name).session(f"doubt{n}", store=store, context={"n": n}).run("Go"))
        asking = Agent(Watched([call("pay", n=n)]), name=name, tools=[tool(pay, approval=True)])
        asking.run_sync("Go", session=f"approval{n}", store=store)

    def left():
        return [item["root"] for item in outlast.json("pending")]

    assert "either a session and an id" in outlast("approve", code=2).stderr
    for answer in "n\n", "":
        assert outlast("approve", "--agent", "clerk", input=answer, code=1).stdout.count("Needs approval") == 2
    assert len(left()) == 6
    assert "Decided 2 of 2" in outlast("approve", "--agent", "clerk", input="y\n").stdout
    outlast("resolve", "--tool", "post", "--agent", "clerk", "--not-happened", "--yes")
    assert left() == ["approval2", "doubt2"]
    outlast("deny", "--kind", "approval", "--yes")
    assert left() == ["doubt2"] and "Nothing" in outlast("deny", "--tool", "post").stderr
