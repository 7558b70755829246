"""An upgrade of the service, while supervisors of release 0.1.0 are running on a VM."""

from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from dispatch.backends.native import runner_messages as messages
from dispatch.backends.native.runner_channel import RunnerChannel
from dispatch.backends.native.runner_package import DIRECTORY
from dispatch.model.container import Cause, Ending
from dispatch.model.host import Daemon, Phase
from tests.runner.bench import FOREVER, launch, once

RELEASED = Path(__file__).parents[1] / "data/runner-0.1.0.pyz"
RELEASED_KEYS = (
    *("command", "environment", "mounts", "claim", "engine", "image", "millicores", "ram"),
    *("time_limit", "start_timeout", "stop_timeout", "version", "ready_command"),
)


@pytest.fixture
def vm(engine, make_vm):
    return make_vm(engine=engine.name)


@asynccontextmanager
async def released_session(vm, engine):
    """Yields a function that sends it a spec, with only what that release sent."""
    flags = f"--state {DIRECTORY} --engine {engine.name} --loopback"
    process = await vm.sshd.ssh().open(f"python3 -I -S -B {RELEASED} session {flags}")
    channel = RunnerChannel(process, lambda: None)
    await channel.greeted()

    async def send(op, name, spec):
        old = {key: spec[key] for key in RELEASED_KEYS if key in spec}
        old |= {"engine_timeout": 120.0, "registry_auth": ""}
        await channel.ask({"op": op, "name": name, "spec": old})

    yield send
    channel.close()


async def test_its_containers_end_stop_and_are_taken_over(vm, engine, small, tmp_path):
    script = f"echo begun; {once('/data/done')}; echo finished; exit 7"
    works = [launch(script, request=small, mounts=((str(tmp_path), "/data"),)) for _ in range(3)]
    async with released_session(vm, engine) as send:
        for work in works:
            spec = messages.container_spec(work, work.job, vm.settings)
            await send("start", messages.name_of(work.attempt), spec)
    untouched, stopped, orphaned = attempts = [work.attempt for work in works]
    for attempt in attempts:
        await vm.reaches(attempt, Phase.RUNNING)
        await vm.first_line(attempt)

    vm.kill_supervisor(vm.directory(orphaned))
    await vm.host.stop(stopped)
    assert (await vm.ending(stopped)).cause is Cause.CANCELLED
    (tmp_path / "done").touch()

    for attempt in (untouched, orphaned):
        assert await vm.ending(attempt) == Ending(Cause.EXIT, 7)
        assert await vm.output(attempt) == "begun\nfinished\n"
    assert engine.containers() == []


async def test_its_daemons_are_updated_and_taken_over(vm, engine):
    first = Daemon("agent", ("sh", "-c", FOREVER), engine.image, ready_command=("true",))
    second = replace(first, environment={"V": "2"})
    async with released_session(vm, engine) as send:
        await send("run_daemon", "agent", messages.daemon_spec(first, vm.settings))
    await vm.daemon()

    await vm.host.run_daemon(second)
    assert (await vm.daemon()).version == second.version

    vm.kill_supervisor(vm.state / "daemons/agent")
    await vm.daemon(lambda status: status.ready and (vm.state / "daemons/agent/container").exists())
    assert len(engine.containers()) == 1
    await vm.host.stop_daemon("agent")
    await vm.no_daemons()
    assert engine.containers() == []
