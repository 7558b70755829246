"""Where the service listens, and where commands look for it."""

import os

from dispatch.config.errors import ConfigError, Fault, Location
from dispatch.config.fields import checked_url
from dispatch.config.settings import Settings

VARIABLE = "ARVADOS_SERVICE_INTERNAL_URL"


def service_urls(settings: Settings) -> dict[str, str]:
    """Maps each URL of the service to the URL to bind. If VARIABLE is set, only its URL."""
    listeners = settings.services.dispatch_cloud.internal_urls
    urls = {url.rstrip("/"): (it.listen_url or url).rstrip("/") for url, it in listeners.items()}
    try:
        given = checked_url(os.environ.get(VARIABLE, "")).rstrip("/")
    except ValueError as error:  # with no host, the service would listen on every interface
        raise ConfigError(Fault(str(error), location=Location(f"${VARIABLE}"))) from None
    return {given: urls.get(given, given)} if given else urls
