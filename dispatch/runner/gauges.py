"""Reading from the kernel how much RAM and CPU time one workload has used."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from .files import read
from .processes import Identity

CGROUPS = Path("/sys/fs/cgroup")
_PAGE = os.sysconf("SC_PAGE_SIZE")
_TICKS = os.sysconf("SC_CLK_TCK")


class Reading(NamedTuple):
    ram: int
    cpu_seconds: float


class Cgroup:
    """A container's control group, of version 1 or 2. It is removed soon after its last process."""

    def __init__(self, membership: bytes) -> None:
        """`membership` is the text of /proc/PID/cgroup."""
        self._directories: dict[str, Path] = {}  # by controller; "" is version 2
        for line in os.fsdecode(membership).splitlines():
            _, controllers, path = line.split(":", 2)
            for controller in controllers.split(","):
                self._directories[controller] = CGROUPS / controller / path.lstrip("/")
        self._is_v1 = "memory" in self._directories
        self._high_water = self._cache = 0

    def read(self) -> Reading | None:
        """The most RAM that it has needed since the last call. None once it has been removed."""
        try:
            return Reading(self._ram(), self._cpu_seconds())
        except (KeyError, ValueError):
            return None

    def _ram(self) -> int:
        if self._is_v1:
            table = self._table("memory", "memory.stat")
            own, shared, mapped = (
                table[b"total_" + it] for it in (b"rss", b"shmem", b"mapped_file")
            )
            current = int(self._text("memory", "memory.usage_in_bytes"))
            high_water = int(self._text("memory", "memory.max_usage_in_bytes"))
        else:
            table = self._table("", "memory.stat")
            own, shared, mapped = table[b"anon"], table[b"shmem"], table[b"file_mapped"]
            current = int(self._text("", "memory.current"))
            high_water = int(self._text("", "memory.peak") or 0)  # since Linux 5.19
        # Files that it has mapped count: the kernel could drop them, but it would then thrash.
        needed = own + max(shared, mapped)
        cache = max(current - needed, 0)
        if high_water > self._high_water:
            # The kernel's mark catches a peak between two readings, but includes the cache.
            needed = max(needed, high_water - max(cache, self._cache))
        self._high_water, self._cache = high_water, cache
        return needed

    def _cpu_seconds(self) -> float:
        if self._is_v1:
            return int(self._text("cpuacct", "cpuacct.usage")) / 1e9
        return self._table("", "cpu.stat")[b"usage_usec"] / 1e6

    def _text(self, controller: str, name: str) -> bytes:
        return read(self._directories[controller] / name)

    def _table(self, controller: str, name: str) -> dict[bytes, int]:
        lines = map(bytes.split, self._text(controller, name).splitlines())
        return {key: int(value) for key, value in lines}


def read_processes(processes: Iterable[Identity]) -> Reading:
    """Their CPU time includes that of the children that they have reaped."""
    own = shared = ticks = 0
    for process in processes:
        pages = read(Path(f"/proc/{process.pid}/statm")).split()
        times = read(Path(f"/proc/{process.pid}/stat")).rpartition(b") ")[2].split()[11:15]
        if pages:
            own += int(pages[1]) - int(pages[2])
            shared = max(shared, int(pages[2]))  # the same libraries, in most of them
        ticks += sum(map(int, times))
    return Reading((own + shared) * _PAGE, ticks / _TICKS)
