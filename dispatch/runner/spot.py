"""Watches for the cloud's notice that it will take this spot VM back.

The watcher is a process of its own, so containers get their TERM with no dispatcher connected.
"""

from __future__ import annotations

import calendar
import json
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial

from . import metadata
from .detach import detach_once, wake
from .files import read_json
from .metadata import NoAnswer, fetch
from .processes import BOOT
from .vm import ATTEMPT_NAME, Vm, entries
from .wire import encode

POLL_INTERVAL = 1.0  # Azure may give only 30 seconds
GCE_NOTICE = 120.0  # which the driver asks for when it creates the VM
AZURE_NOTICE = 30.0
AZURE_FIRST_ANSWER = 150.0  # the first request switches the service on
# A replica serves on while its successor starts. This long before its VM is taken, it is reported
# as failed, which takes it out of discovery, and then it gets TERM.
REPLICA_FAILS = 25.0
REPLICA_STOPS = 15.0


def ensure_watcher(vm: Vm, cloud: str) -> None:
    # A loopback VM may be on a real cloud's machine, whose notices are not meant for it.
    if not vm.loopback or metadata.is_on_this_machine(cloud):
        detach_once(vm.state / "spot-watcher", partial(_watch, vm, _READERS[cloud]), vm.crash_log)


def reclaimed_at(vm: Vm) -> float | None:
    """When the VM will be taken, by the monotonic clock. None while there is no notice."""
    notice = read_json(vm.spot_notice)
    return notice["deadline"] if notice.get("boot") == BOOT else None


def _watch(vm: Vm, seconds_left: Callable[[Vm], float | None]) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    while vm.session.exists() and reclaimed_at(vm) is None:
        # Whatever goes wrong, there is nothing to do but ask again.
        with suppress(NoAnswer, OSError, KeyError, TypeError, ValueError):
            if (seconds := seconds_left(vm)) is not None:
                notice = {"boot": BOOT, "deadline": time.monotonic() + seconds}
                vm.spot_notice.write_bytes(encode(notice))
                for directory in (vm.state, *entries(vm.attempts, ATTEMPT_NAME)):
                    wake(directory)
        time.sleep(POLL_INTERVAL)


def _ec2(vm: Vm) -> float | None:
    """It answers 404 until there is a notice."""
    url = f"{metadata.base_url('ec2')}/latest/meta-data/spot/instance-action"
    action = json.loads(fetch("GET", url, metadata.ec2_session()))
    return calendar.timegm(time.strptime(action["time"][:19], "%Y-%m-%dT%H:%M:%S")) - time.time()


def _gce(vm: Vm) -> float | None:
    url = f"{metadata.base_url('gce')}/computeMetadata/v1/instance/preempted"
    preempted = fetch("GET", url, {"Metadata-Flavor": "Google"}).strip() == "TRUE"
    return GCE_NOTICE if preempted else None


def _azure(vm: Vm) -> float | None:
    """A VM is also told of its neighbours' events."""
    url = f"{metadata.base_url('azure')}/metadata/scheduledevents?api-version=2020-07-01"
    answer = json.loads(fetch("GET", url, {"Metadata": "true"}, timeout=AZURE_FIRST_ANSWER))
    for event in answer["Events"]:
        if event["EventType"] == "Preempt" and vm.instance_id in event["Resources"]:
            if not event.get("NotBefore"):
                return AZURE_NOTICE
            return parsedate_to_datetime(event["NotBefore"]).timestamp() - time.time()
    return None


_READERS = {"ec2": _ec2, "gce": _gce, "azure": _azure}
