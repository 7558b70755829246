"""The runner's files: those of format 1, those of a later release, and a look that changes none."""

import ast
import io
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from dispatch.backends.native.runner_package import DIRECTORY, zipapp
from dispatch.model.container import Attempt, Cause, Ending
from dispatch.model.host import Daemon, HostRefused, Phase, Process, Report
from dispatch.model.resources import Claim, Port
from dispatch.runner.attempts import GENERATION, Tombstones
from tests.runner.bench import FOREVER, alive, snapshot

SAMPLE = Path(__file__).parents[1] / "data/runner-v1"
EXITED, RUNNING, COLLECTED = (Attempt(f"zzzzz-dz642-{n:015}", n) for n in (1, 2, 3))
CLAIM = Claim(1500, 2**30, 10**9, (0, 1), frozenset({Port(8080), Port(53, "udp")}))
DAEMON = Daemon("logs", ("sleep", "1000"), claim=Claim(250, 2**27))


async def test_a_directory_of_format_1_opens_whole(vm):
    shutil.copytree(SAMPLE, vm.state, dirs_exist_ok=True)

    exited = await vm.process(EXITED)
    ending = Ending(Cause.EXIT, 3)
    assert exited == Process(EXITED, Phase.EXITED, CLAIM, True, exited.seconds, 5, ending)
    assert exited.seconds > 0
    assert await vm.output(EXITED) == "done\n"

    lost = await vm.reaches(RUNNING, Phase.EXITED)
    assert (lost.ending.cause, lost.claim, lost.started) == (Cause.VM_LOST, CLAIM, True)
    assert await vm.output(RUNNING) == "working\n"

    with pytest.raises(HostRefused, match="collected before"):
        await vm.start("true", attempt=COLLECTED)
    daemon = await vm.daemon()
    assert (daemon.name, daemon.version, daemon.claim) == ("logs", DAEMON.version, DAEMON.claim)


@pytest.mark.parametrize("deployed", [False, True])
async def test_a_newer_format_is_refused_and_left_untouched(vm, deployed):
    if deployed:
        await vm.host.probe()
        session = vm.session_pid()
    else:
        shutil.copytree(SAMPLE, vm.state, dirs_exist_ok=True)
    (vm.state / "version").write_text("2\n")
    before = snapshot(vm.state)

    with pytest.raises(HostRefused, match="has format 2 and this release knows only 1"):
        await vm.new_host().probe()
    assert snapshot(vm.state) == before
    assert not deployed or alive(session)


async def test_a_dry_run_sees_what_is_there_and_changes_nothing(vm):
    onlooker = vm.new_host(read_only=True)
    before = snapshot(vm.state.parent)
    assert await onlooker.probe() == Report()
    assert snapshot(vm.state.parent) == before

    attempt = await vm.start(FOREVER, claim=CLAIM)
    await vm.reaches(attempt, Phase.RUNNING)
    directory = vm.directory(attempt)

    def at_rest():
        """Its supervisor goes on replacing the file of its use."""
        files = snapshot(vm.state).items()
        moving = (path for path, _ in files if path.parent == directory and "use" in path.name)
        left_out = {directory, *moving}
        return {path: facts for path, facts in files if path not in left_out}

    before, session = at_rest(), vm.session_pid()
    (seen,) = (await onlooker.probe()).processes
    assert (seen.attempt, seen.phase, seen.claim) == (attempt, Phase.RUNNING, CLAIM)
    with pytest.raises(HostRefused, match="a dry run does not stop"):
        await onlooker.stop(attempt)
    assert at_rest() == before and alive(session)


def test_tombstones_keep_the_latest_and_do_not_grow(tmp_path):
    written = Tombstones(tmp_path)
    for number in range(2 * GENERATION + 1):
        written.add(f"a.{number}")

    for tombstones in (written, Tombstones(tmp_path)):
        kept = [number for number in range(3 * GENERATION) if f"a.{number}" in tombstones]
        assert kept == list(range(GENERATION, 2 * GENERATION + 1))


def test_the_zipapp_is_undated_and_needs_only_the_standard_library_of_python_3_9():
    archive = zipfile.ZipFile(io.BytesIO(zipapp()))
    assert {entry.date_time[0] for entry in archive.infolist()} == {1980}
    assert DIRECTORY.encode() not in zipapp()

    imported = set()
    for name in archive.namelist():
        for node in ast.walk(ast.parse(archive.read(name), feature_version=(3, 9))):
            if isinstance(node, ast.Import):
                imported.update(alias.name.split(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.split(".")[0])
    assert imported - sys.stdlib_module_names == {"runner"}
