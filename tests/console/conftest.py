"""A real browser. Any script error or breach of the content security policy fails the test that caused it.

It is Chromium, unless `FIREFOX` names that program. That needs Playwright 1.58: later ones send a command that
Firefox does not have.
"""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=120_000)  # it only keeps a failure from hanging


@pytest.fixture(scope="module")  # Playwright runs an event loop in this thread, which other modules must not find
def browser():
    if firefox := os.environ.get("FIREFOX"):
        with sync_playwright() as playwright:
            program, dark = shutil.which(firefox), {"layout.css.prefers-color-scheme.content-override": 0}
            yield playwright.firefox.launch(channel="moz-firefox", executable_path=program, firefox_user_prefs=dark)
        return
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        pytest.skip("the console's tests need chromium or google-chrome on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Opens a page of a server's console."""
    contexts, faults = [], []

    def heard(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    def open_page(server, page, **options):
        origin = f"http://127.0.0.1:{server.port}/"
        contexts.append(context := browser.new_context(reduced_motion="reduce", color_scheme="dark", **options))
        context.set_default_timeout(120_000)
        context.on("weberror", lambda error: faults.append(error.error.stack))
        context.on("console", heard)
        context.on(
            "request",
            lambda each: origin in each.url or each.url.startswith("data:") or faults.append(f"It fetched {each.url}"),
        )
        tab = context.new_page()
        tab.goto(f"{origin}#/{page}")
        return tab

    yield open_page
    for context in contexts:
        context.close()
    assert not faults
