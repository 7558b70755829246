from contextlib import contextmanager

import pytest

from dispatch import Client
from tests.runner.conftest import engine  # noqa: F401
from tests.support.service import ROOT_TOKEN, Service
from tests.support.stores import running_store

TYPES = {"only": {"VCPUs": 8, "RAM": "8GiB", "Price": 1}}
ONE_LASTING_VM = {"MaxInstances": 1, "TimeoutIdle": "10m"}
AWKWARD_NAMES = [
    "a b",
    "-x",
    "$(id)'\"",
    "new\nline",
    "é🚀",
    "p%20+?#",
    "b\\s",
    "a[1]*",
    "k=v:w",
    "␊",
]


class Site(Service):
    def run(self, script, **record):
        """Its handle, once it has ended."""
        container = self.client.submit(command=["sh", "-c", script], **self.defaults | record)
        container.wait(120)
        return container

    def succeed(self, script, **record):
        container = self.run(script, **record)
        assert container.record()["exit_code"] == 0, (ending(container), container.logs())
        return container

    def status(self, container):
        return self.containers().get(container.uuid, {}).get("scheduling_status", "")


@contextmanager
def running_site(directory, engine=None, program=None, **dispatch):  # noqa: F811
    containers = {"RuntimeEngine": engine.name if engine else "process", "CloudVMs": ONE_LASTING_VM}
    site = Site(directory, InstanceTypes=TYPES, Containers=containers, Dispatch=dispatch)
    site.program = program
    site.client = Client(site.url, ROOT_TOKEN)
    site.defaults = {"image": engine.image} if engine else {}
    try:
        yield site.start()
    finally:
        site.close()


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with running_store("s3", tmp_path_factory.mktemp("minio")) as store:
        yield store


def ending(container):
    found = container.record()["ending"]
    return found["cause"], found["detail"]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def tree(folder):
    return {
        str(it.relative_to(folder)): it.read_bytes() for it in folder.rglob("*") if it.is_file()
    }
