"""serve --dry-run: the real mirror, pool and scheduler, beside whichever dispatcher is running."""

import asyncio
import shutil
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from random import SystemRandom
from tempfile import TemporaryDirectory

from aiohttp import web

from dispatch.api.app import open_management
from dispatch.backends.arvados.client import ArvadosClient
from dispatch.backends.connect import connector, make_backend, public_key
from dispatch.cloud.drivers import make_cloud
from dispatch.config.credentials import FILE_NAME, Credentials, ensure_credentials, read_set_id
from dispatch.config.errors import ConfigError
from dispatch.config.servable import check_servable
from dispatch.config.settings import Settings
from dispatch.controller.auth import Authenticator
from dispatch.controller.backup import MARKER
from dispatch.controller.engines import SQLITE_FILE
from dispatch.controller.store import Store, open_store
from dispatch.model.clock import Clock
from dispatch.model.cloud import Vm
from dispatch.model.controller import Controller
from dispatch.model.host import Connect, Host
from dispatch.model.resources import InstanceType
from dispatch.scheduler.dispatcher import Dispatcher
from dispatch.service.listen import runner_of
from dispatch.service.locks import service_is_running
from dispatch.service.logs import LEVELS, configure_logging
from dispatch.service.narrator import Narrator
from dispatch.service.read_only import ReadOnlyCloud, ReadOnlyController, ReadOnlyHost
from dispatch.service.spending import load_spending


async def dry_run(settings: Settings, write: Callable[[str], None]) -> None:
    """Runs until SIGTERM or SIGINT."""
    this = asyncio.current_task()
    assert this
    for stop in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(stop, this.cancel)
    check_servable(settings)
    _log_only_errors(settings)
    try:
        with suppress(asyncio.CancelledError):
            await _narrate(settings, Narrator(write))
    except* BrokenPipeError:
        pass  # the reader, such as `head`, has seen enough


async def _narrate(settings: Settings, narrator: Narrator) -> None:
    for warning in settings.warnings:
        narrator.say(str(warning.as_warning()))
    async with AsyncExitStack() as stack:
        dispatcher = await _open(settings, narrator, stack)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(dispatcher.watch(), name="watch")
            tasks.create_task(narrator.follow(dispatcher), name="narrator")


def _log_only_errors(settings: Settings) -> None:
    """The usual log lines would describe actions that a dry run does not take."""
    if LEVELS[settings.system_logs.log_level] > LEVELS["debug"]:
        logs = settings.system_logs.model_copy(update={"log_level": "error"})
        configure_logging(settings.model_copy(update={"system_logs": logs}))


async def _open(settings: Settings, narrator: Narrator, stack: AsyncExitStack) -> Dispatcher:
    clock, app = Clock(), web.Application()
    controller, credentials = await _open_controller(settings, clock, stack)
    cloud = make_cloud(settings, credentials.set_id)
    stack.push_async_callback(cloud.close)
    dispatcher = Dispatcher(
        make_backend(settings, ReadOnlyController(controller, narrator.would), clock),
        ReadOnlyCloud(cloud, narrator.would),
        _connector(settings, credentials, narrator),
        set_id=credentials.set_id,
        public_key=public_key(credentials),
        rng=SystemRandom(),
    )
    if isinstance(controller, Store):
        await load_spending(controller, dispatcher)
    management = open_management(dispatcher, Authenticator(credentials.management_token))
    app.add_routes(await stack.enter_async_context(management))
    runner = runner_of(app)
    stack.push_async_callback(runner.cleanup)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    own_url = "http://{}:{}".format(*runner.addresses[0])
    narrator.say(f"dry run: nothing will be changed; its management API is at {own_url}")
    return dispatcher


async def _open_controller(
    settings: Settings, clock: Clock, stack: AsyncExitStack
) -> tuple[Controller, Credentials]:
    if not settings.standalone:
        credentials, url = ensure_credentials(settings), settings.services.controller.external_url
        client = ArvadosClient(url, credentials.root_token, settings, clock)
        return await stack.enter_async_context(client), credentials
    is_live = bool(settings.database_url) or service_is_running(settings)
    if not is_live:
        # With no service, even reading the database would create files beside it.
        settings = _with_state_copied(settings, Path(stack.enter_context(TemporaryDirectory())))
    store = await stack.enter_async_context(open_store(settings, clock, read_only=is_live))
    if settings.database_url:
        read_set_id(settings)  # a dry run must not make up credentials for a standby
    return store, ensure_credentials(settings)


def _with_state_copied(settings: Settings, directory: Path) -> Settings:
    for name in (FILE_NAME, MARKER, SQLITE_FILE, f"{SQLITE_FILE}-wal"):
        original = settings.dispatch.state_directory / name
        try:
            with suppress(FileNotFoundError):
                shutil.copyfile(original, directory / name)
        except OSError as error:
            problem = f"cannot copy {original} to {directory}: {error.strerror}"
            fault = settings.locations.fault(("Dispatch", "StateDirectory"), problem)
            raise ConfigError(fault) from None
    section = settings.dispatch.model_copy(update={"state_directory": directory})
    return settings.model_copy(update={"dispatch": section})


def _connector(settings: Settings, credentials: Credentials, narrator: Narrator) -> Connect:
    try:
        connector(settings, credentials)
    except ConfigError as error:  # a dry run can do without what is missing
        narrator.would(f"refuse to start: {error}")
    connect = connector(settings, credentials, read_only=True)

    def connect_to_read(vm: Vm, instance_type: InstanceType, secret: str) -> Host:
        return ReadOnlyHost(connect(vm, instance_type, secret), vm.id, narrator.would)

    return connect_to_read
