"""Real Cromwell, configured as in the manual. All of its files are paths of the service's host."""

import json
import os
import signal

import pytest

from tests.tes.conftest import WORKFLOWS, Engine, built, from_the_manual
from tests.tes.images import image_with

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def cromwell(site, podman, tmp_path):
    """`cromwell(first)` begins its first step with that command."""
    home = built("cromwell", "test-engines")
    (site.local / "cromwell.conf").write_text(from_the_manual("hocon"))
    (reads := site.local / "reads.txt").write_text("read\n" * 10)
    command = [home / "bin/java", "-XX:TieredStopAtLevel=1", "-Dconfig.file=cromwell.conf"]
    command += ["-jar", home / "share/cromwell/cromwell.jar", "run", WORKFLOWS / "count.wdl"]
    command += ["--inputs", "inputs.json", "--metadata-output", "metadata.json"]

    def start(first):
        inputs = {"count.reads": os.fspath(reads), "count.image": image, "count.first": first}
        (site.local / "inputs.json").write_text(json.dumps(inputs))
        return Engine(site, command, site.local)

    with image_with(podman, tmp_path, []) as image:
        yield start


def test_a_scatter_and_gather(site, cromwell):
    with cromwell(f"test ! -e {site.local} || exit 9") as run:
        assert run.wait() == 0

    metadata = json.loads((site.local / "metadata.json").read_text())
    assert metadata["outputs"] == {"count.sum": 10, "count.parts": 3}
    assert site.states() == ["COMPLETE"] * 5
    assert {site.record(it.id)["batch"] for it in site.client.list_tasks().tasks} == {
        metadata["id"]
    }


def test_a_failing_step_fails_the_workflow_and_leaves_its_log(site, cromwell):
    with cromwell("echo it went wrong >&2; exit 3") as run:
        assert run.wait() == 1

    [stderr] = site.local.glob("**/call-split/execution/stderr")
    assert stderr.read_text().startswith("it went wrong\n")
    assert "exited with return code 3" in run.said


def test_an_interrupt_cancels_the_running_step(site, cromwell):
    with cromwell("sleep 1000") as run:
        site.until(lambda: site.states() == ["RUNNING"], timeout=600)
        run.send_signal(signal.SIGINT)
        run.wait()

    site.until(lambda: site.states() == ["CANCELED"])
