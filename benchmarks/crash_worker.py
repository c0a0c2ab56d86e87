"""One process's part in a crash case: crash_worker.py PEER FOLDER URL ACTION PLAN"""

import asyncio
import json
import os
import sys
import time
from pathlib import Path

from workload import adapter


async def attempt(call):
    try:
        return {"answer": await asyncio.wait_for(call, 90)}
    except Exception as error:
        return {"error": type(error).__name__, "detail": str(error)[:200]}


async def main(name, folder, url, action, plan):
    folder = Path(folder)
    module, variant = adapter(name)
    if action == "race":  # Both processes finish importing, then open the store together.
        (folder / f"ready-{os.getpid()}").touch()
        while len(list(folder.glob("ready-*"))) < 2:
            time.sleep(0.005)
    async with module.connect(folder / "store", url, variant, crash=True) as peer:
        if action == "start":
            outcomes = [{"answer": await peer.send("s", plan)}]
        elif action == "again":
            outcomes = [await attempt(peer.send("another", plan))]
        elif action == "no-fault":
            outcomes = [{"answer": await peer.send("s", each)} for each in plan.split()]
        elif action == "message":
            outcomes = [await attempt(peer.send("s", text)) for text in ("status?", "again?")]
            if hasattr(peer, "settle"):
                await peer.settle("s")
        else:
            outcomes = [await attempt(peer.resume("s"))]
        print(json.dumps(outcomes), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
