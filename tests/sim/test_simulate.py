"""Schedules, judged by the model alone: nothing here asks the planner what fits."""

import json
from collections import defaultdict
from pathlib import Path

import pytest

from dispatch.config.load import parse_settings
from dispatch.sim.simulation import simulate
from dispatch.sim.workload import Row, read_workload

EXAMPLES = Path(__file__).parents[2] / "examples"
GIB = 2**30


def configured(policy="pack", cloud_vms=None, **dispatch):
    cluster = {
        "Dispatch": {"Policy": policy, **dispatch},
        "Containers": {"CloudVMs": {"MaxInstances": 0} | (cloud_vms or {})},
    }
    overrides = json.dumps({"Clusters": {"zzzzz": cluster}})
    return parse_settings((EXAMPLES / "aws-menu.yml").read_text(), overrides)


def example(name):
    return read_workload(EXAMPLES / f"{name}.csv")[:200]


def row(submit=0, seconds=10, vcpus=1, gpus=0, priority=500):
    return Row(submit, seconds, vcpus, GIB, GIB, gpus, priority, "kind")


def check(schedule, settings):
    """Checks what --schedule writes, and that the figures follow from it."""
    rows, lines = schedule.rows, [json.loads(line) for line in schedule.json_lines()]
    vms = {it["instance"]: it for it in lines if "type" in it}
    starts = [it for it in lines if "row" in it]
    assert sorted(it["row"] for it in starts) == list(range(len(rows)))
    on_vm = defaultdict(list)
    for start in starts:
        vm, asked = vms[start["instance"]], rows[start["row"]]
        assert max(asked.submit_s, vm["ordered"] + 60) <= start["start"]
        assert start["start"] + asked.runtime_s <= vm["destroyed"]
        assert len(start["gpus"]) == asked.gpus
        on_vm[start["instance"]].append((start["start"], asked, start["gpus"]))
    for name, runs in on_vm.items():
        check_room(runs, settings.instance_types[vms[name]["type"]], settings)
    price = {name: settings.instance_types[vm["type"]].price for name, vm in vms.items()}
    for moment in {vm["ordered"] for vm in vms.values()}:
        alive = [
            price[name] for name, vm in vms.items() if vm["ordered"] <= moment < vm["destroyed"]
        ]
        assert len(alive) <= (settings.containers.cloud_vms.max_instances or len(alive))
        assert sum(alive) <= (settings.dispatch.max_price_per_hour or sum(alive)) + 1e-9
    bill = sum(price[name] * max(vm["destroyed"] - vm["ordered"], 60) for name, vm in vms.items())
    waits = [it["start"] - rows[it["row"]].submit_s for it in starts]
    figures = schedule.figures()
    assert figures["bill"] == pytest.approx(bill / 3600)
    assert figures["wait"]["mean"] == pytest.approx(sum(waits) / len(waits))
    p95 = figures["wait"]["p95"]
    assert sum(it < p95 for it in waits) < 0.95 * len(waits) <= sum(it <= p95 for it in waits)


def check_room(runs, kind, settings):
    most = settings.containers.cloud_vms.max_running_containers_per_instance or len(runs)
    for moment, _, _ in runs:
        live = [(it, ids) for start, it, ids in runs if start <= moment < start + it.runtime_s]
        devices = [device for _, ids in live for device in ids]
        assert len(live) <= most
        assert sum(it.vcpus for it, _ in live) <= kind.vcpus
        assert sum(it.ram_bytes * 100 // 95 for it, _ in live) <= kind.ram
        assert sum(it.scratch_bytes for it, _ in live) <= kind.scratch
        assert len(set(devices)) == len(devices)
        assert set(devices) <= set(range(kind.gpus.count))
        assert all(bool(it.gpus) == bool(kind.gpus.count) for it, _ in live)


@pytest.mark.parametrize("name", ["bursts", "pipelines", "gpus"])
def test_schedules_are_valid_and_patience_bounds_the_wait(name):
    choices = [configured("arvados"), configured(), configured(Patience="2m")]

    baseline, eager, patient = schedules = [simulate(example(name), it) for it in choices]

    for schedule, settings in zip(schedules, choices, strict=True):
        check(schedule, settings)
    assert eager.waits.max <= 180
    assert patient.waits.max <= 120 + 180
    assert patient.bill < baseline.bill


@pytest.mark.parametrize(
    ("cloud_vms", "dispatch"),
    [
        ({"MaxInstances": 3}, {}),
        ({"MaxRunningContainersPerInstance": 1}, {"Patience": "1m"}),
        ({}, {"MaxPricePerHour": 0.9}),
    ],
)
def test_pack_keeps_to_the_limits(cloud_vms, dispatch):
    settings = configured("pack", cloud_vms, **dispatch)

    check(simulate(example("pipelines"), settings), settings)


@pytest.mark.parametrize("patience", ["0s", "2m"])
def test_changing_the_future_changes_no_earlier_decision(patience):
    rows, settings = example("pipelines"), configured(Patience=patience)
    first = simulate(rows, settings)
    cut = sorted(it.start for it in first.placements)[130] + 1
    ended = {it.row for it in first.placements if it.start + rows[it.row].runtime_s < cut}
    other = [
        it if number in ended else it._replace(runtime_s=it.runtime_s * 3 + 50)
        for number, it in enumerate(rows)
        if it.submit_s < cut
    ]

    second = simulate([*other, *[row(cut, vcpus=4)] * 20], settings)

    def until_cut(schedule):
        rentals = {
            it._replace(destroyed=min(it.destroyed, cut))
            for it in schedule.rentals
            if it.ordered < cut
        }
        return rentals, {it._replace(seconds=0) for it in schedule.placements if it.start < cut}

    assert 0 < len(ended) < len(other)
    assert until_cut(first) == until_cut(second)
    assert first.bill != second.bill


def test_the_baseline_boots_reuses_and_idles_as_the_model_says():
    schedule = simulate([row(5, 100, 2), row(165, 7, 2)], configured("arvados"))

    assert [it.start for it in schedule.placements] == [65, 165]
    assert [(it.type.name, *it[2:]) for it in schedule.rentals] == [("c6i_large", 5, 232)]
    assert schedule.makespan == 167


def test_rows_out_of_order_with_no_run_time_or_with_priority_0_all_run():
    schedule = simulate([row(500), row(0, seconds=0), row(0, priority=0)], configured())

    assert sorted((it.row, it.start) for it in schedule.placements) == [(0, 560), (1, 60), (2, 60)]


def test_what_can_never_run_is_counted_and_does_not_hold_up_the_end():
    rows = [row(vcpus=1000), row(gpus=1), row()]

    schedule = simulate(rows, configured(MaxPricePerHour=0.2))

    assert [it.row for it in schedule.placements] == [2]
    assert "no instance type fits 1,000 vCPUs" in schedule.unsatisfiable[0]
    assert "MaxPricePerHour" in schedule.unsatisfiable[1]


def test_pack_keeps_vms_between_batches_that_follow_within_timeout_idle_less_a_boot():
    rows = [row(300 * batch, 250, vcpus=2) for batch in range(20) for _ in range(6)]

    starts = simulate(rows, configured(cloud_vms={"TimeoutIdle": "2m"})).placements

    assert max(it.row for it in starts if it.start > rows[it.row].submit_s) < 2 * 6
