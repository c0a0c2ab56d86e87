"""A support desk over SQLite: it looks up orders, asks a researcher what the policy allows, and pays refunds.

    export OUTLAST_MODEL=anthropic:NAME OUTLAST_AGENT=examples/support_desk.py:agent
    outlast run -s ticket-1 --request-id mail-1 "Order 1002 arrived crushed. I want my money back."
    outlast pending                  # a refund above $100 waits here, for as long as it takes
    outlast approve ticket-1 ID
    outlast resume --all             # also after a crash, or from cron

The database is $SUPPORT_DB, or support.db. A new one gets a few sample rows. To pay through a real provider, send it
`ctx.idempotency_key` in `refund`, and look that key up in `find_refund`.
"""

import os
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Annotated, Any

from pydantic import Field

from outlast import Agent, Happened, Limits, NotHappened, ToolContext, tool

MODEL = os.environ.get("OUTLAST_MODEL") or sys.exit(
    "Set OUTLAST_MODEL to anthropic:NAME, openai:NAME or openai-chat:NAME."
)
DATABASE = os.environ.get("SUPPORT_DB", "support.db")
APPROVAL_ABOVE_CENTS = 10_000

SETUP = [
    "create table orders (id integer primary key, customer text, item text, cents integer, status text)",
    "create table refunds (key text primary key, order_id integer, cents integer, reason text)",
    "create table policies (topic text primary key, rule text)",
    """insert into orders values
        (1001, 'C-17', 'Milk frother', 2500, 'delivered'),
        (1002, 'C-17', 'Espresso machine', 48000, 'delivered; the courier noted a crushed box'),
        (1003, 'C-52', 'Grinder', 9000, 'in transit')""",
    """insert into policies values
        ('damage', 'Goods damaged in transit are refunded in full.'),
        ('returns', 'Delivered goods can be returned for the price less 500 cents.'),
        ('delays', 'An order in transit is not refunded until the courier declares it lost.')""",
]

Row = dict[str, Any]


@contextmanager
def transaction() -> Iterator[sqlite3.Connection]:
    """A connection for each call, since tools run in threads, several at once."""
    with closing(sqlite3.connect(DATABASE, timeout=30)) as db, db:
        db.row_factory = lambda cursor, row: dict(sqlite3.Row(cursor, row))
        db.execute("begin immediate")
        if not db.execute("select 1 from sqlite_master").fetchone():
            for statement in SETUP:
                db.execute(statement)
        yield db


def orders_where(db: sqlite3.Connection, *, id: int | None = None, customer: str | None = None) -> list[Row]:
    query = """
        select *, (select coalesce(sum(cents), 0) from refunds where order_id = orders.id) as refunded_cents
        from orders where id = ? or customer = ? order by id desc limit 50
    """
    return db.execute(query, (id, customer)).fetchall()


def one_order(db: sqlite3.Connection, order: int) -> Row:
    if not (found := orders_where(db, id=order)):
        raise LookupError(f"There is no order {order}.")
    return found[0]


# Reading changes nothing, so these three may simply run again after a crash.


@tool(if_interrupted="retry")
def get_order(order: int) -> Row:
    """Look up an order, with how much of it has been refunded."""
    with transaction() as db:
        return one_order(db, order)


@tool(if_interrupted="retry")
def customer_orders(customer: str) -> list[Row]:
    """List the latest orders of a customer, by customer id."""
    with transaction() as db:
        return orders_where(db, customer=customer)


@tool(if_interrupted="retry")
def read_policies() -> list[Row]:
    """Read the shop's refund policies."""
    with transaction() as db:
        return db.execute("select * from policies").fetchall()


def receipt(order: int, cents: int) -> str:
    return f"Refunded {cents} cents for order {order}."


def find_refund(ctx: ToolContext, arguments: dict[str, Any]) -> Happened | NotHappened:
    """After a crash in mid-call, the database knows whether the refund was paid."""
    with transaction() as db:
        paid = db.execute("select * from refunds where key = ?", (ctx.idempotency_key,)).fetchone()
    return Happened(receipt(paid["order_id"], paid["cents"])) if paid else NotHappened()


@tool(verify=find_refund, identity=["order"], approval=lambda arguments: arguments["cents"] > APPROVAL_ABOVE_CENTS)
def refund(order: int, cents: Annotated[int, Field(gt=0)], reason: str, ctx: ToolContext) -> str:
    """Refund all or part of an order.

    Args:
        order: The order number.
        cents: The amount, in cents.
        reason: Why, in a few words, for the books.
    """
    with transaction() as db:
        bought = one_order(db, order)
        if cents > (left := bought["cents"] - bought["refunded_cents"]):
            raise ValueError(f"Only {left} cents of order {order} are left to refund.")
        db.execute("insert into refunds values (?, ?, ?, ?)", (ctx.idempotency_key, order, cents, reason))
    return receipt(order, cents)


researcher = Agent(
    MODEL,
    name="researcher",
    description="Finds out what the policies allow for an order, given the customer's history.",
    instructions="Read the order, the customer's other orders and the policies. Say what is owed, and by which rule.",
    tools=[get_order, customer_orders, read_policies],
    limits=Limits(steps=10),
)

agent = Agent(
    MODEL,
    name="support",
    instructions=(
        "You answer a shop's customers. Look up the order first. Before a refund, ask the researcher what is owed, "
        "and pay no more than that. Tell the customer only what the tools have confirmed."
    ),
    tools=[get_order, refund],
    subagents=[researcher],
    limits=Limits(steps=20),
)
