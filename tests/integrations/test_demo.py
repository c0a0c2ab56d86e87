"""`outlast demo langgraph`."""

import os
import subprocess
import sys
from importlib.metadata import PackageNotFoundError

import pytest

from outlast import OutlastError
from outlast.cli.demo import DemoKind, demo, guarding


@pytest.mark.slow
def test_the_demo_charges_twice_and_then_once_and_cleans_up(tmp_path):
    command, env = [sys.executable, "-m", "outlast.cli", "demo", "langgraph"], os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, encoding="utf-8")
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    stock, guarded = done.stdout.split("GuardMiddleware()")
    assert [part.count("Charging $25") for part in (stock, guarded)] == [2, 1]
    assert done.stdout.count("kill -9") == 2 and "Interrupted" in guarded and "Order 1001 is paid" in guarded
    assert list(tmp_path.iterdir()) == []


def test_a_missing_extra_is_named_before_the_demo_begins(monkeypatch, capsys):
    def version(package):
        raise PackageNotFoundError(package)

    monkeypatch.setattr(guarding, "version", version)
    with pytest.raises(OutlastError, match="needs the 'langchain' extra"):
        demo(DemoKind.langgraph)
    assert capsys.readouterr().out == ""
