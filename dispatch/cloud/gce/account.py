"""A Google Cloud project, for `init`: VMs go on the default network, with a tag of their own."""

import asyncio
import re
from collections.abc import Sequence
from ipaddress import IPv4Network
from uuid import uuid4

from pydantic import Field

from dispatch.cloud.gce.api import GceApi, GceDialect, Page
from dispatch.cloud.gce.catalog import Scope, read_catalog
from dispatch.cloud.remote.errors import Refusal, cloud_call
from dispatch.cloud.remote.replies import Record, read
from dispatch.cloud.remote.wire import Wire
from dispatch.cloud.setup.account import Catalog, Network, Plan
from dispatch.config.driver_parameters import DriverParameters
from dispatch.model.cloud import BadRequest

TAG = "dispatch"
NETWORK = "default"


class _Traffic(Record):
    protocol: str = Field(validation_alias="IPProtocol")
    ports: tuple[str, ...] = ()

    @property
    def includes_ssh(self) -> bool:
        return self.protocol in ("tcp", "all") and (not self.ports or "22" in self.ports)


class _Firewall(Record):
    network: str
    direction: str = "INGRESS"
    disabled: bool = False
    allowed: tuple[_Traffic, ...] = ()
    source_ranges: tuple[str, ...] = ()
    target_tags: tuple[str, ...] = ()
    target_service_accounts: tuple[str, ...] = ()

    @property
    def admits_ssh_to_our_vms(self) -> bool:
        in_force = self.network.endswith(f"/{NETWORK}") and self.direction == "INGRESS"
        for_all = not (self.target_tags or self.target_service_accounts)
        applies = in_force and not self.disabled and (for_all or TAG in self.target_tags)
        return applies and any(traffic.includes_ssh for traffic in self.allowed)


class GceAccount:
    image = "projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64"
    gpu_image = (
        "projects/deeplearning-platform-release/global/images/family"
        "/common-cu129-ubuntu-2404-nvidia-580"
    )

    def __init__(self, parameters: DriverParameters) -> None:
        """Its region is that of the first Zone, which may be just a region's name."""
        self._parameters = parameters
        self._region = re.sub("-[a-z]$", "", next(iter(parameters.zone), ""))
        self._project = parameters.project
        self._dialect = GceDialect(parameters)
        self._wire = Wire(self._dialect, 0)

    @cloud_call
    async def catalog(self) -> Catalog:
        return await read_catalog(await self._api(), self._parameters, self._region)

    @cloud_call
    async def set_up(self, ssh_from: Sequence[IPv4Network], plan: Plan) -> Network:
        api = await self._api()
        if not await _has_network(api) and plan.may(
            f"a network named {NETWORK}, in the project {self._project}"
        ):
            await _insert(api, "networks", {"name": NETWORK, "autoCreateSubnetworks": True})
        rules = await api.collect(Page[_Firewall], "global", "firewalls")
        admitted = {s for rule in rules if rule.admits_ssh_to_our_vms for s in rule.source_ranges}
        for source in map(str, ssh_from):
            if source not in admitted and plan.may(
                f"a rule that admits SSH from {source}, in the project {self._project}"
            ):
                await _insert(api, "firewalls", _ssh_rule(source))
        parameters = {
            "Project": self._project,
            "Zone": read(Scope, await api.get("regions", self._region)).zones,
            "Network": NETWORK,
            "NetworkTags": [TAG],
            "AdminUsername": "dispatch",
            "DiskType": "pd-balanced",
        }
        return Network(parameters, admits_ssh=bool(admitted or ssh_from))

    def close(self) -> None:
        self._wire.close()

    async def _api(self) -> GceApi:
        self._project = self._project or await asyncio.to_thread(self._dialect.default_project)
        if not self._project:
            raise BadRequest("this login names no project: choose one with --project")
        return GceApi(self._wire, self._project)


async def _has_network(api: GceApi) -> bool:
    try:
        await api.get("global", "networks", NETWORK)
    except Refusal as refusal:
        if refusal.status != 404:
            raise
        return False
    return True


async def _insert(api: GceApi, collection: str, body: object) -> None:
    started = await api.change("POST", "global", collection, body=body, requestId=str(uuid4()))
    (await api.finish(started, "global")).raise_if_failed()


def _ssh_rule(source: str) -> object:
    return {
        "name": f"dispatch-ssh-{re.sub('[./]', '-', source)}",
        "network": f"global/networks/{NETWORK}",
        "allowed": [{"IPProtocol": "tcp", "ports": ["22"]}],
        "sourceRanges": [source],
        "targetTags": [TAG],
    }
