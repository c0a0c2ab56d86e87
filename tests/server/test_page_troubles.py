"""The cards for a failed undo, a stuck call, a conflict and an idle session. Each is judged by the bank's ledger."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import bank, banks, browser, button, card, ledger, page, visit  # noqa: F401
from tests.support.served import eventually

# ruff: noqa: F811

pytestmark = pytest.mark.slow


def buttons(within):
    return within.locator(".controls button:visible")


def count(bank, id, type):
    return sum(event["data"]["type"] == type for event in bank.events(id))


def test_an_undo_that_failed_is_run_again_abandoned_or_said_to_be_done(page, bank):
    ids = ("undo-again", "undo-abandon", "undo-done")
    for id in ids:
        bank.run(id, f"trip {id}", "waiting")
    visit(page, bank, "?q=undo-")
    again, abandon, done = (card(page, id).first for id in ids)
    expect(again.locator("h3")).to_have_text("Was reserve undone?")
    expect(buttons(again)).to_have_text(
        ["Run the undo again", "Abandon the undo", "It was undone: go on without running it again"]
    )

    button(again, "Run the undo again").click()
    expect(page.locator("#confirm")).to_contain_text('If the first undo of reserve(order="undo-again")')
    assert ledger(bank, "undo-again") == ["reserve undo-again", "release undo-again"]
    page.locator("#confirm .danger").click()
    button(abandon, "Abandon the undo").click()
    expect(abandon).to_contain_text("Given up")
    button(done, "It was undone: go on without running it again").click()

    for id, releases, told in zip(ids, (2, 1, 1), ("were undone", "partly done", "were undone"), strict=True):
        assert told in bank.settled(id)["output"]
        assert ledger(bank, id) == [f"reserve {id}", *[f"release {id}"] * releases]
    expect(card(page, "undo-abandon").last.locator("h3")).to_have_text("trip is partly done")


def test_a_stuck_call_is_tried_again_or_given_up(page, bank):
    for id in ("stuck-again", "stuck-drop"):
        bank.run(id, f"move {id}", "waiting")
        (bank.folder / f"go-{id}").touch()
        bank.client.post(f"sessions/{id}/signals/packed").raise_for_status()
    visit(page, bank, "?q=stuck-")
    again, drop = card(page, "stuck-again"), card(page, "stuck-drop")
    expect(again.locator("h3")).to_have_text("move cannot go on")
    expect(buttons(drop)).to_have_text(["Try it again", "Give it up"])
    assert ledger(bank, "stuck-") == ["book stuck-again", "book stuck-drop"]

    button(again, "Try it again").click()  # Nothing has been repaired yet.
    expect(again).to_have_count(2)
    (bank.folder / "go-stuck-again").unlink()
    button(again.last, "Try it again").click()
    expect(again.last).to_contain_text("Result: moved")
    assert ledger(bank, "stuck-again") == ["book stuck-again", "move stuck-again"]

    drop.get_by_label("Reason").fill("the van is gone")
    button(drop, "Give it up").click()
    assert "the van is gone" in bank.settled("stuck-drop")["output"]
    assert ledger(bank, "stuck-drop") == ["book stuck-drop"]  # Giving up undoes nothing, so a person is asked next.
    expect(drop.last.locator("h3")).to_have_text("move is partly done")


def test_a_late_result_after_a_repeat_is_shown_and_closing_it_runs_nothing(page, bank):
    bank.send("twice", "slow twice")
    eventually((bank.folder / "in-twice").exists)
    bank.client.post("sessions/twice/cancel").raise_for_status()
    bank.settled("twice", "cancelled")
    visit(page, bank, "?q=twice")
    page.get_by_text("I know that it has stopped").click()
    button(page, "It did not happen: only record that").click()
    expect(page.locator("#confirm")).to_contain_text("It may still be running")
    page.locator("#confirm .danger").click()
    expect(page.locator(".outcome")).to_contain_text("it did not happen")

    bank.run("twice", "hello")  # The teller acts on the last message only, and in this turn that is the resolution.
    bank.send("twice", "slow twice")
    eventually(lambda: count(bank, "twice", "call_started") == 2)
    (bank.folder / "go-twice").touch()
    conflict = card(page, "twice").filter(has=page.get_by_role("heading", name="slow may have taken effect twice"))
    expect(buttons(conflict)).to_have_text(["I have checked: close this"])
    expect(conflict.locator("dt", has_text="Started")).to_be_visible()
    expect(conflict.locator(".said").first).to_have_text("slow twice")
    bank.settled("twice")
    button(conflict, "I have checked: close this").click()
    expect(conflict.locator(".outcome")).to_contain_text("Resolved")
    expect(page.locator("#toast")).to_contain_text('slow(order="twice")')
    assert bank.settled("twice")["pending"] == []
    assert ledger(bank, "twice") == ["slow twice"] * 2


def test_an_idle_session_starts_a_turn_only_if_the_model_is_to_be_told_now(page, bank):
    for id in ("idle-quiet", "idle-yes", "idle-no"):
        bank.run(id, f"post {id}")
    visit(page, bank, "?q=idle-")
    button(card(page, "idle-quiet"), "It happened: only record that").click()
    card(page, "idle-yes").get_by_label("Its result").fill("receipt 9")
    button(card(page, "idle-yes"), "It happened: tell the model now").click()
    button(card(page, "idle-no"), "It did not happen: tell the model now").click()
    expect(page.locator("#confirm")).to_contain_text('the model may run post(order="idle-no") in idle-no again')
    page.locator("#confirm .danger").click()

    eventually(lambda: count(bank, "idle-yes", "turn_end") == count(bank, "idle-no", "turn_end") == 2)
    assert "receipt 9" in bank.settled("idle-yes")["output"]
    assert bank.settled("idle-quiet")["pending"] == []
    assert count(bank, "idle-quiet", "turn_end") == 1
    assert ledger(bank, "idle-") == ["post idle-quiet", "post idle-yes", "post idle-no"]


def test_a_partly_done_call_is_undone(page, bank):
    bank.run("partly", "trip partly", "waiting")
    visit(page, bank, "?q=partly")
    button(card(page, "partly").first, "Abandon the undo").click()
    bank.settled("partly")
    partial = card(page, "partly").last
    button(partial, "Undo its finished steps").click()
    assert ledger(bank, "partly") == ["reserve partly", "release partly"]
    page.locator("#confirm .danger").click()
    expect(partial).to_contain_text("Undo requested")
    eventually(
        lambda: (
            not bank.client.get("sessions/partly/pending").json()["pending"]
            and count(bank, "partly", "resolution") == 2
        )
    )
    assert ledger(bank, "partly") == ["reserve partly", "release partly", "release partly"]
