"""Slips of an operator's hand or eye that must pay nothing. Each is judged by the bank's ledger."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.browser import bank, banks, browser, button, card, ledger, page, visit, with_identify, with_token  # noqa: F401
from tests.support.served import TOKEN, eventually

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
    expect(page.locator(".arguments dd").first).to_have_text(r'"1\u00ad0\u200d0\ufe0f1\u3164\udb40\udd00 é"')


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
    fold, cents = page.get_by_text("Edit the arguments"), page.get_by_label("cents, as")
    fold.click()
    cents.fill(" ")
    button(page, "Approve and run with these arguments").click()
    expect(page.locator("#toast")).to_contain_text("Nothing was sent. cents: It needs a value")
    cents.fill("5")
    fold.click()
    button(page, "Approve and run").click()
    expect(page.locator("#confirm")).to_contain_text('ignores your edit and runs refund(order="blank", cents=1999)')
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
    bank.run(id, f"{word} hello\ncheck {order} {'x' * 2000}")
    page.locator(".part.call").get_by_role("button", name="Show all").click()
    check(page.locator("#viewer pre"))
    button(page, "Close").click()
    prose = page.locator(".part.user .body").last
    first, later = prose.evaluate(LEFT_EDGES, [word[0], "hello"])
    assert first > later and first > prose.bounding_box()["x"] + prose.bounding_box()["width"] / 2

    bank.run(id, f"refund {order}", "waiting")
    edit = page.get_by_label("order, as JSON").input_value()
    assert edit.isascii()
    assert json.loads(edit) == order


def test_a_tap_on_the_toast_presses_no_button_beneath_it(page, bank):
    for id in ("toast-a", "toast-b"):
        bank.run(id, f"refund {id}", "waiting")
    page.set_viewport_size({"width": 360, "height": 500})
    visit(page, bank, "?q=toast-")
    button(card(page, "toast-a"), "Deny").click()
    expect(page.locator("#toast")).to_contain_text("Denied")
    beneath, toast = button(card(page, "toast-b"), "Approve and run"), page.locator("#toast").bounding_box()
    page.evaluate("by => scrollBy(0, by)", beneath.bounding_box()["y"] - toast["y"])
    assert abs(beneath.bounding_box()["y"] - toast["y"]) < 2 and beneath.is_enabled()
    page.mouse.click(180, toast["y"] + 15, click_count=2)
    expect(page.locator("#toast")).to_be_empty()
    button(card(page, "toast-b"), "Deny").click()
    expect(card(page, "toast-b")).to_contain_text("Denied")
    assert ledger(bank, "toast-") == []


@with_token
def test_the_next_person_to_sign_in_does_not_decide_under_the_last_name(page, bank):
    bank.run("next", "refund next", "waiting")
    page.set_viewport_size({"width": 280, "height": 600})
    page.goto(bank.url)
    page.get_by_label("Token").fill(TOKEN)
    page.locator("[name=person]").fill("Maximiliane von Hohenzollern-Sigmaringen")
    button(page, "Sign in").click()
    expect(page.locator("#you")).to_contain_text("Maximiliane")
    for part in page.locator(".bar :is(a, button):visible").all():
        expect(part).to_be_in_viewport(ratio=1)
    button(page, "Sign out").click()
    expect(page.locator("[name=person]")).to_have_value("")
    visit(page, bank, "?q=next")
    button(card(page, "next"), "Deny").click()
    expect(card(page, "next").locator(".outcome b")).to_have_text("Denied")


@with_identify
def test_selected_cards_are_denied_together_under_the_callers_name(page, bank):
    asked = {id: bank.run(f"bulk-{id}", f"refund bulk-{id}", "waiting")["pending"][0]["id"] for id in "abcd"}
    visit(page, bank, "?q=BULK-")
    card(page, "bulk-a").get_by_role("checkbox").check()
    button(page, "Select all").click()
    card(page, "bulk-d").get_by_role("checkbox").uncheck()
    button(page, "Deny 3 selected").click()
    expect(page.locator("#denial li")).to_contain_text(["bulk-a", "bulk-b", "bulk-c"])
    bank.client.post(f"sessions/bulk-b/pending/{asked['b']}/approve").raise_for_status()
    page.get_by_label("Reason, for all").fill("a fraud ring")
    button(page, "Deny 3").click()
    expect(page.locator("#toast")).to_contain_text("Denied 2 of 3.")
    for id in ("bulk-a", "bulk-c"):
        expect(card(page, id)).to_contain_text("Denied by olga")
        assert "a fraud ring" in bank.settled(id)["output"]
    expect(page.locator("#selection")).to_be_hidden()
    assert bank.settled("bulk-b") and bank.get("sessions/bulk-d")["pending"]
    assert ledger(bank, "bulk-") == ["refund bulk-b 1999"]


def test_a_click_that_waits_for_the_server_shows_it(page, bank):
    bank.run("busy", "refund busy", "waiting")
    visit(page, bank, "?q=busy")
    held = []
    page.route("**/deny", lambda route: held.append(route))
    with page.expect_request("**/deny"):
        button(page, "Deny").click()
    expect(button(page, "Deny")).to_have_attribute("aria-busy", "true")
    held[0].continue_()
    expect(card(page, "busy")).to_contain_text("Denied")
    expect(page.locator("[aria-busy]")).to_have_count(0)


def test_each_signal_reaches_the_wait_whose_panel_sent_it(page, bank):
    bank.run("sig", "invoice sig-a\ninvoice sig-b\nclerk invoice sig-c", "waiting")
    visit(page, bank, "sessions/sig")
    paid = []
    for order in ("sig-c", "sig-b", "sig-a"):
        panel = page.locator("aside .panel", has_text=order)
        panel.get_by_label("Its value").fill(f"for {order}")
        button(panel, "Send the signal").click()
        expect(panel).to_have_count(0)
        paid.append(f"paid {order} for {order}")
        assert eventually(lambda: [line for line in ledger(bank, "sig-") if "paid" in line] == paid)

    # Each step stands under its own call, or under a line that names it.
    bank.settled("sig")
    expect(page.locator("#timeline > .step", has_text="Step note")).to_have_count(2)
    rows = page.locator("#timeline > li").evaluate_all("rows => rows.map(row => [row.matches('.step'), row.innerText])")
    above = ""
    for is_step, text in rows:
        above = above if is_step else text
        assert not is_step or all(order in above for order in ("sig-a", "sig-b") if order in text)


def test_a_result_and_edited_arguments_are_typed_as_their_tools_declare(page, bank):
    bank.run("typed", "rent typed", "waiting")
    visit(page, bank, "?q=typed")
    button(page, "It happened: go on without running it again").click()
    expect(page.locator("#toast")).to_contain_text("Nothing was sent. Its result: It needs a value")
    page.get_by_label("Its result").fill("[77]")
    button(page, "It happened: go on without running it again").click()
    expect(page.locator("#toast")).to_contain_text("The output must be what hire returns")
    page.get_by_label("Its result").fill('{"id": "R-77"}')
    button(page, "It happened: go on without running it again").click()

    page.get_by_text("Edit the arguments").click()
    page.get_by_label("price, as").fill("4.000")
    button(page, "Approve and run with these arguments").click()
    expect(page.locator("#toast")).to_contain_text("can be read in two ways")
    page.get_by_label("price, as").fill("45.50")
    page.get_by_label("due (optional)").fill("2030-01-31")
    page.get_by_label("memo (optional)").fill('the "blue" one')
    button(page, "Approve and run with these arguments").click()
    bank.settled("typed")
    assert ledger(bank, "typed") == ["hire typed", 'bill typed R-77 45.50 2030-01-31 the "blue" one']
