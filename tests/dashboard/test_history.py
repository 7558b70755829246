"""The dashboard in Chromium, over a store with much in it."""

import asyncio
import re

from playwright.async_api import expect

from dispatch.controller.pruning import prune
from dispatch.model.controller import Progress
from dispatch.runner.output import HEAD
from tests.dashboard.conftest import TEAMS
from tests.dashboard.pages import (
    badge,
    button,
    find,
    link,
    names,
    panel,
    scrolls_sideways,
    title,
    visit,
)
from tests.support.controller import ROOT, TRUE

AT_THE_END = """it => it.scrollTop + it.clientHeight > it.scrollHeight - 2
    && it.getBoundingClientRect().bottom <= innerHeight"""


async def test_every_failure_is_reached_and_a_name_is_found_first(page, history):
    steps = [TRUE | {"name": f"Step-{number}"} for number in range(300)]
    uuids = await history.submit(*steps, params={"batch": "monday"})
    await asyncio.gather(*(history.run(uuid, 3) for uuid in uuids[:60]))
    for code in range(10, 20):
        await history.run(uuids[100 + code], code)
    await visit(page, history, token=ROOT)

    await expect(panel(page, "Failed").locator(".group").first).to_contain_text("Exit code 19")
    await link(page, "70 failed in all").click()
    await expect(names(page).first).to_have_text("Step-119")
    await link(page, "monday").click()
    await link(page, "and 55 more").click()
    await link(page, "Name").click()
    await expect(names(page).first).to_have_text("Step-0")
    await link(page, "Next").click()
    await expect(panel(page, "Results")).to_contain_text("51\N{EN DASH}60 of 60")
    await link(page, "Step-9").click()
    await page.reload()
    await expect(title(page)).to_have_text("Step-9")
    await page.go_back()
    await expect(names(page).last).to_have_text("Step-9")

    await find(page, "step-1")
    await expect(names(page).first).to_have_text("Step-1")
    await page.get_by_role("searchbox", name="Filter").fill("step-299")
    await expect(names(page)).to_have_text(["Step-299"])
    await history.run(uuids[299])
    await expect(panel(page, "Results").locator(".badge")).to_have_text("succeeded")


async def test_the_newest_batch_is_first_and_its_cost_outlives_its_containers(page, history):
    dated = [f"nightly-2026-12-{day:02}" for day in range(1, 24)]
    for batch in dated:
        await history.run(await history.submit_one(batch=batch), seconds=0.04)
    await visit(page, history, token=ROOT)
    newest = panel(page, "Batches").locator("tbody tr").first
    colour = "it => getComputedStyle(it).backgroundColor"

    await expect(newest).to_have_text("nightly-2026-12-230$0.000040")
    first_colour = await newest.locator(".swatch").evaluate(colour)
    await prune(history.store.database, retention=0)
    await expect(newest).to_have_text("nightly-2026-12-23deleted0$0.000040")
    await link(page, "All 23 batches").click()
    await link(page, "Name").click()
    await page.reload()
    await expect(names(page)).to_have_text(dated)
    assert await names(page).last.locator(".swatch").evaluate(colour) == first_colour


async def test_output_is_followed_cleaned_and_can_be_selected(page, history):
    uuid, other = await history.submit(TRUE | {"retries": 1}, TRUE)
    await history.run(uuid, 1, b"first try\n")
    await history.run(other, 0, b"x" * HEAD + b"\nthe end\n")
    written = b"".join(b"%d\n" % number for number in range(50_000))
    attempt = await history.start(uuid, written)
    box = page.locator("pre")

    async def write(data, shown):
        nonlocal written
        await history.store.report(Progress(attempt, offset=len(written), output=data))
        written += data
        await page.wait_for_function(
            "it => document.querySelector('pre').textContent.endsWith(it)", arg=shown
        )

    await visit(page, history, f"container={uuid}", ROOT)
    await expect(panel(page, "Output")).to_contain_text("only the end of 282.1 KiB")
    await write(
        b"\x1b[1;31mred\x1b(B\x1b[m\r\n\x1b]8;;http://x/\x1b\\a link\x1b]8;;\x1b\\\n10%\r50%",
        "\n49999\nred\na link\n50%",
    )
    assert await box.evaluate(AT_THE_END)

    await box.evaluate(
        """it => { const text = it.firstChild, at = text.data.indexOf("49999");
            getSelection().setBaseAndExtent(text, at, text, at + 5) }"""
    )
    await write(b"\r100%\n" + b"more\n" * 100, "a link\n100%\n" + "more\n" * 100)
    assert await page.evaluate("getSelection().toString()") == "49999"
    async with page.expect_download() as download:
        await button(page, "Download").click()
    assert (await (await download.value).path()).read_bytes() == written

    await box.evaluate("it => it.scrollTop = 0")
    await page.evaluate("it => location.hash = it", f"container={other}")
    await expect(panel(page, "Output")).to_contain_text("only its first 16 MiB")
    assert await box.evaluate(AT_THE_END)
    await page.go_back()
    await link(page, "Attempt 1").click()
    await expect(box).to_have_text("first try\n")


async def test_an_action_tells_what_came_of_it_and_only_under_its_own_subject(page, history):
    late, left, _ = await history.submit(
        *(TRUE | {"name": name} for name in ("late", "left", "next")), params={"batch": "b"}
    )
    requests, notice = asyncio.Queue(), page.locator("#notice")
    await page.route("**/dispatch/v1/cancel?*", requests.put_nowait)
    await page.route("**/dispatch/v1/cancel", requests.put_nowait)

    await visit(page, history, f"container={late}", ROOT)
    await button(page, "Cancel container").click()
    await history.run(late, 1)
    await (await requests.get()).continue_()
    await expect(notice).to_contain_text("Nothing was done: late had already ended")
    await expect(badge(page)).to_have_text("failed")
    await history.post("retry", uuids=[late])
    await expect(notice).to_be_empty()

    await visit(page, history, f"container={left}", ROOT)
    await button(page, "Cancel container").click()
    await link(page, "b").click()
    await (await requests.get()).fulfill(status=507, json={"errors": ["the disk is full"]})
    await expect(notice).to_have_text("“Cancel container” failed for left: the disk is full.")

    await page.unroute_all()
    await button(page, "Cancel batch").click()
    await expect(notice).to_have_text("Cancelled 3 containers of the batch “b”.")
    await button(page, "Retry failed and cancelled").click()
    await expect(panel(page, "Progress")).to_contain_text("3 waiting")


async def test_what_users_write_is_only_text_and_fits_a_narrow_screen(page, history):
    name, markup = "<script>alert(1)</script>" + "x" * 100, "<img src=x onerror=alert(2)>&a=#+%"
    uuid = await history.submit_one(name=name, batch=markup)
    await history.run(uuid, 1, markup.encode())
    await history.run(await history.submit_one(batch="__proto__"))
    await page.set_viewport_size({"width": 320, "height": 640})
    await visit(page, history, token=ROOT)
    await expect(panel(page, "Batches")).to_contain_text(re.compile(r"__proto__0\$0\.0010"))

    for to, heading in [
        *((it, it) for it in ("Instances", "Batches", markup, "Containers", name)),
        ("Overview", None),
    ]:
        await link(page, to).click()
        await (
            expect(title(page)).to_have_text(heading) if heading else panel(page, "Cost").hover()
        )
        assert not await scrolls_sideways(page), to
        assert await page.locator("body script, img:not(h1 img)").count() == 0
        if to == name:
            await expect(page.locator("pre")).to_have_text(markup)
            assert await page.locator("pre").evaluate(AT_THE_END)


async def test_a_service_that_is_always_late_is_still_shown(page, history):
    async def answer_late(route):
        await expect(page.get_by_text("The service does not answer")).to_be_visible()
        await route.continue_()

    await page.route("**/dashboard/status*", answer_late)
    await visit(page, history, token=ROOT)

    await expect(panel(page, "Batches")).to_contain_text("Nothing has been submitted")
    await page.unroute_all(behavior="ignoreErrors")


async def test_a_script_that_is_lost_on_its_way_is_asked_for_again(page, history):
    await page.route("**/words.js", lambda route: route.abort(), times=1)

    await visit(page, history, "batches", ROOT)

    await expect(title(page)).to_have_text("Batches")


async def test_a_viewer_sees_its_own_team_and_no_buttons(page, open_history):
    async with open_history(TEAMS) as history:
        for team in "ours", "theirs":
            spec = TRUE | {"name": f"of-{team}", "batch": "same"}
            [theirs] = await history.submit(spec, params={"team": team})

        await visit(page, history, "batch=same", ROOT)
        await expect(page.get_by_text("Several teams have a batch of this name")).to_be_visible()

        await visit(page, history, token=await history.token("ours", "viewer"))
        await expect(panel(page, "Containers")).to_contain_text("1 waiting")
        await expect(link(page, "Instances")).to_be_hidden()
        await link(page, "same").click()
        await link(page, "1 in all").click()
        await expect(names(page)).to_have_text(["of-ours"])
        await link(page, "of-ours").click()
        await expect(title(page)).to_have_text("of-ours")
        await expect(page.get_by_role("main").get_by_role("button")).to_have_count(0)
        await page.evaluate("it => location.hash = it", f"container={theirs}")
        await expect(page.get_by_text("There is no such container")).to_be_visible()
