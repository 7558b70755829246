"""Why a VM should take no more work."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from . import gpus
from .docker import Docker
from .engine_api import EngineDown, EngineError, EngineTimeout
from .event_loop import Streak
from .files import read
from .vm import Vm

MIN_FREE_BYTES = 64 * 2**20
MIN_FREE_INODES = 256
_ENGINE_STORAGE = {"docker": Path("/var/lib/docker"), "podman": Path("/var/lib/containers")}


class Health:
    def __init__(self, vm: Vm, expected_gpus: int) -> None:
        self._vm = vm
        self._docker_was_up = False
        self._docker_down = Streak()
        self.gpu_fault = _gpu_fault(vm, expected_gpus)  # too slow to check at every probe

    def faults(self) -> str:
        found = [self.gpu_fault, _disk_fault(self._vm.state), self._engine_fault()]
        return "; ".join(filter(None, found))

    def _engine_fault(self) -> str:
        engine = self._vm.engine
        if engine == "process":
            return ""
        if not shutil.which(engine):
            return f"{engine} is not installed"
        return (
            read(self._vm.engine_fault).decode(errors="replace")
            or _disk_fault(_ENGINE_STORAGE[engine])
            or (self._docker_fault() if engine == "docker" else "")
        )

    def _docker_fault(self) -> str:
        """A restart is no fault, and neither is a daemon that is busy or still starting."""
        try:
            Docker(self._vm).ping()
        except EngineTimeout as error:
            fault, timeout = str(error), self._vm.engine_timeout
        except (EngineDown, EngineError) as error:
            fault, timeout = str(error), self._vm.engine_grace if self._docker_was_up else 0
        else:
            fault, timeout, self._docker_was_up = "", 0, True
        return fault if self._docker_down.lasts(bool(fault), timeout) else ""


def _gpu_fault(vm: Vm, expected: int) -> str:
    if vm.loopback or not expected:
        return ""
    found = gpus.count(vm.gpu_stack)
    return f"it has {found} working GPUs, and its type has {expected}" if found < expected else ""


def _disk_fault(path: Path) -> str:
    try:
        disk = os.statvfs(path)
    except OSError:
        return ""
    free = disk.f_bavail * disk.f_frsize
    if disk.f_flag & os.ST_RDONLY:
        return f"its disk has become read-only: {path}"
    if free < MIN_FREE_BYTES:
        return f"its disk is full: {free // 2**20}MiB free in {path}"
    if disk.f_files and disk.f_favail < MIN_FREE_INODES:
        return f"its disk is full: {disk.f_favail} inodes free in {path}"
    return ""
