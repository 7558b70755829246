"""pack's bill and waits against the baseline's, as a Markdown table.

python -m benchmarks.bill --patience 0s --patience 2m WORKLOAD.csv...
python -m benchmarks.bill TRACE.txt...    # Nextflow traces are also played with RightSize
python -m benchmarks.bill --seed 7        # one made-up workload of each family
"""

from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import geometric_mean

import click

from benchmarks import workloads
from dispatch.config.load import load_settings
from dispatch.model.units import parse_duration
from dispatch.sim.menu import with_menu
from dispatch.sim.simulation import simulate
from dispatch.sim.workload import Row, WorkloadError, read_workload

HEADING = ("Workload", "Policy", "Bill", "Ratio", "Mean wait", "p95", "Longest", "Run time")
LEARN_FROM_EVERY = 5


def play(rows: list[Row], menu: Path | None, lessons: list[Row], keys: dict) -> dict:
    settings = load_settings([menu]) if menu else with_menu(load_settings([]))
    return simulate(rows, settings.with_dispatch(**keys), learn_from=lessons).figures()


def variants(rows: list[Row], patiences: list[str]):
    """Each one's name, the rows that it learns from, and its keys of the Dispatch section."""
    yield "arvados", [], {"policy": "arvados", "right_size": False}
    for patience in patiences:
        name = f"pack, Patience {patience}"
        keys = {"policy": "pack", "patience": parse_duration(patience)}
        yield name, [], keys | {"right_size": False}
        if any(row.peak_ram for row in rows):
            keys |= {"right_size": True}
            yield f"{name}, RightSize", [], keys
            yield f"{name}, RightSize, learned", rows[::LEARN_FROM_EVERY], keys


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


@click.command()
@click.argument("files", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--menu", type=click.Path(exists=True, path_type=Path), help="[default: EC2's]")
@click.option("--patience", "patiences", multiple=True, default=["0s"])
@click.option("--seed", "seeds", multiple=True, type=int, help="Add made-up workloads.")
@click.option("--jobs", default=2, show_default=True)
def main(files, menu, patiences, seeds, jobs) -> None:
    try:
        named = [(file.stem, read_workload(file)) for file in files]
    except WorkloadError as error:
        raise click.UsageError(str(error)) from None
    for family in workloads.FAMILIES:
        named += [(f"{family}-{seed}", workloads.generate(family, seed)) for seed in seeds]
    ratios = defaultdict(list)
    with ProcessPoolExecutor(jobs) as pool:
        runs = [
            (title, name, pool.submit(play, rows, menu, lessons, keys))
            for title, rows in named
            for name, lessons, keys in variants(rows, patiences)
        ]
        print_row(*HEADING)
        print("|---" * len(HEADING) + "|")
        for title, name, run in runs:
            figures = run.result()
            if name == "arvados":
                baseline = figures
            bill, wait = figures["bill"], figures["wait"]
            ratios[name].append(bill / baseline["bill"])
            waits = f"{wait['mean']:.1f}", wait["p95"], wait["max"]
            longer = f"{figures['run_seconds'] / baseline['run_seconds'] - 1:+.1%}"
            print_row(title, name, f"${bill:.2f}", f"{ratios[name][-1]:.3f}", *waits, longer)
    for name, each in ratios.items():
        print_row(
            f"geometric mean of {len(each)}", name, "", f"{geometric_mean(each):.3f}", *" " * 4
        )


if __name__ == "__main__":
    main()
