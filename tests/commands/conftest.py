"""The commands, against a real controller. Each test plays the dispatcher's part."""

import asyncio
import signal
import sys
from contextlib import suppress
from subprocess import PIPE

import pytest
from aiohttp import web
from click.testing import CliRunner
from structlog.testing import capture_logs

from dispatch.api.http import guarded, reply_items
from dispatch.cli.main import main
from dispatch.controller.auth import Access, Authenticator
from tests.support.controller import MANAGEMENT, ROOT, serve_controller
from tests.support.programs import free_port
from tests.support.settings import config_text
from tests.support.waiting import eventually


def hear_ctrl_c():
    """A test run that was started in the background ignores it, and so would its children."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


class User:
    def __init__(self, directory):
        self.directory = directory
        self.port = free_port()
        self.queue = []  # the entries of the management API
        self.processes = []
        self.configure()

    def configure(self, host="127.0.0.1", services=(), **sections):
        listener = {"DispatchCloud": {"InternalURLs": {f"http://{host}:{self.port}": {}}}}
        defaults = {
            "SystemRootToken": ROOT,
            "ManagementToken": MANAGEMENT,
            "Services": listener | dict(services),
            "Dispatch": {"StateDirectory": self.directory},
        }
        (self.directory / "config.yml").write_text(config_text(**defaults | sections))

    def serve(self, **sections):
        async def entries(request):
            return await reply_items(request, self.queue)

        async def entry(request):
            for each in self.queue:
                if each["container"]["uuid"] == request.query["container_uuid"]:
                    return web.json_response(each)
            raise web.HTTPNotFound

        base = "/arvados/v1/dispatch"
        routes = [
            web.get(f"{base}/containers", guarded(entries, Authenticator(MANAGEMENT), Access.READ)),
            web.get(f"{base}/container", guarded(entry, Authenticator(MANAGEMENT), Access.READ)),
        ]
        return serve_controller(self.directory, port=self.port, routes=routes, **sections)

    def _words(self, command, args):
        return [command, "--config", str(self.directory / "config.yml"), *map(str, args)]

    async def __call__(self, command, *args, **options):
        return await asyncio.to_thread(
            CliRunner().invoke, main, self._words(command, args), catch_exceptions=False, **options
        )

    async def spawn(self, command, *args, stdout=PIPE, stderr=PIPE):
        words = sys.executable, "-m", "dispatch", *self._words(command, args)
        process = await asyncio.create_subprocess_exec(
            *words, stdout=stdout, stderr=stderr, preexec_fn=hear_ctrl_c
        )
        self.processes.append(process)
        return process


async def submitted(controller):
    [uuid] = await eventually(controller.uuids)
    return uuid


@pytest.fixture(autouse=True)
def quiet_controller():
    """It runs in this process, and its log would otherwise be taken for a command's output."""
    with capture_logs():
        yield


@pytest.fixture
async def user(tmp_path):
    user = User(tmp_path)
    yield user
    for process in user.processes:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@pytest.fixture
async def controller(user):
    async with user.serve() as served:
        yield served
