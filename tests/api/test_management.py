"""The management routes, over HTTP."""

import asyncio
import json
from base64 import b64encode
from datetime import datetime

import pytest
from aiohttp import ClientSession

from dispatch.api import management
from dispatch.api.entries import container_entry, in_scheduling_order
from dispatch.api.http import ITEMS_AT_ONCE
from dispatch.model.cloud import CloudError
from dispatch.model.container import State
from dispatch.model.controller import ControllerUnavailable
from dispatch.model.resources import GpuRequest, Port
from tests.support.service import MANAGEMENT_TOKEN as TOKEN
from tests.support.waiting import eventually
from tests.support.world import FOREVER, GB, World, story

BASE = "/arvados/v1/dispatch"
ROUTES = [
    *(("GET", f"{BASE}/{name}") for name in ("containers", "container", "instances")),
    *(("POST", f"{BASE}/instances/{action}") for action in ("hold", "drain", "run", "kill")),
    *(("GET", f"/dashboard/{name}") for name in ("overview", "instance", "containers")),
    ("POST", f"{BASE}/containers/kill"),
    ("GET", "/metrics"),
    ("GET", "/metrics.json"),
]
HEALTH = "/_health/ping"
GPUS = {"Stack": "cuda", "DriverVersion": "12.4", "HardwareTarget": "8.6", "DeviceCount": 2}
GPU_MENU = {"gpu": {"ProviderType": "g5", "VCPUs": 4, "RAM": "16GB", "Price": 2, "GPU": GPUS}}


async def status(world, method, path, authorization=None, **options):
    headers = {"Authorization": authorization} if authorization else {}
    async with ClientSession(world.url) as http:
        return (await http.request(method, path, headers=headers, **options)).status


async def get(world, path, **params):
    reply = await world.http.get(path, params=params)
    assert reply.status == 200
    return await reply.json()


async def post(world, path, **form):
    reply = await world.http.post(f"{BASE}/{path}", data=form)
    return reply.status, await reply.read()


async def instances(world):
    return (await get(world, f"{BASE}/instances"))["items"]


async def test_every_route_needs_the_token(served):
    world = await served()
    for method, path in [*ROUTES, ("GET", HEALTH)]:
        assert await status(world, method, path) == 401, path
        for wrong in ("wrong", TOKEN[:-1], TOKEN + "x", "é"):
            assert await status(world, method, path, f"Bearer {wrong}") == 403, path


async def test_with_no_token_configured_everything_is_closed(served):
    world = await served(token="")
    for authorization in (None, "Bearer ", "Bearer anything"):
        for method, path in ROUTES:
            assert await status(world, method, path, authorization) == 403, path
        assert await status(world, "GET", HEALTH, authorization) == 404
    assert await status(world, "GET", "/metrics?api_token=") == 403


async def test_arvados_other_ways_to_give_a_token_open_all_but_health(served):
    world = await served()
    basic = b64encode(f"anyone:{TOKEN}".encode()).decode()
    for authorization in (f"OAuth2 {TOKEN}", f"Basic {basic}"):
        assert await status(world, "GET", "/metrics", authorization) == 200
        assert await status(world, "GET", HEALTH, authorization) == 403
    assert await status(world, "GET", f"/metrics?api_token={TOKEN}") == 200
    assert await status(world, "GET", f"{HEALTH}?api_token={TOKEN}") == 401
    assert await status(world, "GET", "/metrics", "Basic not-base64-é") == 401


async def test_a_container_entry_has_the_types_that_go_can_decode(served):
    world = await served(types=GPU_MENU)
    world.submit("c", vcpus=1.5, gpu=GpuRequest("cuda", count=1))
    await world.running("c")

    entry = await get(world, f"{BASE}/container", container_uuid="c")

    assert await get(world, f"{BASE}/containers") == {"items": [entry]}
    needs = entry["instance_resources"]
    assert needs == {"VCPUs": 2, "RAM": needs["RAM"], "Scratch": 0, "GPUs": 1, "GPUVRAM": 0}
    assert {type(amount) for amount in needs.values()} == {int} and needs["RAM"] >= GB
    assert entry["instance_types"] == [
        {
            **GPU_MENU["gpu"],
            "Name": "gpu",
            "RAM": 16 * GB,
            "IncludedScratch": 0,
            "AddedScratch": 0,
            "Preemptible": False,
            "GPU": GPUS | {"VRAM": 0},
        }
    ]
    assert "T" in entry["first_seen_at"] and datetime.fromisoformat(entry["first_seen_at"]).tzinfo
    assert (entry["phase"], entry["instance"]) == ("running", "vm-1")
    assert entry["scheduling_status"] == "running on instance vm-1"
    assert entry["container"].items() >= {"state": "Running", "name": "", "batch": ""}.items()


async def test_an_instance_shows_a_stopping_containers_room_as_still_taken(served):
    daemons = {"logs": {"Command": ["ship"], "CPU": 0.5, "Ports": {"TCP": [2020]}}}
    world = await served(types=GPU_MENU, dispatch={"Daemons": daemons})
    ports = frozenset({Port(53, "udp")})
    world.submit("c", gpu=GpuRequest("cuda", count=1), ports=ports, seconds_to_stop=FOREVER)
    await world.running("c")

    assert await post(world, "containers/kill", container_uuid="c") == (200, b"")

    [entry] = await instances(world)
    daemon, container = entry["claims"]
    assert (daemon["daemon"], daemon["phase"]) == ("logs", "running")
    assert (container["container_uuid"], container["phase"]) == ("c", "stopping")
    assert (container["gpus"], container["ports"]) == ([0], ["53/udp"])
    assert (entry["free"]["vcpus"], entry["free"]["gpus"]) == (2.5, [1])
    assert entry["ports_in_use"] == ["22/tcp", "53/udp", "2020/tcp"]
    assert [(it["name"], it["ready"]) for it in entry["daemons"]] == [("logs", True)]
    assert datetime.fromisoformat(entry["last_busy"]).tzinfo
    assert (
        entry.items()
        >= {
            "instance": "vm-1",
            "address": "vm-1",
            "price": 2,
            "arvados_instance_type": "gpu",
            "provider_instance_type": "g5",
            "last_container_uuid": "c",
            "running_container_uuids": ["c"],
            "worker_state": "running",
            "idle_behavior": "run",
        }.items()
    )


async def test_a_pending_create_has_a_blank_id_and_cannot_be_acted_on(served):
    world = await served()
    world.cloud.create = lambda order: asyncio.Future()
    world.submit("c")

    [entry] = await eventually(lambda: instances(world))

    assert (entry["instance"], entry["worker_state"]) == ("", "booting")
    assert (await post(world, "instances/kill", instance_id=""))[0] == 400


async def test_hold_run_drain_and_kill(served):
    world = await served()
    world.submit("c")
    await world.running("c")
    tags = lambda: world.cloud.machines["vm-1"].vm.tags  # noqa: E731

    for action in ("hold", "run", "drain"):
        reason = "disk\nerrors"
        assert await post(world, f"instances/{action}", instance_id="vm-1", reason=reason) == (
            200,
            b"",
        )
        await world.until(lambda action=action: tags()["ArvadosIdleBehavior"] == action, 60)
    [entry] = await instances(world)
    assert entry["drain_reason"] == r"via management API: disk\nerrors"

    assert (await post(world, "instances/kill?instance_id=vm-1"))[0] == 200
    await world.until(lambda: "vm-1" not in world.cloud.machines, 60)


@pytest.mark.parametrize("action", ["hold", "run"])
async def test_an_instance_that_is_leaving_cannot_be_kept(served, action):
    world = await served()
    world.submit("c")
    await world.running("c")
    world.cloud.destroy = lambda vm_id: asyncio.Event().wait()
    await post(world, "instances/kill?instance_id=vm-1")

    status, body = await post(world, f"instances/{action}", instance_id="vm-1")

    assert status == 409
    assert b"already shutting down" in body


async def test_a_killed_container_ends_and_its_neighbour_goes_on(served):
    world = await served(dispatch={"Policy": "pack"})
    world.submit("c")
    world.submit("neighbour")
    await world.running("c", "neighbour")

    await post(world, "containers/kill", container_uuid="c", reason="runaway")

    await world.until(lambda: world.state("c") is State.CANCELLED, 60)
    assert world.state("neighbour") is State.RUNNING and len(world.starts_of("c")) == 1


async def test_a_missing_id_is_400_and_an_unknown_one_404(served):
    world = await served()
    world.cloud.boot_seconds = FOREVER
    world.submit("waits")
    await world.until(lambda: world.cloud.machines, 60)

    for method, path in ROUTES:
        if method == "POST":
            ids = {"container_uuid": "waits", "instance_id": "vm-9"}
            assert (await world.http.post(path)).status == 400
            assert (await world.http.post(path, data=ids)).status == 404
            assert (await world.http.get(path, params=ids)).status == 405
    assert (await world.http.get(f"{BASE}/container?container_uuid=x")).status == 404
    assert (await world.http.get(f"{BASE}/container")).status == 404
    assert (await world.http.get("/dashboard/containers?page=two")).status == 400


@pytest.mark.parametrize(
    "content_type",
    ["multipart/form-data", "application/x-www-form-urlencoded; charset=nonsense"],
)
async def test_a_body_that_is_not_a_form_is_400(served, content_type):
    world = await served()
    headers = {"Content-Type": content_type}
    reply = await world.http.post(f"{BASE}/instances/hold", data=b"\xff=", headers=headers)
    assert (reply.status, await reply.json()) == (
        400,
        {"errors": ["the request's body is not a URL-encoded form"]},
    )


async def test_the_double_slash_of_arvados_server_is_redirected(served):
    world = await served()
    world.submit("c")
    await world.running("c")
    async with ClientSession(headers=world.http.headers) as http:
        await http.post(f"{world.url}/{BASE}/instances/hold?instance_id=vm-1")
        listing = await (await http.get(f"{world.url}/{BASE}/instances")).json()
    assert [entry["idle_behavior"] for entry in listing["items"]] == ["hold"]


async def test_the_instance_secret_is_in_no_reply(served):
    world = await served()
    world.submit("c")
    await world.running("c")
    secret = world.cloud.machines["vm-1"].vm.tags["ArvadosInstanceSecret"]

    for path in (path for method, path in ROUTES if method == "GET"):
        reply = await get_text(world, path, container_uuid="c", instance_id="vm-1")
        assert secret not in reply and TOKEN not in reply


async def get_text(world, path, **params):
    return await (await world.http.get(path, params=params, raise_for_status=True)).text()


async def test_health_names_what_cannot_be_read_until_it_can(served, monkeypatch):
    world = await served(SyncInterval="1s")

    async def health_is(expected):
        return await get(world, HEALTH) == expected

    for part, call, error, words in [
        (world.controller, "held", ControllerUnavailable("503"), "the queue cannot be read: 503"),
        (world.cloud, "list", CloudError("no DNS"), "the cloud cannot list instances: no DNS"),
    ]:

        async def fail(*_, error=error):
            raise error

        monkeypatch.setattr(part, call, fail)
        await eventually(lambda words=words: health_is({"health": "ERROR", "error": words}))
        monkeypatch.undo()
        await eventually(lambda: health_is({"health": "OK"}))


async def test_other_tasks_run_between_the_pieces_of_a_long_list(served, monkeypatch):
    world = await served(MaxInstances=1)
    for number in range(10 * ITEMS_AT_ONCE):
        world.submit(f"c{number}")
    await world.until(lambda: len(world.dispatcher.mirror.entries) == 10 * ITEMS_AT_ONCE, 60)
    in_this_turn, longest = [], []

    def counting(*arguments):
        in_this_turn.append(1)
        longest.append(len(in_this_turn))
        asyncio.get_running_loop().call_soon(in_this_turn.clear)
        return container_entry(*arguments)

    monkeypatch.setattr(management, "container_entry", counting)

    items = json.loads(await get_text(world, f"{BASE}/containers"))["items"]

    assert len({item["container"]["uuid"] for item in items}) == len(items) == 10 * ITEMS_AT_ONCE
    assert max(longest) == ITEMS_AT_ONCE


@story
async def test_the_list_is_in_scheduling_order_and_survives_changes_while_it_is_read():
    world = World(MaxInstances=1)
    world.submit("runs", vcpus=2, priority=1)
    await world.running("runs")
    for uuid, vcpus, priority in [("low", 2, 5), ("high", 1, 9), ("goes", 1, 7), ("later", 1, 5)]:
        world.submit(uuid, vcpus=vcpus, priority=priority)
    await world.wait(30)
    listing = (entry.status.uuid for entry in in_scheduling_order(world.dispatcher))
    assert [next(listing), next(listing)] == ["runs", "high"]

    world.cancel("goes")
    world.cancel("runs")
    world.submit("new")
    await world.running("high")

    assert list(listing) == ["low", "later"]
