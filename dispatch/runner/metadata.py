"""The clouds' metadata services. The variables that move them are those of the clouds' own SDKs."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urlsplit

ADDRESS = "http://169.254.169.254"
TIMEOUT = 10.0
VARIABLES = {
    "ec2": "AWS_EC2_METADATA_SERVICE_ENDPOINT",
    "gce": "GCE_METADATA_HOST",
    "azure": "AZURE_POD_IDENTITY_AUTHORITY_HOST",
}


class NoAnswer(Exception):
    """Its text holds no secret. `status` is 0 if there was no reply at all."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


def is_on_this_machine(cloud: str) -> bool:
    return bool(re.fullmatch(r"http://127(\.\d+){3}(:\d+)?", base_url(cloud)))


def base_url(cloud: str) -> str:
    if not (given := os.environ.get(VARIABLES[cloud])):
        return ADDRESS
    return f"http://{given}" if cloud == "gce" else given.rstrip("/")


def ec2_session() -> dict[str, str]:
    """The header that IMDSv2 asks for."""
    lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "60"}
    token = fetch("PUT", f"{base_url('ec2')}/latest/api/token", lifetime)
    return {"X-aws-ec2-metadata-token": token}


def fetch(
    method: str,
    url: str,
    headers: Mapping[str, str],
    body: str | None = None,
    timeout: float = TIMEOUT,
) -> str:
    """Follows no redirect and uses no proxy, since a token must go only where it was meant to."""
    parts = urlsplit(url)
    kind = {"http": HTTPConnection, "https": HTTPSConnection}[parts.scheme]
    connection, place = kind(parts.netloc, timeout=timeout), f"{parts.netloc}{parts.path}"
    try:
        connection.request(method, parts._replace(scheme="", netloc="").geturl(), body, headers)
        response = connection.getresponse()
        if response.status != 200:
            raise NoAnswer(f"{place} answered {response.status}", response.status)
        return str(response.read(), "utf-8")
    except (OSError, HTTPException) as error:
        raise NoAnswer(f"{place} does not answer: {type(error).__name__}") from None
    finally:
        connection.close()
