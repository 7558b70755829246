"""dispatch wait, cancel and retry: the commands that take UUIDs or a batch."""

import shlex
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from dispatch.cli.client import controller_client, team_option
from dispatch.cli.display import counted, note
from dispatch.cli.options import with_settings
from dispatch.cli.progress import Counts, Steps, progress_bar, progress_lines
from dispatch.client import routes
from dispatch.client.connection import Connection, ServiceError
from dispatch.client.routes import PAGE, Action, Record, batch_counts, page

if TYPE_CHECKING:
    from dispatch.config.settings import Settings


def uuids_or_batch(command: Callable[..., None]) -> Callable[..., None]:
    @click.argument("uuids", metavar="[UUID]...", nargs=-1)
    @click.option("--batch", metavar="NAME", help="Every container of this batch.")
    @wraps(command)
    def checked(uuids: tuple[str, ...], batch: str | None, **others: Any) -> None:
        if bool(uuids) == (batch is not None):
            raise click.UsageError("name either some UUIDs or a --batch")
        command(uuids=list(dict.fromkeys(uuids)), batch=batch, **others)

    return checked


@click.command()
@uuids_or_batch
@team_option
@with_settings
def cancel(settings: "Settings", uuids: list[str], batch: str | None) -> None:
    """Cancel containers.

    One that runs is sent TERM, and KILL after its stop timeout.
    """
    click.echo(f"cancelled {counted(_change(settings, 'cancel', uuids, batch))}")


@click.command()
@uuids_or_batch
@team_option
@with_settings
def retry(settings: "Settings", uuids: list[str], batch: str | None) -> None:
    """Queue failed or cancelled containers again.

    They keep their UUIDs. Those that failed only because they depend on these are queued too.
    """
    queued = _change(settings, "retry", uuids, batch)
    click.echo(f"queued {counted(queued)} again")
    if queued < max(len(uuids), 1):
        note(
            "one that succeeded, or that still waits, runs or is stopping, is left as it is; "
            "so is one whose dependency has failed, until that is retried"
        )


def _change(settings: "Settings", action: Action, uuids: list[str], batch: str | None) -> int:
    client = controller_client(settings)
    if batch is None:
        return routes.change(client, action, uuids)
    total = batch_counts(client, batch)["total"]  # a mistyped name must not pass for success
    try:
        with progress_lines() as show:
            for changed in routes.change_batch(client, action, batch):
                if routes.CHANGES_PER_REQUEST <= changed < total:
                    show(f"{changed:,} so far, of at most {total:,}")
    except KeyboardInterrupt:
        note("a part of the batch may have been changed; to change the rest, run this again")
        raise
    return changed


@click.command()
@uuids_or_batch
@team_option
@with_settings
def wait(settings: "Settings", uuids: list[str], batch: str | None) -> None:
    """Wait for containers to end.

    Exits with 0 if all were Complete with exit code 0, and else with 1.
    """
    client = controller_client(settings, patient=True)
    updates = _of_uuids(client, uuids) if batch is None else _of_batch(client, batch)
    counts, pause = next(updates), 0.05
    steps = Steps(client, batch)
    with progress_bar(steps) if sys.stderr.isatty() else progress_lines(steps) as show:
        while counts.ended < sum(counts):
            show(counts)
            time.sleep(pause)
            counts, pause = next(updates), min(pause * 1.2, 1)
    click.echo(counts)
    for line in steps.lines(fresh=True):
        click.echo(line, err=True)
    if counts.failed or counts.cancelled:
        scope = "" if batch is None else f" --batch {shlex.quote(batch)}"
        note(f"to see why: dispatch containers --failed{scope}")
        raise SystemExit(1)


def _of_batch(client: Connection, batch: str) -> Iterator[Counts]:
    while True:
        yield Counts.of(batch_counts(client, batch))


def _of_uuids(client: Connection, uuids: Sequence[str]) -> Iterator[Counts]:
    """Reads each container once, and from then on only the records that have changed."""
    select = ["state", "exit_code", "revision"]
    newest = page(client, [], select, "revision desc", limit=1)
    revision = newest[0]["revision"] if newest else 0
    outcomes = {
        record["uuid"]: _outcome(record)
        for start in range(0, len(uuids), PAGE)
        for record in _named(client, uuids[start : start + PAGE], select)
    }
    while True:
        yield Counts(**Counter(outcomes.values()))
        while changed := page(client, [("revision", ">", revision)], select, "revision"):
            revision = changed[-1]["revision"]
            outcomes |= {
                each["uuid"]: _outcome(each) for each in changed if each["uuid"] in outcomes
            }
            if len(changed) < PAGE // 2:
                break  # a busy queue never gives an empty page


def _named(client: Connection, uuids: Sequence[str], select: Sequence[str]) -> Iterator[Record]:
    missing = set(uuids)
    while missing:
        records = page(client, [("uuid", "in", sorted(missing))], select)
        if not records:
            raise ServiceError(f"there is no container {min(missing)!r}")
        missing -= {record["uuid"] for record in records}
        yield from records


def _outcome(record: Record) -> str:
    if record["state"] == "Cancelled":
        return "cancelled"
    if record["state"] == "Complete":
        return "succeeded" if record["exit_code"] == 0 else "failed"
    return "waiting" if record["state"] == "Queued" else "running"
