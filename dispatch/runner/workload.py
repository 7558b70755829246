"""One run of a container or daemon, under any engine.

A `spec` is what RunnerHost sent: command, image, environment, mounts, claim, limits and timeouts.
"""

from __future__ import annotations

import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from .event_loop import Child, EventLoop, Result
from .files import remove_tree
from .gauges import Reading
from .processes import Identity, Unsupervised, identify
from .record import Ending
from .vm import Vm
from .wire import Json

MARKER = "DISPATCH_SCRATCH"
STATUS_LOST = Ending("vm_lost", None, "its supervisor was killed, so how it ended is not known")
GOING_DOWN = Ending("vm_lost", None, "the VM was shut down")
TOO_LONG = Ending("unsatisfiable", None, "its command or environment is longer than Linux allows")
NOT_TEXT = Ending("unsatisfiable", None, "its command or environment is not text that Linux takes")


class NotStarted(Exception):
    def __init__(self, cause: str, detail: str, exit_code: int | None = None) -> None:
        super().__init__(detail)
        self.ending = Ending(cause, exit_code, detail)

    @classmethod
    def of(cls, ending: Ending) -> NotStarted:
        return cls(ending.cause, ending.detail, ending.exit_code)


class Workload(ABC):
    first_reading_after = 0.0  # seconds from its start

    def __init__(self, vm: Vm, directory: Path, loop: EventLoop) -> None:
        self.vm = vm
        self.directory = directory
        self.scratch = directory / "scratch"
        self.loop = loop
        self.image_digest = ""
        self.child: Child | None = None
        self.unsupervised: Unsupervised | None = None

    @abstractmethod
    def prepare(self, spec: Json, unwanted: Callable[[], bool]) -> None:
        """Does what may take long, and runs nothing of the user's. Raises NotStarted."""

    @abstractmethod
    def start(self, spec: Json) -> None:
        """Returns once the command has begun. Raises NotStarted."""

    @abstractmethod
    def check(self, command: Sequence[str], give_up: Callable[[], bool]) -> Result:
        """Runs a command beside the running one."""

    @abstractmethod
    def finished(self) -> bool:
        """Whether the command has ended. What it started may still live."""

    @abstractmethod
    def gone(self) -> bool:
        """Whether all of its processes have."""

    @abstractmethod
    def signal(self, number: int) -> None: ...

    @abstractmethod
    def ending(self) -> Ending: ...

    def reset(self) -> None:
        """Lets another command start in the same scratch, once this one has gone."""
        self.child = None

    @abstractmethod
    def measure(self) -> Reading | None:
        """The RAM that it needs, and its CPU time so far. None if that cannot be told just now."""

    def is_ending(self) -> bool:
        """Whether this may be the last chance to `measure` it."""
        return False

    def remove(self) -> None:
        remove_tree(self.scratch)

    def adopt(self, main: Identity | None) -> None:
        """Takes over whatever an earlier supervisor started."""
        self.unsupervised = Unsupervised(f"{MARKER}={self.scratch}", main)

    @property
    def main(self) -> Identity | None:
        return identify(self.child.pid) if self.child else None

    def own_variables(self, gpus: Sequence[int]) -> dict[str, str]:
        """Those that users cannot override."""
        visible = ",".join(map(str, gpus))
        amd = self.vm.gpu_stack == "rocm"
        variables = {
            "DISPATCH_INSTANCE_ID": self.vm.instance_id,
            "CUDA_VISIBLE_DEVICES": "" if amd else visible,
            "AMD_VISIBLE_DEVICES": visible if amd else "",
        }
        if amd:
            variables["ROCR_VISIBLE_DEVICES"] = visible
        if self.vm.address:
            variables["DISPATCH_INSTANCE_ADDRESS"] = self.vm.address
        return variables


def ending_of(status: int) -> Ending:
    if status >= 0:
        return Ending("exit", status)
    name = f"signal {-status}"
    with suppress(ValueError):
        name = signal.Signals(-status).name
    return Ending("signal", 128 - status, f"killed by {name}")
