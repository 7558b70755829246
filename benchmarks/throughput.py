"""Trivial containers a second, and the time from submit to start, against Nomad's.

python -m benchmarks.throughput PATH/TO/nomad                    # as root, on one dockerd
python -m benchmarks.throughput PATH/TO/nomad --engine process   # bare processes
"""

from contextlib import ExitStack
from pathlib import Path

import click

from benchmarks import live, nomad
from benchmarks.stopwatch import AT_A_TIME, Figures, measure
from tests.support.docker import running_docker

# The least ratio of rates, and the greatest ratio of times to start.
TARGETS = {"docker": (1, 1), "process": (18, 1 / 3)}


def measure_dispatch(engine: str, image: str) -> Figures:
    with live.configured(
        Containers={"RuntimeEngine": engine, "CloudVMs": {"MaxInstances": 1}},
        InstanceTypes={"only": {"VCPUs": AT_A_TIME, "RAM": "64GiB", "Price": 1}},
    ) as service:
        live.start(service)
        shared = service.directory / "shared"
        shared.mkdir()
        inside = {"image": image, "mount": [f"{shared}:{shared}"]} if image else {}

        def submit(command: list[str], count: int) -> None:
            record = {"command": command, "vcpus": 1, "ram": f"{nomad.MEGABYTES}MiB", **inside}
            live.submit(service, live.json_lines([record] * count))

        return measure(submit, lambda: not service.containers(), shared, image)


def show(name: str, figures: Figures) -> Figures:
    rate, seconds = figures
    print(f"{name}: {rate:.1f} a second, {seconds * 1000:.1f} ms to start", flush=True)
    return figures


@click.command(help=__doc__)
@click.argument("binary", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--engine", type=click.Choice(list(TARGETS)), default="docker", show_default=True)
def main(binary: Path, engine: str) -> None:
    with ExitStack() as stack:
        image = nomad.admit_to(stack.enter_context(running_docker())) if engine == "docker" else ""
        ours = show("dispatch", measure_dispatch(engine, image))
        theirs = show("Nomad", nomad.measure_in_isolation(binary, image))
    rate, start = (a / b for a, b in zip(ours, theirs, strict=True))
    least, most = TARGETS[engine]
    met = [
        live.verdict("Rate, to Nomad's", rate, least=least),
        live.verdict("Submit to start, to Nomad's", start, most=most),
    ]
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
