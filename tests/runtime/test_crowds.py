"""What is done for one call among many looks at few of the others, and is as right as if it looked at them all."""

import itertools
from collections import Counter
from datetime import timedelta

import pytest

from outlast import Agent, Limits, NotHappened, OutcomeUnknown, Session, ToolCall, ToolContext, tool
from outlast import events as ev
from outlast.core.tree.state import TreeState
from outlast.errors import NotPending
from outlast.journal import FileStore
from outlast.runtime import clock
from outlast.runtime.agent_run import AgentRun
from outlast.runtime.sessions import inbox, recent, snapshots
from outlast.testing import ScriptedModel
from tests.support.agents import events_of
from tests.toolsets.workspace.rig import read, results_of, write


class Counting(FileStore):
    def __init__(self, folder):
        super().__init__(folder)
        self.folds, self.was_read = Counter(), set()

    async def read(self, session_id, offset=0):
        self.was_read.add(session_id)
        if session_id != "s" and not offset:
            self.folds[session_id] += 1
        return await super().read(session_id, offset)


def paying(paid, approval=True, **options):
    @tool(approval=approval, **options)
    async def pay(order: int) -> str:
        paid.append(order)
        return "paid"

    return pay


def with_clerks(pay, count, **options):
    orders = itertools.count()
    script = [lambda _: ToolCall("1", "pay", {"order": next(orders)}), "Paid."]
    clerk = Agent(ScriptedModel(script), name="clerk", description="Pays.", tools=[pay])
    calls = [ToolCall(str(n), "clerk", {"message": f"Pay order {n}."}) for n in range(count)]
    return Agent(ScriptedModel([calls, "Done."]), subagents=[clerk], **options)


async def waiting(store, paid, count=5):
    session = with_clerks(paying(paid), count).session("s", store=store)
    return session, (await session.run("Pay all.")).pending


@pytest.mark.parametrize("is_kept", [True, False])
async def test_a_decision_reads_only_the_sub_agent_that_asks(tmp_path, is_kept):
    session, pending = await waiting(store := Counting(tmp_path), paid := [], count=10)
    for left, each in reversed(list(enumerate(pending))):
        store.folds.clear()
        deciding = session if is_kept else Session("s", store=store)
        await (deciding.approve if left else deciding.deny)(each.id)
        assert set(store.folds) == (set() if is_kept else {each.session_id})
        summary = await store.summary("s")
        assert (summary.state, summary.runnable, summary.undecided) == ("waiting", True, left)
    assert (await session.resume()).output == "Done."
    assert sorted(paid) == sorted(each.arguments["order"] for each in pending[1:])


async def test_a_decision_among_calls_looks_at_no_other_call(tmp_path, monkeypatch):
    calls = [ToolCall(str(n), "pay", {"order": n}) for n in range(20)]
    agent = Agent(ScriptedModel([calls, "Done."]), tools=[paying([])])
    last = (await agent.run("Pay all.", session="s", store=tmp_path)).pending[-1]
    asked, blocked = set(), TreeState.blocked
    monkeypatch.setattr(TreeState, "blocked", lambda *given: asked.add(given[2].id) or blocked(*given))
    await agent.session("s", store=tmp_path).approve(last.id)
    assert len(asked) == 1


async def test_a_decision_while_another_writer_has_the_session_reads_only_the_sub_agent_that_asks(tmp_path):
    session, pending = await waiting(store := Counting(tmp_path), paid := [], count=10)
    writer = await store.acquire("s")
    store.folds.clear()
    await Session("s", store=store).approve(pending[3].id)
    assert set(store.folds) == {pending[3].session_id}
    await writer.release()
    assert len((await session.resume()).pending) == 9 and paid == [pending[3].arguments["order"]]


async def test_the_first_of_two_approvals_deep_in_a_tree_leaves_the_turn_waiting(tmp_path):
    store, paid = Counting(tmp_path), []
    manager = with_clerks(paying(paid, approval=2, approval_timeout=3600), 9, name="manager", description="Manages.")
    script = [ToolCall("1", "manager", {"message": "Pay all."}), "Done."]
    session = Agent(ScriptedModel(script), subagents=[manager], limits=Limits(depth=2)).session("s", store=store)
    result = await session.run("Go.")
    asked, managing = result.pending[4], (await store.summary(result.pending[4].session_id)).parent
    store.folds.clear()
    for name, stands in ("Ann", (False, 9, result.wake_at)), ("Bo", (True, 8, None)):
        await Session("s", store=store).approve(asked.id, by=name)
        summary = await store.summary("s")
        assert result.wake_at and (summary.runnable, summary.undecided, summary.wake_at) == stands
    assert set(store.folds) == {managing, asked.session_id}
    assert len((await session.resume()).pending) == 8 and paid == [asked.arguments["order"]]


async def test_a_request_is_found_without_a_snapshot_and_then_saved_in_one(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(snapshots, "_VERSION", b"an earlier release")
        _, (first, second, *_) = await waiting(store := Counting(tmp_path), [], count=10)
    await Session("s", store=store).approve(first.id)
    store.folds.clear()
    await Session("s", store=store).approve(second.id)
    assert set(store.folds) == {second.session_id} and (await store.summary("s")).undecided == 8


async def test_calls_that_take_turns_in_a_folder_are_each_looked_at_a_few_times(tmp_path, monkeypatch):
    looks, costs = [], []
    for owner, name in (TreeState, "blocked"), (AgentRun, "tool"):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, real=real: looks.append(1) or real(*given))
    (folder := tmp_path / "work").mkdir()
    for count in 10, 40:
        calls = [call for n in range(count) for call in (write("f", str(n)), read("f"), read("f"))]
        looks.clear()
        results = await results_of(*calls, folder=folder, store=tmp_path / "store")
        assert results[1::3] == results[2::3] == [str(n) for n in range(count)]
        costs.append(len(looks) / count)
    assert costs[1] < 1.2 * costs[0]


async def test_a_kept_session_sees_what_another_has_decided_and_run(any_store):
    session, (first, second, third, *_) = await waiting(any_store, paid := [])
    await session.approve(first.id)
    await Session("s", store=any_store).deny(second.id)
    with pytest.raises(NotPending):
        await session.approve(second.id)
    await session.resume()
    with pytest.raises(NotPending):
        await session.approve(first.id)
    await session.approve(third.id)
    assert len((await session.resume()).pending) == 2
    assert paid == [first.arguments["order"], third.arguments["order"]]


async def test_a_cancel_that_arrives_with_a_decision_keeps_a_sub_agents_newest_lines(tmp_path):
    session, (first, second, *_) = await waiting(store := FileStore(tmp_path), paid := [])
    await session.approve(first.id)
    child = Session(second.session_id, store=store)
    [task] = await events_of(child, "turn_start")
    await child.withhold(task.seq)
    [turn] = await events_of(session, "turn_start")
    await inbox.post(store, "s", ev.TurnStopping(turn.seq, "cancelled", "cancelled"))
    with pytest.raises(NotPending):
        await session.approve(second.id)
    assert len(await events_of(child, "withheld")) == 1
    assert (await store.summary(child.id)).state == (await store.summary("s")).state == "cancelled" and not paid


@pytest.mark.parametrize("by_another", [False, True])
async def test_the_resume_after_one_approval_reads_and_looks_at_no_other_sub_agent(tmp_path, monkeypatch, by_another):
    store, paid, looked_at, deadline = Counting(tmp_path), [], set(), TreeState.deadline
    agent = with_clerks(paying(paid, approval_timeout=3600), 10, on_waiting=(told := []).append)
    pending = (await agent.run("Pay all.", session="s", store=store)).pending
    monkeypatch.setattr(TreeState, "deadline", lambda *given: looked_at.add(given[1].id) or deadline(*given))
    for done, each in enumerate(pending[:3], 1):
        await (Session("s", store=tmp_path) if by_another else agent.session("s", store=store)).approve(each.id)
        store.was_read.clear()
        looked_at.clear()
        result = await agent.session("s", store=store).resume()
        assert store.was_read | looked_at <= {"s", each.session_id}
        assert result == await Session("s", store=tmp_path).result() and result.pending == pending[done:]
        assert paid == [each.arguments["order"] for each in pending[:done]]
        summary = await store.summary("s")
        assert (summary.undecided, summary.wake_at) == (10 - done, min(each.expires_at for each in result.pending))
    assert [each.pending for each in told] == pending


async def test_a_sub_agent_that_another_process_has_moved_is_not_run_again(any_store):
    session, (first, second, *_) = await waiting(any_store, paid := [])
    other = with_clerks(paying(paid), 5).session("s", store=any_store)
    await other.approve(first.id)
    await other.resume()
    await session.approve(second.id)
    assert len((await session.resume()).pending) == 3
    assert paid == [first.arguments["order"], second.arguments["order"]]


@pytest.mark.parametrize("news", ["timer", "expiry", "signal", "cancel"])
async def test_a_resting_sub_agent_wakes_for_what_does_not_name_it(tmp_path, monkeypatch, news):
    done, now = [], clock.now

    @tool(resumable=True, approval=lambda args: not args["order"] or news == "expiry", approval_timeout=7200)
    async def pay(order: int, ctx: ToolContext) -> str:
        if order:
            await (ctx.sleep("pause", 3600) if news == "timer" else ctx.wait("go"))
        done.append(order)
        return "paid"

    session = with_clerks(pay, 3).session("s", store=tmp_path)
    asked = (await session.run("Pay all.")).pending
    await session.approve(next(each.id for each in asked if each.arguments == {"order": 0}))
    assert (await session.resume()).status == "waiting" and done == [0]
    if news == "signal":
        await session.signal("go")
        await session.signal("go")
    elif news == "cancel":
        await session.cancel()
    else:
        monkeypatch.setattr(clock, "now", lambda: now() + timedelta(hours=3))
    assert (await session.resume()).status == ("cancelled" if news == "cancel" else "completed")
    assert sorted(done) == ([0, 1, 2] if news in ("timer", "signal") else [0])
    for child in await events_of(session, "child_prepared"):
        assert len(await events_of(Session(child.agent_id, store=tmp_path), "turn_end")) == 1


async def test_a_resting_sub_agent_that_is_held_by_a_doubt_wakes_when_that_is_resolved(tmp_path):
    tries = []

    @tool(approval=True, identity=["order"])
    async def pay(order: int) -> str:
        tries.append(order)
        if len(tries) == 1:
            raise OutcomeUnknown("the line went dead")
        return "paid"

    script = [ToolCall("1", "pay", {"order": 7}), "Paid."]
    clerk = Agent(ScriptedModel(script), name="clerk", description="Pays.", tools=[pay])
    calls = [ToolCall(str(n), "clerk", {"message": f"Try {n}."}) for n in range(2)]
    session = Agent(ScriptedModel([calls, "Done."]), subagents=[clerk]).session("s", store=tmp_path)
    for each in (await session.run("Pay.")).pending:
        await session.approve(each.id)
        result = await session.resume()
    assert tries == [7] and result.status == "waiting"
    await session.resolve(result.unknown[0].id, NotHappened())
    assert (await session.resume()).output == "Done." and tries == [7, 7]


@pytest.mark.parametrize("then", ["approve", "cancel"])
async def test_a_resting_sub_agent_whose_journal_is_lost_becomes_a_doubt(tmp_path, then):
    session, [asked, *_] = await waiting(tmp_path, paid := [])
    (tmp_path / f"{asked.session_id}.jsonl").unlink()
    await (session.approve(asked.id) if then == "approve" else session.cancel())
    [unknown] = (await session.resume()).unknown
    assert unknown.tool == "clerk" and not paid and not (tmp_path / f"{asked.session_id}.jsonl").exists()


async def test_a_resting_sub_agent_runs_its_tool_as_it_is_defined_now(tmp_path):
    session, (first, second, *_) = await waiting(tmp_path, old := [])
    deployed = with_clerks(paying(new := []), 5).session("s", store=tmp_path)
    for each, by in (first, session), (second, deployed):
        await session.approve(each.id)
        await by.resume()
    assert (old, new) == ([first.arguments["order"]], [second.arguments["order"]])


async def test_the_sub_agents_of_waiting_sessions_count_towards_the_memory_that_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(recent, "_MOST_BYTES", 100_000)
    agent, store = with_clerks(paying([]), 5), Counting(tmp_path)
    for id in "s", "t":
        await agent.run("Pay all.", session=id, store=store)
    for id, journals_read in ("t", 1), ("s", 6):
        store.was_read.clear()
        assert len(await agent.session(id, store=store).pending()) == 5
        assert len(store.was_read) == journals_read
