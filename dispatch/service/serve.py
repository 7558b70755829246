"""The service: the dispatcher on its real adapters, behind one HTTP server."""

import asyncio
import resource
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from random import SystemRandom
from typing import NamedTuple

import structlog
from aiohttp import web

from dispatch.api.app import open_management
from dispatch.backends.arvados.client import ArvadosClient
from dispatch.backends.connect import connector, public_key
from dispatch.cloud.drivers import make_cloud
from dispatch.config.credentials import FILE_NAME, Credentials, ensure_credentials
from dispatch.config.errors import ConfigError
from dispatch.config.load import load_settings
from dispatch.config.servable import check_servable
from dispatch.config.settings import Settings
from dispatch.controller.app import MAX_BODY, controller_routes
from dispatch.controller.store import Store, open_store
from dispatch.model.clock import Clock
from dispatch.scheduler.dispatcher import Dispatcher
from dispatch.service.heap import tend_heap
from dispatch.service.listen import listen, runner_of
from dispatch.service.locks import sole_dispatcher
from dispatch.service.systemd import notify

log = structlog.get_logger()

RELOADED = {"daemons", "secrets"}  # the keys of the Dispatch section that SIGHUP reads again


class Service(NamedTuple):
    dispatcher: Dispatcher
    credentials: Credentials
    url: str


async def serve(settings: Settings) -> None:
    """Runs until SIGTERM or SIGINT, which leave the VMs and their containers running."""
    loop, this = asyncio.get_running_loop(), asyncio.current_task()
    assert this
    sighup = asyncio.Event()
    loop.add_signal_handler(signal.SIGHUP, sighup.set)
    for stop in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(stop, this.cancel)
    with suppress(asyncio.CancelledError):
        async with open_service(settings) as service, asyncio.TaskGroup() as tasks:
            tasks.create_task(service.dispatcher.run(), name="dispatcher")
            tasks.create_task(_reload_on(sighup, service.dispatcher), name="reload")
            tasks.create_task(tend_heap(), name="heap")
            log.info("dashboard", URL=f"{service.url}/", Hint=_how_to_sign_in(settings))
            log.info("listening", URL=service.url, Standalone=settings.standalone)
            notify("READY=1")
    log.info("stopped; instances and containers are left running")


@asynccontextmanager
async def open_service(settings: Settings) -> AsyncIterator[Service]:
    """Holds the lock and listens. The caller runs the dispatcher."""
    check_servable(settings)
    for warning in settings.warnings:
        log.warning("configuration", Warning=str(warning))
    _raise_open_file_limit()
    clock, credentials = Clock(), ensure_credentials(settings)
    connect = connector(settings, credentials)
    async with sole_dispatcher(settings), AsyncExitStack() as stack:
        cloud = make_cloud(settings, credentials.set_id)
        stack.push_async_callback(cloud.close)
        app = web.Application(client_max_size=MAX_BODY)
        runner = runner_of(app)
        stack.push_async_callback(runner.cleanup)
        controller: Store | ArvadosClient
        if settings.standalone:
            controller = await stack.enter_async_context(open_store(settings, clock))
        else:
            url = settings.services.controller.external_url
            client = ArvadosClient(url, credentials.root_token, settings, clock)
            controller = await stack.enter_async_context(client)
        dispatcher = Dispatcher(
            settings,
            controller,
            cloud,
            connect,
            set_id=credentials.set_id,
            public_key=public_key(credentials),
            clock=clock,
            rng=SystemRandom(),
        )
        if isinstance(controller, Store):
            app.add_routes(controller_routes(controller, credentials, lambda: dispatcher.settings))
        management = open_management(dispatcher, credentials.management_token)
        app.add_routes(await stack.enter_async_context(management))
        await runner.setup()
        yield Service(dispatcher, credentials, await listen(runner, settings))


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
        log.warning("only Dispatch.Daemons and Dispatch.Secrets are reloaded: restart for the rest")
    return settings


def _with_reloaded_keys(current: Settings, written: Settings) -> Settings:
    changes = {name: getattr(written.dispatch, name) for name in RELOADED}
    fields = {name: getattr(current, name) for name in Settings.model_fields}
    fields |= {
        "dispatch": current.dispatch.model_copy(update=changes),
        "locations": written.locations,
    }
    # Not model_copy, which would also copy what was derived from the old values.
    return Settings.model_construct(**fields)


def _raise_open_file_limit() -> None:
    """Each VM needs a socket."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 16384)), hard))
