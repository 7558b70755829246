"""The built-in controller's public routes, for the service's HTTP server."""

from collections.abc import Callable

from aiohttp import web

from dispatch.config.credentials import Credentials
from dispatch.config.settings import Settings
from dispatch.controller.arvados_api import ArvadosApi
from dispatch.controller.http import MAX_BODY, definitions
from dispatch.controller.store import Store
from dispatch.controller.user_api import UserApi

__all__ = ["MAX_BODY", "controller_routes"]


def controller_routes(
    store: Store, credentials: Credentials, settings: Callable[[], Settings]
) -> list[web.RouteDef]:
    """`settings` gives those in force now, since a reload may add secrets."""
    routes = [
        *ArvadosApi(store.database, store.lock_holder, store.limits).routes(),
        *UserApi(store.database, store.notifier, settings).routes(),
    ]
    return definitions(routes, credentials)
