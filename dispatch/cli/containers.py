"""dispatch containers"""

import csv
import json
import math
import shlex
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING

import click

from dispatch.cli.client import controller_client, management_client, team_option
from dispatch.cli.display import counted, dollars, note, plain, print_table
from dispatch.cli.options import with_settings
from dispatch.cli.progress import Steps
from dispatch.cli.records import DEPENDENCY_FIELDS, dependency_status, why_it_ended
from dispatch.client.connection import Connection, Refused
from dispatch.client.routes import FINAL, Filter, Record, batch_counts, every, unfinished
from dispatch.model.units import format_duration, format_size

if TYPE_CHECKING:
    from dispatch.config.settings import Settings

TABLE_FIELDS = ("name", "batch", "command", "state", "ending", "attempts", "cost", "array_index")
QUEUE_FIELDS = (
    *("name", "batch", "command", "state", "priority", "runtime_constraints"),
    *DEPENDENCY_FIELDS,
)
PHASES = {"Queued": "waiting", "Locked": "starting", "Running": "running"}
WORKLOAD_FIELDS = (
    *("kind", "runtime_constraints", "mounts", "attempts"),
    *("submitted_priority", "submitted_uptime"),
)
WORKLOAD_COLUMNS = (
    *("submit_s", "runtime_s", "vcpus", "ram_bytes", "scratch_bytes", "gpus", "priority", "kind"),
)
USE_COLUMNS = ("peak_ram", "cpu_seconds", "peak_scratch", "peak_vram", "gpu_seconds")
NAME_WIDTH = 32
MAX_CAUSES_SHOWN = 5
MIN_UNREAD = 1000  # fewer may only have come and gone during the listing


@click.command()
@click.option("--all", "everything", is_flag=True, help="Those that have ended too.")
@click.option("--failed", is_flag=True, help="Those that failed or were cancelled, and why.")
@click.option("--batch", metavar="NAME", help="Only this batch.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--csv", "as_csv", is_flag=True, help="Print those that ran, for `simulate`.")
@team_option
@with_settings
def containers(
    settings: "Settings",
    everything: bool,
    failed: bool,
    batch: str | None,
    as_json: bool,
    as_csv: bool,
) -> None:
    """List the containers that wait or run."""
    if everything and failed:
        raise click.UsageError("choose one of --all and --failed")
    if as_json and as_csv:
        raise click.UsageError("choose one of --json and --csv")
    if not (everything or failed or as_csv or batch is not None):
        client = management_client(settings)
        entries = _queue(client, settings.standalone)
        entries = _noting_unread(client, entries) if settings.standalone else entries
        (_print_items if as_json else _print_queue)(entries)
        return

    client = controller_client(settings)
    filters: list[Filter] = [("failed", "=", True)] if failed else []
    if batch is not None:
        total = batch_counts(client, batch)["total"]
        filters.append(("batch", "=", batch))
        if not (everything or failed or as_csv):
            filters.append(("state", "not in", FINAL))
            note(f"with --all, this lists all {counted(total)} of the batch, ended or not")
    if as_csv:
        _print_workload(every(client, filters, WORKLOAD_FIELDS))
    elif as_json:
        _print_items(every(client, filters, None))
    else:
        _print_records(every(client, filters, TABLE_FIELDS), failed)
        for line in Steps(client, batch).lines():
            click.echo(line, err=True)


def _queue(client: Connection, standalone: bool) -> Iterator[Record]:
    """The scheduler's entries, and then those that it does not see: they wait for others."""
    filters: list[Filter] = [("state", "=", "Queued"), ("unmet_dependencies", ">", 0)]
    try:
        yield from client.items("/arvados/v1/dispatch/containers")
    except Refused as refusal:
        if refusal.status != 403 or not standalone:
            raise
        # $DISPATCH_TOKEN may be the root token, which reads records but not the scheduler.
        filters = [("state", "not in", FINAL)]
    if standalone:
        for record in every(client, filters, QUEUE_FIELDS):
            status = {"phase": PHASES[record["state"]], "scheduling_status": ""}
            status |= dependency_status(record) if record["unmet_dependencies"] else {}
            yield {"container": record, "instance": None, **status}


def _noting_unread(client: Connection, entries: Iterable[Record]) -> Iterator[Record]:
    """After a restart or a large submission, the scheduler takes a while to read the queue."""
    before, listed = unfinished(client), 0
    for entry in entries:
        listed += 1
        yield entry
    if (unread := min(before, unfinished(client)) - listed) >= MIN_UNREAD:
        note(f"{unread:,} more are queued, which the scheduler has yet to read; --all lists them")


def _print_queue(entries: Iterable[Record]) -> None:
    heading = ["UUID", "NAME", "BATCH", "PHASE", "VCPUS", "RAM", "GPUS", "INSTANCE", "STATUS"]
    print_table(heading, map(_queue_row, entries))


def _queue_row(entry: Record) -> list[object]:
    container = entry["container"]
    constraints = container["runtime_constraints"]
    return [
        container["uuid"],
        _label(container),
        container.get("batch", ""),
        entry.get("phase") or container["state"],
        constraints["vcpus"],
        format_size(constraints["ram"]),
        _gpus(container) or "",
        entry.get("instance") or "",
        entry["scheduling_status"],
    ]


def _print_records(records: Iterable[Record], count_causes: bool) -> None:
    causes: Counter[object] = Counter()

    def rows() -> Iterator[list[object]]:
        for row in map(_record_row, records):
            causes[row[-1]] += 1
            yield row

    print_table(["UUID", "NAME", "BATCH", "STATE", "ATTEMPTS", "TIME", "COST", "ENDING"], rows())
    if count_causes and causes:
        note(f"{counted(causes.total())} failed; `dispatch logs UUID` has the output of each")
        for cause, count in causes.most_common(MAX_CAUSES_SHOWN):
            click.echo(f"{count:>9,}  {plain(cause)}", err=True)


def _record_row(record: Record) -> list[object]:
    attempts = record["attempts"]
    return [
        record["uuid"],
        _label(record),
        record["batch"],
        record["state"],
        len(attempts),
        format_duration(sum(attempt["seconds"] for attempt in attempts)) if attempts else "",
        dollars(record["cost"]),
        why_it_ended(record["ending"]) if record["ending"] else "",
    ]


def _label(record: Record) -> str:
    """Its name, or else the start of its command."""
    command = shlex.join(record.get("command") or ())
    short = command if len(command) <= NAME_WIDTH else f"{command[: NAME_WIDTH - 3]}..."
    index = record.get("array_index")
    return (record.get("name") or short) + ("" if index is None else f"[{index}]")


def _gpus(record: Record) -> int:
    return int((record["runtime_constraints"].get("gpu") or {}).get("device_count", 0))


def _print_items(records: Iterable[Record]) -> None:
    """One at a time: a long history need not fit in memory."""
    rest = iter(records)
    first = list(islice(rest, 1))  # if the service cannot be reached, nothing is printed
    sys.stdout.write('{"items": [')
    for number, record in enumerate(chain(first, rest)):
        sys.stdout.write(f"{',' if number else ''}\n{json.dumps(record)}")
    sys.stdout.write("\n]}\n")


def _print_workload(records: Iterable[Record]) -> None:
    writer = csv.writer(click.open_file("-", "w", encoding="utf-8"), lineterminator="\n")
    writer.writerow(WORKLOAD_COLUMNS + USE_COLUMNS)
    start = None
    for record in records:
        runs = [each for each in record["attempts"] if each["started_at"] and each["ending"]]
        if not runs:
            continue
        start = record["submitted_uptime"] if start is None else start
        kind = plain(record["kind"])
        writer.writerow(
            [
                round(record["submitted_uptime"] - start),
                max(1, round(runs[-1]["seconds"])),
                math.ceil(record["runtime_constraints"]["vcpus"]),
                record["runtime_constraints"]["ram"],
                sum(mount["capacity"] for mount in record["mounts"].values()),
                _gpus(record),
                record["submitted_priority"],
                # A spreadsheet would run it as a formula.
                f"'{kind}" if kind.lstrip().startswith(("=", "+", "-", "@")) else kind,
                *(runs[-1][name] for name in USE_COLUMNS),
            ]
        )
