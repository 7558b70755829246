"""The runner's command line, which only RunnerHost uses."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from . import attempts, daemon_files, record
from .files import size_of
from .session import send, serve
from .terminal import serve_terminal
from .vm import ATTEMPT_NAME, Vm, entries
from .wire import ENGINE_GRACE, ENGINE_TIMEOUT, Json, Refusal


def report(vm: Vm) -> Json:
    """What the files say, found without changing anything."""
    vm.check_format()
    processes = [
        attempts.describe(path.name, record.load(path), size_of(vm.output(path.name)))
        for path in entries(vm.attempts, ATTEMPT_NAME)
    ]
    return {"processes": processes, "daemons": daemon_files.describe_all(vm)}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=["session", "report", "terminal"])
    parser.add_argument("--attempt", default="")
    parser.add_argument("--state", type=Path, required=True)
    parser.add_argument("--instance-id", default="")
    parser.add_argument("--dispatcher", default="")
    parser.add_argument("--engine", choices=["process", "docker", "podman"], default="process")
    parser.add_argument("--engine-timeout", type=float, default=ENGINE_TIMEOUT)
    parser.add_argument("--engine-grace", type=float, default=ENGINE_GRACE)
    parser.add_argument("--gpu-stack", default="")
    parser.add_argument("--gpus", type=int, default=0)
    parser.add_argument("--orphan-timeout", type=float, default=0.0)
    parser.add_argument("--spot", choices=["ec2", "gce", "azure"])
    parser.add_argument("--loopback", action="store_true")
    return parser.parse_args()


def main() -> None:
    given = _arguments()
    address = os.environ.get("DISPATCH_LOOPBACK_ADDRESS", "")
    loopback = given.loopback or bool(address)
    if loopback:
        address = address or "127.0.0.1"
    else:
        os.environ["PATH"] = os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin"
    vm = Vm(
        given.state.absolute(),
        given.instance_id,
        given.engine,
        given.gpu_stack,
        loopback,
        address,
        given.engine_timeout,
        given.engine_grace,
    )
    try:
        if given.command == "report":
            send(report(vm))
        elif given.command == "terminal":
            serve_terminal(vm, given.attempt)
        else:
            timeout = 0.0 if loopback else given.orphan_timeout
            serve(vm, given.gpus, timeout, given.dispatcher, given.spot)
    except (Refusal, OSError) as error:
        sys.exit(str(error))
