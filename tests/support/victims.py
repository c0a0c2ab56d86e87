"""Real processes to kill. Each runs one function.

victim = nursery.start(function, argument, env=server.env())    # A function of an importable module, sync or async.
victim.kill()                                                   # Or victim.result(), or victim.killed().
"""

import asyncio
import inspect
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from outlast.journal import FileStore
from outlast.journal.disk import Disk
from tests.support import forks


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)
    return found


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class _FatalDisk(Disk):
    def __init__(self, at, share, only):
        self.left, self.share, self.only = at, share, only

    def append(self, descriptor, data):
        if self.only in data:
            self.left -= 1
            if self.left == 0:
                super().append(descriptor, data[: int(len(data) * self.share)])
                die()
        return super().append(descriptor, data)


def fatal_store(folder, at, share=1.0, only=b""):
    """A store whose process gets SIGKILL after `share` of its append number `at`, of those that hold `only`."""
    return FileStore(folder, _FatalDisk(at, share, only))


class Victim:
    def __init__(self, process, outcome):
        self._process, self.pid, self._outcome = process, process.pid, outcome

    @property
    def code(self):
        """Its exit code, negative for a signal, or None while it runs."""
        return self._process.poll()

    def signal(self, number):
        self._process.send_signal(number)

    def kill(self):
        """Returns whether the signal is what ended it."""
        self.signal(signal.SIGKILL)
        return self.killed()

    def killed(self):
        """Wait for its end, and say whether that was SIGKILL. What its function raised is raised here."""
        if self._process.wait(120) != -signal.SIGKILL:
            self.result()
        return self.code == -signal.SIGKILL

    def result(self):
        assert self._process.wait(120) == 0, f"the process ended with {self.code}"
        value, error = pickle.loads(self._outcome.read_bytes())
        if error:
            raise error
        return value


class Nursery:
    """Leaving it kills the victims that are left."""

    def __enter__(self):
        self._folder, self._processes = tempfile.TemporaryDirectory(), []
        return self

    def __exit__(self, *exception):
        for process in self._processes:
            process.kill()
            process.wait()
        self._folder.cleanup()

    def start(self, function, *arguments, env=None, **options):
        """The providers' SDKs are preloaded when `env` is given, since that is how a victim finds a model server."""
        file = Path(self._folder.name, str(len(self._processes)))
        file.write_bytes(pickle.dumps((function, arguments, options)))
        process = forks.Popen(
            [sys.executable, "-c", f"from {__name__} import live; live({str(file)!r})"],
            cwd=Path(__file__).parents[2],
            env=os.environ | (env or {}),
            preload=[__name__, function.__module__, *([forks.PROVIDERS] if env else [])],
        )
        self._processes.append(process)
        return Victim(process, file)


def live(file):
    """Make the call that the file describes, and put its outcome there."""
    function, arguments, options = pickle.loads(Path(file).read_bytes())
    try:
        value = function(*arguments, **options)
        outcome = (asyncio.run(value) if inspect.iscoroutine(value) else value), None
    except Exception as error:
        error.add_note(traceback.format_exc())
        outcome = None, error
    Path(file).write_bytes(pickle.dumps(outcome))
    os._exit(0)  # A tool's thread may be blocked for good.
