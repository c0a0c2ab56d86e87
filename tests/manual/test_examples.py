"""The examples, through the command, against the strict server."""

import sqlite3
from contextlib import closing

import pytest

from tests.support import forks
from tests.support.command import ROOT, Outlast, wait_for
from tests.support.strict_server import MODELS, PROTOCOLS, Call, StrictServer


def command(folder, server, example, protocol="openai-chat"):
    agent = f"{ROOT}/examples/{example}.py:agent"
    return Outlast(
        folder, preload=[forks.PROVIDERS], OUTLAST_MODEL=MODELS[protocol], OUTLAST_AGENT=agent, **server.env()
    )


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_killed_refund_is_paid_once(tmp_path, protocol):
    refund, ledger = Call("refund", {"order": 7, "dollars": 25}), tmp_path / "ledger.txt"
    with StrictServer([refund, refund, "Refunded."]) as server:
        outlast = command(tmp_path, server, "refund", protocol)
        with outlast.started("run", "Refund order 7.", "-s", "t", REFUND_PAUSE="100") as process:
            wait_for(lambda: ledger.exists() and ledger.read_text(), process)
        held = outlast("resume", "t", code=3).stderr
        outlast.follow(held, "resolve")
        assert outlast.follow(held, "resume").stdout == "Refunded.\n"
    assert ledger.read_text() == "refund 7 $25\n" and server.refusals == []


def test_an_example_without_a_model_says_so(tmp_path):
    assert (
        "Set OUTLAST_MODEL" in Outlast(tmp_path)("run", "hi", "-A", f"{ROOT}/examples/refund.py:agent", code=2).stderr
    )


def refunds(folder):
    with closing(sqlite3.connect(folder / "support.db")) as db:
        return db.execute("select order_id, cents from refunds").fetchall()


def test_the_desk_researches_waits_for_approval_and_never_overpays(tmp_path):
    def script(seen):
        if "read_policies" in seen.tools:
            reads = [Call("read_policies"), Call("customer_orders", {"customer": "C-17"})]
            return " ".join(result.text for result in seen.results) if seen.replies else reads
        return [
            [Call("get_order", {"order": 1002}), Call("researcher", {"message": "What is owed for 1002?"})],
            Call("refund", {"order": 1002, "cents": 48000, "reason": "damage"}),
            Call("refund", {"order": 1002, "cents": 1, "reason": "more"}),
            "Refunded.",
        ][seen.replies]

    with StrictServer(script) as server:
        outlast = command(tmp_path, server, "support_desk")
        outlast("run", "Order 1002 arrived crushed.", "-s", "t", code=3)
        assert refunds(tmp_path) == []
        outlast.follow(outlast("pending").stdout, "approve")
        assert outlast("resume", "--all").stdout == "Refunded.\n"
    order, research, _, overpaid = (result.text for result in server.requests[-1].results)
    assert "Espresso machine" in order and "refunded in full" in research and "Milk frother" in research
    assert "Only 0 cents" in overpaid and refunds(tmp_path) == [(1002, 48000)] and server.refusals == []


@pytest.mark.parametrize("paid", [True, False])
def test_the_desk_verifies_an_interrupted_refund(tmp_path, paid):
    with StrictServer([Call("refund", {"order": 1001, "cents": 1000, "reason": "dent"}), "Refunded."]) as server:
        outlast = command(tmp_path, server, "support_desk")
        outlast("run", "Refund me.", "-s", "t")
        # Put back what a kill would have left, after the payment or before it.
        journal = tmp_path / ".outlast/t.jsonl"
        lines = journal.read_text().splitlines(keepends=True)
        journal.write_text("".join(lines[: next(n for n, line in enumerate(lines) if "call_result" in line)]))
        if not paid:
            (tmp_path / "support.db").unlink()
        assert "Resolved by verify" in outlast("resume", "t").stderr
    assert server.requests[-1].last.text == "Refunded 1000 cents for order 1001."
    assert refunds(tmp_path) == [(1001, 1000)] and server.refusals == []
