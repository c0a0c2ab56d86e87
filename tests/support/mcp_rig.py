"""Starts the test MCP server, and reads what it noted."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from outlast import Agent
from outlast.mcp import MCPServer
from tests.support import forks
from tests.support.agents import Watched, events_of

SCRIPT = str(Path(__file__).parent / "mcp_server.py")
HEADERS = {"Authorization": "Bearer s3cret"}


class Rig:
    def __init__(self, folder):
        self.folder, self.processes = folder, []

    def log(self, field):
        path = self.folder / "log"
        return [e for e in map(json.loads, path.read_text().splitlines()) if field in e] if path.exists() else []

    @property
    def called(self):
        return [entry["tool"] for entry in self.log("tool")]

    @property
    def alive(self):
        return [entry["pid"] for entry in self.log("started") if exists(entry["pid"])]

    @property
    def methods(self):
        return [entry["method"] for entry in self.log("method")]

    def reply(self, replies):
        """Set what a legacy server answers. A string is sent as it is, and None is an error."""
        raw = {key: json.dumps(value) if isinstance(value, dict) else value for key, value in replies.items()}
        (self.folder / "replies").write_text(json.dumps(raw))

    def listen(self, mode="http"):
        self.processes.append(
            forks.Popen(
                [sys.executable, SCRIPT, str(self.folder), mode],
                stdout=subprocess.PIPE,
                preload=["mcp.server", "uvicorn"],
            )
        )
        assert self.processes[-1].stdout.readline()
        return f"http://127.0.0.1:{(self.folder / 'port').read_text()}/mcp"

    def server(self, mode="legacy", **options):
        options = {"connect_timeout": 120} | options
        if mode not in ("stdio", "legacy"):
            return MCPServer(url=self.listen(mode), headers=HEADERS, **options)
        return MCPServer(sys.executable, [SCRIPT, self.folder, mode], **options)

    def session(self, tools, *replies):
        self.model = Watched(*replies, "Done.")
        return Agent(self.model, tools=tools).session(store=self.folder / "store")

    def stop(self):
        for process in self.processes:
            process.kill()
            process.wait()
            process.stdout.close()


def exists(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


@pytest.fixture(name="rig")
def rig_fixture(tmp_path):
    rig = Rig(tmp_path)
    yield rig
    rig.stop()
    assert not rig.alive


async def outcomes(session):
    results = await events_of(session, "call_result")
    return [result.outcome or ("error" if result.is_error else "ok") for result in results]
