"""The commands that stay with a turn, follow a store, or pass on a context and a webhook."""

import json
import urllib.request

import pytest

from tests.support.command import Outlast, wait_for
from tests.support.hook import Hook

AGENTS = """
import os
from outlast import Agent, Schedule, ToolCall, ToolContext, tool
from outlast.testing import ScriptedModel

@tool(resumable=True)
async def work(ctx: ToolContext) -> str:
    await ctx.sleep("nap", ctx.context.get("nap", 0.3))
    if ctx.context.get("asks"):
        return f"{await ctx.ask('sure', 'Go on?', answer=bool)} {await ctx.ask('count', 'How many?', answer=int)}"
    return f"Worked for {ctx.context.get('user')}."

@tool(identity=["order"], settle=0)
def refund(order: int) -> str:
    if os.environ.get("BANK") == "down":
        raise TimeoutError
    return "Refunded."

def pack(box: str) -> None: ...

@tool(resumable=True)
async def ship(ctx: ToolContext) -> str:
    await ctx.step("pack", pack, box=os.environ["BOX"])
    return str(await ctx.ask("sure", "Send it?", answer=bool))

def calling(tool, **arguments):
    return Agent(ScriptedModel([ToolCall("1", tool.name, arguments), lambda r: r.messages[-1].content]), tools=[tool])

refunds, ships = calling(refund, order=7), calling(ship)
model = ScriptedModel([[ToolCall("1", "work", {})], lambda request: request.messages[-1].content])
agent = Agent(model, tools=[work])
ticking = Agent(model, name="ticking", tools=[work], schedules=[Schedule("tick", "* * * * * *", "Go")])
chatty = Agent(ScriptedModel([[ToolCall("1", "work", {})], "Soon."]), tools=[work], talk_while_waiting=True)
"""
A, ASKS = ("-A", "desk:agent"), ("--context", '{"asks": true}')


@pytest.fixture
def outlast(tmp_path):
    (tmp_path / "desk.py").write_text(AGENTS)
    return Outlast(tmp_path, OUTLAST_WEBHOOK_SECRET=Hook.secret)


def test_run_and_resume_can_stay_through_a_timer(outlast):
    stayed = outlast("run", "Go", *A, "--wait", "--context", '{"user": "ann"}')
    assert stayed.stdout == "Worked for ann.\n" and "Waiting until" in stayed.stderr
    assert "is waiting until" in outlast("run", "Go", "-s", "s", *A, "--context", '{"nap": 1}', code=3).stderr
    assert outlast("resume", "s", *A, "--wait").stdout == "Worked for None.\n"


def test_following_wakes_sleepers_and_fires_schedules_until_it_is_stopped(outlast):
    outlast("run", "Go", "-s", "s", "-A", "desk:ticking", code=3)
    with outlast.started("resume", "--all", "--follow", "--json", "-A", "desk:ticking") as process:
        completed = set()
        while len(completed) < 2:
            if (result := json.loads(process.stdout.readline()))["status"] == "completed":
                completed.add(result["session_id"].partition("@")[0])
        process.terminate()
        assert process.wait(60) == 0
    assert completed == {"s", "cron"}


def test_resuming_all_releases_a_call_whose_earlier_one_did_not_happen(outlast):
    refunds = "-A", "desk:refunds"
    [doubt] = outlast.json("run", "Go", "-s", "first", *refunds, BANK="down")["unknown"]
    assert "The earlier call (unknown, in first" in outlast("run", "Go", "-s", "second", *refunds, code=3).stderr
    outlast("resolve", "first", doubt["id"], "--not-happened")
    assert outlast("resume", "--all", *refunds).stdout == "Refunded.\n"


def test_chat_offers_to_give_up_a_call_that_cannot_go_on(outlast):
    ships = "-s", "s", "-A", "desk:ships"
    [question] = outlast.json("run", "Go", *ships, code=3, BOX="small")["pending"]
    outlast("answer", "s", question["id"], "true")
    done = outlast("chat", *ships, input="n\nNo such box.\n", BOX="large")
    assert "[y] try again" in done.stderr and "A person gave this call up" in done.stdout


def test_chat_stays_through_a_timer_and_asks_questions(outlast):
    done = outlast("chat", *A, *ASKS, input="Go\nmaybe\ny\nmany\n3\n")
    assert done.stdout == "True 3\n" and done.stderr.count("Answer y or n") == done.stderr.count("Answer in JSON") == 2


def test_chat_goes_on_while_a_talking_agent_waits(outlast):
    done = outlast("chat", "-A", "desk:chatty", "--context", '{"nap": 3600}', input="Go\nAny news?\n")
    assert "Soon." in done.stderr and done.stderr.count("Go on talking") == 2


def test_run_prints_a_question_and_tells_the_webhook(outlast):
    with Hook() as hook:
        asked = outlast("run", "Go", *A, *ASKS, "--wait", "--webhook", hook.url, code=3)
    assert "outlast answer" in asked.stderr
    assert [(told["pending"]["message"], told["context"]) for told in hook.received] == [("Go on?", {"asks": True})]


@pytest.mark.slow
def test_one_server_runs_several_agents_and_tells_the_webhook(outlast):
    outlast("run", "Go", "-s", "s", *A, *ASKS, code=3)
    with Hook() as hook:
        options = "-A", "desk:ticking", "--port", "0", "--webhook", hook.url
        with outlast.started("serve", *A, *options, OUTLAST_TOKEN="t") as process:
            url = f"{process.stdout.readline().split()[-1]}sessions?state=completed"
            request = urllib.request.Request(url, headers={"Authorization": "Bearer t"})
            wait_for(lambda: hook.received, process)
            wait_for(lambda: b"cron@ticking" in urllib.request.urlopen(request).read(), process)
    assert hook.received[0]["session_id"] == "s"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("run", "Go", "--context", "{user"), "--context is not JSON"),
        (("run", "Go", "--context", "[]"), "is a JSON object"),
        (("run", "Go", "--webhook", "http://127.0.0.1:9/"), "OUTLAST_WEBHOOK_SECRET"),
        (("resume", "s", "--follow"), "--follow with --all"),
        (("resume", "--all", "--wait"), "--wait goes with one session"),
    ],
)
def test_bad_options(outlast, arguments, words):
    assert words in outlast(*arguments, *A, code=2, OUTLAST_WEBHOOK_SECRET="").stderr
