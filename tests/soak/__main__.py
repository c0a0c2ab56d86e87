"""Kill real workers at random, and let a ledger outside Outlast judge what their sessions did."""

import argparse
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.soak.shop import judge, script, work
from tests.support.ledger import read
from tests.support.strict_server import PROTOCOLS, StrictServer
from tests.support.victims import Nursery

MEAN_BYTES_BETWEEN_KILLS = 2_000


class Lane:
    """A store with one session for each protocol, and the worker that runs them all at once."""

    def __init__(self, folder):
        self.folder, self.victim, self.kept = folder, None, {}
        folder.mkdir()

    def size(self):
        return sum(path.stat().st_size for path in self.folder.glob("*.jsonl"))

    def check_nothing_is_lost(self):
        now = {path: path.read_bytes() for path in self.folder.glob("*.jsonl")}
        assert all(now[path].startswith(data) for path, data in self.kept.items()), f"{self.folder} lost a record"
        self.kept = {path: data[: data.rfind(b"\n") + 1] for path, data in now.items()}

    def in_flight(self):
        """The type of the last record of each journal that this worker wrote to, and left in flight."""
        grown = [path for path in self.folder.glob("*.jsonl") if path.stat().st_size > len(self.kept.get(path, b""))]
        lasts = [records[-1]["type"] for path in grown if (records := read(path))]
        return [type for type in lasts if type != "in_flight_end"]


def soak(folder, kills, workers, seconds, rng):
    figures, places, deadline = Counter(), Counter(), time.monotonic() + seconds
    with StrictServer(script, thinking=True, keep=1) as server, Nursery() as nursery:
        lanes, made = [], 0
        while lanes or figures["kills on live work"] < kills:
            killing = figures["kills on live work"] < kills
            assert time.monotonic() < deadline, f"out of time: {dict(figures)}"
            assert server.refusals == []
            if killing and len(lanes) < workers:
                lanes.append(Lane(folder / str(made := made + 1)))
            for lane in list(lanes):
                if lane.victim is None:
                    # A kill waits for some random progress, so it lands on work however slow the machine is.
                    lane.fatal_size = lane.size() + 1 + rng.expovariate(1 / MEAN_BYTES_BETWEEN_KILLS)
                    lane.victim = nursery.start(work, lane.folder, env=server.env())
                elif killing and lane.size() >= lane.fatal_size:
                    time.sleep(rng.uniform(0, 0.004))
                    killed, lane.victim = lane.victim.kill(), None
                    landed = killed and lane.in_flight()
                    lane.check_nothing_is_lost()
                    figures["kills on live work" if landed else "kills that came too late"] += 1
                    places.update(landed or ())
                    if landed and figures["kills on live work"] % 100 == 0:
                        print(f"{figures['kills on live work']} kills", file=sys.stderr, flush=True)
                elif lane.victim.code is not None:
                    assert lane.victim.result() == ["Done."] * len(PROTOCOLS), lane.folder
                    lane.check_nothing_is_lost()
                    for protocol in PROTOCOLS:
                        figures.update(judge(lane.folder, protocol))
                    lanes.remove(lane)
                    shutil.rmtree(lane.folder)
            time.sleep(0.004)
        assert server.refusals == []
    return figures, places


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=1800, help="fail if it takes longer")
    options, began = parser.parse_args(), time.monotonic()
    folder = Path(tempfile.mkdtemp(prefix="outlast-soak-"))
    print(f"A failure leaves its journals and ledgers in {folder}.", flush=True)
    figures, places = soak(folder, options.kills, options.workers, options.seconds, random.Random())
    shutil.rmtree(folder)
    for name, count in figures.items():
        print(f"{count:8} {name}")
    print("Last records of the journals in flight at a kill:", ", ".join(f"{t} {n}" for t, n in places.most_common()))
    print(
        f"No effect was repeated or missed, no record lost, and no request refused. {time.monotonic() - began:.0f} s."
    )


if __name__ == "__main__":
    main()
