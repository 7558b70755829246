"""The VM that the runner is on, and where its files are."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from .files import write_atomically
from .wire import ENGINE_GRACE, ENGINE_TIMEOUT, Refusal

FORMAT = 1
ATTEMPT_NAME = re.compile(r"[A-Za-z0-9][\w-]{0,99}\.\d{1,9}", re.ASCII)
DAEMON_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)


class Vm(NamedTuple):
    state: Path
    instance_id: str = ""
    engine: str = "process"
    gpu_stack: str = ""
    loopback: bool = False  # it shares its machine with other VMs, and has no devices of its own
    address: str = ""  # on loopback, the one address that is this VM's
    engine_timeout: float = ENGINE_TIMEOUT
    engine_grace: float = ENGINE_GRACE

    @property
    def attempts(self) -> Path:
        return self.state / "attempts"

    @property
    def daemons(self) -> Path:
        return self.state / "daemons"

    @property
    def outputs(self) -> Path:
        return self.state / "output"

    @property
    def inputs(self) -> Path:
        return self.state / "inputs"

    @property
    def pulls(self) -> Path:
        return self.state / "pulls"

    @property
    def session(self) -> Path:
        return self.state / "session"

    @property
    def engine_fault(self) -> Path:
        return self.state / "engine-fault"

    @property
    def spot_notice(self) -> Path:
        return self.state / "spot-notice"

    @property
    def crash_log(self) -> Path:
        return self.state / "last-crash"

    def output(self, attempt: str) -> Path:
        return self.outputs / f"{attempt}.log"

    def check_format(self) -> bool:
        """Whether the directory says its format. Refuses one that a later release wrote."""
        path = self.state / "version"
        found = path.read_bytes().strip() if path.exists() else b""
        if found.isdigit() and int(found) > FORMAT:
            raise Refusal(
                f"{self.state} has format {int(found)} and this release knows only {FORMAT}: "
                "upgrade dispatch, or destroy the instance"
            )
        return found.isdigit()

    def prepare(self) -> None:
        if not self.check_format():
            self.state.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(self.state / "version", b"%d\n" % FORMAT)
        for directory in (self.attempts, self.daemons, self.outputs):
            directory.mkdir(exist_ok=True)


def entries(directory: Path, name: re.Pattern[str]) -> list[Path]:
    """The directories in it that are ours. Whatever else has been put there is left alone."""
    found = directory.iterdir() if directory.is_dir() else ()
    return sorted(path for path in found if name.fullmatch(path.name) and path.is_dir())


def checked(name: str, pattern: re.Pattern[str]) -> str:
    if not pattern.fullmatch(name):
        raise Refusal(f"{name[:120]!r} cannot name a directory on the VM")
    return name
