"""Real Python processes that start in milliseconds, because each is forked from a server that has done the imports.

`Popen` and `run` take the arguments of their namesakes in `subprocess`:

    forks.run([sys.executable, "-c", program], env=env, capture_output=True, preload=[forks.PROVIDERS])

The process has its own id, arguments, environment, folder and standard streams, and takes signals like any other.
It finds `outlast.cli` already imported, and perhaps whatever any earlier call named in `preload`. So use `subprocess`
itself to test what gets imported, a missing extra, or the warnings of the interpreter's shutdown.

A command that a fork cannot reproduce starts in the ordinary way: another program, an interpreter option, or other
PYTHON* variables. Each value of PYTHONPATH gets a server of its own.
"""

import atexit
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from functools import cache
from pathlib import Path

PROVIDERS = "tests.support.warm_providers"
"""For `preload`: the providers' SDKs, which take seconds to import."""


class _Server:
    def __init__(self, python_path):
        self._lock = threading.Lock()
        self._socket, theirs = socket.socketpair()
        self._answers = self._socket.makefile("rb")
        with theirs:
            # Its streams are pipes, so that Python's objects for them never seek, whatever a fork puts behind them.
            self._process = subprocess.Popen(
                [sys.executable, "-m", "tests.support.fork_server", str(theirs.fileno())],
                cwd=Path(__file__).parents[2],
                env=_ENVIRONMENT | {"PYTHONPATH": python_path},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        atexit.register(self._stop)

    def ask(self, *request, descriptors=()):
        with self._lock:
            socket.send_fds(self._socket, [b"."], descriptors)
            self._socket.sendall(pickle.dumps(request))
            if not self._answers.peek(1):
                raise RuntimeError(f"The fork server ended:\n{self._process.stdout.read().decode()}")
            answer = pickle.load(self._answers)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _stop(self):
        self._socket.shutdown(socket.SHUT_RDWR)
        self._answers.close()
        self._socket.close()
        self._process.communicate()


_ENVIRONMENT = dict(os.environ)  # As it was before any test patched it.
_server, _starting = cache(_Server), threading.Lock()


def _interpreter_settings(env):
    return {name: value for name, value in env.items() if name.startswith("PYTHON") and name != "PYTHONPATH"}


def _python_arguments(command):
    """What would follow `python` in this command, or None if it is not one that a fork can run."""
    program, *arguments = map(os.fspath, command)
    if program == str(Path(sys.executable).with_name("outlast")):
        return [program, *arguments]
    if program == sys.executable and arguments and (arguments[0] in ("-c", "-m") or arguments[0].endswith(".py")):
        return arguments
    return None


class Popen(subprocess.Popen):
    def __init__(self, command, *, preload=(), cwd=None, env=None, stdin=None, stdout=None, stderr=None, **text):
        if unknown := text.keys() - {"text", "encoding", "errors", "bufsize"}:
            raise TypeError(f"A forked process cannot take {sorted(unknown)}. Use subprocess.Popen.")
        env = {name: os.fspath(value) for name, value in (os.environ if env is None else env).items()}
        arguments = _python_arguments(command)
        self._forked = arguments is not None and _interpreter_settings(env) == _interpreter_settings(_ENVIRONMENT)
        self._request = list(preload), arguments, os.path.abspath(cwd or "."), env
        self._python_path = env.get("PYTHONPATH", "")
        self._polling = threading.Lock()
        super().__init__(command, cwd=cwd, env=env, stdin=stdin, stdout=stdout, stderr=stderr, **text)

    def _execute_child(self, *settings):
        if not self._forked:
            return super()._execute_child(*settings)
        pipes = settings[10:16]  # Both ends for each standard stream, with -1 where there is none.
        streams = [number if end == -1 else end for number, end in enumerate((pipes[0], pipes[3], pipes[5]))]
        with _starting:
            self._server = _server(self._python_path)
        self.pid = self._server.ask("start", *self._request, descriptors=streams)
        self._close_pipe_fds(*pipes)

    def poll(self):
        if not self._forked:
            return super().poll()
        with self._polling:
            if self.returncode is None:
                self.returncode = self._server.ask("poll", self.pid)
        return self.returncode

    def wait(self, timeout=None):
        if not self._forked:
            return super().wait(timeout)
        began = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.003)
        return self.returncode


def run(command, *, input=None, capture_output=False, timeout=None, check=False, **options):
    if input is not None:
        options["stdin"] = subprocess.PIPE
    if capture_output:
        options |= {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with Popen(command, **options) as process:
        try:
            output = process.communicate(input, timeout)
        finally:
            process.kill()
    done = subprocess.CompletedProcess(command, process.returncode, *output)
    if check:
        done.check_returncode()
    return done
