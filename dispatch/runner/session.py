"""The process that answers one dispatcher over one SSH channel. It keeps nothing that matters."""

from __future__ import annotations

import base64
import errno
import fcntl
import os
import resource
import selectors
import signal
import sys
import time
from contextlib import suppress

from .attempts import Attempts
from .daemons import Daemons
from .detach import drain
from .files import read_json
from .health import Health
from .orphan import ensure_watchdog
from .processes import BOOT, Identity, identify
from .pulses import Pulses
from .reaper import become_subreaper, reap
from .spares import Spares
from .vm import ATTEMPT_NAME, DAEMON_NAME, Vm, checked
from .watch import after
from .wire import Decoder, Json, Refusal, encode

FENCE_PATIENCE = 2.0
FENCE_TIMEOUT = 20.0
MOST_OPEN_FILES = 65536


def send(message: Json) -> None:
    sys.stdout.buffer.write(encode(message))
    sys.stdout.buffer.flush()


def fence(vm: Vm, orphan_timeout: float) -> None:
    """Ends the earlier session, so that no request sent to it can take effect after our answers."""
    lock = os.open(vm.session, os.O_RDWR | os.O_CREAT, 0o600)
    impatient, late = after(FENCE_PATIENCE), after(FENCE_TIMEOUT)
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        if late():
            raise Refusal("the runner's earlier session will not end")
        if holder := read_json(vm.session).get("process"):
            Identity(*holder).signal(signal.SIGKILL if impatient() else signal.SIGTERM)
        time.sleep(0.01)
    # Written over the old text, which works on a full disk too.
    facts = {"process": identify(os.getpid()), "orphan_timeout": orphan_timeout}
    os.pwrite(lock, encode(facts).ljust(256, b"\n"), 0)


def serve(vm: Vm, gpus: int, orphan_timeout: float) -> None:
    os.umask(0o022)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, MOST_OPEN_FILES), most))
    vm.prepare()
    os.chdir(vm.state)
    health = Health(vm, gpus)
    fence(vm, orphan_timeout)
    # TERM is let in only between requests, so that a successor finds none half done.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    if orphan_timeout:
        ensure_watchdog(vm)
    Session(vm, health).run()


class Session:
    def __init__(self, vm: Vm, health: Health) -> None:
        self._vm = vm
        self._health = health
        self._edition = 0  # of the latest news
        self._announced = True  # since the last probe; the first needs no prompting
        self._decoder = Decoder()
        self._selector = selectors.DefaultSelector()
        self._selector.register(sys.stdin, selectors.EVENT_READ, self._read_requests)
        self._signals = become_subreaper()
        self._selector.register(self._signals, selectors.EVENT_READ, self._reap)
        pulses = Pulses(self._selector)
        self._daemons = Daemons(vm, pulses, self._announce)
        self._spares = Spares(vm, self._selector)
        self._attempts = Attempts(vm, pulses, self._spares, self._announce)

    def run(self) -> None:
        send({"id": 0, "result": None})
        last = (sys.stdin.fileno(), self._signals)
        while True:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            events = self._selector.select(self._spares.retire())
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            # Pulses come first: a probe then shows them, and none is about something collected.
            for key, _ in sorted(events, key=lambda event: event[0].fd in last):
                key.data()

    def _reap(self) -> None:
        drain(self._signals)
        reap(self._attempts.note_end)

    def _announce(self) -> None:
        if not self._announced:
            self._announced = True
            self._edition += 1
            send({"news": self._edition})

    def _read_requests(self) -> None:
        data = os.read(sys.stdin.fileno(), 2**16)
        if not data:
            sys.exit(0)
        self._note_contact()
        for request in self._decoder.feed(data):
            try:
                reply = {"result": self._carry_out(request)}
            except (Refusal, OSError) as error:
                reply = {"error": str(error)}
            send({"id": request["id"], **reply})

    def _note_contact(self) -> None:
        """Supervisors cannot record endings on a failed disk, so our reports would be untrue.

        A VM whose runner does not answer is destroyed, and its containers run again.
        """
        try:
            os.utime(self._vm.session)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                sys.exit(f"its disk has failed: {self._vm.state}: {error.strerror}")

    def _carry_out(self, request: Json) -> object:
        op = request["op"]
        if op == "probe":
            return self._probe()
        name = checked(request["name"], DAEMON_NAME if op.endswith("daemon") else ATTEMPT_NAME)
        if op == "output":
            return base64.b64encode(self._attempts.output(name, request["offset"])).decode()
        if op == "start":
            self._start(name, request["spec"])
        elif op == "stop":
            self._attempts.stop(name)
        elif op == "collect":
            self._attempts.collect(name)
        elif op == "run_daemon":
            self._daemons.run(name, request["spec"])
        elif op == "stop_daemon":
            self._daemons.stop(name)
        else:
            raise Refusal(f"no such request: {op}")
        return None

    def _start(self, name: str, spec: Json) -> None:
        if (
            self._health.gpu_fault and spec["claim"]["gpus"]
        ):  # which of them is missing is not known
            raise Refusal(self._health.gpu_fault)
        self._attempts.start(name, spec)

    def _probe(self) -> Json:
        report = {
            "processes": self._attempts.describe(),
            "daemons": self._daemons.describe(),
            "broken": self._health.faults(),
            "boot_id": BOOT,
        }
        self._announced = False
        return {"report": report, "edition": self._edition}
