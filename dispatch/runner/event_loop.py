"""A supervisor's event loop. Every wait goes through it, so output is copied all the time."""

from __future__ import annotations

import errno
import os
import resource
import select
import shutil
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .detach import ERRORS, OUTPUT, Fifos, detach, drain
from .gauges import Reading
from .output import Output, mark
from .processes import Identity, become_subreaper, descendants, reap

MAX_WAIT = 1.0
# Each notice of new output costs the service a probe and a commit. So a container that prints all
# the time has a few prompt ones, and after those one in each SLOW_NOTICES.
OUTPUT_NOTIFY_INTERVAL = 0.2
SLOW_NOTICES = 2.0
PROMPT_NOTICES = 5


class Child:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.status: int | None = None  # -N after signal N
        self.is_helper = False

    def kill(self) -> None:
        if self.status is None:  # its pid cannot be reused before we reap it
            for process in descendants([self.pid]):
                process.signal(signal.SIGKILL)
            os.kill(self.pid, signal.SIGKILL)


class Result(NamedTuple):
    status: int | None  # None if we killed it for taking too long
    text: str


class EventLoop:
    def __init__(self, directory: Path, fifos: Fifos, sink: Output) -> None:
        self.terminated = False  # the VM is going down
        self.woken = False  # the session has changed one of our files
        self.childless = True
        self.reaped = Reading(0, 0.0)  # the largest child's RAM and all their time, helpers aside
        self._directory = directory
        self._fifos = fifos
        self._sink = sink
        self._children: dict[int, Child] = {}
        self._pidfds: set[int] = set()
        self._unseen_events = False
        self._has_new_output = False
        self._notified_at = time.monotonic()
        self._notices_paid_at = 0.0
        self.output, self.errors = fifos.output, fifos.errors
        os.set_blocking(self.output, True)
        os.set_blocking(self.errors, True)
        self._readers = [
            os.open(directory / it, os.O_RDONLY | os.O_NONBLOCK) for it in (OUTPUT, ERRORS)
        ]
        # Unlike poll, epoll tells which of the two was written to first.
        self._arrivals = select.epoll()
        for reader in self._readers:
            self._arrivals.register(reader, select.EPOLLIN | select.EPOLLET)
        self._signals = become_subreaper()
        signal.signal(signal.SIGTERM, self._on_term)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        self._poll = select.poll()
        for descriptor in (*self._readers, self._signals, fifos.control):
            self._poll.register(descriptor, select.POLLIN)

    def close(self) -> None:
        """Closes the FIFOs, which tells the session that this supervisor has finished."""
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._arrivals.close()
        for descriptor in (signal.set_wakeup_fd(-1), self._signals, *self._readers, *self._fifos):
            os.close(descriptor)
        for descriptor in self._pidfds:
            os.close(descriptor)

    def _on_term(self, *_: object) -> None:
        self.terminated = True

    def _on_end(self, pid: int, status: int, use: resource.struct_rusage) -> None:
        if child := self._children.pop(pid, None):
            child.status = status
        if not (child and child.is_helper):
            ram, seconds = self.reaped
            self.reaped = Reading(
                max(ram, use.ru_maxrss * 1024), seconds + use.ru_utime + use.ru_stime
            )

    def notify(self) -> None:
        """Tells the session, if there is one, to read our files again."""
        self._has_new_output, self._notified_at = False, time.monotonic()
        with suppress(BlockingIOError):
            os.write(self._fifos.status, b".")

    def wait(self, timeout: float = MAX_WAIT) -> None:
        """Returns when something may have happened."""
        self._wait(0 if self._unseen_events else timeout)
        self._unseen_events = False

    def wait_for(self, descriptor: int, timeout: float) -> bool:
        """Waits until it can be read, or something else happens. Returns whether it can."""
        self._poll.register(descriptor, select.POLLIN)
        try:
            ready = self._wait(timeout)
        finally:
            self._poll.unregister(descriptor)
        self._unseen_events |= bool(ready - {descriptor})
        return descriptor in ready

    def wake_at_end_of(self, process: Identity | None) -> None:
        """For a process that is not our child."""
        with suppress(OSError):  # before Linux 5.3, its end is noticed within MAX_WAIT
            if process and process.alive():
                self._pidfds.add(pidfd := os.pidfd_open(process.pid))
                self._poll.register(pidfd, select.POLLIN)

    def _wait(self, timeout: float) -> set[int]:
        timeout = min(timeout, MAX_WAIT)
        if self._has_new_output:
            timeout = min(timeout, self._next_notice() - time.monotonic())
        ready = {descriptor for descriptor, _ in self._poll.poll(max(0, timeout) * 1000)}
        for pidfd in self._pidfds & ready:
            self._pidfds.remove(pidfd)
            self._poll.unregister(pidfd)
            os.close(pidfd)
        if self._fifos.control in ready:
            drain(self._fifos.control)
            self.woken = True
        if self._signals in ready:
            drain(self._signals)
            self.childless = not reap(self._on_end)
        if not ready.isdisjoint(self._readers):
            self.copy_output()
        self._has_new_output |= self._sink.catch_up()
        if self._has_new_output and (now := time.monotonic()) >= self._next_notice():
            self._notices_paid_at = max(self._notices_paid_at, now) + SLOW_NOTICES
            self.notify()
        return ready

    def _next_notice(self) -> float:
        affordable = self._notices_paid_at - (PROMPT_NOTICES - 1) * SLOW_NOTICES
        return max(self._notified_at + OUTPUT_NOTIFY_INTERVAL, affordable)

    def pause(self, seconds: float, until: Callable[[], bool] = lambda: False) -> None:
        deadline = time.monotonic() + seconds
        while not until() and (left := deadline - time.monotonic()) > 0:
            self.wait(left)

    def copy_output(self) -> None:
        first = [reader for reader, _ in self._arrivals.poll(0)]
        waiting = [reader for reader, _ in self._poll.poll(0) if reader in self._readers]
        for reader in dict.fromkeys(it for it in (*first, *waiting) if it in waiting):
            with suppress(BlockingIOError):
                self._sink.take(reader, stderr=reader == self._readers[1])
                self._has_new_output = True

    def mark(self, text: str) -> None:
        """Puts a notice of ours in the output, after all that has been printed so far."""
        self.copy_output()
        self._sink.write(mark(text))
        self._has_new_output = True

    def fork(self, work: Callable[[], None], crash_log: Path, *keep: int) -> Child:
        """Does `work` in a process that has only our pipes and the descriptors in `keep`."""
        child = self._adopt(detach(work, crash_log, (self.output, self.errors, *keep)))
        child.is_helper = True
        return child

    def _adopt(self, pid: int) -> Child:
        self.childless = False
        self._children[pid] = Child(pid)
        return self._children[pid]

    def spawn(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        cwd: Path,
        output: int,
        errors: int,
        stdin: str = "",
    ) -> Child:
        os.chdir(cwd)
        program = command[0]
        if "/" not in program:
            program = shutil.which(program, path=environment.get("PATH", os.defpath)) or ""
        if not program:
            raise FileNotFoundError(errno.ENOENT, "command not found")
        pid = os.posix_spawn(
            program,
            list(command),
            environment,
            file_actions=[
                (os.POSIX_SPAWN_OPEN, 0, stdin or os.devnull, os.O_RDONLY, 0),
                (os.POSIX_SPAWN_DUP2, output, 1),
                (os.POSIX_SPAWN_DUP2, errors, 2),
            ],
            setsid=True,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ, signal.SIGHUP, signal.SIGINT),
        )
        return self._adopt(pid)

    def run(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        give_up: Callable[[], bool],
        cwd: Path | None = None,
    ) -> Result:
        """Runs a helper to its end, or kills it once `give_up()`."""
        with os.fdopen(os.memfd_create("helper"), "rb") as printed:
            both = printed.fileno()
            child = self.spawn(command, environment, cwd or self._directory, both, both)
            child.is_helper = True
            while child.status is None and not give_up():
                self.wait(0.2)
            child.kill()
            self._unseen_events = True  # so the next `wait` returns at once
            printed.seek(max(0, os.fstat(printed.fileno()).st_size - 2**16))
            return Result(child.status, printed.read().decode(errors="replace").strip())


def after(seconds: float) -> Callable[[], bool]:
    """Returns a function that says whether that many seconds have passed since this call."""
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() >= deadline


class Streak:
    """Times a condition for as long as it holds without a break."""

    def __init__(self) -> None:
        self._since: float | None = None

    def lasts(self, holds: bool, seconds: float) -> bool:
        now = time.monotonic()
        self._since = (self._since or now) if holds else None
        return self._since is not None and now - self._since >= seconds
