"""The `outlast` command, run as a forked process in a folder of the test's own."""

import json
import os
import shlex
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support import forks

EXECUTABLE = str(Path(sys.executable).with_name("outlast"))
ROOT = Path(__file__).parents[2]


class Outlast:
    def __init__(self, folder, *, preload=(), **env):
        self.folder, self._preload = folder, preload
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("OUTLAST_")}
        self.env = inherited | {"PATH": f"{Path(EXECUTABLE).parent}:{os.environ['PATH']}"} | env

    def __call__(self, *arguments, code=0, input="", **env):
        """Run to the end, and check the exit code."""
        with self.started(*arguments, **env) as process:
            output = process.communicate(input, timeout=120)
        done = subprocess.CompletedProcess(arguments, process.returncode, *output)
        assert done.returncode == code and "Traceback" not in done.stderr, done
        return done

    def json(self, *arguments, **how):
        return json.loads(self(*arguments, "--json", **how).stdout)

    def follow(self, advice, name, **how):
        """Run the first `outlast NAME` command that some output printed."""
        line = next(line for line in advice.splitlines() if line.startswith(f"  outlast {name} "))
        return self(*shlex.split(line, comments=True)[1:], **how)

    @contextmanager
    def started(self, *arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **env):
        command = [EXECUTABLE, *map(str, arguments)]
        streams = {"stdin": subprocess.PIPE, "stdout": stdout, "stderr": stderr}
        options = {"cwd": self.folder, "env": self.env | env, "encoding": "utf-8", "preload": self._preload}
        with forks.Popen(command, **options, **streams) as process:
            try:
                yield process
            finally:
                process.kill()


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.01)
