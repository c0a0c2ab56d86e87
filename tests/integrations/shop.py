"""One process of a kill test: shop.py APP guarded|stock PLAN ACTION [MOMENT]. It prints how often it was held."""

import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from outlast import Happened, NotHappened
from tests.integrations.apps import APPS
from tests.support.ledger import Ledger

PLANS = {"one": ["A"], "parallel": ["ABC"], "series": ["A", "B"]}
"""The orders that each reply charges. The kill comes at the last order."""


def settle(app, ledger, output):
    """Answer truthfully through Outlast, and resume, until the run no longer pauses. Returns the number of pauses."""
    for pauses in range(5):
        if output is not None:
            return pauses
        for pending in app.pending()[:1]:  # Another process may have been quicker.
            order = pending.arguments["order"]
            if pending.kind == "approval":
                app.decide("deny", pending.id, f"We have charged {order}.")
            else:
                app.decide(
                    "resolve", pending.id, Happened(f"charged {order}.") if order in ledger.orders() else NotHappened()
                )
        output = app.resume()
    raise AssertionError(f"The run still pauses: {app.holds}")


def main(name, guarded, plan, action, moment=None):
    ledger, last, finished = Ledger("ledger"), PLANS[plan][-1][-1], []

    def die_if(now):
        if moment == now:
            os.kill(os.getpid(), signal.SIGKILL)

    def charge(order: str, memo: str) -> str:
        """Charge the customer for an order."""
        if order != last:
            ledger.add(order)
            return f"charged {order}."
        if moment:
            wait_for_the_others()
        die_if("before")
        ledger.add(order)
        die_if("after")
        if action == "race":
            time.sleep(0.3)
        finished.append(order)
        return f"charged {order}."

    def wait_for_the_others():
        while len(ledger.orders()) < len("".join(PLANS[plan])) - 1:
            time.sleep(0.01)
        while guarded == "guarded" and len(journal()) < len(ledger.orders()):
            time.sleep(0.01)

    def journal():
        return [path for path in Path("store").glob("*.jsonl") for _ in range(path.read_text().count('"call_result"'))]

    def script(results):
        """It asks again for each charge that it sees no success for."""
        if finished:
            die_if("replying")
        memo = "second try" if action == "reword" else "thanks"
        for orders in PLANS[plan]:
            if due := [order for order in orders if f"charged {order}." not in " ".join(results)]:
                return [("charge", {"order": order, "memo": memo}) for order in due]
        return "Done."

    app = APPS[name](
        ".", script, [charge], guarded=guarded == "guarded", returned=lambda: finished and die_if("returned")
    )
    if action == "race":
        Path(f"ready-{os.getpid()}").touch()
        while len(list(Path().glob("ready-*"))) < 2:
            time.sleep(0.005)
        print(app.resume())
    else:
        print(settle(app, ledger, app.resume() if action == "resume" else app.send("Go.")))


def warm_up():
    """Do each framework's lazy imports once, so that no forked process has to."""
    for name in ("langchain", "graph", "pydantic-ai", "openai-agents"):
        with tempfile.TemporaryDirectory() as folder:

            def look(order: str) -> str:
                """Look an order up."""
                return "found"

            APPS[name](folder, lambda results: "Done." if results else [("look", {"order": "A"})], [look]).send("Go.")


if __name__ == "__main__":
    main(*sys.argv[1:])
