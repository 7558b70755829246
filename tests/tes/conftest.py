import os
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import tes

from tests.files.conftest import ONE_LASTING_VM, minio  # noqa: F401
from tests.support.podman import podman  # noqa: F401
from tests.support.service import ROOT_TOKEN, Service

BUILD = Path(__file__).parents[2] / "build"
WORKFLOWS = Path(__file__).with_name("workflows")
TYPES = {"only": {"VCPUs": 8, "RAM": "16GiB", "IncludedScratch": "100GiB", "Price": 1}}


def built(path, target="test"):
    if not (BUILD / path).exists():
        pytest.skip(f"needs build/{path}, which `make {target}` installs")
    return BUILD / path


class TesSite(Service):
    """`local` is its one LocalPaths entry, which no container has mounted."""

    def states(self):
        return sorted(task.state for task in self.client.list_tasks().tasks or ())

    def has_printed(self, text):
        outputs = (
            f"/dispatch/v1/containers/{it.id}/output" for it in self.client.list_tasks().tasks or ()
        )
        return any(text.encode() in self.request(it, token=ROOT_TOKEN) for it in outputs)


@contextmanager
def running_site(directory, bucket):
    # Containers share the machine's network, so that they reach MinIO at 127.0.0.1.
    conf = directory / "containers.conf"
    conf.write_text(Path(os.environ["CONTAINERS_CONF"]).read_text() + 'containers.netns = "host"\n')
    (local := directory / "local").mkdir()
    site = TesSite(
        directory / "service",
        InstanceTypes=TYPES,
        Containers={"RuntimeEngine": "podman", "CloudVMs": ONE_LASTING_VM},
        Dispatch={"Buckets": {"data": bucket}, "TES": {"LocalPaths": [local]}},
    )
    site.local, site.client = local, tes.HTTPClient(site.url, token=ROOT_TOKEN, timeout=60)
    try:
        yield site.start(env=os.environ | {"CONTAINERS_CONF": str(conf)})
    finally:
        site.close()


@pytest.fixture
def site(podman, minio, tmp_path):  # noqa: F811
    with running_site(tmp_path, minio.entry) as running:
        yield running


def from_the_manual(language):
    manual = (BUILD.parent / "docs/tes.md").read_text()
    return re.search(rf"```{language}\n(.*?)```", manual, re.DOTALL)[1]


class Engine(subprocess.Popen):
    """A workflow engine in a directory of its own, told of the service as the manual says."""

    def __init__(self, site, command, directory, **variables):
        self._log = directory / "engine.log"
        variables |= {"DISPATCH_URL": site.url, "DISPATCH_TOKEN": ROOT_TOKEN, "HOME": directory}
        with self._log.open("wb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            super().__init__(command, cwd=directory, env=os.environ | variables, **streams)

    @property
    def said(self):
        return self._log.read_text()

    def __exit__(self, *error):
        self.kill()
        super().__exit__(*error)
        print(self.said)
