"""A batch: post many invoices, under a rate limit, and survive a kill at any point.

    export OUTLAST_MODEL=anthropic:NAME    # or openai:NAME, or openai-chat:NAME for a local server
    python examples/invoices.py 300

Kill it, and run the same command again. Each invoice has a session of its own, so what is finished costs nothing the
second time. Every invoice ends up once in `books.txt`, or is named in the report. If the books lack those, run:

    outlast resolve --tool post_invoice --not-happened --follow-up
"""

import asyncio
import os
import sys
import time

import typer

import outlast
from outlast import Agent, Cap, OutlastError, tool

MODEL = os.environ.get("OUTLAST_MODEL") or sys.exit(
    "Set OUTLAST_MODEL to anthropic:NAME, openai:NAME or openai-chat:NAME."
)
SESSIONS_AT_ONCE = 20


# A call that waits for its place or its turn has not started, so a kill leaves at most four in doubt.
@tool(identity=["invoice"], once=True, concurrency=4, caps=[Cap(20, per=1, wait=True)])
def post_invoice(invoice: int) -> str:
    """Post an invoice to the books."""
    with open("books.txt", "a") as books:
        print(invoice, file=books)
    time.sleep(0.05)  # The accounting service takes a moment to answer.
    return f"Posted invoice {invoice}."


agent = Agent(MODEL, name="invoices", instructions="Post the invoice that you are given.", tools=[post_invoice])


async def post(invoice: int) -> str | None:
    """What is wrong with this invoice, if anything."""
    session = agent.session(f"invoice-{invoice}")
    try:
        await session.run(f"Post invoice {invoice}.", request_id="post", wait=True)
        result = await session.resume(wait=True)  # A person may have asked for a follow-up since the last run.
    except OutlastError as error:
        return str(error)
    if result.unknown:
        return "its outcome is unknown"
    if result.status != "completed":
        return f"its turn is {result.status}: {result.reason or 'a person must decide'}"
    # A model's answer is no proof, so ask the ledger.
    done = await outlast.effects(str(invoice), tool="post_invoice", state="done")
    return None if any(effect.arguments["invoice"] == invoice for effect in done) else "it was not posted"


async def main(count: int) -> int:
    places, problems = asyncio.Semaphore(SESSIONS_AT_ONCE), {}
    with typer.progressbar(length=count, label="Posting", file=sys.stderr) as progress:

        async def one(invoice: int) -> None:
            async with places:
                if problem := await post(invoice):
                    problems[invoice] = problem
            progress.update(1)

        await asyncio.gather(*map(one, range(1001, 1001 + count)))
    print(f"Posted {count - len(problems)} of {count}.")
    for invoice, problem in sorted(problems.items()):
        print(f"Invoice {invoice}: {problem}.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(asyncio.run(main(int(sys.argv[1]))))
