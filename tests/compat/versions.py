"""Runs the shop under one version of Outlast, and judges what it did."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tests.support import forks
from tests.support.postgres import skip_the_grace

ROOT = Path(__file__).parents[2]
KILLED = "killed"


def python(source, *arguments, preload=()):
    """A process that imports `outlast` from this folder."""
    env = os.environ | {"PYTHONPATH": str(source)}
    return forks.Popen([sys.executable, *arguments], cwd=ROOT, env=env, stdout=subprocess.PIPE, preload=preload)


@dataclass(frozen=True)
class Version:
    source: Path
    store: str
    folder: Path
    """Where the shop keeps its ledger."""

    def start(self, action, *arguments, **options):
        """Call a method of `Shop` in a new process. The options are for its constructor."""
        if "://" in self.store:
            skip_the_grace(self.store)
        job = [str(self.source), action, arguments, {"store": self.store, "folder": str(self.folder), **options}]
        program = "from tests.compat.shop import main; main()"
        preload = ["tests.compat.shop", "outlast.journal.postgres"]
        return python(self.source, "-c", program, json.dumps(job), preload=preload)

    def __call__(self, action, *arguments, **options):
        return outcome(self.start(action, *arguments, **options))

    def ledger(self):
        path = self.folder / "ledger"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def effects(self):
        """How often each order was paid. The service behind `again` honours keys, and the others pay every request."""
        lines = enumerate(self.ledger())
        distinct = {line["key"] if line["tool"] == "again" else number: line["order"] for number, line in lines}
        assert all(line["allowed"] for line in self.ledger()), "a call ran unapproved"
        return Counter(distinct.values())


def outcome(process):
    """What the method returned, as JSON has it, or `KILLED`."""
    with process:
        try:
            printed = process.communicate(timeout=120)[0]
        finally:
            process.kill()
    if process.returncode == -signal.SIGKILL:
        return KILLED
    assert process.returncode == 0, "the process failed: its traceback is in the captured standard error"
    return json.loads(printed)
