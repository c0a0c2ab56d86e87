"""What sync code can call."""

import inspect
import subprocess
import sys
import threading

import pytest

import outlast
from outlast import Agent, Session, SessionBusy, SessionNotFound, UsageError, tool
from tests.support.agents import Crash, Watched, call


def test_every_method_has_a_blocking_form_with_its_signature(tmp_path):
    session = Session("s", store=tmp_path)
    methods = {name: getattr(session, name) for name in vars(Session) if name[0] != "_" and name != "sync"}
    assert {name: inspect.signature(each) for name, each in vars(session.sync).items()} == {
        name: inspect.signature(each) for name, each in methods.items()
    }


@pytest.mark.parametrize("run", [Agent.run, Agent.run_sync])
def test_a_run_takes_all_that_a_session_takes(run):
    assert set(inspect.signature(Agent.session).parameters) - set(inspect.signature(run).parameters) == {"id"}


def test_an_approval_from_start_to_end(any_store):
    paid = []
    agent = Agent(Watched([call("pay")], "Done."), tools=[tool(lambda: paid.append(1), name="pay", approval=True)])
    waiting = agent.run_sync("Pay.", session="s", store=any_store, created_by="ann")
    reader = Session("s", store=any_store).sync
    assert reader.result() == waiting and paid == []
    reader.approve(waiting.pending[0].id)
    *events, finished = agent.session("s", store=any_store).sync.stream()
    assert paid == [1] and reader.result() == finished.result and finished.result.output == "Done."
    assert [each for each in events if each.type == "call_result"] == [
        each for each in reader.events() if each.type == "call_result"
    ]
    assert [each.id for each in outlast.sync.sessions(store=any_store, created_by="ann")] == ["s"]
    assert [(each.tool, each.state) for each in outlast.sync.effects(store=any_store)] == [("pay", "done")]
    with pytest.raises(SessionNotFound):
        Session("s", store=any_store, created_by="bob").sync.result()


def test_a_result_is_typed_only_with_the_agent(tmp_path):
    session = Agent(Watched('{"a": 1}'), output_type=dict[str, int]).session("s", store=tmp_path).sync
    assert session.run("Go").output == session.result().output == {"a": 1}
    assert Session("s", store=tmp_path).sync.result().output == '{"a": 1}'


def test_a_running_turn_has_no_result_and_a_crashed_one_is_suspended(tmp_path):
    reader = Session("s", store=tmp_path).sync

    def look():
        with pytest.raises(SessionBusy):
            reader.result()
        raise Crash

    with pytest.raises(Crash):
        Agent(Watched([call("look")]), tools=[look]).run_sync("Go", session="s", store=tmp_path)
    assert reader.result().status == "suspended"


def test_leaving_a_stream_suspends_its_turn(tmp_path):
    may_end, paid = threading.Event(), []
    tools = [tool(lambda: may_end.wait(60), name="look", read_only=True), tool(lambda: paid.append(1), name="pay")]
    session = Agent(Watched([call("look")], [call("pay", "d")], "Done."), tools=tools).session(store=tmp_path).sync
    for event in session.stream("Go"):
        if event.type == "call_started":
            break
    may_end.set()
    assert session.result().status == "suspended" and paid == []
    assert session.resume().output == "Done." and paid == [1]


async def test_blocking_an_event_loop_is_refused(tmp_path):
    session = Session("s", store=tmp_path).sync
    for blocked in session.pending, lambda: next(session.events()), outlast.sync.sessions:
        with pytest.raises(UsageError, match="inside an event loop"):
            blocked()


@pytest.mark.slow
def test_a_type_checker_knows_the_signatures(tmp_path):
    (tmp_path / "use.py").write_text("""
from typing import assert_type
from outlast import Agent, Pending, Result, events, sync
from outlast.journal import Summary

session = Agent("openai:m", output_type=int).session().sync
assert_type(session.run("Hi", request_id="1"), Result[int])
assert_type(session.pending(), list[Pending])
assert_type(next(session.stream("Hi")), events.Event)
assert_type(sync.sessions(created_by="ann"), list[Summary])
session.approve("id", who="ann")  # type: ignore[call-arg]
""")
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", str(tmp_path / "use.py")]
    checked = subprocess.run(command, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
