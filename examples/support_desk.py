"""A support desk for many customers: a chat that looks up their orders, checks the policy and pays refunds.

    export OUTLAST_MODEL=anthropic:NAME
    export SUPPORT_WEBHOOK=https://... OUTLAST_WEBHOOK_SECRET=whsec_...   # optional: tells the managers
    uvicorn --app-dir examples --factory support_desk:app

Point `useChat` at /chat with `Authorization: Bearer ann-token`, and ask for a refund of order 1002. It is above the
limit of Ann's plan, so it waits for a manager. Sign in at / with `maria-token` to approve, lower or deny it. Kill the
server at any point and start it again: the chat goes on, and no refund is paid twice.

Staff can also use the agent with no server, for any customer's orders:

    outlast run -A examples/support_desk.py:agent -s ticket-1 "Order 1002 arrived crushed."

The database is $SUPPORT_DB, or support.db. A new one gets sample rows, whose tokens are no secret. To pay through a
real provider, send it `ctx.idempotency_key` in `refund`, and look that key up in `find_refund`.
"""

import os
import re
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Annotated, Any

from pydantic import Field

from outlast import Agent, Happened, Hooks, Limits, NotHappened, Replace, ToolContext, ToolError, Webhook, tool
from outlast.models import AnthropicModel, GoogleModel, OpenAIChatModel, OpenAIResponsesModel

MODELS = {
    "anthropic": AnthropicModel,
    "openai": OpenAIResponsesModel,
    "openai-chat": OpenAIChatModel,
    "google": GoogleModel,
}
PROVIDER, _, NAME = os.environ.get("OUTLAST_MODEL", "").partition(":")
if PROVIDER not in MODELS:
    sys.exit("Set OUTLAST_MODEL to anthropic:NAME, openai:NAME, openai-chat:NAME or google:NAME.")
MODEL = MODELS[PROVIDER](NAME, prices={"input": 3, "output": 15})  # Put your own dollars for a million tokens here.
DATABASE, WEBHOOK = os.environ.get("SUPPORT_DB", "support.db"), os.environ.get("SUPPORT_WEBHOOK")
APPROVAL_ABOVE_CENTS = {"free": 2_000, "pro": 10_000, "staff": 10_000}
CARD = re.compile(r"\b\d(?:[ -]?\d){12,18}\b")

SETUP = [
    "create table users (id text primary key, token text unique, plan text, payment_key text)",
    "create table orders (id integer primary key, customer text, item text, cents integer, status text)",
    "create table refunds (key text primary key, order_id integer, cents integer, reason text, paid_with text)",
    "create table policies (topic text primary key, rule text)",
    """insert into users values
        ('C-17', 'ann-token', 'pro', 'pay-key-ann'),
        ('C-52', 'bob-token', 'free', 'pay-key-bob'),
        ('maria', 'maria-token', 'staff', 'pay-key-shop')""",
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


def account(context: Row) -> Row:
    """Makes `ctx.deps` wherever a turn runs, so the payment key is never in a journal."""
    if "user" not in context:  # A session from the command line.
        return {"id": None, "plan": "staff", "payment_key": "pay-key-shop"}
    with transaction() as db:
        return db.execute("select id, plan, payment_key from users where id = ?", (context["user"],)).fetchone()


def orders_where(db: sqlite3.Connection, user: Row, *, id: int | None = None, customer: str | None = None) -> list[Row]:
    """Whatever the model asks for, a customer gets only their own orders."""
    query = """
        select *, (select coalesce(sum(cents), 0) from refunds where order_id = orders.id) as refunded_cents
        from orders where (id = ? or customer = ?) and (customer = ? or ? = 'staff') order by id desc limit 50
    """
    return db.execute(query, (id, customer, user["id"], user["plan"])).fetchall()


def one_order(db: sqlite3.Connection, user: Row, order: int) -> Row:
    if not (found := orders_where(db, user, id=order)):
        raise ToolError(f"There is no order {order}.")
    return found[0]


@tool(read_only=True)
def get_order(order: int, ctx: ToolContext) -> Row:
    """Look up an order, with how much of it has been refunded."""
    with transaction() as db:
        return one_order(db, ctx.deps, order)


@tool(read_only=True)
def customer_orders(customer: str, ctx: ToolContext) -> list[Row]:
    """List the latest orders of a customer, by customer id."""
    with transaction() as db:
        return orders_where(db, ctx.deps, customer=customer)


@tool(read_only=True)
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


def needs_a_manager(arguments: dict[str, Any], ctx: ToolContext) -> bool:
    return arguments["cents"] > APPROVAL_ABOVE_CENTS[ctx.deps["plan"]]


# A write to this local database cannot land late, so verify need not wait. With a remote service, leave settle out.
@tool(verify=find_refund, settle=0, identity=["order"], approval=needs_a_manager)
def refund(order: int, cents: Annotated[int, Field(gt=0)], reason: str, ctx: ToolContext) -> str:
    """Refund all or part of an order.

    Args:
        order: The order number.
        cents: The amount, in cents.
        reason: Why, in a few words, for the books.
    """
    with transaction() as db:
        bought = one_order(db, ctx.deps, order)
        if cents > (left := bought["cents"] - bought["refunded_cents"]):
            raise ToolError(f"Only {left} cents of order {order} are left to refund.")
        payment = (ctx.idempotency_key, order, cents, reason, ctx.deps["payment_key"])
        db.execute("insert into refunds values (?, ?, ?, ?, ?)", payment)
    return receipt(order, cents)


def redact_cards(ctx: ToolContext, message: Any) -> Replace:
    """This runs before a message is stored. One with attachments is a list."""
    parts = [message] if isinstance(message, str) else message
    redacted = [CARD.sub("[card]", part) if isinstance(part, str) else part for part in parts]
    return Replace(redacted[0] if isinstance(message, str) else redacted)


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
    limits=Limits(steps=20, dollars=0.50),
    deps_from=account,
    hooks=Hooks(input=redact_cards),
    on_waiting=Webhook(WEBHOOK, os.environ["OUTLAST_WEBHOOK_SECRET"]) if WEBHOOK else None,
)


def app() -> Any:
    from outlast.server import Caller, create_app  # Only the server needs the `server` extra.

    def identify(request) -> Caller | None:
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        with transaction() as db:
            user = db.execute("select id, plan from users where token = ?", (token,)).fetchone()
        return Caller(user["id"], {"user": user["id"]}, operator=user["plan"] == "staff") if user else None

    return create_app(agent, identify=identify)
