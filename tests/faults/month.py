"""python -m tests.faults.month: one dispatcher, never restarted, works on through faults."""

import asyncio
import sys
from functools import partial
from statistics import median
from typing import NamedTuple

import click

from tests.faults import books, mishaps
from tests.faults.diary import now
from tests.faults.dice import CHANCES
from tests.faults.seeds import calm, run_seed, storm

DAY = 24 * 3600
SAMPLES = 30
SEEDS = {"standalone": 5, "arvados": 1}  # seeds whose scenarios have daemons
LEEWAY = 1.1  # a table that empties does not shrink back exactly


class Sample(NamedTuple):
    containers: int
    size: int
    tasks: int


async def work_on(seconds, samples, sim):
    """Spells of work and faults. Each is weighed once it has drained, so that all are alike."""
    chances = {fault: chance / 10 for fault, chance in CHANCES.items() if "killed" not in fault}
    restarts = ("dispatcher: killed", "config:")  # which would hide a leak
    sim.dice.mishaps = [name for name in mishaps.MISHAPS if not name.startswith(restarts)]
    for spell in range(1, SAMPLES + 1):
        sim.is_calm, sim.dice.chances = False, chances
        while now() < seconds * spell / SAMPLES:
            for _ in range(4):
                sim.submit(sim.scenario.work())
            await storm(sim, 600, mean_gap=300)
        await calm(sim)
        await asyncio.get_running_loop().quiet()
        samples.append(Sample(len(sim.work), books.weigh(sim.dispatcher), len(books.tasks())))


def run_month(mode, days):
    samples = []
    outcome = run_seed(SEEDS[mode], partial(work_on, days * DAY, samples))
    return outcome.broken or growth(samples), samples


def growth(samples):
    third = len(samples) // 3
    middle, last = samples[third:-third], samples[-third:]
    if median(it.size for it in last) > LEEWAY * median(it.size for it in middle):
        return "its memory grows"
    return "its tasks grow" if min(it.tasks for it in last) > samples[0].tasks else ""


@click.command()
@click.option("--days", type=click.FloatRange(0, min_open=True), default=30)
def main(days):
    """Fails if the dispatcher's memory or tasks grow, or a promise is broken."""
    for mode in SEEDS:
        fault, samples = run_month(mode, days)
        for containers, size, tasks in samples:
            print(f"{mode}: {containers:7,} containers {size:9,} bytes {tasks:3} tasks", flush=True)
        if fault:
            sys.exit(f"{mode}: {fault}")


if __name__ == "__main__":
    main()
