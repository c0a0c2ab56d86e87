"""Blocking calls in a process that gevent has patched."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

PATCH = "from gevent import monkey; monkey.patch_all()\n"
AGENT = """
import asyncio, time, gevent
from outlast import Agent, Guard, Session, ToolCall, tool
from outlast.testing import ScriptedModel

paid = []

@tool(read_only=True)
async def look(seconds: float):
    time.sleep(0.01)  # A switch in the middle of a task.
    await asyncio.sleep(seconds)

def pay():
    assert asyncio._get_running_loop() is None  # Or Django's ORM would refuse.
    time.sleep(0.01)
    paid.append(1)

def run(session, seconds=0):
    model = ScriptedModel([ToolCall("1", "look", {"seconds": seconds}), ToolCall("2", "pay", {}), "Done."])
    return Agent(model, tools=[look, pay]).run_sync("Go", session=session).output
"""


def python(code, folder):
    return subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True, timeout=120)


def test_many_greenlets_run_at_once_and_a_timeout_suspends_only_its_own_turn(tmp_path, outlast_store):
    scenario = """
jobs = [gevent.spawn(run, f"s{n}") for n in range(100)]
jobs += [gevent.spawn(Guard().call_sync, pay, scope=f"g{n}") for n in range(10)]
assert [job.get() for job in jobs] == ["Done."] * 100 + [None] * 10
assert gevent.with_timeout(0.5, run, "slow", 0.8, timeout_value="late") == "late"
assert Session("slow").sync.result().status == "suspended"
assert run("next", 0.8) == "Done."
print(len(paid))
"""
    done = python(PATCH + AGENT + scenario, tmp_path)
    assert (done.stdout, done.stderr) == ("111\n", "")


def test_patching_after_the_import_is_refused_at_the_first_call(tmp_path, outlast_store):
    done = python(AGENT + PATCH + "run('s')", tmp_path)
    assert "UsageError: gevent has patched" in done.stderr and list(outlast_store.iterdir()) == []
