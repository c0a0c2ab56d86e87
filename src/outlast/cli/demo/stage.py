"""Where a demo's processes run."""

import asyncio
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from outlast.cli.terminal import BOLD, CYAN, DIM, RED, out
from outlast.errors import OutlastError
from outlast.journal import SessionQuery, open_store
from outlast.session import Session

_PROGRAMS = {"outlast": [sys.executable, "-m", "outlast.cli"], "python": [sys.executable]}


class Stage:
    """Runs commands in a folder that has a copy of `program`, and shows them as a terminal would."""

    agent = ""

    def __init__(self, folder: Path, program: str) -> None:
        self._folder, self._store, self._scenes = folder, folder / "store", 0
        shutil.copy(Path(__file__).with_name(program), folder)

    def scene(self, title: str, text: str) -> None:
        if sys.stdout.isatty():
            time.sleep(0.5)
        self._scenes += 1
        out.line("\n", (f"━━ {self._scenes}. {title} ".ljust(out.width, "━"), BOLD))
        out.prose(text, DIM)

    def run(self, *command: str, expect: int = 0) -> None:
        with self._start(command) as process:
            try:
                code = process.wait()
            finally:
                process.kill()
        if code != expect:
            raise OutlastError(f"The demo expected exit code {expect} from that command, and got {code}.")

    def kill(self, moment: str, *command: str) -> None:
        ready = self._folder / "ready"
        with self._start(command, moment) as process:
            try:
                while not ready.exists() and process.poll() is None:
                    time.sleep(0.01)
                time.sleep(0.2)  # Give it time to print its last line.
            finally:
                process.kill()
        if process.returncode != -signal.SIGKILL:
            raise OutlastError(f"That command ended with code {process.returncode} before the demo could kill it.")
        ready.unlink()
        out.line((f"✗ kill -9 {process.pid}", f"{BOLD};{RED}"))

    def clear(self, *names: str) -> None:
        for name in names:
            for path in self._folder.glob(name):
                path.unlink()

    def session(self) -> str:
        """The id of the store's only session."""
        [summary] = asyncio.run(open_store(self._store).sessions(SessionQuery())).sessions
        return summary.id

    def question(self, session_id: str) -> str:
        return asyncio.run(Session(session_id, store=self._store).pending())[0].id

    def cat(self, name: str = "bank.txt") -> list[str]:
        text = (self._folder / name).read_text()
        out.line("\n", (f"$ cat {name}", f"{BOLD};{CYAN}"))
        out.write(text)
        return text.splitlines()

    def _start(self, command: tuple[str, ...], kill_at: str = "") -> "subprocess.Popen[bytes]":
        out.line("\n", (f"$ {shlex.join(command)}", f"{BOLD};{CYAN}"))
        return subprocess.Popen(
            [*_PROGRAMS[command[0]], *command[1:]],
            cwd=self._folder,
            env=os.environ | {"OUTLAST_STORE": str(self._store), "OUTLAST_AGENT": self.agent, "KILL_AT": kill_at},
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
        )
