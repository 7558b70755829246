"""The WebSockets behind `dispatch exec` and `dispatch ssh`, which carry the runner's messages."""

import asyncio
from contextlib import suppress

import asyncssh
import structlog
from aiohttp import WSMsgType, web

from dispatch.backends.native.runner import RunnerHost
from dispatch.backends.ssh import SHOWN_STDERR, Channel
from dispatch.controller.auth import Access
from dispatch.controller.errors import BadRequest, Forbidden
from dispatch.controller.http import Call, Guard, Route
from dispatch.model.container import Attempt
from dispatch.model.host import Host, HostError, HostRefused
from dispatch.model.text import one_line
from dispatch.pool.pool import Pool
from dispatch.runner.wire import encode

log = structlog.get_logger()

READ_SIZE = 2**17
TOKEN_CHECK_INTERVAL = 0.5


def terminal_routes(pool: Pool, guard: Guard) -> list[web.RouteDef]:
    """They run commands, so the management token does not open them."""

    async def enter_container(call: Call) -> web.StreamResponse:
        if not (runs := pool.runs.get(call.uuid)):
            return await _serve(call, None, None, "the container is not running")
        return await _serve(call, runs[-1].instance.host, runs[-1].attempt, "its VM has gone")

    async def enter_instance(call: Call) -> web.StreamResponse:
        if not (instance := pool.find(call.params.get("instance_id", ""))):
            return await _serve(call, None, None, "no such instance: see `dispatch instances`")
        return await _serve(call, instance.host, None, "the instance has no address yet")

    routes = [
        Route("GET", "/dispatch/v1/containers/{uuid}/exec", enter_container, Access.WRITE),
        Route("GET", "/dispatch/v1/ssh", enter_instance, Access.ADMIN),
    ]
    return guard.definitions(routes)


async def _serve(
    call: Call, host: Host | None, attempt: Attempt | None, why_no_host: str
) -> web.WebSocketResponse:
    """Failures go down the socket, since clients are not shown the body of a refused upgrade."""
    socket = web.WebSocketResponse(compress=False)
    if not socket.can_prepare(call.request):
        raise BadRequest("this route takes only a WebSocket")
    await socket.prepare(call.request)
    with suppress(ConnectionError):
        try:
            if not isinstance(host, RunnerHost):
                raise HostRefused(why_no_host)
            async with host.terminal(attempt) as channel:
                uuid = attempt.uuid if attempt else None
                log.info(
                    "terminal opened",
                    Caller=call.caller.name,
                    Instance=host.vm_id,
                    ContainerUUID=uuid,
                )
                await _join(call, socket, channel)
        except (HostError, Forbidden) as error:
            await socket.send_bytes(encode({"error": str(error)}))
    await socket.close()
    return socket


async def _join(call: Call, socket: web.WebSocketResponse, channel: Channel) -> None:
    """Until either end leaves, or the token is revoked."""
    parts = _to_runner(socket, channel), _to_user(socket, channel), _watch_token(call)
    ends = [asyncio.create_task(part) for part in parts]
    try:
        done, _ = await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in ends:
            task.cancel()
        await asyncio.gather(*ends, return_exceptions=True)
    with suppress(asyncssh.Error):  # the client says that the connection was lost
        done.pop().result()


async def _watch_token(call: Call) -> None:
    while True:
        await asyncio.sleep(TOKEN_CHECK_INTERVAL)
        call.authorize()


async def _to_runner(socket: web.WebSocketResponse, channel: Channel) -> None:
    async for message in socket:
        if message.type is WSMsgType.BINARY:
            with suppress(OSError):  # it has ended, and the last of its output is on its way
                channel.stdin.write(message.data)
                await channel.stdin.drain()


async def _to_user(socket: web.WebSocketResponse, channel: Channel) -> None:
    while data := await channel.stdout.read(READ_SIZE):
        await socket.send_bytes(data)
    if complaint := await channel.stderr.read(SHOWN_STDERR):
        raise HostRefused(f"the runner failed: {one_line(complaint.decode(errors='replace'))}")
