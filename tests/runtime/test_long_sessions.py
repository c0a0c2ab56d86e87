"""Compaction, cut results, attachments, withholding, rewind, fork and import."""

import asyncio

import pytest

from outlast import (
    Agent,
    Attachment,
    Happened,
    JournalDamaged,
    Limits,
    ModelError,
    NotHappened,
    SessionExists,
    ToolCall,
    ToolContext,
    UsageError,
    tool,
)
from tests.support.agents import Crash, Watched, call, events_of
from tests.support.strict_server import MODELS, PDF, PNG, PROTOCOLS, Call, Fail, StrictServer, Think


async def page(n: int):
    return f"page {n} " + "x" * 1000


def pages(count):
    return [[call("page", f"c{n}", n=n)] for n in range(count)]


def refunds(runs, crash=False):
    async def refund(order: int, ctx: ToolContext):
        runs.append(ctx.idempotency_key)
        if crash and len(runs) == 1:
            raise Crash
        return "refunded"

    return refund


async def test_compaction_keeps_the_task_doubts_and_children(tmp_path):
    runs, again = [], [call("refund", order=7)]
    model = Watched([call("helper", message="Help")], again, *pages(40), again, summary="SUMMARY")
    helper = Agent(Watched("Helped."), name="helper")
    agent = Agent(model, tools=[page, refunds(runs, True)], subagents=[helper], limits=Limits(context_tokens=2000))
    session = agent.session("s", store=tmp_path)
    with pytest.raises(Crash):
        await session.run("THE TASK")
    assert ((await session.resume()).status, len(runs)) == ("waiting", 1)
    assert len(await events_of(session, "compaction")) > 3 and len(model.seen) < 8000
    assert model.seen.startswith("THE TASK\n") and model.seen.count("SUMMARY") == 1
    assert 'refund({"order":7}) has an unknown outcome' in model.seen and "(helper): Helped." in model.seen


async def test_a_failed_summary_changes_nothing_and_excerpts_need_no_model(tmp_path):
    model = Watched(*pages(20), "Done.", "Still here.")
    session = Agent(model, tools=[page], limits=Limits(context_tokens=2000)).session("s", store=tmp_path)
    await session.run("Read")
    before = await events_of(session)
    with pytest.raises(ModelError):
        await session.compact()
    assert await events_of(session) == before and len(model.requests[-2]) == 41
    asked = len(model.requests)
    assert await session.compact(summarize=False) and await session.compact(summarize=False)
    await session.run("And now?")
    assert len(model.requests) == asked + 1 and len(model.seen) < 4000


async def test_compacting_a_waiting_turn_keeps_its_open_calls(tmp_path):
    model = Watched(*pages(2), [call("pay", note="x" * 9000)], "Done.")
    session = Agent(model, tools=[page, tool(lambda note: "paid", name="pay", approval=True)]).session(store=tmp_path)
    [pending] = (await session.run("Go")).pending
    assert await session.compact(summarize=False)
    await session.approve(pending.id)
    await session.resume()
    assert model.requests[-1][-2].parts[0].name == "pay" and model.results == ["paid"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_dumps_larger_than_the_window_and_signed_thinking(tmp_path, monkeypatch, protocol):
    steps = iter(range(12))

    def respond(seen):
        if not seen.tools:
            return Fail(400, "No summaries today.")
        return [Think("hm"), Call("dump", {"n": n})] if (n := next(steps, None)) is not None else "Done."

    dump = tool(lambda n: "y" * (60_000 if n % 4 == 3 else 3_000), name="dump")
    with StrictServer(respond, window=3000) as server:
        server.patch(monkeypatch)
        assert (await Agent(MODELS[protocol], tools=[dump]).run("Read", store=tmp_path)).output == "Done."
        assert server.overflows and server.refusals == []


async def test_a_prompt_that_alone_overflows_names_the_way_out(tmp_path, monkeypatch):
    with StrictServer(["Done."], window=1000) as server:
        server.patch(monkeypatch)
        session = Agent(MODELS["openai-chat"]).session("s", store=tmp_path)
        with pytest.raises(ModelError, match="outlast withhold s SEQ"):
            await session.run("z" * 50_000)
        assert (await session.run("A short one")).output == "Done."


async def test_a_long_result_is_cut_and_can_be_read_on(tmp_path):
    def read(id, offset):
        return ToolCall("r", "read_result", {"id": id, "offset": offset})

    def read_on(offset):
        return lambda request: [read(request.messages[2].seq, offset)]

    whole = "a" * 100 + "b" * 100 + "c" * 50
    model = Watched([call("dump")], read_on(100), read_on(200), read_on(999), [read(1, 0)], "Done.")
    agent = Agent(model, tools=[tool(lambda: whole, name="dump")], limits=Limits(result_chars=100))
    session = agent.session(store=tmp_path)
    await session.run("Go")
    assert "".join(text.partition("\n")[0] for text in model.results[:3]) == whole
    assert "offset=100" in model.results[0] and "0 to 249" in model.results[3] and "no result" in model.results[4]
    assert (await events_of(session, "call_result"))[0].content == whole


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_poisoned_image_can_be_withheld(tmp_path, monkeypatch, protocol):
    (tmp_path / "terms.pdf").write_bytes(PDF)
    shot = tool(lambda good: ["The screen:", Attachment(PNG if good else b"junk", "image/png")], name="shot")
    with StrictServer([Call("shot", {"good": True}), Call("shot", {"good": False}), "Done."]) as server:
        server.patch(monkeypatch)
        session = Agent(MODELS[protocol], tools=[shot]).session("s", store=tmp_path)
        with pytest.raises(ModelError, match="withhold") as refused:
            await session.run(["Compare", Attachment.from_path(tmp_path / "terms.pdf"), Attachment(PNG, "image/png")])
        poisoned = (await events_of(session, "call_result"))[-1].seq
        assert f"seq {poisoned}" in str(refused.value)
        with pytest.raises(UsageError, match="holds no prompt"):
            await session.withhold(1)
        await session.withhold(poisoned)
        assert (await session.resume()).output == "Done." and len(server.refusals) == 1


async def test_a_session_changes_provider_and_tools_between_turns(tmp_path, monkeypatch):
    def respond(seen):
        return "Done." if seen.items[-1].role == "tool" else [Think("hm"), Call("page", {"n": 1}, id="same.id")]

    with StrictServer(respond) as server:
        server.patch(monkeypatch)
        for turn, protocol in enumerate([*PROTOCOLS, *PROTOCOLS, "anthropic", "anthropic"]):
            agent = Agent(MODELS[protocol], tools=[page], instructions=f"Version {turn}")
            assert (await agent.run("Go", session="s", store=tmp_path)).output == "Done."
        assert server.refusals == []


async def test_refused_reasoning_is_dropped_once(tmp_path):
    def refuse(request):
        raise ModelError("invalid signature", "reasoning")

    session = Agent(Watched("One.", refuse)).session("s", store=tmp_path)
    await session.run("a")
    with pytest.raises(ModelError, match="withhold"):
        await session.run("b")
    assert len(await events_of(session, "reasoning_dropped")) == 1


async def test_a_rewind_appends_and_tells_the_model_what_ran(any_store):
    model = Watched("One.", [call("refund", order=7)], *pages(9), "Two.", "Three.", "Four.")
    agent = Agent(model, tools=[refunds([]), page])
    session = agent.session("s", store=any_store)
    await session.run("first")
    await session.run("second")
    await session.compact(summarize=False)
    before, (start, middle) = await events_of(session), await session.checkpoints()
    with pytest.raises(UsageError, match="not a checkpoint"):
        await session.rewind(middle + 1)

    await agent.session("s", store=any_store).rewind(middle)
    await session.run("third")
    assert model.seen.startswith("first\nOne.\n[Outlast]") and "second" not in model.seen
    assert 'refund({"order":7}) returned: refunded' in model.seen
    await session.rewind(start)
    await agent.run("fourth", session="s", store=any_store)
    assert "first" not in model.seen and "refunded" in model.seen
    assert (await events_of(session))[: len(before)] == before


@pytest.mark.parametrize("how", ["rewind", "fork"])
async def test_a_doubt_outlives_rewind_and_fork(any_store, how):
    runs, again = [], [call("refund", order=7)]
    model = Watched(again, again, again)
    session = Agent(model, tools=[refunds(runs, True)]).session("s", store=any_store)
    with pytest.raises(Crash):
        await session.run("Go")
    [start] = await session.checkpoints()
    session = await session.fork(start, "f") if how == "fork" else await session.rewind(start) or session
    assert ((await session.run("Anew")).status, len(runs)) == ("waiting", 1)
    assert "may have taken effect" in model.seen


async def test_a_fork_has_new_keys_and_no_children_and_leaves_its_source_alone(any_store):
    runs = []
    orders = iter([7, 8])

    def second(request):
        return [call("refund", order=next(orders)), call("list_agents")]

    model = Watched([call("helper", message="Help")], "One.", second, "Two.")
    agent = Agent(model, tools=[refunds(runs)], subagents=[Agent(Watched("Helped."), name="helper")])
    session = agent.session("s", store=any_store)
    await session.run("first")
    await session.run("second")
    before, at = await events_of(session), (await session.checkpoints())[1]
    fork = await session.fork(at, "f")
    assert (await fork.run("other")).output == "Two."
    assert len(set(runs)) == 2 and "no sub-agents" in model.results[-1] and "second" not in model.seen
    with pytest.raises(SessionExists):
        await session.fork(at, "f")
    assert await events_of(session) == before


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_broken_history_is_imported_and_its_lost_call_is_gated(any_store, monkeypatch, protocol):
    lost = {"id": "call:1", "type": "function", "function": {"name": "refund", "arguments": '{"order": 7}'}}
    messages = [{"role": "user", "content": "Refund 7"}, {"role": "assistant", "tool_calls": [lost]}]
    runs, heard = [], []
    with StrictServer(["", Call("refund", {"order": 7}), "Done."]) as server:
        server.patch(monkeypatch)
        session = Agent(MODELS[protocol], tools=[refunds(runs)], on_event=heard.append).session("s", store=any_store)
        assert await session.import_history(messages, format="openai-chat")
        assert [event.reason for event in heard if event.type == "turn:tool-reconciliation"] == ["unknown"]
        await session.resolve((await session.resume()).pending[0].id, Happened())
        assert ((await session.resume()).output, runs, server.refusals) == ("Done.", [], [])
        with pytest.raises(SessionExists):
            await session.import_history(messages, format="openai-chat")


async def test_a_long_imported_result_is_cut_and_can_be_read_on(tmp_path):
    asked = {"id": "a", "type": "function", "function": {"name": "dump", "arguments": "{}"}}
    messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [asked]}]
    messages.append({"role": "tool", "tool_call_id": "a", "content": "a" * 100 + "b" * 50})
    model = Watched(lambda request: [ToolCall("r", "read_result", {"id": request.messages[2].seq, "offset": 100})], ".")
    session = Agent(model, limits=Limits(result_chars=100)).session(store=tmp_path)
    await session.import_history(messages, format="openai-chat")
    await session.resume()
    assert [text.partition("\n")[0] for text in model.results] == ["a" * 100, "b" * 50]


def never_found(ctx, arguments):
    return NotHappened()


async def test_verify_cannot_rule_out_an_imported_call_and_the_task_survives_compaction(tmp_path):
    lost = {"id": "a", "type": "function", "function": {"name": "refund", "arguments": '{"order": 7}'}}
    messages = [{"role": "user", "content": "THE TASK"}, {"role": "assistant", "tool_calls": [lost]}]
    runs, model = [], Watched(*pages(20), [call("refund", order=7)], summary="SUMMARY")
    agent = Agent(
        model, tools=[page, tool(refunds(runs), settle=0, verify=never_found)], limits=Limits(context_tokens=2000)
    )
    session = agent.session(store=tmp_path)
    await session.import_history(messages, format="openai-chat")
    assert ((await session.resume()).status, runs) == ("waiting", [])
    assert model.seen.startswith("THE TASK\n") and "SUMMARY" in model.seen


async def test_verify_cannot_rule_out_a_call_that_runs_in_the_source_of_a_fork(tmp_path):
    inside, release = asyncio.Event(), asyncio.Event()

    @tool(settle=0, verify=never_found)
    async def pay():
        inside.set()
        await release.wait()

    session = Agent(Watched([call("pay")], "Done."), tools=[pay]).session(store=tmp_path)
    task = asyncio.create_task(session.run("Go"))
    await inside.wait()
    fork = await session.fork(2, "f")
    release.set()
    assert "still running" in (await fork.run("Go")).pending[0].message
    await task


async def test_what_is_taken_back_names_childrens_calls_and_quotes_nothing_withheld(tmp_path):
    helper = Agent(Watched([call("refund", order=7)], "POISON"), name="helper", tools=[refunds([])])
    model = Watched("One.", [call("helper", message="Help")], "Two.", [call("list_agents")], "Three.")
    session = Agent(model, subagents=[helper]).session(store=tmp_path)
    await session.run("first")
    await session.run("second")
    await session.withhold((await events_of(session, "call_result"))[0].seq)
    first, second = await session.checkpoints()
    fork = await session.fork(second, "f")
    await fork.rewind(first)
    await session.rewind(second)
    await session.run("third")
    assert 'refund({"order":7}) returned' in model.seen and "POISON" not in model.seen
    assert (await events_of(fork, "rewind"))[0].notice == (await events_of(session, "rewind"))[0].notice


async def test_end_reports_a_child_that_it_could_not_end(tmp_path):
    agent = Agent(Watched([call("helper", message="Help")], "Done."), subagents=[Agent(Watched("Hi."), name="helper")])
    session = agent.session("s", store=tmp_path)
    await session.run("Go")
    next(tmp_path.glob("helper-*")).write_text("junk\n")
    with pytest.raises(JournalDamaged, match="has ended, but"):
        await session.end()
    assert (await session.store.summary("s")).state == "ended"
