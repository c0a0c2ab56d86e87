"""What the operator's page says must be true, whole and current."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from outlast import Guard, Held, tool
from outlast.journal import open_store
from tests.support.browser import bank, banks, browser, button, card, ledger, page, visit  # noqa: F401
from tests.support.served import eventually

# ruff: noqa: F811

pytestmark = pytest.mark.slow


FIRING = "cron@bank@new-year@20240229T000000Z"


def in_a_thread(work):
    """Playwright has this thread's event loop."""
    with ThreadPoolExecutor() as threads:
        return threads.submit(asyncio.run, work).result()


def child_of(bank, id):
    return next(each["data"]["agent_id"] for each in bank.events(id) if each["event"] == "child_prepared")


def test_each_delegation_shows_its_own_steps_and_a_search_looks_into_them(page, bank):
    bank.run("twice", "clerk " + ";".join(f"check first-{number}" for number in range(55)))
    bank.run("twice", f"@{child_of(bank, 'twice')} check {'ß' * 3000} Straße 7 {'y' * 500}")
    visit(page, bank, "sessions/twice")
    page.get_by_role("link", name="Show its steps").first.click()
    expect(page.locator(".nested")).to_contain_text("first-54")
    expect(page.locator(".nested")).not_to_contain_text("ß")
    page.get_by_role("link", name="earlier rows").click()
    expect(page.locator(".target")).to_be_in_viewport()
    expect(page.locator(".part.call").first).to_contain_text("first-0")

    visit(page, bank, "sessions/twice?q=stock+STRASSE")
    expect(page.locator("#timeline > li")).to_contain_text(["clerk", "In the sub-agent"])
    expect(page.locator(".part.call .body")).to_contain_text(["Straße 7", "Straße 7"])


def test_a_sub_agents_page_has_its_own_cards_and_then_the_decision(page, bank):
    bank.run("own", "clerk refund own-below\nrefund own-above", "waiting")
    visit(page, bank, f"sessions/{child_of(bank, 'own')}")
    expect(page.locator(".card .arguments")).to_contain_text(["own-below"])
    button(page, "Approve and run").click()
    expect(page.locator("#timeline > .call", has_text="own-below").first).to_contain_text("Approved")
    assert eventually(lambda: ledger(bank, "own-")) == ["refund own-below 1999"]


def test_totals_move_during_a_call_and_a_partial_cost_says_so(page, bank):
    bank.run("sum", "unpriced hello")
    bank.send("sum", "slow sum")
    eventually((bank.folder / "in-sum").exists)
    visit(page, bank, "sessions/sum?at=1")  # The first event has no row.
    expect(page.locator(".target")).to_contain_text("unpriced hello")
    for shown in ("Calls1", "Cost, at least$0.2500", "Unpriced tokens110"):
        expect(page.locator(".totals")).to_contain_text(shown)
    for name in ("Total time", "Working"):
        total = page.locator(".totals div", has_text=name)
        expect(total).not_to_have_text(total.text_content())
    (bank.folder / "go-sum").touch()


def test_times_are_exact_and_in_one_zone_and_an_expired_question_says_so(browser, bank):
    with browser.new_context(timezone_id="Asia/Tokyo") as context:
        page = context.new_page()
        page.clock.set_fixed_time(datetime.now(UTC) + timedelta(hours=1, minutes=59, seconds=59))
        visit(page, bank, "?q=expires")
        bank.send("expires", "quiz 6")
        expect(card(page, "expires").locator("time.ago")).to_have_text("1 h 59 min ago")
        expect(card(page, "expires")).to_contain_text("Expired, with no answer")
        card(page, "expires").get_by_role("link").click()
        expect(page.locator("#timeline .step", has_text="Until")).to_contain_text("GMT+9")
        expect(page.locator("#timeline")).not_to_contain_text("UTC")


def test_a_firing_with_an_unknown_outcome_does_not_look_well(page, bank):
    async def copy_as_a_firing():
        store = open_store(bank.store)
        journal = await store.read("firing")

        async def pieces():
            yield journal.replace(b'"firing"', b'"%b"' % FIRING.encode())

        await store.create(FIRING, pieces())

    bank.run("firing", "post monthly")
    in_a_thread(copy_as_a_firing())
    visit(page, bank, "schedules")
    expect(page.get_by_label("new-year")).to_contain_text("completed 1 to decide")
    expect(page.locator(".badge")).to_have_css("color", "rgb(147, 87, 0)")


def test_an_approval_in_a_guards_scope_says_that_nothing_has_run(page, bank):
    @tool(approval=True)
    def pay(order: str) -> str:
        return "paid"

    with pytest.raises(Held):
        in_a_thread(Guard(store=bank.store).call(pay, {"order": "7"}, scope="asks-again"))
    visit(page, bank, "?q=asks-again")
    button(page, "Approve: let its caller run it").click()
    expect(page.locator(".outcome")).to_contain_text("It has not run yet")


def test_a_failure_that_has_cleared_and_a_deleted_sessions_text_do_not_stay(page, bank):
    bank.run("stale-a", "refund Müller", "waiting")
    visit(page, bank, "?q=stale-")
    button(page, "Deny").click()
    expect(page.locator(".card[data-final]")).to_contain_text("Müller")
    bank.run("stale-b", "refund stale-b", "waiting")
    expect(card(page, "stale-b")).to_be_visible()
    bank.run("stale-c", "fail stale-c", "failed")
    expect(page.locator("#fresh")).to_contain_text("1 failure")
    bank.client.post("sessions/stale-c/cancel").raise_for_status()
    expect(page.locator("#fresh")).to_be_hidden()

    bank.settled("stale-a")
    bank.client.delete("sessions/stale-a").raise_for_status()
    expect(card(page, "stale-a")).to_contain_text("The session was deleted")
    assert "Müller" not in page.locator("main").inner_html()
