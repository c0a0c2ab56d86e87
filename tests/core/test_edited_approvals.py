"""Decisions with a name, and approvals that change a call's arguments."""

from typing import Annotated

import pytest
from pydantic import AfterValidator

from outlast import Agent, NotHappened, NotPending, OutcomeUnknown, Session, ToolContext, UsageError, tool
from outlast.tools import ask_user
from tests.support.agents import Watched, call, events_of


def known(order):
    if order <= 0:
        raise ValueError("There is no such order.")
    return order


def shop(where="call", *later, **options):
    """An agent that asks for a refund of 999, and the ledger of those that were paid."""
    paid = []

    @tool(approval=True, **options)
    def refund(order: Annotated[int, AfterValidator(known)], cents: int, note: str = "none"):
        paid.append((order, cents, note))
        if cents == 13:
            raise OutcomeUnknown
        return "paid"

    @tool(resumable=True)
    async def settle(ctx: ToolContext):
        await ctx.step("refund", refund, order=7, cents=999, note="asked")
        await ctx.sleep("again", 0.001)
        return "settled"

    asks = call("settle") if where == "step" else call("refund", order=7, cents=999, note="asked")
    agent = inner = Agent(Watched([asks], *later, "Done."), name="clerk", tools=[refund, settle])
    if where == "child":
        agent = Agent(Watched([call("clerk", message="Refund")], "Done."), subagents=[inner])
    return agent, inner.model, paid


@pytest.mark.parametrize("where", ["call", "step", "child"])
async def test_an_edit_replaces_all_arguments_and_the_model_is_told(tmp_path, where):
    agent, model, paid = shop(where)
    [pending] = (await agent.run("Go", session="s", store=tmp_path)).pending
    await Session("s", store=tmp_path).approve(pending.id, by="mia", arguments={"order": 7, "cents": 5})
    assert (await agent.session("s", store=tmp_path).resume(wait=True)).output == "Done."
    assert paid == [(7, 5, "none")]
    assert 'refund({"cents":5,"order":7})' in model.results[0]
    assert [event.by for event in await events_of(Session("s", store=tmp_path), "decision")] == ["mia"]


@pytest.mark.parametrize("where", ["call", "step", "child"])
async def test_a_misfit_asks_again_and_the_original_never_runs(tmp_path, where):
    agent, _, paid = shop(where)
    session, ids = agent.session(store=tmp_path), []
    result = await session.run("Go")
    for edit in ({"order": 0, "cents": 5}, None, {"order": -1, "cents": 5}):
        ids.append(result.pending[0].id)
        await session.approve(ids[-1], arguments=edit)
        result = await session.resume()
        assert "order" in result.pending[0].message and not paid
    assert len(set(ids)) == 3
    await session.approve(result.pending[0].id, arguments={"order": 7, "cents": 5})
    await session.resume(wait=True)
    assert paid == [(7, 5, "none")]


@pytest.mark.parametrize("identity", [["order"], None])
async def test_an_edit_is_gated_even_if_the_original_was_freed(tmp_path, identity):
    agent, _, paid = shop("call", [call("refund", order=8, cents=1)], identity=identity)
    session = agent.session(store=tmp_path)
    await session.approve((await session.run("Go")).pending[0].id, arguments={"order": 7, "cents": 13})
    [pending] = (await session.resume()).pending
    first_id = pending.id
    if identity is None:
        with pytest.raises(UsageError, match="takes no arguments"):
            await session.approve(pending.id, arguments={"order": 8, "cents": 2})
        await session.approve(pending.id)
        [pending] = (await session.resume()).pending
    await session.approve(pending.id, arguments={"order": 7, "cents": 2})
    [held] = (await session.resume()).pending
    assert (held.arguments, held.held.arguments) == ({"order": 7, "cents": 13}, {"order": 7, "cents": 2})
    with pytest.raises(NotPending):
        await session.approve(first_id)
    assert len(paid) == 1
    await session.resolve(held.id, NotHappened(), by="mia")
    assert (await session.resume()).output == "Done." and paid[1:] == [(7, 2, "none")]
    assert [event.person for event in await events_of(session, "resolution")] == ["mia"]


async def test_a_rewind_tells_the_model_what_really_ran(tmp_path):
    agent, model, _ = shop("call", "Paid.")
    session = agent.session(store=tmp_path)
    await session.approve((await session.run("Go")).pending[0].id, arguments={"order": 7, "cents": 5})
    await session.resume()
    await session.rewind((await session.checkpoints())[0])
    await session.run("Well?")
    assert '"cents":5' in model.seen and "999" not in model.seen


async def test_every_verb_records_who_used_it(tmp_path):
    asks = [call("pay", id="a"), call("ask_user", id="b", question="Which?")]
    agent = Agent(Watched(asks), tools=[tool(lambda: 1, name="pay", approval=True), ask_user])
    session = agent.session(store=tmp_path)
    approval, question = (await session.run("Go")).pending
    with pytest.raises(UsageError, match="person"):
        await session.deny(approval.id, by="")
    await session.deny(approval.id, "no", by="mia")
    await session.answer(question.id, "That", by="ann")
    await session.cancel(by="bob")
    assert [event.by for event in await events_of(session) if hasattr(event, "by")] == ["mia", "ann", "bob"]


async def test_a_partly_done_call_goes_on_from_its_edited_step(tmp_path):
    paid, ends = [], iter([False, True])

    @tool(approval=True)
    def refund(cents: int):
        paid.append(cents)

    @tool(resumable=True)
    async def settle(ctx: ToolContext):
        await ctx.step("refund", refund, cents=999)
        if not next(ends):
            raise ValueError

    session = Agent(Watched([call("settle")], [call("settle")], "Done."), tools=[settle]).session(store=tmp_path)
    await session.approve((await session.run("Go")).pending[0].id, arguments={"cents": 5})
    await session.approve((await session.resume()).pending[0].id)
    assert (await session.resume()).output == "Done." and paid == [5]


async def test_the_notice_of_a_background_call_tells_of_its_edit(tmp_path):
    agent, model, paid = shop("call", "Waiting.", background=True)
    session = agent.session(store=tmp_path)
    await session.approve((await session.run("Go")).pending[0].id, arguments={"order": 7, "cents": 5})
    assert (await session.resume()).output == "Done."
    assert paid == [(7, 5, "none")] and "A person changed this call" in model.seen


@pytest.mark.parametrize("deploy", ["nothing", "adds", "changes"])
async def test_an_edit_does_not_cover_a_default_that_a_deploy_brings(tmp_path, deploy):
    paid = []

    def nothing(cents: int, speed: int = 1):
        paid.append(cents)

    def adds(cents: int, speed: int = 1, rush: bool = True):
        paid.append(cents)

    def changes(cents: int, speed: int = 2):
        paid.append(cents)

    def session(function):
        refund = tool(function, name="refund", approval=True)
        return Agent(Watched([call("refund", cents=999)], "Done."), tools=[refund]).session("s", store=tmp_path)

    [first] = (await session(nothing).run("Go")).pending
    await session(nothing).approve(first.id, arguments={"cents": 5})
    later = session({"nothing": nothing, "adds": adds, "changes": changes}[deploy])
    result = await later.resume()
    if deploy != "nothing":
        [again] = result.pending
        assert again.id != first.id and again.arguments["cents"] == 5 and not paid
        await later.approve(again.id)
        result = await later.resume()
    assert result.output == "Done." and paid == [5]


async def test_an_edit_does_not_cover_a_default_that_only_an_earlier_request_showed(tmp_path):
    paid = []

    def old(cents: int):
        paid.append(cents)

    def new(cents: int, rush: bool = True):
        paid.append(cents)

    def session(function):
        refund = tool(function, name="refund", approval=True)
        return Agent(Watched([call("refund", cents=999)], "Done."), tools=[refund]).session("s", store=tmp_path)

    [pending] = (await session(old).run("Go")).pending
    for edit, code in [({"cents": 4}, new), (None, old), ({"cents": 5}, new)]:  # As in a rolling deploy.
        await session(old).approve(pending.id, arguments=edit)
        [pending] = (await session(code).resume()).pending
    assert pending.arguments == {"cents": 5, "rush": True} and not paid
