"""Files under Docker and podman, whose containers cannot see the submitter's disk."""

import pytest

from dispatch import Refused
from tests.files.conftest import ending, running_site, tree, write


@pytest.fixture(scope="module")
def site(engine, tmp_path_factory):
    with running_site(tmp_path_factory.mktemp("site"), engine) as site:
        yield site


def test_any_user_reads_and_writes_relative_and_absolute_paths(site, tmp_path):
    local = write(tmp_path / "in", {"a": b"a", "d/b": b"b"})
    inputs = [f"here={local}/a", f"/bin/a={local}/a", f"/ref={local}/d", f"/out/d/={local}/d"]
    script = "cat here /bin/a /ref/b > all; echo c >> /out/d/b; ln -s /ref/b /out/link; pwd"

    container = site.succeed(script, user="1234", input=inputs, output=["all", "/out/*"])
    container.get(tmp_path / "got")

    assert container.logs() == b"/scratch\n"
    assert tree(tmp_path / "got") == {"all": b"aab", "out/d/b": b"bc\n", "out/link": b"b"}


def test_a_link_in_an_output_is_never_followed_on_the_vm(site, tmp_path):
    private = write(tmp_path, {"private": b"private"}) / "private"

    container = site.run(f"ln -s {private} result", workdir="/work", output="result")

    assert ending(container)[0] == "output_failed"
    assert "result leads out of the container's own files" in ending(container)[1]


def test_a_path_that_cannot_be_mounted_is_refused_at_submit(site):
    with pytest.raises(Refused, match="/data/it is under one of its mounts"):
        site.run("true", mount="/srv:/data", output="/data/it")
    with pytest.raises(Refused, match="it cannot be /"):
        site.run("true", output="/it")


def test_standard_input_is_passed_in(site):
    options = "--stdin", "--image", site.defaults["image"]

    assert site.command("run", *options, "sh", "-c", "cat; pwd", input="hi\n").stdout == "hi\n/\n"
