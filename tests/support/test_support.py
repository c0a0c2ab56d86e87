"""Other tests prove nothing unless a forked process acts as a new one would, and CI lets no test be skipped."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support import forks
from tests.support.command import ROOT

PROGRAMS = {
    "surroundings": "print(sys.argv, os.getcwd(), os.environ['GIVEN'], os.getenv('HOME'), sys.path[:1], input())",
    "exit code": "sys.exit(3)",
    "exit message": "sys.exit('No.')",
    "exception": "1 / 0",
    "interrupt": "raise KeyboardInterrupt",
    "signal": "os.kill(os.getpid(), 9)",
    "shutdown": "atexit.register(print, 'last', end=''); threading.Timer(0.05, print, ['thread']).start()",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_fork_ends_as_a_new_interpreter_does(name, tmp_path):
    command = [sys.executable, "-c", f"import atexit, os, sys, threading; {PROGRAMS[name]}", "an argument"]
    env = {name: value for name, value in os.environ.items() if name != "HOME"} | {"GIVEN": "é"}

    def ending(run):
        done = run(command, cwd=tmp_path, env=env, input="typed\n", capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr.splitlines()[-1:]

    assert ending(forks.run) == ending(subprocess.run)


def test_a_fork_has_its_imports_and_can_be_killed():
    program = "import sys; print('outlast.cli' in sys.modules, 'wave' in sys.modules, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with forks.Popen([sys.executable, "-c", program], preload=["wave"], **pipes) as process:
        assert process.stdout.readline() == b"True True\n"
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.01)
        process.kill()
        assert process.wait() == -signal.SIGKILL


@pytest.mark.slow
@pytest.mark.parametrize(("ci", "summary"), [("", "2 skipped, 1 xfailed"), ("true", "1 failed, 1 xfailed, 1 error")])
def test_a_skip_fails_only_in_ci(ci, summary, tmp_path):
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('no_such_module')")
    tests = "import pytest\ndef test_skips(): pytest.skip()\ndef test_is_known_to_fail(): pytest.xfail()"
    (tmp_path / "test_functions.py").write_text(tests)
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "--continue-on-collection-errors", tmp_path]
    env = os.environ | {"CI": ci, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert summary in forks.run(command, cwd=ROOT, env=env, capture_output=True, text=True).stdout.splitlines()[-1]
