from contextlib import AsyncExitStack

import pytest
from aiohttp import ClientSession, web
from aiohttp.test_utils import TestServer

from dispatch.api.app import open_management
from dispatch.controller.auth import Authenticator
from tests.arvados.conftest import arvados, installed, release, site  # noqa: F401
from tests.support.service import MANAGEMENT_TOKEN
from tests.support.world import World


@pytest.fixture
async def served():
    """`await served(**as for World)`: a World in real time, with `.url` and a client, `.http`."""
    async with AsyncExitStack() as stack:

        async def start(token=MANAGEMENT_TOKEN, **options):
            world = World(**{"PollInterval": "200ms", "MaxProbesPerSecond": 1000} | options)
            world.cloud.boot_seconds = 0
            stack.push_async_callback(world.kill)
            app = web.Application()
            app.add_routes(
                await stack.enter_async_context(
                    open_management(world.dispatcher, Authenticator(token))
                )
            )
            server = await stack.enter_async_context(TestServer(app))
            world.url = f"http://127.0.0.1:{server.port}"
            session = ClientSession(world.url, headers={"Authorization": f"Bearer {token}"})
            world.http = await stack.enter_async_context(session)
            return world

        yield start
