"""A process that makes guarded payments, for tests to kill. Each payment is a line of a ledger file."""

import json
import os
import resource
import signal
import sys
import time
from pathlib import Path

from outlast import CallRefused, Guard, Happened, NotHappened, current_key, tool


def lines(ledger):
    return [line.split() for line in Path(ledger).read_text().splitlines()] if Path(ledger).exists() else []


def payment(ledger, verify=False, at=lambda point: None):
    def look_up(ctx, arguments):
        return Happened("paid") if ctx.idempotency_key in (key for _, key in lines(ledger)) else NotHappened()

    @tool(settle=0, verify=look_up if verify else None)
    def pay(order: str, note: str = "") -> str:
        at("before the effect")
        with open(ledger, "a") as file:
            file.write(f"{order} {current_key()}\n")
        at("after the effect")
        return "paid"

    return pay


def main(store, ledger, calls, die=None, pause=False, fill_disk=False):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def at(point):
        if fill_disk and point == "after the effect":
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        if fill_disk and point == "after the return":
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            time.sleep(60)  # It lives on, as a server's worker does.
        if point == die:
            os.kill(os.getpid(), signal.SIGKILL)
        while pause and point == "after the effect" and not os.path.exists(f"{ledger}.go"):
            time.sleep(0.01)

    guard, pay = Guard(store), payment(ledger, at=at)
    for order, how in calls:
        try:
            assert guard.call_sync(pay, {"order": order}, scope="thread 1", **how) == "paid"
        except CallRefused:
            at("at a notice")
            assert die != "by an exception at a notice"
            raise
    at("after the return")


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
