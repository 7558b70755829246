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
