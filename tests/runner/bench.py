"""A RunnerHost on a VM of real sshd, with short ways to say what a test does there."""

import itertools
import os
import signal
from pathlib import Path

from dispatch.backends.native.runner import RunnerHost
from dispatch.backends.native.runner_package import DIRECTORY
from dispatch.model.cloud import SECRET_FILE
from dispatch.model.container import Attempt, Job
from dispatch.model.host import Launch, Phase
from dispatch.model.resources import Claim, Gpus, InstanceType, Request
from dispatch.runner.files import read, read_json
from dispatch.runner.processes import BOOT, identify
from tests.support.settings import make_settings
from tests.support.waiting import eventually, until

FOREVER = "exec sleep 1000"
_numbers = itertools.count(1)


def launch(command, *, attempt=None, claim=None, request=None, secrets=None, **job):
    """A command that is text is a shell script."""
    attempt = attempt or Attempt(f"zzzzz-dz642-{next(_numbers):015}", 1)
    command = ("sh", "-c", command) if isinstance(command, str) else tuple(command)
    job = Job(attempt, command, **job)
    return Launch(attempt, request or Request(), claim or Claim(), 0.0, job, secrets or {})


def once(path):
    """Shell that waits for a file."""
    return f"until [ -e {path} ]; do sleep 0.05; done"


def alive(pid):
    return identify(int(pid)) is not None


def snapshot(directory):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in [directory, *directory.rglob("*")]
    }


class Bench:
    def __init__(self, sshd, programs, *, engine="process", gpus=None, cloud=None, **dispatch):
        self.sshd = sshd
        self._programs = programs
        self.off = programs / "off"
        self.install("poweroff", f"touch {self.off}")
        self.state = sshd.path(DIRECTORY)
        self.type = InstanceType("big", "big", 8, 2**35, 0.4, gpus=gpus or Gpus())
        self.settings = make_settings(
            Containers={
                "RuntimeEngine": engine,
                "CloudVMs": {"Driver": "loopback", **(cloud or {})},
            },
            Dispatch=dispatch,
        )
        self.host = self.new_host()

    def install(self, name, script):
        (self._programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (self._programs / name).chmod(0o755)

    def new_host(self, **options):
        return RunnerHost(self.sshd.ssh(), self.settings, self.sshd.id, self.type, **options)

    def restart_dispatcher(self):
        self.host.close()
        self.host = self.new_host()

    async def start(self, command, **options):
        started = launch(command, **options)
        await self.host.start(started)
        return started.attempt

    async def process(self, attempt):
        report = await self.host.probe()
        return next((each for each in report.processes if each.attempt == attempt), None)

    async def reaches(self, attempt, phase):
        async def there():
            process = await self.process(attempt)
            assert phase is Phase.EXITED or process.phase is not Phase.EXITED, process
            return process if process.phase is phase else None

        return await eventually(there, f"{attempt} to be {phase}")

    async def ending(self, attempt):
        return (await self.reaches(attempt, Phase.EXITED)).ending

    async def output(self, attempt):
        whole = b""
        while piece := (await self.host.output(attempt, len(whole))).data:
            whole += piece
        return whole.decode(errors="replace")

    async def first_line(self, attempt):
        async def line():
            head, newline, _ = (await self.output(attempt)).partition("\n")
            return newline and head

        return await eventually(line, f"{attempt} to print a line")

    async def run(self, command, **options):
        """Its ending and its output."""
        attempt = await self.start(command, **options)
        return await self.ending(attempt), await self.output(attempt)

    async def daemon(self, condition=lambda status: status.ready):
        """The status of the one daemon, once it meets the condition."""

        async def met():
            return next(filter(condition, (await self.host.probe()).daemons), None)

        return await eventually(met, "the daemon")

    async def no_daemons(self):
        async def none():
            return not (await self.host.probe()).daemons

        await eventually(none)

    def reboot(self):
        """Every process ends at once, and the files are those of another boot."""
        self.sshd.reboot()
        self.sshd.path(SECRET_FILE).write_text(self.sshd.secret)
        for path in filter(Path.is_file, self.state.rglob("*")):
            path.write_bytes(path.read_bytes().replace(BOOT.encode(), b"an-earlier-boot"))
        self.restart_dispatcher()

    def directory(self, attempt):
        return self.state / "attempts" / f"{attempt.uuid}.{attempt.number}"

    def pid_of(self, attempt, role):
        """A container's `init`, `monitor` or `relay`."""
        return read_json(self.directory(attempt) / "container")[role][1]

    def session_pid(self):
        return read_json(self.state / "session")["process"][1]

    def supervisors(self, directory):
        """Only a supervisor keeps `bell` open."""
        return [pid for pid in self.sshd.processes() if _holds(pid, directory / "bell")]

    def kill_supervisor(self, directory, number=signal.SIGKILL):
        os.kill(until(lambda: self.supervisors(directory))[0], number)

    def places_with(self, text):
        """The VM's files and command lines that hold it."""
        files = [path for path in self.sshd.root.rglob("*") if path.is_file()]
        commands = [Path(f"/proc/{pid}/cmdline") for pid in self.sshd.processes()]
        return [path for path in files + commands if text.encode() in read(path)]


def _holds(pid, path):
    try:
        return any(link.readlink() == path for link in Path(f"/proc/{pid}/fd").iterdir())
    except OSError:
        return False
