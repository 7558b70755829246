"""The GA4GH's compliance suite, with busybox under the names of the images that it asks for."""

import json
import shutil

import pytest
import yaml

from tests.support.service import ROOT_TOKEN
from tests.tes.conftest import Engine, built, running_site

# It reads a task's logs as soon as it has created the task, so only an instant server passes it.
HASTY = "create_task_ignore_error.yml"
IMAGES = ["localhost/alpine:latest", "localhost/ubuntu:20.04"]


@pytest.fixture
def site(podman, minio, tmp_path):
    podman("tag", podman.image, *IMAGES)
    with running_site(tmp_path, minio.entry | {"URL": "s3://my-object-store"}) as running:
        yield running
    podman("untag", podman.image, *IMAGES)


@pytest.mark.timeout(900)
def test_every_test_of_the_suite_passes_once_one_of_them_waits(site, tmp_path):
    original = built("compliance", "test-engines")
    suite = shutil.copytree(original, tmp_path / "suite", ignore=shutil.ignore_patterns(".*"))
    hasty = yaml.safe_load((suite / "tests" / HASTY).read_text())
    for job in hasty["jobs"]:
        if job["name"] == "get_task":
            job["polling"] = {"interval": 1, "timeout": 300}
    (suite / "tests" / HASTY).write_text(yaml.safe_dump(hasty))
    # The suite has no option for a login, but its HTTP library reads this file.
    (netrc := tmp_path / "netrc").write_text(f"machine 127.0.0.1 login any password {ROOT_TOKEN}")
    command = [original / ".venv/bin/python", "-m", "compliance_suite.cli", "report"]
    command += [f"--server={site.url}/ga4gh/tes/", "--version=1.1.0", f"--output_path={tmp_path}"]

    with Engine(site, command, suite, NETRC=netrc) as run:
        assert run.wait() == 0

    phases = json.loads((tmp_path / "report.json").read_text())["phases"]
    assert [it["phase_name"] for it in phases if it["status"] != "PASS"] == []
    assert len(phases) == len(list(suite.glob("tests/*.yml")))
