"""What a release promises: its names keep working, and its journals keep opening."""

import importlib
import shutil
from pathlib import Path

import pytest

from outlast import Agent, Happened, Session, ToolContext, tool
from tests.support.agents import Watched, events_of

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
PUBLIC = {
    "outlast": """Agent Attachment HandleError Happened JournalDamaged JournalWriteError Limits MissingExtra Model
        ModelError NotHappened NotPending OutcomeUnknown OutlastError Pending ReconciliationEvent RecoveryPlan
        RequestConflict Result Session SessionBusy SessionEnded SessionExists SessionNotFound SessionRecovery
        StaleSession Store StoreError SyntheticToolResult Tool ToolCall ToolContext ToolResult Usage UsageError
        WriterDisplaced build_synthetic_result detect_unresolved_tool_calls events handles tool
        Callback JournalTooNew Prices Runner Schedule StepFailed WaitExpired complete
        CallRefused Guard Held current_key
        Cap Effect effects HookFailed Hooks Notification Refuse Replace ToolError Wait Webhook sessions""",
    "outlast.fleet": "Fleet GivenUp",
    "outlast.history": "Change Format Problem Repaired check repair",
    "outlast.integrations.langchain": "GuardMiddleware",
    "outlast.integrations.openai_agents": "guard_agent",
    "outlast.integrations.pydantic_ai": "GuardCapability",
    "outlast.journal": """FileStore Log SessionState Store StoreLike Summary Writer open_store
        Page ProcessState SessionQuery""",
    "outlast.mcp": "ErrorResult MCPServer NotSent load_servers",
    "outlast.models": """AnthropicModel Model OpenAIChatModel OpenAIResponsesModel Request ToolSpec
        BilledError GoogleModel Prices RequestTooLarge SizeLimits""",
    "outlast.otel": "configure",
    "outlast.server": "App Caller create_app",
    "outlast.testing": "Clock CrashTestFailed ScriptedModel ToolCall Trial crash_test crash_test_async replay",
    "outlast.tools": "Restored Workspace ask_user sleep",
}


@pytest.mark.parametrize("module", PUBLIC)
def test_the_public_names(module):
    imported = importlib.import_module(module)
    assert sorted(imported.__all__) == sorted(PUBLIC[module].split())
    assert all(hasattr(imported, name) for name in imported.__all__)


@pytest.fixture
def store(tmp_path):
    return Path(shutil.copytree(FORMAT_1, tmp_path / "store"))


async def test_format_1_opens_whole(store):
    kinds = set()
    for path in store.glob("*.jsonl"):
        found = await events_of(Session(path.stem, store=store))
        assert len(found) == len(path.read_bytes().splitlines())
        kinds |= {event.type for event in found}
    assert len(kinds) == 29
    summaries = await Session("waiting", store=store).store.summaries()
    assert {summary.id: summary.state for summary in summaries} == {
        "crashed": "crashed", "edited": "ended", "fork": "idle", "imported": "suspended", "waiting": "waiting",
    }  # fmt: skip
    assert [len(await Session(summary.id, store=store).pending()) for summary in summaries] == [1, 0, 1, 1, 1]


async def test_format_1_sessions_go_on_with_the_keys_that_they_had(store):
    keys = []

    @tool(if_interrupted="retry")
    def refund(order: int, ctx: ToolContext):
        keys.append(f"{ctx.session_id} {ctx.idempotency_key}")

    agent = Agent(
        Watched(*["Done."] * 9),
        tools=[refund],
        subagents=[Agent(Watched(*["Paid."] * 9), name="clerk", tools=[refund])],
    )
    assert (await agent.session("crashed", store=store).resume()).output == "Done."
    assert "Sent before the crash" in agent.model.seen

    waiting = agent.session("waiting", store=store)
    await waiting.approve((await waiting.pending())[0].id)
    assert (await waiting.resume()).output == "Done."
    assert keys == (store / "keys.txt").read_text().splitlines()

    fork = agent.session("fork", store=store)
    await fork.resolve((await fork.pending())[0].id, Happened("found"))
    assert (await fork.run("Well?")).output == "Done." and "found" in agent.model.seen
