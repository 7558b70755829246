"""A real dockerd that restarts, crashes or stops under its containers."""

import signal

import pytest

from dispatch.backends.native import runner
from dispatch.model.container import Cause, Ending
from dispatch.model.host import Phase
from tests.runner.bench import alive, once
from tests.support.docker import running_docker
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("docker faults")

GAP = "\n[dispatch: output may be missing here: the link to docker broke]\n"


@pytest.fixture
def engine():
    with running_docker() as running:
        yield running


@pytest.fixture
def vm(engine, make_vm):
    return make_vm(engine="docker")


@pytest.fixture
def start_work(small, tmp_path):
    """Starts a container that takes TERM for success, and ends once `tmp_path` has `done`."""

    async def start(vm):
        script = f"trap 'exit 0' TERM; echo begun; {once('/data/done')}; echo finished"
        attempt = await vm.start(script, request=small, mounts=((str(tmp_path), "/data"),))
        await vm.reaches(attempt, Phase.RUNNING)
        await vm.first_line(attempt)
        return attempt

    return start


@pytest.mark.parametrize("fault", ["stop", "crash"])
async def test_work_that_a_restart_cut_short_is_no_success(vm, engine, start_work, small, fault):
    attempt = await start_work(vm)
    getattr(engine, fault)()
    later = await vm.start("true", request=small)
    engine.start()

    ending = await vm.ending(attempt)
    assert (ending.cause, ending.exit_code) == (Cause.VM_LOST, None)
    assert (await vm.output(attempt)).removesuffix(GAP) == "begun\n"
    assert await vm.ending(later) == Ending(Cause.EXIT, 0)
    assert (await vm.host.probe()).broken == ""
    assert engine.containers() == []


async def test_a_restart_that_no_supervisor_saw_is_no_success(vm, engine, start_work):
    attempt = await start_work(vm)
    session = vm.session_pid()
    vm.restart_dispatcher()
    await eventually(lambda: not alive(session))
    vm.kill_supervisor(vm.directory(attempt))
    engine.stop()
    engine.start()

    assert (await vm.ending(attempt)).cause is Cause.VM_LOST


async def test_a_docker_stop_by_hand_is_no_success(vm, engine, start_work):
    attempt = await start_work(vm)
    engine("stop", *engine.containers())
    assert (await vm.ending(attempt)).cause is Cause.VM_LOST


@pytest.mark.parametrize("fault", ["stop", "crash"])
async def test_with_live_restore_it_runs_on_and_the_gap_is_marked(
    vm, engine, start_work, tmp_path, fault
):
    engine.stop()
    engine.start(live_restore=True)
    attempt = await start_work(vm)
    relay = vm.pid_of(attempt, "relay")
    getattr(engine, fault)()
    engine.start(live_restore=True)
    await eventually(lambda: vm.pid_of(attempt, "relay") != relay)

    (tmp_path / "done").touch()
    assert await vm.ending(attempt) == Ending(Cause.EXIT, 0)
    assert await vm.output(attempt) == f"begun\n{GAP}finished\n"


async def test_an_exit_that_docker_misses_as_containerd_crashes_is_not_awaited_for_ever(
    make_vm, engine, start_work, tmp_path, monkeypatch
):
    monkeypatch.setattr(runner, "ENGINE_TIMEOUT", 5)
    vm = make_vm(engine="docker")
    attempt = await start_work(vm)
    init, containerd = vm.pid_of(attempt, "init"), engine.containerd()

    containerd.signal(signal.SIGSTOP)
    (tmp_path / "done").touch()
    await eventually(lambda: not alive(init))
    containerd.signal(signal.SIGKILL)

    # Whether Docker hears of the exit from the new containerd is a race within Docker.
    unreported = Ending(Cause.VM_LOST, None, "docker did not report its end")
    assert await vm.ending(attempt) in (Ending(Cause.EXIT, 0), unreported)
    assert (await vm.output(attempt)).removesuffix(GAP) == "begun\nfinished\n"


@pytest.mark.parametrize("fault", ["stop", "crash"])
async def test_a_docker_that_stays_down_breaks_the_vm(
    make_vm, engine, start_work, small, monkeypatch, fault
):
    async def broken():
        return (await vm.host.probe()).broken

    monkeypatch.setattr(runner, "ENGINE_GRACE", 0.5)
    monkeypatch.setattr(runner, "ENGINE_TIMEOUT", 8)
    vm = make_vm(engine="docker")
    attempt = await start_work(vm)
    init = vm.pid_of(attempt, "init")
    getattr(engine, fault)()

    assert (await eventually(broken)).startswith("docker does not answer: ")
    refused, _ = await vm.run("true", request=small)
    assert (refused.cause, "docker does not answer" in refused.detail) == (Cause.START_FAILED, True)
    assert (await vm.ending(attempt)).cause is Cause.VM_LOST
    assert not alive(init)

    engine.start()
    assert await broken() == ""


async def test_a_vm_whose_docker_never_came_up_is_broken_at_once(vm, engine):
    engine.stop()
    assert (await vm.host.probe()).broken.startswith("docker does not answer: ")
