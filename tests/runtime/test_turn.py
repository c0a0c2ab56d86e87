"""A turn from start to end: requests, streams, limits and reconciliation."""

import asyncio
import threading

import pytest

import outlast
from outlast import (
    Agent,
    Limits,
    ModelError,
    RequestConflict,
    SessionBusy,
    SessionEnded,
    SessionNotFound,
    ToolCall,
    ToolContext,
    ToolResult,
    Usage,
    UsageError,
    build_synthetic_result,
    detect_unresolved_tool_calls,
    tool,
)
from outlast.messages import Reply, Text
from tests.support.agents import Crash, Watched, call, events_of, until
from tests.support.strict_server import MODELS, PROTOCOLS, Call, Cut, Fail, StrictServer

RECONCILED = "turn:tool-reconciliation"


async def ping():
    return "pong"


async def hang():
    await asyncio.Event().wait()


def test_run_sync_keeps_a_conversation(any_store):
    model = Watched([call("ping")], "One.", "Two.", usage=Usage(10, 2))
    agent = Agent(model, tools=[ping])
    result = agent.run_sync("First", session="s", store=any_store)
    assert (result.status, result.output, result.session_id, result.usage) == ("completed", "One.", "s", Usage(20, 4))
    assert agent.run_sync("Second", session="s", store=any_store).usage.total_tokens == 12
    assert model.seen == "First\n\npong\nOne.\nSecond"


async def test_a_request_id_runs_once(any_store):
    model = Watched("One.", "Two.")
    session = Agent(model).session("s", store=any_store)
    assert [(await session.run(text, id)).output for text, id in [("a", ""), ("a", "2"), ("a", ""), ("a", "2")]] == [
        "One.", "Two.", "One.", "Two.",
    ]  # fmt: skip
    with pytest.raises(RequestConflict):
        await session.run("b", request_id="2")
    before = await events_of(session)
    assert (await session.resume()).output == "Two."
    assert (len(model.requests), await events_of(session)) == (2, before)


async def test_calls_run_in_parallel_up_to_a_bound_and_are_answered_in_order(tmp_path):
    running, release = set(), {n: asyncio.Event() for n in range(4)}

    async def work(n: int):
        running.add(n)
        await release[n].wait()
        return n

    model = Watched([call("work", f"c{n}", n=n) for n in range(4)], "Done.")
    session = Agent(model, tools=[work], limits=Limits(calls=2)).session("s", store=tmp_path)
    task = asyncio.create_task(session.run("Go"))
    await until(lambda: running == {0, 1})
    assert len(await events_of(session, "call_started")) == 2
    release[1].set()
    await until(lambda: 2 in running)
    assert [event.content for event in await events_of(session, "call_result")] == ["1"]
    for event in release.values():
        event.set()
    await task
    assert model.results == ["0", "1", "2", "3"]


async def test_provider_ids_are_only_labels(tmp_path):
    keys = []

    def note(n: int, ctx: ToolContext):
        keys.append(ctx.idempotency_key)

    first = [call("note", "same", n=1), call("note", "same", n=1), call("note", "same", n=2), call("note", "a b", n=3)]
    model = Watched(first, [call("note", "same", n=1)], "Done.")
    for store in ("one", "two"):
        await Agent(model, tools=[note]).run("Go", session="s", store=tmp_path / store)
    assert len(keys) == len(set(keys)) == 8
    assert len({message.label for message in model.requests[-1] if hasattr(message, "label")}) == 4


async def test_a_stream_gives_stored_events_live_text_and_the_result(tmp_path):
    heard = []

    async def on_event(event):
        heard.append(event)

    session = Agent(Watched([call("ping")], "Done."), tools=[ping], on_event=on_event).session("s", store=tmp_path)
    streamed = [event async for event in session.stream("Go")]
    assert [event for event in streamed if event.seq] == await events_of(session)
    assert [event.text for event in streamed if event.type == "text_delta"] == ["Done."]
    assert streamed[-1].result.output == "Done."
    assert heard == streamed[:-1]


async def test_a_failing_listener_breaks_nothing(tmp_path, caplog):
    result = await Agent(Watched("Hi."), on_event=lambda event: 1 / 0).run("Go", store=tmp_path)
    assert result.output == "Hi." and "ZeroDivisionError" in caplog.text


async def test_following_ends_with_the_session(any_store):
    session = Agent(Watched("Hi.")).session("s", store=any_store)

    async def follow():
        return [event async for event in session.events(after=1, follow=True)]

    follower = asyncio.create_task(follow())
    await session.run("Go")
    await session.end()
    assert await follower == (await events_of(session))[1:]
    with pytest.raises(SessionEnded):
        await session.run("More")
    assert (await session.resume()).output == "Hi."


async def test_a_second_writer_is_refused_and_readers_are_not(any_store):
    started = []
    agent = Agent(Watched([call("hang")]), tools=[hang], on_event=started.append)
    task = asyncio.create_task(agent.run("Go", session="s", store=any_store))
    await until(lambda: any(event.type == "call_started" for event in started))
    other = agent.session("s", store=any_store)
    with pytest.raises(SessionBusy):
        await other.resume()
    assert await other.pending() == []
    assert await other.cancel()
    assert (await task).status == "cancelled"
    assert not await other.cancel()


async def test_mistakes_change_nothing(tmp_path):
    await Agent(Watched("Hi."), name="one").run("Go", session="s", store=tmp_path)
    before = (tmp_path / "s.jsonl").read_bytes()
    with pytest.raises(UsageError, match="belongs to the agent 'one'"):
        await Agent(Watched(), name="two").run("Go", session="s", store=tmp_path)
    for id in ("", "../s", "a..b", "a/b", ".s", "s\n", "x" * 129):
        with pytest.raises(UsageError, match="not a session id"):
            Agent(Watched()).session(id, store=tmp_path)
    with pytest.raises(UsageError, match="empty"):
        await Agent(Watched()).run(" \n", store=tmp_path)
    with pytest.raises(SessionNotFound):
        await Agent(Watched()).session("other", store=tmp_path).resume()
    with pytest.raises(UsageError, match="inside an event loop"):
        Agent(Watched()).run_sync("Go", store=tmp_path)
    assert [(path.name, path.read_bytes()) for path in tmp_path.glob("[!.]*")] == [("s.jsonl", before)]


@pytest.mark.parametrize(
    ("limits", "reason", "outcomes"),
    [(Limits(steps=2), "steps", [None, None]), (Limits(tokens=15), "tokens", [None, "not_started"])],
)
async def test_a_limit_stops_the_turn_with_every_call_answered(tmp_path, limits, reason, outcomes):
    model = Watched([call("ping")], [call("ping")], "Next turn.", usage=Usage(8, 2))
    session = Agent(model, tools=[ping], limits=limits).session("s", store=tmp_path)
    result = await session.run("Go")
    assert (result.status, result.reason) == ("stopped", reason)
    assert [event.outcome for event in await events_of(session, "call_result")] == outcomes
    assert (await session.run("Again")).output == "Next turn."


async def test_the_time_limit_interrupts_a_tool_and_waiting_is_free(tmp_path, monkeypatch):
    model = Watched([call("hang"), call("ping", "p")], "Done.")
    session = Agent(model, tools=[hang, ping], limits=Limits(seconds=1, calls=1)).session("s", store=tmp_path)
    assert (await session.run("Go")).reason == "seconds"
    assert [event.outcome for event in await events_of(session, "call_result")] == ["unknown", "not_started"]
    [event] = await events_of(session, RECONCILED)
    assert (event.count, event.call_ids, event.tool_names) == (2, ["c", "p"], ["hang", "ping"])
    assert event.reason == "loop-exit-with-tool-use" and abs(event.timestamp / 1000 - event.ts.timestamp()) < 60

    agent = Agent(Watched([call("ping")], "Done."), tools=[tool(ping, approval=True)], limits=Limits(seconds=600))
    waiting = await agent.run("Go", session="w", store=tmp_path)
    now = outlast.runtime.clock.now
    monkeypatch.setattr(outlast.runtime.clock, "now", lambda: now().replace(year=2100, day=1))
    await agent.session("w", store=tmp_path).approve(waiting.pending[0].id)
    assert (await agent.session("w", store=tmp_path).resume()).status == "completed"


async def test_the_circuit_breaker_warns_from_five_and_stops_at_ten(tmp_path):
    model = Watched(*[[call("nope")]] * 4, [call("nope"), call("ping", "p")], *[[call("nope")]] * 20)
    result = await Agent(model, tools=[ping]).run("Go", store=tmp_path)
    assert (result.status, result.reason) == ("stopped", "circuit_breaker")
    assert ["in a row" in str(request[-1]) for request in model.requests] == [False] * 10 + [True] * 5


async def test_a_tool_stop_with_no_calls_gets_two_more_tries(tmp_path):
    session = Agent(Watched([], [], "Done.", [], [], [], "Never.")).session("s", store=tmp_path)
    assert (await session.run("Go")).output == "Done."
    result = await session.run("Again")
    assert (result.status, result.reason) == ("stopped", "malformed-stop-reason")
    found = [(e.count, e.is_malformed, e.reason) for e in await events_of(session, RECONCILED)]
    assert found == [(0, True, "malformed-stop-reason")] * 5


async def test_truncated_refused_paused_and_empty_replies(tmp_path):
    model = Watched(
        Reply((ToolCall("c", "ping", "{}"),), "truncated"),
        Reply((Text("Half"),), "truncated"),
        Reply((ToolCall("c", "ping", "{}"),), "refused", detail="content_filter"),
        Reply((Text("Searching."),), "pause"),
        " ",
    )
    session = Agent(model, tools=[ping]).session("s", store=tmp_path)
    assert [(await session.run(prompt)).reason for prompt in "abc"] == ["truncated", "refused (content_filter)", None]
    assert "cut off" in model.results[0] and not await events_of(session, "call_started")


async def test_a_cancelled_caller_leaves_the_turn_resumable(tmp_path):
    release, ran = threading.Event(), []

    async def quick():
        ran.append("quick")

    @tool(if_interrupted="retry")
    async def slow():
        ran.append("slow")
        await until(release.is_set)

    session = Agent(Watched([call("quick"), call("slow")], "Done."), tools=[quick, slow]).session("s", store=tmp_path)
    task = asyncio.create_task(session.run("Go"))
    await until(lambda: len(ran) == 2)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    release.set()
    assert (await session.run("Go")).output == "Done."
    assert ran == ["quick", "slow", "slow"]


async def test_a_new_prompt_supersedes_a_crashed_turn(tmp_path):
    def crash():
        raise Crash

    model = Watched([call("crash"), call("ping", "p")], "Hello.")
    session = Agent(model, tools=[crash, ping], limits=Limits(calls=1)).session("s", store=tmp_path)
    with pytest.raises(Crash):
        await session.run("Go", request_id="1")
    assert (await session.run("Hi")).output == "Hello."
    assert "may have taken effect" in model.results[0] and "[not_started]" in model.results[1]
    assert [event.reason for event in await events_of(session, RECONCILED)] == ["exception-before-results"]
    first = await session.run("Go", request_id="1")
    assert (first.status, first.reason) == ("cancelled", "superseded")


@pytest.mark.slow
@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_passing_errors_are_retried_and_futile_ones_leave_the_turn_resumable(tmp_path, monkeypatch, protocol):
    with StrictServer([Call("ping", {}), "Done."]) as server:
        server.patch(monkeypatch)
        session = Agent(MODELS[protocol], tools=[ping]).session("s", store=tmp_path)
        server.inject(Fail(529, headers={"retry-after": "0"}), Cut(), Fail(401))
        with pytest.raises(ModelError, match="401"):
            await session.run("Go")
        assert len(server.requests) == 3 and not await events_of(session, "reply")
        assert (await session.store.summary("s")).state == "failed"
        assert (await session.resume()).output == "Done."
        assert server.refusals == []


def test_the_public_reconciliation_functions():
    a, b, twin = ToolCall("a", "pay", {}), ToolCall("b", "mail", {}), ToolCall("a", "pay", {"again": True})
    assert detect_unresolved_tool_calls([a, b, twin], [ToolResult("a", False), ToolResult("stray", True)]) == [b]
    assert detect_unresolved_tool_calls([b, a], []) == [b, a]
    never, maybe = build_synthetic_result(a, "unknown"), build_synthetic_result(a, "unknown", outcome="unknown")
    assert isinstance(never, ToolResult) and (never.call_id, never.success, never.synthetic) == ("a", False, True)
    assert (never.reason, never.outcome, maybe.outcome) == ("unknown", "not_started", "unknown")
    assert "pay" in never.error and "may have" not in never.error + never.instruction
    assert "may have" in maybe.error and "may have" in maybe.instruction
    with pytest.raises(UsageError):
        build_synthetic_result(a, "because")
