"""The operator's page on PostgreSQL, with Temporal handing each decision to a worker process."""

import pytest
from playwright.sync_api import expect

from tests.fleet.rig import Rig
from tests.support.browser import browser, button, card, page, visit  # noqa: F401
from tests.support.served import OUTLAST, Served, eventually
from tests.support.temporal import Temporal

# ruff: noqa: F811

pytestmark = pytest.mark.slow

SHOP = (OUTLAST, "serve", "-A", "tests.fleet.shop:agent", "--fleet")


def test_a_fleet_acts_on_an_approval_a_resolution_and_a_cancel(page, tmp_path, postgres_url, monkeypatch):
    with Temporal() as temporal, Rig(tmp_path, postgres_url, temporal) as rig:
        for name, value in rig.model.env().items():
            monkeypatch.setenv(name, value)
        doomed = rig.spawn()
        with Served(tmp_path, command=SHOP, store=postgres_url) as server:
            rig.hold("a")
            server.send("lost", "<charge a> <charge b>")
            eventually(rig.ledger)
            doomed.kill()
            rig.spawn("--heartbeat-timeout", "120")  # However loaded the machine is, this one is not taken for dead.
            server.send("asks", "<refund c>")
            visit(page, server)

            button(card(page, "asks"), "Approve and run").click()
            expect(card(page, "asks")).to_contain_text("Result: done:c.")

            server.settled("lost", "waiting")
            page.reload()
            card(page, "lost").get_by_label("Its result").fill("done:a.")
            button(card(page, "lost"), "It happened: do not repeat it").click()
            assert server.settled("lost")["output"] == "done:a. done:b."

            rig.hold("d")
            server.send("runs", "<charge d> <charge e>")
            eventually(lambda: rig.effects()["d"])
            visit(page, server, "sessions/runs")
            button(page, "Cancel turn").click()
            page.locator("#confirm .danger").click()
            expect(page.locator(".status .badge")).to_have_text("cancelled")
            expect(card(page, "runs")).to_contain_text("may still be running")
            rig.release("d")
            expect(card(page, "runs")).to_contain_text("Resolved by its late result: it happened")
        assert rig.effects() == {"a": 1, "b": 1, "c": 1, "d": 1}
        assert rig.model.refusals == []
