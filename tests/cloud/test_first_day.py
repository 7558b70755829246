"""From a new account to finished work, on the config of `dispatch init`, with nothing edited."""

from contextlib import closing

import pytest

from tests.cloud.conftest import ACCOUNTS
from tests.support.docker import running_docker
from tests.support.first_day import SSH_FROM, initialized_service
from tests.support.loopback import Loopback


@pytest.fixture(params=ACCOUNTS)
def fake(request, tmp_path, monkeypatch):
    with Loopback(tmp_path / "cloud") as machines, ACCOUNTS[request.param](machines) as fake:
        for name, value in fake.login().items():
            monkeypatch.setenv(name, value)
        yield fake


@pytest.fixture(scope="module")
def engine():
    with running_docker() as docker:
        yield docker


@pytest.mark.xdist_group("first day")
def test_init_cloudtest_serve_and_run(engine, fake, tmp_path):
    service = initialized_service(fake, tmp_path / "service")
    with closing(service):
        assert "Every step passed" in service.command("cloudtest", "--image", engine.image).stdout
        assert fake.resources() == []

        ran = service.start().command("run", "--image", engine.image, "--", "echo", "hello")

        assert ran.stdout == "hello\n"
        (vm,) = (vm for vm in fake.vms.values() if vm.state == "running")
        assert (fake.ssh_sources(vm), vm.root_gib, vm.public) == ([SSH_FROM], 50, True)


def test_a_small_quota_that_the_menu_ignores_still_runs_work_on_the_smaller_types(fake, tmp_path):
    """The account has 4 or 5 vCPUs, and the queue would rather have one VM of 16."""
    new_limits = fake.limits
    fake.raise_quotas()
    service = initialized_service(
        fake, tmp_path / "service", Containers={"RuntimeEngine": "process"}
    )
    fake.limits = fake.limits | {name: n for name, n in new_limits.items() if n}
    bought = []
    fake.boot = lambda vm, boot=fake.boot: (bought.append(vm.type), boot(vm))
    with closing(service):
        too_large, *small = service.start().submit(
            {"command": ["true"], "vcpus": 8, "priority": 900},
            *[{"command": ["true"], "vcpus": 1}] * 32,
        )

        assert [service.finished(uuid)["exit_code"] for uuid in small] == [0] * 32
        assert fake.count("create") > len(bought) and max(map(fake.vcpus, bought)) <= 4
        service.until(
            lambda: "quota" in service.containers()[too_large]["scheduling_status"].lower()
        )
