import functools
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.programs import require
from tests.support.served import OUTLAST, TOKEN, Served, eventually

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1"></dd><script>document.title=1</script>'
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = require("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def page(browser):
    context, faults = browser.new_context(), []
    context.set_default_timeout(60_000)
    page = context.new_page()
    page.on("pageerror", faults.append)
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    yield page
    context.close()
    assert not faults


@pytest.fixture
def server(tmp_path):
    with Served(tmp_path) as served:
        yield served


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def test_an_operator_approves_denies_and_resolves(page, server):
    for id, text in {"a": "refund a", "b": "refund b", "c": "ship c"}.items():
        server.run(id, text, "waiting")
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    assert page.goto(server.url).status == 401
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("did not accept")
    page.get_by_label("Token").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.locator("h1:visible")).to_have_text("3 things need you")

    a, b, c = (page.locator("article", has_text=f'"{id}"') for id in "abc")
    b.get_by_label("Reason for denying").fill("too late")
    button(a, "Approve").focus()
    page.keyboard.press("Enter")
    expect(a).to_have_count(0)
    button(b, "Deny").click()  # What was typed has outlived the update.
    expect(b).to_have_count(0)
    c.get_by_label("Its result").fill("parcel 9")
    button(c, "It happened").click()
    expect(page.locator("h1:visible")).to_have_text("Nothing needs you")
    assert server.settled("a")["output"] == "Heard: refunded a"
    assert "too late" in server.settled("b")["output"]
    assert "parcel 9" in server.settled("c")["output"]
    assert server.effects == ["ship c", "refund a"]
    assert all(url.startswith(server.url) and TOKEN not in url for url in asked)
    assert page.context.cookies() == []
    button(page, "Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()


def test_the_timeline_is_live_across_a_crash(page, server):
    server.run("s", "clerk hello")
    page.goto(f"{server.url}#token={TOKEN}")
    page.get_by_role("link", name="Sessions").click()
    page.locator(".row").click()
    page.get_by_text("Its steps").click()
    expect(page.locator("details .assistant")).to_contain_text("Heard: hello")
    server.send("s", "hold 1")
    expect(page.locator(".call", has_text="hold")).to_be_visible()
    eventually(lambda: server.effects)
    server.kill()
    expect(page.get_by_role("status")).to_have_text("Reconnecting")
    server.start()
    expect(page.locator(".entry.crash")).to_have_count(1)
    expect(page.locator(".synthetic .body")).to_have_css("border-top-style", "dashed")
    expect(page.locator(".result .body")).to_have_css("border-top-style", "solid")
    expect(page.locator(".call", has_text="hold")).to_have_count(1)
    server.settled("s")
    server.send("s", "ponder")
    expect(page.locator("#draft")).to_contain_text("...")
    server.release()
    expect(page.locator("#timeline .assistant").last).to_contain_text("Heard: ponder")
    expect(page.locator("#draft")).to_be_hidden()


def test_text_stays_text_and_fits_a_phone(page, server):
    server.run("s", MARKUP)
    server.run("s", f"refund {MARKUP}\u202e{'w' * 300}", "waiting")
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(f"{server.url}#token={TOKEN}")
    for view, shown in {"": "</script>\\u202e", "sessions": "1 to decide", "sessions/s": f"Heard: {MARKUP}"}.items():
        page.goto(f"{server.url}#/{view}")
        expect(page.locator("main")).to_contain_text(shown)
        expect(page.locator("main img, main script")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_ui_shows_a_store_with_no_agent(page, tmp_path):
    with Served(tmp_path) as server:
        for number in range(60):
            server.run("long", f"message {number}")
        server.send("crashed", "hold 1")
        eventually(lambda: server.effects)
    Path(server.store, "junk.jsonl").write_text("junk\n")
    with Served(tmp_path, command=[OUTLAST, "ui"], token="") as ui:
        assert "#token=" in ui.link
        page.goto(ui.link)
        expect(page.get_by_label("Damaged: junk")).to_be_visible()
        assert "token" not in page.url
        button(page.get_by_label("Unknown outcome: hold"), "It did not happen").click()
        expect(page.get_by_label("Unknown outcome: hold")).to_have_count(0)
        page.on("dialog", lambda dialog: dialog.accept())
        button(page.get_by_label("Crashed: crashed"), "Cancel turn").click()
        expect(page.locator("h1:visible")).to_have_text("1 thing needs you")

        page.goto(f"{ui.url}#/sessions/long")
        expect(page.locator("#timeline .user")).to_have_count(50)
        button(page, "Show earlier").click()
        expect(page.locator("#timeline .user .body")).to_have_text([f"message {number}" for number in range(60)])
        assert ui.effects == ["hold 1"]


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
        button(page, "Approve").click()
        expect(page.locator("#timeline")).to_contain_text("Heard: refunded 1")
