"""What everyday commands cost on a long queue.

python -m benchmarks.store [--postgres] [--containers N]
"""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click

from benchmarks import live
from tests.support.postgres import postgres_server
from tests.support.service import DISPATCH, Service

POLLS = 200
URGENT = "seconds until urgent work starts meanwhile"
TYPES = {
    "small": {"VCPUs": 1, "RAM": "4GiB", "Price": 1},
    "large": {"VCPUs": 2, "RAM": "8GiB", "Price": 2},
}
LARGE = {"command": ["true"], "vcpus": 2}


def cpu_seconds(service: Service) -> float:
    fields = Path(f"/proc/{service.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def peak_megabytes_of(service: Service, *words: str) -> float:
    command = [*DISPATCH, *words, "--config", service.config]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        status = Path(f"/proc/{process.pid}/status").read_text()
        if found := status.partition("VmHWM:")[2].split():
            peak = int(found[0]) * 1024 / 1e6
        time.sleep(0.05)
    if process.returncode:
        raise SystemExit(f"dispatch {' '.join(words)} failed")
    return peak


def seconds_to_start_urgent(service: Service) -> float:
    """From its submission until it runs."""
    began = time.monotonic()
    [uuid] = live.submit(service, live.json_lines([{"command": ["true"], "priority": 1000}]))
    live.wait_for(lambda: service.record(uuid)["started_at"], "it to start", pause=0.05)
    return time.monotonic() - began


def measure(count: int, database: str) -> Iterator[tuple[str, float]]:
    unit, figures = live.yardstick(), {}

    @contextmanager
    def metered(what: str, scale: float = 100_000 / count) -> Iterator[None]:
        began = cpu_seconds(service)
        yield
        figures[what] = (cpu_seconds(service) - began) / unit * scale

    def await_entries(expected: int) -> None:
        live.wait_for(lambda: service.metric("queue_entries") == expected, "the queue", pause=2)

    # The price cap allows only the small type, so a queue of large containers keeps its length.
    with live.configured(
        Dispatch={"MaxPricePerHour": 1, "Database": database},
        Containers={"CloudVMs": {"TimeoutIdle": "1h"}},
        InstanceTypes=TYPES,
    ) as service:
        live.start(service)
        seconds_to_start_urgent(service)  # leaves an idle VM, so that no boot is timed later
        records = ({"name": f"step-{number}", **LARGE} for number in range(count))
        with metered("submit"):
            service.submit(*records, batch="b")
            await_entries(count)
        with metered(f"{POLLS} polls of batches", scale=1):
            for _ in range(POLLS):
                service.request("/dispatch/v1/batches")
        figures["containers, MB in the client"] = peak_megabytes_of(service, "containers")
        service.stop()
        live.start(service)
        with metered("read the queue after a restart"):
            figures[URGENT] = seconds_to_start_urgent(service)
            await_entries(count)
        for action, entries in ("cancel", 0), ("retry", count):
            with metered(f"{action} --batch"):
                service.command(action, "--batch", "b")
                await_entries(entries)
        with metered("submit, as an array between two steps"):
            service.submit(
                {"name": "split", "command": ["true"]},
                {"name": "map", "command": ["true"], "array": f"3-{count}", "after": "split"},
                {"name": "gather", "command": ["true"], "after": "map"},
            )
    yield from figures.items()


@click.command()
@click.option("--containers", type=click.IntRange(30), default=500_000, show_default=True)
@click.option("--postgres", is_flag=True, help="Its own CPU time is not counted.")
def main(containers: int, postgres: bool) -> None:
    """Print the service's CPU time, in yardsticks for each 100,000 containers, at two sizes."""
    with ExitStack() as stack:
        server = stack.enter_context(postgres_server()) if postgres else None
        few, many = (
            dict(measure(count, server.new_database() if server else ""))
            for count in (containers // 10, containers)
        )
    for what in few:
        print(
            f"{what}: {few[what]:.3g} at {containers // 10:,}, {many[what]:.3g} at {containers:,}"
        )
    targets = {
        "cancel --batch": 10,
        "retry --batch": 10,
        "containers, MB in the client": 100,
        URGENT: 3,
    }
    met = [live.verdict(what, many[what], most=most) for what, most in targets.items()]
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
