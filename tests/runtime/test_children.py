"""Sub-agents."""

import asyncio

import pytest

from outlast import Agent, Happened, Limits, ModelError, NotHappened, Session, ToolContext, Usage, UsageError, tool
from outlast.errors import JournalWriteError
from outlast.journal import FileStore
from outlast.journal.disk import Disk
from tests.support.agents import Crash, Watched, call, events_of, until


def ask(name="helper", id="c", **arguments):
    return call(name, id, message="Help", **arguments)


def id_in(result):
    return result.partition("\n")[0].removeprefix("agent_id: ")


def follow_up(name="helper", times=1):
    """A reply that continues the first child."""
    return lambda request: [ask(name, f"f{n}", agent_id=id_in(request.messages[2].content)) for n in range(times)]


def family(parent_replies, child_replies, tools=(), limits=None, **child_options):
    child = Agent(Watched(*child_replies, usage=Usage(10, 0)), name="helper", tools=tools, **child_options)
    other = Agent(Watched("Other."), name="other")
    return Agent(Watched(*parent_replies, usage=Usage(1, 0)), subagents=[child, other], tools=tools, limits=limits)


async def test_a_child_has_its_own_journal_and_takes_a_follow_up_later(any_store):
    agent = family([[ask()], "One.", follow_up(), [call("list_agents")], "Two."], ["First  answer.", "Second\nanswer."])
    streamed = [event async for event in agent.session("s", store=any_store).stream("Go")]
    child = id_in(agent.model.results[0])
    assert streamed[-1].result.usage == Usage(12, 0)
    assert [event.text for event in streamed if event.type == "text_delta" and event.origin == child] == [
        "First  answer."
    ]
    assert (await events_of(Session(child, store=any_store)))[0].parent == "s"

    await agent.run("More", session="s", store=any_store)
    assert agent.model.results[1:] == [
        f"agent_id: {child}\nSecond\nanswer.",
        f"agent_id: {child} (helper): Second answer.",
    ]
    assert agent.subagents[0].model.seen == "Help\nFirst  answer.\nHelp"
    assert [summary.id for summary in await agent.session("s", store=any_store).store.summaries()] == ["s"]
    with pytest.raises(UsageError, match="Use its root, s"):
        await agent.subagents[0].session(child, store=any_store).resume()


async def test_bad_follow_ups_get_results_that_the_model_can_act_on(tmp_path):
    replies = [[ask()], [ask(agent_id="../nobody")], follow_up("other"), follow_up(times=2), "Done."]
    agent = family(replies, ["First.", "Second."])
    await agent.run("Go", store=tmp_path)
    first, *rest = agent.model.results
    assert [text.split(":")[0] for text in rest] == ["AGENT_UNREACHABLE", "AGENT_MISMATCH", "agent_id", "AGENT_BUSY"]
    assert id_in(first) in rest[0]


@pytest.mark.parametrize("spoil", [lambda path: path.unlink(), lambda path: path.write_text("junk\n")])
async def test_a_parked_child_that_is_lost_is_unreachable(tmp_path, spoil):
    agent = family([[ask()], "One.", follow_up(), [call("list_agents")], "Two."], ["First."])
    await agent.run("Go", session="s", store=tmp_path)
    spoil(tmp_path / f"{id_in(agent.model.results[0])}.jsonl")
    await agent.run("More", session="s", store=tmp_path)
    assert agent.model.results[1].startswith("AGENT_UNREACHABLE") and "no sub-agents" in agent.model.results[2]


def crashing_refund(runs):
    def refund(order: int):
        runs.append(order)
        if len(runs) == 1:
            raise Crash

    return refund


@pytest.mark.parametrize("spoil", [lambda path: path.unlink(), lambda path: path.write_text("junk\n")])
async def test_a_running_child_that_is_lost_leaves_its_delegation_unknown(tmp_path, spoil):
    runs = []
    agent = family([[ask()], [ask()]], [[call("refund", order=7)]], [crashing_refund(runs)])
    with pytest.raises(Crash):
        await agent.run("Go", session="s", store=tmp_path)
    spoil(next(tmp_path.glob("helper-*")))
    [pending] = (await agent.session("s", store=tmp_path).resume()).pending
    assert (pending.kind, pending.tool, runs) == ("unknown_outcome", "helper", [7])
    assert "cannot be read" in agent.model.results[0]


@pytest.mark.parametrize("repeat", [call("refund", order=7), ask()], ids=["by the parent", "by another child"])
async def test_a_doubt_in_one_child_holds_a_repeat_anywhere(any_store, repeat):
    runs = []
    agent = family([[ask()], [repeat], "Done."], [[call("refund", order=7)], "Unsure."], [crashing_refund(runs)])
    session = agent.session("s", store=any_store)
    with pytest.raises(Crash):
        await session.run("Go")
    [pending] = (await session.resume()).pending
    assert pending.session_id == id_in(agent.model.results[0]) and "unknown outcome" in agent.model.results[0]
    await session.resolve(pending.id, Happened())
    assert ((await session.resume()).output, runs) == ("Done.", [7])


async def test_children_run_in_parallel_and_parked_ones_take_no_slot(tmp_path):
    running, peak = [], []
    pair = asyncio.Barrier(2)

    @tool(read_only=True)
    async def meet():
        running.append(1)
        await pair.wait()
        peak.append(len(running))
        running.pop()

    replies = [[ask(id=f"c{n}") for n in range(4)], [ask(id="d"), ask(id="e")], "Done."]
    agent = family(replies, [[call("meet")], "Met."], [meet], Limits(children=2))
    await agent.run("Go", store=tmp_path)
    assert (max(peak), len({id_in(result) for result in agent.model.results})) == (2, 6)


async def test_depth_is_bounded(tmp_path):
    agent = Agent(Watched([ask("agent")], "Done."), limits=Limits(depth=2))
    agent.subagents.append(agent)
    await agent.run("Go", store=tmp_path)
    assert len(list(tmp_path.glob("*.jsonl"))) == 3
    assert any("nest any deeper" in str(request[-1]) for request in agent.model.requests)


async def test_a_child_spends_its_parents_tokens(tmp_path):
    agent = family([[ask()], "Never."], [[call("list")]] * 50, [tool(lambda: 1, name="list")], Limits(tokens=25))
    result = await agent.run("Go", store=tmp_path)
    assert (result.status, result.reason, result.usage.total_tokens) == ("stopped", "tokens", 31)


async def test_a_lasting_failure_is_a_result_and_a_passing_one_leaves_the_tree_resumable(tmp_path):
    errors = [ModelError("overloaded", "transient"), ModelError("bad key")]

    def fail(request):
        raise errors.pop(0)

    agent = family([[ask()], "Done."], [fail])
    agent.subagents[0].model.retries = 0
    session = agent.session("s", store=tmp_path)
    with pytest.raises(ModelError, match="overloaded"):
        await session.run("Go")
    assert (await session.resume()).output == "Done." and "bad key" in agent.model.results[0]


async def test_a_childs_approvals_are_decided_on_the_root(any_store):
    paid = []
    pay = tool(lambda n: paid.append(n), name="pay", approval=True)
    agent = family([[ask()], "Done."], [[call("pay", "a", n=1), call("pay", "b", n=2)], "Paid."], [pay])
    session = agent.session("s", store=any_store)
    first, second = (await session.run("Go")).pending
    assert first.session_id.startswith("helper-")
    await session.approve(second.id)
    assert (await session.resume()).pending == [first]
    await session.deny(first.id)
    assert ((await session.resume()).output, paid) == ("Done.", [2])


async def test_a_deploy_that_removes_a_sub_agent_closes_its_turn(tmp_path):
    agent = family([[ask()], "Done."], [[call("refund", order=7)]], [crashing_refund([])])
    with pytest.raises(Crash):
        await agent.run("Go", session="s", store=tmp_path)
    session = Agent(agent.model).session("s", store=tmp_path)
    assert (await session.resume()).output == "Done."
    assert (await session.store.summary(id_in(agent.model.results[0]))).state == "cancelled"


async def test_a_cancelled_child_is_parked_and_end_ends_it(any_store):
    inside = []

    async def hang():
        inside.append(1)
        await asyncio.Event().wait()

    agent = family([[ask()], [call("list_agents")], follow_up(), "Done."], [[call("hang")], "Back."], [hang])
    session = agent.session("s", store=any_store)
    task = asyncio.create_task(session.run("Go"))
    await until(lambda: inside)
    await session.cancel()
    assert (await task).status == "cancelled"
    await session.run("Go on")
    cancelled, listed, continued = agent.model.results
    assert listed.endswith("(cancelled)") and "\nBack.\n" in continued
    await session.end()
    assert (await session.store.summary(id_in(cancelled))).state == "ended"


async def test_a_call_that_runs_again_is_not_repeated_by_the_sibling_that_it_held(tmp_path):
    keys = []

    @tool(if_interrupted="ask")
    def refund(order: int, ctx: ToolContext):
        keys.append(ctx.idempotency_key)
        if len(keys) == 1:
            raise Crash

    replies = [[ask(id="a"), ask(id="b")], "Done."]
    session = family(replies, [[call("refund", order=7)], "Paid."], [refund], Limits(children=1)).session(
        store=tmp_path
    )
    with pytest.raises(Crash):
        await session.run("Go")
    own, held = (await session.resume()).pending
    await session.resolve(own.id, NotHappened())
    await session.resume()
    assert held.held and keys == [keys[0]] * 2


async def test_a_turn_is_listed_as_failed_if_a_waiting_child_could_not_be_written(tmp_path):
    class Failing(Disk):
        has_failed = False

        def append(self, descriptor, data):
            if b"Asked." in data and not self.has_failed:
                self.has_failed = True
                raise JournalWriteError("The disk is gone.")
            return super().append(descriptor, data)

    pay = tool(lambda: "Paid.", name="pay", approval=True, background=True)
    agent, store = family([[ask()]], [[call("pay")], "Asked."], [pay]), FileStore(tmp_path, Failing())
    with pytest.raises(JournalWriteError):
        await agent.run("Go", session="s", store=store)
    summary = await store.summary("s")
    assert (summary.state, summary.runnable) == ("failed", True)
    assert (await agent.session("s", store=store).resume()).status == (await store.summary("s")).state == "waiting"
