"""The same multi-step tool in each runtime. `steps.py` runs each module here as a process of its own."""

import json
import os
import signal
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

JOB = json.loads(sys.argv[1])
"""`folder`, `steps`, and perhaps `kill`, which names a step and says `before` or `after` its effect."""
FOLDER = Path(JOB["folder"])
LEDGER = FOLDER / "ledger"
WARM_UP = 5


def effect(number: int) -> int:
    """Add a line to the ledger, which drops no repeat."""
    if JOB.get("kill") == [number, "before"]:
        os.kill(os.getpid(), signal.SIGKILL)
    with LEDGER.open("a") as ledger:
        print(number, file=ledger)
    if JOB.get("kill") == [number, "after"]:
        os.kill(os.getpid(), signal.SIGKILL)
    return number


def _server_cpu() -> float:
    if "server_pid" not in JOB:
        return 0
    fields = Path(f"/proc/{JOB['server_pid']}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def report(run: Callable[[str, int], Awaitable[str]]) -> None:
    """`run(id, steps)` starts the tool, or goes on with it, and returns how it ended."""
    if JOB.get("warm_up"):
        await run("warm-up", WARM_UP)
    own, server = time.process_time(), _server_cpu()
    status = await run("job", JOB["steps"])
    print(json.dumps({"status": status, "cpu": time.process_time() - own, "server_cpu": _server_cpu() - server}))
