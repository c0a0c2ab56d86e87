"""Agents with a workspace, in this process and in others."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from outlast import Agent, ToolCall
from outlast.tools import Workspace
from tests.support import forks
from tests.support.agents import Watched

BUILD = "echo $$ >> runs; echo compiling; until [ -e go ]; do sleep 0.02; done; echo linked; exit 3"
BUILT = "Exit status 3.\ncompiling\nlinked\n"
AGENT = """
import asyncio, json, os, signal, sys
from outlast import Agent, ToolCall
from outlast.testing import ScriptedModel
from outlast.tools import Workspace

def die_at(owner, name, after=False):
    real = getattr(owner, name)
    def dying(*arguments, **options):
        if after:
            real(*arguments, **options)
        os.kill(os.getpid(), signal.SIGKILL)
    setattr(owner, name, dying)

os.setsid()
signal.signal(signal.SIGINT, signal.default_int_handler)
reply, store, setup = json.loads(sys.argv[1])
exec(setup)
script = [[ToolCall(str(number), *call) for number, call in enumerate(reply)], "Done."]
Agent(ScriptedModel(script), tools=[Workspace(".", approval=False)]).run_sync("Go.", session="s", store=store)
"""


def shell(command, **more):
    return "shell", {"command": command, **more}


def read(path, **more):
    return "read_file", {"path": path, **more}


def write(path, content):
    return "write_file", {"path": path, "content": content}


def edit(path, old, new):
    return "edit_file", {"path": path, "old": old, "new": new}


def search(**arguments):
    return "search", arguments


def model_of(*replies):
    """Each reply is a text, or a list of calls."""
    return Watched(
        *(
            reply if isinstance(reply, str) else [ToolCall(f"{row}-{n}", *call) for n, call in enumerate(reply)]
            for row, reply in enumerate(replies)
        )
    )


def coder(*replies, folder=".", id="s", store=None, approval=False, **options):
    model = model_of(*replies)
    return Agent(model, tools=[Workspace(folder, approval=approval, **options)]).session(id, store=store), model


async def results_of(*calls, **options):
    """Of one reply. None of them may be left in doubt."""
    session, model = coder(calls, "Done.", id=None, **options)
    assert (await session.run("Go.")).status == "completed" and await session.pending() == []
    return model.results


@contextmanager
def agent_process(*calls, store=None, setup=""):
    """It runs the session `s`, and leads a process group."""
    command = [sys.executable, "-c", AGENT, json.dumps([calls, store, setup])]
    with forks.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def runs():
    """The process id of each shell that has run `BUILD`."""
    return list(map(int, Path("runs").read_text().split())) if Path("runs").exists() else []


def living(*, group=None, pid=None):
    rows = subprocess.check_output(["ps", "-A", "-o", "pid=,pgid=,stat="], text=True).splitlines()
    return [int(p) for p, g, state in map(str.split, rows) if state[0] != "Z" and (int(g) == group or int(p) == pid)]
