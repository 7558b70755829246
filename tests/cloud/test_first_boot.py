"""PrepareImage and a type's own image. What the script does to a real image is in tests/vm."""

import subprocess
from pathlib import Path
from random import Random

import pytest

from dispatch.cloud.first_boot import STATUS_FILE, readiness_command
from dispatch.cloud.orders import Tagging
from dispatch.config.errors import ConfigError
from dispatch.config.servable import check_servable
from dispatch.model.cloud import SECRET_FILE
from dispatch.model.resources import Gpus
from tests.cloud.orders import GIB, PUBLIC_KEY, SET_ID, order
from tests.support.loopback import path_on
from tests.support.settings import make_settings

PREPARED = {"Dispatch": {"PrepareImage": True}}


@pytest.mark.parametrize(("gpus", "root_gib"), [(0, 80), (1, 150)])
async def test_scratch_is_on_a_larger_root_disk(fake, connect, gpus, root_gib):
    wanted = order(fake.small, added_scratch=50 * GIB, gpus=Gpus("cuda", count=gpus))

    vm = fake.vms[(await connect(sections=PREPARED).create(wanted)).id]

    assert (vm.root_gib, vm.scratch_gib) == (root_gib, 0)


async def test_a_type_may_name_its_own_image(fake, cloud):
    fake.images.add(with_drivers := fake.image[:-1] + "1")

    vms = [await cloud.create(order(fake.small, image=image)) for image in (with_drivers, "")]

    assert [fake.vms[vm.id].image for vm in vms] == [with_drivers, fake.image]


def test_the_script_is_valid_whatever_the_init_command_and_fits_ec2s_limit():
    cloud_vms = {"InstanceInitCommand": "echo 'unbalanced \" ("}
    settings = make_settings(Containers={"CloudVMs": cloud_vms}, **PREPARED)

    script = Tagging(settings, SET_ID).order(order("any").type, PUBLIC_KEY, Random(0)).user_data

    subprocess.run(["sh", "-n"], input=script, text=True, check=True)
    assert len(script) < 8 * 1024, "half of the limit is left for InstanceInitCommand"


@pytest.mark.parametrize(
    ("status", "complaint"),
    [
        (None, ""),
        (f"ready {Path('/proc/sys/kernel/random/boot_id').read_text()}", ""),
        ("ready an-earlier-boot", "PrepareImage is still to run after a reboot\n"),
        ("failed while $(this)", "PrepareImage failed while $(this)\n"),
    ],
    ids=["bought without it", "ready", "rebooted", "failed"],
)
def test_a_vm_is_ready_only_once_this_boots_set_up_has_ended(tmp_path, status, complaint):
    command = readiness_command(make_settings(**PREPARED)).replace(
        STATUS_FILE, f"{tmp_path}/status"
    )
    if status:
        (tmp_path / "status").write_text(status)

    done = subprocess.run(command, shell=True, capture_output=True, text=True)

    assert (done.returncode, done.stderr) == (1 if complaint else 0, complaint)


def test_it_is_refused_with_arvados():
    settings = make_settings(Dispatch={"PrepareImage": True, "Controller": "arvados"})
    with pytest.raises(ConfigError, match="PrepareImage: cannot prepare an image for Arvados"):
        check_servable(settings)


def test_work_waits_for_the_set_up_and_a_vm_that_lost_var_run_is_adopted(serve, tmp_path):
    gate, mounted = tmp_path / "gate", tmp_path / "mounted"
    cloud_vms = {
        "InstanceInitCommand": f"until [ -e {gate} ]; do sleep 0.1; done; touch {mounted}",
        "TimeoutIdle": "1h",
        "MaxInstances": 1,
    }
    service = serve(
        Containers={"CloudVMs": cloud_vms}, Dispatch={"PrepareImage": True, "Policy": "arvados"}
    )
    check = {"command": ["test", "-e", mounted]}
    (first,) = service.submit(check)
    service.until(lambda: "still running InstanceInitCommand" in str(service.instances()))
    gate.touch()
    assert service.finished(first)["exit_code"] == 0

    service.stop()
    (vm,) = service.cloud.list()
    path_on(vm, SECRET_FILE).unlink()  # as a reboot does

    (second,) = service.start().submit(check)
    assert service.finished(second)["exit_code"] == 0
    assert service.cloud.ids() == [vm.id]
