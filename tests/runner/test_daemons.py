"""Daemons: ready first, kept running, updated in place, and stopped."""

import os
import signal

import pytest

from dispatch.model.container import Cause
from dispatch.model.host import Daemon, DaemonStatus, HostRefused, Phase
from dispatch.model.resources import Claim, Port
from tests.runner.bench import FOREVER, alive
from tests.support.waiting import eventually


class Agent:
    """Makes versions of one daemon, each of which notes its pid."""

    def __init__(self, directory):
        self.flag = directory / "ready"
        self._pids = directory / "pids"
        self._pids.touch()

    def __call__(self, script=FOREVER, *, gated=False, **options):
        check = f"test -s {self._pids}" + (f" -a -e {self.flag}" if gated else "")
        command = ("sh", "-c", f"echo $$ >> {self._pids}; {script}")
        return Daemon("agent", command, ready_command=("sh", "-c", check), **options)

    def pids(self):
        return [int(pid) for pid in self._pids.read_text().split()]

    def living(self):
        return list(filter(alive, self.pids()))


@pytest.fixture
def agent(tmp_path):
    return Agent(tmp_path)


async def test_a_container_waits_until_the_daemon_is_ready(vm, agent):
    daemon = agent(gated=True, claim=Claim(250, ports=frozenset({Port(2020)})))
    await vm.host.run_daemon(daemon)
    attempt = await vm.start(["test", "-e", str(agent.flag)])

    await vm.daemon(lambda status: "ReadyCommand" in status.detail)
    assert (await vm.process(attempt)).phase is Phase.STARTING
    with pytest.raises(HostRefused, match="daemon agent holds port 2020/tcp"):
        await vm.start("true", claim=daemon.claim)

    agent.flag.touch()
    assert (await vm.ending(attempt)).exit_code == 0
    assert await vm.daemon() == DaemonStatus("agent", daemon.version, daemon.claim, ready=True)


async def test_what_a_ready_command_printed_is_shown_without_secrets(vm):
    check = ("sh", "-c", "echo no route; echo with $KEY >&2; exit 3")
    secrets = {"KEY": "marked-secret"}
    await vm.host.run_daemon(
        Daemon("agent", ("sleep", "1000"), secrets=secrets, ready_command=check)
    )

    status = await vm.daemon(lambda status: "ReadyCommand" in status.detail)
    assert status.detail == "its ReadyCommand exited with status 3: no route with [secret]"


async def test_a_wait_for_daemons_ends_at_a_stop_or_at_start_timeout(make_vm, agent):
    for timeout, cause in [("1h", Cause.CANCELLED), ("200ms", Cause.START_FAILED)]:
        vm = make_vm(StartTimeout=timeout)
        await vm.host.run_daemon(agent(gated=True))
        attempt = await vm.start("true")
        if cause is Cause.CANCELLED:
            await vm.host.stop(attempt)

        process = await vm.reaches(attempt, Phase.EXITED)
        assert (process.ending.cause, process.started) == (cause, False)


async def test_a_daemon_that_crashes_is_restarted_and_only_new_work_waits(vm, agent):
    agent.flag.touch()
    await vm.host.run_daemon(agent(gated=True))
    running = await vm.start(FOREVER)
    await vm.reaches(running, Phase.RUNNING)

    agent.flag.unlink()
    os.kill(*agent.living(), signal.SIGKILL)
    await vm.daemon(lambda status: not status.ready)
    waiting = await vm.start(["test", "-e", str(agent.flag)])
    await eventually(agent.living)

    agent.flag.touch()
    assert (await vm.ending(waiting)).exit_code == 0
    assert (await vm.process(running)).phase is Phase.RUNNING


async def test_a_daemon_that_keeps_dying_backs_off(vm):
    await vm.host.run_daemon(Daemon("agent", ("no-such-program",)))

    status = await vm.daemon(
        lambda status: "restarting in" in status.detail and "0.5s" not in status.detail
    )
    assert "no-such-program: command not found" in status.detail
    assert not status.ready


async def test_an_update_replaces_it_and_the_same_version_does_not(vm, agent):
    old, new = agent(), agent(environment={"V": "2"})
    await vm.host.run_daemon(old)
    await vm.daemon()
    vm.restart_dispatcher()
    await vm.host.run_daemon(old)
    assert (await vm.host.probe()).daemons[0].ready

    await vm.host.run_daemon(new)
    assert (await vm.daemon()).version == new.version
    assert agent.living() == agent.pids()[1:] != []


@pytest.mark.parametrize(
    ("script", "why"), [("exit 9", "exited with status 9"), (FOREVER, "not ready within 1s")]
)
async def test_an_update_that_fails_is_undone_and_not_tried_again(make_vm, agent, script, why):
    vm = make_vm(cloud={"TimeoutBooting": "1s"})
    good, bad = agent(), agent(script, gated=True)
    await vm.host.run_daemon(good)
    await vm.daemon()

    await vm.host.run_daemon(bad)
    status = await vm.daemon()
    assert (status.version, status.rejected_version) == (good.version, bad.version)
    assert why in status.detail

    await vm.host.run_daemon(bad)
    assert (await vm.host.probe()).daemons == (status,)
    await eventually(lambda: len(agent.pids()) == 3)
    assert agent.living() == agent.pids()[2:]


async def test_a_stop_shows_until_kill_and_takes_the_secrets_away(make_vm, agent):
    vm = make_vm(StopTimeout="500ms")
    script = f"trap '' TERM; touch {agent.flag}; {FOREVER}"
    await vm.host.run_daemon(agent(script, gated=True, secrets={"KEY": "marked-secret"}))
    await vm.daemon()
    assert {path.stat().st_mode & 0o777 for path in vm.places_with("marked-secret")} == {0o600}

    await vm.host.stop_daemon("agent")
    shown = (await vm.host.probe()).daemons
    assert all(status.stopping for status in shown) and (shown or not agent.living())

    await vm.no_daemons()
    assert agent.living() == []
    assert vm.places_with("marked-secret") == []


async def test_there_is_one_copy_after_its_supervisor_is_killed_and_after_a_reboot(vm, agent):
    await vm.host.run_daemon(agent())
    await vm.daemon()

    vm.kill_supervisor(vm.state / "daemons/agent")
    await eventually(lambda: len(agent.pids()) == 2)
    await vm.daemon()
    assert agent.living() == agent.pids()[1:]

    vm.reboot()
    await vm.daemon()
    await eventually(lambda: len(agent.pids()) == 3)
    assert agent.living() == agent.pids()[2:]


@pytest.mark.parametrize(("engine", "image"), [("docker", ""), ("singularity", "some/image")])
async def test_it_is_a_plain_process_without_an_image_or_an_engine(make_vm, engine, image):
    vm = make_vm(engine=engine)
    script = f'test "$DISPATCH_INSTANCE_ID" = {vm.sshd.id} && {FOREVER}'
    await vm.host.run_daemon(Daemon("agent", ("sh", "-c", script), image))

    assert (await vm.daemon()).name == "agent"
