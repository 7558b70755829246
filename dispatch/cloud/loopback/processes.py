"""Finding and ending the processes of a VM, which are known by marks in their environment."""

import asyncio
import os
import signal
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ID_MARK = "DISPATCH_INSTANCE_ID"
ADDRESS_MARK = "DISPATCH_LOOPBACK_ADDRESS"
SCAN_PAUSE = 0.02
# A monitor exits after its container. Killed first, it leaves podman sure that the container runs.
MONITOR_GRACE = 5.0


class Process(NamedTuple):
    pid: int
    started: int  # tells it from a later holder of its pid


def marks(vm_id: str, address: str) -> dict[str, str]:
    return {ID_MARK: vm_id, ADDRESS_MARK: address}


class ProcessTable:
    """The live processes that we may inspect, at one moment."""

    def __init__(self) -> None:
        self.monitors: set[Process] = set()  # podman's, one for each container
        self._alive: set[Process] = set()
        self._marked: dict[str, list[Process]] = defaultdict(list)
        self._children: dict[int, list[Process]] = defaultdict(list)
        for entry in Path("/proc").iterdir():
            if entry.name.isdigit():
                with suppress(OSError, ValueError):  # it has gone, or is another user's
                    self._add(entry)

    def _add(self, entry: Path) -> None:
        head, _, tail = (entry / "stat").read_bytes().rpartition(b")")
        state, parent, _, session, *rest = tail.split()
        if state == b"Z":
            return
        process = Process(int(entry.name), started=int(rest[15]))
        self._alive.add(process)
        if head.endswith(b"(conmon"):
            self.monitors.add(process)
        self._children[int(parent)].append(process)
        self._children[int(session)].append(process)
        for variable in os.fsdecode((entry / "environ").read_bytes()).split("\0"):
            if variable.startswith((ID_MARK, ADDRESS_MARK)):
                self._marked[variable].append(process)

    def find(self, marks: dict[str, str], known: Iterable[Process] = ()) -> set[Process]:
        """Those with either mark or already `known`, and all that they started or lead."""
        pending = [process for process in known if process in self._alive]
        for name, value in marks.items():
            pending += self._marked.get(f"{name}={value}", [])
        found = set()
        while pending:
            if (process := pending.pop()) not in found:
                found.add(process)
                pending += self._children.get(process.pid, [])
        return found


class Reaper:
    """Ends VMs' processes. VMs that go together share each scan of the machine."""

    def __init__(self) -> None:
        self._next_scan: asyncio.Task[ProcessTable] | None = None

    async def end(self, marks: dict[str, str], grace: float) -> None:
        """Sends TERM, then KILL after `grace` seconds. Returns once none is left."""
        clock = asyncio.get_running_loop().time
        table = await self._scan()
        found = table.find(marks)
        # TERM is sent only once, so that the helpers that they start to clean up can finish.
        _send(signal.SIGTERM if grace else signal.SIGKILL, found - table.monitors)
        deadline = clock() + grace
        while True:
            table = await self._scan()
            # It takes two empty scans, because a process shows no environment during exec.
            earlier, found = found, table.find(marks, found)
            if not earlier and not found:
                return
            if clock() >= deadline + MONITOR_GRACE:
                _send(signal.SIGKILL, found)
            elif clock() >= deadline:
                _send(signal.SIGKILL, found - table.monitors)

    async def _scan(self) -> ProcessTable:
        self._next_scan = self._next_scan or asyncio.create_task(self._scan_soon())
        return await asyncio.shield(self._next_scan)

    async def _scan_soon(self) -> ProcessTable:
        await asyncio.sleep(SCAN_PAUSE)
        self._next_scan = None
        return await asyncio.to_thread(ProcessTable)


def _send(number: int, processes: set[Process]) -> None:
    for process in sorted(processes, key=lambda process: process.started):
        with suppress(ProcessLookupError, PermissionError):
            os.kill(process.pid, number)
