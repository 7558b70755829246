"""How commands reach the running service."""

from typing import TYPE_CHECKING

import click

from dispatch.cli.display import note
from dispatch.client.connection import Connection
from dispatch.client.discovery import find_service

if TYPE_CHECKING:
    from dispatch.config.settings import Settings


team_option = click.option(
    "--team",
    metavar="NAME",
    expose_value=False,
    callback=lambda context, _, team: context.meta.update(team=team),
    help="For an admin: act as this team.",
)


def _as_chosen_team(connection: Connection) -> Connection:
    context = click.get_current_context(silent=True)
    connection.team = context.meta.get("team") if context else None
    return connection


def management_client(settings: "Settings") -> Connection:
    return _as_chosen_team(find_service(settings, management=True))


def controller_client(settings: "Settings", patient: bool = False) -> Connection:
    connection = find_service(settings, patient=patient)
    connection.on_lost = lambda: note("lost the service; waiting for it to come back")
    return _as_chosen_team(connection)
