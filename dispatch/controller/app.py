"""The built-in controller's public routes, for the service's HTTP server."""

from collections.abc import Callable

from aiohttp import web

from dispatch.config.credentials import Credentials
from dispatch.config.settings import Settings
from dispatch.controller.arvados_api import ArvadosApi
from dispatch.controller.auth import Authenticator
from dispatch.controller.budgets import BudgetApi
from dispatch.controller.file_api import FileApi
from dispatch.controller.http import MAX_BODY, Guard
from dispatch.controller.store import Store
from dispatch.controller.tes.api import TesApi
from dispatch.controller.user_api import UserApi

__all__ = ["MAX_BODY", "controller_routes", "make_guard"]


def make_guard(store: Store, credentials: Credentials, settings: Callable[[], Settings]) -> Guard:
    auth = Authenticator(
        credentials.management_token, credentials.root_token, store.tokens.issued, settings
    )
    return Guard(auth, store.database, settings)


def controller_routes(store: Store, guard: Guard) -> list[web.RouteDef]:
    store.files.settings = guard.settings
    routes = [
        *ArvadosApi(store.database, store.lock_holder, store.limits).routes(),
        *UserApi(store.database, store.notifier).routes(),
        *BudgetApi(store.database).routes(),
        *FileApi(store.files).routes(),
        *TesApi(store.database, store.files).routes(),
        *store.tokens.routes(),
    ]
    return guard.definitions(routes)
