"""dispatch sizes"""

from typing import TYPE_CHECKING

import click

from dispatch.cli.client import controller_client, team_option
from dispatch.cli.display import dollars, note, print_json, print_table
from dispatch.cli.options import with_settings
from dispatch.client.routes import Record, batch_counts
from dispatch.model.units import format_size

if TYPE_CHECKING:
    from dispatch.config.settings import Settings

HEADING = ("KIND", "RUNS", "ASKED", "USED", "SUGGESTED", "COST", "SAVING", "NOTE")


@click.command()
@click.option("--batch", metavar="NAME", help="Only this batch's containers.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, in bytes and dollars.")
@team_option
@with_settings
def sizes(settings: "Settings", batch: str | None, as_json: bool) -> None:
    """Show what each kind asked for and used, and what less would save."""
    client = controller_client(settings)
    if batch is not None:
        batch_counts(client, batch)  # refuses a mistyped name
    report = client.get("/dispatch/v1/sizes", batch=batch)
    if as_json:
        print_json(report)
    elif items := report["items"]:
        totals = (dollars(sum(it[name] for it in items)) for name in ("cost", "saving"))
        print_table(HEADING, [*map(_row, items), ("total", "", "", "", "", *totals, "")])
        note("sizes are vCPUs/RAM; USED is the mean of vCPUs and the peak of RAM")
    else:
        note("no container that has a --name or a --kind has succeeded and been measured yet")


def _row(item: Record) -> list[object]:
    amounts = (item[name] for name in ("asked", "used", "suggested"))
    return [
        f"{item['team']}/{item['kind']}" if item["team"] else item["kind"],
        f"{item['containers']:,}",
        *(f"{round(it['vcpus'], 2):g}/{format_size(it['ram'])}" for it in amounts),
        dollars(item["cost"]),
        dollars(item["saving"]),
        item["reason"] if item["suggested"] == item["asked"] else "",
    ]
