"""Containers and daemons under real Docker and real podman."""

import json
import os
import resource
import signal
import socket
from contextlib import suppress
from dataclasses import replace

import pytest

from dispatch.model.container import Attempt, Cause, Ending
from dispatch.model.host import Daemon, Phase
from dispatch.model.resources import Claim, Port, Request
from tests.runner.bench import FOREVER, alive, once
from tests.support.programs import free_port
from tests.support.waiting import eventually

SUCCESS = Ending(Cause.EXIT, 0)


@pytest.fixture
def vm(engine, make_vm):
    return make_vm(engine=engine.name)


async def test_a_container_gets_its_limits_mounts_and_secrets(vm, engine, small, tmp_path):
    (tmp_path / "in").write_text("mounted\n")
    script = (
        'cat /data/in; echo "$LINE|$PEM|$TMPDIR|${CONTAINERS_CONF-}|${CUDA_VISIBLE_DEVICES-unset}"'
        f"; touch $TMPDIR/junk; {once('/data/done')}; echo err >&2; exit 125"
    )
    secrets = {"LINE": " marked-line #'x' ", "PEM": "marked-pem\nend"}
    attempt = await vm.start(
        script, request=small, mounts=((str(tmp_path), "/data"),), secrets=secrets
    )
    await vm.reaches(attempt, Phase.RUNNING)

    (inspected,) = json.loads(engine("inspect", *engine.containers()))
    limits = [inspected["HostConfig"][key] for key in ("NanoCpus", "Memory", "MemorySwap")]
    assert limits == [5 * 10**8, small.ram, small.ram]
    assert vm.places_with("marked-") in ([], list(vm.state.glob("output/*")))

    await vm.first_line(attempt)
    (tmp_path / "done").touch()
    assert await vm.ending(attempt) == Ending(Cause.EXIT, 125)
    output = await vm.output(attempt)
    assert output == "mounted\n marked-line #'x' |marked-pem\nend|/scratch||\nerr\n"
    assert engine.containers() == []
    assert not list(vm.state.rglob("junk"))


async def test_it_gets_its_workdir_user_labels_and_attempt(vm, engine, small, tmp_path):
    attempt = await vm.start(
        f"echo $PWD $(id -u):$(id -g) $DISPATCH_ATTEMPT; touch $TMPDIR/x; {once('/data/done')}",
        attempt=Attempt("zzzzz-dz642-000000000options", 3),
        request=small,
        mounts=((str(tmp_path), "/data"),),
        workdir="/made/for/it",
        labels={"team": "a b,c=d"},
        user="1234:99",
    )
    tmp_path.chmod(0o755)
    assert await vm.first_line(attempt) == "/made/for/it 1234:99 3"
    (inspected,) = json.loads(engine("inspect", *engine.containers()))
    assert inspected["Config"]["Labels"]["team"] == "a b,c=d"

    (tmp_path / "done").touch()
    process = await vm.reaches(attempt, Phase.EXITED)
    assert process.ending == SUCCESS
    assert process.image_digest.startswith("sha256:")


async def test_a_read_only_mount_can_be_read_and_not_written(vm, small, tmp_path):
    (tmp_path / "in").write_text("mounted\n")
    ending, output = await vm.run(
        "cat /data/in; touch /data/out 2>&1",
        request=small,
        read_only_mounts=((str(tmp_path), "/data"),),
    )
    assert (ending.exit_code, output) == (1, "mounted\ntouch: /data/out: Read-only file system\n")


async def test_shared_memory_is_as_large_as_its_ram_unless_it_says(vm, small):
    large, fill = replace(small, ram=2 * 2**30), "dd if=/dev/zero of=/dev/shm/x bs=1M count=100"
    assert (await vm.run(fill, request=large))[0] == SUCCESS
    assert "No space left" in (await vm.run(fill, request=large, shm=2**20))[1]


async def test_the_engines_other_default_limits_are_lifted(vm, small):
    script = "ulimit -n; cat /sys/fs/cgroup/pids.max /sys/fs/cgroup/pids/pids.max 2>&-"
    files, processes = (await vm.run(script, request=small))[1].split()

    assert int(files) >= min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 2**20)
    assert processes == "max" or int(processes) > 2048


async def test_output_arrives_byte_for_byte_however_fast_it_comes(vm, small, tmp_path):
    (tmp_path / "in").write_bytes(data := os.urandom(5 * 2**20))
    attempt = await vm.start(["cat", "/data/in"], request=small, mounts=((str(tmp_path), "/data"),))

    assert await vm.ending(attempt) == SUCCESS
    assert next(vm.state.glob("output/*")).read_bytes() == data


async def test_a_stalled_supervisor_neither_holds_it_up_nor_loses_output(vm, small, tmp_path):
    script = f"{once('/data/go')}; head -c 3000000 /dev/zero"
    attempt = await vm.start(script, request=small, mounts=((str(tmp_path), "/data"),))
    await vm.reaches(attempt, Phase.RUNNING)
    init = vm.pid_of(attempt, "init")

    vm.kill_supervisor(vm.directory(attempt), signal.SIGSTOP)
    (tmp_path / "go").touch()
    await eventually(lambda: not alive(init))
    vm.kill_supervisor(vm.directory(attempt), signal.SIGCONT)

    assert await vm.ending(attempt) == SUCCESS
    assert len(await vm.output(attempt)) == 3000000


async def test_a_container_runs_out_of_memory_and_its_neighbour_still_answers(vm, small, tmp_path):
    def answer():
        with suppress(OSError), socket.create_connection((vm.sshd.address, port), 5) as connection:
            return connection.recv(100)

    port = free_port()
    server = await vm.start(
        ["nc", "-ll", "-p", str(port), "-e", "echo", "hello"],
        request=small,
        claim=Claim(ports=frozenset({Port(port)})),
    )
    ending, _ = await vm.run(["dd", "if=/dev/zero", "of=/dev/null", "bs=500M"], request=small)

    assert (ending.cause, ending.exit_code) == (Cause.OUT_OF_MEMORY, 137)
    assert await eventually(answer) == b"hello\n"
    await vm.host.stop(server)
    assert await vm.ending(server) == Ending(Cause.CANCELLED, 143, "stopped by the dispatcher")


@pytest.mark.parametrize(
    ("program", "code", "why"),
    [("no-such-program", 127, "No such file or directory"), ("/tmp", 126, "Permission denied")],
)
async def test_a_command_that_cannot_run_exits_as_in_a_shell(vm, small, program, code, why):
    ending, output = await vm.run([program], request=small)
    assert (ending.cause, ending.exit_code) == (Cause.EXIT, code)
    assert output == f"dispatch: its command cannot be run in its image: {why}\n"


async def test_faults_of_the_container_are_not_failed_starts(vm, engine, small, tmp_path):
    for options in (
        {"mounts": (("/no/such/place", "/data"),)},
        {"mounts": ((str(tmp_path), "/bin/busybox"),)},
        {"mounts": ((str(tmp_path), "/proc/x"),)},
        {"read_only_mounts": ((str(tmp_path), "/data"), (str(tmp_path), "/data/inner"))},
        {"workdir": "/bin/busybox"},
        {"user": "9999999999"},
        {"environment": {"A": "a\0b"}},
        {"environment": {"A": "x" * 200_000}},
    ):
        ending, output = await vm.run("true", request=small, **options)
        assert (ending.cause, output) == (Cause.UNSATISFIABLE, ""), (ending, list(options))

    ending, _ = await vm.run([], request=small, use_entrypoint=True)
    assert ending.cause is Cause.BAD_IMAGE, ending
    for image in ("", "--privileged", "localhost/UPPER", "a/../b"):
        ending, _ = await vm.run("true", request=Request(image=image))
        assert ending.cause is Cause.BAD_IMAGE, ending
    assert engine.containers() == []


async def test_a_port_that_a_stranger_has_is_a_failed_start(vm, engine, small):
    with socket.create_server((vm.sshd.address, 0)) as stranger:
        claim = Claim(ports=frozenset({Port(stranger.getsockname()[1])}))
        attempt = await vm.start("true", request=small, claim=claim)
        process = await vm.reaches(attempt, Phase.EXITED)

    assert (process.ending.cause, process.started) == (Cause.START_FAILED, False)
    assert "address already in use" in process.ending.detail
    assert engine.containers() == []


async def test_its_status_is_known_though_its_supervisor_was_killed(vm, engine, small, tmp_path):
    script = f"{once('/data/done')}; echo late; exit 7"
    attempt = await vm.start(script, request=small, mounts=((str(tmp_path), "/data"),))
    await vm.reaches(attempt, Phase.RUNNING)
    vm.kill_supervisor(vm.directory(attempt))

    (tmp_path / "done").touch()
    assert await vm.ending(attempt) == Ending(Cause.EXIT, 7)
    assert await vm.output(attempt) == "late\n"
    assert engine.containers() == []


@pytest.mark.parametrize("abruptly", [True, False])
async def test_nothing_is_left_once_every_process_was_signalled(vm, engine, small, abruptly):
    attempt = await vm.start(FOREVER, request=small)
    await vm.reaches(attempt, Phase.RUNNING)
    if not abruptly:
        vm.sshd.kill_processes(grace=60)
        assert engine.containers() == []
    vm.reboot()

    assert (await vm.ending(attempt)).cause is Cause.VM_LOST
    assert engine.containers() == []


async def test_a_container_whose_monitor_is_killed_is_ended_and_not_blamed(vm, engine, small):
    attempt = await vm.start(FOREVER, request=small)
    await vm.reaches(attempt, Phase.RUNNING)
    init = vm.pid_of(attempt, "init")
    os.kill(vm.pid_of(attempt, "monitor"), signal.SIGKILL)

    assert (await vm.ending(attempt)).cause is Cause.VM_LOST
    assert not alive(init)
    assert engine.containers() == []


async def test_it_runs_on_without_its_relay_and_the_gap_is_marked(vm, small, tmp_path):
    script = f"echo before; {once('/data/done')}; echo after"
    attempt = await vm.start(script, request=small, mounts=((str(tmp_path), "/data"),))
    await vm.first_line(attempt)
    first = vm.pid_of(attempt, "relay")
    os.kill(first, signal.SIGKILL)
    await eventually(lambda: vm.pid_of(attempt, "relay") != first)

    (tmp_path / "done").touch()
    assert await vm.ending(attempt) == SUCCESS
    before, _, mark, after = (await vm.output(attempt)).splitlines()
    assert (before, after) == ("before", "after")
    assert mark.startswith("[dispatch: output may be missing here")


async def test_an_exit_during_a_shutdown_is_no_success(make_cloud_vm, engine, small):
    vm = make_cloud_vm(engine=engine.name)
    vm.install("systemctl", "echo stopping; exit 1")
    assert (await vm.run("true", request=small))[0].cause is Cause.VM_LOST


async def test_a_daemons_failed_check_shows_what_it_printed(vm, engine):
    check = ("sh", "-c", "echo not yet; exit 4")
    await vm.host.run_daemon(Daemon("agent", ("sleep", "1000"), engine.image, ready_command=check))

    await vm.daemon(
        lambda status: status.detail == "its ReadyCommand exited with status 4: not yet"
    )
    await vm.host.stop_daemon("agent")
    await vm.no_daemons()


async def test_a_log_daemon_reads_the_output_of_a_collected_container(vm, engine, small, tmp_path):
    ship = f"touch /tmp/ready; {once('/out/now')}; cat /logs/*.log > /out/shipped; {FOREVER}"
    mounts = (("/var/lib/dispatch-runner/output", "/logs"), (str(tmp_path), "/out"))
    ready = ("test", "-e", "/tmp/ready")
    await vm.host.run_daemon(
        Daemon("logs", ("sh", "-c", ship), engine.image, mounts=mounts, ready_command=ready)
    )
    attempt = await vm.start(["echo", "brief"], request=small)
    await vm.ending(attempt)
    await vm.host.collect(attempt)

    (tmp_path / "now").touch()
    shipped = tmp_path / "shipped"
    assert await eventually(lambda: shipped.exists() and shipped.read_text()) == "brief\n"
    await vm.host.stop_daemon("logs")
    await vm.no_daemons()
    assert engine.containers() == []
