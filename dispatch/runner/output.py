"""Where a supervisor puts what its container or daemon prints."""

from __future__ import annotations

import math
import os
import re
import struct
import time
from array import array
from bisect import bisect_left, bisect_right
from contextlib import suppress
from ctypes import CDLL, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import Protocol

from .files import read, size_of

HEAD = 16 * 2**20
TAIL = 2**20
LIVE_INTERVAL = 2.0
# The live tail may have grown by this many bytes times the square root of its age in seconds. So it
# never stops, and yet a container that floods for a month adds only 26 MB.
LIVE_GROWTH = 16 * 2**10
MIN_LIVE_PART = 2**10
SWITCHES = "switches"  # in the attempt's directory: the offsets at which the stream changes
DAEMON_LOG = 4 * 2**20
MAX_PIPE = 2**20

_OFFSET = struct.Struct("q")
_RUN = re.compile(b"\0+|\1+")
_SPLICE_F_NONBLOCK = 2
_splice = CDLL(None).splice  # os.splice needs Python 3.10
_splice.argtypes = [c_int, c_void_p, c_int, c_void_p, c_size_t, c_uint]


class Output(Protocol):
    def take(self, pipe: int, stderr: bool) -> None:
        """Moves all that is in the pipe. May raise BlockingIOError if it is empty."""

    def write(self, data: bytes) -> None: ...

    def catch_up(self) -> bool:
        """Writes what it has held back, if that is due. Returns whether it did."""


def mark(text: str) -> bytes:
    return f"\n[dispatch: {text}]\n".encode()


def _append(path: Path, data: bytes) -> int:
    """Returns how much was written. On a full disk the output is lost, rather than the work."""
    with suppress(OSError), path.open("ab", buffering=0) as file:
        return file.write(data)
    return 0


class CappedOutput:
    """Only ever grows, since it is read by offset. Our own notices count as standard error.

    Past the head, the end of what has been printed is added now and then, and once more at the end.
    """

    def __init__(self, path: Path, switches: Path) -> None:
        self.lost = 0  # bytes that the disk did not take
        self._path = path
        self._switches = switches
        self._on_stderr = bool(size_of(switches) // _OFFSET.size % 2)
        self._room = max(0, HEAD - size_of(path))
        self._tail = None if self._room else _Tail(lost_some=True)  # with an earlier supervisor
        self._unmarked = 0

    @property
    def was_cut(self) -> bool:
        return self._tail is not None and self._tail.has_gap

    def take(self, pipe: int, stderr: bool) -> None:
        if self._room and not self._unmarked:
            self._switch_to(stderr)
            self._room -= (moved := self._move(pipe))
            if moved and self._room:
                return
        self.write(os.read(pipe, MAX_PIPE), stderr)

    def _move(self, pipe: int) -> int:
        """In one system call, so that a supervisor that is killed has nothing in its hands."""
        with suppress(OSError):
            file = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o644)
            try:
                os.lseek(file, 0, os.SEEK_END)
                return max(0, int(_splice(pipe, None, file, None, self._room, _SPLICE_F_NONBLOCK)))
            finally:
                os.close(file)
        return 0

    def write(self, data: bytes, stderr: bool = True) -> None:
        head, rest = data[: self._room], data[self._room :]
        self._room -= len(head)
        self._store(head, stderr)
        if rest:
            self._tail = self._tail or _Tail(lost_some=False)
            self._tail.add(rest, stderr)

    def catch_up(self) -> bool:
        parts = self._tail.live_parts() if self._tail else []
        for part in parts:
            self._store(*part)
        return bool(parts)

    def finish(self) -> None:
        for part in self._tail.last_parts() if self._tail else []:
            self._store(*part)
        self._mark_loss()

    def _store(self, data: bytes, stderr: bool) -> None:
        if data:
            missing = len(data) - (self._append(data, stderr) if self._mark_loss() else 0)
            self._unmarked += missing
            self.lost += missing

    def _mark_loss(self) -> bool:
        """Whether every loss so far is marked. Until it is, nothing more may be written."""
        if self._unmarked:
            notice = mark(f"{self._unmarked} bytes lost here: the VM's disk did not take them")
            if self._append(notice, True) == len(notice):
                self._unmarked = 0
        return not self._unmarked

    def _append(self, data: bytes, stderr: bool) -> int:
        self._switch_to(stderr)
        return _append(self._path, data)

    def _switch_to(self, stderr: bool) -> None:
        """Before the bytes are written, so that no reader finds them without their stream."""
        if stderr != self._on_stderr and _append(self._switches, _OFFSET.pack(size_of(self._path))):
            self._on_stderr = stderr


class _Tail:
    """The last of what was printed past the head. A part is bytes, and whether of stderr."""

    def __init__(self, lost_some: bool) -> None:
        self.has_gap = self._lost_some = lost_some
        self._data = bytearray()
        self._streams = bytearray()  # 1 for each byte of standard error
        self._unshown = 0
        self._since_gap = 0  # bytes shown
        self._shown = 0
        self._began = self._shown_at = time.monotonic()

    def add(self, data: bytes, stderr: bool) -> None:
        self._data += data
        self._streams += bytes([stderr]) * len(data)
        self._unshown += len(data)
        del self._data[:-TAIL], self._streams[:-TAIL]

    def live_parts(self) -> list[tuple[bytes, bool]]:
        now = time.monotonic()
        if not self._unshown or now < self._shown_at + LIVE_INTERVAL:
            return []
        allowed = int(TAIL + LIVE_GROWTH * math.sqrt(now - self._began)) - self._shown
        if allowed < min(self._unshown, MIN_LIVE_PART):
            return []
        self._shown_at = now
        return self._parts(min(self._unshown, allowed, TAIL))

    def last_parts(self) -> list[tuple[bytes, bool]]:
        """The last TAIL bytes are kept whole, even if some of them must be shown again."""
        if self._since_gap + self._unshown >= len(self._data):
            return self._parts(min(self._unshown, TAIL))
        self._unshown = len(self._data)
        notice = mark(f"the last {len(self._data)} bytes follow again, with nothing left out")
        return [(notice, True), *self._parts(len(self._data))]

    def _parts(self, size: int) -> list[tuple[bytes, bool]]:
        parts = []
        if self._lost_some or self._unshown > size:
            amount = "an unknown amount" if self._lost_some else f"{self._unshown - size} bytes"
            parts.append((mark(f"{amount} left out"), True))
            self.has_gap, self._lost_some, self._since_gap = True, False, 0
        self._unshown = 0
        self._since_gap += size
        self._shown += size + sum(len(notice) for notice, _ in parts)
        for run in _RUN.finditer(self._streams, len(self._data) - size):
            parts.append((bytes(self._data[run.start() : run.end()]), run[0][0] == 1))
        return parts


def read_switches(path: Path, start: int, end: int) -> list[int]:
    """Those of a model.printed.Printed, for that part of an attempt's output."""
    offsets = array("q")
    stored = read(path)
    offsets.frombytes(stored[: len(stored) - len(stored) % _OFFSET.size])
    first = bisect_right(offsets, start)
    return [0] * (first % 2) + [it - start for it in offsets[first : bisect_left(offsets, end)]]


class RotatingOutput:
    def __init__(self, path: Path) -> None:
        self._path = path

    def take(self, pipe: int, stderr: bool) -> None:
        self.write(os.read(pipe, MAX_PIPE))

    def catch_up(self) -> bool:
        return False

    def write(self, data: bytes) -> None:
        if size_of(self._path) >= DAEMON_LOG:
            with suppress(OSError):
                self._path.replace(self._path.with_suffix(".old"))
        _append(self._path, data)
