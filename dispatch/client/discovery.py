"""Finding the service: from what the caller gives, the environment, or the configuration."""

import os
import re
from typing import TYPE_CHECKING
from urllib.parse import urljoin

from dispatch.client.connection import Connection, ServiceError, no_service

if TYPE_CHECKING:
    from dispatch.config.settings import Settings

URL_VARIABLE, TOKEN_VARIABLE = "DISPATCH_URL", "DISPATCH_TOKEN"


class BadSetup(ServiceError):
    """No request was sent, since the URL, the token or the configuration cannot be used."""


def find_service(
    settings: "Settings | None" = None,
    *,
    url: str | None = None,
    token: str | None = None,
    management: bool = False,
    patient: bool = False,
) -> Connection:
    """With `management`, it takes the configuration's ManagementToken and not its root token."""
    urls = (
        _parse_urls(url, "url") if url else _parse_urls(_getenv(URL_VARIABLE), f"${URL_VARIABLE}")
    )
    token = (token or _getenv(TOKEN_VARIABLE)).strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise BadSetup("the token must be ASCII text with no space or line break")
    if not (urls and token):
        settings = settings or _load_settings()
        if not management:
            require_builtin(settings)
        own_urls = _configured_urls(settings)
        # The configuration's token is for its own service, and must not be sent to another.
        if not token and not set(urls) <= set(own_urls):
            raise BadSetup(f"a token is needed for {urls[0]}: set ${TOKEN_VARIABLE}")
        urls, token = urls or own_urls, token or _configured_token(settings, management)
        if not urls:
            raise BadSetup("Services.DispatchCloud.InternalURLs names no address")
    insecure = bool(settings and settings.tls.insecure)
    return Connection(urls, token, insecure=insecure, patient=patient)


def require_builtin(settings: "Settings") -> None:
    if not settings.standalone:
        raise BadSetup(
            "this needs the built-in controller, and the configuration is for an Arvados cluster: "
            "use Arvados's own tools"
        )


def _getenv(name: str) -> str:
    return os.environ.get(name, "")


def _parse_urls(text: str, source: str) -> list[str]:
    from dispatch.config.fields import checked_url

    try:
        return [checked_url(url).rstrip("/") for url in text.replace(",", " ").split()]
    except ValueError as error:
        raise BadSetup(f"{source}: {error}") from None


def _load_settings() -> "Settings":
    from dispatch.config.load import default_paths, load_settings

    return load_settings(default_paths())


def _configured_urls(settings: "Settings") -> list[str]:
    from dispatch.config.addresses import service_urls

    urls = service_urls(settings)
    # The service itself answers at the root, whatever path its configured URL has.
    roots = (urljoin(url, "/").rstrip("/") for url in [*urls, *urls.values()])
    return list(dict.fromkeys(roots))


def _configured_token(settings: "Settings", management: bool) -> str:
    from dispatch.config.credentials import NoCredentials, read_management_token, read_root_token

    try:
        return read_management_token(settings) if management else read_root_token(settings)
    except NoCredentials:
        raise no_service(f"with the state directory {settings.dispatch.state_directory}") from None
