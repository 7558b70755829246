"""A VM made of a real OpenSSH server, with private paths as on the loopback cloud."""

import asyncio
import getpass
import os
import re
import secrets
import shlex
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import asyncssh
import pytest

from dispatch.backends.ssh import Ssh
from dispatch.cloud.loopback.machine import PRIVATE_PATHS, Endpoint, make_root
from dispatch.cloud.loopback.processes import ProcessTable, Reaper, marks
from dispatch.model.cloud import SECRET_FILE, Vm
from tests.support.programs import require
from tests.support.waiting import until


class Sshd:
    """`path` goes ahead of PATH, and `options` are sshd's. Programs may also be put in root/bin."""

    def __init__(self, root, *, key=None, path=(), environment=None, options=None):
        self.root = root
        self.id = f"i-{secrets.token_hex(8)}"
        self.user = getpass.getuser()
        self.key = key or asyncssh.generate_private_key("ssh-ed25519")
        self.secret = secrets.token_hex(20)
        self._program = require("sshd", "openssh-server")
        self._endpoint = Endpoint.anywhere(0)
        self._endpoint.socket.close()
        self.address, self.port = self._endpoint.address, self._endpoint.port
        self._marks = marks(self.id, self.address)
        self._clients = []
        make_root(root)
        self.path(SECRET_FILE).write_text(self.secret)
        (root / "authorized_keys").write_bytes(self.key.export_public_key())
        (root / "commands").touch()
        self.change_host_key()
        self._write_shell(path, environment or {})
        self._write_config(options or {})
        self.start()

    @property
    def vm(self):
        return Vm(self.id, "sshd", {}, self.address, self.port)

    def ssh(self, secret=None):
        """A client, which is closed at the end of the test."""
        secret = self.secret if secret is None else secret
        self._clients.append(Ssh(self.address, self.port, self.user, self.key, secret))
        return self._clients[-1]

    def path(self, path):
        """Where one of the VM's private paths really is."""
        return Path(f"{self.root}{path}")

    def commands(self):
        """Every command so far, as it was sent but for a leading `sudo `."""
        return (self.root / "commands").read_text().split("\0")[:-1]

    def processes(self):
        return sorted(process.pid for process in ProcessTable().find(self._marks))

    def change_host_key(self):
        """Takes effect at the next start."""
        (self.root / "host_key").touch(mode=0o600)
        asyncssh.generate_private_key("ssh-ed25519").write_private_key(self.root / "host_key")

    def start(self):
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)  # its empty chroot, which cannot be moved
        log = self.root / "sshd.log"
        with log.open("wb") as stderr:
            command = [self._program, "-D", "-e", "-f", self.root / "sshd_config"]
            self._server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=stderr)
        until(lambda: "Server listening" in log.read_text() or self._server.poll() is not None)
        assert self._server.poll() is None, log.read_text()

    def cut(self):
        """Drops every connection. Commands live on, and new connections work."""
        self.signal_connections(signal.SIGKILL)

    def signal_connections(self, number):
        for pid in _sshd_children(self._server.pid):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def stop(self):
        """Unreachable until `start`. Commands live on."""
        if self._server.poll() is None:
            self._server.send_signal(signal.SIGSTOP)
            self.cut()
            self._server.kill()
            self._server.wait()

    def kill_processes(self, grace=0):
        with ThreadPoolExecutor() as thread:  # the caller's may be running a loop
            thread.submit(asyncio.run, Reaper().end(self._marks, grace)).result()

    def reboot(self):
        self.stop()
        self.kill_processes()
        self.path(SECRET_FILE).unlink(missing_ok=True)
        self.start()

    def close(self):
        for client in self._clients:
            client.close()
        self.stop()
        self.kill_processes(grace=2)
        self._endpoint.close()

    def _write_shell(self, path, environment):
        inherited = ("CONTAINERS_CONF", "DOCKER_HOST")
        variables = {name: os.environ[name] for name in inherited if name in os.environ}
        variables["PATH"] = ":".join(map(str, [*path, self.root / "bin", os.environ["PATH"]]))
        variables |= {"HOME": Path.home(), **self._marks, **environment}
        exports = shlex.join(f"{name}={value}" for name, value in variables.items())
        private = rf"s#(^|[^[:alnum:]_/.-])({'|'.join(PRIVATE_PATHS)})#\1{self.root}\2#g"
        (self.root / "shell").write_text(
            f"cd {self.root}\n"
            'command="${SSH_ORIGINAL_COMMAND#sudo }"\n'
            "printf '%s\\0' \"$command\" >> commands\n"
            f"command=$(printf %s \"$command\" | sed -E '{private}')\n"
            f"export {exports}\n"
            'exec /bin/sh -c "$command"\n'
        )

    def _write_config(self, options):
        config = {
            "ListenAddress": f"{self.address}:{self.port}",
            "HostKey": self.root / "host_key",
            "AuthorizedKeysFile": self.root / "authorized_keys",
            "ForceCommand": f"exec /bin/sh {self.root}/shell",
            "SetEnv": f"HOME={self.root}",  # keeps the login shell from the user's own rc files
            "PidFile": "none",
            "StrictModes": "no",
            "PermitUserRC": "no",
            "AuthenticationMethods": "publickey",
            **options,
        }
        lines = [f"{name} {value}\n" for name, value in config.items()]
        (self.root / "sshd_config").write_text("".join(lines))


def _sshd_children(parent):
    """The sshd processes under this one."""
    children = []
    for stat in (entry / "stat" for entry in Path("/proc").iterdir() if entry.name.isdigit()):
        with suppress(OSError):
            if re.match(rb"\d+ \(sshd[\w-]*\) \w %d " % parent, stat.read_bytes()):
                children.append(int(stat.parent.name))
    return children + [pid for child in children for pid in _sshd_children(child)]


@pytest.fixture
async def make_sshd(tmp_path_factory):
    """Call it, with Sshd's options, for each VM."""
    made = []

    def make(**options):
        made.append(Sshd(tmp_path_factory.mktemp("vm"), **options))
        return made[-1]

    yield make
    for server in made:
        server.close()


@pytest.fixture
async def sshd(make_sshd):
    return make_sshd()
