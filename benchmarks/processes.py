"""Who is measured, and how their processes are started."""

import json
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).resolve().parent
RESULTS = HERE / "results"
RIVALS_PYTHON = HERE.parent / ".venv-rivals/bin/python"
RIVALS = {
    "langgraph": "LangGraph",
    "langgraph:delta": "LangGraph, DeltaChannel",
    "agents": "OpenAI Agents",
    "dbos": "Pydantic AI + DBOS",
    "pi": "pi-durable",
}
GUARDED = {
    "langgraph:guard": "LangGraph + guard",
    "agents:guard": "OpenAI Agents + guard",
    "pydantic:guard": "Pydantic AI + guard",
}
"""The frameworks with Outlast's plug-in. They take part only in the crash cases."""
NAMES = {"outlast": "Outlast", **RIVALS, "floor": "Floor"}


class Failed(Exception):
    """A measurement gave no figures."""


def command(peer, script, *args):
    return [str(part) for part in (RIVALS_PYTHON if peer in RIVALS | GUARDED else sys.executable, HERE / script, *args)]


def figures_from(command):
    """Run a process, and read the JSON that it prints last."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Failed(str(error)) from error
    if done.returncode:
        raise Failed(done.stderr[-1500:])
    return json.loads(done.stdout.splitlines()[-1])


@contextmanager
def scratch():
    """A folder beside the code, since the system's temporary one may be in memory, where a sync is free."""
    RESULTS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=RESULTS) as folder:
        yield Path(folder)


@contextmanager
def mock_server(*log):
    """Run mock_server.py on a free loopback port, and yield its base URL."""
    with subprocess.Popen(command(None, "mock_server.py", *log), stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
        finally:
            server.kill()
