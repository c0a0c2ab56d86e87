"""Tools with real effects in a ledger file, a model that repeats whatever it is unsure of, and a journal's judge."""

import json
import os
from collections import Counter
from pathlib import Path

from outlast import Happened, NotHappened
from tests.support.strict_server import Call


class Ledger:
    """One line for each effect. It drops no repeat, whatever the key."""

    def __init__(self, path):
        self.path = Path(path)

    def add(self, order, key=""):
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(descriptor, f"{order} {key}\n".encode())
        os.close(descriptor)

    def entries(self):
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        return [tuple(line.split(" ")) for line in lines]

    def orders(self):
        return sorted(order for order, _ in self.entries())

    def verdict(self, order):
        """What a person who looks it up would answer."""
        return Happened(f"paid {order}.") if order in self.orders() else NotHappened()


def insistent(*batches):
    """A script that pays each batch of orders in one reply, and asks again for any that it has not seen paid."""

    def script(seen):
        text = " ".join(item.text for item in seen.items)
        for batch in batches:
            if unpaid := [order for order in batch if f"paid {order}." not in text]:
                return [Call("pay", {"order": order}) for order in unpaid]
        return "Done."

    return script


async def settle(session, ledger, result):
    """Answer each question truthfully, and resume, until the turn no longer waits."""
    for _ in range(30):
        if result.status != "waiting":
            return result
        pending = result.pending[0]
        if pending.kind == "approval":
            await session.approve(pending.id)
        else:
            await session.resolve(pending.id, ledger.verdict(pending.arguments["order"]))
        result = await session.resume()
    raise AssertionError(f"the turn still waits: {result.pending}")


def read(path):
    """A journal's records, read without Outlast. An unfinished last line is left out."""
    data = Path(path).read_bytes() if Path(path).exists() else b""
    return [json.loads(line) for line in data.split(b"\n")[:-1]]


def of_type(records, type):
    return [record for record in records if record["type"] == type]


def assert_sound(path):
    """The invariants that a journal at rest, with no open turn, must show. Returns its records."""
    records = read(path)
    assert Path(path).read_bytes().endswith(b"\n")
    assert [record["seq"] for record in records] == list(range(1, len(records) + 1))
    asked = [part["id"] for reply in of_type(records, "reply") for part in reply["parts"] if part["kind"] == "call"]
    asked += [record["call"] for record in of_type(records, "proposed")]
    assert Counter(result["call"] for result in of_type(records, "call_result")) == Counter(set(asked))
    assert len(of_type(records, "turn_start")) == len(of_type(records, "turn_end"))
    return records
