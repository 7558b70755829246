"""The management API, the metrics and the dashboard, as routes for the service's HTTP server."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

from aiohttp import web

from dispatch.api.arvados_metrics import arvados_metrics
from dispatch.api.dashboard.files import page_routes
from dispatch.api.dashboard.routes import Dashboard
from dispatch.api.exposition import Family, as_json, as_text
from dispatch.api.http import guarded, reply
from dispatch.api.management import Management
from dispatch.api.own_metrics import own_metrics
from dispatch.controller.auth import Access, Authenticator
from dispatch.controller.store import Store
from dispatch.scheduler.dispatcher import Dispatcher

BASE = "/arvados/v1/dispatch"
TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


@asynccontextmanager
async def open_management(
    dispatcher: Dispatcher,
    auth: Authenticator,
    more_metrics: Callable[[], Iterable[Family]] = list,
    store: Store | None = None,
) -> AsyncIterator[list[web.RouteDef]]:
    """A blank ManagementToken closes every route that has data."""
    management, dashboard = Management(dispatcher), Dashboard(dispatcher, store)
    pulse = dashboard.pulse

    async def families() -> list[Family]:
        return [
            *await arvados_metrics(dispatcher),
            *await own_metrics(dispatcher, pulse.lag),
            *more_metrics(),
        ]

    async def metrics(request: web.Request) -> web.Response:
        return web.Response(body=as_text(await families()), headers={"Content-Type": TEXT_FORMAT})

    async def metrics_json(request: web.Request) -> web.Response:
        return reply(as_json(await families()))

    routes = [
        ("GET", f"{BASE}/containers", management.containers, Access.READ),
        ("GET", f"{BASE}/container", management.container, Access.READ),
        ("POST", f"{BASE}/containers/kill", management.kill_container, Access.CANCEL),
        ("GET", f"{BASE}/instances", management.instances, Access.OPERATE),
        (
            "POST",
            f"{BASE}/instances/{{action:hold|drain|run|kill}}",
            management.act_on_instance,
            Access.OPERATE,
        ),
        ("GET", "/metrics", metrics, Access.OPERATE),
        ("GET", "/metrics.json", metrics_json, Access.OPERATE),
        *dashboard.routes(),
    ]
    watching = asyncio.create_task(pulse.run(), name="pulse")
    # Not a TaskGroup, which would wrap the errors of the caller's body as well.
    owner = asyncio.current_task()
    watching.add_done_callback(lambda task: task.cancelled() or (owner and owner.cancel()))
    try:
        yield [
            *(
                web.route(method, path, guarded(handler, auth, access))
                for method, path, handler, access in routes
            ),
            web.get("/_health/ping", guarded(management.health, auth, Access.READ, strict=True)),
            web.route("*", f"/{BASE}/{{rest:.*}}", _without_double_slash),
            *page_routes(),
        ]
    finally:
        watching.cancel()
        await asyncio.wait([watching])
        if not watching.cancelled():
            watching.result()


async def _without_double_slash(request: web.Request) -> web.Response:
    """`arvados-server instance` puts a slash after a URL that already ends in one."""
    raise web.HTTPTemporaryRedirect(request.raw_path[1:])
