"""dispatch simulate"""

from __future__ import annotations

import gc
import json
import sys
from collections import defaultdict
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from dispatch.cli.display import counted, dollars, note, plain, print_table
from dispatch.cli.options import with_settings
from dispatch.model.units import format_duration, parse_duration

if TYPE_CHECKING:
    from dispatch.config.settings import Settings
    from dispatch.sim.schedule import Rental, Schedule
    from dispatch.sim.workload import Workload

INPUT = click.Path(path_type=Path, readable=False)
OUTPUT = click.Path(path_type=Path, dir_okay=False, writable=True, readable=False)
# With the default threshold, the garbage collector would keep scanning the whole queue.
GC_THRESHOLD = 50_000
OTHER_PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".pdf")
MAX_BOOT = 3600
COMPARED = (("arvados", False), ("pack", False), ("pack", True))  # a policy, and RightSize


def _whole_seconds(context: click.Context, option: click.Parameter, text: str) -> int:
    try:
        seconds = parse_duration(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    if not 1 <= seconds <= MAX_BOOT:
        raise click.BadParameter(f"expected from 1s to {format_duration(MAX_BOOT)}")
    return round(seconds)


@click.command()
@click.argument("path", metavar="WORKLOAD", type=INPUT)
@click.option(
    "--policy", type=click.Choice(["pack", "arvados"]), help="In place of Dispatch.Policy."
)
@click.option("--right-size/--no-right-size", default=None, help="In place of Dispatch.RightSize.")
@click.option("--learn-from", type=INPUT, metavar="FILE", help="Start with this workload's sizes.")
@click.option(
    "--boot-time", default="60s", metavar="D", callback=_whole_seconds, help="[default: 60s]"
)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as one JSON object.")
@click.option("--schedule", "schedule_file", type=OUTPUT, help="Write every VM and every start.")
@click.option("--plot", "plot_file", type=OUTPUT, help="Draw VMs, waiting and spend, as SVG.")
@with_settings
def simulate(
    settings: Settings,
    path: Path,
    policy: str | None,
    right_size: bool | None,
    learn_from: Path | None,
    boot_time: int,
    as_json: bool,
    schedule_file: Path | None,
    plot_file: Path | None,
) -> None:
    """Show what a workload would cost, and how long it would wait.

    Runs the dispatcher in virtual time: no cloud is called. WORKLOAD is a Nextflow trace, or a CSV
    file such as `dispatch containers --all --csv` writes.
    """
    from dispatch.sim import simulation
    from dispatch.sim.menu import names_a_type, with_menu
    from dispatch.sim.plot import plot

    if plot_file and plot_file.suffix.lower() in OTHER_PICTURES:
        svg = plain(plot_file.with_suffix(".svg"))
        raise click.UsageError(f"--plot draws SVG only, which any browser shows: name it {svg}")
    _check_outputs([schedule_file, plot_file], [path, learn_from or path, *settings.sources])
    workload, lessons = _load(path), _load(learn_from).rows if learn_from else []
    if learn_from and all(None in (it.peak_ram, it.cpu_seconds) for it in lessons):
        raise click.UsageError(f"{plain(learn_from)} does not say what any container used")
    if not names_a_type(settings):
        settings = with_menu(settings)
        note("no instance types are configured, so these are EC2's, on demand in us-east-1")

    @cache
    def play(policy: str, right_size: bool) -> Schedule:
        rows, variant = workload.rows, settings.with_dispatch(policy=policy, right_size=right_size)
        with click.progressbar(
            length=len(rows),
            label=f"simulating {counted(len(rows))} under {_label(policy, right_size)}",
            file=sys.stderr,
            hidden=as_json,
            update_min_steps=len(rows) // 100 or 1,
        ) as bar:
            done = partial(bar.update, 1)
            return simulation.simulate(rows, variant, done, boot_time, learn_from=lessons)

    gc.set_threshold(GC_THRESHOLD)
    compare = workload.is_trace and not as_json and policy is None and right_size is None
    if right_size is None:
        written = "right_size" in settings.dispatch.model_fields_set
        right_size = (
            settings.dispatch.right_size and settings.standalone if written else bool(lessons)
        )
    schedule = play(policy or settings.dispatch.policy, right_size)
    others = {_label(*it): play(*it) for it in COMPARED} if compare else {}

    if schedule_file:
        _write(schedule_file, schedule.json_lines())
    if plot_file:
        _write(plot_file, [plot(schedule)])
    if as_json:
        click.echo(json.dumps(schedule.figures()))
    else:
        _print_figures(schedule, right_size)
        _print_types(schedule)
        _print_comparison(others)
    if schedule.unsatisfiable:
        row, reason = min(schedule.unsatisfiable.items())
        left_out = counted(len(schedule.unsatisfiable))
        note(f"{left_out} cannot run; the first is data row {row + 1}: {reason}")


def _load(path: Path) -> Workload:
    from dispatch.sim.workload import WorkloadError, load_workload

    try:
        workload = load_workload(path)
    except WorkloadError as error:
        click.echo(plain(error), err=True)
        raise SystemExit(2) from None
    for text in workload.notes:
        note(f"{path}: {text}")
    return workload


def _label(policy: str, right_size: bool) -> str:
    return f"{policy} with RightSize" if right_size else policy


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


def _print_figures(schedule: Schedule, right_size: bool) -> None:
    waits = (f"{name} {format_duration(it)}" for name, it in schedule.waits._asdict().items())
    figures = [
        ("Policy", _label(schedule.policy, right_size)),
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


def _print_comparison(schedules: dict[str, Schedule]) -> None:
    baseline = next((it.bill for it in schedules.values()), 0)
    lines = [
        (
            *(label, dollars(it.bill), f"{it.bill / (baseline or 1):.2f}"),
            *(format_duration(it.waits.mean), format_duration(it.run_seconds)),
            len(it.placements) - len(it.first_attempts),
        )
        for label, it in schedules.items()
    ]
    if lines:
        click.echo()
        print_table(["POLICY", "BILL", "RATIO", "MEAN WAIT", "RUN TIME", "RERUNS"], lines)
