"""An agent with one tool, to kill and resume.

    export OUTLAST_MODEL=anthropic:NAME    # or openai:NAME, or openai-chat:NAME for a local server
    REFUND_PAUSE=60 outlast run -A examples/refund.py:agent -s ticket-1 "Refund order 7 for 25 dollars."

While the tool pauses, kill the process with the command that it prints. Then:

    outlast show ticket-1
    outlast resume -A examples/refund.py:agent ticket-1
    cat ledger.txt
"""

import os
import sys
import time

from outlast import Agent, tool

MODEL = os.environ.get("OUTLAST_MODEL") or sys.exit(
    "Set OUTLAST_MODEL to anthropic:NAME, openai:NAME or openai-chat:NAME."
)
LEDGER = os.environ.get("REFUND_LEDGER", "ledger.txt")
PAUSE = float(os.environ.get("REFUND_PAUSE", "0"))


@tool(identity=["order"])
def refund(order: int, dollars: int) -> str:
    """Refund an order.

    Args:
        order: The order number.
        dollars: The amount to refund.
    """
    with open(LEDGER, "a") as ledger:
        print(f"refund {order} ${dollars}", file=ledger)
    if PAUSE:
        print(f"The refund is paid. Pausing for {PAUSE:g} s. To crash now: kill -9 {os.getpid()}", flush=True)
        time.sleep(PAUSE)
    return f"Refunded ${dollars} for order {order}."


agent = Agent(MODEL, name="refunds", instructions="Use the refund tool to refund orders. Be brief.", tools=[refund])
