"""Processes race for the same orders through agents, steps and guards, and are killed at random. A bank file judges."""

import argparse
import asyncio
import importlib
import random
import secrets
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import outlast
from outlast import Agent, Cap, Guard, Happened, NotHappened, Session, ToolCall, ToolContext, tool
from outlast.journal import SessionQuery, open_store
from outlast.messages import ToolMessage
from outlast.testing import ScriptedModel
from tests.support.postgres import Cluster
from tests.support.victims import Nursery

CUSTOMERS = 10
CENTS = 100
_EXPECTED = (outlast.Held, outlast.CallRefused, outlast.NotPending, outlast.SessionBusy, outlast.SessionNotFound)


def payments(bank):
    return [line.split() for line in bank.read_text().splitlines()]


def allowed(orders):
    """How many of its orders each customer may be paid for."""
    return orders // CUSTOMERS * 3 // 4


class Shop:
    def __init__(self, store, bank, orders):
        @tool(identity=["order"], once=True, caps=[Cap(allowed(orders) * CENTS, sum="cents", by=["customer"])])
        async def refund(order: int, customer: int, cents: int, ctx: ToolContext) -> str:
            await asyncio.sleep(random.uniform(0, 0.1))
            with bank.open("a") as file:
                file.write(f"{order} {ctx.idempotency_key}\n")
            await asyncio.sleep(random.uniform(0, 0.1))
            return "Paid."

        @tool(resumable=True)
        async def settle(order: int, customer: int, cents: int, ctx: ToolContext) -> str:
            return await ctx.step("refund", refund, order=order, customer=customer, cents=cents)

        def reply(request):
            name, order = request.messages[0].content.split()
            answered = any(isinstance(message, ToolMessage) for message in request.messages)
            return "Done." if answered else ToolCall("1", name, self.arguments(int(order)))

        self.store, self.bank, self.refund, self.guard = open_store(store), bank, refund, Guard(store)
        self.agent = Agent(ScriptedModel([reply] * 2), tools=[refund, settle])

    @staticmethod
    def arguments(order):
        return {"order": order, "customer": order % CUSTOMERS, "cents": CENTS}

    async def ask(self, order):
        """Under a new id each time, as a careless script does."""
        way, id = random.choice(["refund", "settle", "guard"]), secrets.token_hex(8)
        with suppress(*_EXPECTED):
            if way == "guard":
                await self.guard.call(self.refund, self.arguments(order), scope=id)
            else:
                await self.agent.run(f"{way} {order}", session=id, store=self.store)

    async def attend(self, summary):
        """As a runner and a truthful person would, who approves nothing."""
        session = Session(summary.id, store=self.store)
        with suppress(*_EXPECTED):
            for pending in await session.pending():
                if pending.kind == "unknown_outcome":
                    paid = pending.idempotency_key in (key for _, key in payments(self.bank))
                    await session.resolve(pending.id, Happened("Paid.") if paid else NotHappened())
                elif pending.earlier is None or pending.earlier.state == "done":
                    await session.deny(pending.id)
            if summary.agent == self.agent.name:
                await self.agent.session(summary.id, store=self.store).resume()

    async def unsettled(self, limit=None):
        return (await self.store.sessions(SessionQuery(unsettled=True, limit=limit))).sessions


async def work(store, bank, newest, orders):
    shop = Shop(store, bank, orders)
    while True:
        await shop.ask(max(0, len(newest.read_text()) - 1 - random.randrange(2)))
        if waiting := await shop.unsettled(20):
            await shop.attend(random.choice(waiting))


async def finish(store, bank, orders):
    """With no more kills, every order that its cap allows must get paid, so no claim can have been stranded."""
    shop = Shop(store, bank, orders)
    for _ in range(3):
        for summary in await shop.unsettled():
            await shop.attend(summary)
    await asyncio.gather(*map(shop.ask, set(range(orders)) - {int(order) for order, _ in payments(bank)}))
    effects = await outlast.effects(store=shop.store, tool="refund", limit=1000)
    return Counter(f"{effect.state}{' by a person' * bool(effect.resolved_by)}" for effect in effects)


def soak(store, folder, kills, orders=200, workers=8):
    """An order opens every few kills, so that the kills fall on the races and not after them."""
    bank, newest = folder / "bank", folder / "newest"
    bank.touch()
    newest.write_text(".")
    with Nursery() as nursery:
        victims = [nursery.start(work, store, bank, newest, orders) for _ in range(workers)]
        for kill in range(kills):
            time.sleep(random.uniform(0.02, 0.15))
            with newest.open("a") as file:
                file.write("." * (kill * orders // kills + 1 - newest.stat().st_size))
            at = random.randrange(workers)
            assert victims[at].kill()
            victims[at] = nursery.start(work, store, bank, newest, orders)
        assert all(victim.kill() for victim in victims)
        during = len(payments(bank))
        states = nursery.start(finish, store, bank, orders).result()
    paid = Counter(int(order) for order, _ in payments(bank))
    assert max(paid.values()) == 1, f"paid twice: {paid.most_common(3)}"
    by_customer = Counter(order % CUSTOMERS for order in paid)
    assert by_customer == dict.fromkeys(range(CUSTOMERS), allowed(orders)), by_customer
    return f"{kills} kills; {len(paid)} orders paid once, {during} of them among the kills; effects: {dict(states)}"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak.orders", description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--store", choices=["files", "postgres"], action="append")
    options = parser.parse_args()
    for kind in options.store or ["files", "postgres"]:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="outlast-soak-")))
            store = str(folder / "store") if kind == "files" else stack.enter_context(Cluster()).new_database()
            print(f"{kind}: {soak(store, folder, options.kills)}", flush=True)


if __name__ == "__main__":
    importlib.import_module("tests.soak.orders").main()  # The workers import their function under this name.
