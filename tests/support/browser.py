"""Chromium on the operator's page, and a server for it to show."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.programs import require
from tests.support.served import OUTLAST, TOKEN, Served

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
BANK = (OUTLAST, "serve", "-A", "tests.support.bank:agent")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    chromium = require("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    with Served(tmp_path_factory.mktemp("bank"), command=BANK) as served:
        yield served


@pytest.fixture
def page(browser):
    context, faults = browser.new_context(), []
    context.set_default_timeout(30_000)
    context.on("weberror", lambda error: faults.append(error.error))
    context.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    yield context.new_page()
    context.close()
    assert not faults


def visit(page, server, view=""):
    page.goto(f"{server.url}#token={TOKEN}")
    expect(page.locator("#link")).to_have_text("Live")
    page.goto(f"{server.url}#/{view}")


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def card(page, session):
    return page.locator(f'.card[data-key^="{session}/"]')


def ledger(server, prefix):
    """The effects on the orders that begin with `prefix`."""
    return [line for line in server.effects if line.split()[1].startswith(prefix)]
