import asyncio
import os
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing

import pytest

from outlast import (
    Agent,
    Happened,
    ModelError,
    NotHappened,
    OutcomeUnknown,
    SessionNotFound,
    ToolContext,
    UsageError,
    tool,
)
from outlast.core.calls import actions
from outlast.messages import text_of
from outlast.runtime.sessions import processes
from outlast.testing import CrashTestFailed, ScriptedModel, ToolCall, crash_test, crash_test_async, replay
from tests.support import forks
from tests.support.agents import call, events_of

BEFORE, AFTER = "before the effect of refund#1", "after the effect of refund#1"


def refund(order: str, ctx: ToolContext) -> str:
    ctx.deps.append((order, ctx.idempotency_key))
    return "refunded"


def honest(ctx, arguments):
    return Happened("refunded") if any(key == ctx.idempotency_key for _, key in ctx.deps) else NotHappened()


def support(function=refund, **options):
    model = ScriptedModel([call("refund", order="7"), "Done."])
    return Agent(model, tools=[tool(function, name="refund", **options)])


def one_refund(trial):
    assert [order for order, _ in trial.deps] == ["7"]
    assert trial.result.output == "Done."


def failure_of(agent, **options):
    with pytest.raises(CrashTestFailed) as caught:
        crash_test(agent, "Refund order 7", setup=list, **options)
    return caught.value


def boundaries(trials):
    return [trial.boundary for trial in trials]


@pytest.mark.parametrize("options", [{"verify": honest}, {"if_interrupted": "ask", "approval": True}])
def test_a_correct_agent_passes_and_is_left_as_it_was(options):
    agent = support(**options)
    parts = [agent, agent.tools[0], agent.tools[0].parameters]
    before = [dict(vars(part)) for part in parts]
    names = boundaries(crash_test(agent, "Refund order 7", setup=list, check=one_refund))
    assert {BEFORE, AFTER, "before session_start", "after reply 2", "after in_flight_end"} <= set(names)
    assert len(set(names)) == len(names)
    assert [vars(part) for part in parts] == before
    assert not processes.current.running


def test_a_retry_that_honours_its_key_passes_with_a_database_for_a_ledger(tmp_path):
    def sql(*statement):
        with closing(sqlite3.connect(tmp_path / "ledger.db")) as database, database:
            return database.execute(*statement).fetchall()

    def keyed(order: str, ctx: ToolContext):
        sql("insert or ignore into refunds values (?)", [ctx.idempotency_key])

    sql("create table refunds (key primary key)")
    trials = crash_test(
        support(keyed, if_interrupted="retry"),
        "Refund order 7",
        setup=lambda: sql("delete from refunds"),
        check=lambda _: len(sql("select * from refunds")) == 1,
    )
    assert any("> refund#1 runs AGAIN" in trial.timeline for trial in trials)


def test_a_wrong_retry_is_caught_and_can_be_rerun_alone():
    agent = support(if_interrupted="retry")
    failure = failure_of(agent, check=one_refund)
    assert boundaries(failure.failures) == [AFTER, "before call_result of refund#1"]
    for expected in (f"only={AFTER!r}", "refund#1 ran twice", f"*** CRASH {AFTER} ***", "user: User Refund order 7"):
        assert expected in str(failure)
    assert boundaries(failure_of(agent, check=one_refund, only=AFTER).failures) == [AFTER]


@pytest.mark.parametrize(("lie", "boundary"), [(Happened("ok"), BEFORE), (NotHappened(), AFTER)])
def test_a_verify_that_lies_is_caught_with_no_check(lie, boundary):
    async def verify(ctx, arguments):
        return lie

    failure = failure_of(support(verify=verify))
    assert boundary in boundaries(failure.failures)
    assert f"verify lied: it said {type(lie).__name__} of refund#1" in str(failure)
    assert crash_test(support(verify=verify), "Go", setup=list, only=boundary, judge_verify=False)


@pytest.mark.parametrize(
    ("verify", "how"), [(lambda ctx: None, "raised TypeError"), (lambda ctx, arguments: True, "returned True")]
)
def test_a_verify_that_cannot_work_is_caught(verify, how):
    assert f"The verify of refund {how}" in str(failure_of(support(verify=verify), only=AFTER))
    assert crash_test(support(verify=verify), "Go", setup=list, only=AFTER, judge_verify=False)


def test_the_default_policy_is_at_most_once():
    assert "never ran" in str(failure_of(support(), check=one_refund, only=BEFORE))
    trials = crash_test(support(), "Go", setup=list, check=lambda t: len(t.deps) in ((0, 1) if t.unknown else (1,)))
    assert [t.boundary for t in trials if not t.deps] == ["after call_started of refund#1", BEFORE]


def test_a_repeat_by_the_model_is_held_and_answered_truthfully():
    def again_if_unknown(request):
        return call("refund", order="7") if "unknown" in text_of(request.messages[-1].content) else "Done."

    agent = Agent(ScriptedModel([call("refund", order="7"), again_if_unknown, "Done."]), tools=[refund])
    assert crash_test(agent, "Refund order 7", setup=list, check=one_refund)


def test_answers_can_be_replaced():
    agent = support(approval=True)
    [denied] = crash_test(agent, "Go", setup=list, answer=lambda *_: False, only="after decision of refund#1")
    assert (denied.deps, denied.result.status) == ([], "completed")
    [left] = crash_test(agent, "Go", setup=list, answer=lambda *_: None, only="after reply")
    assert left.result.status == "waiting"
    careless = failure_of(support(if_interrupted="ask"), check=one_refund, answer=lambda *_: NotHappened(), only=AFTER)
    assert "ran twice" in str(careless)


def test_an_outcome_that_the_kit_cannot_know_asks_for_an_answer():
    def silent(order: str):
        raise OutcomeUnknown("no reply")

    assert "pass `answer`" in str(failure_of(support(silent, if_interrupted="ask")))


@pytest.mark.slow
async def test_parallel_calls_and_children_keep_their_names_and_no_tool_is_cut_short():
    pause = iter(range(10**6))

    @tool(name="refund", verify=honest, identity=["order"])
    async def slow(order: str, ctx: ToolContext):
        await asyncio.sleep(next(pause) % 3 / 200)  # Another order of events in each run.
        return refund(order, ctx)

    @tool(if_interrupted="ask")
    def threaded(order: str, ctx: ToolContext):
        time.sleep(next(pause) % 3 / 200)
        return refund(order, ctx)

    script = [lambda request: call("refund", order=request.messages[0].content), "ok"]
    clerk = Agent(ScriptedModel(script), name="clerk", tools=[slow])
    calls = [call("clerk", "a", message="A"), call("clerk", "b", message="B"), call("threaded", "c", order="root")]
    agent = Agent(ScriptedModel([calls, "Done."]), tools=[threaded], subagents=[clerk])

    async def check(trial):
        assert sorted(order for order, _ in trial.deps) == ["A", "B", "root"]

    names = boundaries(await crash_test_async(agent, "Go", setup=list, check=check))
    assert {"after the effect of clerk#2/refund#1", "before reply 2 of clerk#1"} <= set(names)


def test_a_dead_process_starts_nothing_and_the_next_has_none_of_its_memory():
    log = []

    def build():
        life, both = sum(entry == "built" for entry in log), threading.Barrier(2)
        log.append("built")

        @tool(verify=lambda ctx, arguments: Happened())
        def work(n: int):
            both.wait(30)
            time.sleep((n - 1) / 10)  # The second is still at work when the first reaches the boundary.
            log.append(f"work {life}")

        def last(_):
            log.append(f"model {life}")
            return "Done."

        return Agent(ScriptedModel([[call("work", n=1), call("work", n=2)], last]), tools=[work])

    [trial] = crash_test(build, "Go", only="after the effect of work#1")
    assert log == ["built", "work 0", "work 0", "built", "model 1"]
    assert any("Resolved by verify" in line for line in trial.timeline)


def test_a_runtime_that_repeats_blindly_is_caught(monkeypatch):
    monkeypatch.setattr(actions, "after_interruption", lambda *_: None)
    assert "No blind repeat: refund#1" in str(failure_of(support(), only=AFTER))


def test_mistakes_are_named():
    assert "The run with no crash" in str(failure_of(support(), check=lambda _: pytest.fail("\x1b[2J")))
    assert "\x1b" not in str(failure_of(support(), check=lambda _: pytest.fail("\x1b[2J")))
    assert "has had them all" in str(failure_of(Agent(ScriptedModel([]))))
    first = iter([call("refund", order="7")])
    fickle = Agent(ScriptedModel([lambda _: next(first, "Done."), "Done."]), tools=[refund])
    assert "never reached" in str(failure_of(fickle))
    with pytest.raises(UsageError, match=AFTER):
        crash_test(support(), "Go", setup=list, only="nowhere")
    with pytest.raises(UsageError, match="no option 'chek'"):
        crash_test(support(), "Go", chek=one_refund)


async def test_the_sync_form_says_what_to_use_in_a_loop():
    with pytest.raises(UsageError, match="crash_test_async"):
        crash_test(support(), "Go")


async def test_a_recording_replays_children_follow_ups_and_broken_calls(tmp_path):
    def follow_up(request):
        agent_id = text_of(request.messages[-1].content).split()[1]
        return [call("clerk", "f", message="More", agent_id=agent_id), ToolCall("x", "wipe", '{"cut')]

    def team(boss, clerk):
        def wipe(ctx: ToolContext):
            ctx.deps.append(("wiped", ""))

        child = Agent(ScriptedModel(clerk), name="clerk", tools=[tool(refund, verify=honest, identity=["order"])])
        return Agent(ScriptedModel(boss), tools=[wipe], subagents=[child])

    live = team(
        [[call("clerk", "a", message="7"), call("clerk", "b", message="8")], follow_up, "Done."],
        [lambda request: call("refund", order=request.messages[0].content), "ok", call("refund", order="9"), "ok"],
    )
    await live.run("Go", session="real", store=tmp_path, deps=[])
    mute = team([], [])
    replayed = replay(mute, tmp_path / "real.jsonl")
    [trial] = await crash_test_async(replayed, "Go", setup=list, only="after the effect of clerk#2/refund#2")
    assert sorted(order for order, _ in trial.deps) == ["7", "8", "9"]
    with pytest.raises(ModelError):
        await mute.run("Go", store=tmp_path)

    clerk = Agent(ScriptedModel.from_journal("real", store=tmp_path, agent="clerk"), tools=[refund])
    await clerk.run("8", session="alone", store=tmp_path, deps=[])
    assert (await events_of(clerk.session("alone", store=tmp_path), "reply"))[0].parts[0].arguments == {"order": "8"}
    with pytest.raises(SessionNotFound):
        ScriptedModel.from_journal("nothing", store=tmp_path)


SHOP = """
from pathlib import Path
from outlast import Agent, tool
from outlast.testing import ScriptedModel, ToolCall

def refund():
    with open("ledger", "a") as ledger:
        ledger.write("refund\\n")

script = ScriptedModel([ToolCall("c", "refund", {}), "Done."])
good = Agent(script, tools=[tool(refund, if_interrupted="ask")])
bad = Agent(ScriptedModel([]), tools=[tool(refund, if_interrupted="retry")])

def fresh():
    Path("ledger").write_text("")

def once(trial):
    assert Path("ledger").read_text() == "refund\\n"
"""


def test_the_command(tmp_path):
    def python(*arguments):
        environment = os.environ | {"OUTLAST_STORE": str(tmp_path / "store"), "COLUMNS": "200"}
        return forks.run([sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True)

    def outlast(*arguments):
        return python("-c", "from outlast.cli import main; main()", "crash-test", *arguments)

    (tmp_path / "shop.py").write_text(SHOP + "def loud():\n    print('\\x1b[2J')\n    return fresh()\n")
    python("-c", "import shop; shop.good.run_sync('Go', session='real')")
    judged = ["Go", "--setup", "shop:loud", "--check", "shop:once"]
    good, bad = outlast("-A", "shop:good", *judged), outlast("-A", "shop:bad", "--replay", "real", *judged)
    assert (good.returncode, good.stdout.startswith("Survived all")) == (0, True), good.stderr
    assert good.stderr.startswith("\\u001b[2J")
    assert bad.returncode == 1
    assert "--only 'after the effect of refund#1'" in bad.stderr
    assert "tools really run" in outlast("--help").stdout


@pytest.mark.parametrize("name", ["needs_deps", "misspelt"])
def test_a_turn_whose_calls_all_fail_proves_nothing(name):
    def needs_deps(ctx: ToolContext):
        ctx.deps.append(1)

    agent = Agent(ScriptedModel([ToolCall("1", name, {}), "Done."]), tools=[needs_deps])
    with pytest.raises(CrashTestFailed, match="Every tool call failed"):
        crash_test(agent, "Go")
    with pytest.raises(UsageError, match="Your setup raised ZeroDivisionError"):
        crash_test(agent, "Go", setup=lambda: 1 / 0)


def test_importing_the_kit_stays_light():
    code = (
        "import sys, outlast.testing; print({'anthropic', 'openai', 'pydantic', 'pytest', 'rich'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
