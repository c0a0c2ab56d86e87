import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.served import TOKEN, Served

# Streams must end, and half the requests name a session that exists.
CONFIG = """
[parameters]
"query.follow" = false
"path.id" = { dictionary = "sessions", probability = 0.5 }

# The schema cannot say which messages of a chat make a prompt.
[[operations]]
include-path = "/chat"
checks.positive_data_acceptance.expected-statuses = [200, 404, 409, 422]

[dictionaries.sessions]
values = ["approval", "unknown", "done"]
"""


@pytest.mark.slow
def test_schemathesis_passes(tmp_path):
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    with Served(tmp_path) as server:
        server.run("approval", "refund 1", "waiting")
        server.run("unknown", "ship 1", "waiting")
        server.run("done", "hello")
        options = ["--url", server.url, "-H", f"Authorization: Bearer {TOKEN}", "--checks", "all"]
        options += ["--max-examples", "15", "--generation-deterministic", "--suppress-health-check", "all"]
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}openapi.json", *options]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=280)
        assert run.returncode == 0, run.stdout + run.stderr
