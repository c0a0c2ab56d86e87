"""Real processes to kill. Each is forked from one warm helper, since importing the SDKs takes seconds.

victim = nursery.start(function, argument, env=server.env())    # A function of an importable module, sync or async.
victim.kill()                                                   # Or victim.result(), or victim.killed().
"""

import asyncio
import gc
import inspect
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from outlast import Agent
from outlast.journal import FileStore
from outlast.journal.disk import Disk
from tests.support.strict_server import MODELS, StrictServer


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
    def __init__(self, nursery, pid, outcome):
        self._nursery, self.pid, self._outcome, self._code = nursery, pid, outcome, None

    @property
    def code(self):
        """Its exit code, negative for a signal, or None while it runs."""
        if self._code is None:
            self._code = self._nursery.ask("poll", self.pid)
        return self._code

    def signal(self, number):
        if self.code is None:  # Until it is polled as dead, no other process can have its id.
            os.kill(self.pid, number)

    def kill(self):
        """Returns whether the signal is what ended it."""
        self.signal(signal.SIGKILL)
        return self.killed()

    def killed(self):
        """Wait for its end, and say whether that was SIGKILL. What its function raised is raised here."""
        wait_until(lambda: self.code is not None)
        if self.code != -signal.SIGKILL:
            self.result()
        return self.code == -signal.SIGKILL

    def result(self):
        wait_until(lambda: self.code is not None)
        assert self.code == 0, f"the process ended with {self.code}"
        value, error = pickle.loads(self._outcome.read_bytes())
        if error:
            raise error
        return value


class Nursery:
    """For one thread. Leaving it kills the victims that are left."""

    def __enter__(self):
        self._folder, self._count = tempfile.TemporaryDirectory(), 0
        command = [sys.executable, "-c", "from tests.support.victims import serve; serve()"]
        self._helper = subprocess.Popen(
            command, cwd=Path(__file__).parents[2], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        return self

    def __exit__(self, *exception):
        self._helper.communicate()
        self._folder.cleanup()

    def ask(self, *request):
        pickle.dump(request, self._helper.stdin)
        self._helper.stdin.flush()
        return pickle.load(self._helper.stdout)

    def start(self, function, *arguments, env=None, **options):
        self._count += 1
        outcome = Path(self._folder.name, str(self._count))
        return Victim(self, self.ask("start", function, arguments, options, env or {}, outcome), outcome)


def _warm_up():
    """One turn on each protocol, since much is only imported on first use."""
    with StrictServer() as server, patch.dict(os.environ, server.env()), tempfile.TemporaryDirectory() as folder:
        for model in MODELS.values():
            Agent(model, tools=[die]).run_sync("Hello.", store=folder)


def serve():
    _warm_up()
    requests, answers, alive = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"), set()
    os.dup2(2, 1)
    gc.freeze()
    try:
        with suppress(EOFError):
            while True:
                kind, *details = pickle.load(requests)
                if kind == "poll":
                    pid, status = os.waitpid(details[0], os.WNOHANG)
                    alive.discard(pid)
                    answer = os.waitstatus_to_exitcode(status) if pid else None
                elif answer := os.fork():
                    alive.add(answer)
                else:
                    os.close(answers.fileno())
                    _live(*details)
                pickle.dump(answer, answers)
                answers.flush()
    finally:
        for pid in alive:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _live(function, arguments, options, env, outcome):
    try:
        os.environ.update(env)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
        try:
            value = function(*arguments, **options)
            ending = (asyncio.run(value) if inspect.iscoroutine(value) else value), None
        except Exception as error:
            error.add_note(traceback.format_exc())
            ending = None, error
        outcome.write_bytes(pickle.dumps(ending))
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
