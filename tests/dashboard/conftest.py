"""A headless browser that fails a test on console errors or requests to other hosts.

It is Chromium by default. With FIREFOX=/path/to/firefox, it is Firefox through WebDriver BiDi.
"""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.programs import require_program

CHROMIUM_ARGUMENTS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
FAILING_CONSOLE_LEVELS = {"error", "warning"}

expect.set_options(timeout=60_000)


def _launch_browser(playwright):
    if firefox := os.environ.get("FIREFOX"):
        return playwright.firefox.launch(channel="moz-firefox", executable_path=firefox)
    chromium = require_program(
        shutil.which("chromium") or shutil.which("chromium-browser"), "Chromium"
    )
    return playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_ARGUMENTS)


# Not session-scoped: Playwright's running event loop would interfere with other tests.
@pytest.fixture(scope="module")
def tab():
    """Share one page between a module's tests, so that plotly.js is compiled once."""
    with sync_playwright() as playwright:
        page = _launch_browser(playwright).new_page()
        page.set_default_timeout(60_000)
        page.requests, page.errors = [], []
        page.on("request", lambda request: page.requests.append(request))
        page.on("pageerror", lambda error: page.errors.append(error.stack))
        page.on(
            "console",
            lambda message: (
                message.type in FAILING_CONSOLE_LEVELS and page.errors.append(message.text)
            ),
        )
        yield page


@pytest.fixture
def visit(tab, sqlite_server):
    """Open a learner's page, or the learner list. `expected_errors` are statuses or substrings."""
    allowed_prefixes, expected_fragments = ["data:"], []

    def open_page(
        learner=None, url=sqlite_server.url, expected_errors=(), width=1280, scheme="light"
    ):
        allowed_prefixes.append(f"{url}/")
        expected_fragments.extend(
            f"status of {error}" if isinstance(error, int) else error for error in expected_errors
        )
        tab.set_viewport_size({"width": width, "height": 720})
        tab.emulate_media(color_scheme=scheme)
        tab.goto(f"{url}/?learner={learner.name}" if learner else url)
        return tab

    tab.requests, tab.errors = [], []
    yield open_page
    tab.goto("about:blank")
    assert [
        text for text in tab.errors if not any(fragment in text for fragment in expected_fragments)
    ] == []
    assert [
        request.url
        for request in tab.requests
        if not request.url.startswith(tuple(allowed_prefixes))
    ] == []
    assert all(
        request.method == "GET" or request.url.endswith("/compare") for request in tab.requests
    )
