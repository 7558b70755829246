"""What the metrics say, in virtual time; and their two forms."""

import asyncio
import json
import re
from datetime import timedelta
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from pytest import approx

from dispatch.api.dashboard.routes import Dashboard
from dispatch.api.exposition import Family, as_json, as_text
from dispatch.api.pulse import POINTS
from dispatch.model.cloud import NoCapacity, QuotaExceeded
from dispatch.model.container import Container
from dispatch.model.controller import ControllerUnavailable
from dispatch.model.resources import Request
from dispatch.pool.instance import IdleBehavior
from dispatch.pool.stats import Durations
from dispatch.sim.machine import DaemonProgram, Program
from tests.api.readings import PREFIX, readings, types_in
from tests.support.world import FOREVER, GB, World, story

ARVADOS_METRICS = {
    "gauge": """
        queue_entries{instance_type,state} containers_running containers_allocated_not_started
        containers_not_allocated_over_quota containers_longest_wait_time_seconds
        max_concurrent_containers last_503_time at_quota probe_age_seconds_max
        probe_age_seconds_median instances_total{category,instance_type} instances_price{category}
        vcpus_total{category} memory_bytes_total{category} ec2_instances{subnet_id}""",
    "counter": """
        boot_outcomes{outcome} instances_disappeared{state} driver_operations{error,operation}
        ec2_instance_starts_total{subnet_id,success}""",
    "summary": """
        instances_time_to_ssh_seconds instances_time_to_ready_for_container_seconds
        instances_time_from_shutdown_request_to_disappearance_seconds
        containers_time_from_queue_to_crunch_run_seconds
        instances_run_probe_duration_seconds{outcome}""",
}
MANUAL = Path(__file__).parents[2] / "docs" / "management-api.md"


def signature(family):
    labels = ",".join(pair["name"] for pair in family["metric"][0].get("label", []))
    return family["name"].removeprefix(PREFIX) + (f"{{{labels}}}" if labels else "")


def test_on_arvados_and_ec2_the_names_are_upstreams_and_the_manual_has_them_all(
    site, arvados, release
):
    uuid = arvados.add(f"wait:{release}")
    service = site.serve()
    service.until(lambda: arvados.state(uuid) == "Running")
    service.until(lambda: service.metric("ec2_instances") == 1)

    families = json.loads(service.request("/metrics.json"))

    served = {(it["type"].lower(), signature(it)) for it in families if PREFIX in it["name"]}
    assert served == {(kind, it) for kind, names in ARVADOS_METRICS.items() for it in names.split()}
    types = types_in(service.request("/metrics").decode())
    assert types == {family["name"]: family["type"].lower() for family in families}
    assert service.metric("ec2_instance_starts_total", success="1") == 1
    assert service.metric("dispatch_loop_lag_seconds_count") > 0
    documented = re.findall(r"^\| `(\w+)[^|]*\| (gauge|counter|summary) ", MANUAL.read_text(), re.M)
    assert dict(documented) == {name.removeprefix(PREFIX): kind for name, kind in types.items()}


@story
async def test_the_life_of_one_container_and_its_instance():
    world = World(dispatch={"Daemons": {"logs": {"Command": ["ship"]}}})
    world.daemon_programs["ship"] = DaemonProgram(seconds_to_ready=20)
    world.programs["c"] = Program(3600)
    created = world.clock.wall() - timedelta(seconds=100)
    world.controller.submit(Container("c", Request(1000, GB), created))

    await world.wait(30)
    booting = await readings(world)
    assert booting['queue_entries{instance_type="small",state="Queued"}'] == 1
    assert booting['instances_total{category="booting",instance_type="small"}'] == 1
    assert booting['instances_total{category="booting",instance_type="large"}'] == 0
    assert booting["containers_allocated_not_started"] == 1
    assert booting['dispatch_containers_waiting{reason="booting"}'] == 1
    assert booting["containers_longest_wait_time_seconds"] == approx(130)
    assert booting['dispatch_daemons_down{daemon="logs"}'] == 0

    await world.running("c")
    running = await readings(world)
    assert running['queue_entries{instance_type="small",state="Queued"}'] == 0
    assert running["containers_running"] == running['boot_outcomes{outcome="success"}'] == 1
    assert running["containers_longest_wait_time_seconds"] == 0
    assert running['instances_price{category="inuse"}'] == 0.1
    assert running['vcpus_total{category="inuse"}'] == 2
    assert running['memory_bytes_total{category="inuse"}'] == 8 * GB
    assert running['dispatch_utilisation_ratio{resource="cpu"}'] == 0.5
    assert running['instances_time_to_ssh_seconds{quantile="0.5"}'] == approx(60, abs=2)
    assert running["instances_time_to_ready_for_container_seconds_sum"] == approx(20, abs=2)
    assert running["containers_time_from_queue_to_crunch_run_seconds_sum"] == approx(180, abs=4)

    await world.drained(within=9000)
    gone, [machine] = await readings(world), world.bought
    assert gone['instances_disappeared{state="shutdown"}'] == 1
    assert gone['driver_operations{error="0",operation="Destroy"}'] == 1
    assert gone['instances_price{category="inuse"}'] == gone["probe_age_seconds_max"] == 0
    hours = (machine.destroyed_at - machine.ordered_at) / 3600
    assert gone["dispatch_spent_dollars_total"] == approx(0.1 * hours)


@story
async def test_an_instance_is_in_the_first_category_that_applies():
    world = World()
    world.submit("c", seconds_to_stop=30)
    await world.running("c")
    world.set_behavior("vm-1", IdleBehavior.HOLD, "")
    world.cancel("c")

    await world.wait(10)
    stopping = await readings(world)
    assert stopping['vcpus_total{category="inuse"}'] == 2
    assert stopping["dispatch_containers_stopping"] == 1

    await world.wait(60)
    held = await readings(world)
    assert held['vcpus_total{category="hold"}'] == 2 and held["dispatch_containers_stopping"] == 0


@story
async def test_waiting_is_counted_by_its_kind_of_reason():
    world = World(MaxInstances=1)
    for number in range(5):
        world.submit(f"c{number}", vcpus=2)

    await world.wait(30)

    now = await readings(world)
    assert now['dispatch_containers_waiting{reason="booting"}'] == now["at_quota"] == 1
    assert now['dispatch_containers_waiting{reason="quota"}'] == 4
    assert now["containers_not_allocated_over_quota"] == 4


@story
async def test_cloud_errors_are_counted_by_kind():
    for error, kind, reason in [
        (NoCapacity, "capacity", "cannot_buy"),
        (QuotaExceeded, "quota", "quota"),
    ]:
        world = World()

        async def refuse(order, error=error):
            raise error("no")

        world.cloud.create = refuse
        world.submit("c", vcpus=8)
        await world.wait(10)

        now = await readings(world)
        assert now[f'dispatch_cloud_errors_total{{kind="{kind}"}}'] == 1
        assert now['driver_operations{error="1",operation="Create"}'] == 1
        assert now[f'dispatch_containers_waiting{{reason="{reason}"}}'] == 1
        assert now["at_quota"] == (kind == "quota")


@story
async def test_a_stale_view_and_an_unreachable_instance_show():
    world = World()
    world.submit("c")
    await world.running("c")

    async def fail(after):
        raise ControllerUnavailable("down")

    world.controller.held = fail
    world.machine_of("c").reachable = False
    await world.wait(120)

    now = await readings(world)
    assert now['dispatch_view_stale{source="queue"}'] == 1
    assert now['dispatch_view_stale{source="cloud"}'] == 0
    assert now["probe_age_seconds_max"] == approx(120, abs=11)
    assert now['instances_run_probe_duration_seconds_count{outcome="fail"}'] > 0


@story
async def test_a_daemon_that_is_down_and_an_update_that_is_halted():
    world = World(dispatch={"Daemons": {"logs": {"Command": ["old"]}}})
    world.daemon_programs["new"] = DaemonProgram(seconds_to_ready=60, is_broken=True)
    world.submit("c")
    await world.running("c")
    series = [
        'dispatch_daemons_down{daemon="logs"}',
        'dispatch_daemon_update_halted{daemon="logs"}',
    ]

    await world.reconfigure(Daemons={"logs": {"Command": ["new"]}})

    await world.wait(30)
    assert [*map((await readings(world)).get, series)] == [1, 0]
    await world.wait(120)
    assert [*map((await readings(world)).get, series)] == [0, 1]


@story
async def test_the_plots_keep_the_last_hour():
    world = World()
    pulse = Dashboard(world.dispatcher, None).pulse
    beating = asyncio.create_task(pulse.run())
    world.submit("c", FOREVER)

    await world.wait(4000)

    beating.cancel()
    first, *_, last = pulse.history
    assert len(pulse.history) == POINTS and last.at - first.at == approx(3600, abs=5)
    assert last[1:5] == (0, 1, 1, 0.1)


def test_a_label_may_hold_any_text():
    name = 'a "b"\\ untyped\n'
    text = as_text([Family("gauge", "vms", "VMs.", {name: 1}, ("type",))]).decode()
    [family] = text_string_to_metric_families(text)
    assert family.samples[0].labels == {"type": name}


def test_a_summary_in_protobufs_json_form():
    hundred = Durations()
    for seconds in range(100, 0, -1):
        hundred.add(seconds)

    [family] = as_json([Family("summary", "s", "S.", {"a": hundred, "b": Durations()}, ("of",))])

    full, empty = family["metric"]
    assert full == {
        "label": [{"name": "of", "value": "a"}],
        "summary": {
            "sampleCount": "100",
            "sampleSum": 5050,
            "quantile": [{"quantile": it / 100, "value": it} for it in (50, 90, 95, 99)],
        },
    }
    assert {it["value"] for it in empty["summary"]["quantile"]} == {"NaN"}
