"""Repeats, caps, second approvers and the Effects view, in a browser. Each is judged by the bank's ledger."""

import csv

import pytest
from playwright.sync_api import expect

from tests.support.browser import bank, banks, browser, button, card, ledger, page, visit, with_token  # noqa: F401

# ruff: noqa: F811

pytestmark = pytest.mark.slow


def test_a_repeat_stands_beside_the_earlier_call_and_says_what_approving_does(page, bank):
    bank.run("again-chat", "credit again")
    bank.run("again-mail", "credit again", "waiting")
    visit(page, bank, "?q=again-")
    expect(page.get_by_label("The earlier call")).to_contain_text("credited again")
    expect(page.get_by_label("This call")).to_contain_text('"again"')
    button(page, "Approve: do it a second time").click()
    expect(page.locator("#confirm")).to_contain_text("This has been done already.")
    assert ledger(bank, "again") == ["credit again"]
    page.locator("#confirm .danger").click()
    expect(card(page, "again-mail")).to_contain_text("Result: credited again")
    assert ledger(bank, "again") == ["credit again"] * 2
    page.get_by_label("The earlier call").get_by_role("link", name="again-chat").click()
    expect(page.locator(".entry:has(.target)")).to_contain_text("credited again")


def test_a_call_over_a_cap_says_so(page, bank):
    bank.run("cap-1", "gift cap")
    bank.run("cap-2", "gift cap", "waiting")
    visit(page, bank, "?q=cap-")
    expect(card(page, "cap-2")).to_contain_text("would pass the cap of 1 calls for each order")
    button(page, "Approve and run over the cap").click()
    expect(card(page, "cap-2")).to_contain_text("Result: sent")
    assert ledger(bank, "cap") == ["gift cap"] * 2


def name_oneself(page, name):
    page.locator("#you").click()
    page.locator("#naming input").fill(name)
    button(page, "Save").click()


@with_token
@pytest.mark.parametrize(("id", "through"), [("two", ""), ("deep", "clerk ")])
def test_two_approvers_each_need_a_name_of_their_own(page, bank, id, through):
    bank.run(id, f"{through}payout {id}", "waiting")
    visit(page, bank, f"sessions/{id}")
    button(page, "Approve, as 1 of 2").click()
    expect(page.locator("#toast")).to_contain_text("Give yours with “Your name”")
    name_oneself(page, "Ann")
    button(page, "Approve, as 1 of 2").click()
    expect(card(page, id)).to_contain_text("Approved so far by Ann.")
    expect(page.locator("#timeline")).to_contain_text("Approved by Ann: 1 of 2, so it still waits")
    name_oneself(page, "ANN")
    button(page, "Approve and run").click()
    expect(page.locator("#toast")).to_contain_text("Someone else must approve too.")
    assert ledger(bank, id) == []
    name_oneself(page, "Bob")
    button(page, "Approve and run").click()
    expect(card(page, id)).to_contain_text("Approved by Bob: 2 of 2")
    expect(card(page, id)).to_contain_text("Result: paid out")
    assert ledger(bank, id) == [f"payout {id}"]


def test_effects_are_searched_filtered_exported_and_lead_to_the_timeline(page, bank):
    bank.run("sought", "credit sought-a\ntrip sought-b", "waiting")
    page.set_viewport_size({"width": 320, "height": 700})
    visit(page, bank, "effects")
    page.get_by_label("Search by order, customer or approver").fill("SOUGHT")
    expect(page.locator(".effect", has_text="Undo of reserve")).to_contain_text("unknown")
    expect(page.get_by_text("1 card with these words")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    # Pages of one row show that the export joins them.
    page.route("**/effects?*format=csv*", lambda r: r.continue_(url=r.request.url.replace("limit=1000", "limit=1")))
    with page.expect_download() as download:
        button(page, "Export as CSV").click()
    with open(download.value.path(), encoding="utf-8-sig", newline="") as file:
        assert [row["id"] for row in csv.DictReader(file)] == [
            effect["id"] for effect in bank.get("effects", words="sought")["effects"]
        ]

    page.get_by_label("Before").fill("2001-02-03T04:05")
    expect(page.locator("main")).to_contain_text("No effect matches")
    page.reload()
    expect(page.get_by_label("Before")).to_have_value("2001-02-03T04:05")
    page.get_by_label("Before").fill("")
    page.get_by_label("Tool", exact=True).fill("credit")
    expect(page.locator(".effect")).to_have_count(1)
    page.locator(".effect").get_by_role("link", name="sought").click()
    expect(page.locator(".entry:has(.target)")).to_contain_text("credited sought-a")
