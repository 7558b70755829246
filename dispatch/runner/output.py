"""Where a supervisor puts what its container or daemon prints."""

from __future__ import annotations

import os
from contextlib import suppress
from ctypes import CDLL, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import Protocol

from .files import size_of

HEAD = 16 * 2**20
TAIL = 2**20
DAEMON_LOG = 4 * 2**20
MAX_PIPE = 2**20

_SPLICE_F_NONBLOCK = 2
_splice = CDLL(None).splice  # os.splice needs Python 3.10
_splice.argtypes = [c_int, c_void_p, c_int, c_void_p, c_size_t, c_uint]


class Output(Protocol):
    def take(self, pipe: int) -> None:
        """Moves all that is in the pipe. May raise BlockingIOError if it is empty."""

    def write(self, data: bytes) -> None: ...


def mark(text: str) -> bytes:
    return f"\n[dispatch: {text}]\n".encode()


def _append(path: Path, data: bytes) -> int:
    """Returns how much was written. On a full disk the output is lost, rather than the work."""
    with suppress(OSError), path.open("ab", buffering=0) as file:
        return file.write(data)
    return 0


class CappedOutput:
    """Only ever grows, since it is read by offset. The tail is added when the container ends."""

    def __init__(self, path: Path) -> None:
        self.lost = 0  # bytes that the disk did not take
        self._path = path
        self._room = max(0, HEAD - size_of(path))
        self._tail_was_lost = not self._room  # with the supervisor that held it
        self._unmarked = 0
        self._tail = bytearray()
        self._beyond_head = 0

    def take(self, pipe: int) -> None:
        if self._room and not self._unmarked:
            self._room -= (moved := self._move(pipe))
            if moved and self._room:
                return
        self.write(os.read(pipe, MAX_PIPE))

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

    def write(self, data: bytes) -> None:
        head, rest = data[: self._room], data[self._room :]
        self._room -= len(head)
        if rest and not self._beyond_head:
            head += mark("output is cut here; its end follows when the container ends")
        if head:
            self._store(head)
        self._beyond_head += len(rest)
        self._tail += rest
        del self._tail[:-TAIL]

    def finish(self) -> None:
        if self._tail_was_lost:
            self._store(b"[dispatch: an unknown amount left out]\n" + self._tail)
        elif self._beyond_head:
            left_out = self._beyond_head - len(self._tail)
            self._store(b"[dispatch: %d bytes left out]\n" % left_out + self._tail)
        self._mark_loss()

    def _store(self, data: bytes) -> None:
        missing = len(data) - (_append(self._path, data) if self._mark_loss() else 0)
        self._unmarked += missing
        self.lost += missing

    def _mark_loss(self) -> bool:
        """Whether every loss so far is marked. Until it is, nothing more may be written."""
        if self._unmarked:
            notice = mark(f"{self._unmarked} bytes lost here: the VM's disk did not take them")
            if _append(self._path, notice) == len(notice):
                self._unmarked = 0
        return not self._unmarked


class RotatingOutput:
    def __init__(self, path: Path) -> None:
        self._path = path

    def take(self, pipe: int) -> None:
        self.write(os.read(pipe, MAX_PIPE))

    def write(self, data: bytes) -> None:
        if size_of(self._path) >= DAEMON_LOG:
            with suppress(OSError):
                self._path.replace(self._path.with_suffix(".old"))
        _append(self._path, data)
