"""What it costs to start a command in a workspace: python benchmarks/workspace.py

The command is `true`. A call is timed from the model's reply to its next request, so that includes the journal's syncs,
the supervisor and reading the result. Each is followed by a `subprocess.run` of the same shell. Times are medians.
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time

from outlast import Agent, ToolCall
from outlast.messages import text_of
from outlast.testing import ScriptedModel
from outlast.tools import Workspace

CALLS, TARGET_MS = 100, 30
calls, floors, replied_at = [], [], []


def reply(request):
    if replied_at:
        calls.append(time.perf_counter() - replied_at[-1])
        if (result := text_of(request.messages[-1].content)) != "Exit status 0.":
            sys.exit(f"The command gave: {result}")
    began = time.perf_counter()
    subprocess.run([shutil.which("bash") or "/bin/sh", "-c", "true"], capture_output=True, check=True)
    floors.append(time.perf_counter() - began)
    replied_at.append(time.perf_counter())
    return ToolCall("call", "shell", {"command": "true"}) if len(calls) < CALLS else "Done."


with tempfile.TemporaryDirectory() as folder:
    agent = Agent(ScriptedModel([reply] * (CALLS + 1)), tools=[Workspace(folder, approval=False)])
    agent.run_sync("Go.", store=f"{folder}/store")
call, floor = (statistics.median(times) * 1000 for times in (calls, floors))
print(f"shell: {call:.1f} ms   subprocess.run: {floor:.1f} ms   more: {call - floor:.1f} ms (at most {TARGET_MS})")
sys.exit(call - floor > TARGET_MS)
