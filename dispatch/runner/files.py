"""Reading and writing files so that a crash, a reboot or a full disk cannot corrupt them."""

from __future__ import annotations

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from .wire import Json, decode


def write_atomically(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        _write(draft, data, os.O_TRUNC)
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def append_line(path: Path, line: bytes) -> None:
    # The first newline keeps this line apart from one that a crash left unfinished.
    _write(path, b"\n" + line, os.O_APPEND)


def _write(path: Path, data: bytes, mode: int) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | mode, 0o600)
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    finally:
        os.close(descriptor)


def read(path: Path) -> bytes:
    """Empty if it cannot be read."""
    try:
        return path.read_bytes()
    except OSError:
        return b""


def read_json(path: Path) -> Json:
    """Merges a file of JSON lines, later over earlier. Skips corrupt lines, and a missing file."""
    merged: Json = {}
    for line in filter(None, read(path).splitlines()):
        with suppress(ValueError):
            merged.update(decode(line))
    return merged


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def flush(path: Path) -> None:
    with suppress(OSError), path.open("rb") as file:
        os.fsync(file.fileno())


def remove_tree(path: Path) -> None:
    """Removes what can be removed, read-only and very deep directories included."""
    with suppress(RecursionError):
        shutil.rmtree(path, ignore_errors=True)
    if path.is_dir() and not path.is_symlink():
        for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
            with suppress(OSError):
                subprocess.run([*command, path], stdin=subprocess.DEVNULL, capture_output=True)
