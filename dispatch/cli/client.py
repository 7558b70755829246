"""How commands reach the running service."""

from typing import TYPE_CHECKING

from dispatch.cli.display import note
from dispatch.client.connection import Connection
from dispatch.client.discovery import find_service

if TYPE_CHECKING:
    from dispatch.config.settings import Settings


def management_client(settings: "Settings") -> Connection:
    return find_service(settings, management=True)


def controller_client(settings: "Settings", patient: bool = False) -> Connection:
    connection = find_service(settings, patient=patient)
    connection.on_lost = lambda: note("lost the service; waiting for it to come back")
    return connection
