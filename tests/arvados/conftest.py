import os

import pytest

from tests.arvados.installation import Installation
from tests.arvados.site import Racks, Site
from tests.support.fake_arvados import FakeArvados
from tests.support.fake_ec2 import FakeEc2
from tests.support.programs import require
from tests.support.service import Service


@pytest.fixture
def arvados():
    with FakeArvados() as controller:
        yield controller


@pytest.fixture
def installed(tmp_path_factory, monkeypatch):
    """arvados-server is on PATH. At the end, no container may have run twice."""
    installation = Installation(tmp_path_factory.mktemp("arvados"))
    monkeypatch.setenv("PATH", f"{installation.bin}{os.pathsep}{os.environ['PATH']}")
    yield installation
    installation.check()


@pytest.fixture
def site(arvados, installed, tmp_path_factory):
    require("sshd", "openssh-server")
    with Racks(tmp_path_factory) as racks, FakeEc2(racks) as ec2:
        services = []

        def serve(start, **sections):
            services.append(Service(tmp_path_factory.mktemp("service"), **sections))
            return services[-1].start() if start else services[-1]

        yield Site(arvados, ec2, racks, serve)
        for service in services:
            service.close()


@pytest.fixture
def release(tmp_path):
    """Containers that `wait` for this file end when it is touched."""
    return tmp_path / "release"
