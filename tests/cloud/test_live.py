"""The commands, through each real driver, on fake clouds whose VMs are real SSH endpoints."""

import pytest

from tests.cloud.conftest import FAKES
from tests.runner.metadata import metadata  # noqa: F401
from tests.support.fake_cloud import LOSE_REPLY, THROTTLE
from tests.support.loopback import Loopback
from tests.support.service import patched, serve  # noqa: F401

SHORT_PAUSES = """
from dispatch.cloud.remote import replies, wire
wire.FIRST_PAUSE = replies.FIRST_POLL = 0.01
"""


@pytest.fixture(params=FAKES)
def fake(request, tmp_path):
    with Loopback(tmp_path / "cloud") as machines, FAKES[request.param](machines) as fake:
        yield fake


@pytest.fixture
def service(fake, serve):  # noqa: F811
    """Not yet started."""
    size = {"VCPUs": 2, "RAM": "8GiB", "AddedScratch": "20GiB"}
    cloud_vms = fake.cloud_vms(
        BootProbeCommand="true",
        MaxInstances=2,
        TimeoutIdle="1s",
        DriverParameters={"AdminUsername": "root", "PublicIP": True},
    )
    service = serve(
        start=False,
        Containers={"RuntimeEngine": "process", "CloudVMs": cloud_vms},
        InstanceTypes={
            "cheap": {"ProviderType": fake.small, "Price": 0.10, **size},
            "costly": {"ProviderType": fake.large, "Price": 0.12, **size},
        },
    )
    service.program = patched(SHORT_PAUSES)
    yield service
    service.close()  # before the fake that it talks to


def test_a_batch_runs_on_a_troubled_cloud_and_leaves_nothing(fake, service, tmp_path):
    fake.page_size, fake.lag = 1, 1
    fake.sold_out.add(fake.small)
    fake.upon("create", None, THROTTLE, LOSE_REPLY)
    fake.upon("list", None, LOSE_REPLY, THROTTLE)
    fake.upon("destroy", LOSE_REPLY)
    ran = tmp_path / "ran"
    batch = [{"command": ["sh", "-c", f"echo {n} >>{ran}"], "vcpus": 1} for n in range(6)]

    records = [service.finished(uuid) for uuid in service.start().submit(*batch)]

    assert [(record["state"], record["exit_code"]) for record in records] == [("Complete", 0)] * 6
    assert sorted(ran.read_text().split()) == list("012345")
    service.until(lambda: not service.instances() and not fake.resources())
    assert not fake.faults_to_come()
    if fake.driver == "ec2":
        assert service.metric("ec2_instance_starts_total", subnet_id="subnet-a", success="0") >= 2
    assert service.stop() == 0


@pytest.mark.parametrize(("fake", "loss"), [("ec2", "reclaim"), ("gce", "stop")], indirect=["fake"])
def test_work_on_a_spot_vm_that_is_taken_runs_again_and_the_remains_go(fake, service, loss):
    service.configure(InstanceTypes={"cheap": {"Preemptible": True}})
    (uuid,) = service.start().submit({"command": ["sleep", "600"], "preemptible": True})
    service.until(lambda: service.record(uuid)["state"] == "Running")
    (instance,) = service.instances()

    getattr(fake, loss)(instance["instance"])

    service.until(lambda: len(service.logged("starting container")) == 2)
    service.command("cancel", uuid)
    service.until(lambda: len(service.logged("container ended")) == 2 and not fake.resources())
    assert [line["Cause"] for line in service.logged("container ended")] == ["vm_lost", "cancelled"]


def test_after_a_spot_notice_it_checkpoints_and_finishes_elsewhere(
    metadata,  # noqa: F811
    fake,
    service,
    tmp_path,
):
    service.configure(InstanceTypes={"cheap": {"Preemptible": True}})
    script = f"""
        cd {tmp_path}; [ -e checkpoint ] && exec cat checkpoint
        trap 'until [ -e go ]; do sleep 0.1; done; echo half done >checkpoint; exit 0' TERM
        touch begun; sleep 600 & wait"""
    record = {"command": ["sh", "-c", script], "preemptible": True, "stop_timeout": "2m"}
    (uuid,) = service.start().submit(record)
    service.until((tmp_path / "begun").exists, "it to begin")
    (doomed,) = fake.vms

    metadata.spot_notices.append(doomed)

    service.until(lambda: len(fake.vms) == 2, "a replacement, while it is still checkpointing")
    (tmp_path / "go").touch()
    first, second = service.finished(uuid)["attempts"]
    assert "reclaimed" in first["ending"]["detail"]
    assert first["instance"] != second["instance"]
    assert (second["ending"]["exit_code"], service.command("logs", uuid).stdout[-10:]) == (
        0,
        "half done\n",
    )
    assert service.metric("dispatch_spot_notices_total") == 1
    service.until(lambda: not fake.resources())


def test_a_wrong_image_is_told_once_in_the_clouds_words(fake, service):
    service.configure(Containers={"CloudVMs": {"ImageID": "no-such-image"}})
    (uuid,) = service.start().submit({"command": ["true"]})

    def status():
        return service.containers().get(uuid, {}).get("scheduling_status", "")

    service.until(lambda: fake.count("create") >= 2 and "no-such-image" in status())
    listings = fake.count("list")
    service.until(lambda: fake.count("list") >= listings + 2)

    assert "notfound" in status().lower()
    assert fake.count("create") == 2, "one for each type"
    (complaint,) = service.logged("cloud error")
    assert "no-such-image" in complaint["error"]
    assert service.metric("driver_operations", operation="Create", error="1") == 2
    assert fake.resources() == []


@pytest.mark.parametrize("fake", ["ec2"], indirect=True)
def test_cloudtest_tells_why_ec2_killed_the_launch(fake, service):
    reason = "Client.VolumeLimitExceeded: Volume limit exceeded"
    fake.upon("set_tags", lambda: fake.kill(*fake.vms, reason))

    assert f"is terminated: {reason}" in service.command("cloudtest", check=False).stdout


@pytest.mark.parametrize("fake", ["gce"], indirect=True)
@pytest.mark.parametrize("status", [0, 9])
def test_cloudtest_runs_a_gpu_container_on_a_gpu_type(fake, service, monkeypatch, tmp_path, status):
    """This machine has no GPU, so nvidia-smi is a script, which works only for the runner or for
    a container that was given a device."""
    (tmp_path / "bin").mkdir()
    script = (
        f'[ "$1" = -L ] && [ "$CUDA_VISIBLE_DEVICES" = 0 ] || exit 0\necho GPU 0: L4; exit {status}'
    )
    (tmp_path / "bin/nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "bin/nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin", prepend=":")
    service.configure(InstanceTypes={"costly": {"GPU": {"Stack": "cuda", "DeviceCount": 1}}})

    said = service.command("cloudtest", "--type", "costly", check=False).stdout

    failed = "FAILED GPU container: exit status 9: GPU 0: L4"
    assert (failed if status else "ok     GPU container: GPU 0: L4") in said


def test_cloudtest_passes_and_leaves_nothing(fake, service):
    fake.lag = 1

    service.command("cloudtest")

    assert fake.count("create") == fake.count("set_tags") == 1
    assert fake.resources() == []
