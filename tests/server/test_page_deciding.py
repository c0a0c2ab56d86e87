"""Slips of an operator's hand or eye that must pay nothing. Each is judged by the bank's ledger."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.browser import bank, browser, button, card, ledger, page, visit  # noqa: F401

# ruff: noqa: F811

pytestmark = pytest.mark.slow


def test_a_card_shows_what_the_user_has_said_since_and_voids_an_earlier_click(page, bank):
    bank.run("since", f"refund since\n{'and so on ' * 70}but only half", "waiting")
    visit(page, bank, "?q=since")
    card(page, "since").get_by_role("button", name="Show all").click()
    expect(page.locator("#viewer")).to_contain_text("but only half")
    button(page, "Close").click()

    page.route("**/view/?*", lambda route: route.fulfill(status=304))  # The page has not seen the message yet.
    bank.run("since", "Stop, that is the wrong order.", "waiting")
    button(page, "Approve and run").click()
    expect(page.locator("#toast")).to_contain_text("Nothing was sent")
    expect(page.get_by_text("Stop, that is the wrong order.")).to_be_in_viewport()
    assert ledger(bank, "since") == []
    button(page, "Approve and run").click()
    expect(page.locator("#confirm")).to_contain_text("Stop, that is the wrong order.")
    page.locator("#confirm .danger").click()
    expect(card(page, "since")).to_contain_text("Result: refunded since")


def test_a_sub_agents_card_shows_what_the_user_has_said_since(page, bank):
    bank.run("below", "clerk refund below", "waiting")
    bank.run("below", "Never mind.", "waiting")
    visit(page, bank, "?q=below")
    expect(card(page, "below").locator(".warning.said")).to_have_text(["Never mind."])


def test_an_argument_cannot_pass_for_another_by_invisible_characters(page, bank):
    bank.run("unseen", "refund 1\u00ad0\u200d0\ufe0f1\u3164\U000e0100 é", "waiting")
    visit(page, bank, "?q=unseen")
    expect(page.locator(".arguments dd").last).to_have_text(r'"1\u00ad0\u200d0\ufe0f1\u3164\udb40\udd00 é"')


def test_a_second_tap_on_a_dialog_does_not_reach_the_card_beneath(page, bank):
    bank.run("under-a", "wire under-a", "waiting")
    bank.run("under-b", "refund under-b", "waiting")
    page.set_viewport_size({"width": 360, "height": 1600})
    visit(page, bank, "?q=under-")
    beneath = button(page, "Approve and run")
    expect(beneath).to_be_enabled()
    button(page, "It did not happen: run it again").click()
    expect(page.locator("#confirm .danger")).to_be_enabled()
    # Both taps are made in the page, so that a slow machine cannot draw them apart.
    beneath.evaluate("button => { document.querySelector('#confirm .danger').click(); button.click(); }")
    expect(card(page, "under-a")).to_contain_text("Result: paid")
    assert ledger(bank, "under-") == ["wire under-a"] * 2
    assert bank.get("sessions/under-b")["pending"]


def test_an_edit_that_is_blank_or_folded_away_does_not_run_the_original_unasked(page, bank):
    bank.run("blank", "refund blank", "waiting")
    visit(page, bank, "?q=blank")
    fold, edit = page.get_by_text("Edit the arguments"), page.get_by_label("Arguments, as JSON")
    fold.click()
    for text in (" ", "null"):
        page.locator("#toast").evaluate("toast => toast.replaceChildren()")
        edit.fill(text)
        button(page, "Approve and run with these arguments").click()
        expect(page.locator("#toast")).to_contain_text("Nothing was sent. The arguments must be a JSON object")
    edit.fill('{"order": "blank", "cents": 5}')
    fold.click()
    button(page, "Approve and run").click()
    expect(page.locator("#confirm")).to_contain_text('ignores your edit and runs refund(cents=1999, order="blank")')
    assert ledger(bank, "blank") == []


def test_an_unknown_outcome_that_comes_to_hold_a_call_is_not_said_to_be_over(page, bank):
    bank.run("grows", "post grows")
    visit(page, bank, "?q=grows")
    expect(card(page, "grows")).to_have_count(1)
    bank.run("grows", "post grows", "waiting")
    expect(page.locator(".outcome")).to_contain_text("Still unknown")
    expect(button(page, "Deny the held call")).to_be_visible()


@pytest.mark.parametrize("width", [1280, 360])
def test_a_card_that_grows_moves_no_other_and_offers_its_hidden_buttons(page, bank, width):
    first, second = f"tall{width}a", f"tall{width}b"
    for id in (first, second):
        bank.run(id, f"refund {id}", "waiting")
    page.set_viewport_size({"width": width, "height": 2400})
    visit(page, bank, f"?q=tall{width}")
    unfold, place = button(page, "This card has grown: show all of it"), card(page, second).bounding_box()
    expect(unfold).to_have_count(0)
    bank.run(first, "Wait.\n" * 8, "waiting")
    expect(unfold).to_be_in_viewport(ratio=0.9)
    assert card(page, second).bounding_box() == place
    unfold.click()
    expect(unfold).to_have_count(0)
    expect(button(card(page, first), "Deny")).to_be_in_viewport(ratio=1)
    button(card(page, first), "Deny").click()
    expect(card(page, first)).to_contain_text("Denied")
    assert ledger(bank, f"tall{width}") == []


LEFT_EDGES = """(element, parts) => {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT), letters = [];
  while (walker.nextNode())
    for (let at = 0; at < walker.currentNode.length; at++) letters.push([walker.currentNode, at]);
  return parts.map((part) => {
    const [node, at] = letters[element.textContent.indexOf(part)], range = new Range();
    range.setStart(node, at), range.setEnd(node, at + 1);
    return range.getBoundingClientRect().left;
  });
}"""


@pytest.mark.parametrize(
    ("id", "word", "low", "high"),
    [("hebrew", "\u05d0\u05d1", "12", "34"), ("arabic", "\u0637\u0644", "\u0661\u0662", "\u0663\u0664")],
    ids=["hebrew", "arabic"],
)
def test_right_to_left_letters_do_not_reorder_the_numbers_in_an_argument(page, bank, id, word, low, high):
    order = f"{word} {low} - {high}"

    def check(shown):
        expect(shown).to_contain_text(order)
        edges = shown.evaluate(LEFT_EDGES, [word[1], word[0], low, high])  # The word itself reads from the right.
        assert edges == sorted(set(edges))

    bank.run(id, f"wire {order}", "waiting")
    visit(page, bank, f"sessions/{id}")
    check(page.locator(".arguments dd"))
    check(page.locator(".part.call .body"))
    button(page, "It did not happen: run it again").click()
    check(page.locator("#confirm p"))
    page.locator("#confirm .danger").click()
    check(page.locator("#toast"))

    bank.settled(id)
    bank.run(id, f"refund {order}", "waiting")
    edit = page.get_by_label("Arguments, as JSON").input_value()
    assert edit.isascii()
    assert json.loads(edit)["order"] == order
