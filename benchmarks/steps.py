"""Steps, beside DBOS and Temporal: what a kill does to a ledger, CPU a step, and what entering a body again costs.

    make bench-steps

Temporal's rows need the `temporal` command. All times are CPU times.
"""

import argparse
import asyncio
import json
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from outlast import Agent, ToolContext, tool
from outlast.testing import Clock, ScriptedModel, ToolCall

HERE = Path(__file__).resolve().parent


class Runtime(NamedTuple):
    label: str
    python: str
    module: str
    settings: dict[str, Any]
    timed: bool = True

    def run(self, **job: Any) -> dict[str, Any]:
        command = [self.python, "-m", f"step_runtimes.{self.module}", json.dumps(self.settings | job)]
        done = subprocess.run(command, cwd=HERE, capture_output=True, text=True, timeout=900, check=False)
        if done.returncode != (-signal.SIGKILL if "kill" in job else 0):
            raise RuntimeError(f"{self.label} ended with {done.returncode}:\n{done.stderr}")
        return {} if "kill" in job else json.loads(done.stdout.splitlines()[-1])


def runtimes(only: list[str], rivals: str, stack: ExitStack) -> Iterator[Runtime]:
    if "outlast" in only:
        yield Runtime("Outlast", sys.executable, "outlast_", {})
        yield Runtime("Outlast, with verify", sys.executable, "outlast_", {"verify": True}, timed=False)
    if "dbos" in only:
        yield Runtime("DBOS", rivals, "dbos_", {})
    if "temporal" in only:
        sys.path.append(str(HERE.parent))
        from tests.support.temporal import Temporal

        server = stack.enter_context(Temporal())
        settings = {"address": server.address, "server_pid": server._server.pid}
        yield Runtime("Temporal", rivals, "temporal_", settings)
        yield Runtime("Temporal, one attempt", rivals, "temporal_", settings | {"attempts": 1}, timed=False)


def kills(runtime: Runtime) -> str:
    """Kill a three-step tool in each step, before and after the effect, and start it again."""
    repeated, endings = 0, Counter[str]()
    for kill in [(number, when) for number in range(3) for when in ("before", "after")]:
        with tempfile.TemporaryDirectory() as folder:
            (ledger := Path(folder, "ledger")).touch()
            runtime.run(folder=folder, steps=3, kill=kill)
            status = runtime.run(folder=folder, steps=3)["status"]
            effects = ledger.read_text().split()
        if status == "completed" and set(effects) != {"0", "1", "2"}:
            raise RuntimeError(f"{runtime.label} completed with the ledger {effects}.")
        repeated += len(effects) - len(set(effects))
        endings[status] += 1
    return f"| {runtime.label} | {repeated} | {', '.join(f'{status}: {n}' for status, n in endings.items())} |"


def cpu(runtime: Runtime, steps: int, repeats: int) -> str:
    runs = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            runs.append(runtime.run(folder=folder, steps=steps, warm_up=True))
    own, server = (statistics.median(run[name] for run in runs) / steps * 1000 for name in ("cpu", "server_cpu"))
    return f"| {runtime.label} | {own:.2f} | {f'{server:.2f}' if server else 'none'} |"


async def reentry(steps: int, waits: int) -> list[float]:
    """The CPU of each run of one tool. Each uses a new session object, and so reads the journal as a restart would."""

    @tool
    async def step(number: int) -> int:
        return number

    @tool(resumable=True)
    async def job(ctx: ToolContext) -> None:
        for number in range(1, steps + 1):
            await ctx.step("step", step, number=number)
            if number * waits // steps > (number - 1) * waits // steps:
                await ctx.sleep("sleep", 60)

    agent, costs = Agent(ScriptedModel([ToolCall("1", "job", {}), "Done."]), tools=[job]), []
    with tempfile.TemporaryDirectory() as folder, Clock() as clock:
        for _ in range(waits + 1):
            began = time.process_time()
            result = await agent.run("Go.", session="s", request_id="1", store=folder)
            costs.append(time.process_time() - began)
            clock.advance(60)
    if result.status != "completed":
        raise RuntimeError(f"The tool ended as {result.status}.")
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", default=["kills", "cpu", "reentry"], help="kills, cpu or reentry")
    parser.add_argument("--only", action="append", choices=["outlast", "dbos", "temporal"])
    parser.add_argument("--rivals", default=HERE.parent / ".venv-rivals/bin/python", help="the rivals' Python")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--waits", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if strange := set(options.sections) - {"kills", "cpu", "reentry"}:
        parser.error(f"there is no section {min(strange)}")
    with ExitStack() as stack:
        only = options.only or ["outlast", "dbos", "temporal"] if set(options.sections) != {"reentry"} else []
        chosen = list(runtimes(only, str(Path(options.rivals).absolute()), stack))
        if "kills" in options.sections:
            print("| Six kills of a three-step tool | Effects repeated | After the restart |\n|---|---|---|")
            for runtime in chosen:
                print(kills(runtime), flush=True)
        if "cpu" in options.sections:
            print(f"\n| CPU a step, over {options.steps:,} | Process, ms | Server, ms |\n|---|---|---|")
            for runtime in filter(lambda runtime: runtime.timed, chosen):
                print(cpu(runtime, options.steps, options.repeats), flush=True)
    if "reentry" in options.sections:
        asyncio.run(reentry(5, 1))  # So that no import is counted.
        [straight], costs = (asyncio.run(reentry(options.steps, waits)) for waits in (0, options.waits))
        print(
            f"\nA tool of {options.steps:,} steps takes {straight:.2f} s with no wait, and {sum(costs):.2f} s with "
            f"{options.waits}. Its last wake, which reads the journal and replays every step, takes "
            f"{costs[-1] * 1000:.0f} ms."
        )


if __name__ == "__main__":
    main()
