"""The longest stall and the peak memory of `serve`, with a long queue and a large pool at work.

python -m benchmarks.scale
python -m benchmarks.scale --queued 1000000 --vms 10000 --megabytes 1500 [--postgres]
"""

import json
import multiprocessing
import os
import resource
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import cycle
from pathlib import Path
from random import Random
from typing import NamedTuple, TextIO

import click

from benchmarks import crowd, emulated_runner, live, timed_dispatch
from tests.support.postgres import postgres_server
from tests.support.service import Service

IN_A_SUBMISSION = 250_000
STEADY_SECONDS = 45
# What an open dashboard and an eager Prometheus ask for in two seconds.
WATCHED = (
    *("/dashboard/overview", "/dispatch/v1/batches", "/dispatch/v1/cost"),
    *("/dashboard/overview", "/metrics"),
)


class Load(NamedTuple):
    queued: int
    vms: int
    real_vms: int
    vcpus: int
    open_files: int | None

    def submissions(self) -> Iterator[bytes]:
        total = self.queued + self.vms * self.vcpus  # as many are then still queued at the end
        for start in range(0, total, IN_A_SUBMISSION):
            numbers = range(start, min(start + IN_A_SUBMISSION, total))
            yield live.json_lines(map(self._container, numbers))

    def _container(self, number: int) -> dict:
        """A larger pool gets longer containers, so that about as many end each second."""
        rng = Random(number)
        vcpus = rng.choice([1, 2, 4])
        seconds = rng.randrange(10, 240) * max(self.vms // 1000, 1)
        return {
            "name": f"step-{'abcde'[number % 5]}-{number}",
            "command": ["sleep", str(seconds)],
            "vcpus": vcpus,
            "ram": f"{vcpus * rng.choice([1, 2, 3])}GiB",
        }


def watch(url: str) -> None:
    for path in cycle(WATCHED):
        if not live.call(url + path):
            raise SystemExit(f"{path} is not served")
        time.sleep(2 / len(WATCHED))


@contextmanager
def beside(work: Callable[..., None], *arguments: object) -> Iterator[None]:
    def until_killed() -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        work(*arguments)

    process = multiprocessing.get_context("fork").Process(target=until_killed)
    process.start()
    try:
        yield
        if not process.is_alive():
            raise SystemExit(f"{work.__name__} failed")
    finally:
        process.kill()
        process.join()


@contextmanager
def phase(name: str, service: Service, told: TextIO, stalls: list[float]) -> Iterator[None]:
    began = time.monotonic()
    with beside(watch, service.url):
        yield
    stalls.append(max(map(float, told.readlines()), default=timed_dispatch.WORTH_TELLING))
    print(
        f"{name}: {time.monotonic() - began:.0f} s, longest stall {stalls[-1] * 1000:.0f} ms, "
        f"peak {live.peak_megabytes(service):.0f} MB",
        flush=True,
    )


def counts(service: Service) -> dict[str, int]:
    return json.loads(service.request("/dispatch/v1/batches"))["items"][0]


def unreachable(service: Service) -> int:
    overview = json.loads(service.request("/dashboard/overview"))
    return overview["pool"]["conditions"].get("unreachable", 0)


def await_metric(service: Service, name: str, at_least: float, **labels: str) -> None:
    live.follow(lambda: service.metric(name, **labels), at_least, name)


def run(service: Service, load: Load, told: TextIO) -> float:
    """Returns the longest stall."""
    stalls: list[float] = []
    submissions, outage = list(load.submissions()), service.directory / "outage"
    service.program = [sys.executable, "-m", crowd.__name__]
    variables = os.environ | {"REAL_VMS": str(load.real_vms), "OUTAGE": str(outage)}
    with Path(told.name).open("a") as output:
        live.start(service, stdout=output, start_new_session=True, env=variables)
    if load.open_files:  # not by `ulimit`, which would hold the loopback cloud to it too
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.prlimit(service.process.pid, resource.RLIMIT_NOFILE, (load.open_files, most))
    told.read()  # of its imports and set-up
    with phase("Submit", service, told, stalls):
        for lines in submissions:
            live.submit(service, lines)
    with phase(f"Read the queue, and boot {load.vms:,} VMs", service, told, stalls):
        await_metric(service, "instances_total", load.vms, category="inuse")
        await_metric(service, "queue_entries", load.queued, state="Queued")
    before = counts(service)
    with phase("Work", service, told, stalls):
        time.sleep(STEADY_SECONDS)
    after = counts(service)
    rate = (after["complete"] - before["complete"]) / STEADY_SECONDS
    print(f"{after['queued']:,} queued, {after['running']:,} running, {rate:.0f} ending a second")
    if after["queued"] < load.queued or after["failed"] or not rate:
        raise SystemExit(f"that was not the load that was meant: {after}")
    with phase("No VM answers", service, told, stalls):
        outage.touch()
        live.follow(lambda: unreachable(service), load.vms, "the unreachable VMs")
    with phase("They answer again", service, told, stalls):
        outage.unlink()
        live.follow(lambda: load.vms - unreachable(service), load.vms, "the VMs that answer")
    return max(stalls)


@click.command(help=__doc__)
@click.option("--queued", default=100_000, show_default=True)
@click.option("--vms", default=1000, show_default=True)
@click.option("--real-vms", default=1000, show_default=True, help="The rest are in memory.")
@click.option("--vcpus", default=16, show_default=True, help="Of each VM.")
@click.option("--open-files", type=int, help="How many the service may have.")
@click.option("--megabytes", default=600, show_default=True, help="The target for peak memory.")
@click.option("--postgres", is_flag=True)
def main(megabytes: int, postgres: bool, **sizes: int) -> None:
    load, yardstick = Load(**sizes), live.yardstick()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1024 + 8 * load.real_vms), most))
    print(f"A yardstick is {yardstick * 1000:.0f} ms", flush=True)
    with ExitStack() as stack:
        database = stack.enter_context(postgres_server()).new_database() if postgres else ""
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        stack.enter_context(beside(emulated_runner.serve, listener))
        kind = {"VCPUs": load.vcpus, "RAM": f"{4 * load.vcpus}GiB", "Price": 1}
        service = stack.enter_context(
            live.configured(InstanceTypes={"only": kind}, Dispatch={"Database": database})
        )
        relay = service.directory / "relay"
        relay.write_text(emulated_runner.RELAY.format(port=listener.getsockname()[1]))
        relay.chmod(0o700)
        cloud_vms = {
            "MaxInstances": load.vms,
            "MaxCloudOpsPerSecond": 50,
            "MaxConcurrentInstanceCreateOps": 4,
            "MaxProbesPerSecond": min(load.vms // 10, 250),
            "InstanceInitCommand": f"ln -sf {relay} bin/python3",
            "BootProbeCommand": f"test bin/python3 -ef {relay}",
        }
        service.configure(Containers={"CloudVMs": cloud_vms})
        told = stack.enter_context((service.directory / "stalls").open("w+"))
        stall, peak = run(service, load, told), live.peak_megabytes(service)
    met = [
        live.verdict("Longest stall, in yardsticks", stall / yardstick, most=0.25),
        live.verdict("Peak memory in MB", peak, most=megabytes),
    ]
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
