"""The operator's page in a real browser. What a button did is judged by the bank's ledger."""

import asyncio
import functools
import re
import signal
import sys
import threading
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from playwright.sync_api import expect

from outlast import Guard, OutcomeUnknown
from tests.support.browser import BANK, bank, banks, browser, button, card, ledger, page, visit, with_token  # noqa: F401
from tests.support.served import OUTLAST, TOKEN, Served, eventually

# ruff: noqa: F811

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1"></dd><script>document.title=1</script>'
APPROVE = "Approve and run"


def waiting(server, *ids, tool="refund"):
    return [server.run(id, f"{tool} {id}", "waiting")["pending"][0]["id"] for id in ids]


def places(page):
    return page.locator(".card").evaluate_all("cards => cards.map(c => [c.offsetTop, c.offsetHeight])")


def centre(locator):
    expect(locator).to_be_enabled()
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def confirm(page):
    page.locator("#confirm .danger").click()


def toast(page):
    return page.locator("#toast")


# Deciding


@pytest.mark.parametrize("width", [1280, 360])
@with_token
def test_cards_never_move_and_a_second_tap_pays_nothing(page, bank, width):
    a, b, c, d = (f"move{width}{letter}" for letter in "abcd")
    first, *_ = waiting(bank, a, b, c, d)
    page.set_viewport_size({"width": width, "height": 2400})
    visit(page, bank, f"?q=move{width}")
    expect(page.locator(".card")).to_have_count(4)
    before, on_a, on_c = places(page), centre(button(card(page, a), APPROVE)), centre(button(card(page, c), APPROVE))

    bank.client.post(f"sessions/{a}/pending/{first}/deny", json={"by": "ann", "reason": "a duplicate"})
    bank.client.post(f"sessions/{b}/cancel", json={"by": "bob"})
    bank.run(f"move{width}z", "fail never", "failed")
    expect(card(page, a)).to_contain_text("Denied by ann")
    expect(card(page, b)).to_contain_text("Withdrawn: bob cancelled the turn")
    expect(page.locator("#fresh")).to_have_text("1 new (1 failure): show")
    page.mouse.click(*on_a)
    page.mouse.click(*on_c)
    time.sleep(0.4)
    page.mouse.click(*on_c)
    expect(toast(page)).to_have_text(f'Approved refund(order="{c}", cents=1999) in {c}.')
    expect(card(page, c)).to_contain_text(f"Result: refunded {c}")
    assert places(page)[:4] == before
    assert ledger(bank, f"move{width}") == [f"refund {c} 1999"]

    page.locator("#fresh").click()
    expect(page.locator(".card .kind")).to_have_text(["Failed", "Approval"])


@with_token
def test_a_reason_and_an_age_outlive_a_message_a_restart_and_back(page, bank):
    waiting(bank, "keep")
    visit(page, bank, "?q=keep")
    reason, since = card(page, "keep").get_by_label("Reason"), page.locator(".card time.ago")
    reason.fill("over the")
    asked = since.get_attribute("datetime")
    time.sleep(1)
    bank.send("keep", "any news?")
    bank.kill()
    expect(page.locator("#outage")).to_contain_text("does not answer")
    bank.start()
    expect(page.locator("#link")).to_have_text("Live")
    page.keyboard.type(" limit")
    card(page, "keep").get_by_role("link").click()
    expect(page.locator("#timeline")).to_contain_text("any news?")
    page.go_back()
    expect(page.locator("h1:visible")).to_contain_text("you")
    page.reload()
    expect(reason).to_have_value("over the limit")
    expect(since).to_have_attribute("datetime", asked)
    button(page, "Your name").click()
    page.locator("#naming input").fill("mia")
    page.keyboard.press("Enter")
    expect(button(page, "Deny")).to_be_enabled()
    reason.press("Enter")
    expect(page.locator(".outcome")).to_contain_text("Denied by mia")
    expect(page.locator(".outcome")).to_contain_text("The reason given: over the limit")
    assert ledger(bank, "keep") == []


@with_token
def test_the_loser_of_a_race_reads_who_won(page, bank):
    [pending] = waiting(bank, "race")
    visit(page, bank, "?q=race")

    def overtake(route):
        bank.client.post(f"sessions/race/pending/{pending}/deny", json={"by": "ann"}).raise_for_status()
        route.continue_()

    page.route("**/approve", overtake)
    button(page, APPROVE).click()
    expect(toast(page)).to_have_text(
        'Yours was not recorded. refund(order="race", cents=1999) in race was already settled. Denied by ann.'
    )
    bank.settled("race")
    assert ledger(bank, "race") == []


def test_a_cancelled_call_that_still_runs_says_so(page, bank):
    bank.send("run1", "slow run1")
    eventually((bank.folder / "in-run1").exists)
    visit(page, bank, "sessions/run1")
    button(page, "Cancel turn").click()
    confirm(page)
    expect(card(page, "run1")).to_contain_text("may still be running")
    expect(page.get_by_role("button", name="It did not happen")).to_have_count(0)
    button(page, "Delete session").click()
    confirm(page)
    expect(toast(page)).to_contain_text("A call to slow may still be running")
    (bank.folder / "go-run1").touch()
    expect(card(page, "run1")).to_contain_text("Resolved by its late result: it happened")
    assert ledger(bank, "run1") == ["slow run1"]


def test_a_cancel_that_is_confirmed_late_stops_no_later_turn(page, bank):
    bank.send("late", "slow late")
    visit(page, bank, "sessions/late")
    button(page, "Cancel turn").click()
    (bank.folder / "go-late").touch()
    bank.settled("late")
    waiting(bank, "late")
    confirm(page)
    expect(toast(page)).to_contain_text("Nothing was sent")
    assert bank.get("sessions/late")["state"] == "waiting"


def test_each_button_of_an_unknown_outcome_says_what_it_will_do(page, bank):
    [asked] = bank.run("unk-wire", "wire unk1", "waiting")["pending"]
    bank.run("unk-post", "post unk2")
    bank.run("unk-held", "post unk3")
    bank.run("unk-held", "post unk4", "waiting")
    visit(page, bank, "?q=unk-")
    wire, post, held = (card(page, f"unk-{name}") for name in ("wire", "post", "held"))
    for shown in (asked["idempotency_key"], "Started", "wire unk1", "The policy allows it."):
        expect(wire).to_contain_text(shown)
    expect(held.locator(".arguments dd")).to_have_text(['"unk3"', '"unk4"'])
    expect(button(held, "It did not happen: run the held call")).to_be_visible()

    button(post, "It did not happen: only record that").click()
    expect(post).to_contain_text("it did not happen")
    held.get_by_label("Its result").fill("receipt 9")
    button(held, "It happened: do not repeat it").click()
    assert "receipt 9" in bank.settled("unk-held")["output"]
    button(wire, "It did not happen: run it again").click()
    expect(page.locator("#confirm")).to_contain_text('wire(order="unk1")')
    assert ledger(bank, "unk") == ["wire unk1", "post unk2", "post unk3"]
    confirm(page)
    expect(wire).to_contain_text("Result: paid")
    assert ledger(bank, "unk") == ["wire unk1", "post unk2", "post unk3", "wire unk1"]


def test_a_button_whose_meaning_has_changed_sends_nothing(page, bank):
    bank.run("mean", "post mean")
    visit(page, bank, "?q=mean")
    page.route("**/view/?*", lambda route: route.fulfill(status=304))  # The page has not seen the change yet.
    harmless = button(page, "It did not happen: only record that")
    expect(harmless).to_be_enabled()
    bank.run("mean", "post mean", "waiting")
    harmless.click()
    expect(toast(page)).to_contain_text("Nothing was sent")
    assert bank.get("sessions/mean")["pending"][0]["held"]
    assert ledger(bank, "mean") == ["post mean"]


def test_an_edit_runs_in_place_of_the_original(page, bank):
    waiting(bank, "edit")
    visit(page, bank, "?q=edit")
    page.get_by_text("Edit the arguments").click()
    expect(button(page, APPROVE)).to_be_hidden()
    for text in ("45.50", "4.000", "many"):
        page.get_by_label("cents, as").fill(text)
        button(page, "Approve and run with these arguments").click()
        expect(toast(page)).to_contain_text(f"Nothing was sent. cents: “{text}” is not a whole number")
    page.get_by_label("cents, as").fill("9007199254740993")
    button(page, "Approve and run with these arguments").click()
    expect(card(page, "edit")).to_contain_text("Result: refunded edit")
    assert ledger(bank, "edit") == ["refund edit 9007199254740993"]


def test_eight_tabs_a_frozen_server_and_signing_out(page, bank):
    waiting(bank, "tab1", "tab2")
    visit(page, bank, "?q=tab")
    tabs = [page.context.new_page() for _ in range(7)]
    for tab in tabs:
        tab.goto(f"{bank.url}#/sessions/tab1")
        expect(tab.locator("#timeline")).to_be_visible()
    button(card(page, "tab1"), APPROVE).click()
    expect(tabs[-1].locator("#timeline")).to_contain_text("refunded tab1")
    for tab in tabs[1:]:
        tab.close()

    bank.process.send_signal(signal.SIGSTOP)
    try:
        button(card(page, "tab2"), APPROVE).click()
        expect(toast(page)).to_have_text("Nothing was sent. The server does not answer.")
        assert page.locator("#link").inner_text() == "Offline"
        expect(tabs[0].locator("#link")).to_have_text("Offline")
    finally:
        bank.process.send_signal(signal.SIGCONT)
    expect(page.locator("#link")).to_have_text("Live")
    assert ledger(bank, "tab") == ["refund tab1 1999"]

    button(page, "Sign out").click()
    expect(tabs[0].get_by_label("Token")).to_be_visible()
    expect(tabs[0].locator("main")).to_be_empty()


@with_token
def test_signing_in_and_links_with_a_stray_character(page, bank):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    assert page.goto(f"{bank.url}#token={TOKEN}\u2026").status == 401
    expect(toast(page)).to_contain_text("did not accept")
    page.get_by_label("Token").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.locator("h1:visible")).to_contain_text("you")
    assert toast(page).inner_text() == ""
    for stray in (f"token={TOKEN}.", "token=%E0", "/sessions/a)", "/sessions/..", "/sessions?state=x", "/?after=%"):
        page.goto(f"{bank.url}#{stray}")
        expect(page.locator("main")).not_to_be_empty()
        page.get_by_role("link", name="Schedules").click()
        expect(page.get_by_label("new-year")).to_contain_text("Next: Feb 29")
    assert all(url.startswith(bank.url) and TOKEN not in url for url in asked)
    assert page.context.cookies() == []


def test_eighty_approvals_are_counted_and_reached_by_keyboard(page, bank):
    for number in range(80):
        bank.send(f"many{number:02}", f"refund many{number:02}")
    bank.run("many-failed", "fail never", "failed")
    visit(page, bank, "?q=many")
    expect(page.get_by_role("link", name="Approvals 80")).to_be_visible()
    page.reload()
    expect(page.locator(".card")).to_have_count(50)
    expect(page.locator(".card .kind").first).to_have_text("Failed")
    fortieth = page.locator(".card").nth(39)
    for key in ("J", "J", "J", "J", "Tab", "Tab"):
        page.keyboard.press(key)
    expect(button(fortieth, APPROVE)).to_be_focused()
    expect(button(fortieth, APPROVE)).to_be_enabled()
    page.keyboard.press("Enter")
    expect(fortieth).to_contain_text("Result")
    expect(fortieth).to_be_focused()
    assert ledger(bank, "many") == [f"refund {fortieth.locator('.id').inner_text()} 1999"]
    page.get_by_role("link", name="Next page: 30 more").click()
    expect(page.locator(".card")).to_have_count(30)
    page.keyboard.press("/")
    page.keyboard.type('refund order="many7')
    expect(page.locator(".card")).to_have_count(10)


# Finding and reading


def test_sessions_come_recent_first_and_can_be_searched(page, bank):
    for id in ("another", "find-b", "find-a"):
        bank.run(id, "hello")
    waiting(bank, "find-c")
    visit(page, bank, "sessions")
    page.get_by_label("Search by id, order or customer").fill("Bank IND-")
    expect(page.locator(".row .id")).to_have_text(["find-c", "find-a", "find-b"])
    bank.run("find-d", "hello")
    bank.run("find-b", "again")
    expect(page.locator(".row .id")).to_have_text(["find-b", "find-d", "find-c", "find-a"])
    expect(page.get_by_role("link", name="completed 3")).to_be_visible()
    page.get_by_label("States").get_by_role("link", name="waiting").click()
    expect(page.locator(".row .id")).to_have_text(["find-c"])
    page.get_by_label("Agent", exact=True).fill("clerk")
    expect(page.locator("main")).to_contain_text("No session matches")


def test_a_long_session_has_a_start_a_search_and_links(page, bank):
    bank.run("long", "check good\ncheck bad")
    for number in range(60):
        bank.run("long", f"message {number}")
    visit(page, bank, "sessions/long")
    expect(page.locator("#timeline > li")).to_have_count(100)
    page.get_by_role("link", name="Show earlier").click()
    expect(page.locator("#timeline > li")).to_have_count(200)
    row = page.locator("#timeline > .user", has_text="message 30")
    row.scroll_into_view_if_needed()
    page.get_by_role("link", name="Sessions").click()
    expect(page.locator(".rows")).to_be_visible()
    page.go_back()
    expect(row).to_be_in_viewport()

    page.get_by_role("link", name="Start").click()
    expect(page.locator("#timeline > .call", has_text='"bad"')).to_contain_text("no such order")
    expect(page.locator("#timeline > .call", has_text='"good"')).to_contain_text("in stock")
    page.get_by_label("Search this session").fill("42 MESSAGE")
    expect(page.locator("#timeline > li")).to_have_count(2)
    page.locator("#timeline .user .meta a").click()
    expect(page.locator(".target")).to_be_in_viewport()
    page.reload()
    expect(page.locator(".target")).to_contain_text("message 42")
    expect(page.locator(".target")).to_be_in_viewport()


def test_attachments_and_the_rest_of_a_result_can_be_seen(page, bank):
    bank.run("scan", "scan 1")
    visit(page, bank, "sessions/scan")
    expect(page.locator(".part.result .body")).to_contain_text("red xxx")
    expect(page.locator(".part.result")).to_contain_text("The model got the first 5,000 characters")
    page.get_by_role("button", name="Show all").click()
    expect(page.locator("#viewer")).to_contain_text("the end")
    for name, width in {"pixel.gif": 1, "fake.png": 0}.items():
        page.keyboard.press("Escape")
        page.get_by_role("button", name=name).click()
        expect(page.get_by_alt_text(name)).to_have_js_property("complete", True)
        expect(page.get_by_alt_text(name)).to_have_js_property("naturalWidth", width)
    page.keyboard.press("Escape")
    with page.expect_download() as saved:
        page.get_by_role("button", name="Save bill").click()
    assert (saved.value.suggested_filename, saved.value.path().read_bytes()) == ("bill.pdf", b"%PDF-1")
    assert page.evaluate("localStorage.length") == 1


def test_a_sub_agent_stays_live_and_counts_in_the_totals(page, bank):
    bank.run("tree", "clerk refund tree", "waiting")
    visit(page, bank, "sessions/tree")
    expect(page.locator(".totals")).to_contain_text("Tokens in200")
    expect(page.locator(".totals")).to_contain_text("Cache read80")
    expect(page.locator(".totals")).to_contain_text("$0.5000")
    expect(card(page, "tree")).to_contain_text("The user saidclerk refund tree")
    page.get_by_role("link", name="Show its steps").click()
    expect(page.locator(".nested")).to_contain_text("needs approval")
    button(page, APPROVE).click()
    expect(page.locator(".nested")).to_contain_text("Heard: refunded tree")
    expect(page.locator(".nested > .call")).to_contain_text("Approved")
    expect(page.locator("#timeline > .call", has_text="In the sub-agent")).to_contain_text(
        re.compile(r'order="tree"\)\s*Approved')
    )
    expect(card(page, "tree")).to_contain_text("Result: refunded tree")
    expect(page.locator(".totals")).to_contain_text("Tokens in400")


def test_the_timeline_is_live_across_a_crash(page, bank):
    bank.send("live", "slow live")
    eventually(lambda: "call_started" in str(bank.events("live")))
    visit(page, bank, "sessions/live")
    expect(page.locator(".entry.call")).to_be_visible()
    bank.kill()
    died = time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime())
    time.sleep(1)
    bank.start()
    assert page.locator(".entry.crash time").get_attribute("datetime") <= died
    expect(page.locator(".part.synthetic .body")).to_have_css("border-top-style", "dashed")
    expect(page.locator(".entry", has=page.locator(".part.synthetic"))).to_contain_text('slow(order="live")')
    bank.settled("live")
    bank.send("live", "ponder live")
    expect(page.locator("#draft")).to_contain_text("the provider is overloaded")
    eventually(lambda: page.locator("#draft").inner_text().count("hm") > 40)
    eventually(lambda: page.evaluate("document.documentElement.scrollHeight - scrollY - innerHeight") < 60)
    (bank.folder / "go-live").touch()
    expect(page.locator("#timeline > .assistant").last).to_contain_text("Heard: ponder")
    expect(page.locator("#draft")).to_have_count(0)


def test_text_stays_text_and_fits_a_phone(page, bank):
    bank.run("text", MARKUP)
    bank.run("text", f"refund {MARKUP}\u202e\x1b[2J{'w' * 300}", "waiting")
    page.set_viewport_size({"width": 360, "height": 700})
    views = {"?q=text": "</script>\\u202e", "sessions?q=text": "1 to decide", "sessions/text": f"Heard: {MARKUP}"}
    for view, shown in views.items():
        visit(page, bank, view)
        expect(page.locator("main")).to_contain_text(shown)
        expect(page.locator("main img, main script")).to_have_count(0)
        assert not {"\u202e", "\x1b"} & set(page.content())
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.context.set_offline(True)
    expect(page.locator("#outage")).to_be_in_viewport(ratio=1)


# Long work, and other ways to serve the page


@with_token
def test_steps_questions_signals_undo_and_deletion(page, bank):
    bank.client.post("sessions/ship/messages", json={"text": "ship s1", "context": {"user": "zoe"}})
    visit(page, bank, "sessions/ship")
    expect(page.get_by_label("Context", exact=True)).to_contain_text("zoe")
    page.get_by_label("size").select_option("large")
    page.get_by_label("fragile").select_option("No")
    page.get_by_label("weight").fill("1,500")
    button(page, "Send the answer").click()
    expect(toast(page)).to_contain_text("Nothing was sent. weight: “1,500” is not a whole number.")
    page.get_by_label("weight").fill("3")
    button(page, "Send the answer").click()
    page.get_by_label("Its value").fill("12")
    button(page, "Send the signal").click()
    expect(toast(page)).to_contain_text("Choose whether to send it as text or as JSON")
    page.get_by_label("Send as").select_option("JSON")
    button(page, "Send the signal").click()
    expect(page.get_by_label("Sleep cool-off")).to_contain_text("Until")
    expect(page.get_by_label("Callback pickup")).to_be_visible()
    for place in (".outcome", "#timeline"):
        assert page.locator(place).inner_text().count('"large"') == 1
    button(page, "Cancel turn").click()
    confirm(page)
    expect(page.locator(".entry.step", has_text="Undo book")).to_contain_text("Result")
    assert ledger(bank, "s1") == ["book s1", "ship s1 large 3 False 12", "unbook s1"]
    expect(page.locator("#timeline")).to_contain_text("These steps were undone: 'book'")
    bank.settled("ship", "cancelled")
    expect(page.locator(".status .badge")).to_have_text("cancelled")
    button(page, "Delete session").click()
    confirm(page)
    expect(page.locator("main")).to_contain_text("This session was deleted")
    expect(page.locator("main")).not_to_contain_text("parcel")
    page.reload()
    expect(page.locator("main")).to_contain_text("This session was deleted")
    expect(page.locator("main")).not_to_contain_text("zoe")


def test_a_background_task_and_a_guarded_scope(page, bank):
    def pay(order: str) -> str:
        raise OutcomeUnknown("the bank hung up")

    def call():
        with pytest.raises(Exception, match="hung up"):
            asyncio.run(Guard(store=bank.store).call(pay, {"order": "7"}, scope="thread-1"))

    (thread := threading.Thread(target=call)).start()  # Playwright has this thread's event loop.
    thread.join()
    bank.send("task", "audit task")
    visit(page, bank, "sessions/task")
    expect(page.locator("aside")).to_contain_text("audit works in the background")
    (bank.folder / "go-task").touch()
    expect(page.locator("#timeline .part.result")).to_contain_text("audited")
    page.goto(f"{bank.url}#/sessions?agent=(guard)")
    page.locator(".row", has_text="guarded scope").click()
    page.get_by_role("button", name="It happened").click()
    expect(page.locator(".outcome")).to_contain_text("it happened")


def test_ui_shows_a_store_with_no_agent(page, tmp_path):
    with Served(tmp_path) as server:
        server.send("crashed", "hold 1")
        eventually(lambda: server.effects)
    Path(server.store, "junk.jsonl").write_text("junk\n")
    with Served(tmp_path, command=[OUTLAST, "ui"], token="") as ui:
        page.goto(ui.link)
        expect(page.get_by_label("Damaged: junk")).to_be_visible()
        assert "token" not in page.url
        button(page, "It did not happen: run it again").click()
        confirm(page)
        expect(page.get_by_label("Unknown outcome: hold")).to_contain_text("it did not happen")
        button(page.get_by_label("Crashed: crashed"), "Cancel turn").click()
        confirm(page)
        expect(page.locator("h1:visible")).to_have_text("1 thing needs you")
        page.get_by_role("link", name="junk").click()
        expect(page.locator("aside")).to_contain_text("Its journal cannot be read")
        assert ui.effects == ["hold 1"]


def test_on_postgresql_a_server_for_a_fleet_decides_and_another_process_runs(page, tmp_path, postgres_url):
    with Served(tmp_path, command=BANK, store=postgres_url) as worker:
        waiting(worker, "pg")
    with Served(tmp_path, "--fleet", command=BANK, store=postgres_url) as server:
        visit(page, server)
        button(page, APPROVE).click()
        expect(card(page, "pg").locator(".outcome")).to_contain_text("Approved")
        assert server.effects == []
        with Served(tmp_path, command=BANK, store=postgres_url):
            expect(card(page, "pg")).to_contain_text("Result: refunded pg")
        page.get_by_role("link", name="Sessions").click()
        page.locator(".row", has_text="pg").click()
        expect(page.locator("#timeline")).to_contain_text("refunded pg")
        assert server.effects == ["refund pg 1999"]


def test_mounted_it_works_under_a_prefix_and_another_port_cannot_act(page, tmp_path):
    (tmp_path / "site").mkdir()
    site = ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    )
    threading.Thread(target=site.serve_forever, daemon=True).start()
    with site, Served(tmp_path, command=[sys.executable, "-m", "tests.support.host"]) as server:
        server.client.cookies["user"] = "staff"
        page.context.add_cookies([{"name": "user", "value": "staff", "domain": "127.0.0.1", "path": "/"}])
        [asked] = server.run("s", "refund 1", "waiting")["pending"]
        approve = f"{server.url}sessions/s/pending/{asked['id']}/approve"
        (tmp_path / "site/index.html").write_text(f'<form method=post action="{approve}"><button>Go</button></form>')
        page.goto(f"http://127.0.0.1:{site.server_port}/")
        button(page, "Go").click()
        expect(page.locator("body")).to_contain_text("another origin")
        site.shutdown()
        assert server.get("sessions/s")["pending"] == [asked]

        page.goto(server.url.rstrip("/"))
        page.get_by_role("link", name="s", exact=True).click()
        expect(page.locator("#timeline")).to_contain_text("refund needs approval")
        button(page, APPROVE).click()
        expect(page.locator("#timeline")).to_contain_text("Heard: refunded 1")
