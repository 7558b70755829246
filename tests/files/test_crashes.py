"""What a transfer survives."""

import os
import random
import shutil
import signal

import pytest

from dispatch.model.container import Cause
from dispatch.model.files import Input, Output
from tests.files.conftest import running_site, tree, write
from tests.runner.bench import once
from tests.runner.conftest import make_vm, vm  # noqa: F401
from tests.support.service import patched
from tests.support.stores import SECRET

# The service stops in the middle of a parcel, once, and leaves a file to say so.
STALL = """
import asyncio, pathlib
from dispatch.backends.native.runner import RunnerHost
def stalling(method, offset_at):
    async def call(self, *arguments):
        mark = pathlib.Path({folder!r}, method.__name__)
        if arguments[offset_at] and not mark.exists():
            mark.touch()
            while not mark.with_suffix(".go").exists():
                await asyncio.sleep(0.05)
        return await method(self, *arguments)
    return call
RunnerHost.send_input = stalling(RunnerHost.send_input, 2)
RunnerHost.parcel = stalling(RunnerHost.parcel, 1)
"""
UNUSED_BUCKET = {
    "URL": "s3://data",
    "Endpoint": "http://127.0.0.1:1",
    "AccessKeyID": "tester",
    "SecretAccessKey": SECRET,
}


@pytest.mark.parametrize(("victim", "attempts"), [("service", 1), ("vm", 3)])
def test_a_pipeline_survives_a_crash_in_mid_transfer(tmp_path, victim, attempts):
    content = random.Random(0).randbytes(2**20)
    write(tmp_path, {"in": content})
    with running_site(
        tmp_path / "site", program=patched(STALL.format(folder=str(tmp_path)))
    ) as site:
        first, second = site.client.submit_many(
            [
                {
                    "name": "a",
                    "command": ["mv", "x", "y"],
                    "input": f"x={tmp_path}/in",
                    "output": "y",
                },
                {"command": ["mv", "y", "z"], "input": "y=from:a/y", "output": "z"},
            ]
        )
        for transfer in "send_input", "parcel":
            site.until((tmp_path / transfer).exists, transfer)
            assert first.record()["exit_code"] is None
            if victim == "service":
                site.kill()
                site.start()
            else:
                site.cloud.crash(*site.cloud.ids())
                (tmp_path / f"{transfer}.go").touch()

        assert second.wait(120)["exit_code"] == 0
        second.get(tmp_path / "got")
        assert tree(tmp_path / "got") == {"z": content}
        assert len(first.record()["attempts"]) == attempts


async def test_outputs_are_stored_after_their_supervisor_is_killed(vm, tmp_path):  # noqa: F811
    script = f"echo up; {once(tmp_path / 'go')}; echo result > it"
    attempt = await vm.start(script, outputs=(Output("it"),))
    await vm.first_line(attempt)

    vm.kill_supervisor(vm.directory(attempt), signal.SIGKILL)
    (tmp_path / "go").touch()

    assert (await vm.ending(attempt)).exit_code == 0
    assert b"result\n" in await vm.host.parcel(attempt, 0)


async def test_a_login_stays_off_the_vm_so_a_later_supervisor_claims_no_success(make_vm, tmp_path):  # noqa: F811
    vm = make_vm(Buckets={"data": UNUSED_BUCKET})  # noqa: F811
    vm.install("rclone", "true")
    script = f"env; {once(tmp_path / 'go')}; touch it"
    attempt = await vm.start(script, outputs=(Output("it", "s3://data/it"),))
    await vm.first_line(attempt)
    assert vm.places_with(SECRET) == []

    vm.kill_supervisor(vm.directory(attempt))
    (tmp_path / "go").touch()

    assert (await vm.ending(attempt)).cause is Cause.VM_LOST
    assert SECRET not in await vm.output(attempt)


async def test_a_vm_that_lacks_rclone_says_so(make_vm, tmp_path):  # noqa: F811
    for program in "sh", "python3", "cat", "sha256sum", "grep", "mkdir", "chmod", "mv", "rm":
        (tmp_path / program).symlink_to(os.path.realpath(shutil.which(program, path=os.defpath)))
    vm = make_vm(environment={"PATH": str(tmp_path)}, Buckets={"data": UNUSED_BUCKET})  # noqa: F811

    ending, _ = await vm.run("true", inputs=(Input("it", "s3://data/it"),))

    assert ending.cause is Cause.UNSATISFIABLE and "has no rclone" in ending.detail
