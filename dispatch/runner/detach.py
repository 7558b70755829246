"""Processes that outlive the session, and the FIFOs that tie a supervisor to any later one.

The supervisor holds all three open. The session writes to `bell` when it has changed a file; the
supervisor writes to `pulse` when it has, and the end of `pulse` tells of its death, with no pid.
Output comes through `pipe`. Its writers hold it open for reading too, and so never get SIGPIPE: the
container of a killed supervisor lives on, and the next supervisor reads on from the same place.
"""

from __future__ import annotations

import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from .files import write_atomically
from .vm import Vm

PAUSE_AFTER_CRASH = 2.0


class Link(NamedTuple):
    bell: int
    pulse: int
    pipe: int


def open_fifo(path: Path, flags: int) -> int:
    with suppress(FileExistsError):
        os.mkfifo(path, 0o600)
    return os.open(path, flags)


def detach(work: Callable[[], object], crash_log: Path, keep: tuple[int, ...]) -> int:
    """Does `work` in a fork that has only the descriptors in `keep`. Returns its pid."""
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        signal.set_wakeup_fd(-1)
        _close_all_but(keep)
        work()
    except BaseException:
        with suppress(OSError):
            write_atomically(crash_log, traceback.format_exc().encode())
        time.sleep(PAUSE_AFTER_CRASH)  # or its replacements would spin
    finally:
        os._exit(0)


def _close_all_but(keep: tuple[int, ...]) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for standard in (0, 1, 2):
        os.dup2(null, standard)
    for descriptor in [int(path.name) for path in Path("/proc/self/fd").iterdir()]:
        if descriptor > 2 and descriptor not in keep:
            with suppress(OSError):
                os.close(descriptor)


@contextmanager
def opened_link(directory: Path) -> Iterator[Link]:
    """The session opens the FIFOs and passes them on, so a new supervisor never seems dead."""
    held: list[int] = []
    try:
        for name in Link._fields:
            held.append(open_fifo(directory / name, os.O_RDWR | os.O_NONBLOCK))
        yield Link(*held)
    finally:
        for descriptor in held:
            os.close(descriptor)


def start_supervisor(vm: Vm, directory: Path, work: Callable[[Link], object]) -> None:
    with opened_link(directory) as link:
        detach(lambda: work(link), vm.crash_log, link)


def ring(directory: Path) -> bool:
    """Has its supervisor look at its files again. False if it has no supervisor."""
    try:
        bell = os.open(directory / "bell", os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return False
    with suppress(BlockingIOError, BrokenPipeError):
        os.write(bell, b".")
    os.close(bell)
    return True


def drain(fifo: int) -> bool:
    """Empties it. False if nothing holds its other end."""
    try:
        while os.read(fifo, 4096):
            pass
    except BlockingIOError:
        return True
    return False
