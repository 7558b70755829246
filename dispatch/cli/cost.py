"""dispatch cost"""

from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from dispatch.cli.client import controller_client, team_option
from dispatch.cli.display import dollars, print_json, print_table
from dispatch.cli.options import with_settings
from dispatch.client.routes import batch_counts

if TYPE_CHECKING:
    from dispatch.config.settings import Settings

DAY = click.DateTime(["%Y-%m-%d"])


@click.command()
@click.option("--batch", metavar="NAME", help="Only what this batch's containers were charged.")
@click.option("--label", metavar="K=V", multiple=True, help="Only containers with this label.")
@click.option("--by-label", metavar="K", help="Divide it by the values of this label.")
@click.option("--since", type=DAY, metavar="YYYY-MM-DD", help="From this day on, in UTC.")
@click.option("--until", type=DAY, metavar="YYYY-MM-DD", help="Up to and including this day.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, in dollars.")
@team_option
@with_settings
def cost(
    settings: "Settings",
    batch: str | None,
    label: tuple[str, ...],
    by_label: str | None,
    as_json: bool,
    **days: datetime | None,
) -> None:
    """Show what has been spent, by team, batch and instance type."""
    client = controller_client(settings)
    given = {name: day.date().isoformat() for name, day in days.items() if day}
    spent = client.get(
        "/dispatch/v1/cost", batch=batch, label=label or None, by_label=by_label, **given
    )
    if batch is not None and not (spent["by_batch"] or label or given):
        batch_counts(client, batch)  # a mistyped name must not pass for a batch that was free
    if as_json:
        print_json(spent)
    elif by_label is not None:
        _print_shares(spent, by_label, spent["by_label"], "(no label)")
    elif batch is None:
        print_bill(spent)
    else:
        _print_types(spent, ("total",))


def print_bill(spent: dict[str, Any]) -> None:
    if any(spent["by_team"].keys()):
        _print_shares(spent, "TEAM", spent["by_team"], "(no team)")
        click.echo()
    _print_shares(spent, "BATCH", spent["by_batch"], "(no batch)")
    click.echo()
    _print_types(spent, ("containers", "boot", "idle", "total"))


def _print_shares(
    spent: dict[str, Any], heading: str, amounts: Mapping[str, float], unnamed: str
) -> None:
    highest_first = sorted(amounts.items(), key=lambda pair: -pair[1])
    rows = [(name or unnamed, amount) for name, amount in highest_first]
    if spent["boot"] or spent["idle"]:
        rows += [("(boot)", spent["boot"]), ("(idle)", spent["idle"])]
    rows.append(("total", spent["total"]))
    print_table(
        [heading.upper(), "COST", "SHARE"],
        [(name, dollars(amount), f"{amount / (spent['total'] or 1):.0%}") for name, amount in rows],
    )


def _print_types(spent: dict[str, Any], parts: tuple[str, ...]) -> None:
    rows = [*spent["by_type"].items(), ("total", spent)]
    print_table(
        ["TYPE", *map(str.upper, parts)],
        [(name, *(dollars(amounts[part]) for part in parts)) for name, amounts in rows],
    )
