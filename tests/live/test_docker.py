"""A live service on a real dockerd, from the command line to the container."""

import pytest

from tests.runner.bench import once
from tests.support.docker import running_docker

pytestmark = pytest.mark.xdist_group("docker")


@pytest.fixture
def docker():
    with running_docker() as engine:
        yield engine


@pytest.fixture
def service(docker, serve):
    return serve(Containers={"RuntimeEngine": "docker"})


def test_the_options_of_run_reach_the_container(docker, service, tmp_path):
    script = "echo $PWD $(id -u) $DISPATCH_ATTEMPT; df -m /dev/shm; touch /data/x 2>&1"
    tmp_path.chmod(0o777)
    options = f"--workdir /work --user 7 --shm 99MiB --label a=b --mount {tmp_path}:/data:ro"
    done = service.command(
        "run", "--image", docker.image, *options.split(), "--", "sh", "-c", script, check=False
    )

    assert (done.returncode, done.stdout.splitlines()[0]) == (1, "/work 7 1")
    assert " 99 " in done.stdout and "Read-only file system" in done.stdout


def test_work_that_a_restart_of_docker_cut_short_runs_again(docker, service, tmp_path):
    script = f"trap 'exit 0' TERM; touch /data/begun; {once('/data/go')}; touch /data/finished"
    record = {"command": ["sh", "-c", script], "image": docker.image, "mount": f"{tmp_path}:/data"}
    (uuid,) = service.submit(record)
    service.until((tmp_path / "begun").exists, "it to begin")

    docker.stop()
    (tmp_path / "go").touch()
    docker.start()

    attempts = service.finished(uuid)["attempts"]
    assert [attempt["ending"]["cause"] for attempt in attempts] == ["vm_lost", "exit"]
    assert (tmp_path / "finished").exists()


def test_a_batch_is_sized_from_its_use_and_that_outlives_a_restart(docker, serve):
    service = serve(
        Containers={"RuntimeEngine": "docker"},
        Dispatch={"RightSize": True},
        InstanceTypes={"only": {"VCPUs": 8, "RAM": "256MiB", "Price": 0.1}},
    )

    def run(*mebibytes):
        """Returns their attempts, and on how many VMs they began."""
        hold = "dd if=/dev/zero bs={}M count=1 | {{ sleep 1; cat >/dev/null; }}"
        common = {"name": "hold", "image": docker.image, "ram": "160MiB"}
        commands = (["sh", "-c", f"set -o pipefail; {hold.format(it)}"] for it in mebibytes)
        uuids = service.submit(*(common | {"command": it} for it in commands))
        attempts = [service.finished(uuid)["attempts"] for uuid in uuids]
        assert all(it[-1]["ending"]["exit_code"] == 0 for it in attempts)
        return uuids[-1], attempts, len({it[0]["instance"] for it in attempts})

    _, _, vms_at_first = run(36, 36, 36, 36)
    _, (*_, outlier), vms_then = run(36, 36, 36, 130)
    service.stop()
    service.start()
    uuid, ((attempt,),), _ = run(36)

    assert vms_then <= 2 < vms_at_first
    assert [it["ending"]["cause"] for it in outlier] == ["out_of_memory", "exit"]
    assert 36 << 20 <= attempt["peak_ram"] < attempt["ram"] <= 80 << 20
    assert "RAM: its kind needed" in service.command("show", uuid).stdout
    assert service.command("sizes").stdout.splitlines()[1].split()[:3] == ["hold", "9", "1/160MiB"]
