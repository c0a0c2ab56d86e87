"""Measure Outlast beside its rivals, each measurement in a fresh process, and print the figures.

Figures are kept in benchmarks/results/. A run of some sections or runtimes replaces only theirs.
"""

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import crash
import report
from processes import GUARDED, HERE, NAMES, RESULTS, RIVALS, Failed, command, figures_from, mock_server, scratch

FULL = {"step": 1000, "http": 500, "sessions": 200, "long": 10_000, "many": 10_000, "children": 100, "cancel": 20}
FULL |= {"compaction": 20_000, "repeats": 3, "short": 50, "turns": 100}
QUICK = {"step": 100, "http": 20, "sessions": 5, "long": 1000, "many": 200, "children": 10, "cancel": 3}
QUICK |= {"compaction": 2000, "repeats": 1, "short": 10, "turns": 5}
STEPS_A_SESSION = 10
CAP_SECONDS = {"step": 60, "http": 30, "concurrent": 25}
CHEAP_SECONDS = 10
"""A rival repeats a measurement that takes less."""


def speed(peer, folder, *args, prefix=(), store=None):
    return figures_from([*prefix, *command(peer, "speed_worker.py", peer, store or folder / "store", *args)])


def cap(section, peer):
    """A rival's cost grows with the history, so stopping it early flatters it."""
    return ("--cap", CAP_SECONDS[section]) if peer in RIVALS else ()


def median(rows):
    """The median of each figure, and of each point of a curve."""
    if isinstance(rows[0], dict):
        return {key: median([row[key] for row in rows]) for key in rows[0]}
    if isinstance(rows[0], list):
        return [median(points) for points in zip(*rows, strict=True)]
    return statistics.median_low(rows)


def message_bytes(steps):
    """The session's calls and results as compact Chat Completions JSON."""
    total = 0
    for i in range(1, steps + 1):
        call = {"id": f"c{i}", "type": "function", "function": {"name": "noop", "arguments": f'{{"i":{i}}}'}}
        result = {"role": "tool", "tool_call_id": f"c{i}", "content": "x" * 1024}
        total += len(json.dumps([{"role": "assistant", "tool_calls": [call]}, result], separators=(",", ":")))
    return total


def one_session(peer, steps, repeats):
    with scratch() as folder:
        row = speed(peer, folder, "--steps", steps, *cap("step", peer))
        row["disk_bytes"] = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        row["message_bytes"] = message_bytes(row["steps"])
        if peer != "floor":
            row |= median([speed(peer, folder, "--reopen") for _ in range(repeats)])
        return row


def step(peer, size):
    return one_session(peer, size["step"], size["repeats"])


def short(peer, size):
    with scratch() as folder:
        return speed(peer, folder, "--steps", size["short"])


def defaults(peer, size):
    with scratch() as folder:
        return speed("outlast:defaults", folder, "--steps", size["step"])


def turns(peer, size):
    with scratch() as folder:
        return speed(peer, folder, "--steps", 1, "--turns", size["turns"])


def long(peer, size):
    return one_session(peer, size["long"], size["repeats"])


def http(peer, size):
    with scratch() as folder, mock_server() as url:
        return speed(peer, folder, "--steps", size["http"], "--url", url, *cap("http", peer))


def concurrent(peer, size, store=None):
    with scratch() as folder:
        sizes = ("--steps", STEPS_A_SESSION, "--sessions", size["sessions"])
        return speed(peer, folder, *sizes, *cap("concurrent", peer), store=store)


def postgres(peer, size):
    sys.path.append(str(HERE.parent))
    from tests.support.postgres import Cluster

    with Cluster() as cluster:
        return concurrent(peer, size, cluster.url())


def syncs(peer, size):
    """Count the syncs of a session over HTTP, and check that nothing but the mock is called."""
    with scratch() as folder, mock_server() as url:
        trace = [
            "strace",
            "-f",
            "-ttt",
            "--seccomp-bpf",
            "-e",
            "trace=fsync,fdatasync,connect",
            "-o",
            f"{folder}/trace",
        ]
        row = speed(peer, folder, "--steps", min(size["http"], 50), "--url", url, prefix=trace)
        calls = (folder / "trace").read_text()
    if others := [call for call in re.findall(r"connect\(.*AF_INET.*", calls) if '"127.0.0.1"' not in call]:
        raise Failed(f"It called another host: {others[0]}")
    times = map(float, re.findall(r"(\d+\.\d+) f(?:data)?sync\(", calls))
    return {"syncs": sum(row["span"][0] <= at <= row["span"][1] for at in times) / row["steps"]}


def alone(name, count, folder=None):
    with scratch() as fresh:
        return figures_from(command("outlast", "alone.py", name, (folder or fresh) / "store", count))


def many(peer, size):
    with scratch() as folder:
        return alone("waiting", size["many"], folder) | alone("listing", size["many"], folder)


def children(peer, size):
    return {name: alone(name, size["children"]) for name in ("children", "separate")}


def cancel(peer, size):
    return alone("cancel", size["cancel"])


def compaction(peer, size):
    return alone("compaction", size["compaction"])


RUNTIMES = ["outlast", *RIVALS]
TIMED = {  # section -> who runs it, and whether it is repeated
    step: (["outlast", "floor", *RIVALS], True),
    short: (["outlast", "floor", *RIVALS], True),
    defaults: (["outlast"], True),
    turns: (RUNTIMES, True),
    http: (RUNTIMES, True),
    concurrent: (["outlast", "floor", *RIVALS], True),
    postgres: ([peer for peer in RUNTIMES if peer != "pi"], True),
    long: (["outlast"], True),
    many: (["outlast"], False),
    children: (["outlast"], True),
    cancel: (["outlast"], False),
    compaction: (["outlast"], False),
}
SECTIONS = [*(section.__name__ for section in TIMED), "syncs", "crash"]


def machine():
    def output(*command):
        return subprocess.run(command, capture_output=True, text=True, cwd=HERE).stdout.strip()

    if sys.platform == "linux":
        names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        cpu, disk = names[0] if names else platform.machine(), output("df", "--output=fstype", ".").split()[-1]
    else:
        cpu, disk = output("sysctl", "-n", "machdep.cpu.brand_string"), "the default file system"
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return (
        f"{cpu}, {os.cpu_count()} cores, {memory:.0f} GiB, {platform.system()} on {disk}, "
        f"Python {platform.python_version()}, Outlast {version('outlast')}"
    )


def measure(sections, peers, size, keep):
    def attempt(function, *args):
        try:
            return function(*args)
        except Failed as error:
            print(f"{function.__name__} failed for {args[0]}: {error}", file=sys.stderr)
            return None

    for section, (entrants, repeats) in TIMED.items():
        if section.__name__ not in sections:
            continue
        rows, start = {peer: [] for peer in entrants if peer in peers}, time.monotonic()
        due = list(rows)
        for _ in range(size["repeats"] if repeats else 1):  # In turns, so that drift hits all alike.
            for peer in list(due):
                rows[peer].append(row := attempt(section, peer, size))
                if row is None or (peer in RIVALS and row["wall_ms"] * row["steps"] > CHEAP_SECONDS * 1000):
                    due.remove(peer)
        for peer, each in rows.items():
            keep(section.__name__, peer, None if None in each else median(each))
        print(f"{section.__name__}: {time.monotonic() - start:.0f} s", file=sys.stderr)

    with ThreadPoolExecutor(4) as pool:  # These are not timed, so they overlap.
        runtimes, jobs = [peer for peer in RUNTIMES if peer in peers], []
        if "syncs" in sections:
            jobs += [("syncs", peer, pool.submit(attempt, syncs, peer, size)) for peer in runtimes]
        if "crash" in sections:
            guarded = [peer for peer in GUARDED if peer in peers]
            jobs += [("holds", peer, pool.submit(attempt, crash.count_needless_holds, peer)) for peer in guarded]
            killed = [*runtimes, *guarded]
            cases = [(peer, case) for case in crash.CASES for peer in killed if (peer, case) not in crash.NOT_MEASURED]
            jobs += [(f"crash/{case}", peer, pool.submit(attempt, crash.run_case, peer, case)) for peer, case in cases]
        for section, peer, job in jobs:
            keep(section, peer, job.result())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)} (default: all)")
    parser.add_argument(
        "--only", action="append", choices=NAMES | GUARDED, help="measure this runtime; may be repeated"
    )
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that the benchmarks work")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    RESULTS.mkdir(exist_ok=True)
    path, size = (RESULTS / "quick.json", QUICK) if args.quick else (RESULTS / "full.json", FULL)
    results = json.loads(path.read_text()) if path.exists() else {}
    run, failures = {"run": f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S}", "machine": machine()}, []

    def keep(section, peer, row):
        if row is None:
            failures.append(f"{section} for {peer}")
            results.get(section, {}).pop(peer, None)
        else:
            results.setdefault(section, {})[peer] = row | run
        path.write_text(json.dumps(results, indent=1))

    measure(args.sections or SECTIONS, args.only or NAMES | GUARDED, size, keep)
    print("\n\n".join(filter(None, report.blocks(results).values())))
    if args.quick:
        print("\nThese are quick sizes, not those that the tables name. The figures mean nothing.")
    if failures:
        sys.exit(f"Not measured: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
