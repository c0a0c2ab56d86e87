"""A session's context, its creator, and the deps that are made from them."""

import pytest

from outlast import Agent, Session, SessionExists, SessionNotFound, ToolContext, UsageError, tool
from outlast.errors import HookFailed
from tests.support.agents import Crash, Watched, call, events_of

ANN = {"user": "ann-4711", "plan": "pro"}


async def test_a_turn_resumed_elsewhere_has_the_context_and_deps_and_stores_no_credential(tmp_path):
    seen = []

    @tool(if_interrupted="retry")
    def look(ctx: ToolContext):
        seen.append((dict(ctx.context), ctx.deps, ctx.tool))
        ctx.context["plan"] = "changed"
        if ctx.attempt == 1:
            raise Crash

    async def credentials(context):
        return f"secret-of-{context['user']}"

    clerk = Agent(Watched([call("look")], "Looked."), name="clerk", tools=[look])
    agent = Agent(Watched([call("clerk", message="Look")], "Done."), subagents=[clerk], deps_from=credentials)
    with pytest.raises(Crash):
        await agent.run("Go", session="s", store=tmp_path, context=ANN)
    assert (await agent.session("s", store=tmp_path, deps="shared").resume()).output == "Done."
    assert seen == [(ANN, "secret-of-ann-4711", "look")] * 2
    assert "ann-4711" not in agent.model.seen + clerk.model.seen
    assert not any(b"secret-of" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


async def test_another_context_is_refused_until_it_is_set_between_turns(tmp_path):
    agent = Agent(Watched([call("pay")], "Hi."), tools=[tool(lambda: 1, name="pay", approval=True)])
    session = agent.session("s", store=tmp_path, context=ANN)
    await session.run("Go")
    for attempt in (Session.run, Session.send):
        with pytest.raises(UsageError, match="another context"):
            await attempt(agent.session("s", store=tmp_path, context={}), "Mine")
    with pytest.raises(UsageError, match="open turn"):
        await session.set_context({"user": "bob"})
    await session.cancel()
    await session.set_context({"user": "bob"})
    assert (await session.run("Again")).output == "Hi."
    assert await Session("s", store=tmp_path).context() == {"user": "bob"}


async def test_neither_a_rewind_nor_a_fork_brings_an_old_context_back(tmp_path):
    session = Agent(Watched(*"abcd")).session("s", store=tmp_path, context={"plan": 1}, created_by="ann")
    for plan in (2, 3):
        await session.run(f"Before {plan}")
        await session.set_context({"plan": plan})
    for at in await session.checkpoints():
        await session.fork(at, f"fork{at}")
        assert await Session(f"fork{at}", store=tmp_path, created_by="ann").context() == {"plan": 3}
    await session.rewind((await session.checkpoints())[0])
    await session.compact(summarize=False)
    assert await Session("s", store=tmp_path).context() == {"plan": 3}


async def test_a_session_is_invisible_under_another_creators_name(tmp_path):
    agent = Agent(Watched("Hi."))
    await agent.session("s", store=tmp_path, context=ANN, created_by="ann").send("Hello")
    other = agent.session("s", store=tmp_path, context={"user": "bob"}, created_by="bob")
    for use in (other.pending, other.resume, other.cancel, other.context, other.checkpoints, other.end):
        with pytest.raises(SessionNotFound):
            await use()
    for use in (other.run, other.send):
        with pytest.raises(SessionExists):
            await use("Mine")
    assert len(await events_of(Session("s", store=tmp_path, created_by="ann"), "message")) == 1


@pytest.mark.parametrize("context", ["ann", [1], {"a": object()}, {"a": float("nan")}, {"a": "x" * 20_000}])
def test_a_context_that_cannot_be_recorded_is_refused(tmp_path, context):
    with pytest.raises(UsageError, match="context"):
        Session("s", store=tmp_path, context=context)


async def test_a_list_shows_the_creator_even_beside_the_largest_context(tmp_path):
    session = Agent(Watched("Hi.")).session("s", store=tmp_path, context={"a": "x" * 16_000}, created_by="ann")
    await session.run("Go")
    assert [(each.state, each.created_by) for each in await session.store.summaries()] == [("completed", "ann")]


async def test_a_failing_deps_from_leaves_the_turn_resumable(tmp_path):
    vault = {}
    session = Agent(Watched("Hi."), deps_from=lambda context: vault[context["user"]]).session(
        store=tmp_path, context=ANN
    )
    with pytest.raises(HookFailed, match="KeyError"):
        await session.run("Go")
    vault[ANN["user"]] = "key"
    assert (await session.resume()).output == "Hi."
