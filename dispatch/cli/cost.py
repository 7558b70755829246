"""dispatch cost"""

from typing import TYPE_CHECKING, Any

import click

from dispatch.cli.client import controller_client
from dispatch.cli.display import dollars, print_json, print_table
from dispatch.cli.options import with_settings
from dispatch.client.routes import batch_counts

if TYPE_CHECKING:
    from dispatch.config.settings import Settings


@click.command()
@click.option("--batch", metavar="NAME", help="Only what this batch's containers were charged.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, in dollars.")
@with_settings
def cost(settings: "Settings", batch: str | None, as_json: bool) -> None:
    """Show what has been spent, by batch and instance type."""
    client = controller_client(settings)
    spent = client.get("/dispatch/v1/cost", batch=batch)
    if batch is not None and not spent["by_batch"]:
        batch_counts(client, batch)  # a mistyped name must not pass for a batch that was free
    if as_json:
        print_json(spent)
    elif batch is None:
        print_bill(spent)
    else:
        _print_types(spent, ("total",))


def print_bill(spent: dict[str, Any]) -> None:
    _print_batches(spent)
    click.echo()
    _print_types(spent, ("containers", "boot", "idle", "total"))


def _print_batches(spent: dict[str, Any]) -> None:
    highest_first = sorted(spent["by_batch"].items(), key=lambda pair: -pair[1])
    rows = [(name or "(no batch)", amount) for name, amount in highest_first]
    rows += [("(boot)", spent["boot"]), ("(idle)", spent["idle"]), ("total", spent["total"])]
    print_table(
        ["BATCH", "COST", "SHARE"],
        [(name, dollars(amount), f"{amount / (spent['total'] or 1):.0%}") for name, amount in rows],
    )


def _print_types(spent: dict[str, Any], parts: tuple[str, ...]) -> None:
    rows = [*spent["by_type"].items(), ("total", spent)]
    print_table(
        ["TYPE", *map(str.upper, parts)],
        [(name, *(dollars(amounts[part]) for part in parts)) for name, amounts in rows],
    )
