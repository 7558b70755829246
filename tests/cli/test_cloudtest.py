"""dispatch cloudtest, on the loopback cloud."""

import re
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import asyncssh
import pytest
from click.testing import CliRunner

from dispatch.cli.main import main
from dispatch.cloud.loopback.driver import LoopbackCloud
from dispatch.model.cloud import (
    SECRET_COPY,
    SECRET_FILE,
    BadCredentials,
    BadRequest,
    CloudError,
    Power,
    QuotaExceeded,
)
from tests.support.loopback import Loopback, processes
from tests.support.podman import podman  # noqa: F401
from tests.support.settings import config_text
from tests.support.waiting import until

CLOUD_STEPS = ["credentials and list", "create", "listed with tags", "set tags", "address"]
BOOT_STEPS = [*CLOUD_STEPS, "SSH and instance secret", "boot probe"]


@pytest.fixture
def cloud(tmp_path):
    with Loopback(tmp_path / "state") as cloud:
        yield cloud


@pytest.fixture
def arguments(tmp_path, cloud, monkeypatch):
    monkeypatch.setattr("dispatch.service.logs.configure_logging", id)  # it is process-wide

    def arguments(cloud_vms=None, containers=None, prepare=False, **sections):
        config = tmp_path / "config.yml"
        config.write_text(
            config_text(
                Dispatch={"StateDirectory": tmp_path / "state", "PrepareImage": prepare},
                Containers={"CloudVMs": cloud_vms or {}, **(containers or {})},
                **sections,
            )
        )
        return ["cloudtest", "--config", str(config)]

    return arguments


def run(arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def passed(output):
    return re.findall(r"^ok +([\w -]+?)(?::| \()", output, re.MULTILINE)


def test_every_step_passes_on_the_cheapest_type_and_another_sets_vm_is_left_alone(arguments, cloud):
    key = asyncssh.generate_private_key("ssh-ed25519").export_public_key().decode()
    tags = {"ArvadosInstanceSetID": "production"}
    other = cloud.create(token="t", provider_type="t", tags=tags, user_data="", public_key=key)
    result = run(arguments())
    assert passed(result.stdout) == [*BOOT_STEPS, "runner", "container", "destroy"], result.output
    assert "small (small) at $0.1 an hour" in result.stdout
    assert result.exit_code == 0
    assert cloud.list() == [other]


def test_under_podman_it_runs_the_image_and_leaves_no_container(podman, arguments):  # noqa: F811
    result = run([*arguments(containers={"RuntimeEngine": "podman"}), "--image", podman.image])
    assert "ok     container: podman" in result.stdout, result.output
    assert podman.containers() == []


def test_with_arvados_it_asks_crunch_run_for_its_list(arguments):
    key = asyncssh.generate_private_key("ssh-ed25519").export_private_key().decode()
    result = run(
        arguments(
            {"Driver": "loopback", "BootProbeCommand": "true", "DeployRunnerBinary": "/bin/true"},
            {"DispatchPrivateKey": key, "LocalKeepBlobBuffersPerVCPU": 0},
            SystemRootToken="token",
            InstanceTypes={"only": {"VCPUs": 1, "RAM": "1GB", "Price": 1}},
            Services={
                "Controller": {"ExternalURL": "http://127.0.0.1:1"},
                "DispatchCloud": {"InternalURLs": {"http://127.0.0.1:2": {}}},
            },
        )
    )
    assert passed(result.stdout) == [*BOOT_STEPS, "crunch-run", "destroy"], result.output
    assert result.exit_code == 0


def test_an_unknown_type_is_bad_usage(arguments):
    result = run([*arguments(), "--type", "huge"])
    assert result.exit_code == 2
    assert "'huge' is none of small, medium" in result.stderr


def test_a_failed_boot_is_told_in_the_vms_words_with_a_hint(arguments, cloud):
    probe = {"BootProbeCommand": "echo no disk >&2; exit 7", "TimeoutBooting": "2s"}
    result = run([*arguments(probe), "--type", "large"])
    assert "large (large)" in result.stdout
    assert "FAILED boot probe: exit status 7: no disk\n       Check BootProbe" in result.stdout
    assert result.stdout.endswith("Failed at: boot probe.\n")
    assert result.exit_code == 1
    assert cloud.list() == []


@pytest.mark.parametrize(
    ("prepare", "cloud_vms", "complaint", "hint"),
    [
        (True, {"InstanceInitCommand": "sleep 600"}, "is still running", "TimeoutBooting"),
        (False, {"BootProbeCommand": "echo starting; false"}, "starting", "TimeoutBooting"),
        (False, {"InstanceInitCommand": f"rm {SECRET_FILE} {SECRET_COPY}"}, "secret", "TimeoutB"),
        (False, {"BootProbeCommand": "PATH=/none docker ps"}, "not found", "the RuntimeEngine"),
    ],
)
def test_the_hint_follows_from_what_the_vm_says(arguments, prepare, cloud_vms, complaint, hint):
    said = run(arguments({**cloud_vms, "TimeoutBooting": "2s"}, prepare=prepare)).stdout
    assert re.search(f"FAILED .*{complaint}.*\n +Check .*{hint}", said), said
    assert "Gave up after TimeoutBooting, 2s." in said


@pytest.mark.parametrize("engine", ["docker", "podman"])
def test_a_missing_engine_is_named(arguments, monkeypatch, tmp_path, engine):
    (tmp_path / "bin").mkdir()
    for program in Path("/usr/bin").iterdir():
        if not program.name.startswith(("docker", "podman")):
            (tmp_path / "bin" / program.name).symlink_to(program)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    for name in ("DOCKER_HOST", "CONTAINER_HOST"):
        monkeypatch.setenv(name, f"unix://{tmp_path}/none.sock")

    said = run(arguments(containers={"RuntimeEngine": engine})).stdout

    assert re.search(f"FAILED .*{engine}.*\n +Check .*Dispatch.PrepareImage", said), said


def test_a_failed_set_up_is_told_at_once_with_its_output(arguments):
    said = run(
        arguments({"InstanceInitCommand": "echo no such share; exit 32"}, prepare=True)
    ).stdout
    assert "with exit status 32: no such share\n       Check InstanceInitCommand." in said


@pytest.mark.parametrize(
    ("call", "error", "step", "hint"),
    [
        ("list", BadCredentials("AuthFailure"), "credentials and list", "credentials"),
        ("create", BadRequest("no image ami-1"), "create", "ImageID"),
        ("create", QuotaExceeded("too many"), "create", "quotas"),
        ("set_tags", BadCredentials("not allowed"), "set tags", "permissions"),
        ("destroy", BadCredentials("not allowed"), "destroy", "console"),
    ],
)
def test_a_refusal_is_told_in_the_clouds_words(
    arguments, cloud, monkeypatch, call, error, step, hint
):
    async def refuse(*_):
        raise error

    monkeypatch.setattr(LoopbackCloud, call, refuse)
    result = run(arguments())
    assert re.search(f"FAILED {step}: {error}.*\n +Check .*{hint}", result.stdout), result.output
    assert result.exit_code == 1
    assert cloud.ids() == re.findall(r"may still be billed: (\S+)", result.stdout)


def test_a_vm_that_stops_is_not_waited_for(arguments, cloud, monkeypatch):
    real_list = LoopbackCloud.list

    async def stopped(self):
        return [replace(vm, power=Power.OFF) for vm in await real_list(self)]

    monkeypatch.setattr(LoopbackCloud, "list", stopped)
    assert re.search("FAILED listed with tags: .* is off", run(arguments()).stdout)
    assert cloud.list() == []


@pytest.mark.parametrize("reply_lost", [True, False])
def test_a_vm_that_the_cloud_does_not_know_at_first_is_not_left(
    arguments, cloud, monkeypatch, reply_lost
):
    real_create, real_list = LoopbackCloud.create, LoopbackCloud.list
    real_destroy, lagging_lists = LoopbackCloud.destroy, list(range(6))

    async def create(self, order):
        vm = await real_create(self, order)
        if reply_lost:
            raise CloudError("connection reset")
        return vm

    async def lag(self):
        if lagging_lists:
            lagging_lists.pop()
            return []
        return await real_list(self)

    async def destroy(self, vm_id):
        if not lagging_lists:
            await real_destroy(self, vm_id)

    for name, value in {"create": create, "list": lag, "destroy": destroy}.items():
        monkeypatch.setattr(LoopbackCloud, name, value)
    monkeypatch.setattr(LoopbackCloud, "listing_lag", 200)
    result = run(arguments({"TimeoutBooting": "1ms"}))
    failure = "create: connection reset" if reply_lost else "listed with tags"
    assert f"FAILED {failure}" in result.stdout
    assert "destroying lo-" in result.stdout
    assert cloud.list() == []


@pytest.mark.parametrize("fault", [signal.SIGINT, signal.SIGTERM])
def test_interrupts_never_leave_the_vm(arguments, cloud, fault):
    # Its user data hangs and ignores TERM, so both the create and the destroy take a while.
    slow = {"InstanceInitCommand": "trap '' TERM; sleep 600", "BootProbeCommand": "false"}
    command = [sys.executable, "-m", "dispatch", *arguments(slow)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as test:
        try:
            [vm] = until(cloud.list)
            test.stdout.close()  # nor may a reader that has gone
            test.send_signal(fault)
            until(lambda: all(vm.destroyed for vm in cloud.list()))
            test.send_signal(fault)
            test.wait(90)
        finally:
            test.kill()
        assert b"Traceback" not in test.stderr.read()
    assert test.returncode != 0
    assert cloud.list() == []
    assert processes(vm) == []
