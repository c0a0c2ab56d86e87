"""One measurement of one runtime, in a process of its own. Prints one line of JSON."""

import argparse
import asyncio
import json
import time

from workload import Run, adapter

WINDOW = 50


async def run_steps(peer, args):
    Run.begin(3)
    await peer.send("warmup", "speed")
    Run.begin(args.steps, args.cap)
    began, wall, cpu = time.time(), time.perf_counter(), time.process_time()
    answers = []
    for _ in range(args.turns):
        answers += await asyncio.gather(*(peer.send(f"s{n}", "speed") for n in range(args.sessions)))
    wall, cpu, stamps = time.perf_counter() - wall, time.process_time() - cpu, Run.stamps
    capped = len(stamps) < args.steps * args.sessions * args.turns
    if not all(answer.startswith("done") for answer in answers) or (capped and wall < args.cap):
        raise SystemExit(f"The script did not run to its end: {answers[:3]}")
    ends = range(WINDOW - 1, len(stamps), WINDOW) if args.sessions == 1 else ()
    return {
        "steps": len(stamps),
        "capped": capped,
        "cpu_ms": cpu * 1000 / len(stamps),
        "wall_ms": wall * 1000 / len(stamps),
        "curve": [(stamps[end] - stamps[end - WINDOW + 1]) * 1000 / (WINDOW - 1) for end in ends],
        "span": [began, time.time()],
    }


async def reopen(peer):
    wall, cpu = time.perf_counter(), time.process_time()
    if not await peer.load("s0"):
        raise SystemExit("The session is empty.")
    return {"reopen_ms": (time.perf_counter() - wall) * 1000, "reopen_cpu_ms": (time.process_time() - cpu) * 1000}


async def main(args):
    module, variant = adapter(args.peer)
    async with module.connect(args.path, args.url, variant) as peer:
        figures = await (reopen(peer) if args.reopen else run_steps(peer, args))
    print(json.dumps(figures))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer")
    parser.add_argument("path")
    parser.add_argument("--url")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--sessions", type=int, default=1)
    parser.add_argument("--turns", type=int, default=1)
    parser.add_argument("--cap", type=float, default=float("inf"), help="seconds after which the script ends early")
    parser.add_argument("--reopen", action="store_true")
    asyncio.run(main(parser.parse_args()))
