"""The service's HTTP listener."""

import asyncio
import resource
import ssl
from collections.abc import AsyncIterator
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from dispatch.config.addresses import service_urls
from dispatch.config.errors import ConfigError
from dispatch.config.settings import Settings

SWEEP_INTERVAL = 0.25


class CannotListen(Exception):
    pass


def runner_of(app: web.Application) -> web.AppRunner:
    # aiohttp would inflate even the body of a request that was refused for having no token.
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1, auto_decompress=False)
    idle = _IdleConnections(runner)
    app.middlewares.append(idle.note_request)
    app.cleanup_ctx.append(idle.sweeping)
    return runner


class _IdleConnections:
    """Closes the oldest ones, so that half of the descriptors are left for VMs and files."""

    def __init__(self, runner: web.AppRunner) -> None:
        self._runner = runner
        self._busy: set[object] = set()

    @web.middleware
    async def note_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._busy.add(request.protocol)
        try:
            return await handler(request)
        finally:
            self._busy.discard(request.protocol)

    async def sweeping(self, app: web.Application) -> AsyncIterator[None]:
        task = asyncio.create_task(self._sweep(), name="idle connections")
        yield
        task.cancel()
        await asyncio.wait([task])

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_INTERVAL)
            connections = self._runner.server.connections if self._runner.server else []
            allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
            if (excess := len(connections) - allowed) > 0:
                for connection in [it for it in connections if it not in self._busy][:excess]:
                    connection.force_close()


async def listen(runner: web.AppRunner, settings: Settings) -> str:
    """On the first of InternalURLs that this host can bind, which it returns."""
    failures = []
    for url, listen_url in service_urls(settings).items():
        parts = urlsplit(listen_url)
        secure = parts.scheme == "https"
        port = parts.port or (443 if secure else 80)
        tls = _tls(settings) if secure else None
        try:
            await web.TCPSite(runner, parts.hostname, port, ssl_context=tls).start()
        except OSError as error:
            failures.append(f"{parts.netloc} ({error.strerror})")
        else:
            return url
    raise CannotListen(
        f"cannot listen on {' or '.join(failures)}: see Services.DispatchCloud.InternalURLs"
    )


def _tls(settings: Settings) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls.certificate, settings.tls.key, password="")
    except OSError as error:
        problem = f"cannot be used with TLS.Key: {error.strerror}"
        raise ConfigError(settings.locations.fault(("TLS", "Certificate"), problem)) from None
    return context
