"""The runner, and the rules for what is retried and given up."""

import asyncio
import contextvars
import os
import threading
from functools import partial

import pytest

from outlast import (
    Agent,
    JournalDamaged,
    JournalTooNew,
    ModelError,
    Runner,
    Session,
    SessionBusy,
    ToolContext,
    UsageError,
    tool,
)
from outlast.journal import open_store
from outlast.service.retry_rules import Failures
from outlast.testing import Clock, ScriptedModel
from tests.support.agents import Crash, call, events_of
from tests.support.depot import Depot
from tests.support.stores import eventually, head, line, pieces, rest


async def reaches(store, id, state):
    async def probe():
        summary = await open_store(store).summary(id)
        return summary and summary.state == state and (state == "failed" or not summary.runnable)

    await eventually(probe)


async def a_look_passes(agent, store):
    """Returns once the runner has found and run a new session, and so has passed over the others."""
    session = agent.session(store=store)
    await session.send("Hello.")
    await eventually(lambda: events_of(session, "reply"))


def napper(woke, name="agent", **options):
    @tool(resumable=True)
    async def nap(ctx: ToolContext) -> str:
        await ctx.sleep("nap", 3600)
        woke.append(ctx.session_id)
        return "Awake."

    return Agent(ScriptedModel([[call("nap")], "Done."]), name=name, tools=[nap], **options)


def failing(*errors, **options):
    """An agent whose model raises these in turn for the prompt "Fail.", and the list of those requests."""
    asked = []

    def reply(request):
        if request.messages[-1].content == "Fail.":
            asked.append(1)
            if len(asked) <= len(errors):
                raise errors[len(asked) - 1]
        return "Done."

    model = ScriptedModel([reply])
    model.retries = 0
    return Agent(model, **options), asked


async def test_a_sleeper_wakes_by_the_clock_and_not_before(any_store):
    store, woke = any_store, []
    agent = napper(woke)
    with Clock() as clock:
        result = await agent.run("Go", session="s", store=store)
        async with Runner(agent, store=store), Runner(agent, store=store):
            clock.advance(3599)
            await a_look_passes(agent, store)
            assert woke == []
            clock.advance(result.wake_at)
            await reaches(store, "s", "completed")
    assert woke.count("s") == 1


async def test_sleepers_hold_no_task_thread_or_descriptor(tmp_path):
    agent = napper([])

    async def held_with(ids):
        for id in ids:
            await agent.session(id, store=tmp_path).send("Go")
            runner.wake(id)
            await reaches(tmp_path, id, "waiting")
        await eventually(lambda: not runner.active)
        return len(asyncio.all_tasks()), len(os.listdir("/dev/fd")), threading.active_count()

    async with Runner(agent, store=tmp_path) as runner:
        few = await held_with(["a", "b"])
        many = await held_with([f"s{n}" for n in range(12)])
    assert all(after - before < 6 for before, after in zip(few, many, strict=True))


async def test_a_turn_sees_the_runners_context_variables_and_not_its_wakers(tmp_path):
    user, seen = contextvars.ContextVar("user"), []

    @tool(approval=True)
    async def refund() -> str:
        seen.append(user.get())
        user.set("a tool")
        return "Refunded."

    agent = Agent(ScriptedModel([[call("refund")], "Done."]), tools=[refund])
    user.set("the runner")
    async with Runner(agent, store=tmp_path) as runner:
        user.set("the approver")
        for id in "ab":
            [pending] = (await agent.run("Go", session=id, store=tmp_path)).pending
            await Session(id, store=tmp_path).approve(pending.id)
            runner.wake(id)
            await reaches(tmp_path, id, "completed")
    assert seen == ["the runner"] * 2


async def test_it_runs_several_agents_and_leaves_the_rest_alone(any_store):
    store = open_store(any_store)
    agents = [Agent(ScriptedModel([name]), name=name) for name in ("a", "b", "other")]
    for agent in agents:
        await agent.session(agent.name, store=store).send("Hello.")
    await store.create("newer", pieces(head("newer"), line("format", format=99), rest("suspended", runnable=True)))
    await agents[0].session("deleted", store=store).send("Hello.")
    await store.delete("deleted")
    untouched = [await store.read(id) for id in ("other", "newer", "deleted")]
    finished = {}

    def note(id, event):
        if event.type == "finished":
            finished[id] = event.result.output

    async with Runner(agents[:2], store=store, on_event=note):
        await eventually(lambda: len(finished) == 2)
    assert finished == {"a": "a", "b": "b"}
    assert [await store.read(id) for id in ("other", "newer", "deleted")] == untouched


async def test_mail_that_is_too_new_is_left_to_a_newer_process(tmp_path, caplog):
    agent, store = Agent(ScriptedModel(["One.", "Two."])), open_store(tmp_path)
    await agent.run("Go", session="s", store=store)
    await store.post("s", b'{"type":"mail","format":99}')
    journal = await store.read("s")
    async with Runner(agent, store=store):
        await eventually(lambda: "left to a newer Outlast" in caplog.text)
    assert "given up" not in caplog.text
    assert await store.read("s") == journal and len(await store.inbox("s")) == 1


async def test_it_finishes_the_undo_of_a_turn_cancelled_with_no_agent_code(any_store):
    depot = Depot(any_store)

    async def body(ctx):
        await ctx.step("book", depot.effect("book", undo=True), order="7")
        await ctx.sleep("nap", 3600)

    session = depot.deploy(body)
    await session.run("Go")
    assert await Session("s", store=any_store).cancel() and depot.ledger == ["book"]
    async with Runner(session._agent, store=any_store):
        await reaches(any_store, "s", "cancelled")
    assert depot.ledger == ["book", "unbook"]


async def test_it_takes_up_a_crash_and_suspends_on_leaving(tmp_path):
    calls, release = [], asyncio.Event()

    @tool(if_interrupted="retry")
    async def work() -> str:
        calls.append(1)
        if len(calls) == 1:
            raise Crash
        await release.wait()
        return "Worked."

    agent = Agent(ScriptedModel([[call("work")], "Done."]), tools=[work])
    session = agent.session("s", store=tmp_path)
    with pytest.raises(Crash):
        await session.run("Go")
    async with Runner(agent, store=tmp_path) as runner:
        await eventually(lambda: len(calls) == 2)
        runner.stop()
        await eventually(lambda: events_of(session, "suspend"))
        release.set()
    assert (await session.store.summary("s")).state == "suspended"
    assert (await session.resume()).output == "Done." and len(calls) == 2


async def test_a_passing_failure_is_retried_after_its_pause(tmp_path, caplog):
    agent, asked = failing(ModelError("HTTP 429", "transient", retry_after=90))
    with Clock() as clock:
        async with Runner(agent, store=tmp_path):
            await agent.session("s", store=tmp_path).send("Fail.")
            await eventually(lambda: "next try in 90 s" in caplog.text)
            clock.advance(89)
            await a_look_passes(agent, tmp_path)
            assert len(asked) == 1
            clock.advance(1)
            await reaches(tmp_path, "s", "completed")


async def test_a_session_that_is_given_up_goes_on_after_a_message(tmp_path, caplog):
    agent, asked = failing(*[ModelError("The key was refused.")] * 9)
    session = agent.session("s", store=tmp_path)
    with Clock() as clock:
        async with Runner(agent, store=tmp_path):
            await session.send("Fail.")
            await eventually(lambda: "given up" in caplog.text)
            clock.advance(599)
            await a_look_passes(agent, tmp_path)
            assert len(asked) == 1
            await session.send("Never mind.")
            await reaches(tmp_path, "s", "completed")


async def test_a_turn_that_is_given_up_is_reported_once_and_stays_paused(any_store):
    told = []
    agent, asked = failing(*[ModelError("The key was refused.")] * 9, on_waiting=told.append)
    session = agent.session("s", store=any_store)
    async with Runner(agent, store=any_store):
        await session.send("Fail.")
        await eventually(lambda: events_of(session, "notified"))
        await a_look_passes(agent, any_store)
    assert [(each.kind, each.reason) for each in told] == [("given_up", "The key was refused.")] and len(asked) == 1


def asking(**options):
    return Agent(ScriptedModel([[call("refund")]]), tools=[tool(lambda: "", name="refund", approval=True)], **options)


@pytest.mark.slow
async def test_what_another_process_left_undelivered_is_delivered_and_retried(any_store):
    agent, told, tries = asking(), [], []

    def flaky(notification):
        tries.append(notification.id)
        if tries.count(notification.id) == 1:
            raise ConnectionError
        told.append(notification.session_id)

    await agent.run("Go", session="before", store=any_store)
    async with Runner(agent, store=any_store, webhook=flaky):
        await eventually(lambda: tries)
        await agent.run("Go", session="meanwhile", store=any_store)
        await eventually(lambda: events_of(Session("meanwhile", store=any_store), "notified"))
    assert sorted(told) == ["before", "meanwhile"] and len(tries) == 4


async def test_a_receiver_that_hangs_holds_up_no_turn(tmp_path):
    release, told = asyncio.Event(), []

    async def hang(notification):
        await release.wait()
        told.append(notification.session_id)

    agent = asking(on_waiting=hang)
    async with Runner(agent, store=tmp_path, turns=1):
        for id in "abc":
            await agent.session(id, store=tmp_path).send("Go")
            await reaches(tmp_path, id, "waiting")
        release.set()
        for id in "abc":
            await eventually(partial(events_of, Session(id, store=tmp_path), "notified"))
    assert sorted(told) == ["a", "b", "c"]


PASSING, REFUSED, BUG = ModelError("503", "transient"), ModelError("401"), KeyError("x")


@pytest.mark.parametrize(
    ("errors", "pause", "given_up"),
    [
        ([PASSING], 1, False),
        ([PASSING] * 3, 4, False),
        ([PASSING] * 2000, 60, False),
        ([SessionBusy()] * 9, 1, False),
        ([JournalTooNew()] * 9, 60, False),
        ([JournalDamaged()], 600, True),
        ([REFUSED] * 2, 1200, True),
        ([REFUSED] * 9, 3600, True),
        ([BUG] * 3, 4, False),
        ([BUG] * 4, 600, True),
        ([PASSING] * 5 + [BUG], 32, False),
        ([BUG] * 4 + [PASSING], 16, False),
    ],
)
def test_the_rules(errors, pause, given_up):
    failures = Failures()
    for error in errors:
        failures = failures.after(error)
    assert (failures.pause, failures.given_up) == (pause, given_up)


async def test_bad_arguments(tmp_path):
    agent = Agent(ScriptedModel([]))
    for given, options, words in [
        ([agent, Agent(ScriptedModel([]))], {}, "Two agents"),
        ("support:agent", {}, "not a str"),
        (agent, {"turns": 0}, "at least 1"),
    ]:
        with pytest.raises(UsageError, match=words):
            Runner(given, store=tmp_path, **options)
    async with Runner(agent, store=tmp_path) as runner:
        with pytest.raises(UsageError, match="already running"):
            await runner.__aenter__()
