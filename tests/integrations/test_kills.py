"""Real SIGKILLs in each framework, judged by a ledger. Every request is checked against a provider's rules."""

import signal
import subprocess
import sys

import pytest

from tests.support import forks
from tests.support.ledger import Ledger

pytestmark = pytest.mark.slow

LANGGRAPH = ["langchain", "langchain-durability-async", "langchain-durability-exit", "graph-ainvoke"]
HOSTS = [*LANGGRAPH, "pydantic-ai", "pydantic-ai-saving-calls", "openai-agents"]
SAVE_AT_THE_END = ["langchain-durability-exit", "pydantic-ai", "openai-agents-no-session"]


def start(folder, *arguments):
    command = [
        sys.executable,
        "-c",
        "import sys, tests.integrations.shop as shop; shop.main(*sys.argv[1:])",
        *arguments,
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return forks.Popen(command, cwd=folder, preload=["tests.integrations.warm"], **pipes)


def finish(process, code=0):
    with process:
        try:
            out, err = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == code, err
    return out.strip() if code == 0 else err


def kill_and_go_on(folder, host, guarded, plan, moment, action):
    """The ledger, and how often the second process had to ask a person."""
    finish(start(folder, host, guarded, plan, "start", moment), -signal.SIGKILL)
    pauses = int(finish(start(folder, host, guarded, plan, action)))
    return "".join(Ledger(folder / "ledger").orders()), pauses


@pytest.mark.parametrize("action", ["resume", "message", "reword"])
@pytest.mark.parametrize("moment", ["before", "after", "returned"])
@pytest.mark.parametrize("host", HOSTS)
def test_a_kill_costs_no_second_charge(tmp_path, host, moment, action):
    ledger, pauses = kill_and_go_on(tmp_path, host, "guarded", "one", moment, action)
    assert ledger == "A"
    if moment != "returned":
        assert pauses >= 1, "nothing but a person can know what became of the charge"
    elif action != "reword":
        assert pauses == 0, "the journal has the result"


@pytest.mark.parametrize("moment", ["after", "returned"])
@pytest.mark.parametrize("host", HOSTS)
def test_unguarded_the_same_kill_charges_twice(tmp_path, host, moment):
    assert kill_and_go_on(tmp_path, host, "stock", "one", moment, "resume") == ("AA", 0)


@pytest.mark.parametrize("action", ["message", "reword"])
@pytest.mark.parametrize("host", SAVE_AT_THE_END)
def test_unguarded_a_new_message_charges_twice(tmp_path, host, action):
    assert kill_and_go_on(tmp_path, host, "stock", "one", "after", action) == ("AA", 0)


@pytest.mark.parametrize("host", ["langchain", "pydantic-ai-saving-calls"])
def test_unguarded_a_new_message_is_refused_where_the_call_was_saved(tmp_path, host):
    finish(start(tmp_path, host, "stock", "one", "start", "after"), -signal.SIGKILL)
    error = finish(start(tmp_path, host, "stock", "one", "message"), 1)
    assert "c-answered" in error or "unprocessed tool calls" in error


@pytest.mark.parametrize("host", HOSTS)
def test_a_kill_among_parallel_calls(tmp_path_factory, host):
    assert (
        kill_and_go_on(tmp_path_factory.mktemp("guarded"), host, "guarded", "parallel", "after", "resume")[0] == "ABC"
    )
    assert "CC" in kill_and_go_on(tmp_path_factory.mktemp("stock"), host, "stock", "parallel", "after", "resume")[0]


@pytest.mark.parametrize("moment", ["after", "replying"])
@pytest.mark.parametrize("host", SAVE_AT_THE_END)
def test_a_result_that_the_model_saw_but_the_host_never_saved(tmp_path_factory, host, moment):
    assert kill_and_go_on(tmp_path_factory.mktemp("guarded"), host, "guarded", "series", moment, "resume")[0] == "AB"
    assert kill_and_go_on(tmp_path_factory.mktemp("stock"), host, "stock", "series", moment, "resume")[0] == "AABB"


@pytest.mark.parametrize("guarded", ["guarded", "stock"])
@pytest.mark.parametrize("host", ["langchain", "pydantic-ai-saving-calls", "openai-agents"])
def test_two_processes_resume_after_a_kill(tmp_path, host, guarded):
    finish(start(tmp_path, host, guarded, "one", "start", "after"), -signal.SIGKILL)
    outputs = [finish(process) for process in [start(tmp_path, host, guarded, "one", "race") for _ in range(2)]]
    charges = len(Ledger(tmp_path / "ledger").orders())
    assert (charges, outputs) == (1, ["None", "None"]) if guarded == "guarded" else charges >= 2
