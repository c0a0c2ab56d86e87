"""`outlast show` on a long session."""

from outlast import Agent, ToolCall, tool
from outlast.testing import ScriptedModel
from tests.support.command import Outlast


@tool(approval=True)
async def pay() -> str:
    return "paid"


async def test_show_leaves_out_old_events_but_no_sub_agent_that_is_at_work(tmp_path):
    clerk = Agent(ScriptedModel([ToolCall("1", "pay", {})]), name="clerk", tools=[pay])
    agent = Agent(ScriptedModel([ToolCall("1", "clerk", {"message": "Pay."})]), subagents=[clerk])
    session, outlast = agent.session("s", store=tmp_path / ".outlast"), Outlast(tmp_path)
    [pending] = (await session.run("The first prompt.")).pending
    for number in range(170):
        await session.signal(f"bell-{number}")
    shown = outlast("show", "s").stdout
    assert "earlier events left out" in shown and "The first prompt." not in shown and "bell-169" in shown
    assert f"{pending.session_id}: waiting" in shown and pending.id in shown
    whole = outlast("show", "s", "--full").stdout
    assert "The first prompt." in whole and "left out" not in whole
    assert "The first prompt." in outlast("show", "s", "--json").stdout
