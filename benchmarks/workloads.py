"""Makes up workloads for `dispatch simulate`: python -m benchmarks.workloads FAMILY > FILE.csv"""

import csv
import sys
from collections.abc import Callable, Iterator
from math import pi, sin
from random import Random
from typing import TextIO

import click

from dispatch.sim.workload import Row

GIB = 2**30
HOUR = 3600

Family = Callable[[Random, float], Iterator[Row]]


def row(at, seconds, kind, vcpus=1, gib=1.0, gpus=0, priority=500) -> Row:
    return Row(int(at), max(round(seconds), 1), vcpus, int(gib * GIB), GIB, gpus, priority, kind)


def arrivals(rng: Random, mean_gap: float, until: float) -> Iterator[float]:
    at = 0.0
    while at < until:
        yield at
        at += rng.expovariate(1 / mean_gap)


def around(rng: Random, median: float, spread: float) -> float:
    return median * rng.lognormvariate(0, spread)


def bursts(rng: Random, until: float) -> Iterator[Row]:
    """Array jobs, each of a kind that has never been seen."""
    for number, at in enumerate(arrivals(rng, 400, until)):
        seconds, gib = around(rng, 70, 1), rng.choice([1, 2, 3, 4, 6])
        for _ in range(min(round(around(rng, 40, 1)), 400) + 1):
            yield row(at, around(rng, seconds, 0.3), f"array-{number}", gib=gib)


def steady(rng: Random, until: float) -> Iterator[Row]:
    """Independent arrivals at a constant rate, of a few kinds."""
    kinds = [
        (around(rng, 90, 0.8), rng.choice([1, 1, 2]), rng.choice([0.5, 1, 2, 3])) for _ in range(4)
    ]
    for at in arrivals(rng, rng.uniform(3, 12), until):
        number = rng.randrange(len(kinds))
        seconds, vcpus, gib = kinds[number]
        yield row(at, around(rng, seconds, 0.5), f"task-{number}", vcpus, gib)


def pipelines(rng: Random, until: float) -> Iterator[Row]:
    """Runs of three pipelines. Each takes its samples through its steps, and then merges them."""
    designs = [
        [
            (around(rng, 25, 1.3), rng.choice([1, 1, 1, 2, 4]), rng.choice([0.5, 1, 2, 4, 8]))
            for _ in range(rng.randint(3, 7))
        ]
        for _ in range(3)
    ]
    for at in arrivals(rng, 500, until):
        design = rng.randrange(len(designs))
        ready = [at] * rng.randint(4, 30)
        for step, (median, vcpus, gib) in enumerate(designs[design]):
            for sample, since in enumerate(ready):
                seconds = around(rng, median, 0.35)
                yield row(since, seconds, f"pipeline-{design}.step-{step}", vcpus, gib)
                ready[sample] += seconds
        yield row(max(ready), around(rng, 40, 0.3), f"pipeline-{design}.merge", 2, 6)


def tails(rng: Random, until: float) -> Iterator[Row]:
    """Most end in seconds and a few take hours, and their kind does not tell which."""
    for at in arrivals(rng, 40, until):
        for _ in range(min(int(rng.paretovariate(1.1)), 150)):
            seconds = min(8 * rng.paretovariate(0.9), 3 * HOUR)
            yield row(at, seconds, "job", gib=rng.choice([1, 2, 4]))


def mixed(rng: Random, until: float) -> Iterator[Row]:
    """From 1 to 32 vCPUs, at three priorities."""
    kinds = [
        (around(rng, 200, 1.2), vcpus, vcpus * rng.choice([0.5, 1, 2, 3, 4, 7]))
        for vcpus in (1, 1, 1, 1, 2, 2, 2, 3, 4, 4, 6, 8, 16, 32)
    ]
    for at in arrivals(rng, 45, until):
        number, priority = rng.randrange(len(kinds)), rng.choice([100, 500, 900])
        seconds, vcpus, gib = kinds[number]
        for _ in range(rng.randint(1, 1 + 16 // vcpus)):
            yield row(at, around(rng, seconds, 0.6), f"tool-{number}", vcpus, gib, 0, priority)


def gpus(rng: Random, until: float) -> Iterator[Row]:
    """Long training runs, sweeps, and short inference jobs."""
    for at in arrivals(rng, 60, until):
        match rng.choices(["train", "sweep", "infer"], [2, 1, 7])[0]:
            case "train":
                count = rng.choice([1, 1, 2, 4])
                yield row(at, around(rng, 2400, 0.9), "train", 8 * count, 28 * count, count, 700)
            case "sweep":
                for _ in range(rng.randint(4, 24)):
                    yield row(at, around(rng, 400, 0.4), "sweep", 4, 14, 1, 300)
            case _:
                yield row(at, around(rng, 45, 0.7), "infer", 2, 8, 1)


def waves(rng: Random, until: float) -> Iterator[Row]:
    """A stream that swells and dies away every hour."""
    for at in arrivals(rng, 3, until):
        if rng.random() < sin(pi * at / HOUR) ** 4:
            kind, seconds, vcpus, gib = rng.choice([("resize", 15, 1, 2), ("encode", 240, 2, 3)])
            yield row(at, around(rng, seconds, 0.6), kind, vcpus, gib)


def builds(rng: Random, until: float) -> Iterator[Row]:
    """Continuous integration: a lint and a build for each push, and then shards of tests."""
    for at in arrivals(rng, 150, until):
        build = around(rng, 150, 0.4)
        yield row(at, around(rng, 20, 0.3), "lint", 1, 1, priority=700)
        yield row(at, build, "build", 8, 12)
        for _ in range(rng.choice([0, 12, 12, 12])):
            yield row(at + build, around(rng, 110, 0.5), "test", 2, 4)


def timers(rng: Random, until: float) -> Iterator[Row]:
    """Scheduled jobs. Each comes at its own interval, in the same number of parts."""
    for number in range(12):
        every, parts = rng.choice([120, 300, 300, 900, 1800]), rng.choice([1, 1, 2, 5, 20])
        seconds, vcpus = around(rng, 45, 1), rng.choice([1, 1, 2, 4])
        gib = vcpus * rng.choice([0.5, 1, 2, 4])
        for at in range(rng.randrange(every), int(until), every):
            for _ in range(parts):
                yield row(at, around(rng, seconds, 0.2), f"timer-{number}", vcpus, gib)


def sessions(rng: Random, until: float) -> Iterator[Row]:
    """People who run one thing, look at the result, and run the next."""
    for number, at in enumerate(arrivals(rng, 180, until)):
        seconds, vcpus = around(rng, 60, 1), rng.choice([1, 2, 4, 8])
        gib = vcpus * rng.choice([1, 2, 4, 6])
        for _ in range(rng.randint(1, 25)):
            run = around(rng, seconds, 0.8)
            yield row(at, run, f"person-{number}", vcpus, gib)
            at += run + around(rng, 40, 1)


FAMILIES: dict[str, Family] = {
    family.__name__: family
    for family in (bursts, steady, pipelines, tails, mixed, gpus, waves, builds, timers, sessions)
}


def generate(family: str, seed: int, hours: float = 3) -> list[Row]:
    rows = FAMILIES[family](Random(f"{family} {seed}"), hours * HOUR)
    return sorted(rows, key=lambda it: it.submit_s)


COLUMNS = Row._fields.index("peak_ram")  # made-up rows do not say what they used


def write(rows: list[Row], file: TextIO) -> None:
    csv.writer(file, lineterminator="\n").writerows(it[:COLUMNS] for it in (Row._fields, *rows))


@click.command()
@click.argument("family", type=click.Choice(list(FAMILIES)))
@click.option("--seed", default=1, show_default=True)
@click.option("--hours", default=3.0, show_default=True, help="For how long work arrives.")
def main(family: str, seed: int, hours: float) -> None:
    write(generate(family, seed, hours), sys.stdout)


if __name__ == "__main__":
    main()
