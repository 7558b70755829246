"""Containers with several executors, under the real engines."""

import signal

import pytest

from dispatch.model.container import Cause, Ending, Executor
from dispatch.model.host import Phase
from dispatch.runner.files import read_json
from dispatch.runner.processes import Identity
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


async def test_volumes_are_shared_and_leave_nothing_behind(vm, start):
    volumes = ("/a/", "/a/deep/er", "/scratch/v", "//b")
    script = "for it in /a /a/deep/er /scratch/v /b; do echo $it > $it/f || exit; done"
    attempt = await start(
        script, "cat /a/f /a/deep/er/f /scratch/v/f /b/f", volumes=volumes, user="7"
    )

    assert await vm.ending(attempt) == Ending(Cause.EXIT, 0)
    assert await vm.output(attempt) == "/a\n/a/deep/er\n/scratch/v\n/b\n"
    assert not (vm.directory(attempt) / "volumes").exists()


async def test_streams_go_to_files_and_come_from_them_whole(vm, start):
    make = "head -c 5000000 /dev/urandom | tee /v/copy; echo oh >&2"
    attempt = await start(
        (make, {"stdout": "/bin/big", "stderr": "/v/new/err"}),
        ("cat", {"stdin": "/bin/big", "stdout": "/v/again"}),
        (
            "head -c1 >/dev/null; echo a; echo a >&2",
            {"stdin": "/v/again", "stdout": "/2", "stderr": "/2"},
        ),
        "cmp /v/copy /v/again && test $(cat /v/new/err /2 | tr -d '\n') = ohaa",
        volumes=("/v",),
    )

    assert await vm.ending(attempt) == Ending(Cause.EXIT, 0)


async def test_a_stream_that_cannot_be_opened_fails_its_executor_and_says_why(vm, start, tmp_path):
    (outside := tmp_path / "outside").write_text("mine")
    faults = {
        ("stdin", "/v/none"): "No such file or directory",
        ("stdin", "/etc/passwd"): "it is not an input, nor in a volume",
        ("stdin", "/v/link"): "it is a link that leads out of its volume",
        ("stdout", "/v/link"): "it is a link that leads out of its volume",
        ("stderr", "/v/fifo"): "it is not a file",
    }
    failing = [("echo ran", {name: path, "ignore_error": True}) for name, path in faults]
    attempt = await start(f"ln -s {outside} /v/link; mkfifo /v/fifo", *failing, volumes=("/v",))

    process = await vm.reaches(attempt, Phase.EXITED)
    assert [run.exit_code for run in process.executors] == [0, 1, 1, 1, 1, 1]
    assert (await vm.output(attempt)).splitlines() == [
        f"dispatch: {name}: {path}: {why}" for (name, path), why in faults.items()
    ]
    assert outside.read_text() == "mine"


async def test_a_file_that_missed_part_of_its_stream_is_never_a_success(vm, start):
    attempt = await start((f"echo up; {FOREVER}", {"stdout": "/out"}))
    await vm.first_line(attempt)

    notes = read_json(vm.directory(attempt) / "container")
    Identity(*notes["relay"]).signal(signal.SIGKILL)

    assert (await vm.ending(attempt)).cause is Cause.VM_LOST
