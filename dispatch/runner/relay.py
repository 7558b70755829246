"""The process that copies a container's output from its engine, and notes how it ended.

It is apart from the supervisor so that a killed supervisor loses neither.
"""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from http.client import HTTPResponse
from pathlib import Path

from .engine_api import Engine, EngineDown, EngineError
from .files import append_line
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
    engine: Engine, attached: HTTPResponse, facts: Iterator[Json], pipe: int, notes: Path
) -> None:
    engine.block_on_reads()
    with suppress(EngineDown, EngineError):  # the notes then have no exit code
        with engine.reading():
            pieces = _pieces(attached)
            _write(pipe, _opening(pieces, notes))
            for piece in pieces:
                _write(pipe, piece)
        for fact in facts:
            _note(notes, fact)


def _pieces(attached: HTTPResponse) -> Iterator[bytes]:
    while len(header := attached.read(_FRAME_HEADER.size)) == _FRAME_HEADER.size:
        stream, size = _FRAME_HEADER.unpack(header)
        piece = attached.read(size)
        if stream not in (_STDOUT, _STDERR):
            raise EngineError(piece.decode(errors="replace"))
        yield piece


def _opening(pieces: Iterator[bytes], notes: Path) -> bytes:
    """The first of the output, unless that is the init's complaint, which is noted instead."""
    opening = next(pieces, b"")
    while opening.startswith(_INIT_PREFIXES) and b"\n" not in opening:
        if not (more := next(pieces, b"")):
            break
        opening += more
    if complaint := _NOT_EXECUTED.fullmatch(opening):
        reason = complaint[1].decode(errors="replace")
        _note(notes, {"not_executed": reason})
        return f"dispatch: its command cannot be run in its image: {reason}\n".encode()
    return opening


def _write(pipe: int, data: bytes) -> None:
    while data:
        data = data[os.write(pipe, data) :]


def _note(notes: Path, fact: Json) -> None:
    append_line(notes, encode(fact))
