"""The process that copies a container's output from its engine, and notes how it ended.

It is apart from the supervisor so that a killed supervisor loses neither.
"""

from __future__ import annotations

import os
import re
import struct
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import closing, suppress
from http.client import HTTPResponse
from pathlib import Path

from .engine_api import Engine, EngineDown, EngineError
from .files import append_line
from .output import HEAD, MAX_PIPE, TAIL
from .redirects import Redirects
from .wire import Json, encode

_FRAME_HEADER = struct.Struct(">BxxxI")  # which stream, and how many bytes follow
_STDOUT, _STDERR = 1, 2
# What the engines' inits print when they cannot run the command.
_INIT_PREFIXES = (b"[FATAL tini (", b"ERROR (catatonit:")
_NOT_EXECUTED = re.compile(
    rb"(?:\[FATAL tini \(\d+\)\] exec .* failed|ERROR \(catatonit:\d+\): failed to exec pid1)"
    rb": (.*)\n"
)


def relay(
    engine: Engine,
    attached: HTTPResponse,
    facts: Iterator[Json],
    pipes: tuple[int, int],
    notes: Path,
    redirects: Redirects,
) -> None:
    engine.block_on_reads()
    redirects.feed()
    # After a failure, the notes have no exit code.
    with closing(_BufferedPipes(pipes)) as output, suppress(EngineDown, EngineError):
        with engine.reading():
            pieces = _pieces(attached, redirects)
            output.write(*_opening(pieces, notes))
            for piece in pieces:
                output.write(*piece)
        if redirects.failure:
            _note(notes, {"redirect_failed": redirects.failure})
        for fact in facts:
            _note(notes, fact)


def _pieces(attached: HTTPResponse, redirects: Redirects) -> Iterator[tuple[int, bytes]]:
    while len(header := attached.read(_FRAME_HEADER.size)) == _FRAME_HEADER.size:
        stream, size = _FRAME_HEADER.unpack(header)
        piece = attached.read(size)
        if stream not in (_STDOUT, _STDERR):
            raise EngineError(piece.decode(errors="replace"))
        redirects.copy(stream, piece)
        yield stream, piece


def _opening(pieces: Iterator[tuple[int, bytes]], notes: Path) -> tuple[int, bytes]:
    """The first of the output, unless that is the init's complaint, which is noted instead."""
    stream, opening = next(pieces, (_STDOUT, b""))
    while opening.startswith(_INIT_PREFIXES) and b"\n" not in opening:
        if not (more := next(pieces, (stream, b""))[1]):
            break
        opening += more
    if complaint := _NOT_EXECUTED.fullmatch(opening):
        reason = complaint[1].decode(errors="replace")
        _note(notes, {"not_executed": reason})
        return _STDERR, f"dispatch: its command cannot be run in its image: {reason}\n".encode()
    return stream, opening


def _note(notes: Path, fact: Json) -> None:
    with suppress(OSError):  # a crash here would lose the output that is still buffered
        append_line(notes, encode(fact))


class _BufferedPipes:
    """Lets the relay go on reading while the supervisor or the disk is stalled.

    Two seconds after a container's end, Docker silently drops output that has not been read. The
    buffer is as large as the output that is kept, so a longer one is marked as cut in any case.
    """

    def __init__(self, pipes: tuple[int, int]) -> None:
        self._pipes = dict(zip((_STDOUT, _STDERR), pipes))
        self._pending: deque[tuple[int, bytearray]] = deque()
        self._size = 0
        self._closed = False
        self._changed = threading.Condition()
        self._writer = threading.Thread(target=self._drain)
        self._writer.start()

    def write(self, stream: int, data: bytes) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._size < HEAD + TAIL)
            last_stream, last = self._pending[-1] if self._pending else (0, bytearray())
            if last_stream == stream and len(last) < MAX_PIPE:
                last += data
            else:
                self._pending.append((stream, bytearray(data)))
            self._size += len(data)
            self._changed.notify()

    def close(self) -> None:
        """Returns once everything is in the pipes."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._writer.join()

    def _drain(self) -> None:
        while taken := self._take():
            stream, data = taken
            while data:
                data = data[os.write(self._pipes[stream], data) :]

    def _take(self) -> tuple[int, bytearray] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._pending or self._closed)
            if not self._pending:
                return None
            self._size -= len(self._pending[0][1])
            self._changed.notify()
            return self._pending.popleft()
