"""The service's HTTP listener."""

import ssl
from urllib.parse import urlsplit

from aiohttp import web

from dispatch.config.addresses import service_urls
from dispatch.config.errors import ConfigError
from dispatch.config.settings import Settings


class CannotListen(Exception):
    pass


def runner_of(app: web.Application) -> web.AppRunner:
    # aiohttp would inflate even the body of a request that was refused for having no token.
    return web.AppRunner(app, access_log=None, shutdown_timeout=1, auto_decompress=False)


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
