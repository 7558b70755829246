"""Azure Resource Manager: its paths, errors, pages and long-running operations."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar
from urllib.parse import parse_qsl, quote, urlsplit

from libcloud.common.base import Connection

from dispatch.cloud.azure.login import Login, environment
from dispatch.cloud.remote import wire
from dispatch.cloud.remote.errors import (
    Refusal,
    error_type_of_message,
    error_type_of_status,
    require,
)
from dispatch.cloud.remote.replies import Record, at, every_page, malformed, poll, read
from dispatch.config.driver_parameters import DriverParameters
from dispatch.model import cloud

R = TypeVar("R", bound=Record)


class ResourceType(NamedTuple):
    name: str
    api_version: str


VMS = ResourceType("Microsoft.Compute/virtualMachines", "2024-07-01")
DISKS = ResourceType("Microsoft.Compute/disks", "2024-03-02")
NICS = ResourceType("Microsoft.Network/networkInterfaces", "2024-05-01")
ADDRESSES = ResourceType("Microsoft.Network/publicIPAddresses", "2024-05-01")

_ERROR_TYPES: Mapping[str, type[cloud.CloudError]] = {
    r"^(SkuNotAvailable|\w*AllocationFailed|Overconstrained\w*Request):": cloud.NoCapacity,
    r"^(InvalidParameter|RequestDisallowedByPolicy):": cloud.BadRequest,
    r"^\w*(Authorization|Authentication)": cloud.BadCredentials,
    r"Family Cores quota|LowPriorityCores": cloud.FamilyQuotaExceeded,
    r"Cores quota|quota limits? of Core": cloud.VcpuQuotaExceeded,
    r"^SubnetIsFull:|exceed|quota|limit": cloud.QuotaExceeded,
}


class _Page(Record, Generic[R]):
    value: list[R]
    next_link: str | None = None


class Outcome(Record):
    status: str = ""
    code: str = at("error", "code")
    message: str = at("error", "message")

    @property
    def is_final(self) -> bool:
        return self.status in ("Succeeded", "Failed", "Canceled")

    def failure(self) -> Refusal | None:
        if self.status not in ("Failed", "Canceled"):
            return None
        usual = cloud.CloudError if "Internal" in self.code or not self.code else cloud.BadRequest
        error_type = error_type_of_message(_ERROR_TYPES, self.code, self.message) or usual
        return Refusal(error_type, self.code or self.status, self.message)


class AzureDialect:
    def __init__(self, parameters: DriverParameters) -> None:
        self._parameters = parameters
        self._login = Login(parameters)

    def connect(self) -> Connection:
        urls = environment(self._parameters.cloud_environment)
        return wire.PlainConnection(self._parameters.endpoint or urls.manager)

    def authorize(self, connection: Connection) -> tuple[Mapping[str, str], str]:
        return wire.bearer(self._login.token())

    def log_out(self) -> None:
        self._login.forget()

    def refusal(self, reply: wire.Reply) -> Refusal:
        try:
            outcome = read(Outcome, reply)
        except cloud.CloudError:
            outcome = Outcome()
        code, message = outcome.code or f"HTTP {reply.status}", outcome.message or reply.text
        error_type = error_type_of_status(reply.status)
        if error_type not in (cloud.CloudError, cloud.RateLimited):
            error_type = error_type_of_message(_ERROR_TYPES, code, message) or error_type
            if "Retry-After" in reply.headers:
                error_type = cloud.RateLimited
        return Refusal(error_type, code, message, reply.status, reply.retry_after)


class AzureApi:
    def __init__(self, transport: wire.Wire, parameters: DriverParameters) -> None:
        self._wire = transport
        self._parameters = parameters

    def id_of(self, type_name: str, name: str = "", group: str = "") -> str:
        """A resource's id, or with no name its collection's; in ResourceGroup by default."""
        require(ResourceGroup=self._parameters.resource_group)
        scope = f"{self.subscription()}/resourceGroups/{group or self._parameters.resource_group}"
        return f"{scope}/providers/{type_name}/{name}".rstrip("/")

    async def call(
        self, method: str, resource_type: ResourceType, name: str, body: object = None
    ) -> wire.Reply:
        if not re.fullmatch(r"\w[\w.-]*", name):  # or it might name something else in the path
            raise Refusal(cloud.BadRequest, "ResourceNotFound", f"{name} is not a name", 404)
        path = self.id_of(resource_type.name, name)
        return await self.request(method, path, resource_type.api_version, body)

    async def request(
        self, method: str, path: str, version: str, body: object = None
    ) -> wire.Reply:
        query, text = {"api-version": version}, None if body is None else json.dumps(body)
        return await self._wire.send(
            wire.Request(method, quote(path), query, text, method != "GET")
        )

    async def delete(self, resource_type: ResourceType, name: str) -> wire.Reply | None:
        """Starts to delete it, if it exists."""
        try:
            return await self.call("DELETE", resource_type, name)
        except Refusal as refusal:
            if refusal.status != 404:
                raise
            return None

    async def in_group(self, resource_type: ResourceType, shape: type[R]) -> Sequence[R]:
        return await self.collect(self.id_of(resource_type.name), resource_type.api_version, shape)

    async def in_subscription(
        self, resource_type: ResourceType, shape: type[R], query: Mapping[str, str] | None = None
    ) -> Sequence[R]:
        path = f"{self.subscription()}/providers/{resource_type.name}"
        return await self.collect(path, resource_type.api_version, shape, query)

    async def statuses(self, shape: type[R]) -> Sequence[R]:
        """Only the list of a whole subscription's VMs can tell their power states."""
        return await self.in_subscription(VMS, shape, {"statusOnly": "true"})

    async def outcome(self, started: wire.Reply) -> Outcome:
        """How the operation that `started` names stands now."""
        if not (link := started.headers.get("Azure-AsyncOperation")):
            return Outcome(status="Succeeded")
        return read(Outcome, await self._wire.send(_follow(link)))

    async def failure(self, started: wire.Reply) -> Refusal | None:
        """Waits for the operation that `started` names, and says how it failed, if it did."""
        if "Azure-AsyncOperation" not in started.headers:
            return None
        return (await poll(lambda: self.outcome(started), lambda it: it.is_final)).failure()

    async def collect(
        self, path: str, version: str, shape: type[R], query: Mapping[str, str] | None = None
    ) -> Sequence[R]:
        first = wire.Request("GET", quote(path), {"api-version": version, **(query or {})})

        async def fetch(link: str) -> tuple[Sequence[R], str]:
            reply = await self._wire.send(_follow(link) if link else first)
            page = read(_Page[shape], reply)  # type: ignore[valid-type]
            return page.value, page.next_link or ""

        return await every_page(fetch)

    def subscription(self) -> str:
        subscription = self._parameters.subscription_id or os.environ.get("AZURE_SUBSCRIPTION_ID")
        require(SubscriptionID=subscription)
        return f"/subscriptions/{subscription}"


def _follow(link: str) -> wire.Request:
    """On our own connection, whatever host the link names: the token goes nowhere else."""
    try:
        url = urlsplit(link)
    except ValueError:
        raise malformed("it has a link that is not a URL") from None
    if not f"{url.path.lower()}/".startswith("/subscriptions/"):
        raise malformed("it has a link that leads out of the subscription")
    return wire.Request("GET", url.path, dict(parse_qsl(url.query)))
