"""Where the service listens, and where commands look for it."""

import os

from dispatch.config.errors import ConfigError, Fault, Location
from dispatch.config.fields import checked_url
from dispatch.config.settings import Settings

VARIABLE = "ARVADOS_SERVICE_INTERNAL_URL"


def service_urls(settings: Settings) -> dict[str, str]:
    """Each URL of the service, and the one to bind for it. The variable picks or adds one."""
    listeners = settings.services.dispatch_cloud.internal_urls
    urls = {url.rstrip("/"): (it.listen_url or url).rstrip("/") for url, it in listeners.items()}
    try:
        given = checked_url(os.environ.get(VARIABLE, "")).rstrip("/")
    except ValueError as error:  # with no host, the service would listen on every interface
        raise ConfigError(Fault(str(error), location=Location(f"${VARIABLE}"))) from None
    return {given: urls.get(given, given)} if given else urls
