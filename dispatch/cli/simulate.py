"""dispatch simulate"""

from __future__ import annotations

import gc
import json
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from dispatch.cli.display import counted, dollars, note, plain, print_table
from dispatch.cli.options import with_settings

if TYPE_CHECKING:
    from dispatch.config.settings import Settings
    from dispatch.sim.schedule import Rental, Schedule

OUTPUT = click.Path(path_type=Path, dir_okay=False, writable=True, readable=False)
# With the default threshold, the garbage collector would keep scanning the whole queue.
GC_THRESHOLD = 50_000
OTHER_PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".pdf")


@click.command()
@click.argument("workload", metavar="WORKLOAD.csv", type=click.Path(path_type=Path, readable=False))
@click.option(
    "--policy", type=click.Choice(["pack", "arvados"]), help="In place of Dispatch.Policy."
)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as one JSON object.")
@click.option("--schedule", "schedule_file", type=OUTPUT, help="Write every VM and every start.")
@click.option("--plot", "plot_file", type=OUTPUT, help="Draw VMs, waiting and spend, as SVG.")
@with_settings
def simulate(
    settings: Settings,
    workload: Path,
    policy: str | None,
    as_json: bool,
    schedule_file: Path | None,
    plot_file: Path | None,
) -> None:
    """Show what a workload would cost, and how long it would wait.

    Runs the dispatcher in virtual time: no cloud is called. `dispatch containers --all --csv`
    writes your own history as a workload.
    """
    from dispatch.sim import simulation
    from dispatch.sim.plot import plot
    from dispatch.sim.workload import WorkloadError, read_workload

    if plot_file and plot_file.suffix.lower() in OTHER_PICTURES:
        svg = plain(plot_file.with_suffix(".svg"))
        raise click.UsageError(f"--plot draws SVG only, which any browser shows: name it {svg}")
    _check_outputs([schedule_file, plot_file], inputs=[workload, *settings.sources])
    try:
        rows = read_workload(workload)
    except WorkloadError as error:
        click.echo(plain(error), err=True)
        raise SystemExit(2) from None
    if policy:
        section = settings.dispatch.model_copy(update={"policy": policy})
        settings = settings.model_copy(update={"dispatch": section})

    gc.set_threshold(GC_THRESHOLD)
    with click.progressbar(
        length=len(rows),
        label=f"simulating {counted(len(rows))}",
        file=sys.stderr,
        hidden=as_json,
        update_min_steps=len(rows) // 100 or 1,
    ) as bar:
        schedule = simulation.simulate(rows, settings, lambda: bar.update(1))

    if schedule_file:
        _write(schedule_file, schedule.json_lines())
    if plot_file:
        _write(plot_file, [plot(schedule)])
    if as_json:
        click.echo(json.dumps(schedule.figures()))
    else:
        _print_figures(schedule)
        _print_types(schedule)
    if schedule.unsatisfiable:
        row, reason = min(schedule.unsatisfiable.items())
        left_out = counted(len(schedule.unsatisfiable))
        note(f"{left_out} cannot run; the first is data row {row + 1}: {reason}")


def _check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path]) -> None:
    """Called first, so that a bad path does not waste a simulation that may take minutes."""
    taken = {path.resolve() for path in inputs}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise click.UsageError(f"{plain(path)} is named twice, and would be overwritten")
        if not path.parent.is_dir():
            raise click.UsageError(f"cannot write {plain(path)}: there is no such directory")
        taken.add(path.resolve())


def _write(path: Path, parts: Iterable[str]) -> None:
    try:
        with path.open("w", encoding="utf-8") as file:
            file.writelines(parts)
    except OSError as error:
        raise click.ClickException(f"cannot write {plain(path)}: {error.strerror}") from None


def _print_figures(schedule: Schedule) -> None:
    from dispatch.model.units import format_duration

    waits = (f"{name} {format_duration(it)}" for name, it in schedule.waits._asdict().items())
    figures = [
        ("Policy", schedule.policy),
        ("Containers", f"{len(schedule.rows):,}"),
        ("Unsatisfiable", f"{len(schedule.unsatisfiable):,}"),
        ("Instances", f"{len(schedule.rentals):,}"),
        ("Bill", dollars(schedule.bill)),
        ("Wait", ", ".join(waits)),
        ("Makespan", format_duration(schedule.makespan)),
    ]
    print_table(None, figures)


def _print_types(schedule: Schedule) -> None:
    by_type: defaultdict[str, list[Rental]] = defaultdict(list)
    for rental in schedule.rentals:
        by_type[rental.type.name].append(rental)
    totals = [
        (sum(it.cost for it in each), name, len(each), sum(it.billed_seconds for it in each))
        for name, each in by_type.items()
    ]
    lines = [
        (name, f"{count:,}", f"{seconds / 3600:,.2f}", dollars(cost))
        for cost, name, count, seconds in sorted(totals, reverse=True)
    ]
    if lines:
        click.echo()
        print_table(["TYPE", "INSTANCES", "HOURS", "COST"], lines)
