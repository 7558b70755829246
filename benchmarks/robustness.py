"""Whether pack's saving depends on the boot time, or on the exact value of any parameter.

python -m benchmarks.robustness boots WORKLOAD.csv...
python -m benchmarks.robustness parameters WORKLOAD.csv...
"""

from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import click

from benchmarks.bill import print_row
from dispatch.config.load import load_settings
from dispatch.placement import pack
from dispatch.sim.menu import with_menu
from dispatch.sim.simulation import simulate
from dispatch.sim.workload import read_workload

BOOTS = (20, 60, 180)
JITTER = 0.25  # of a boot, either way
CHANGE = 0.3
NOT_POLICY = ("INSTANT", "MAX_FORECASTS")
PARAMETERS = [name for name in vars(pack) if name.isupper() and name not in NOT_POLICY]


@cache
def settings_for(policy: str):
    return with_menu(load_settings([])).with_dispatch(policy=policy)


def play(file: Path, policy: str, boot: int = 60, jitter: int = 0, changed=()) -> tuple:
    """The bill, the mean wait and the 95th percentile of waits."""
    with patch.dict(vars(pack), changed):
        rows, settings = read_workload(file), settings_for(policy)
        schedule = simulate(rows, settings, boot_seconds=boot, jitter_seconds=jitter)
    return schedule.bill, schedule.waits.mean, schedule.waits.p95


def print_heading(*cells: str) -> None:
    print_row(*cells)
    print("|---" * len(cells) + "|")


def boots(files, pool) -> None:
    runs = {
        (file, boot, policy): pool.submit(play, file, policy, boot, round(boot * JITTER))
        for file in files
        for boot in BOOTS
        for policy in ("pack", "arvados")
    }

    def ratios(file, boot):
        ours, theirs = (runs[file, boot, policy].result() for policy in ("pack", "arvados"))
        return "{:.2f} ({:.2f}, {:.2f})".format(
            *(a / (b or 1) for a, b in zip(ours, theirs, strict=True))
        )

    print("Over the baseline's: the bill (the mean wait, the 95th percentile)\n")
    print_heading("Workload", *(f"{boot} s" for boot in BOOTS))
    for file in files:
        print_row(file.stem, *(ratios(file, boot) for boot in BOOTS))


def parameters(files, pool) -> None:
    def bills(policy, changed=()):
        return [pool.submit(play, file, policy, changed=changed) for file in files]

    def changed(name, factor):
        value = getattr(pack, name) * factor
        return {name: min(value, 0.99) if name == "QUANTILE" else value}

    baseline, usual = bills("arvados"), bills("pack")
    runs = {
        name: [bills("pack", changed(name, 1 + change)) for change in (-CHANGE, CHANGE)]
        for name in PARAMETERS
    }

    def moves(run):
        triples = zip(run, usual, baseline, strict=True)
        each = [(a.result()[0] - b.result()[0]) / c.result()[0] for a, b, c in triples]
        return f"{fmean(each):+.3f} ({max(each, key=abs):+.3f})"

    print("Change in the bill, as a part of the baseline's: the mean (the largest)\n")
    print_heading("Parameter", f"{-CHANGE:+.0%}", f"{CHANGE:+.0%}")
    for name, pair in runs.items():
        print_row(name, *map(moves, pair))


@click.command()
@click.argument("vary", type=click.Choice(["boots", "parameters"]))
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--jobs", default=2, show_default=True)
def main(vary, files, jobs) -> None:
    with ProcessPoolExecutor(jobs) as pool:
        (boots if vary == "boots" else parameters)(files, pool)


if __name__ == "__main__":
    main()
