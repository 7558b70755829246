"""The `process` engine: the command runs on the VM itself, with no image, isolation or limits."""

from __future__ import annotations

import errno
import os
import pwd
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from . import record
from .event_loop import EventLoop, Result
from .files import read
from .gauges import Reading, read_processes
from .processes import Identity, descendants
from .record import Ending
from .vm import Vm
from .wire import Json
from .workload import MARKER, STATUS_LOST, NotStarted, Workload, ending_of

_NOT_THE_PROGRAMS_FAULT = (
    errno.E2BIG,
    errno.EAGAIN,
    errno.ENOMEM,
    errno.EMFILE,
    errno.ENFILE,
    errno.EIO,
)


class PlainProcess(Workload):
    # Finding its processes is slow, and the kernel tells what each has used when it ends.
    first_reading_after = 0.25

    def __init__(self, vm: Vm, directory: Path, loop: EventLoop) -> None:
        super().__init__(vm, directory, loop)
        if self.scratch.is_symlink():
            self.scratch = self.scratch.readlink()

    def prepare(self, spec: Json, unwanted: Callable[[], bool]) -> None:
        if spec.get("use_entrypoint"):
            raise NotStarted("unsatisfiable", "the process engine runs no image's entrypoint")
        self._as_user = self._prepare_user(spec["user"]) if spec.get("user") else []
        self.scratch.mkdir(exist_ok=True)
        self._workdir = Path(spec.get("workdir") or self.scratch)
        if not self._workdir.is_dir():
            raise NotStarted("unsatisfiable", f"the VM has no directory {self._workdir} to work in")
        self._environment = {
            "PATH": os.environ.get("PATH", os.defpath),
            "HOME": str(self.scratch),
            "TMPDIR": str(self.scratch),
            "LANG": "C.UTF-8",
            **spec["environment"],
            **self.own_variables(spec["claim"]["gpus"]),
            MARKER: str(self.scratch),
        }

    def _prepare_user(self, user: str) -> list[str]:
        """Returns the words that run a command as that user."""
        uid, gid = _ids_of(user)
        if not (words := _as_user(user)):
            return []
        if os.geteuid() != 0 or not shutil.which("setpriv") or max(uid, gid) >= 2**32 - 1:
            raise NotStarted(
                "unsatisfiable", f"running as {user} needs root, setpriv and a real id"
            )
        # Only root may enter the runner's directory.
        link, self.scratch = (
            self.scratch,
            Path(tempfile.mkdtemp(prefix="dispatch-", dir="/var/tmp")),
        )
        link.symlink_to(self.scratch)
        os.chown(self.scratch, uid, gid)
        return words

    def adopt(self, main: Identity | None) -> None:
        super().adopt(main)
        if check := record.load(self.directory).health_check:
            # The environment has secrets, so it is kept nowhere but in the process.
            variables = os.fsdecode(read(Path(f"/proc/{main.pid}/environ"))) if main else ""
            self._environment = dict(it.split("=", 1) for it in variables.split("\0") if "=" in it)
            self._workdir = Path(check["workdir"] or self.scratch)
            self._as_user = _as_user(check["user"]) if check["user"] else []

    def start(self, spec: Json) -> None:
        command = spec["command"]
        try:
            self.child = self.loop.spawn(
                [*self._as_user, *command],
                self._environment,
                self._workdir,
                self.loop.output,
                self.loop.errors,
                spec.get("stdin", ""),
            )
        except OSError as error:
            if error.errno in _NOT_THE_PROGRAMS_FAULT:
                raise
            code = 127 if error.errno == errno.ENOENT else 126
            raise NotStarted("exit", f"{command[0][:200]}: {error.strerror}", code) from None

    def check(self, command: Sequence[str], give_up: Callable[[], bool]) -> Result:
        try:
            return self.loop.run(
                [*self._as_user, *command], self._environment, give_up, self._workdir
            )
        except OSError as error:
            return Result(127, f"{command[0]}: {error.strerror}")

    def finished(self) -> bool:
        return self.child.status is not None if self.child else self.gone()

    def gone(self) -> bool:
        # A subreaper inherits every orphan, so with no children it has no descendants either.
        return self.unsupervised.gone() if self.unsupervised else self.loop.childless

    def signal(self, number: int) -> None:
        # Parents first: a shell that saw its child die could exit before its own trap had run.
        for process in sorted(self._processes(), key=lambda it: (it.start, it.pid)):
            process.signal(number)

    def measure(self) -> Reading:
        live, reaped = read_processes(() if self.gone() else self._processes()), self.loop.reaped
        return Reading(max(live.ram, reaped.ram), live.cpu_seconds + reaped.cpu_seconds)

    def _processes(self) -> set[Identity]:
        return self.unsupervised.find() if self.unsupervised else descendants([os.getpid()])

    def ending(self) -> Ending:
        if self.child is None or self.child.status is None:
            return STATUS_LOST
        return ending_of(self.child.status)


def _as_user(user: str) -> list[str]:
    uid, gid = _ids_of(user)
    if (uid, gid) == (os.geteuid(), os.getegid()):
        return []
    setpriv = shutil.which("setpriv") or "setpriv"
    return [setpriv, f"--reuid={uid}", f"--regid={gid}", "--clear-groups", "--"]


def _ids_of(user: str) -> tuple[int, int]:
    uid, _, gid = user.partition(":")
    try:
        return int(uid), int(gid) if gid else pwd.getpwuid(int(uid)).pw_gid
    except KeyError:
        return int(uid), int(uid)
