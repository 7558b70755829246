"""Connections, sessions, supervisors and whole VMs that die."""

import asyncio
import os
import signal
import subprocess
import sys

import pytest

from dispatch.backends.native import runner
from dispatch.model.container import Cause, Ending
from dispatch.model.host import HostError, HostUnreachable, Phase
from dispatch.model.resources import Claim
from dispatch.runner import record
from dispatch.runner.processes import BOOT, identify
from tests.runner.bench import FOREVER, alive, launch, once
from tests.support.waiting import eventually


async def test_a_cut_connection_is_news_and_disturbs_no_container(vm, tmp_path):
    attempt = await vm.start(f"echo one; {once(tmp_path / 'go')}; echo two")
    await vm.first_line(attempt)
    await vm.host.probe()

    vm.sshd.stop()
    await asyncio.wait_for(vm.host.news(), 90)
    with pytest.raises(HostUnreachable):
        await vm.host.probe()
    (tmp_path / "go").touch()
    vm.sshd.start()

    assert await vm.ending(attempt) == Ending(Cause.EXIT, 0)
    assert await vm.output(attempt) == "one\ntwo\n"


async def test_a_start_held_up_in_an_old_session_never_lands(vm):
    await vm.host.probe()
    old_session, late = vm.session_pid(), launch("true")
    os.kill(old_session, signal.SIGSTOP)
    held_up = asyncio.create_task(vm.host.start(late))

    successor = vm.new_host()
    assert (await successor.probe()).processes == ()
    assert not alive(old_session)
    with pytest.raises(HostUnreachable):
        await held_up
    assert (await successor.probe()).processes == ()
    successor.close()


async def test_a_session_that_hangs_is_given_up_on_and_replaced(vm, monkeypatch):
    await vm.host.probe()
    os.kill(vm.session_pid(), signal.SIGSTOP)
    with monkeypatch.context() as patch, pytest.raises(HostUnreachable, match="no answer"):
        patch.setattr(runner, "REPLY_TIMEOUT", 0.2)
        await vm.host.probe()

    assert (await vm.run("true"))[0] == Ending(Cause.EXIT, 0)


async def test_a_container_outlives_its_supervisor_and_can_still_be_stopped(vm, tmp_path):
    script = f"(setsid sleep 1000 & echo $$ $!); {once(tmp_path / 'go')}; echo more; {FOREVER}"
    work = launch(script, claim=Claim(gpus=(0,)))
    await vm.host.start(work)
    pids = (await vm.first_line(work.attempt)).split()
    vm.kill_supervisor(vm.directory(work.attempt))

    await vm.host.start(work)
    (tmp_path / "go").touch()

    async def prints_more():
        return (await vm.output(work.attempt)).split() == [*pids, "more"]

    await eventually(prints_more)
    process = await vm.process(work.attempt)
    assert (process.phase, process.claim) == (Phase.RUNNING, work.claim)

    await vm.host.stop(work.attempt)
    assert (await vm.ending(work.attempt)).cause is Cause.CANCELLED
    assert not any(map(alive, pids))


@pytest.mark.parametrize("same_session", [True, False])
async def test_only_its_own_session_learns_the_status_of_an_orphan(vm, tmp_path, same_session):
    attempt = await vm.start(f"{once(tmp_path / 'go')}; exit 6")
    await vm.reaches(attempt, Phase.RUNNING)
    if not same_session:
        vm.restart_dispatcher()
        await vm.host.probe()
    vm.kill_supervisor(vm.directory(attempt))
    (tmp_path / "go").touch()

    ending = await vm.ending(attempt)
    assert (ending.cause, ending.exit_code) == (Cause.EXIT, 6 if same_session else 255)


async def test_output_that_a_killed_supervisor_had_yet_to_read_is_kept(vm, tmp_path):
    attempt = await vm.start(f"echo $$; {once(tmp_path / 'go')}; echo last words")
    pid = await vm.first_line(attempt)
    vm.kill_supervisor(vm.directory(attempt), signal.SIGSTOP)
    (tmp_path / "go").touch()
    await eventually(lambda: not alive(pid))

    vm.kill_supervisor(vm.directory(attempt))

    assert await vm.ending(attempt) == Ending(Cause.EXIT, 0)
    assert await vm.output(attempt) == f"{pid}\nlast words\n"


async def test_a_time_limit_outlives_the_supervisor(vm):
    attempt = await vm.start("echo $$; exec env -i sleep 1000", time_limit=1)
    pid = await vm.first_line(attempt)
    for supervisor in vm.supervisors(vm.directory(attempt)):
        os.kill(supervisor, signal.SIGKILL)

    assert (await vm.ending(attempt)).cause is Cause.TIME_LIMIT
    assert not alive(pid)


async def test_an_exit_with_0_in_answer_to_a_shutdown_is_no_success(vm):
    attempt = await vm.start(f"trap 'exit 0' TERM; echo $$; {once('/never')}")
    pid = await vm.first_line(attempt)
    (supervisor,) = vm.supervisors(vm.directory(attempt))

    os.kill(supervisor, signal.SIGSTOP)  # so that it learns of both at once
    for process in (supervisor, int(pid)):
        os.kill(process, signal.SIGTERM)
    await eventually(lambda: not alive(pid))
    os.kill(supervisor, signal.SIGCONT)

    assert await vm.ending(attempt) == Ending(Cause.VM_LOST, None, "the VM was shut down")


async def test_a_vm_that_goes_down_loses_a_container_that_ignores_term(vm):
    attempt = await vm.start(f"trap '' TERM; echo $$; {FOREVER}", stop_timeout=1)
    pid = await vm.first_line(attempt)
    vm.kill_supervisor(vm.directory(attempt), signal.SIGTERM)

    assert await vm.ending(attempt) == Ending(Cause.VM_LOST, None, "the VM was shut down")
    assert not alive(pid)


@pytest.fixture
def stranger():
    with subprocess.Popen(["sleep", "1000"]) as process:
        yield identify(process.pid)
        process.kill()


async def test_after_a_reboot_each_record_stands_alone_and_no_stranger_is_signalled(vm, stranger):
    done = await vm.start("exit 4")
    await vm.ending(done)
    emptied, torn, reused, recycled = living = [await vm.start(FOREVER) for _ in range(4)]
    for attempt in living:
        await vm.reaches(attempt, Phase.RUNNING)

    vm.reboot()
    (vm.directory(emptied) / "record").write_bytes(b"")
    with (vm.directory(torn) / "record").open("ab") as file:
        file.write(b'{"ending":["ex\0\0\0')
    record.add(vm.directory(reused), main=stranger._replace(boot="an-earlier-boot"))
    record.add(vm.directory(recycled), boot=BOOT, main=stranger._replace(start=1))
    await vm.host.stop(recycled)

    assert await vm.ending(done) == Ending(Cause.EXIT, 4)
    assert await vm.ending(emptied) == Ending(
        Cause.VM_LOST, None, "its record on the VM is corrupt"
    )
    for attempt in (torn, reused):
        assert await vm.ending(attempt) == Ending(Cause.VM_LOST, None, "the VM rebooted")
    await vm.ending(recycled)
    assert stranger.alive()
    assert not list(vm.state.glob("attempts/*/scratch"))


async def test_a_runner_that_a_crash_emptied_is_deployed_again(vm):
    await vm.host.probe()
    (zipapp,) = vm.state.glob("*.pyz")
    vm.reboot()
    zipapp.write_bytes(b"")
    (vm.state / "runner-0123.pyz").write_bytes(b"an earlier release")

    assert (await vm.run("true"))[0] == Ending(Cause.EXIT, 0)
    assert list(vm.state.glob("*.pyz")) == [zipapp]


async def test_no_deadline_or_duration_goes_by_the_wall_clock(vm, tmp_path):
    """At each reading, this VM's Python finds the date two years from the last, on either side."""
    (tmp_path / "jumpy.py").write_text(
        "import itertools, runpy, sys, time\n"
        "jumps, real = itertools.cycle([6e7, -6e7, 0]), time.time\n"
        "time.time = lambda: real() + next(jumps)\n"
        "del sys.argv[:4]\n"
        "runpy.run_path(sys.argv[0], run_name='__main__')\n"
    )
    vm.install("python3", f'exec {sys.executable} {tmp_path}/jumpy.py "$@"')
    patient = await vm.start(FOREVER, time_limit=3600)
    hasty = await vm.start(f"trap '' TERM; {FOREVER}", time_limit=0.3, stop_timeout=0.1)
    for path in [vm.directory(patient), vm.directory(patient) / "record"]:
        os.utime(path, (0, 0))

    ended = await vm.reaches(hasty, Phase.EXITED)
    assert ended.ending.cause is Cause.TIME_LIMIT and 0.3 <= ended.seconds < 3600
    assert 0 < (await vm.reaches(patient, Phase.RUNNING)).seconds < 3600


async def test_sessions_killed_under_load_start_each_attempt_once(vm, tmp_path):
    async def insist(work):
        async def accepted():
            try:
                await vm.host.start(work)
            except HostError:
                return False
            return True

        await eventually(accepted)

    works = [launch(f"echo {number} >> {tmp_path}/runs") for number in range(30)]
    for first in range(0, len(works), 10):
        await vm.host.probe()
        starts = [asyncio.create_task(insist(work)) for work in works[first : first + 10]]
        session = identify(vm.session_pid())
        await eventually(vm.directory(works[first].attempt).exists)
        session.signal(signal.SIGKILL)
        await eventually(lambda: not session.alive())  # noqa: B023
        await asyncio.gather(*starts, insist(works[0]))

    endings = [(await vm.ending(work.attempt)).cause for work in works]
    ran = sorted(map(int, (tmp_path / "runs").read_text().split()))
    assert ran == [number for number, cause in enumerate(endings) if cause is Cause.EXIT]
    assert set(endings) <= {Cause.EXIT, Cause.START_FAILED}
