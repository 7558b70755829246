import os

import pytest
from hypothesis import settings

# No test, nor any process that it starts, may find a real cloud or its metadata service.
os.environ.update(
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy",
    AWS_CONFIG_FILE=os.devnull,
    AWS_EC2_METADATA_DISABLED="true",
    AZURE_POD_IDENTITY_AUTHORITY_HOST="disabled",  # not a URL, so nothing is asked
    NO_GCE_CHECK="true",
)
# Nor a Docker daemon, but for one that a test has started.
os.environ["DOCKER_HOST"] = "unix:///dev/null/docker.sock"
os.environ.pop("ARVADOS_CONFIG", None)
for name in ("DISPATCH_CONFIG", "DISPATCH_URL", "DISPATCH_TOKEN"):
    os.environ.pop(name, None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process would compile dispatch anew

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

pytest_plugins = ["tests.support.postgres", "tests.support.service", "tests.support.sshd"]


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome = "failed"
        report.longrepr = f"--no-skips: {report.longrepr[-1]}"
    return report
