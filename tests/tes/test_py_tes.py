"""The real py-tes client, on a live service with podman and MinIO."""

import pytest
import tes

from tests.files.conftest import tree, write
from tests.support.service import ROOT_TOKEN
from tests.tes.conftest import from_the_manual, running_site

pytestmark = pytest.mark.xdist_group("py-tes")
FINAL = ("COMPLETE", "EXECUTOR_ERROR", "SYSTEM_ERROR", "CANCELED")


@pytest.fixture(scope="module")
def site(podman, minio, tmp_path_factory):
    with running_site(tmp_path_factory.mktemp("site"), minio.entry) as running:
        yield running


@pytest.fixture
def sh(podman):
    return lambda script, **more: tes.Executor(podman.image, ["sh", "-c", script], **more)


def finished(site, uuid):
    site.until(lambda: site.client.get_task(uuid, "MINIMAL").state in FINAL)
    return site.client.get_task(uuid, "FULL")


def run(site, *executors, **fields):
    return finished(site, site.client.create_task(tes.Task(executors=list(executors), **fields)))


def succeed(site, *executors, **fields):
    task = run(site, *executors, **fields)
    assert task.state == "COMPLETE", task.logs
    return task


def test_a_scatter_and_gather_through_a_bucket(site, minio, sh):
    minio.put("reads/b", b"1\n2\n3\n")
    sources = {"a": {"content": "1\n2\n"}, "b": {"url": f"{minio.url}/reads/b"}}
    shards = [
        tes.Task(
            inputs=[tes.Input(path="/in/reads", **source)],
            executors=[sh("wc -l", stdin="/in/reads", stdout="/out/count")],
            outputs=[tes.Output(path="/out/count", url=f"{minio.url}/counts/{name}")],
        )
        for name, source in sources.items()
    ]
    uuids = [site.client.create_task(shard) for shard in shards]
    assert [finished(site, uuid).state for uuid in uuids] == ["COMPLETE"] * 2

    task = succeed(
        site,
        sh("cat /counts/* > /shared/all; echo gathered"),
        sh("awk '{s += $1} END {print s}' all > $TO", workdir="/shared", env={"TO": "/out/sum"}),
        volumes=["/shared"],
        inputs=[tes.Input(path="/counts", url=f"{minio.url}/counts", type="DIRECTORY")],
        outputs=[tes.Output(path="/out/sum", url=f"{minio.url}/sum")],
    )

    assert minio.get("sum") == b"5\n"
    [log] = task.logs
    assert [(it.exit_code, it.stdout) for it in log.logs] == [(0, "gathered\n"), (0, "")]
    assert log.outputs == [tes.OutputFileLog(f"{minio.url}/sum", "/out/sum", 2)]
    assert site.client.get_service_info().storage == [f"file://{site.local}", minio.url]


def test_files_directories_and_wildcards_of_the_services_machine(site, sh):
    given = write(site.local / "given", {"a b": b"1", "deep/c": b"2"})
    got = site.local / "got"
    script = f"test ! -e {given} && cp -r /in/* copy && mkdir x && cp /one x/y.txt && : > x/z"

    succeed(
        site,
        sh(script, workdir="/work"),
        inputs=[
            tes.Input(path="/in", url=str(given), type="DIRECTORY"),
            tes.Input(path="/one", url=f"file://{given}/a b"),
        ],
        outputs=[
            tes.Output(path="/work/copy", url=f"{got}/typed", type="DIRECTORY"),
            tes.Output(path="/work/copy/deep", url=f"file://{got}/untyped"),
            tes.Output(path="/work/x/*.txt", path_prefix="/work", url=str(got)),
            tes.Output(path="/work/*.none", path_prefix="/work", url=str(got)),
        ],
    )

    assert tree(got) == {
        "typed/a b": b"1",
        "typed/deep/c": b"2",
        "untyped/c": b"2",
        "x/y.txt": b"1",
    }


def test_a_task_in_nextflows_form_makes_its_own_directories_and_may_omit_outputs(site, sh):
    work = write(site.local / "nf", {".command.run": b"mkdir a b && echo > a/1 && echo > b/2"})

    succeed(
        site,
        sh("sh .command.run", workdir="/work"),
        inputs=[tes.Input(path="/work/.command.run", url=f"{work}/.command.run")],
        outputs=[
            tes.Output(path="/work/a", url=f"{work}/a", type="DIRECTORY"),
            *(tes.Output(path=f"/work/{it}", url=f"{work}/{it}") for it in ("b/2", "optional")),
        ],
    )

    assert sorted(tree(work)) == [".command.run", "a/1", "b/2"]


def test_a_failing_executor_ends_the_task_and_its_log_is_stored(site, sh):
    log = site.local / "failed.log"

    task = run(
        site,
        sh("echo ignored; exit 1", ignore_error=True),
        sh("echo it went wrong >&2; exit 3", stderr="/logs/err"),
        sh("echo never"),
        outputs=[tes.Output(path="/logs/err", url=str(log))],
    )

    assert task.state == "EXECUTOR_ERROR"
    runs = [(it.exit_code, it.stdout, it.stderr) for it in task.logs[0].logs]
    assert runs == [(1, "ignored\n", ""), (3, "", "it went wrong\n")]
    assert log.read_text() == "it went wrong\n"


def test_a_missing_input_or_output_is_named_and_the_others_are_stored(site, minio, sh):
    absent = tes.Input(path="/in/absent", url=f"{minio.url}/absent")
    outputs = [tes.Output(path=f"/out/{it}", url=f"{site.local}/{it}") for it in ("unmade", "made")]

    no_input = run(site, sh("true"), inputs=[absent])
    no_output = run(site, sh("echo 1 > /out/made"), outputs=outputs)

    assert (no_input.state, no_output.state) == ("SYSTEM_ERROR", "SYSTEM_ERROR")
    assert "/in/absent" in no_input.logs[0].system_logs[0]
    assert "/out/unmade" in no_output.logs[0].system_logs[0]
    assert (site.local / "made").read_text() == "1\n"
    succeed(site, sh("true"), outputs=outputs, tags={"optional_outputs": "true"})


def test_an_output_follows_no_link_out_of_the_local_paths(site, sh, tmp_path):
    (results := site.local / "results").mkdir()
    (results / "link").symlink_to(tmp_path)
    output = tes.Output(path="/out", url=str(results), type="DIRECTORY")

    task = run(site, sh("mkdir /out/link; echo > /out/link/file"), outputs=[output])

    assert task.state == "SYSTEM_ERROR" and "is behind a link" in task.logs[0].system_logs[0]
    assert not (tmp_path / "file").exists()


def test_a_cancel_stops_the_container(site, podman, sh):
    uuid = site.client.create_task(tes.Task(executors=[sh("echo begun; exec sleep 1000")]))
    site.until(lambda: site.has_printed("begun"))

    site.client.cancel_task(uuid)

    assert finished(site, uuid).state == "CANCELED"
    site.until(lambda: not podman.containers())


def test_the_manuals_example(site, podman, monkeypatch, capsys):
    monkeypatch.setenv("DISPATCH_URL", site.url)
    monkeypatch.setenv("DISPATCH_TOKEN", ROOT_TOKEN)

    exec(from_the_manual("python").replace("alpine", podman.image), {})

    assert capsys.readouterr().out.split() == ["2", "/in/reads"]
