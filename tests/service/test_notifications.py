"""Notifications: at least once, with a stable id, and never in a turn's way."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import standardwebhooks

from outlast import Agent, ModelError, OutcomeUnknown, Runner, Session, ToolContext, UsageError, Webhook, tool
from outlast.service import notifications, notifier
from tests.support.agents import Watched, call, events_of, until
from tests.support.stores import eventually

SECRET = "whsec_" + "c2VjcmV0" * 4
pay = tool(lambda: "paid", name="pay", approval=True)


def waiting_agent(on_waiting=None):
    return Agent(Watched([call("pay")], "Done."), tools=[pay], on_waiting=on_waiting)


@pytest.fixture
def receiver():
    """A server that verifies each request, and answers with the statuses in `failures` first."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            server.got.append((self.headers["webhook-id"], standardwebhooks.Webhook(SECRET).verify(body, self.headers)))
            self.send_response(server.failures.pop(0) if server.failures else 204)
            self.end_headers()

        def log_message(self, *_): ...

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.got, server.failures, server.url = [], [], f"http://127.0.0.1:{server.server_port}/hook"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


async def test_each_kind_of_pending_is_reported_once_also_from_a_sub_agent_and_with_tokens_masked(tmp_path):
    got, tokens = [], []

    @tool
    def charge():
        raise OutcomeUnknown

    @tool(resumable=True)
    async def ship(ctx: ToolContext):
        tokens.append(token := (await ctx.callback("pickup")).token)
        book = tool(lambda notify: 1, name="book", approval=True)
        await asyncio.gather(ctx.step("book", book, notify=token), ctx.ask("sure", f"Call {token}?"))

    clerk = Agent(Watched([call("ship")]), name="clerk", tools=[ship])
    model = Watched([call("charge")], [call("clerk", message="Ship")])
    agent = Agent(model, tools=[charge], subagents=[clerk], on_waiting=got.append)
    session = agent.session("s", store=tmp_path, context={"user": "ann"})
    await session.run("Go")
    await session.resume()
    assert await notifications.deliver(session.store, "s", [got.append])
    assert sorted(each.pending.id for each in got) == sorted(each.id for each in await session.pending())
    assert sorted(each.pending.kind for each in got) == ["approval", "question", "unknown_outcome"]
    assert {(each.session_id, each.context["user"]) for each in got} == {("s", "ann")}
    assert tokens[0][-32:] not in repr(got) and repr(got).count("[masked]") == 2


async def test_a_webhook_is_signed_and_repeated_under_one_id_until_it_is_taken(tmp_path, receiver):
    receiver.failures += [500, 302]
    webhook = Webhook(receiver.url, SECRET)
    session = waiting_agent().session("s", store=tmp_path)
    [pending] = (await session.run("Go")).pending
    [summary] = await session.store.summaries(unsettled=True)
    assert summary.undecided and not summary.runnable
    assert [await notifications.deliver(session.store, "s", [webhook]) for _ in range(4)] == [False, False, True, True]
    assert len(receiver.got) == 3 and len({id for id, _ in receiver.got}) == 1
    id, body = receiver.got[-1]
    assert (body["type"], body["data"]["id"], body["data"]["pending"]["id"]) == ("outlast.pending", id, pending.id)
    assert len(await events_of(session, "reply")) == 1 and (await session.store.summary("s")).state == "waiting"


async def test_a_receiver_that_hangs_holds_up_no_turn_and_no_other_receiver(tmp_path, monkeypatch):
    monkeypatch.setattr(notifications, "PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(notifications, "RECEIVER_SECONDS", 600)
    release, hung, got = asyncio.Event(), [], []

    async def hang(notification):
        hung.append(notification)
        await release.wait()

    session = waiting_agent(hang).session("s", store=tmp_path)
    [pending] = (await session.run("Go")).pending
    both = asyncio.create_task(notifications.deliver(session.store, "s", [hang, got.append]))
    await until(lambda: hung and got)
    assert await notifications.deliver(session.store, "s", [None, got.append])  # It waits until the first is recorded.
    await session.approve(pending.id)
    assert (await session.resume()).output == "Done."
    release.set()
    assert await both and hung == got


async def test_an_approval_is_reported_while_another_call_still_runs(tmp_path):
    reported = asyncio.Event()

    async def slow():
        await reported.wait()

    async def approve(notification):
        await Session(notification.session_id, store=tmp_path).approve(notification.pending.id)
        reported.set()

    agent = Agent(Watched([call("pay", id="a"), call("slow", id="b")], "Done."), tools=[pay, slow], on_waiting=approve)
    session = agent.session(store=tmp_path)
    await session.run("Go")
    assert (await session.resume()).output == "Done."


async def test_a_hold_by_another_session_is_reported_while_another_call_still_runs(tmp_path):
    got, release = [], asyncio.Event()
    tools = [tool(lambda order: "refunded", name="refund", identity=["order"]), tool(release.wait, name="slow")]
    await Agent(Watched([call("refund", order=7)], "Done."), tools=tools).run("Go", store=tmp_path)
    model = Watched([call("refund", id="a", order=7), call("slow", id="b")])
    running = asyncio.create_task(Agent(model, tools=tools, on_waiting=got.append).run("Go", store=tmp_path))
    try:
        await until(lambda: got)
    finally:
        release.set()
    assert (await running).status == "waiting" and [each.pending.kind for each in got] == ["repeat"]


async def test_a_turn_given_up_is_reported_once_and_stays_resumable(tmp_path):
    got, session = [], Agent(Watched()).session("s", store=tmp_path)
    with pytest.raises(ModelError):
        await session.run("Go")
    for _ in range(2):
        await notifications.give_up(session.store, "s", "the provider is down")
        assert await notifications.deliver(session.store, "s", [got.append])
    assert [(each.kind, each.reason) for each in got] == [("given_up", "the provider is down")]
    assert (await session.store.summary("s")).state == "failed"
    assert (await Agent(Watched("Back.")).session("s", store=tmp_path).resume()).output == "Back."


def test_a_script_that_is_killed_in_its_receiver_reports_again_under_the_same_id(tmp_path):
    script = """
import os, sys
from outlast import Agent, ToolCall, tool
from outlast.testing import ScriptedModel

def tell(notification):
    print(notification.id, flush=True)
    if sys.argv[2] == "die":
        os.kill(os.getpid(), 9)

pay = tool(lambda: 1, name="pay", approval=True)
agent = Agent(ScriptedModel([[ToolCall("c", "pay", {})]]), tools=[pay], on_waiting=tell)
for _ in range(2):
    agent.run_sync("Go", session="s", store=sys.argv[1])
"""
    killed, again = (
        subprocess.run([sys.executable, "-c", script, tmp_path, how], capture_output=True, text=True)
        for how in ("die", "live")
    )
    assert (killed.returncode, again.returncode) == (-signal.SIGKILL, 0)
    assert killed.stdout == again.stdout and killed.stdout.count("msg_") == 1


@pytest.mark.parametrize(
    "url, secret", [("127.0.0.1/x", SECRET), (None, SECRET), ("http://127.0.0.1", ""), ("http://127.0.0.1", None)]
)
def test_a_bad_webhook_is_refused_at_once(url, secret):
    with pytest.raises(UsageError, match="webhook's"):
        Webhook(url, secret)


async def test_a_runners_webhook_is_told_while_another_call_still_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(notifications, "MID_RUN_SECONDS", 0.02)
    got, release = [], asyncio.Event()
    slow = tool(release.wait, name="slow")
    agent = Agent(Watched([call("pay"), call("slow")], "Done."), tools=[pay, slow])
    await agent.session("s", store=tmp_path).send("Go")
    async with Runner(agent, store=tmp_path, webhook=got.append):
        await until(lambda: got)
        release.set()
    assert [each.pending.tool for each in got] == ["pay"]


async def test_a_session_dated_in_the_future_hides_no_notification(tmp_path, monkeypatch):
    monkeypatch.setattr(notifier, "_LOOK_SECONDS", 0.02)
    got, agent = [], waiting_agent()
    await agent.run("Go", session="early", store=tmp_path)
    os.utime(tmp_path / "early.jsonl", (time.time() + 3600,) * 2)
    async with Runner(agent, store=tmp_path, webhook=got.append):
        await until(lambda: got)
        await agent.run("Go", session="late", store=tmp_path)
        os.utime(tmp_path / "early.jsonl", (time.time() + 3600,) * 2)
        await until(lambda: len(got) == 2)
    assert [each.session_id for each in got] == ["early", "late"]


async def test_an_on_waiting_that_is_added_later_is_told_what_a_runners_function_already_got(tmp_path):
    first, second = [], []
    await waiting_agent().run("Go", session="s", store=tmp_path)
    async with Runner(waiting_agent(), store=tmp_path, webhook=first.append):
        await eventually(lambda: events_of(Session("s", store=tmp_path), "notified"))
    await waiting_agent(second.append).session("s", store=tmp_path).resume()
    await until(lambda: second)
    assert second == first


async def test_what_is_decided_while_a_receiver_is_slow_is_not_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(notifications, "_FRESH_SECONDS", 0)
    refund = tool(lambda: "refunded", name="refund", approval=True)
    session = Agent(Watched([call("pay"), call("refund")]), tools=[pay, refund]).session("s", store=tmp_path)
    got, (_, second) = [], (await session.run("Go")).pending

    async def slow(notification):
        got.append(notification.pending.tool)
        await session.deny(second.id)

    assert await notifications.deliver(session.store, "s", [slow])
    assert got == ["pay"]
