"""A misspelt name would leave its tool without its options, such as its approval."""

import agents
import pytest

from outlast import Guard, Held, UsageError, tool
from outlast.integrations.openai_agents import guard_agent
from tests.integrations.apps import APPS, replies
from tests.integrations.test_every_host import HOSTS, A

APPROVAL = {"approval": True}


@pytest.mark.parametrize("entry", ["refnud", "REFUND", "refunds"])
async def test_a_bare_guard_refuses_a_near_miss_every_time(tmp_path, ledger, entry):
    guard, refund = Guard(tmp_path, tools={entry: APPROVAL}), tool(lambda: ledger.append(1), name="refund")
    for _ in range(2):
        with pytest.raises(UsageError, match=f"options for '{entry}', but none for 'refund'"):
            await guard.call(refund, scope="s")
    assert ledger == []


async def test_an_empty_entry_tells_two_similar_tools_apart(tmp_path):
    guard = Guard(tmp_path, tools={"set_order": APPROVAL, "get_order": {}})
    for name in ("get_order", "search"):
        assert await guard.call(tool(lambda: "Done.", name=name), scope="s") == "Done."
    with pytest.raises(Held):
        await guard.call(tool(lambda: "Done.", name="set_order"), scope="s")


@pytest.mark.parametrize("host", HOSTS)
def test_a_plug_in_refuses_a_name_that_its_host_lacks(tmp_path, host, charge, ledger):
    app = APPS[host](tmp_path, replies([A]), [charge], options={"take_payment": APPROVAL})
    if host.startswith("graph"):  # Its ToolNode makes a message of every error.
        assert app.send("Go.") and "names 'take_payment'" in app.results[0]
    else:
        with pytest.raises(UsageError, match="names 'take_payment', but the tools are: charge"):
            app.send("Go.")
    assert ledger == []


@pytest.mark.parametrize("host", HOSTS)
def test_a_plug_in_lets_similar_tools_be(tmp_path, host, charge, ledger):
    tools = [charge, tool(lambda: "None.", name="charges", description="List them.")]
    assert APPS[host](tmp_path, replies([A]), tools, options={"charges": APPROVAL}).send("Go.") == "Done."
    assert ledger == ["A"]


def test_a_name_may_belong_to_an_agent_that_is_handed_off_to(tmp_path, charge, ledger):
    app = APPS["openai-agents"](tmp_path, replies([A]), [charge], guarded=False)
    app.agent.handoffs = [agents.Agent("refunder", tools=[tool(lambda: "Done.", name="refund")])]
    guard_agent(app.agent, app.guard, {"refund": APPROVAL})
    assert app.send("Go.") == "Done." and ledger == ["A"]
