"""Finding, signalling and reaping processes, without being misled by a reused pid."""

from __future__ import annotations

import ctypes
import os
import resource
import signal
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .files import read

BOOT = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


class Identity(NamedTuple):
    """Names one process for good: a pid is never reused with the same start time in one boot."""

    boot: str
    pid: int
    start: int

    def alive(self) -> bool:
        return identify(self.pid) == self

    def signal(self, number: int) -> None:
        if self.alive():
            with suppress(ProcessLookupError, PermissionError):
                os.kill(self.pid, number)


def _look_up(pid: int) -> tuple[Identity, int] | None:
    """A live process, and its parent's pid."""
    fields = read(Path(f"/proc/{pid}/stat")).rpartition(b") ")[2].split()
    if not fields:
        return None
    state, parent, threads, start = fields[0], fields[1], fields[17], fields[19]
    # A process whose first thread has ended looks like a zombie while its others run.
    if state in b"ZX" and int(threads) <= 1:
        return None
    return Identity(BOOT, pid, int(start)), int(parent)


def identify(pid: int) -> Identity | None:
    found = _look_up(pid)
    return found[0] if found else None


def parent_of(pid: int) -> Identity | None:
    found = _look_up(pid)
    return identify(found[1]) if found else None


def in_cgroup(name: str, among: Iterable[int] | None = None) -> list[Identity]:
    """The processes whose control group has `name` in its path."""
    pids = all_pids() if among is None else among
    inside = (pid for pid in pids if name.encode() in read(Path(f"/proc/{pid}/cgroup")))
    return list(filter(None, map(identify, inside)))


def all_pids() -> list[int]:
    return [int(path.name) for path in Path("/proc").iterdir() if path.name.isdigit()]


def descendants(roots: Iterable[int]) -> set[Identity]:
    children = defaultdict(list)
    for identity, parent in filter(None, map(_look_up, all_pids())):
        children[parent].append(identity)
    found: set[Identity] = set()
    pending = list(roots)
    while pending:
        generation = children.pop(pending.pop(), [])
        found.update(generation)
        pending += [child.pid for child in generation]
    return found


class Unsupervised:
    """The processes that a killed supervisor left, known by a variable in their environment."""

    def __init__(self, variable: str, main: Identity | None) -> None:
        self._marker = os.fsencode(variable)
        self._known = {main} if main else set()
        self.find()

    def find(self) -> set[Identity]:
        marked = filter(None, map(identify, filter(self._is_marked, all_pids())))
        roots = {*marked, *filter(Identity.alive, self._known)}
        self._known = roots | descendants(root.pid for root in roots)
        return self._known

    def gone(self) -> bool:
        return not any(map(Identity.alive, self._known)) and not self.find()

    def _is_marked(self, pid: int) -> bool:
        return self._marker in read(Path(f"/proc/{pid}/environ")).split(b"\0")


def become_subreaper() -> int:
    """Makes us the parent of our orphaned descendants.

    Returns a descriptor that becomes readable when a child ends or another signal is caught.
    """
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return reader


def reap(on_end: Callable[[int, int, resource.struct_rusage], None]) -> bool:
    """Passes on each ended child's pid, status (-N after signal N) and use. True if some remain."""
    try:
        while (reaped := os.wait4(-1, os.WNOHANG))[0]:
            on_end(reaped[0], os.waitstatus_to_exitcode(reaped[1]), reaped[2])
    except ChildProcessError:
        return False
    return True
