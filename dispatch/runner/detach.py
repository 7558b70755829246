"""Processes that outlive the session, and the four FIFOs that tie a supervisor to any session.

The supervisor holds all four open.

control: the session writes a byte when it has changed one of the supervisor's files.
status: the supervisor writes a byte when it has. End of file means that the supervisor has died.
output, errors: carry the container's two streams. Their writers hold them open for reading too, so
they never get SIGPIPE: a container outlives a killed supervisor, and the next one reads on.
"""

from __future__ import annotations

import fcntl
import os
import selectors
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from .files import write_atomically
from .vm import Vm

CRASH_BACKOFF = 2.0
CONTROL, STATUS, OUTPUT = "bell", "pulse", "pipe"  # their file names, in format 1
ERRORS = "errors"


class Fifos(NamedTuple):
    control: int
    status: int
    output: int
    errors: int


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
        time.sleep(CRASH_BACKOFF)  # or replacements that also crash would loop at full speed
    finally:
        os._exit(0)


def detach_once(lock_file: Path, work: Callable[[], object], crash_log: Path) -> None:
    """As `detach`, unless a process that was started with this lock still lives."""
    lock = os.open(lock_file, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return
    else:
        detach(work, crash_log, (lock,))
    finally:
        os.close(lock)


def _close_all_but(keep: tuple[int, ...]) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for standard in (0, 1, 2):
        os.dup2(null, standard)
    for descriptor in [int(path.name) for path in Path("/proc/self/fd").iterdir()]:
        if descriptor > 2 and descriptor not in keep:
            with suppress(OSError):
                os.close(descriptor)


@contextmanager
def opened_fifos(directory: Path) -> Iterator[Fifos]:
    """The session opens the FIFOs and passes them on, so a new supervisor never seems dead."""
    held: list[int] = []
    try:
        for name in (CONTROL, STATUS, OUTPUT, ERRORS):
            held.append(open_fifo(directory / name, os.O_RDWR | os.O_NONBLOCK))
        yield Fifos(*held)
    finally:
        for descriptor in held:
            os.close(descriptor)


def start_supervisor(vm: Vm, directory: Path, work: Callable[[Fifos], object]) -> None:
    with opened_fifos(directory) as fifos:
        detach(lambda: work(fifos), vm.crash_log, fifos)


def wake(directory: Path) -> bool:
    """Tells the directory's supervisor to read its files again. False if there is none."""
    try:
        control = os.open(directory / CONTROL, os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return False
    with suppress(BlockingIOError, BrokenPipeError):
        os.write(control, b".")
    os.close(control)
    return True


def drain(fifo: int) -> bool:
    """Empties the FIFO. False if it has no writer."""
    try:
        while os.read(fifo, 4096):
            pass
    except BlockingIOError:
        return True
    return False


class StatusFifos:
    """How the session learns that a supervisor has changed its files, or has died."""

    def __init__(self, selector: selectors.BaseSelector) -> None:
        self._selector = selector
        self._open: dict[Path, int] = {}

    def supervised(self, directory: Path, on_change: Callable[[], None]) -> bool:
        """Whether the directory has a supervisor. If so, a change or its death calls `on_change`.

        Read the directory's files after this call, or a change made in between would be missed.
        """
        if directory not in self._open:
            self._open[directory] = open_fifo(directory / STATUS, os.O_RDONLY | os.O_NONBLOCK)
            self._selector.register(self._open[directory], selectors.EVENT_READ, on_change)
        if drain(self._open[directory]):
            return True
        self.forget(directory)
        return False

    def forget(self, directory: Path) -> None:
        if directory in self._open:
            self._selector.unregister(self._open[directory])
            os.close(self._open.pop(directory))
