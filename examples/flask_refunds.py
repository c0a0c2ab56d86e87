"""A refund desk in Flask, to kill half-way.

    pip install flask gunicorn
    export OUTLAST_MODEL=anthropic:NAME    # or openai:NAME, or openai-chat:NAME for a local server
    REFUND_PAUSE=20 gunicorn --pythonpath examples --workers 2 --threads 8 flask_refunds:app
    curl localhost:8000/tickets/t1 -H 'Idempotency-Key: 1' -d 'text=Refund order 7 for 25 dollars.'

While the tool pauses, kill the worker with the command that it prints, and send the same request again. It finishes
the turn, and ledger.txt has one refund. The app has no login, so keep it on your own machine.
"""

import os
import sys
import time

from flask import Flask, request

from outlast import (
    Agent,
    Happened,
    NotHappened,
    RequestConflict,
    SessionBusy,
    SessionNotFound,
    ToolContext,
    UsageError,
    sync,
    tool,
)

MODEL = os.environ.get("OUTLAST_MODEL") or sys.exit(
    "Set OUTLAST_MODEL to anthropic:NAME, openai:NAME or openai-chat:NAME."
)
PAUSE = float(os.environ.get("REFUND_PAUSE", "0"))


def look_in_ledger(arguments: dict, ctx: ToolContext) -> Happened | NotHappened:
    with open("ledger.txt", "a+") as ledger:
        ledger.seek(0)
        return Happened("Refunded.") if ctx.idempotency_key in ledger.read() else NotHappened()


# A write to a local file cannot land after its process has died, so there is nothing to wait for: settle=0.
@tool(identity=["order"], verify=look_in_ledger, settle=0)
def refund(order: int, dollars: int, ctx: ToolContext) -> str:
    """Refund an order."""
    with open("ledger.txt", "a") as ledger:
        print(f"refund {order} ${dollars} {ctx.idempotency_key}", file=ledger)
    if PAUSE:
        print(f"The refund is paid. Pausing for {PAUSE:g} s. To crash now: kill -9 {os.getpid()}", flush=True)
        time.sleep(PAUSE)
    return "Refunded."


agent = Agent(MODEL, name="refunds", instructions="Use the refund tool to refund orders. Be brief.", tools=[refund])
app = Flask(__name__)


@app.post("/tickets/<ticket>")
def say(ticket: str):
    result = agent.run_sync(request.form["text"], session=ticket, request_id=request.headers["Idempotency-Key"])
    return {"status": result.status, "answer": result.output}


@app.get("/tickets/<ticket>")
def show(ticket: str):
    result = agent.session(ticket).sync.result()
    return {"status": result.status, "answer": result.output}


@app.get("/tickets")
def tickets():
    return {summary.id: summary.state for summary in sync.sessions(agent=agent.name)}


for kind, status in {UsageError: 400, SessionNotFound: 404, SessionBusy: 409, RequestConflict: 422}.items():
    app.register_error_handler(kind, lambda error, status=status: ({"error": type(error).__name__}, status))
