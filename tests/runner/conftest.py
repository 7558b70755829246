import sys
from pathlib import Path

import pytest

from dispatch.model.resources import Request
from tests.runner.bench import Bench
from tests.runner.metadata import metadata  # noqa: F401
from tests.support.docker import running_docker
from tests.support.podman import running_podman
from tests.support.sshd import make_sshd  # noqa: F401

# The VMs get the oldest Python that the runner supports, where pyenv has it.
PYTHON = next(Path.home().glob(".pyenv/versions/3.9.*/bin"), Path(sys.executable).parent)


@pytest.fixture
async def make_vm(make_sshd, tmp_path_factory):  # noqa: F811
    """Call it, with Bench's options, for each VM."""
    made = []

    def make(*, environment=None, **options):
        programs = tmp_path_factory.mktemp("bin")
        sshd = make_sshd(path=[programs, PYTHON], environment=environment)
        made.append(Bench(sshd, programs, **options))
        return made[-1]

    yield make
    for bench in made:
        bench.host.close()


@pytest.fixture
async def vm(make_vm):
    return make_vm()


@pytest.fixture(
    scope="module",
    params=[pytest.param(it, marks=pytest.mark.xdist_group(it)) for it in ("docker", "podman")],
)
def engine(request, tmp_path_factory):
    """A test that uses it runs under each real engine."""
    directory = tmp_path_factory.mktemp(request.param)
    with running_docker() if request.param == "docker" else running_podman(directory) as running:
        yield running


@pytest.fixture
def small(engine):
    return Request(millicores=500, ram=64 * 2**20, image=engine.image)


@pytest.fixture
def make_cloud_vm(make_vm):
    """A VM that takes itself for a real one. Its `poweroff` only leaves a file, `vm.off`."""

    def make(**options):
        real = {"DISPATCH_LOOPBACK_ADDRESS": ""}
        return make_vm(environment=real, cloud={"Driver": "ec2"}, **options)

    return make
