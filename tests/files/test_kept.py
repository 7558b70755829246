"""Uploads and kept outputs, through a live service: in its database, and in a bucket."""

import os
import random

import pytest

from dispatch import Refused, ServiceError
from tests.files.conftest import AWKWARD_NAMES, ending, running_site, tree, write

pytestmark = pytest.mark.xdist_group("kept files")

PIPELINE = """\
- {name: split, command: [sh, -c, "mkdir parts; split -d -a1 -nl/4 reads.txt parts/"],
   input: [reads.txt=./reads.txt], output: [parts/]}
- name: count
  array: 0-3
  command: [sh, -c, "wc -l < part > count.txt"]
  input: ["part=from:split/parts/{index}"]
  output: [count.txt]
- name: double
  array: 0-3
  command: [sh, -c, "echo $((2 * $(cat n))) > n"]
  input: ["n=from:count[{index}]/count.txt"]
  output: [n]
- {name: total, command: [sh, -c, "cat counts/*/count.txt doubles/3/n > all.txt"],
   input: [counts/=from:count/count.txt, doubles/=from:double/n], output: [all.txt]}
"""


@pytest.fixture(scope="module", params=["database", "bucket"])
def site(request, tmp_path_factory):
    dispatch = {}
    if request.param == "bucket":
        minio = request.getfixturevalue("minio")
        dispatch = {"Buckets": {"data": minio.entry}, "Storage": f"{minio.url}/kept"}
    with running_site(tmp_path_factory.mktemp("site"), **dispatch) as site:
        yield site


def test_a_pipeline_goes_from_a_local_file_to_a_result(site, tmp_path):
    write(tmp_path, {"reads.txt": b"ACGT\n" * 100, "pipeline.yml": PIPELINE.encode()})

    *_, total = site.command("submit", tmp_path / "pipeline.yml").stdout.split()
    site.command("wait", total)
    printed = site.command("get", total, tmp_path / "results").stdout

    assert printed == f"{tmp_path}/results/all.txt\n"
    assert tree(tmp_path / "results") == {"all.txt": b"25\n25\n25\n25\n50\n"}


def test_a_folder_comes_back_as_it_went(site, tmp_path):
    files = {f"names/{name}": name.encode() for name in AWKWARD_NAMES}
    files |= {"large": random.Random(0).randbytes(9 * 2**20), "blank": b"", "tool": b"exit 0"}
    folder = write(tmp_path / "in", files)
    (folder / "tool").chmod(0o755)
    (folder / "empty").mkdir()
    (folder / "link").symlink_to("tool")

    container = site.succeed("in/tool && mv in out", input=f"in/={folder}", output="out/")
    container.get(tmp_path)

    assert tree(tmp_path / "out") == files | {"link": b"exit 0"}
    assert (tmp_path / "out/empty").is_dir()
    assert os.access(tmp_path / "out/tool", os.X_OK)
    assert not os.access(tmp_path / "out/blank", os.X_OK)


@pytest.mark.parametrize("site", ["database"], indirect=True)
class TestInTheDatabase:
    def test_what_many_share_is_uploaded_once_and_none_can_spoil_it(self, site, tmp_path):
        write(tmp_path, {"shared": b"as it was\n"})
        before = len(uploads(site))

        for _ in range(3):
            container = site.succeed("cat it; echo spoilt > it", input=f"it={tmp_path}/shared")
            assert container.logs() == b"as it was\n"
        assert len(uploads(site)) == before + 1

    def test_each_member_of_an_array_gets_its_own_local_file(self, site, tmp_path):
        write(tmp_path, {"1.txt": b"one", "2.txt": b"two"})
        record = {"array": "1-2", "command": ["cat", "it"], "input": f"it={tmp_path}/{{index}}.txt"}

        members = site.client.submit_many([record])

        assert [it.wait() and it.logs() for it in members] == [b"one", b"two"]

    def test_a_glob_and_a_path_narrow_what_is_kept_and_got(self, site, tmp_path):
        script = "mkdir -p a/b; touch 1.txt 2.log a/3.txt a/b/4.txt 'c[1]'; mkdir none"
        container = site.succeed(script, output=["**/*.txt", "c[1]", "none/"])
        reader = site.succeed(
            "find in none | sort",
            input=[f"in/=from:{container.uuid}/a/*.txt", f"none/=from:{container.uuid}/none/"],
        )

        container.get(tmp_path / "all")
        container.get(tmp_path / "some", "a/b")

        assert set(tree(tmp_path / "all")) == {"1.txt", "a/3.txt", "a/b/4.txt", "c[1]"}
        assert set(tree(tmp_path / "some")) == {"a/b/4.txt"}
        assert reader.logs().split() == [b"in", b"in/3.txt", b"none"]

    def test_a_missing_output_is_named_and_the_others_are_kept(self, site, tmp_path):
        container = site.run("touch made", output=["made", "absent", "*.bam"])

        assert ending(container) == ("output_failed", "absent was not made; *.bam was not made")
        assert container.record()["exit_code"] is None
        assert container.get(tmp_path) == [tmp_path / "made"]

    def test_a_missing_input_is_named_and_nothing_runs(self, site):
        producer = site.succeed("touch made", output="made")

        container = site.run("echo ran", input=f"it=from:{producer.uuid}/other")

        expected = f"it: {producer.uuid} has no stored output other"
        assert (ending(container), container.logs()) == (("input_failed", expected), b"")

    def test_after_a_failure_only_what_was_asked_for_is_kept(self, site, tmp_path):
        outputs = ["result", {"path": "log", "on_failure": True}]
        container = site.run("touch result log; exit 3", output=outputs)

        assert container.record()["exit_code"] == 3
        assert container.get(tmp_path) == [tmp_path / "log"]

    @pytest.mark.parametrize(
        ("script", "fault"),
        [
            ("ln -s {outside} out/it", "leads out of"),
            ("ln -s ../../record out/it", "leads out of"),
            ("ln -s it out/it", "loop of links"),
            ("ln -s .. out/it", "loop of links"),
            ("mkfifo out/it", "neither a file nor a directory"),
        ],
    )
    def test_an_output_holds_only_the_containers_own_files(self, site, tmp_path, script, fault):
        outside = write(tmp_path, {"private": b"private"}) / "private"

        container = site.run(f"mkdir out; {script.format(outside=outside)}", output="out/")

        cause, detail = ending(container)
        assert cause == "output_failed" and "out/it" in detail and fault in detail
        assert container.get(tmp_path / "got") == []

    def test_no_link_leads_out_of_an_upload_or_a_download(self, site, tmp_path):
        folder, elsewhere = tmp_path / "folder", write(tmp_path / "elsewhere", {"it": b"mine"})
        folder.mkdir()
        (folder / "out").symlink_to(elsewhere)
        container = site.succeed("mkdir out; echo theirs > out/it", output="out/")

        with pytest.raises(ValueError, match="out is a link that leads out of"):
            site.run("true", input=f"in/={folder}")
        with pytest.raises(ServiceError, match="out is a link that leads out of"):
            container.get(folder)
        assert tree(elsewhere) == {"it": b"mine"}

    def test_faults_are_found_at_submit_with_their_lines(self, site, tmp_path):
        lines = '{"command": ["true"]}\n{"command": ["true"], "input": "a=./absent"}\n'
        write(tmp_path, {"jobs.jsonl": lines.encode()})
        with (tmp_path / "large").open("wb") as large:
            large.truncate(2**30 + 1)

        done = site.command("submit", tmp_path / "jobs.jsonl", check=False)

        assert done.returncode == 2
        assert f"line 2: input: {tmp_path}/./absent: No such file" in done.stderr
        with pytest.raises(ValueError, match="large makes it more than the 1GiB"):
            site.run("true", input=f"it={tmp_path}/large")
        for record, fault in [
            ({"input": f"a=upload:{'0' * 64}/a"}, "there is no upload"),
            ({"input": "a=from:nobody/a"}, "input: 'nobody' is no container's UUID"),
            ({"input": "../a=s3://b/a"}, r"must not hold \.\."),
            ({"input": "a=s3://other/a"}, "under no URL of Dispatch.Buckets"),
            ({"output": "a=file:///tmp/a"}, "expected s3://"),
            ({"output": "/a/b"}, "needs RuntimeEngine docker or podman"),
        ]:
            with pytest.raises(Refused, match=fault):
                site.run("true", **record)

    def test_standard_input_is_passed_in_only_on_request(self, site):
        assert site.command("run", "--stdin", "cat", input="hello\n").stdout == "hello\n"
        assert site.command("run", "cat", input="hello\n").stdout == ""


def uploads(site):
    return [it for it in site.logged("audit") if it["Request"] == "POST /dispatch/v1/uploads"]
