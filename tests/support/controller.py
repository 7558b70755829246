"""The built-in controller with its routes on a real socket, and a user's client."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta

import aiohttp
from aiohttp import web

from dispatch.api.app import open_management
from dispatch.config.credentials import Credentials
from dispatch.controller.app import MAX_BODY, controller_routes, make_guard
from dispatch.controller.store import Store, open_store
from dispatch.model.clock import Clock
from dispatch.model.container import Cause, Ending
from dispatch.model.controller import Charge, Progress
from tests.support.settings import make_settings

ROOT, MANAGEMENT = "root-token-0123456789", "management-token-0123456789"
CREDENTIALS = Credentials("set", ROOT, MANAGEMENT, "")
TRUE = {"command": ["true"]}


class MovableClock(Clock):
    """Real time, plus whatever a test adds to either hand."""

    elapsed = 0.0
    date_error = timedelta()

    def now(self):
        return super().now() + self.elapsed

    def wall(self):
        return super().wall() + self.date_error


@dataclass
class Served:
    url: str
    store: Store
    session: aiohttp.ClientSession

    async def send(self, method, path, token=ROOT, headers=(), **options):
        """The status, and the reply: parsed if it is JSON."""
        headers = {**dict(headers), **({"Authorization": f"Bearer {token}"} if token else {})}
        async with self.session.request(method, path, headers=headers, **options) as response:
            is_json = response.content_type == "application/json"
            return response.status, await (response.json() if is_json else response.read())

    async def get(self, path, token=ROOT, **params):
        params = {k: v if isinstance(v, str) else json.dumps(v) for k, v in params.items()}
        status, reply = await self.send("GET", path, token, params=params)
        assert status == 200, reply
        return reply

    async def post(self, action, **body):
        status, reply = await self.send("POST", f"/dispatch/v1/{action}", json=body)
        assert status == 200, reply
        return reply

    async def try_submit(self, *specs, **options):
        lines = "\n".join(map(json.dumps, specs)).encode()
        return await self.send("POST", "/dispatch/v1/submit", data=lines, **options)

    async def submit(self, *specs, **options):
        status, reply = await self.try_submit(*specs, **options)
        assert status == 200, reply
        return reply["uuids"]

    async def token(self, team, role="user"):
        """For a team of Dispatch.Teams."""
        return (await self.post("tokens", name=f"{team}-{role}", team=team, role=role))["token"]

    async def submit_one(self, **fields):
        return (await self.submit(TRUE | fields))[0]

    async def record(self, uuid):
        return await self.get(f"/arvados/v1/containers/{uuid}")

    async def uuids(self, *filters, **params):
        reply = await self.get("/arvados/v1/containers", filters=filters, **params)
        return [item["uuid"] for item in reply["items"]]

    async def cost(self, **params):
        return await self.get("/dispatch/v1/cost", **params)

    async def start(self, uuid, output=b""):
        """Locks it and reports it running. Returns the attempt."""
        await self.store.lock(uuid)
        attempt = (await self.store.job(uuid)).attempt
        await self.store.report(Progress(attempt, started=True, output=output))
        return attempt

    async def end(self, attempt, exit_code=0, cause=Cause.EXIT, detail="", seconds=1, vm="vm-1"):
        """The attempt is charged a tenth of a cent a second."""
        charge, ending = Charge(attempt, vm, 3.6, seconds), Ending(cause, exit_code, detail)
        return (await self.store.report(Progress(attempt, charge, ending=ending))).status

    async def run(self, uuid, exit_code=0, output=b"", **ending):
        return await self.end(await self.start(uuid, output), exit_code, **ending)


@asynccontextmanager
async def serve_controller(
    directory, clock=None, port=0, routes=(), reloaded=None, database="", world=None, **sections
):
    """With a `world`, its dispatcher is served too, but does not run this store's containers."""
    sections["Dispatch"] = {
        "StateDirectory": directory,
        "Database": database,
        **sections.get("Dispatch", {}),
    }
    settings, clock = make_settings(**sections), clock or Clock()
    async with open_store(settings, clock) as store, AsyncExitStack() as stack:
        if database:  # as `serve` does, or PostgreSQL would end the session during a slow test
            stack.callback(asyncio.create_task(store.database.keep_alive()).cancel)
        app = web.Application(client_max_size=MAX_BODY)
        guard = make_guard(store, CREDENTIALS, reloaded or (lambda: settings))
        app.add_routes(controller_routes(store, guard))
        app.add_routes(routes)
        if world:
            management = open_management(world.dispatcher, guard.auth, store=store)
            app.add_routes(await stack.enter_async_context(management))
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.05)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", port).start()
            url = f"http://127.0.0.1:{runner.addresses[0][1]}"
            async with aiohttp.ClientSession(url) as session:
                yield Served(url, store, session)
        finally:
            await runner.cleanup()
