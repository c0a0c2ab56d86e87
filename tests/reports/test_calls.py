"""The history of calls, folded from the journals of real runs."""

from outlast import Agent, Happened, NotHappened, OutcomeUnknown, Session, ToolCall, ToolContext, tool
from outlast.core.state.shared import ROOT_EVENTS
from outlast.reports.calls import CallHistory
from outlast.testing import ScriptedModel


async def folded(session, **options):
    history = CallHistory(**options)
    async for event in session.events():
        history.add(event)
    return history


async def test_a_record_has_what_was_asked_who_approved_it_and_what_ran(tmp_path):
    ran = []

    @tool(approval=True)
    def pay(ctx: ToolContext, amount: int) -> str:
        ran.append((ctx.idempotency_key, {"amount": amount}))
        return "Paid."

    model = ScriptedModel([ToolCall("1", "pay", {"amount": 90}), "Done."])
    session = Agent(model, tools=[pay]).session("s", store=tmp_path)
    [pending] = (await session.run("Go.")).pending
    assert [call.tool for call in (await folded(session, keep_final=False)).open.values()] == ["pay"]
    await session.approve(pending.id, by="maria", arguments={"amount": 9})
    await session.resume()
    history = await folded(session)
    [call] = history.calls.values()
    assert [(call.key, call.arguments)] == ran
    assert [(each.approved, each.by) for each in call.decisions] == [(True, "maria")]
    assert (len(call.attempts), call.result.content, history.open) == (1, "Paid.", {})


@tool
def lose(n: int) -> str:
    raise OutcomeUnknown("the line went dead")


async def test_a_bounded_history_keeps_only_calls_whose_outcome_can_change(tmp_path):
    @tool
    def work() -> str:
        return "Worked."

    calls = [ToolCall(str(n), "lose", {"n": n}) for n in range(3)] + [ToolCall("w", "work", {})]
    session = Agent(ScriptedModel([calls, "Done."]), tools=[lose, work]).session("s", store=tmp_path)
    await session.run("Go.")
    ids = {each.arguments["n"]: each.id for each in await session.pending()}
    await session.resolve(ids[0], Happened("Found."))
    await session.resolve(ids[1], NotHappened())
    kept = (await folded(session, keep_final=False)).calls.values()
    assert [(call.arguments, bool(call.resolution)) for call in kept] == [({"n": 1}, True), ({"n": 2}, False)]
    assert [call.is_final for call in (await folded(session)).calls.values()] == [True, False, False, True]


async def test_the_roots_events_complete_a_sub_agents_records(tmp_path):
    model = ScriptedModel([ToolCall("1", "lose", {"n": 1}), "Unsure."])
    clerk = Agent(model, name="clerk", description="Loses calls.", tools=[lose])
    model = ScriptedModel([ToolCall("1", "clerk", {"message": "Go."}), "Done."])
    session = Agent(model, subagents=[clerk]).session("s", store=tmp_path)
    await session.run("Go.")
    [pending] = await session.pending()
    await session.resolve(pending.id, Happened("Found."), by="maria")
    history = await folded(Session(pending.session_id, store=tmp_path))
    async for event in session.events():
        if isinstance(event, ROOT_EVENTS):
            history.add(event)
    [call] = history.calls.values()
    assert (call.key, call.happened.person) == (pending.idempotency_key, "maria")
