"""Real Snakemake, whose jobs copy their own files from and to MinIO."""

import shutil
import subprocess

import pytest

from tests.support.service import ROOT_TOKEN
from tests.tes.conftest import WORKFLOWS, Engine, built
from tests.tes.images import image_with

WHERE_PYTHON_IS = """
import os, sys, sysconfig
print(os.path.realpath(sys.executable), sysconfig.get_path("stdlib"), sep="\\n")
"""


@pytest.fixture(scope="module")
def image(podman, tmp_path_factory):
    venv = built("snakemake/installed").parent
    found = subprocess.check_output([venv / "bin/python", "-c", WHERE_PYTHON_IS], text=True)
    python, library = found.splitlines()
    variables = [
        f"PATH={venv}/bin:/bin",
        f"PIP_FIND_LINKS={venv}/wheels",
        *("USER=root", "PIP_NO_INDEX=1", "PIP_NO_DEPS=1", "AWS_EC2_METADATA_DISABLED=true"),
    ]
    directory, skip = tmp_path_factory.mktemp("image"), [f"{library}/site-packages"]
    with image_with(podman, directory, [python, library, venv], skip, variables) as name:
        yield name


@pytest.fixture
def snakemake(site, minio, image, tmp_path):
    (directory := tmp_path / "workflow").mkdir()
    shutil.copy(WORKFLOWS / "Snakefile", directory)
    (directory / "funnel.log").touch()
    options = [
        *("--jobs=2", "--executor=tes", f"--tes-url={site.url}", f"--container-image={image}"),
        *("--default-storage-provider=s3", f"--default-storage-prefix={minio.url}/run"),
        f"--storage-s3-endpoint-url={minio.entry['Endpoint']}",
        *("--seconds-between-status-checks=1", "--scheduler=greedy"),
        *("--default-resources", "mem_mb=1000"),
    ]
    return lambda target: Engine(
        site,
        [built("snakemake/bin/snakemake"), target, *options],
        directory,
        SNAKEMAKE_TES_TOKEN=ROOT_TOKEN,
        SNAKEMAKE_STORAGE_S3_ACCESS_KEY=minio.entry["AccessKeyID"],
        SNAKEMAKE_STORAGE_S3_SECRET_KEY=minio.entry["SecretAccessKey"],
        GITHUB_WORKSPACE=directory,
    )


@pytest.mark.timeout(600)
def test_a_scatter_and_gather(site, minio, snakemake):
    minio.put("run/reads/a", b"1\n2\n")
    minio.put("run/reads/b", b"1\n2\n3\n")

    with snakemake("total") as run:
        assert run.wait() == 0

    assert minio.get("run/total.txt") == b"5\n"
    assert site.states() == ["COMPLETE"] * 3
    assert minio.entry["SecretAccessKey"] not in site.log_file.read_text()
