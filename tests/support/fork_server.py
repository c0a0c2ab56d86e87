"""The process that `forks` asks for forks. It ends, and kills those that are left, when the tests close its socket."""

import atexit
import gc
import importlib
import io
import os
import pickle
import runpy
import signal
import socket
import sys
import tempfile
import threading
import types
from contextlib import redirect_stdout, suppress

import outlast.cli

with suppress(ModuleNotFoundError):  # In the first release, `outlast.cli` itself loads every command.
    import outlast.cli.commands


def serve(connection):
    requests, alive = connection.makefile("rb"), set()
    try:
        while True:
            marker, streams, *_ = socket.recv_fds(connection, 1, 3)
            if not marker:
                return
            kind, *details = pickle.load(requests)
            try:
                answer = poll(*details, alive) if kind == "poll" else start(*details, streams, connection, alive)
            except Exception as error:
                answer = RuntimeError(f"The fork server could not {kind} a process: {error!r}")
            for descriptor in streams:
                os.close(descriptor)
            connection.sendall(pickle.dumps(answer))
    finally:
        for pid in alive:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def poll(pid, alive):
    """The exit code, or None. Until this has returned one, no other process can get the id."""
    ended, status = os.waitpid(pid, os.WNOHANG)
    alive.discard(ended)
    return os.waitstatus_to_exitcode(status) if ended else None


def start(preload, arguments, cwd, env, streams, connection, alive):
    with redirect_stdout(io.StringIO()):
        for module in preload:
            importlib.import_module(module)
    gc.freeze()  # A fork's collector would otherwise touch, and so copy, every page.
    if pid := os.fork():
        alive.add(pid)
        return pid
    code = 1
    try:
        os.close(connection.detach())
        adopt(streams, cwd, env)
        code = run_to_exit(arguments)
    finally:
        os._exit(code)


def adopt(streams, cwd, env):
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.stdout.reconfigure(line_buffering=sys.stdout.isatty())
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    importlib.invalidate_caches()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.


def run_to_exit(arguments):
    """Run and shut down as the interpreter does, but without the slow teardown of every module."""
    try:
        run_main(*arguments)
        code = 0
    except SystemExit as ending:
        code = ending.code or 0
        if not isinstance(code, int):
            print(code, file=sys.stderr)
            code = 1
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        code = -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    threading._shutdown()
    atexit._run_exitfuncs()
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except OSError:
        code = 120
    if code == -signal.SIGINT:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return code


def run_main(first, *rest):
    if first == "-c":
        sys.argv, sys.path[0] = ["-c", *rest[1:]], ""
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    elif first == "-m":
        sys.argv, sys.path[0] = list(rest), os.getcwd()
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = [first, *rest], os.path.dirname(os.path.abspath(first))
        runpy.run_path(first, run_name="__main__")


def look_up(order: int, note: str = "") -> None:
    """Making a first tool loads Pydantic and searches for its plugins, which no fork should have to repeat."""


if __name__ == "__main__":
    outlast.tool(look_up)
    serve(socket.socket(fileno=int(sys.argv[1])))
