"""What one attempt uses, measured by its supervisor while it runs."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from . import gpus
from .files import read_json, write_atomically
from .wire import Json, encode
from .workload import Workload

FILE = "use"  # in the attempt's directory, for the session and for any later supervisor
MIN_INTERVAL, MAX_INTERVAL = 0.05, 1.0  # between these, a tenth of the time that it has run
MAX_OVERHEAD = 0.005  # of one vCPU, for each of the two things that are read again and again
SAVE_INTERVAL = 2.0
SCRATCH_INTERVAL = 2.0
SCRATCH_SLICE = 1000  # files at a time, so that output is copied in between
GPU_INTERVAL = 5.0


class Meter:
    """`use` has the fields of a model.use.Use, each once it has been measured."""

    def __init__(self, workload: Workload, devices: Sequence[int], use: Json) -> None:
        self.use = use
        self._workload = workload
        self._devices = () if workload.vm.loopback else devices
        self._began = self._gpus_read_at = time.monotonic()
        self._ran_before = use.get("run_seconds", 0.0)  # under an earlier supervisor
        self._due = self._began + workload.first_reading_after
        self._save_due = self._scratch_due = self._gpus_due = self._began + MAX_INTERVAL
        self._walk: Iterator[int] | None = None
        self._walked = 0
        self._finished = False

    def update(self) -> float:
        """Measures what is due. Returns the time at which to call it again."""
        now = time.monotonic()
        if now >= self._due or self._workload.is_ending():
            cost = time.process_time()
            self._read_workload()
            cost = time.process_time() - cost
            interval = min(max((now - self._began) / 10, MIN_INTERVAL), MAX_INTERVAL)
            self._due = now + max(interval, cost / MAX_OVERHEAD)
        if now >= self._scratch_due:
            self._walk_scratch()
        if self._devices and now >= self._gpus_due:
            self._read_gpus()
        if now >= self._save_due:
            self._read_clock()
            self._save_due = now + SAVE_INTERVAL
            with suppress(OSError):
                write_atomically(self._workload.directory / FILE, encode(self.use))
        return self._due

    def finish(self) -> Json:
        """Once its processes have gone, and before its scratch is removed."""
        if not self._finished:
            self._finished = True
            self._read_clock()
            self._read_workload()
            self._raise("peak_scratch", sum(_sizes(self._workload.scratch)))
        return self.use

    def _read_clock(self) -> None:
        self._raise("run_seconds", round(self._ran_before + time.monotonic() - self._began, 3))

    def _read_workload(self) -> None:
        if reading := self._workload.measure():
            self._raise("peak_ram", reading.ram)
            self._raise("cpu_seconds", round(reading.cpu_seconds, 3))

    def _walk_scratch(self) -> None:
        began = time.process_time()
        self._walk = self._walk or _sizes(self._workload.scratch)
        size, pause = next(self._walk, None), 0.0
        if size is None:
            self._walk, self._walked, pause = None, 0, SCRATCH_INTERVAL
        else:
            self._walked += size
            self._raise("peak_scratch", self._walked)
        cost = time.process_time() - began
        self._scratch_due = time.monotonic() + max(pause, cost / MAX_OVERHEAD)

    def _read_gpus(self) -> None:
        readings = gpus.measure(self._workload.vm.gpu_stack, self._devices, self._workload.loop)
        now = time.monotonic()
        # A driver that hangs must not collect one stuck nvidia-smi after another.
        self._gpus_due = math.inf if readings is None else now + GPU_INTERVAL
        if readings:
            self._raise("peak_vram", max(vram for vram, _ in readings))
            busy = sum(load for _, load in readings) * (now - self._gpus_read_at)
            self._raise("gpu_seconds", round(self.use.get("gpu_seconds", 0) + busy, 3))
        self._gpus_read_at = now

    def _raise(self, name: str, value: float) -> None:
        self.use[name] = max(self.use.get(name, 0), value)


def load(directory: Path) -> Json:
    return read_json(directory / FILE)


def _sizes(root: Path) -> Iterator[int]:
    """The disk space of everything under it, a slice of the files at a time."""
    directories, size, count = [str(root)], 0, 0
    while directories:
        with suppress(OSError), os.scandir(directories.pop()) as entries:
            for entry in entries:
                with suppress(OSError):
                    size += entry.stat(follow_symlinks=False).st_blocks * 512
                    if entry.is_dir(follow_symlinks=False):
                        directories.append(entry.path)
                count += 1
                if count % SCRATCH_SLICE == 0:
                    yield size
                    size = 0
    yield size
