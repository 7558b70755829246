"""Powers off an idle VM that no dispatcher speaks to, so that its bill ends."""

from __future__ import annotations

import signal
import subprocess
import time
from functools import partial

from .detach import detach_once, wake
from .files import read_json
from .vm import ATTEMPT_NAME, Vm, entries

MAX_SLEEP = 60.0


def ensure_watchdog(vm: Vm) -> None:
    detach_once(vm.state / "watchdog", partial(_watch, vm), vm.crash_log)


def _watch(vm: Vm) -> None:
    """The session file holds the timeout, and the session touches it at every request."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    heard, quiet_since = 0, time.monotonic()
    while vm.session.exists():
        timeout = read_json(vm.session).get("orphan_timeout")
        # The date is only compared for a change, so the wall clock may jump.
        touched = vm.session.stat().st_mtime_ns
        if not timeout or touched != heard or any(map(wake, entries(vm.attempts, ATTEMPT_NAME))):
            heard, quiet_since = touched, time.monotonic()
        elif time.monotonic() - quiet_since >= timeout:
            subprocess.run(["poweroff"], check=False)
            quiet_since = time.monotonic()
        time.sleep(min(timeout / 10, MAX_SLEEP) if timeout else MAX_SLEEP)
