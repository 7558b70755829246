"""The session's side of containers: accepting, describing, stopping and collecting attempts."""

from __future__ import annotations

import base64
import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from . import meter, record, staging
from .daemon_files import describe_all
from .detach import ERRORS, OUTPUT, StatusFifos, open_fifo, start_supervisor, wake
from .files import append_line, read, remove_tree, size_of
from .output import SWITCHES, read_switches
from .processes import BOOT, Identity
from .record import Ending, Record
from .supervisor import supervise
from .supervisor_pool import SupervisorPool
from .vm import ATTEMPT_NAME, Vm, entries
from .wire import OUTPUT_PIECE, Json, Refusal

# A log daemon scans for new files only now and then, and would miss those of short containers.
OUTPUT_RETENTION = 120.0
USE_INTERVAL = 1.0  # probes may come far more often, and should not each read every file
GENERATION = 10_000  # tombstones in one file


def describe(name: str, known: Record, output_size: int, use_so_far: Json | None = None) -> Json:
    """The fields of a model.host.Process."""
    uuid, _, number = name.rpartition(".")
    if known.exited:
        phase, seconds = "exited", known.seconds
    else:
        phase = "starting" if known.started is None else "running"
        if known.cancelled or known.stopping is not None:
            phase = "stopping"
        seconds = time.monotonic() - known.accepted if known.boot == BOOT else 0.0
    return {
        "attempt": [uuid, int(number)],
        "phase": phase,
        "claim": known.claim,
        "started": known.started is not None,
        "seconds": seconds,
        "output_size": output_size,
        "ending": Ending(*known.ending)._asdict() if known.exited and known.ending else None,
        "stuck": known.stuck and not known.exited,
        **{key: getattr(known, key) for key in ("health", "health_detail") if known.health_check},
        "image_digest": known.image_digest,
        "transfer": known.transfer or {},
        "executors": [run for run in known.executors if "exit_code" in run],
        "use": known.use or use_so_far or {},
    }


class Tombstones:
    """Attempts that must not start any more. Old ones are dropped by count, not by any clock."""

    def __init__(self, state: Path) -> None:
        self._path = state / "tombstones"
        self._old_path = state / "tombstones.old"
        self._names = set(read(self._path).split())
        self._old_names = set(read(self._old_path).split())

    def __contains__(self, name: str) -> bool:
        return name.encode() in self._names or name.encode() in self._old_names

    def add(self, name: str) -> None:
        if name in self:
            return
        # A full disk must not prevent the collection that frees it.
        with suppress(OSError):
            if len(self._names) >= GENERATION:
                self._old_names, self._names = self._names, set()
                self._path.replace(self._old_path)
            append_line(self._path, name.encode())
        self._names.add(name.encode())


class Attempts:
    def __init__(
        self,
        vm: Vm,
        status_fifos: StatusFifos,
        supervisors: SupervisorPool,
        announce: Callable[[], None],
    ) -> None:
        self._vm = vm
        self._status_fifos = status_fifos
        self._supervisors = supervisors
        self._announce = announce
        self._tombstones = Tombstones(vm.state)
        self._known: dict[str, tuple[Record, int]] = {}
        self._unwatched: set[str] = set()
        self._orphans: dict[int, str] = {}  # first processes whose supervisors have died, by pid
        self._pipes: dict[Path, int] = {}
        self._use: dict[str, Json] = {}  # so far, of those that run
        self._use_due = 0.0
        for directory in entries(vm.attempts, ATTEMPT_NAME):
            if directory.name in self._tombstones:  # its collection was cut short
                remove_tree(directory)
            else:
                self._refresh(directory.name)
        collected = [path for path in vm.outputs.glob("*.log") if path.stem not in self._known]
        self._expiring = deque((time.monotonic() + OUTPUT_RETENTION, path) for path in collected)

    def describe(self) -> list[Json]:
        for name in list(self._unwatched):
            self._refresh(name)
        while self._expiring and self._expiring[0][0] <= time.monotonic():
            self._expiring.popleft()[1].unlink(missing_ok=True)
        if time.monotonic() >= self._use_due:
            self._use_due = time.monotonic() + USE_INTERVAL
            running = (name for name, (known, _) in self._known.items() if not known.exited)
            self._use = {name: meter.load(self._vm.attempts / name) for name in running}
        return [describe(name, *known, self._use.get(name)) for name, known in self._known.items()]

    def start(self, name: str, spec: Json) -> None:
        known = self._known.get(name)
        if name in self._tombstones or (known and known[0].cancelled):
            raise Refusal(f"attempt {name} was stopped or collected before")
        if known:
            return
        self._check_conflicts(name, spec["claim"])
        directory = self._vm.attempts / name
        facts = {key: spec[key] for key in ("claim", "engine", "time_limit", "stop_timeout")}
        if spec.get("health_check"):
            facts["health_check"] = spec["health_check"]
        try:
            directory.mkdir()
            record.add(directory, boot=BOOT, accepted=time.monotonic(), **facts)
            self._supervisors.assign(name, spec)
        except OSError:
            remove_tree(directory)
            raise
        self._refresh(name)

    def _check_conflicts(self, name: str, claim: Json) -> None:
        uuid = name.rpartition(".")[0]
        holders = {
            other: known.claim for other, (known, _) in self._known.items() if not known.exited
        }
        for other in holders:
            if other.rpartition(".")[0] == uuid:
                raise Refusal(f"attempt {other} of the same container has not ended")
        if claim["ports"]:
            holders.update({f"daemon {it['name']}": it["claim"] for it in describe_all(self._vm)})
        if wanted := _exclusive(claim):
            for holder, held in holders.items():
                if held and (shared := wanted & _exclusive(held)):
                    raise Refusal(f"{holder} holds {', '.join(sorted(shared))}")

    def stop(self, name: str) -> None:
        if name not in self._known:
            self._tombstones.add(name)
            return
        known, _ = self._known[name]
        if not known.exited and not known.cancelled:
            record.add(self._vm.attempts / name, cancelled=True)
        wake(self._vm.attempts / name)
        self._refresh(name)

    def output(self, name: str, offset: int) -> Json:
        data = self._piece(name, self._vm.output(name), offset)
        switches = read_switches(self._vm.attempts / name / SWITCHES, offset, offset + len(data))
        return {"data": base64.b64encode(data).decode(), "switches": switches}

    def parcel(self, name: str, offset: int) -> bytes:
        return self._piece(name, self._vm.attempts / name / staging.PARCEL, offset)

    def _piece(self, name: str, path: Path, offset: int) -> bytes:
        if name not in self._known:
            return b""
        try:
            with path.open("rb") as file:
                file.seek(offset)
                return file.read(OUTPUT_PIECE)
        except FileNotFoundError:
            return b""

    def collect(self, name: str) -> None:
        if name in self._known and not self._known[name][0].exited:
            raise Refusal(f"attempt {name} has not exited")
        self._tombstones.add(name)
        if self._known.pop(name, None) is None:
            return
        remove_tree(self._vm.attempts / name)
        if any(self._vm.daemons.iterdir()):
            self._expiring.append((time.monotonic() + OUTPUT_RETENTION, self._vm.output(name)))
        else:
            self._vm.output(name).unlink(missing_ok=True)

    def note_end(self, pid: int, status: int) -> None:
        """A container whose supervisor died became our child, so only we can know how it ended."""
        if name := self._orphans.pop(pid, None):
            with suppress(OSError):
                record.add(self._vm.attempts / name, status=status)
            wake(self._vm.attempts / name)

    def _refresh(self, name: str) -> None:
        directory = self._vm.attempts / name
        pipes = directory / OUTPUT, directory / ERRORS
        try:
            known = self._load_supervised(directory)
            for pipe in pipes:
                if pipe not in self._pipes and not known.exited:
                    # Held but never read: a FIFO loses unread output when its last holder dies.
                    self._pipes[pipe] = open_fifo(pipe, os.O_RDONLY | os.O_NONBLOCK)
            self._unwatched.discard(name)
        except OSError:  # out of processes or inodes, perhaps; each probe tries again
            known = record.load(directory)
            self._unwatched.add(name)
        if known.exited:
            self._status_fifos.forget(directory)
            for pipe in filter(self._pipes.__contains__, pipes):
                os.close(self._pipes.pop(pipe))
            self._orphans = {pid: other for pid, other in self._orphans.items() if other != name}
            self._unwatched.discard(name)
        seen = (known, size_of(self._vm.output(name)))
        if self._known.get(name) != seen:
            self._known[name] = seen
            self._announce()

    def _load_supervised(self, directory: Path) -> Record:
        on_change = partial(self._refresh, directory.name)
        while True:
            supervised = self._status_fifos.supervised(directory, on_change)
            known = record.load(directory)
            if supervised or known.exited:
                return known
            if known.main and known.boot == BOOT:
                self._orphans[Identity(*known.main).pid] = directory.name
            start_supervisor(self._vm, directory, partial(supervise, self._vm, directory, None))


def _exclusive(claim: Json) -> set[str]:
    ports = {f"port {number}/{protocol}" for number, protocol in claim["ports"]}
    return ports | {f"GPU {device}" for device in claim["gpus"]}
