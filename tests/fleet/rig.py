"""Worker processes, a model server and a ledger, for the fleet's tests, demo and chaos run."""

import asyncio
import json
import os
import re
import sys
from collections import Counter
from pathlib import Path

from outlast.fleet import Fleet
from outlast.journal.postgres import PostgresStore
from tests.fleet import shop
from tests.support import forks
from tests.support.strict_server import Call, StrictServer

ROOT = Path(__file__).parents[2]
OUTLAST = [sys.executable, "-m", "outlast.cli"]
IMPORTS = [forks.PROVIDERS, "outlast.fleet.worker", "outlast.journal.postgres"]


def follow_the_plan(seen):
    """A stubborn model: for `<charge 7> <clerk refund 8>` it asks for each step until it sees it done or denied."""
    heard = "\n".join(item.text for item in seen.items if item.role != "assistant")
    plan = re.findall(r"<(clerk )?(\w+) ([\w-]+)>", "\n".join(item.text for item in seen.items if item.role == "user"))
    for delegated, name, order in plan:
        if f"done:{order}." not in heard:
            return Call("clerk", {"message": f"<{name} {order}>"}) if delegated else Call(name, {"order": order})
    return " ".join(f"done:{order}." for *_, order in plan)


async def until(condition, seconds=120):
    """The first true value of a function, plain or async."""
    async with asyncio.timeout(seconds):
        while not (found := await value if asyncio.iscoroutine(value := condition()) else value):
            await asyncio.sleep(0.02)
    return found


class Rig:
    """Runs within a `with` block, and kills its workers at the end."""

    def __init__(self, folder, url, temporal, heartbeat=3, script=follow_the_plan):
        self.folder, self.url, self.temporal, self.heartbeat = Path(folder), url, temporal, heartbeat
        self.store, self.model = PostgresStore(url), StrictServer(script, thinking=True, keep=50)
        self.fleet = Fleet(shop.agent, store=self.store)
        self.workers, self._logs = {}, {}

    def __enter__(self):
        (self.folder / "ledger").touch()
        self.model.__enter__()
        ours = {name: value for name, value in os.environ.items() if not name.startswith("TEMPORAL_")}
        settings = {"SHOP": str(self.folder), "OUTLAST_STORE": self.url, "TEMPORAL_CONFIG_FILE": os.devnull}
        self.env = ours | self.model.env() | settings
        return self

    def __exit__(self, *exception):
        for worker in self.workers.values():
            worker.kill()
            worker.wait()
        self.store.close()
        self.model.__exit__(*exception)

    def spawn(self, *options, agent="tests.fleet.shop:agent", **env):
        command = [*OUTLAST, "worker", "-A", agent, "--temporal", self.temporal.address]
        command += ["--heartbeat-timeout", str(self.heartbeat), *options]
        path = self.folder / f"worker-{len(self._logs)}.log"
        with path.open("wb") as log:
            worker = forks.Popen(command, cwd=ROOT, env=self.env | env, stdout=log, stderr=log, preload=IMPORTS)
        self.workers[worker.pid], self._logs[worker.pid] = worker, path
        return worker

    async def start(self, count=1, *options, **how):
        workers = [self.spawn(*options, **how) for _ in range(count)]
        for worker in workers:
            await until(lambda worker=worker: self.is_ready(worker))
        return workers

    def is_ready(self, worker):
        assert worker.poll() is None, self.log(worker)
        return "Working for" in self.log(worker)

    def log(self, worker):
        return self._logs[worker.pid].read_text()

    async def command(self, *arguments):
        options = {"cwd": ROOT, "env": self.env, "capture_output": True, "text": True, "timeout": 120}
        return await asyncio.to_thread(forks.run, [*OUTLAST, *arguments], **options)

    def session(self, id):
        return shop.agent.session(id, store=self.store)

    async def events(self, id, type):
        return [event async for event in self.session(id).events() if event.type == type]

    def ledger(self):
        return [json.loads(line) for line in (self.folder / "ledger").read_text().split("\n")[:-1]]

    def effects(self):
        """How often each order took effect. The carrier counts a key once, and the others count every request."""
        lines = enumerate(self.ledger())
        distinct = {line["key"] if line["kind"] == "ship" else number: line["order"] for number, line in lines}
        return Counter(distinct.values())

    def hold(self, order):
        (self.folder / f"hold-{order}").touch()

    def release(self, order):
        (self.folder / f"hold-{order}").unlink()

    async def busy_with(self, order, call=0):
        """The worker that made this call for the order, once it has."""
        lines = await until(lambda: [line for line in self.ledger() if line["order"] == order][call:])
        return self.workers[lines[0]["pid"]]
