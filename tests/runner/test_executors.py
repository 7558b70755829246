"""Containers with several executors, under the real engines."""

import pytest

from dispatch.model.container import Cause, Ending, Executor
from dispatch.model.host import Phase
from tests.runner.bench import FOREVER, once


@pytest.fixture
async def vm(make_vm, engine):
    return make_vm(engine=engine.name)


@pytest.fixture
def start(vm, small):
    """Each executor is a script, or a script and its other fields."""

    def executor(script, fields=()):
        return Executor(**{"image": small.image, "command": ("sh", "-c", script), **dict(fields)})

    async def start(*scripts, **job):
        executors = tuple(executor(*it) if type(it) is tuple else executor(it) for it in scripts)
        return await vm.start("unused", request=small, executors=executors, **job)

    return start


async def test_they_run_in_order_on_one_scratch_until_one_fails(vm, start, engine):
    attempt = await start(
        ("echo $A $PWD | tee /scratch/x; touch /own", {"environment": {"A": "a"}, "workdir": "/w"}),
        ("echo second; exit 7", {"ignore_error": True}),
        "cat /scratch/x; echo [$A]; test -e /own || exit 3",
        "echo never",
    )

    process = await vm.reaches(attempt, Phase.EXITED)
    assert process.ending == Ending(Cause.EXIT, 3, "executor 3 of 4: exited with 3")
    assert await vm.output(attempt) == "a /w\nsecond\na /w\n[]\n"
    assert [(run.exit_code, run.offset) for run in process.executors] == [(0, 0), (7, 5), (3, 12)]
    assert not engine.containers()


async def test_a_bad_image_is_found_before_any_executor_runs(vm, start):
    attempt = await start("echo ran", ("true", {"image": "not an image"}))

    assert (await vm.ending(attempt)).cause is Cause.BAD_IMAGE
    assert await vm.output(attempt) == ""


async def test_a_stop_is_not_an_error_to_ignore(vm, start):
    attempt = await start((f"echo up; {FOREVER}", {"ignore_error": True}), "echo never")
    await vm.first_line(attempt)

    await vm.host.stop(attempt)

    assert (await vm.ending(attempt)).cause is Cause.CANCELLED
    assert await vm.output(attempt) == "up\n"


async def test_a_killed_supervisor_does_not_pass_the_first_executor_off_as_all(vm, start):
    attempt = await start(f"echo up; {FOREVER}", "true")
    await vm.first_line(attempt)

    vm.kill_supervisor(vm.directory(attempt))

    assert (await vm.ending(attempt)).cause is Cause.VM_LOST


async def test_the_last_executor_outlives_a_killed_supervisor(vm, start):
    last = (f"echo up; {once('/scratch/go')}; exit 5", {"ignore_error": True})
    attempt = await start("true", last)
    await vm.first_line(attempt)

    vm.kill_supervisor(vm.directory(attempt))
    (vm.directory(attempt) / "scratch" / "go").touch()

    process = await vm.reaches(attempt, Phase.EXITED)
    assert process.ending == Ending(Cause.EXIT, 0)
    assert [run.exit_code for run in process.executors] == [0, 5]
