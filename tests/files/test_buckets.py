"""Inputs and outputs that go straight between a VM and a store or a web server."""

import os
from contextlib import ExitStack

import pytest

from tests.files.conftest import AWKWARD_NAMES, ending, running_site, tree, write
from tests.support.stores import SECRET, running_store, web_server

pytestmark = pytest.mark.xdist_group("buckets")


@pytest.fixture(scope="module")
def stores(minio, tmp_path_factory):
    with ExitStack() as stack:
        others = (running_store(it, tmp_path_factory.mktemp(it)) for it in ("gs", "az"))
        yield {it.url[:2]: it for it in (minio, *map(stack.enter_context, others))}


@pytest.fixture(scope="module")
def site(stores, tmp_path_factory):
    buckets = {scheme: store.entry for scheme, store in stores.items()}
    buckets["any"] = stores["s3"].entry | {"URL": "s3://"}
    buckets["anonymous"] = {"URL": "s3://data/locked", "Endpoint": stores["s3"].entry["Endpoint"]}
    with running_site(tmp_path_factory.mktemp("site"), Buckets=buckets) as site:
        yield site


@pytest.fixture
def web(tmp_path):
    with web_server(write(tmp_path, {"genome": b"ACGT"})) as server:
        yield server


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_files_folders_and_globs_go_to_a_store_and_come_back(site, stores, scheme):
    store, url = stores[scheme], f"{stores[scheme].url}/trip"
    writer = site.succeed(
        "mkdir -p d/e; echo 1 > one; echo 2 > d/e/two; echo 3 > d/x.txt",
        output=[f"one={url}/renamed", f"d/={url}/d/", f"d/*.txt={url}/texts/"],
    )
    reader = site.succeed(
        "cat one into/renamed d/e/two again",
        input=[
            *(f"one={url}/renamed", f"into/={url}/renamed", f"d/={url}/d"),
            f"again=from:{writer.uuid}/one",
        ],
    )

    assert store.keys("trip") == ["d/e/two", "d/x.txt", "renamed", "texts/x.txt"]
    assert reader.logs() == b"1\n1\n2\n1\n"


def test_names_are_text(site, minio, tmp_path):
    files = {name: name.encode() for name in AWKWARD_NAMES}
    url = f"{minio.url}/names"
    site.succeed("true", input=f"d/={write(tmp_path / 'in', files)}", output=f"d/={url}")
    singly = [{"path": f"one/{it}", "source": f"{url}/{it}"} for it in ("new\nline", "␊")]

    site.succeed("true", input=[*singly, f"all/={url}/"], output=["one/", "all/"]).get(tmp_path)

    assert tree(tmp_path / "all") == files
    assert tree(tmp_path / "one") == {"new\nline": b"new\nline", "␊": "␊".encode()}


@pytest.mark.parametrize(
    ("record", "cause", "fault"),
    [
        ({"input": "it=s3://data/absent"}, "input_failed", "it: s3://data/absent does not exist"),
        ({"input": "it=s3://absent/it"}, "input_failed", "it: s3://absent/it: directory not found"),
        ({"input": "it=s3://data/locked/it"}, "input_failed", "AccessDenied"),
        ({"output": "it=s3://absent/it"}, "output_failed", "s3://absent/it: NoSuchBucket"),
    ],
)
def test_what_a_store_refuses_ends_it_at_once(site, record, cause, fault):
    container = site.run("touch it", **record)

    assert ending(container)[0] == cause and fault in ending(container)[1]
    assert len(container.record()["attempts"]) == 1


def test_an_object_that_has_changed_is_fetched_again(site, minio):
    for content in b"old", b"new":
        minio.put("changing", content)
        assert site.succeed("cat it", input=f"it={minio.url}/changing").logs() == content


def test_work_waits_for_a_store_that_is_down_and_a_result_waits_on_its_vm(site, minio, tmp_path):
    minio.put("there", b"there")
    script = f"echo ran; until [ -e {tmp_path}/go ]; do sleep 0.05; done; echo result > it"
    writer = site.client.submit(command=["sh", "-c", script], output=f"it={minio.url}/late")
    site.until(writer.logs)
    minio.stop()
    try:
        (tmp_path / "go").touch()
        reader = site.client.submit(command=["cat", "it"], input=f"it={minio.url}/there")
        site.until(lambda: site.status(reader).startswith("waiting to try again, since s3://data"))
        follower = site.client.submit(command=["cat", "it"], input=f"it={minio.url}/there")
        site.until(lambda: "s3://data is unavailable" in site.status(follower))
        site.until(lambda: "s3://data is unavailable" in site.status(writer))
        assert site.status(writer).startswith("storing outputs on instance")
        assert follower.record()["attempts"] == []
        site.succeed("true")
        site.kill()
        site.start()
    finally:
        minio.start()

    assert [it.wait(120)["exit_code"] for it in (writer, reader, follower)] == [0, 0, 0]
    assert (writer.logs(), minio.get("late")) == (b"ran\n", b"result\n")
    assert SECRET not in site.log_file.read_text()


def test_an_input_that_many_share_is_fetched_once_until_it_changes(site, web, tmp_path):
    source = f"it={web.url}/genome?signature=hush"
    record = {"array": "1-12", "command": ["sh", "-c", "cat it; echo x > it"], "input": source}

    members = site.client.submit_many([record])

    assert {it.wait() and it.logs() for it in members} == {b"ACGT"}
    assert len(web.sent) == 1
    assert "hush" not in str(members[0].record())
    os.utime(write(tmp_path, {"genome": b"TTTT"}) / "genome", (2**32, 2**32))
    assert site.succeed("cat it", input=source).logs() == b"TTTT"


def test_a_download_that_is_cut_short_is_tried_again(site, web):
    web.cuts = 1

    assert site.succeed("cat it", input=f"it={web.url}/genome").logs() == b"ACGT"
    assert len(web.sent) == 2


def test_a_missing_page_is_named(site, web):
    container = site.run("true", input=f"it={web.url}/absent")

    assert ending(container) == ("input_failed", f"it: {web.url}/absent: HTTP 404 File not found")


def test_a_transfer_is_shown_and_can_be_cancelled(site, web, tmp_path):
    os.mkfifo(tmp_path / "never")
    container = site.client.submit(command=["true"], input=f"it={web.url}/never")
    site.until(lambda: site.status(container).startswith("fetching inputs on instance"))
    assert "fetching inputs" in site.command("show", container.uuid).stdout

    container.cancel()

    assert container.wait(60)["ending"]["cause"] == "cancelled"
    (tmp_path / "never").open("wb").close()
