"""python -m tests.simulation: run seeds, trace one, or show that each planted fault is caught."""

import argparse
import multiprocessing
import sys
import time
from collections import Counter
from contextlib import nullcontext
from functools import partial

from tests.simulation.mutants import MUTANTS
from tests.simulation.seeds import FAULTS, simulate

_Pool = multiprocessing.get_context("fork").Pool
"""With any other way to start, the workers cannot import a package's `__main__`, and the pool hangs."""
_BATCH = 100
_RAREST = 50
"""A planted fault must show in one of this many seeds, or its test could miss it by chance."""


def _run_batch(seeds):
    counts, failures = Counter(), []
    for outcome in map(simulate, seeds):
        counts.update(outcome.counts)
        if outcome.invariant:
            failures.append(str(outcome))
    return counts, failures


def run_seeds(seeds, processes):
    began, counts, failed = time.monotonic(), Counter(dict.fromkeys(FAULTS, 0)), 0
    batches = [seeds[start : start + _BATCH] for start in range(0, len(seeds), _BATCH)]
    with _Pool(processes) as pool:
        for batch_counts, failures in pool.imap(_run_batch, batches):
            counts.update(batch_counts)
            failed += len(failures)
            for failure in failures:
                print(failure, flush=True)
    rate = len(seeds) / (time.monotonic() - began)
    for name, count in sorted(counts.items()):
        print(f"{count:>12,}  {name}{'' if count else '  NEVER FIRED'}")
    print(f"{len(seeds):,} seeds from {seeds.start}, {failed} failed, {rate:.0f} a second.")
    if failed:
        print("To see one: python -m tests.simulation --seed SEED --trace")
    return not failed


def _catches(seeds, name):
    return list(MUTANTS[name].catches(len(seeds), seeds.start))


def run_mutants(seeds, processes):
    with _Pool(processes) as pool:
        all_common = True
        for name, caught in zip(MUTANTS, pool.imap(partial(_catches, seeds), MUTANTS), strict=True):
            common = len(caught) * _RAREST >= len(seeds)
            all_common &= common
            verdict = f"first at seed {caught[0]}{'' if common else '  TOO RARE'}" if caught else "MISSED"
            print(f"{name:36} {MUTANTS[name].invariant:38} {len(caught):>4}/{len(seeds)}  {verdict}", flush=True)
    return all_common


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seed", type=int, help="run this seed alone")
    parser.add_argument("--trace", action="store_true", help="print all that happens in --seed")
    parser.add_argument("--start", type=int, default=0, help="the first seed of a range")
    parser.add_argument("--count", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--processes", type=int, help="default: one for each core")
    parser.add_argument("--mutants", action="store_true", help="try each planted fault on --count seeds")
    parser.add_argument("--plant", choices=MUTANTS, help="run --seed with this fault planted")
    options = parser.parse_args()
    seeds = range(options.start, options.start + options.count)
    if options.seed is not None:
        with MUTANTS[options.plant].plant() if options.plant else nullcontext():
            outcome = simulate(options.seed, options.trace, options.plant and MUTANTS[options.plant].invariant)
        print(f"{outcome} (digest {outcome.digest[:16]})")
        return not outcome.invariant
    if options.trace or options.plant:
        parser.error("--trace and --plant need --seed")
    return (run_mutants if options.mutants else run_seeds)(seeds, options.processes)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
