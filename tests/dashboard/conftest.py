from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright, expect

from tests.api.conftest import served  # noqa: F401
from tests.arvados.conftest import arvados, installed, release, site  # noqa: F401
from tests.support.controller import serve_controller
from tests.support.programs import require
from tests.support.world import World

QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE = 90_000
TEAMS = {"Teams": {"ours": {}, "theirs": {}}}


@pytest.fixture
async def page():
    """No test may raise an error in the page, or go against its content security policy."""
    chromium = require("chromium", "chromium")
    expect.set_options(timeout=PATIENCE)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=QUIET)
        window = {"width": 1400, "height": 900}
        page = await browser.new_page(viewport=window, ignore_https_errors=True)
        page.set_default_timeout(PATIENCE)
        errors, page.requested = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda it: "Security Policy" in it.text and errors.append(it.text))
        page.on("request", lambda request: page.requested.append(request.url))
        page.on("dialog", lambda dialog: dialog.accept())
        yield page
        await browser.close()
    assert errors == []


@pytest.fixture
def open_history(tmp_path):
    """The dashboard over a real store, in which the test itself starts and ends containers."""

    @asynccontextmanager
    async def open_history(dispatch=None, **options):
        world = World(dispatch=dispatch)
        sections = {"Dispatch": dispatch or {}}
        async with serve_controller(tmp_path, world=world, **sections, **options) as controller:
            yield controller
        await world.kill()

    return open_history


@pytest.fixture
async def history(open_history):
    async with open_history() as controller:
        yield controller
