"""Costs by team, label and day, and the budgets that they count against."""

import json
from datetime import timedelta

import pytest

from dispatch.model.controller import Usage
from tests.live.site import live, one_type
from tests.support.controller import TRUE, MovableClock

TEAMS = {"Teams": {"lab": {"MonthlyBudget": 1}, "ops": {}}}


async def spend(controller, token, cents, **fields):
    [uuid] = await controller.submit(TRUE | fields, token=token)
    await controller.run(uuid, seconds=cents * 10, vm=uuid)


async def test_cost_is_divided_by_team_label_and_day(open_controller):
    clock = MovableClock()
    async with open_controller(clock, Dispatch=TEAMS) as controller:
        lab, ops = await controller.token("lab"), await controller.token("ops")
        await spend(controller, lab, 1, batch="b", label={"grant": "x", "step": "1"}, array="0-0")
        await spend(controller, ops, 2, batch="b", label={"grant": "x"})
        await controller.store.record_usage([Usage("idle", "big", 3.6, 100, 10)])
        clock.date_error = timedelta(days=40)
        await spend(controller, lab, 4, label={"grant": "y"})
        await spend(controller, lab, 8)
        later, cost = clock.wall().date(), controller.cost

        assert (await cost())["by_team"] == {"lab": 0.13, "ops": 0.02}
        assert (await cost())["total"] == 0.25
        assert (await cost(by_label="grant"))["by_label"] == {"": 0.08, "x": 0.03, "y": 0.04}
        assert (await cost(label=["grant=x", "step=1"]))["total"] == 0.01
        assert (await cost(since=f"{later}", until=f"{later}"))["total"] == 0.12
        assert (await cost(until=f"{later - timedelta(days=1)}"))["total"] == 0.13
        own = await cost(token=ops)
        assert own == await cost(team="ops")
        assert (own["total"], own["by_batch"]) == (0.02, {"b": 0.02})
        [month] = (await controller.get("/dispatch/v1/budgets", lab))["items"]
        assert month == {"team": "lab", "batch": None, "budget": 1, "spent": 0.12}


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ("GET cost?since=yesterday", "since: expected a day"),
        ("GET cost?since=2026-02-02&until=2026-02-01", "since is later"),
        ('GET cost?label=["grant"]', "label: expected NAME=VALUE"),
        ("POST submit?budget=5", "budget: needs a batch"),
        *((f"POST submit?batch=b&budget={it}", "budget: ") for it in ("0", "-1", "nan", "inf", "")),
    ],
)
async def test_a_bad_range_or_budget_is_explained(controller, request_, words):
    method, target = request_.split()
    status, reply = await controller.send(method, f"/dispatch/v1/{target}", json=TRUE)

    assert status == 400
    assert words in reply["errors"][0]


def test_work_past_a_budget_waits_and_buys_nothing_until_it_is_raised(tmp_path):
    teams = {"Teams": {"lab": {"MonthlyBudget": 1e-7}}}
    with live(tmp_path, Dispatch=teams, **one_type(vcpus=1, most=1)) as site:

        def submit(*options):
            spec = site.spec()
            (tmp_path / "work").write_text(f"{json.dumps(spec)}\n" * 3)
            uuids = site.command("submit", tmp_path / "work", *options).stdout.split()
            site.deeds.specs |= dict.fromkeys(uuids, spec)
            return uuids

        monthly = submit("--team", "lab")
        batch = submit("--batch", "sweep", "--budget", "$0.0000001")
        site.command("wait", monthly[0], batch[0], site.run())
        site.until(lambda: not site.vms())
        site.until(lambda: {it["Batch"] for it in site.logged("budget spent")} == {"", "sweep"})
        site.kill()
        bought = len(site.journal.vms())
        site.start()
        for uuid in monthly[1:]:
            site.waits(uuid, "the MonthlyBudget of team lab ($0.0000001) is spent")
        for uuid in batch[1:]:
            site.waits(uuid, "the budget of batch sweep")
        assert (len(site.journal.vms()), site.instances()) == (bought, [])
        assert 'dispatch_budget_used_ratio{batch="sweep"' in site.request("/metrics").decode()

        assert "$5.00" in site.command("budget", "--batch", "sweep", "5").stdout
        site.command("wait", *batch)
        site.configure(Dispatch={"Teams": {"lab": {"MonthlyBudget": 5}}})
        site.hang_up()
        site.command("wait", *monthly)
        assert "lab" in site.command("cost").stdout
