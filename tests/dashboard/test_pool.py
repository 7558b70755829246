"""The dashboard over a pool in memory."""

import re

import pytest
from playwright.async_api import expect

from dispatch.api.dashboard import instances
from dispatch.api.dashboard.instances import Instances
from dispatch.api.dashboard.queue import Queue
from dispatch.api.own_metrics import utilisation
from dispatch.controller.auth import ROOT
from dispatch.model.cloud import CloudError
from dispatch.pool.instance import IdleBehavior
from tests.dashboard.pages import find, link, names, panel, tab_to, title, visit
from tests.support.world import World, story


async def no_dns():
    raise CloudError("no DNS")


async def test_a_large_pool_has_a_map_and_lists_that_can_be_searched(page, served):
    world = await served(token="a+b/c=&d", MaxInstances=60, SyncInterval="1s")
    for number in range(60 + 1500):
        world.submit(f"c{number}", vcpus=2)
    await visit(page, world, token="a+b/c=&d")
    await expect(link(panel(page, "Instances"), "60 running")).to_be_visible()
    await expect(panel(page, "Waiting")).to_contain_text("1,500No instance has room")

    world.set_behavior("vm-59", IdleBehavior.HOLD)
    world.set_behavior("vm-60", IdleBehavior.DRAIN)
    legend = page.get_by_role("navigation", name="By condition")
    await expect(legend).to_have_text("1 held1 draining58 running")
    looks = "all => all.map((it) => getComputedStyle(it).background)"
    assert len(set(await legend.locator("i").evaluate_all(looks))) == 3
    await expect(page.get_by_role("article", name="vm-60")).to_be_visible()
    squares = page.get_by_role("navigation", name="Map of the pool").get_by_role("link")
    await tab_to(page, squares.first)
    await page.keyboard.press("ArrowRight")
    second = (await squares.nth(1).get_attribute("title")).partition(":")[0]
    await page.keyboard.press("Enter")
    await expect(title(page)).to_have_text(second)

    await link(page, "Instances").click()
    await link(page, "Next").click()
    await expect(names(page)).to_have_count(10)
    await link(page, "1 held").click()
    await expect(names(page)).to_have_text(["vm-59"])

    await link(page, "Overview").click()
    await link(page, "and 1,495 more").click()
    await link(page, "Last").click()
    await expect(panel(page, "Results")).to_contain_text("1,451\N{EN DASH}1,500 of 1,500")
    await find(page, "C14")
    await expect(names(page).first).to_have_text("c14")
    await find(page, "VM-7")
    await link(page, "vm-7").click()
    await expect(title(page)).to_have_text("vm-7")


async def test_a_pool_that_cannot_be_listed_is_unknown_and_not_empty(page, served, monkeypatch):
    monkeypatch.setattr("dispatch.sim.cloud.MemoryCloud.list", lambda _: no_dns())
    world = await served()
    await visit(page, world)

    await expect(page.get_by_role("alert")).to_contain_text("cannot list instances: no DNS")
    await expect(panel(page, "Pool")).to_contain_text("unknown VMs")
    await expect(panel(page, "Price")).to_contain_text("unknown an hour")
    await expect(panel(page, "Instances")).to_contain_text(re.compile("It is unknown which"))


@story
async def test_after_a_restart_running_work_does_not_count_as_waiting():
    world = World()
    world.submit("c")
    await world.running("c")
    world.cloud.list = no_dns

    await world.restart()
    await world.wait(30)

    queue = Queue(world.dispatcher)
    assert "not been probed" in world.why("c")
    assert (+queue.statuses(), queue.reasons(ROOT)) == ({"running": 1}, [])


@story
async def test_the_totals_follow_the_pool_without_visiting_it(monkeypatch):
    world = World()
    shown = Instances(world.dispatcher)
    for number in range(40):
        world.submit(f"c{number}", 100 + 10 * number, vcpus=1 + number % 3)
    await world.running("c39")
    shown.overview()
    visited, row = [], instances._row
    monkeypatch.setattr(instances, "_row", lambda it: visited.append(it) or row(it))

    world.set_behavior("vm-20", IdleBehavior.DRAIN)
    overview = shown.overview()

    assert [it.id for it in visited] == ["vm-20"]
    assert overview["price"] == pytest.approx(sum(it.price for it in world.pool.instances.values()))
    assert overview["claimed"]["CPU"] == utilisation(world.pool)["cpu"]
    await world.drained()
    assert shown.totals() == (0, 0)
