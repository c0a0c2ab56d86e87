"""Kill the busy one of two workers, and watch the other take over: python -m tests.fleet.demo"""

import asyncio
import sys
import tempfile
import time

import pytest

from outlast import Happened
from tests.fleet.rig import Rig
from tests.support.postgres import Cluster
from tests.support.temporal import Temporal


async def demo(rig):
    print("Workers:", *(worker.pid for worker in await rig.start(2)))
    rig.hold("order-7")
    request = await rig.fleet.submit("<charge order-7> <ship order-7-parcel>", session="demo")
    victim = await rig.busy_with("order-7")
    victim.kill()
    killed = time.time()
    print(f"Worker {victim.pid} charged order-7, and was killed before it could record that.")

    [pending] = (await rig.fleet.result("demo", request)).pending
    resumed = next(ts for event in await rig.events("demo", "in_flight_start") if (ts := event.ts.timestamp()) > killed)
    print(f"The other took over after {resumed - killed:.1f} s, with a heartbeat timeout of {rig.heartbeat} s.")
    print(f"The model asked to charge again, and the call is held:\n  {pending.message.partition(' A new')[0]}")

    [line] = [line for line in rig.ledger() if line["key"] == pending.idempotency_key]
    print(f"The ledger has the key {line['key']}, so the answer is Happened.")
    await rig.session("demo").resolve(pending.id, Happened("done:order-7."))
    print(f"The turn is {(await rig.fleet.result('demo', request)).status}. The ledger:")
    for line in rig.ledger():
        print(f"  {line['kind']:7} {line['order']:15} by worker {line['pid']}")
    return rig.effects() == {"order-7": 1, "order-7-parcel": 1}


def run(main, **options):
    """Give `main` a rig with servers of its own, and exit with its verdict."""
    try:
        cluster, temporal = Cluster(), Temporal()
    except pytest.skip.Exception as missing:
        sys.exit(f"{missing.msg}: see docs/how-to/deployment.md.")
    with cluster, temporal, tempfile.TemporaryDirectory() as folder:  # noqa: SIM117
        with Rig(folder, cluster.new_database(), temporal, **options) as rig:
            sys.exit(not asyncio.run(main(rig)))


if __name__ == "__main__":
    run(demo)
