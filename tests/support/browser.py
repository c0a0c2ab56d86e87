"""Chromium on the operator's page, and a server for it to show."""

import os
import sys
import zlib
from contextlib import ExitStack
from functools import cache
from itertools import product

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
def banks(request, tmp_path_factory):
    """Gives the server for a kind of store and of sign-in. Each starts when it is first asked for."""
    with ExitStack() as running:

        @cache
        def server(store, sign_in):
            url = request.getfixturevalue("postgres_cluster").new_database() if store == "postgres" else None
            command = BANK if sign_in == "token" else (sys.executable, "-m", "tests.support.identified_bank")
            return running.enter_context(Served(tmp_path_factory.mktemp("bank"), command=command, store=url))

        yield server


@pytest.fixture
def bank(request, banks):
    """The tests are spread over the variants by their names. `PAGE_VARIANT=postgres,identify` puts all on one."""
    variants = list(product(("files", "postgres"), ("token", "identify")))
    spread = variants[zlib.crc32(request.node.name.encode()) % len(variants)]
    store, sign_in = os.environ.get("PAGE_VARIANT", ",".join(spread)).split(",")
    return banks(store, getattr(request, "param", sign_in))


with_token = pytest.mark.parametrize("bank", ["token"], indirect=True)
"""For a test that gives names or contexts, which a server with `identify` refuses."""
with_identify = pytest.mark.parametrize("bank", ["identify"], indirect=True)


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
