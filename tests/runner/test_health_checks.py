"""A replica's health check, on the VM."""

import json
import socket
import sys
import time

from dispatch.model.container import Cause, HealthCheck
from dispatch.model.host import Health, Phase
from dispatch.runner import spot
from dispatch.runner.detach import wake
from dispatch.runner.processes import BOOT
from tests.runner.bench import FOREVER
from tests.support.waiting import eventually, until

QUICK = 0.05


async def seen(vm, attempt, health, detail=""):
    async def look():
        process = await vm.process(attempt)
        return process.health is health and detail in process.health_detail and process

    return await eventually(look, f"{attempt} to be {health}: {detail}")


def counted(tmp_path, script):
    """A check that runs the script with its own number in $n, and a function that counts them."""
    log = tmp_path / "checks"
    log.touch()
    command = "sh", "-c", f"echo >> {log}; n=$(wc -l < {log}); {script}"
    return HealthCheck(command, interval=QUICK), lambda: len(log.read_text())


async def test_failures_count_only_once_it_was_ready_and_only_three_in_a_row(vm, tmp_path):
    check, count = counted(tmp_path, "case $n in 6|9|12) ;; *) echo no $n; exit 4;; esac")
    attempt = await vm.start(FOREVER, health_check=check)
    vm.host.close()  # it goes on without the dispatcher

    until(lambda: count() == 15)

    vm.restart_dispatcher()
    failed = await seen(vm, attempt, Health.FAILED)
    assert failed.health_detail == "its health check exited with status 4: no 15"
    assert (failed.phase, count()) == (Phase.RUNNING, 15)
    assert "it failed 3 checks in a row" in await vm.output(attempt)


async def test_it_runs_in_the_working_directory_even_under_a_new_supervisor(vm, tmp_path):
    check = HealthCheck(("sh", "-c", "test -e $FLAG"), interval=QUICK)
    job = {"workdir": str(tmp_path), "environment": {"FLAG": "ready"}, "health_check": check}
    attempt = await vm.start(FOREVER, **job)
    await seen(vm, attempt, Health.STARTING, "exited with status 1")

    vm.kill_supervisor(vm.directory(attempt))
    (tmp_path / "ready").touch()
    await seen(vm, attempt, Health.READY)

    (tmp_path / "ready").unlink()
    await seen(vm, attempt, Health.FAILED)


async def test_a_check_that_hangs_has_failed_and_holds_up_no_stop(vm):
    hangs = await vm.start(FOREVER, health_check=HealthCheck(("sleep", "1000"), timeout=0.1))
    await seen(vm, hangs, Health.STARTING, "did not end in time")

    patient = await vm.start(FOREVER, health_check=HealthCheck(("sleep", "1000"), timeout=1000))
    await vm.reaches(patient, Phase.RUNNING)
    await vm.host.stop(patient)
    await vm.ending(patient)


async def test_what_a_check_prints_is_shown_without_secrets(vm):
    check = HealthCheck(("sh", "-c", "echo login $TOKEN refused; exit 1"))
    attempt = await vm.start(FOREVER, secrets={"TOKEN": "hush-hush"}, health_check=check)

    await seen(vm, attempt, Health.STARTING, "login [secret] refused")


async def test_an_http_check_follows_the_status(vm, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve = f"exec {sys.executable} -m http.server -d {tmp_path} {port}"
    serve += " -b ${DISPATCH_INSTANCE_ADDRESS:-127.0.0.1}"
    check = HealthCheck(http="/healthz", port=port, interval=QUICK)
    attempt = await vm.start(serve, health_check=check)
    await seen(vm, attempt, Health.STARTING, "GET /healthz answered 404")

    (tmp_path / "healthz").touch()
    await seen(vm, attempt, Health.READY)

    (tmp_path / "healthz").unlink()
    await seen(vm, attempt, Health.FAILED, "answered 404")


async def test_under_a_spot_notice_a_replica_serves_on_then_fails_and_only_then_stops(vm):
    replica = await vm.start(FOREVER, health_check=HealthCheck(("true",), interval=QUICK))
    batch = await vm.start(FOREVER)
    await seen(vm, replica, Health.READY)

    def give_notice(seconds):
        notice = {"boot": BOOT, "deadline": time.monotonic() + seconds}
        (vm.directory(replica).parents[1] / "spot-notice").write_text(json.dumps(notice))
        for attempt in replica, batch:
            wake(vm.directory(attempt))

    give_notice(120)
    await vm.ending(batch)
    assert (await seen(vm, replica, Health.READY)).phase is Phase.RUNNING

    give_notice(spot.REPLICA_FAILS)
    assert (await seen(vm, replica, Health.FAILED, "reclaim")).phase is Phase.RUNNING

    give_notice(spot.REPLICA_STOPS)
    assert (await vm.ending(replica)).cause is Cause.VM_LOST
