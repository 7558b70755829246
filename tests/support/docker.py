"""A real dockerd of the tests' own. It shares no socket, files or bridge with any other."""

import json
import os
import secrets
import shutil
import signal
import subprocess
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp

import pytest

from dispatch.runner.processes import all_pids, descendants, identify, in_cgroup
from tests.support.podman import busybox_tar
from tests.support.programs import require
from tests.support.waiting import until

# dockerd has fixed paths under /run and /opt, so it gets a mount namespace in which they are empty.
PRIVATE_MOUNTS = "mount -t tmpfs tmpfs /run && mount -t tmpfs tmpfs /opt && echo && exec cat"


class Docker:
    """`image` has busybox and nothing else. `layer` is its file system, as a tar."""

    name = "docker"

    def __init__(self):
        self._dockerd = require("dockerd", "docker.io")
        require("docker", "docker.io")
        self._ip = require("ip", "iproute2")
        if os.geteuid() != 0:
            pytest.skip("needs root, to run dockerd")
        self._id = f"dtest{secrets.token_hex(4)}"
        self.image = f"localhost/{self._id}:latest"
        self.layer = busybox_tar(self.image)
        self._directory = Path(mkdtemp(prefix="docker-"))  # short enough for a socket's path
        self.host = f"unix://{self._directory}/docker.sock"
        self._namespace = subprocess.Popen(
            ["unshare", "--mount", "sh", "-c", PRIVATE_MOUNTS],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._namespace.stdout.readline()
        subnet = f"172.{20 + secrets.randbelow(10)}.{secrets.randbelow(256)}.1/24"
        subprocess.run([self._ip, "link", "add", self._id, "type", "bridge"], check=True)
        subprocess.run([self._ip, "address", "add", subnet, "dev", self._id], check=True)
        self.process = None

    def __call__(self, *arguments, stdin=b""):
        command = ["docker", "--host", self.host, *arguments]
        done = subprocess.run(command, input=stdin, capture_output=True, timeout=120)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    def containers(self):
        """Their names, running or not."""
        return self("ps", "--all", "--format={{.Names}}").split()

    def start(self, live_restore=False):
        config, log = self._directory / "daemon.json", self._directory / "dockerd.log"
        settings = {
            "hosts": [self.host],
            "data-root": str(self._directory / "data"),
            "deprecated-key-path": str(self._directory / "key.json"),
            "cgroup-parent": f"/{self._id}",
            "bridge": self._id,
            "live-restore": live_restore,
            **dict.fromkeys(["iptables", "ip-forward", "ip-masq"], False),
        }
        config.write_text(json.dumps(settings))
        inside = ["nsenter", "--mount", f"--target={self._namespace.pid}"]
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [*inside, self._dockerd, "--config-file", config],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={"PATH": f"{os.environ['PATH']}:/usr/sbin"},
            )
        until(lambda: "API listen on" in log.read_text() or not self.running)
        assert self.running, log.read_text()[-3000:]

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    def stop(self):
        """As `systemctl stop docker` does."""
        self.process.terminate()
        self.process.wait(60)

    def crash(self):
        """Containers run on, under their shims."""
        containerd = self.containerd()
        self.process.kill()
        self.process.wait()
        containerd.signal(signal.SIGKILL)
        until(lambda: not Path(f"/proc/{containerd.pid}").exists())  # dockerd waits for a zombie

    def containerd(self):
        (found,) = (
            process
            for process in descendants([self.process.pid])
            if Path(f"/proc/{process.pid}/comm").read_text() == "containerd\n"
        )
        return found

    def _is_shim(self, process):
        mounts = Path(f"/proc/{self._namespace.pid}/ns/mnt")
        with suppress(OSError):
            inside = process and mounts.samefile(f"/proc/{process.pid}/ns/mnt")
            return inside and process.pid != self._namespace.pid
        return False

    def close(self):
        if self.running:
            self.stop()
        # What a crash, or live-restore, has left running.
        for process in in_cgroup(self._id):
            process.signal(signal.SIGKILL)
        for process in filter(self._is_shim, map(identify, all_pids())):
            process.signal(signal.SIGKILL)
        self._namespace.communicate()
        subprocess.run([self._ip, "link", "delete", self._id], check=True)
        shutil.rmtree(self._directory, ignore_errors=True)
        for cgroup in Path("/sys/fs/cgroup").glob(f"*/{self._id}"):
            with suppress(OSError):
                cgroup.rmdir()


@contextmanager
def running_docker():
    """Sets DOCKER_HOST, which VMs made after this pass on to the runner."""
    with closing(Docker()) as engine, pytest.MonkeyPatch.context() as patch:
        engine.start()
        engine("import", "-", engine.image, stdin=engine.layer)
        patch.setenv("DOCKER_HOST", engine.host)
        yield engine
