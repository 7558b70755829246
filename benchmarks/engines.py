"""Trivial containers a second under Docker and podman, against each engine's bare `run --rm`.

python -m benchmarks.engines    # as root
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import click

from benchmarks import live
from benchmarks.stopwatch import AT_A_TIME
from tests.support.docker import Docker, running_docker
from tests.support.podman import Podman, running_podman

BATCH = 3 * AT_A_TIME
ROUNDS = 3
SAME_LIMITS = ["--init", "--log-driver=none", "--cpus=1", "--memory=256m", "--memory-swap=256m"]


def rate(run_batch: Callable[[], None]) -> float:
    began = time.monotonic()
    run_batch()
    return BATCH / (time.monotonic() - began)


def compare(engine: Docker | Podman) -> bool:
    def bare() -> None:
        command = ["run", "--rm", *SAME_LIMITS, engine.image, "true"]
        with ThreadPoolExecutor(AT_A_TIME) as threads:
            list(threads.map(lambda _: engine(*command), range(BATCH)))

    def ours() -> None:
        record = {"command": ["true"], "image": engine.image, "vcpus": 1, "ram": "256MiB"}
        submitted.extend(live.submit(service, live.json_lines([record] * BATCH)))
        live.await_entry(service, submitted[-1])
        live.wait_for(lambda: not service.containers(), "the containers to end", pause=0.1)

    submitted: list[str] = []
    with live.configured(
        Containers={
            "RuntimeEngine": engine.name,
            "CloudVMs": {"MaxInstances": 1, "TimeoutIdle": "1h"},
        },
        InstanceTypes={"only": {"VCPUs": AT_A_TIME, "RAM": "64GiB", "Price": 1}},
    ) as service:
        live.start(service)
        ours()  # boots the VM
        # In turns, so that a change in the machine's load falls on both.
        rounds = [(rate(ours), rate(bare)) for _ in range(ROUNDS)]
        if failed := [uuid for uuid in submitted if service.record(uuid)["exit_code"] != 0]:
            raise SystemExit(f"{len(failed)} containers failed under {engine.name}")
    for our_rate, bare_rate in rounds:
        print(f"{engine.name}: {our_rate:.2f} a second, and bare {bare_rate:.2f}", flush=True)
    ratio = median(our_rate / bare_rate for our_rate, bare_rate in rounds)
    return live.verdict(f"Rate, to bare {engine.name}'s", ratio, least=0.9)


@click.command(help=__doc__)
def main() -> None:
    with running_docker() as docker:
        met = [compare(docker)]
    with TemporaryDirectory() as directory, running_podman(Path(directory)) as podman:
        met.append(compare(podman))
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
