"""The client scenarios of MCP's official conformance suite. It needs Node 22, and `npm install` in this folder.

Those under `auth/` are left out, as Outlast has no OAuth. The toolset declares no elicitation, so it skips that one.
"""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SUITE = HERE / "node_modules/.bin/conformance"
CASES = [(way, scenario) for way in ("toolset", "proxy") for scenario in ("initialize", "tools_call", "sse-retry")]
CASES += [("proxy", "elicitation-sep1034-client-defaults")]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not SUITE.exists(), reason="Run `npm install` in tests/conformance."),
]


def test_no_scenario_is_forgotten():
    lines = subprocess.check_output([SUITE, "list", "--client"], text=True).splitlines()
    names = {line.split()[1] for line in lines if line.startswith("  - ") and "auth/" not in line}
    assert names == {scenario for _, scenario in CASES}


@pytest.mark.parametrize(("way", "scenario"), CASES)
def test_scenario(way, scenario, tmp_path):
    client = shlex.join([sys.executable, str(HERE / "client.py"), way, str(tmp_path / "store")])
    options = ["--command", client, "--scenario", scenario, "--timeout", "120000", "--output-dir", tmp_path]
    done = subprocess.run([SUITE, "client", *options], capture_output=True, text=True)
    assert [path.read_text() for path in tmp_path.glob("**/stdout.txt")] == ["Finished.\n"], done.stderr
    [report] = tmp_path.glob("**/checks.json")
    checks = [check for check in json.loads(report.read_text()) if check["status"] != "INFO"]
    # A busy machine may reconnect late. Only reconnecting early is the client's fault.
    failed = [each for each in checks if each["status"] != "SUCCESS" and each.get("details", {}).get("tooEarly", True)]
    assert checks and not failed
