"""VMs that should take no more work, or should not be paid for any longer."""

import os
import re
import shutil
import socket
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from dispatch.backends.native import runner
from dispatch.model.container import Cause, Ending
from dispatch.model.host import HostRefused, HostUnreachable, Phase
from dispatch.model.resources import Claim, Gpus, Request
from dispatch.runner.files import read_json
from tests.runner.bench import once
from tests.support.waiting import eventually

FOUR_GPUS = Gpus("cuda", count=4)


async def test_boot_is_the_boot_probe_command(make_vm, tmp_path):
    vm = make_vm(cloud={"BootProbeCommand": f"test -e {tmp_path}/up"})
    with pytest.raises(HostRefused):
        await vm.host.boot()
    (tmp_path / "up").touch()
    await vm.host.boot()


@pytest.mark.parametrize("found", [0, 3])
async def test_missing_gpus_are_counted_and_none_is_handed_out(make_cloud_vm, found):
    vm = make_cloud_vm(gpus=FOUR_GPUS)
    listing = "".join(f"GPU {device}: NVIDIA T4 (UUID: GPU-{device})\n" for device in range(found))
    vm.install(
        "nvidia-smi", f"printf '{listing}Unable to determine the handle for GPU 3\n'; exit 1"
    )

    assert (await vm.host.probe()).broken == f"it has {found} working GPUs, and its type has 4"
    with pytest.raises(HostRefused, match="working GPUs"):
        await vm.start("true", claim=Claim(gpus=(3,)))


async def test_a_loopback_vm_counts_no_gpus_and_never_powers_off(make_vm):
    by_driver = make_vm(gpus=FOUR_GPUS, environment={"DISPATCH_LOOPBACK_ADDRESS": ""})
    by_address = make_vm(gpus=FOUR_GPUS, cloud={"Driver": "ec2"})
    for vm in (by_driver, by_address):
        assert (await vm.host.probe()).broken == ""
        assert read_json(vm.state / "session")["orphan_timeout"] == 0
        assert not (vm.state / "watchdog").exists()


async def test_an_orphan_powers_off_but_only_when_it_is_idle(make_cloud_vm):
    vm = make_cloud_vm(OrphanTimeout="1s")
    attempt = await vm.start(f"rm -f {vm.off}; sleep 2; test ! -e {vm.off}")
    await vm.reaches(attempt, Phase.RUNNING)
    vm.restart_dispatcher()

    await eventually(lambda: "ending" in read_json(vm.directory(attempt) / "record"))
    await eventually(vm.off.exists)
    assert await vm.ending(attempt) == Ending(Cause.EXIT, 0)


@pytest.mark.parametrize("engine_name", ["docker", "podman"])
async def test_an_engine_that_hangs_fails_the_start_and_breaks_the_vm(
    make_vm, monkeypatch, engine_name
):
    monkeypatch.setattr(runner, "ENGINE_TIMEOUT", 0.3)
    with TemporaryDirectory() as short, socket.socket(socket.AF_UNIX) as silent:
        silent.bind(f"{short}/sock")
        silent.listen()
        vm = make_vm(engine=engine_name, environment={"DOCKER_HOST": f"unix://{short}/sock"})
        vm.install(engine_name, "exec sleep 1000")

        ending, _ = await vm.run("true", request=Request(image="localhost/image"))
        assert ending.cause is Cause.START_FAILED
        assert re.search("hangs: .* gave no answer in 0.3s", (await vm.host.probe()).broken)


@pytest.fixture
def small_disk(vm):
    vm.state.mkdir(parents=True, exist_ok=True)
    mount = ["mount", "-t", "tmpfs", "-o", "size=80m", "tmpfs", vm.state]
    if os.geteuid() != 0 or subprocess.run(mount).returncode != 0:
        pytest.skip("needs root, to mount a small disk")
    yield
    subprocess.run(["umount", "--lazy", vm.state], check=True)


async def test_a_full_disk_breaks_the_vm_and_loses_no_result(vm, small_disk, tmp_path):
    attempt = await vm.start(f"{once(tmp_path / 'go')}; echo lost; exit 5")
    await vm.reaches(attempt, Phase.RUNNING)
    with (vm.state / "junk").open("wb", buffering=0) as junk:
        junk.write(bytes(shutil.disk_usage(vm.state).free))
    vm.restart_dispatcher()

    assert "its disk is full: 0MiB free" in (await vm.host.probe()).broken
    with pytest.raises(HostRefused, match="No space left"):
        await vm.start("true")
    (tmp_path / "go").touch()
    lost = "5 bytes of its output were lost to the VM's disk"
    assert await vm.ending(attempt) == Ending(Cause.EXIT, 5, lost)
    await vm.host.collect(attempt)
    assert (await vm.host.probe()).processes == ()


async def test_output_that_a_full_disk_did_not_take_is_marked_in_its_place(vm, small_disk):
    script = "cat /dev/zero >junk 2>&-; head -c 300000 /dev/zero; rm junk; echo after"
    ending, output = await vm.run(script)

    marked = re.fullmatch(r"\n\[dispatch: (\d+) bytes lost here: .*\]\n(\0*)after\n", output)
    assert int(marked[1]) + len(marked[2]) == 300000
    assert ending.detail.startswith(f"{marked[1]} bytes of its output were lost")


async def test_a_vm_whose_disk_turns_read_only_stops_answering(vm):
    attempt = await vm.start(once("/never"))
    await vm.reaches(attempt, Phase.RUNNING)
    if os.geteuid() != 0:
        pytest.skip("needs root, to mount")
    subprocess.run(["mount", "--bind", "--read-only", vm.state, vm.state], check=True)
    try:
        with pytest.raises(HostUnreachable, match=r"its disk has failed.*Read-only"):
            await vm.host.probe()
        with pytest.raises(HostRefused, match="Read-only"):
            await vm.host.probe()
    finally:
        subprocess.run(["umount", "--lazy", vm.state], check=True)


async def test_a_vm_without_python_says_so(vm):
    vm.install("python3", "echo 'python3: not found' >&2; exit 127")
    with pytest.raises(HostRefused, match="the runner does not start: python3: not found"):
        await vm.host.probe()


async def test_a_report_names_the_kernels_boot(vm):
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    assert (await vm.host.probe()).boot_id == boot_id
