"""Compute Engine's REST API: its credentials, errors and operations."""

import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar
from urllib.parse import quote

import google.auth
import google.auth.transport.requests
from google.auth.credentials import Credentials
from google.auth.exceptions import GoogleAuthError
from google.oauth2 import service_account
from libcloud.common.base import Connection

from dispatch.cloud.remote import wire
from dispatch.cloud.remote.errors import (
    Refusal,
    error_type_of_message,
    error_type_of_status,
    fit_to_show,
    require,
)
from dispatch.cloud.remote.replies import Record, at, every_page, poll, read
from dispatch.config.driver_parameters import DriverParameters
from dispatch.model import cloud

R = TypeVar("R", bound=Record)

URL = "https://compute.googleapis.com"
SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]

# Throttling and quota are 403s, like a lack of permission.
_ERROR_TYPES: Mapping[str, type[cloud.CloudError]] = {
    r"^\w*(RateLimitExceeded|RATE_(LIMIT_)?EXCEEDED):": cloud.RateLimited,
    r"^QUOTA_?EXCEEDED:.*Quota 'CPUS_ALL_REGIONS": cloud.VcpuQuotaExceeded,
    r"^QUOTA_?EXCEEDED:.*Quota '\w*CPUS": cloud.FamilyQuotaExceeded,
    r"^QUOTA_?EXCEEDED:.*Quota '\w*GPUS": cloud.GpuQuotaExceeded,
    r"^QUOTA_?EXCEEDED:.*Quota '\w*_GB": cloud.DiskQuotaExceeded,
    r"^(QUOTA_?EXCEEDED|IP_SPACE_EXHAUSTED)": cloud.QuotaExceeded,
    r"^\w*RESOURCE_POOL_EXHAUSTED|Machine type .* does not exist in zone": cloud.NoCapacity,
}


class _Problem(Record):
    code: str = at("error", "errors", 0, "reason")
    message: str = at("error", "message")


class Page(Record, Generic[R]):
    items: tuple[R, ...] = ()
    next_page_token: str = ""


class Operation(Record):
    name: str
    status: Literal["PENDING", "RUNNING", "DONE"]
    http_error_status_code: int = 0
    code: str = at("error", "errors", 0, "code")
    message: str = at("error", "errors", 0, "message")

    def raise_if_failed(self) -> None:
        if self.code or self.http_error_status_code:
            raise _refusal(self.http_error_status_code, self.code, self.message)


class GceDialect:
    def __init__(self, parameters: DriverParameters) -> None:
        self._parameters = parameters
        self._credentials: Credentials | None = None
        self._project = ""

    def connect(self) -> Connection:
        return wire.PlainConnection(self._parameters.endpoint or URL)

    def authorize(self, connection: Connection) -> tuple[Mapping[str, str], str]:
        return wire.bearer(self._token())

    def default_project(self) -> str:
        """That of the environment, the key file or gcloud, if there is one. Blocks."""
        self._token()
        return self._project

    def _token(self) -> str:
        transport = functools.partial(
            google.auth.transport.requests.Request(), timeout=wire.TIMEOUT
        )
        try:
            self._credentials = self._credentials or self._find_credentials()
            if not self._credentials.valid:
                self._credentials.refresh(transport)
        except (GoogleAuthError, OSError, ValueError, TypeError, AttributeError) as error:
            self.log_out()
            # The last three are what google-auth makes of a key file with the wrong contents.
            why = error.args[0] if isinstance(error, GoogleAuthError) else error
            source = self._parameters.credentials_file or "the default credentials"
            complaint = f"cannot log in to Google with {source}: {fit_to_show(str(why))}"
            raise cloud.BadCredentials(complaint) from None
        return str(self._credentials.token)

    def log_out(self) -> None:
        self._credentials = None

    def refusal(self, reply: wire.Reply) -> Refusal:
        try:
            problem = read(_Problem, reply)
        except cloud.CloudError:
            problem = _Problem()
        return _refusal(
            reply.status, problem.code, problem.message or reply.text, reply.retry_after
        )

    def _find_credentials(self) -> Credentials:
        credentials: Credentials
        if path := self._parameters.credentials_file:
            key = json.loads(Path(path).read_bytes())
            credentials = service_account.Credentials.from_service_account_info(key, scopes=SCOPES)
        else:
            credentials, project = google.auth.default(scopes=SCOPES)
            self._project = project or ""
        return credentials


class GceApi:
    def __init__(self, transport: wire.Wire, project: str) -> None:
        self._wire = transport
        self._project = project

    async def get(self, *path: str, **query: str) -> wire.Reply:
        """`path` is within the project, such as "zones", zone, "instances"."""
        return await self._wire.send(wire.Request("GET", self._path(*path), query))

    async def collect(self, shape: type[Page[R]], *path: str, **query: str) -> list[R]:
        async def fetch(cursor: str) -> tuple[Sequence[R], str]:
            paging = {"pageToken": cursor} if cursor else {}
            page = read(shape, await self.get(*path, **query, **paging))
            return page.items, page.next_page_token

        return await every_page(fetch)

    async def change(self, method: str, *path: str, body: Any = None, **query: str) -> Operation:
        text = None if body is None else json.dumps(body)
        request = wire.Request(method, self._path(*path), query, text, writes=True)
        return read(Operation, await self._wire.send(request))

    async def finish(self, operation: Operation, *scope: str) -> Operation:
        """The operation once it is done, whether it worked or failed."""

        async def fetch() -> Operation:
            return read(Operation, await self.get(*scope, "operations", operation.name))

        if operation.status == "DONE":
            return operation
        return await poll(fetch, lambda latest: latest.status == "DONE")

    def _path(self, *rest: str) -> str:
        require(Project=self._project)
        parts = ("projects", self._project, *rest)
        return "/compute/v1/" + "/".join(quote(part, safe=":") for part in parts)


def _refusal(status: int, code: str, message: str, retry_after: float | None = None) -> Refusal:
    error_type = error_type_of_message(_ERROR_TYPES, code, message) or error_type_of_status(status)
    return Refusal(error_type, code or f"HTTP {status}", message, status, retry_after)
