import json
from contextlib import suppress
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dispatch.api.entries import record_of
from dispatch.backends.arvados.records import MalformedRecord, container_of, status_of
from dispatch.model.container import Container, State, Status
from dispatch.model.resources import GpuRequest, Port, Request

UUID = "zzzzz-dz642-000000000000001"
NO_GPU = {"stack": "", "driver_version": "", "hardware_target": [], "device_count": 0, "vram": 0}
RECORD = {
    "uuid": UUID,
    "state": "Locked",
    "priority": 562948217634266900,
    "locked_by_uuid": "zzzzz-gj3su-000000000000000",
    "lock_count": 2,
    "created_at": "2025-01-02T03:04:05.123456789Z",
    "command": ["bwa", "mem"],
    "container_image": "d41d8cd98f00b204e9800998ecf8427e+175",
    "mounts": {"/tmp": {"kind": "tmp", "capacity": 10}, "/keep": {"kind": "collection"}},
    "runtime_constraints": {"vcpus": 2, "ram": 8, "keep_cache_disk": 4, "gpu": NO_GPU},
    "scheduling_parameters": {"preemptible": True, "partitions": None},
    "ports": [],
}


def gpu_of(**constraints):
    return container_of({"runtime_constraints": constraints}).request.gpu


def test_an_arvados_record():
    image = RECORD["container_image"]

    assert status_of(RECORD) == Status(
        UUID, State.LOCKED, 562948217634266900, RECORD["locked_by_uuid"], 2
    )
    assert container_of(RECORD) == Container(
        UUID,
        Request(2000, ram=8, scratch=10, keep_cache_disk=4, image=image, preemptible=True),
        datetime(2025, 1, 2, 3, 4, 5, 123456, UTC),
        kind=f"{image} bwa",
    )


def test_the_built_in_controllers_record_goes_there_and_back():
    record = RECORD | {
        "revision": 7,
        "name": "align-12",
        "batch": "tuesday",
        "ports": ["53/udp", "8080/tcp"],
        "avoid_stopping": True,
        "runtime_constraints": {
            "vcpus": 0.29,
            "gpu": {"stack": "cuda", "device_count": 1, "any_device": True},
        },
    }

    status, container = status_of(record), container_of(record)

    assert (status.revision, container.batch, container.kind) == (7, "tuesday", "align-")
    assert container.request.millicores == 290
    assert container.request.ports == {Port(53, "udp"), Port(8080)}
    assert container.request.gpu == GpuRequest("cuda", None, None, 1)
    assert container.request.avoid_stopping
    again = json.loads(json.dumps(record_of(status, container)))
    assert (status_of(again), container_of(again)) == (status, container)


def test_go_can_decode_what_we_give_back():
    text = json.dumps(record_of(status_of(RECORD), container_of(RECORD)))
    record = json.loads(text, parse_float=lambda number: pytest.fail(f"{number} is no integer"))

    assert record["created_at"] == "2025-01-02T03:04:05.123456Z"
    assert record["runtime_constraints"]["gpu"] == NO_GPU
    assert not {"name", "batch", "ports", "revision"} & set(record)


def test_both_ways_to_ask_for_gpus():
    older = {"driver_version": "11.4", "hardware_capability": "8.0", "device_count": 2}
    newer = {"stack": "rocm", "driver_version": "6", "hardware_target": ["a"], "device_count": 1}

    assert gpu_of(cuda=older) == GpuRequest("cuda", "11.4", ("8.0",), 2)
    assert gpu_of(cuda=older, gpu=NO_GPU) == gpu_of(cuda=older)
    assert gpu_of(cuda=older, gpu=newer) == GpuRequest("rocm", "6", ("a",), 1)
    assert gpu_of(cuda=older | {"device_count": 0}) == gpu_of(gpu=NO_GPU) == GpuRequest()
    assert gpu_of(gpu={"stack": "cuda", "device_count": 1}) == GpuRequest("cuda", "", (), 1)


def test_equal_requests_are_one_object():
    assert container_of(RECORD).request is container_of(json.loads(json.dumps(RECORD))).request


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"mounts": []}, "mounts"),
        ({"mounts": {"/tmp": "tmp"}}, "mounts"),
        ({"mounts": {"/tmp": {"kind": "tmp", "capacity": "1G"}}}, "capacity"),
        ({"mounts": {path: {"kind": "tmp", "capacity": 2**62} for path in "ab"}}, "8EiB"),
        ({"runtime_constraints": {"ram": 2**63}}, "ram"),
        ({"runtime_constraints": {"ram": True}}, "ram"),
        ({"runtime_constraints": {"vcpus": float("nan")}}, "vcpus"),
        ({"scheduling_parameters": {"preemptible": "no"}}, "preemptible"),
        ({"ports": ["65536/tcp"]}, "ports"),
        ({"created_at": "yesterday"}, "created_at"),
    ],
)
def test_a_malformed_record_names_its_fault(change, field):
    container = container_of(RECORD | change)

    assert container.uuid == UUID
    assert field in container.fault


def test_negative_sizes_count_as_zero():
    sizes = {"vcpus": -1, "ram": -1, "keep_cache_ram": -2.0, "keep_cache_disk": -3}
    mounts = {"/a": {"kind": "tmp", "capacity": -1}, "/b": {"kind": "tmp", "capacity": 5}}
    constraints = {**sizes, "gpu": {"device_count": -1, "vram": -1}}

    container = container_of({"runtime_constraints": constraints, "mounts": mounts})

    assert (container.fault, container.request) == ("", Request(scratch=5))


KEYS = [*RECORD, *RECORD["runtime_constraints"], *NO_GPU, "cuda", "kind", "capacity", "name"]
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.just("tmp"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=6,
)


@given(st.sampled_from(KEYS), ANY_JSON)
def test_any_json_gives_a_fault_or_a_request_that_survives_the_way_back(key, value):
    record = RECORD | {key: value}
    container = container_of(record)
    with suppress(MalformedRecord):
        back = json.loads(json.dumps(record_of(status_of(record), container), allow_nan=False))
        assert container_of(back).request == container.request
