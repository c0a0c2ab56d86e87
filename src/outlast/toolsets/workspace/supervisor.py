"""Runs one command, in a Python process of its own.

It inherits the descriptor of the scratch folder's lock, and holds it until the command has ended. It writes `report`:
a line with the state and the size of the output, and then the start and the end of that output. The state is `running`,
`timeout`, `cancelled` or an exit status. The first report is durable before the command starts.

Every command waits for this program to load, so it imports nothing slow, and nothing of Outlast.
"""

import select
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    import os
    import signal
else:  # The modules that wrap these take longer to load than all the rest.
    import _signal as signal
    import posix as os

HEAD_BYTES, TAIL_BYTES = 10_000, 20_000
TICK_SECONDS = 0.05
GRACE_SECONDS = 0.5
"""From SIGTERM to SIGKILL. A cancelled tool has one second to give its result."""


class Report:
    def __init__(self, folder: str) -> None:
        self._path, self._kept, self.size = f"{folder}/report", b"", 0

    def add(self, output: bytes) -> None:
        kept = self._kept + output
        self._kept, self.size = kept[:HEAD_BYTES] + kept[HEAD_BYTES:][-TAIL_BYTES:], self.size + len(output)

    def write(self, state: str) -> None:
        with open(f"{self._path}.draft", "wb") as draft:
            draft.write(f"{state} {self.size}\n".encode() + self._kept)
        os.replace(draft.name, self._path)


class Command:
    """Its group is signalled only while its shell has not been reaped, when no other process can have that id."""

    def __init__(self, shell: str, command: str, report: Report) -> None:
        self._report, self.is_open = report, True
        self.output, sink = os.pipe()
        self._signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        os.set_blocking(self.output, False)
        signal.set_wakeup_fd(wakeup)
        self.was_terminated = False
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "was_terminated", True))
        self._pid = os.posix_spawn(
            shell,
            [shell, "-c", command],
            os.environ,
            file_actions=[(os.POSIX_SPAWN_DUP2, sink, 1), (os.POSIX_SPAWN_DUP2, sink, 2)],
            setpgroup=0,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP),
        )
        os.close(sink)

    def exit_status(self) -> int | None:
        """Wait a moment, keeping the output. A status reaps the shell, so no signal may be sent after one."""
        self._wait()
        pid, status = os.waitpid(self._pid, os.WNOHANG)
        return os.waitstatus_to_exitcode(status) if pid else None

    def end_group(self) -> None:
        self._send(signal.SIGTERM)
        deadline = time.monotonic() + GRACE_SECONDS
        while time.monotonic() < deadline:
            self._wait()
        self._send(signal.SIGKILL)

    def take_rest(self) -> None:
        """Read what the pipe holds, and no more, since a daemon may go on filling it."""
        self._read(2**20)

    def _send(self, number: int) -> None:
        try:  # noqa: SIM105
            os.killpg(self._pid, number)
        except OSError:  # On macOS, a group of nothing but zombies refuses.
            pass

    def _wait(self) -> None:
        ready, _, _ = select.select([self._signals, *[self.output] * self.is_open], [], [], TICK_SECONDS)
        if self._signals in ready:
            os.read(self._signals, 1024)
        if self.output in ready:
            self._read(2**16)

    def _read(self, size: int) -> None:
        try:
            output = os.read(self.output, size)
        except BlockingIOError:
            return
        self.is_open = bool(output)
        self._report.add(output)


def watch(command: Command, report: Report, folder: str, seconds: float) -> str:
    """Return the state in which the command has ended."""
    deadline, looked, written = time.monotonic() + seconds, time.monotonic(), 0
    while (status := command.exit_status()) is None:
        if (now := time.monotonic()) - looked < TICK_SECONDS:
            continue
        looked = now
        # Deleting the session removes the lock.
        is_wanted = os.access(f"{folder}/lock", os.F_OK) and not os.access(f"{folder}/cancelled", os.F_OK)
        if now >= deadline or command.was_terminated or not is_wanted:
            command.end_group()
            return "timeout" if now >= deadline else "cancelled"
        if report.size > written:
            try:
                report.write("running")
                written = report.size
            except OSError:  # A full disk is no reason to leave the command unwatched.
                pass
    return str(status)


def main(folder: str, lock: str, seconds: str, shell: str, text: str) -> None:
    if os.fork():  # So that the agent has no child to reap.
        os._exit(0)
    os.set_inheritable(int(lock), False)
    report = Report(folder)
    report.write("running")
    os.fsync(os.open(folder, os.O_RDONLY))
    try:
        command = Command(shell, text, report)
    except OSError as error:
        report.add(str(error).encode())
        return report.write("126")  # As a shell says that it cannot run a program.
    state = watch(command, report, folder, float(seconds))
    command.take_rest()
    report.write(state)
    os.close(int(lock))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.set_blocking(command.output, True)
    while os.read(command.output, 2**16):  # A daemon that writes to a closed pipe would be killed.
        pass
    os._exit(0)  # Python's own shutdown would only cost time.
