"""Standard output and standard error, and what a user is told at once."""

import pytest

from tests.files.conftest import running_site

pytestmark = pytest.mark.xdist_group("streams")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with running_site(tmp_path_factory.mktemp("site"), MaxPricePerHour=2) as site:
        yield site


def test_each_stream_can_be_read_alone_or_both_merged(site):
    container = site.succeed("echo err >&2; seq 200000; echo again >&2")
    numbers = "".join(f"{it}\n" for it in range(1, 200_001)).encode()

    assert container.logs("stdout") == numbers
    assert container.logs().replace(b"again\n", b"") == b"err\n" + numbers
    assert site.command("logs", "--stream", "stderr", container.uuid).stdout == "err\nagain\n"


def test_run_can_keep_them_apart(site):
    done = site.command("run", "--separate-stderr", "sh", "-c", "echo out; echo err >&2")

    assert done.stdout == "out\n"
    assert "err" in done.stderr.splitlines()


def test_run_says_that_long_output_was_cut(site):
    done = site.command("run", "head", "-c", "20000000", "/dev/zero")

    assert "its output was cut" in done.stderr and "--output" in done.stderr
