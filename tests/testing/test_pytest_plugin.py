"""The `outlast_store` fixture, as a user's test suite gets it."""

import os
import subprocess
import sys

SUITE = """
import sys
import pytest

def test_loading_the_plugin_imports_no_runtime():
    assert [name for name in sys.modules if name.startswith("outlast")] == ["outlast", "outlast.pytest_plugin"]

@pytest.mark.parametrize("answer", ["one", "two"])
def test_a_fixed_id_is_not_answered_from_another_test(outlast_store, answer):
    from outlast import Agent, Session
    from outlast.testing import ScriptedModel

    assert Agent(ScriptedModel([answer])).run_sync("Hi", session="s", request_id="1").output == answer
    assert Session("s", store=outlast_store).sync.result().output == answer
"""


def test_each_test_has_an_empty_default_store(tmp_path):
    (tmp_path / "test_mine.py").write_text(SUITE)
    command = [sys.executable, "-m", "pytest", "-p", "outlast", f"--basetemp={tmp_path}/temp"]  # By its entry point.
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OUTLAST_STORE": "production"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "3 passed" in done.stdout and not (tmp_path / "production").exists(), done.stdout + done.stderr
