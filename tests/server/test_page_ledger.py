"""Repeats, caps, second approvers and the Effects view, in a browser. Each is judged by the bank's ledger."""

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
    expect(page.get_by_label("This call")).to_contain_text("not run")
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
