"""Finding things on the page as a person does: by their role and their name."""

from urllib.parse import quote

import pytest

from tests.support.service import MANAGEMENT_TOKEN


async def visit(page, service, address="", token=MANAGEMENT_TOKEN):
    await page.goto(f"{service.url}/#token={quote(token)}{address and '&'}{address}")


def panel(page, name):
    return page.get_by_role("region", name=name, exact=True)


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def link(within, name):
    return within.get_by_role("link", name=name, exact=True).first


def title(page):
    return page.locator(".title")


def badge(page):
    return page.locator(".title + .badge")


def names(page):
    """The first cell of each row of a list."""
    return panel(page, "Results").locator("td:first-child")


async def find(page, text):
    await page.get_by_role("searchbox", name="Find").fill(text)
    await page.keyboard.press("Enter")


async def tab_to(page, control):
    await control.wait_for()
    for _ in range(60):
        await page.keyboard.press("Tab")
        if await control.evaluate("it => it === document.activeElement"):
            return
    pytest.fail("Tab does not reach it")


async def choose(page, control):
    await tab_to(page, control)
    await page.keyboard.press("Enter")


async def scrolls_sideways(page):
    return await page.evaluate("document.documentElement.scrollWidth > innerWidth")
