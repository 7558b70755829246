"""The time of one pass over a long queue, and how `simulate` grows with its workload.

python -m benchmarks.planner [pass|growth]
"""

import asyncio
import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import click

from benchmarks import workloads
from dispatch.backends.native.backend import NativeBackend
from dispatch.config.load import parse_settings
from dispatch.model.container import Container
from dispatch.model.resources import Request
from dispatch.pool.events import Tick
from dispatch.scheduler.dispatcher import Dispatcher
from dispatch.sim.cloud import MemoryCloud
from dispatch.sim.controller import MemoryController
from dispatch.sim.loop import VirtualClock, run_virtually
from dispatch.sim.machine import Program, Software
from dispatch.sim.simulation import faultless, no_logs

WAITING, VMS = 100_000, 1000
GIB = 2**30
TYPES = {
    f"{family}{vcpus}": {"VCPUs": vcpus, "RAM": f"{vcpus * gib}GiB", "Price": vcpus * price}
    for family, gib, price in (("c", 2, 0.0425), ("m", 4, 0.048), ("r", 8, 0.063))
    for vcpus in (4, 8, 16, 32)
}


def fastest(action, times: int) -> float:
    """In CPU seconds, so that other work on the machine counts for less."""

    def once() -> float:
        began = time.process_time()
        action()
        return time.process_time() - began

    return min(once() for _ in range(times))


def requests(count: int, rng: Random) -> list[Request]:
    """Odd sizes, so that a full VM has CPU or RAM left over, in amounts that all differ."""
    return [
        Request(vcpus * 1000, int(vcpus * rng.uniform(0.5, 7) * GIB))
        for vcpus in rng.choices([1, 2, 3, 4, 6, 8, 12], k=count)
    ]


async def time_pass(policy: str, shapes: int) -> tuple[float, str]:
    cluster = {
        "InstanceTypes": TYPES,
        "Containers": {"CloudVMs": {"MaxInstances": VMS}},
        "Dispatch": {"Policy": policy},
    }
    settings = faultless(parse_settings(json.dumps({"Clusters": {"local": cluster}})))
    clock, rng, controller = VirtualClock(), Random(0), MemoryController(settings)
    cloud = MemoryCloud(settings, "bench", clock, Software(lambda vm, launch: Program(10**6)))
    dispatcher = Dispatcher(
        NativeBackend(settings, controller, clock),
        cloud,
        cloud.connect,
        set_id="bench",
        public_key="",
        rng=rng,
    )
    scheduler, pool, sizes = dispatcher.scheduler, dispatcher.pool, requests(shapes, rng)
    task = asyncio.create_task(dispatcher.run(lambda took: asyncio.sleep(20)))
    while (missing := WAITING - len(scheduler.pending)) > 0:
        for number in range(len(controller.records), len(controller.records) + missing):
            container = Container(f"{number:09}", sizes[number % shapes], kind=f"{number % shapes}")
            controller.submit(container, rng.choice([100, 500, 900]))
        await asyncio.sleep(200)

    def one_pass() -> None:
        for instance in rng.sample(list(pool.instances.values()), VMS // 100):
            pool.handle(instance, Tick())
        assert not scheduler.decide()[1].actions

    seconds, views = fastest(one_pass, times=15), pool.fleet.views.values()
    spare = sum(view.capacity.free.millicores > 0 for view in views)
    task.cancel()
    return seconds, (
        f"{len(scheduler.pending):,} waiting in {len(scheduler.pending.groups):,} groups "
        f"of {shapes:,} shapes, "
        f"{len(views):,} VMs ({spare} with vCPUs left over)"
    )


def passes() -> None:
    for shapes, policy in ((n, policy) for n in (15, 5000) for policy in ("pack", "arvados")):
        with no_logs():
            seconds, scene = run_virtually(time_pass(policy, shapes))
        unit = fastest(lambda: sum(i * i for i in range(10**7)), times=3)
        print(f"{policy}: {scene}: {seconds * 1000:.1f} ms, {seconds / unit:.3f} units", flush=True)


def cost_of_simulating(directory: str, rows) -> tuple[float, float]:
    """CPU seconds and peak megabytes of the whole command."""
    path = Path(directory, "workload.csv")
    with path.open("w") as file:
        workloads.write(rows, file)
    command = [sys.executable, "-m", "dispatch", "simulate", path, "--json"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def growth() -> None:
    rows = workloads.generate("bursts", seed=1)
    span = rows[-1].submit_s + 60
    larger = {
        "as long": [it._replace(submit_s=it.submit_s + n * span) for n in range(10) for it in rows],
        "as dense": [it for it in rows for _ in range(10)],
    }
    with TemporaryDirectory() as directory:
        cost = partial(cost_of_simulating, directory)
        seconds, megabytes = cost(rows)
        print(f"{len(rows):,} containers: {seconds:.1f} s, {megabytes:.0f} MB", flush=True)
        for name, more in larger.items():
            longer, bigger = cost(more)
            print(
                f"10 times {name}: time x{longer / seconds:.1f}, memory x{bigger / megabytes:.1f}"
            )


@click.command()
@click.argument("only", required=False, type=click.Choice(["pass", "growth"]))
def main(only: str | None) -> None:
    if only != "pass":
        growth()  # first, since a child's peak memory starts from its parent's
    if only != "growth":
        passes()


if __name__ == "__main__":
    main()
