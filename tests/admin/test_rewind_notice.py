"""Content that is withheld stays out of the notice of a rewind or a fork."""

import pytest

from outlast import Agent, ToolCall, ToolContext, tool
from outlast import events as ev
from outlast.testing import ScriptedModel


@tool
def mail(body: str) -> str:
    return f"Sent {body}."


inner_calls = pytest.mark.parametrize(
    ("kind", "told"),
    [
        (None, 'mail({"body":"SECRET"}) returned: Sent SECRET.'),
        (ev.Replied, "mail(withheld) returned: (withheld)"),
        (ev.CallResult, 'mail({"body":"SECRET"}) returned: (withheld)'),  # The model still learns what not to repeat.
    ],
)


async def withhold(session, kind, holding="SECRET"):
    found = [event async for event in session.events() if isinstance(event, kind) and holding in repr(event)]
    assert found
    for event in found:
        await session.withhold(event.seq)


async def notices(session):
    """Those of a fork and of a rewind, both to the first checkpoint."""
    [first, *_] = await session.checkpoints()
    fork = await session.fork(first, "fork")
    await session.rewind(first)
    [forked] = [event.text async for event in fork.events() if isinstance(event, ev.Notice)]
    [rewound] = [event.notice async for event in session.events() if isinstance(event, ev.Rewound)]
    return f"{forked}\n{rewound}"


async def test_edited_arguments_are_withheld_with_their_reply(tmp_path):
    model = ScriptedModel([ToolCall("1", "mail", {"body": "SECRET"}), "Done."])
    session = Agent(model, tools=[tool(approval=True)(mail.function)]).session("s", store=tmp_path)
    [pending] = (await session.run("Go.")).pending
    await session.approve(pending.id, arguments={"body": "SECRET, edited"})
    await session.resume()
    await withhold(session, ev.Replied)
    await withhold(session, ev.CallResult)
    told = await notices(session)
    assert "mail(withheld) returned: (withheld)" in told and "SECRET" not in told


@inner_calls
async def test_steps_are_withheld_with_their_call(tmp_path, kind, told):
    @tool(resumable=True)
    async def campaign(ctx: ToolContext, body: str) -> str:
        return await ctx.step(f"mail {body}", mail, body=body)

    model = ScriptedModel([ToolCall("1", "campaign", {"body": "SECRET"}), "Done."])
    session = Agent(model, tools=[campaign]).session("s", store=tmp_path)
    await session.run("Go.")
    if kind:
        await withhold(session, kind, holding="'campaign'")
    steps = [line for line in (await notices(session)).splitlines() if line.startswith("- the step")]
    named = "- the step " if kind is ev.Replied else "- the step 'mail SECRET', "
    assert steps == [named + told] * 2


@inner_calls
async def test_a_sub_agents_calls_are_withheld_with_its_delegation(tmp_path, kind, told):
    model = ScriptedModel([ToolCall("1", "mail", {"body": "SECRET"}), "Sent SECRET."])
    clerk = Agent(model, name="clerk", description="Sends mail.", tools=[mail])
    model = ScriptedModel([ToolCall("1", "clerk", {"message": "Send SECRET."}), "Done."])
    session = Agent(model, subagents=[clerk]).session("s", store=tmp_path)
    await session.run("Go.")
    if kind:
        await withhold(session, kind)
    calls = [line for line in (await notices(session)).splitlines() if line.startswith("- mail")]
    assert calls == [f"- {told}"] * 2


async def test_a_background_result_is_withheld_with_the_notice_that_gave_it(tmp_path):
    @tool(resumable=True, background=True)
    async def fetch(ctx: ToolContext) -> str:
        await ctx.wait("ready")
        return "SECRET"

    model = ScriptedModel([ToolCall("1", "fetch", {}), "Started.", "Done."])
    session = Agent(model, tools=[fetch]).session("s", store=tmp_path)
    await session.run("Go.")
    await session.signal("ready")
    assert (await session.resume()).status == "completed"
    await withhold(session, ev.Notice)
    told = await notices(session)
    assert "fetch({}) returned: (withheld)" in told and "SECRET" not in told
