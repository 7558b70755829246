"""Nomad, as the peer in throughput.py.

Left to itself, Nomad asks the clouds' metadata addresses and an update server, and `raw_exec` runs
whatever anyone posts to it. So it runs without privileges, and this module runs itself beside it
in a new network namespace that has only loopback.
"""

import json
import os
import pwd
import secrets
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.live import call, wait_for
from benchmarks.stopwatch import AT_A_TIME, Figures, measure
from tests.support.docker import Docker

API = "http://127.0.0.1:4646/v1"
MEGAHERTZ, MEGABYTES = 1000, 256  # of one task
DENIED = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"


def admit_to(docker: Docker) -> str:
    """Lets Nomad's user reach that dockerd. Returns an image that Nomad will not try to pull."""
    socket = Path(docker.host.removeprefix("unix://"))
    for path in (socket, socket.parent):
        shutil.chown(path, "nobody")
    image = docker.image.replace(":latest", ":1")
    docker("tag", docker.image, image)
    return image


def measure_in_isolation(binary: Path, image: str) -> Figures:
    """With an image it uses the `docker` driver, on $DOCKER_HOST, and otherwise `raw_exec`."""
    as_oneself = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
    # Nomad's helpers outlive it, but not the first process of their namespace.
    apart = ["--net", "--pid", "--mount-proc", "--kill-child"]
    this = [sys.executable, "-m", __name__, binary.resolve(), image]
    command = ["unshare", *apart, *as_oneself, *this]
    done = subprocess.run(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1])
    if done.returncode:
        raise SystemExit("Nomad was not measured")
    return Figures(*json.loads(done.stdout))


def _take_new_network() -> None:
    """A namespace whose loopback is still down is one that nothing else has used."""
    links = json.loads(subprocess.check_output(["ip", "-json", "link"]))
    if [(link["ifname"], "UP" in link["flags"]) for link in links] != [("lo", False)]:
        raise SystemExit("Nomad is started only in a new network namespace with only loopback")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def _without_privileges(directory: Path) -> list[str]:
    """The start of a command. Its user is given the directory."""
    command = ["setpriv", "--no-new-privs", "--inh-caps=-all", "--ambient-caps=-all"]
    if os.geteuid() == 0:
        user = pwd.getpwnam("nobody")
        shutil.chown(directory, user.pw_uid, user.pw_gid)
        command += [f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups"]
    return command


def _config(directory: Path, image: str) -> dict:
    driver, options = "raw_exec", {"enabled": True}
    if image:
        driver, options = (
            "docker",
            {
                "endpoint": os.environ["DOCKER_HOST"],
                "volumes": {"enabled": True},
                "gc": {"image": False},
            },
        )
    return {
        "data_dir": str(directory / "data"),
        "bind_addr": "127.0.0.1",
        "advertise": dict.fromkeys(["http", "rpc", "serf"], "127.0.0.1"),
        "disable_update_check": True,
        "consul": dict.fromkeys(["auto_advertise", "server_auto_join", "client_auto_join"], False),
        "server": {"enabled": True, "bootstrap_expect": 1},
        "client": {
            "enabled": True,
            "servers": ["127.0.0.1:4647"],
            "network_interface": "lo",
            "cpu_total_compute": AT_A_TIME * MEGAHERTZ,
            "options": {"fingerprint.denylist": DENIED, "driver.allowlist": driver},
            # Tidying up is left until after the clock has stopped.
            "gc_max_allocs": 100_000,
            "gc_disk_usage_threshold": 100,
            "gc_inode_usage_threshold": 100,
        },
        "plugin": {driver: {"config": options}},
    }


@contextmanager
def _agent(binary: Path, directory: Path, image: str) -> Iterator[None]:
    _take_new_network()
    config, log = directory / "agent.json", directory / "agent.log"
    config.write_text(json.dumps(_config(directory, image)))
    copy = shutil.copy(binary, directory)  # where its user can reach it
    with log.open("wb") as output:
        agent = subprocess.Popen(
            [*_without_privileges(directory), copy, "agent", "-config", config],
            stdout=output,
            stderr=output,
            cwd=directory,
            env={"PATH": os.environ["PATH"], "CHECKPOINT_DISABLE": "1"},
        )

    def is_ready() -> bool:
        if agent.poll() is not None:
            raise SystemExit(f"Nomad exited:\n{log.read_text()[-3000:]}")
        return "node registration complete" in log.read_text()

    try:
        wait_for(is_ready, "Nomad to start", pause=0.2)
        yield
    finally:
        agent.terminate()
        agent.wait()


def _submit(image: str, directory: Path, command: list[str], count: int) -> None:
    inside = {"image": image, "init": True, "volumes": [f"{directory}:{directory}"]}
    task = {
        "Name": "task",
        "Driver": "docker" if image else "raw_exec",
        "Config": {"command": command[0], "args": command[1:], **(inside if image else {})},
        "Resources": {"CPU": MEGAHERTZ, "MemoryMB": MEGABYTES},
    }
    group = {"Name": "group", "Count": count, "Tasks": [task]}
    job = {"ID": secrets.token_hex(8), "Type": "batch", "TaskGroups": [group]}
    call(f"{API}/jobs", json.dumps({"Job": job}).encode(), token="")


def _is_idle() -> bool:
    return all(job["Status"] == "dead" for job in json.loads(call(f"{API}/jobs", token="")))


def _main(binary: str, image: str = "") -> None:
    with TemporaryDirectory(prefix="nomad-") as name, _agent(Path(binary), Path(name), image):
        submit = partial(_submit, image, Path(name))
        print(json.dumps(measure(submit, _is_idle, Path(name), image)))


if __name__ == "__main__":
    _main(*sys.argv[1:])
