import asyncio
import os
import signal

import pytest

from dispatch.client import routes
from dispatch.model.container import Attempt, Cause
from dispatch.model.controller import Progress
from tests.commands.conftest import submitted


async def test_detach_prints_only_the_uuid_and_every_option_arrives(user, controller):
    options = (
        "--image busybox --name n --batch b --vcpus 0.25 --ram 1GiB --scratch 2GB --gpus 2 "
        "--vram 8GB --gpu-stack rocm --port 80 --port 53/udp --env K=a=b --mount /a:/b "
        "--priority 9 --preemptible --retries 2 --time-limit 1h --stop-timeout 5s --avoid-stopping "
        "--kind k2 --workdir /w --user 1:2 --label A=1 --label B= --mount /c:/d:ro --shm 1GB "
        "--pull always"
    )
    result = await user("run", *options.split(), "--detach", "--", "ls", "--help", "$(id) 'é'")

    record = await controller.record(await submitted(controller))
    assert result.stdout == f"{record['uuid']}\n"
    gpu = record["runtime_constraints"].pop("gpu")
    assert (gpu["stack"], gpu["device_count"], gpu["vram"]) == ("rocm", 2, 8 * 10**9)
    assert record == record | {
        "command": ["ls", "--help", "$(id) 'é'"],
        "container_image": "busybox",
        "name": "n",
        "batch": "b",
        "runtime_constraints": {"vcpus": 0.25, "ram": 2**30},
        "mounts": {"/tmp": {"kind": "tmp", "capacity": 2 * 10**9}},
        "ports": ["53/udp", "80/tcp"],
        "environment": {"K": "a=b"},
        "host_mounts": [["/a", "/b"]],
        "priority": 9,
        "scheduling_parameters": {"preemptible": True},
        "retries": 2,
        "time_limit": 3600,
        "stop_timeout": 5,
        "avoid_stopping": True,
        "kind": "k2",
        "workdir": "/w",
        "user": "1:2",
        "labels": {"A": "1", "B": ""},
        "read_only_mounts": [["/c", "/d"]],
        "shm": 10**9,
        "pull": "always",
    }
    shown = [
        " ".join(line.split()) for line in (await user("show", record["uuid"])).stdout.splitlines()
    ]
    assert set(shown) > {
        *("Kind k2", "Workdir /w", "User 1:2", "Labels A=1 B=", "Mounts /a:/b /c:/d:ro"),
        *("Shm 1GB", "Pull always", "Retries 2", "Time limit 1h", "Avoid stopping yes"),
    }


async def test_only_with_the_images_entrypoint_may_the_command_be_empty(user):
    async with user.serve(Containers={"RuntimeEngine": "docker"}) as controller:
        assert (await user("run", "--image", "tool", "--detach")).exit_code == 2
        uuid = (await user("run", "--image", "tool", "--detach", "--use-entrypoint")).stdout.strip()
        await controller.store.lock(uuid)
        job = await controller.store.job(uuid)
    assert (job.command, job.use_entrypoint) == ((), True)


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--time-limit=soon", "--time-limit: expected a duration"),
        ("--secret=NOPE", "--secret: Dispatch.Secrets has no 'NOPE'"),
        ("--name=\udcff", "not UTF-8"),
        ("--env=K", "expected NAME=VALUE"),
    ],
)
async def test_a_bad_option_is_named(user, controller, option, words):
    result = await user("run", option, "true")
    assert result.exit_code == 2
    assert words in result.stderr


@pytest.mark.parametrize(
    ("cause", "exit_code", "status", "words"),
    [
        (Cause.EXIT, 0, 0, None),
        (Cause.EXIT, 7, 7, None),
        (Cause.SIGNAL, 139, 139, "killed by SIGSEGV"),
        (Cause.OUT_OF_MEMORY, 137, 137, "out of memory"),
        (Cause.TIME_LIMIT, 0, 1, "time limit reached"),
    ],
)
async def test_it_exits_as_the_container_did(user, controller, cause, exit_code, status, words):
    running = asyncio.create_task(user("run", "true"))
    uuid = await submitted(controller)
    await controller.run(uuid, exit_code, b"\xffbytes\n", cause=cause)
    result = await running
    assert (result.exit_code, result.stdout_bytes) == (status, b"\xffbytes\n")
    assert result.stderr == (f"dispatch: {uuid}: {words}\n" if words else "")


async def test_run_and_logs_follow_across_attempts(user, controller):
    running = asyncio.create_task(user("run", "--retries", 1, "flaky"))
    uuid = await submitted(controller)
    await controller.run(uuid, 1, b"first\n")
    await controller.run(uuid, 0, b"second\n")
    for result in await running, await user("logs", uuid):
        assert (result.exit_code, result.stdout) == (0, "first\nsecond\n")
        assert "attempt 1 ended (exit code 1)" in result.stderr


async def test_a_long_outage_takes_one_line_of_run_logs_and_show(user, controller):
    running = asyncio.create_task(user("run", "true"))
    uuid = await submitted(controller)
    for number in range(1, 31):
        await controller.store.lock(uuid)
        attempt, detail = Attempt(uuid, number), f"HTTP 429, request {number}"
        await controller.end(attempt, None, Cause.SERVICE_UNAVAILABLE, detail)
    await controller.run(uuid, 0, b"at last\n")

    for result in await running, await user("logs", uuid):
        assert (result.exit_code, result.stdout) == (0, "at last\n")
        [line] = result.stderr.splitlines()
        assert "a service was unavailable: HTTP 429" in line
    *_, waits, last = (await user("show", uuid)).stdout.splitlines()
    assert (waits.split()[:4], last.split()[0]) == (["1-30", "vm-1", "-", "30s"], "31")


async def test_logs_prints_all_there_is_so_far(user, controller):
    uuid = await controller.submit_one()
    assert (await user("logs", uuid)).output == ""
    attempt, piece = await controller.start(uuid), bytes(range(256)) * 3000
    for n in range(4):
        await controller.store.report(Progress(attempt, offset=n * len(piece), output=piece))
    assert (await user("logs", uuid)).stdout_bytes == piece * 4


async def test_a_long_wait_is_explained(user, controller, monkeypatch):
    class Asked(list):
        event = asyncio.Event()

        def __iter__(self):
            self.event.set()
            return super().__iter__()

    monkeypatch.setattr(routes, "POLL_SECONDS", 0.01)
    monkeypatch.setattr("dispatch.cli.run.SECONDS_BETWEEN_REASONS", 0)
    running = asyncio.create_task(user("run", "true"))
    uuid = await submitted(controller)
    user.queue = Asked([{"container": {"uuid": uuid}, "scheduling_status": "at MaxInstances"}])
    await user.queue.event.wait()
    await controller.run(uuid)
    assert (await running).stderr == f"dispatch: {uuid}: at MaxInstances\n"


async def test_ctrl_c_cancels_and_says_so(user, controller):
    process = await user.spawn("run", "sleep", "99")
    uuid = await submitted(controller)
    process.send_signal(signal.SIGINT)
    _, errors = await process.communicate()
    assert process.returncode == 130
    assert f"cancelled {uuid}" in errors.decode()
    assert await controller.uuids(["state", "=", "Cancelled"]) == await controller.uuids() == [uuid]


async def test_run_wait_and_logs_ride_out_a_restart(user):
    async with user.serve() as controller:
        run = await user.spawn("run", "work")
        attempt = await controller.start(await submitted(controller), b"before\n")
        follow = await user.spawn("logs", "--follow", attempt.uuid)
        wait = await user.spawn("wait", attempt.uuid)
        assert await run.stdout.readline() == await follow.stdout.readline() == b"before\n"
        assert await wait.stderr.readline() == b"0/1 ended: 1 running\n"

    for process in run, follow, wait:
        assert b"lost the service" in await process.stderr.readline()

    async with user.serve() as controller:
        await controller.store.report(Progress(attempt, offset=7, output=b"after\n"))
        await controller.end(attempt)
        assert await run.stdout.read() == await follow.stdout.read() == b"after\n"
        assert [await process.wait() for process in (run, follow, wait)] == [0, 0, 0]


async def test_when_nobody_reads_the_output_it_names_the_container_that_goes_on(user, controller):
    reader, writer = os.pipe()
    os.close(reader)
    run = await user.spawn("run", "true", stdout=writer)
    os.close(writer)
    await controller.start(uuid := await submitted(controller), b"hello")
    _, errors = await run.communicate()
    assert (run.returncode, f"{uuid} goes on" in errors.decode()) == (1, True)
