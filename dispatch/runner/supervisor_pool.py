"""Supervisors that have finished one attempt are kept for a moment, to be reused for another.

Forking Python costs several times more than everything else in a short container's life.
"""

from __future__ import annotations

import os
import selectors
import socket
import time
from collections import deque
from contextlib import suppress
from functools import partial

from .detach import Fifos, detach, opened_fifos
from .supervisor import supervise
from .vm import Vm
from .wire import Json, decode, encode

IDLE_TIMEOUT = 3.0
MAX_JOB = 2**16  # a larger one gets a new supervisor


class SupervisorPool:
    def __init__(self, vm: Vm, selector: selectors.BaseSelector) -> None:
        self._vm = vm
        self._selector = selector
        self._idle: deque[tuple[float, socket.socket]] = deque()  # oldest first

    def assign(self, name: str, spec: Json) -> None:
        job = {"name": name, "spec": spec}
        with opened_fifos(self._vm.attempts / name) as fifos:
            channel = self._hand_over(encode(job), fifos) or self._fork(job, fifos)
        self._selector.register(channel, selectors.EVENT_READ, partial(self._take_back, channel))

    def retire(self) -> float | None:
        """Ends supervisors that have been idle too long. Returns the seconds until the next."""
        while self._idle:
            if (left := self._idle[0][0] - time.monotonic()) > 0:
                return left
            self._idle.popleft()[1].close()
        return None

    def _hand_over(self, job: bytes, fifos: Fifos) -> socket.socket | None:
        while self._idle and len(job) <= MAX_JOB:
            _, channel = self._idle.pop()
            with suppress(OSError):
                socket.send_fds(channel, [job], fifos)
                return channel
            channel.close()
        return None

    def _fork(self, job: Json, fifos: Fifos) -> socket.socket:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            work = partial(_work, self._vm, job, fifos, theirs)
            detach(work, self._vm.crash_log, (*fifos, theirs.fileno()))
        return ours

    def _take_back(self, channel: socket.socket) -> None:
        self._selector.unregister(channel)
        with suppress(OSError):
            if channel.recv(1):
                self._idle.append((time.monotonic() + IDLE_TIMEOUT, channel))
                return
        channel.close()


def _work(vm: Vm, job: Json, fifos: Fifos, channel: socket.socket) -> None:
    while supervise(vm, vm.attempts / job["name"], job["spec"], fifos):
        try:
            channel.send(b".")
            message, descriptors, _, _ = socket.recv_fds(channel, MAX_JOB, len(fifos))
        except ConnectionError:
            return
        if not message:
            return
        job, fifos = decode(message), Fifos(*descriptors)
        for descriptor in fifos:
            os.set_inheritable(descriptor, False)
