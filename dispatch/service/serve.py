"""The service: the dispatcher on its real adapters, behind one HTTP server."""

import asyncio
import resource
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from random import SystemRandom
from typing import NamedTuple

import structlog
from aiohttp import web

from dispatch.api.app import open_management
from dispatch.api.exposition import Family
from dispatch.api.services import ServicesApi
from dispatch.api.terminals import terminal_routes
from dispatch.backends.arvados.client import ArvadosClient
from dispatch.backends.connect import connector, make_backend, public_key
from dispatch.backends.native.services import ServiceController
from dispatch.cloud.drivers import make_cloud
from dispatch.config.credentials import FILE_NAME, Credentials, ensure_credentials, read_root_token
from dispatch.config.errors import ConfigError
from dispatch.config.load import load_settings
from dispatch.config.servable import check_servable
from dispatch.config.settings import Settings
from dispatch.controller.app import MAX_BODY, controller_routes, make_guard
from dispatch.controller.auth import Authenticator
from dispatch.controller.errors import Disconnected, InUse, Unavailable
from dispatch.controller.services.store import StoredServices
from dispatch.controller.store import Store, open_store
from dispatch.model.clock import Clock
from dispatch.scheduler.dispatcher import Dispatcher
from dispatch.service.heap import tend_heap
from dispatch.service.listen import listen, runner_of
from dispatch.service.locks import sole_dispatcher
from dispatch.service.spending import follow_spending, load_spending
from dispatch.service.spot_prices import run_at_spot_prices
from dispatch.service.systemd import notify

log = structlog.get_logger()

RELOADED = {"daemons", "secrets", "teams"}  # the keys of Dispatch that SIGHUP reads again
STANDBY_INTERVAL = 1.0


class Service(NamedTuple):
    dispatcher: Dispatcher
    controller: Store | ArvadosClient
    credentials: Credentials
    url: str
    services: ServiceController | None


async def serve(settings: Settings) -> None:
    """Runs until SIGTERM or SIGINT, which leave the VMs and their containers running."""
    loop, this = asyncio.get_running_loop(), asyncio.current_task()
    assert this
    sighup = asyncio.Event()
    loop.add_signal_handler(signal.SIGHUP, sighup.set)
    for stop in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(stop, this.cancel)
    with suppress(asyncio.CancelledError):
        await _serve_or_stand_by(settings, sighup)
    log.info("stopped; instances and containers are left running")


async def _serve_or_stand_by(settings: Settings, sighup: asyncio.Event) -> None:
    """With PostgreSQL, it is a standby whenever it does not hold the database's lock."""
    check_servable(settings)
    for warning in settings.warnings:
        log.warning("configuration", Warning=str(warning))
    reason = ""
    while True:
        service = None
        try:
            async with open_service(settings) as service:
                await _run(service, sighup)
        except Unavailable as error:
            # Before the database has ever answered, its URL or password may simply be wrong.
            if not (reason or service or isinstance(error, InUse)):
                raise
            if str(error) != reason:
                reason = str(error)
                log.warning("standing by", Reason=reason)
                notify("READY=1")
        settings = service.dispatcher.settings if service else settings
        await asyncio.sleep(STANDBY_INTERVAL)


async def _run(service: Service, sighup: asyncio.Event) -> None:
    settings = service.dispatcher.settings

    def workload() -> int:
        return len(service.dispatcher.mirror.entries) + len(service.dispatcher.pool.instances)

    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(run_at_spot_prices(service.dispatcher), name="dispatcher")
            tasks.create_task(_reload_on(sighup, service.dispatcher), name="reload")
            tasks.create_task(tend_heap(workload), name="heap")
            if isinstance(service.controller, Store):
                tasks.create_task(
                    follow_spending(service.controller, service.dispatcher), name="budgets"
                )
            if service.services:
                tasks.create_task(service.services.run(), name="services")
            if isinstance(service.controller, Store) and settings.database_url:
                tasks.create_task(service.controller.database.keep_alive(), name="database lock")
            log.info("dashboard", URL=f"{service.url}/", Hint=_how_to_sign_in(settings))
            log.info("listening", URL=service.url, Standalone=settings.standalone)
            notify("READY=1")
    except* Disconnected as errors:
        raise errors.exceptions[0] from None


@asynccontextmanager
async def open_service(settings: Settings) -> AsyncIterator[Service]:
    """Holds the lock and listens. The caller runs the dispatcher."""
    _raise_open_file_limit()
    clock = Clock()
    if not settings.database_url:
        connector(settings, ensure_credentials(settings))  # to fail before any wait for the lock
    async with sole_dispatcher(settings), AsyncExitStack() as stack:
        app = web.Application(client_max_size=MAX_BODY)
        runner = runner_of(app)
        stack.push_async_callback(runner.cleanup)
        controller = await stack.enter_async_context(_open_controller(settings, clock))
        credentials = ensure_credentials(settings)  # a standby has only now got them from the store
        connect = connector(settings, credentials)
        cloud = make_cloud(settings, credentials.set_id)
        stack.push_async_callback(cloud.close)
        dispatcher = Dispatcher(
            make_backend(settings, controller, clock),
            cloud,
            connect,
            set_id=credentials.set_id,
            public_key=public_key(credentials),
            rng=SystemRandom(),
        )
        auth = Authenticator(credentials.management_token)
        services = None
        more_metrics: Callable[[], list[Family]] = list
        if isinstance(controller, Store):
            await load_spending(controller, dispatcher)
            guard = make_guard(controller, credentials, lambda: dispatcher.settings)
            auth = guard.auth
            app.add_routes(controller_routes(controller, guard))
            app.add_routes(terminal_routes(dispatcher.pool, guard))
            services = ServiceController(dispatcher, StoredServices(controller.database))
            await services.load()  # before listening, or discovery would begin with an empty list
            api = ServicesApi(services, controller.database, clock)
            app.add_routes(guard.definitions(api.routes()))
            more_metrics = api.metrics
        store = controller if isinstance(controller, Store) else None
        management = open_management(dispatcher, auth, more_metrics, store)
        app.add_routes(await stack.enter_async_context(management))
        await runner.setup()
        yield Service(dispatcher, controller, credentials, await listen(runner, settings), services)


def _open_controller(
    settings: Settings, clock: Clock
) -> AbstractAsyncContextManager[Store | ArvadosClient]:
    if settings.standalone:
        return open_store(settings, clock)
    url = settings.services.controller.external_url
    return ArvadosClient(url, read_root_token(settings), settings, clock)


def _how_to_sign_in(settings: Settings) -> str:
    if settings.management_token:
        return "open it in a browser, and sign in with the configuration's ManagementToken"
    if not settings.standalone:
        return "it is closed, as are the management API and the metrics: set ManagementToken"
    path = settings.dispatch.state_directory / FILE_NAME
    return f"open it in a browser, and sign in with management_token from {path}"


async def _reload_on(sighup: asyncio.Event, dispatcher: Dispatcher) -> None:
    while True:
        await sighup.wait()
        sighup.clear()
        if settings := await asyncio.to_thread(_reloaded, dispatcher.settings):
            await dispatcher.reconfigure(settings)
            log.info("configuration reloaded")


def _reloaded(current: Settings) -> Settings | None:
    """`current` with the RELOADED keys read again, or None if the files have faults."""
    try:
        written = load_settings(current.sources)
        settings = _with_reloaded_keys(current, written)
        check_servable(settings)
    except ConfigError as error:
        log.error("configuration not reloaded", Faults=[str(fault) for fault in error.faults])
        return None
    if written.model_dump() != settings.model_dump():
        log.warning("only Dispatch.Daemons, Secrets and Teams are reloaded: restart for the rest")
    return settings


def _with_reloaded_keys(current: Settings, written: Settings) -> Settings:
    changes = {name: getattr(written.dispatch, name) for name in RELOADED}
    return current.with_dispatch(**changes).changed(locations=written.locations)


def _raise_open_file_limit() -> None:
    """Each VM needs a socket."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 16384)), hard))
