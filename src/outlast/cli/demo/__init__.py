"""`outlast demo`: the real commands, in real processes, two of which are killed."""

import asyncio
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import typer

from outlast.cli import exits
from outlast.cli.terminal import BOLD, CYAN, DIM, GREEN, RED, out
from outlast.errors import OutlastError
from outlast.session import Session

app = typer.Typer()

OWED = ["refund 1001 $25", "refund 1002 $40", "pickup 1003", "refund 1003 $480"]
_WAITING = exits.BY_STATUS["waiting"]


@app.command()
def demo() -> None:
    """Watch an agent survive kill -9. It needs no key and no network."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up on SIGTERM as on Ctrl-C.
    out.line(("Outlast: agents that outlive their process", BOLD))
    out.prose(
        "The model in this demo is scripted: it needs no key and no network. All else is real: each $ line is a "
        "process of its own, the ledger is a file, and the kills are SIGKILL."
    )
    with tempfile.TemporaryDirectory(prefix="outlast-demo-") as folder:
        stage = _Stage(Path(folder))
        _a_refund_in_doubt(stage)
        _a_sub_agent_and_an_approval(stage)
        stage.scene("The ledger", "Two processes were killed in mid-call, and the model asked for one refund twice.")
        check_ledger(stage.ledger())


def _a_refund_in_doubt(stage: "_Stage") -> None:
    stage.agent = agent = "shop:refunds"
    stage.scene("Kill it in mid-call", "The worst moment: the second refund is paid, and its tool has not returned.")
    stage.kill("refund 1002", "run", "Refund orders 1001 and 1002", "-A", agent, "-s", "ticket-1")

    stage.scene("See what is known", "The journal recorded each call before it began.")
    stage.outlast("show", "ticket-1")

    stage.scene("Resume", "The model asks for the refund again, as models do. Outlast holds that call.")
    stage.outlast("resume", "ticket-1", "-A", agent, expect=_WAITING)

    stage.scene("Settle the doubt", "A person finds the refund in the ledger. (A tool's verify function can do this.)")
    stage.ledger()
    stage.outlast("resolve", "ticket-1", stage.question("ticket-1"), "--happened", "--output", "Refunded $40.")
    stage.outlast("resume", "ticket-1", "-A", agent)


def _a_sub_agent_and_an_approval(stage: "_Stage") -> None:
    stage.agent = agent = "shop:returns"
    stage.scene("Kill a sub-agent in mid-work", "It has booked a courier, and is looking up the order.")
    stage.kill("look_up 1003", "run", "Order 1003 arrived broken", "-A", agent, "-s", "ticket-2")

    stage.scene(
        "Resume the whole tree",
        "The same sub-agent goes on, and books no second courier. Only its look-up, marked safe to retry, runs again. "
        "Then a refund above $100 needs approval.",
    )
    stage.outlast("resume", "ticket-2", "-A", agent, expect=_WAITING)

    stage.scene("Approve from another process", "Nothing is running now. This could be next week, after a deploy.")
    stage.outlast("approve", "ticket-2", stage.question("ticket-2"))
    stage.outlast("resume", "ticket-2", "-A", agent)


def check_ledger(entries: list[str]) -> None:
    if entries != OWED:
        raise OutlastError(f"The ledger is wrong. It should hold exactly: {'; '.join(OWED)}.")
    out.line("\n", ("✓ Checked: each refund was paid once, and one courier was booked.", f"{BOLD};{GREEN}"))


class _Stage:
    agent = ""

    def __init__(self, folder: Path) -> None:
        self._folder, self._store, self._scenes = folder, folder / "store", 0
        shutil.copy(Path(__file__).with_name("shop.py"), folder)

    def scene(self, title: str, story: str) -> None:
        if sys.stdout.isatty():
            time.sleep(0.5)
        self._scenes += 1
        out.line("\n", (f"━━ {self._scenes}. {title} ".ljust(out.width, "━"), BOLD))
        out.prose(story, DIM)

    def outlast(self, *arguments: str, expect: int = 0) -> None:
        with self._start(arguments) as process:
            try:
                code = process.wait()
            finally:
                process.kill()
        if code != expect:
            raise OutlastError(f"The demo expected exit code {expect} from that command, and got {code}.")

    def kill(self, moment: str, *arguments: str) -> None:
        ready = self._folder / "ready"
        with self._start(arguments, moment) as process:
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

    def question(self, session_id: str) -> str:
        return asyncio.run(Session(session_id, store=self._store).pending())[0].id

    def ledger(self) -> list[str]:
        text = (self._folder / "ledger.txt").read_text()
        out.line("\n", ("$ cat ledger.txt", f"{BOLD};{CYAN}"))
        out.write(text)
        return text.splitlines()

    def _start(self, arguments: tuple[str, ...], kill_at: str = "") -> "subprocess.Popen[bytes]":
        out.line("\n", (f"$ outlast {shlex.join(arguments)}", f"{BOLD};{CYAN}"))
        return subprocess.Popen(
            [sys.executable, "-m", "outlast.cli", *arguments],
            cwd=self._folder,
            env=os.environ | {"OUTLAST_STORE": str(self._store), "OUTLAST_AGENT": self.agent, "KILL_AT": kill_at},
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
        )
