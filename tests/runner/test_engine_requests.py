"""What no engine here can show: GPUs, and the words of the clouds' registries."""

import base64
import json

import pytest

from dispatch.runner import gpus
from dispatch.runner.blame import pull_failure
from dispatch.runner.container_options import options_of
from dispatch.runner.docker import Docker
from dispatch.runner.logins import LoginError, find_login
from dispatch.runner.podman import Podman
from dispatch.runner.role_logins import role_login
from dispatch.runner.vm import Vm
from dispatch.runner.workload import NotStarted
from tests.runner.metadata import REGION


def options(vm, gpus=(), ports=(), mounts=()):
    spec = {"image": "x", "command": ["true"], "millicores": 0, "ram": 0, "mounts": mounts}
    return options_of(vm, {**spec, "claim": {"gpus": gpus, "ports": ports}}, vm.state, {})


def docker_request(vm, **wanted):
    return Docker(vm).describe(options(vm, **wanted))["HostConfig"]


def podman_devices(vm, **wanted):
    request = Podman(vm, vm.state, None).describe(options(vm, **wanted))
    return [device["path"] for device in request["devices"]]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Three GPUs of each make. NVIDIA's device nodes are not in PCI order."""
    files = {"dev/nvidiactl": "", "dev/nvidia-uvm": ""}
    for card, minor in enumerate([2, 0, 1]):
        information = f"proc/driver/nvidia/gpus/0000:0{card}:00.0/information"
        files[information] = f"Model: \t\t Tesla T4\nDevice Minor: \t {minor}\n"
        files[f"dev/nvidia{minor}"] = ""
        files[f"sys/class/drm/renderD{129 + card}/device/vendor"] = "0x1002\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(gpus, "ROOT", tmp_path)
    return tmp_path


def test_docker_is_given_nvidias_device_nodes_as_well_as_its_gpus(machine):
    request = docker_request(Vm(machine, gpu_stack="cuda"), gpus=[0, 2])

    assert request["DeviceRequests"] == [{"DeviceIDs": ["0", "2"], "Capabilities": [["gpu"]]}]
    nodes = [device["PathOnHost"] for device in request["Devices"]]
    assert nodes == ["/dev/nvidia2", "/dev/nvidia1", "/dev/nvidiactl", "/dev/nvidia-uvm"]


def test_podman_is_given_nvidias_gpus_by_cdi(machine):
    devices = podman_devices(Vm(machine, gpu_stack="cuda"), gpus=[0, 2])
    assert devices == ["nvidia.com/gpu=0", "nvidia.com/gpu=2"]


def test_both_are_given_amds_render_nodes(machine):
    vm, own = Vm(machine, gpu_stack="rocm"), ["/dev/kfd", "/dev/dri/renderD130"]
    assert [it["PathOnHost"] for it in docker_request(vm, gpus=[1])["Devices"]] == own
    assert podman_devices(vm, gpus=[1]) == own


@pytest.mark.parametrize("stack", ["cuda", "rocm"])
def test_no_device_is_given_unasked_or_on_loopback(machine, stack):
    vm = Vm(machine, gpu_stack=stack)
    for where, wanted in [(vm, []), (vm._replace(loopback=True), [0])]:
        assert not {"Devices", "DeviceRequests"} & set(docker_request(where, gpus=wanted))
        assert podman_devices(where, gpus=wanted) == []


@pytest.mark.parametrize("path", ["/", "//", "/scratch/", "relative", "/a:ro", "/data/."])
def test_a_mount_that_the_engine_would_refuse_is_the_containers_fault(tmp_path, path):
    with pytest.raises(NotStarted, match="cannot be mounted") as raised:
        options(Vm(tmp_path), mounts=[(".", "/data"), (".", path)])
    assert raised.value.ending.cause == "unsatisfiable"


def test_a_port_is_published_on_every_address_of_a_cloud_vm(tmp_path):
    published = docker_request(Vm(tmp_path), ports=[[53, "udp"]])["PortBindings"]
    assert published == {"53/udp": [{"HostIp": "", "HostPort": "53"}]}


DENIED = "pull access denied for IMAGE, repository does not exist or may require 'docker login'"
CONTAINER, VM, REGISTRY = "bad_image", "start_failed", "service_unavailable"


@pytest.mark.parametrize("image", ["reg.example/team/x:1", "reg.example/expired/unauthorized:1"])
@pytest.mark.parametrize(
    ("message", "without_login", "with_login"),
    [
        (f"{DENIED}: denied: requested access to the resource is denied", CONTAINER, CONTAINER),
        ("requested access to the resource is denied\nunauthorized: x", CONTAINER, CONTAINER),
        ("manifest for IMAGE not found: manifest unknown: manifest unknown", CONTAINER, CONTAINER),
        ('failed to resolve reference "IMAGE": IMAGE: not found', CONTAINER, CONTAINER),
        ("no matching manifest for linux/arm64 in the manifest list", CONTAINER, CONTAINER),
        ("dial tcp: lookup reg.example: no such host", CONTAINER, CONTAINER),
        (f"{DENIED}: denied: Your authorization token has expired.", CONTAINER, REGISTRY),
        ("unauthorized: authentication failed", CONTAINER, REGISTRY),
        ("unexpected status from HEAD request to IMAGE: 403 Forbidden", CONTAINER, REGISTRY),
        ("toomanyrequests: You have reached your pull rate limit", REGISTRY, REGISTRY),
        ("received unexpected HTTP status: 502 Bad Gateway", REGISTRY, REGISTRY),
        ('Get "https://IMAGE": dial tcp 127.0.0.1:443: i/o timeout', REGISTRY, REGISTRY),
        ("dial tcp: lookup reg.example: server misbehaving", REGISTRY, REGISTRY),
        ("writing blob: write /var/tmp/storage: no space left on device", VM, VM),
        ("failed to register layer: mkdir /var/lib/docker/x: read-only file system", VM, VM),
    ],
)
def test_a_failed_pull_is_blamed_on_whoever_caused_it(image, message, without_login, with_login):
    message = message.replace("IMAGE", image)
    causes = [pull_failure(image, message, has, "").ending.cause for has in (False, True)]
    assert causes == [without_login, with_login]


@pytest.mark.parametrize(
    ("image", "user"),
    [
        ("alpine", "hub"),
        ("docker.io/team/x:1", "hub"),
        ("quay.io/team/x:1", "team"),
        ("quay.io/teams/x", "quay"),
        ("reg.example:5000/x@sha256:00", "port"),
        ("reg.example/x", None),
    ],
)
def test_a_login_goes_only_to_its_own_registry(image, user):
    users = {
        "https://index.docker.io/v1/": "hub",
        "quay.io": "quay",
        "quay.io/team": "team",
        "https://Reg.example:5000": "port",
    }
    auths = {
        key: {"auth": base64.b64encode(f"{name}:p:w".encode()).decode()}
        for key, name in users.items()
    }
    expected = user and {"username": user, "password": "p:w"}
    assert find_login(image, json.dumps({"auths": auths})) == expected


def test_ecr_gives_a_login_for_a_request_signed_with_the_instance_profile(metadata):
    registry = f"111122223333.dkr.ecr.{REGION}.amazonaws.com"
    assert role_login("ec2", registry) == {"username": "AWS", "password": "role-token"}

    with pytest.raises(LoginError, match="is not a registry of ECR"):
        role_login("ec2", "reg.example")
    metadata.has_role = False
    with pytest.raises(LoginError, match="answered 404: has the VM a role"):
        role_login("ec2", registry)
