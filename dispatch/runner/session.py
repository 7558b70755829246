"""The process that answers one dispatcher over one SSH channel. All its state is in files."""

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

from . import input_cache, spot, staging
from .attempts import Attempts
from .daemons import Daemons
from .detach import CONTROL, StatusFifos, drain, open_fifo
from .event_loop import after
from .files import read_json
from .health import Health
from .processes import BOOT, Identity, become_subreaper, identify, reap
from .supervisor_pool import SupervisorPool
from .vm import ATTEMPT_NAME, DAEMON_NAME, Vm, checked
from .watchdog import ensure_watchdog
from .wire import Decoder, Json, Refusal, encode

FENCE_KILL_AFTER = 2.0
FENCE_TIMEOUT = 20.0
TRIM_INTERVAL = 10.0
MAX_OPEN_FILES = 65536


def send(message: Json) -> None:
    sys.stdout.buffer.write(encode(message))
    sys.stdout.buffer.flush()


def fence(vm: Vm, orphan_timeout: float, dispatcher: str) -> object:
    """Ends the earlier session, so that no request sent to it can take effect after our answers.

    Returns the name of the dispatcher that it served.
    """
    lock = os.open(vm.session, os.O_RDWR | os.O_CREAT, 0o600)
    time_to_kill, late = after(FENCE_KILL_AFTER), after(FENCE_TIMEOUT)
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        if late():
            raise Refusal("the runner's earlier session will not end")
        if holder := read_json(vm.session).get("process"):
            Identity(*holder).signal(signal.SIGKILL if time_to_kill() else signal.SIGTERM)
        time.sleep(0.01)
    previous = read_json(vm.session).get("dispatcher")
    # Overwritten in place, because that needs no new block on a full disk.
    facts = {
        "process": identify(os.getpid()),
        "orphan_timeout": orphan_timeout,
        "dispatcher": dispatcher,
    }
    os.pwrite(lock, encode(facts).ljust(256, b"\n"), 0)
    return previous


def serve(
    vm: Vm, gpus: int, orphan_timeout: float, dispatcher: str, spot_cloud: str | None
) -> None:
    os.umask(0o022)
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, MAX_OPEN_FILES), hard))
    vm.prepare()
    os.chdir(vm.state)
    health = Health(vm, gpus)
    previous = fence(vm, orphan_timeout, dispatcher)
    # TERM is unblocked only between requests, so that the next session finds none half done.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    if orphan_timeout:
        ensure_watchdog(vm)
    if spot_cloud:
        spot.ensure_watcher(vm, spot_cloud)
    Session(vm, health).run(previous)


class Session:
    def __init__(self, vm: Vm, health: Health) -> None:
        self._vm = vm
        self._health = health
        self._sequence = 0  # the number of the latest `news` message
        self._announced = True  # since the last probe. The first probe comes without `news`
        self._time_to_trim = after(0)
        self._decoder = Decoder()
        self._selector = selectors.DefaultSelector()
        self._selector.register(sys.stdin, selectors.EVENT_READ, self._read_requests)
        self._signals = become_subreaper()
        self._selector.register(self._signals, selectors.EVENT_READ, self._reap)
        self._control = open_fifo(vm.state / CONTROL, os.O_RDWR | os.O_NONBLOCK)
        self._selector.register(self._control, selectors.EVENT_READ, self._read_notice)
        self._reclaimed = spot.reclaimed_at(vm) is not None
        status_fifos = StatusFifos(self._selector)
        self._daemons = Daemons(vm, status_fifos, self._announce)
        self._supervisors = SupervisorPool(vm, self._selector)
        self._attempts = Attempts(vm, status_fifos, self._supervisors, self._announce)

    def run(self, previous_dispatcher: object) -> None:
        send({"id": 0, "result": previous_dispatcher})
        last = (sys.stdin.fileno(), self._signals)
        while True:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            events = self._selector.select(self._supervisors.retire())
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            # Supervisors' changes are read before requests, so that a probe includes them, and so
            # that no event is handled for an attempt that a request has just collected.
            for key, _ in sorted(events, key=lambda event: event[0].fd in last):
                key.data()

    def _reap(self) -> None:
        drain(self._signals)
        reap(lambda pid, status, _: self._attempts.note_end(pid, status))

    def _read_notice(self) -> None:
        drain(self._control)
        self._reclaimed = spot.reclaimed_at(self._vm) is not None
        self._announce()

    def _announce(self) -> None:
        if not self._announced:
            self._announced = True
            self._sequence += 1
            send({"news": self._sequence})

    def _read_requests(self) -> None:
        data = os.read(sys.stdin.fileno(), 2**16)
        if not data:
            sys.exit(0)
        self._note_contact()
        for request in self._decoder.feed(data):
            try:
                reply = {"result": self._handle(request)}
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

    def _handle(self, request: Json) -> object:
        op = request["op"]
        if op == "probe":
            return self._probe()
        name = checked(request["name"], DAEMON_NAME if op.endswith("daemon") else ATTEMPT_NAME)
        if op == "output":
            return self._attempts.output(name, request["offset"])
        if op == "parcel":
            return base64.b64encode(self._attempts.parcel(name, request["offset"])).decode()
        if op == "input":
            data = base64.b64decode(request["data"])
            staging.receive(self._vm.attempts / name, request["number"], request["offset"], data)
        elif op == "start":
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
        if self._health.gpu_fault and spec["claim"]["gpus"]:  # we cannot tell which GPU is missing
            raise Refusal(self._health.gpu_fault)
        self._attempts.start(name, spec)

    def _probe(self) -> Json:
        if self._time_to_trim():
            input_cache.trim(self._vm.inputs)
            self._time_to_trim = after(TRIM_INTERVAL)
        report = {
            "processes": self._attempts.describe(),
            "daemons": self._daemons.describe(),
            "broken": self._health.faults(),
            "boot_id": BOOT,
            "reclaimed": self._reclaimed,
        }
        self._announced = False
        return {"report": report, "sequence": self._sequence}
