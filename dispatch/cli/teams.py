"""dispatch token and dispatch budget"""

from typing import TYPE_CHECKING
from urllib.parse import quote

import click

from dispatch.cli.client import controller_client, team_option
from dispatch.cli.display import dollars, note, plain, print_json, print_table
from dispatch.cli.options import Dollars, with_settings

if TYPE_CHECKING:
    from dispatch.config.settings import Settings

TOKENS, BUDGETS = "/dispatch/v1/tokens", "/dispatch/v1/budgets"


@click.group()
def token() -> None:
    """Create, list and revoke the tokens of teams."""


@token.command()
@click.argument("name")
@click.option("--team", default="", metavar="TEAM", help="One of Dispatch.Teams.")
@click.option(
    "--role",
    type=click.Choice(["user", "viewer", "admin"], case_sensitive=False),
    default="user",
    show_default=True,
    help="A viewer only reads. An admin may do anything, in every team.",
)
@with_settings
def create(settings: "Settings", name: str, team: str, role: str) -> None:
    """Print a new token. NAME says in the log who used it."""
    if not team and role != "admin":
        raise click.UsageError(f"a {role} needs a --team")
    new = {"name": name, "team": team, "role": role}
    click.echo(controller_client(settings).post(TOKENS, new)["token"])
    note("it cannot be shown again; its holder sets $DISPATCH_TOKEN to it")


@token.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@with_settings
def list_tokens(settings: "Settings", as_json: bool) -> None:
    """List the tokens' names, teams and roles."""
    found = controller_client(settings).get(TOKENS)
    if as_json:
        print_json(found)
        return
    print_table(
        ["NAME", "TEAM", "ROLE", "CREATED", "BY"],
        [
            (it["name"], it["team"], it["role"], it["created_at"][:10], it["created_by"])
            for it in found["items"]
        ],
    )


@token.command()
@click.argument("name")
@with_settings
def revoke(settings: "Settings", name: str) -> None:
    """Make a token useless at once. Its containers go on."""
    path = f"{TOKENS}/{quote(name or ' ', safe='', errors='replace')}"
    controller_client(settings).send("DELETE", path)
    click.echo(f"revoked {plain(name)}")


@click.command()
@click.argument("amount", metavar="[DOLLARS]", type=Dollars(), required=False)
@click.option("--batch", metavar="NAME", help="Only this batch.")
@click.option("--remove", is_flag=True, help="Let the batch spend any amount.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, in dollars.")
@team_option
@with_settings
def budget(
    settings: "Settings", amount: float | None, batch: str | None, remove: bool, as_json: bool
) -> None:
    """Show the budgets, or change a batch's.

    \b
    dispatch budget --batch monday 50
    """
    client = controller_client(settings)
    if amount or remove:
        if not batch or (amount and remove):
            raise click.UsageError("name a --batch, and either DOLLARS or --remove")
        client.post(BUDGETS, {"batch": batch, "budget": amount})
    items = [it for it in client.get(BUDGETS)["items"] if batch in (None, it["batch"])]
    if as_json:
        print_json({"items": items})
        return
    print_table(
        ["TEAM", "BATCH", "BUDGET", "SPENT", "USED"],
        [
            (
                it["team"],
                it["batch"] or "(this month)",
                dollars(it["budget"]),
                dollars(it["spent"]),
                f"{it['spent'] / it['budget']:.0%}",
            )
            for it in items
        ],
    )
