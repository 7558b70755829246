"""What the published cases leave out: versions, daemons, and the words of a refusal."""

import pytest

from dispatch.model.resources import GpuRequest, Port, Request
from dispatch.placement.chooser import Chooser
from tests.support.settings import make_settings

GIB = 2**30
GPU = {"Stack": "cuda", "DriverVersion": "12.10", "HardwareTarget": "8.0", "VRAM": "16GiB"}
TYPES = {
    "small": {"VCPUs": 2, "RAM": "4GiB", "Price": 0.1},
    "large": {"VCPUs": 16, "RAM": "64GiB", "IncludedScratch": "100GB", "Price": 0.8},
    "gpu": {"VCPUs": 8, "RAM": "32GiB", "Price": 2, "GPU": GPU | {"DeviceCount": 2}},
}
DAEMON = {"Command": ["true"], "CPU": 0.5, "Ports": {"TCP": [2020]}}


def choose(millicores=1000, daemon=None, **request):
    settings = make_settings(InstanceTypes=TYPES, Dispatch={"Daemons": daemon and {"d": daemon}})
    return Chooser(settings).choose(Request(millicores, **request))


@pytest.mark.parametrize(
    ("wanted", "fits"),
    [("12.9", True), ("12.10.0", True), ("12", True), ("12.10.1", False), ("12.11", False)],
)
def test_versions_compare_as_dotted_numbers(wanted, fits):
    assert bool(choose(gpu=GpuRequest("cuda", wanted, ("7",), 1)).types.eligible) == fits


def test_a_daemon_counts_only_against_the_types_that_it_runs_on():
    only_small = DAEMON | {"InstanceTypes": ["small"]}

    assert choose(2000).types.eligible[0].name == "small"
    assert choose(2000, only_small).types.eligible[0].name == "large"
    assert choose(16000, only_small).types.eligible[0].name == "large"


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        (choose(32000), "fits 32 vCPUs, 0B of RAM (0B with overheads); the nearest, large, has"),
        (choose(1000, scratch=10**12), "fits 1 vCPU, "),
        (choose(ram=64 * GIB), "(67.37GiB with overheads); the nearest, large, has only 64GiB"),
        (choose(scratch=10**12), "1TB of scratch; the nearest, large, has only 100GB of scratch"),
        (choose(gpu=GpuRequest("cuda", count=3)), "3 cuda GPUs; the nearest, gpu, has only 2"),
        (choose(gpu=GpuRequest("cuda", count=2, vram=20 * GIB)), "only 16GiB of VRAM a device"),
        (choose(gpu=GpuRequest("tpu", count=1)), "unknown GPU stack 'tpu'"),
        (choose(preemptible=True), "the nearest, small, is not preemptible"),
        (choose(ports=frozenset({Port(22)})), "port 22/tcp is in ReservedPorts"),
        (choose(daemon=DAEMON, ports=frozenset({Port(2020)})), "has a daemon on port 2020/tcp"),
    ],
)
def test_a_refusal_says_what_was_asked_and_what_the_nearest_type_lacks(shape, words):
    assert not shape.types.fitting
    assert words in shape.error
