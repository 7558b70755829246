"""The machine types that a GCE region sells, their prices, and the project's quotas."""

import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from urllib.parse import urlsplit

from libcloud.common.base import Connection

from dispatch.cloud.gce.api import GceApi, GceDialect, Page
from dispatch.cloud.remote import wire
from dispatch.cloud.remote.base import scratch_gib, system_gib
from dispatch.cloud.remote.replies import Record, at, every_page, read
from dispatch.cloud.setup.account import Catalog, Offering, instance_type, nvidia
from dispatch.config.driver_parameters import DriverParameters
from dispatch.model.resources import Gpus, InstanceType

BILLING_URL = "https://cloudbilling.googleapis.com"
SKUS_PATH = "/v1/services/6F81-5844-456A/skus"  # that service is Compute Engine

# The series that take pd-balanced disks. The newest take only hyperdisks.
_NAMES = re.compile(
    r"(e2|n2|n2d|t2d|c2d|c3|c3d|g2)-(standard|highmem|highcpu)-\d+|a2-(highgpu|megagpu)-\d+g"
)
_GPU_MODELS = {"nvidia-l4": "L4", "nvidia-tesla-a100": "A100"}
# A price is for a core, a GiB or a GPU, and only its description says which.
_PART_OF_VM = re.compile(
    r"(?:Spot Preemptible )?(\w+) (?:AMD )?Instance (Core|Ram) running in "
    r"|(Nvidia [\w ]+?) GPU (?:attached to Spot Preemptible VMs )?running in "
)

Rates = Mapping[tuple[str, bool], float]  # by part, such as "n2 core", and whether it is for spot


class _Quota(Record):
    metric: str
    limit: float


class Scope(Record):
    """A project or a region."""

    quotas: tuple[_Quota, ...] = ()
    zone_urls: tuple[str, ...] = at("zones", default=())

    @property
    def zones(self) -> list[str]:
        """Those with a longer name than REGION-a are only for accelerators."""
        names = (url.rpartition("/")[2] for url in self.zone_urls)
        return sorted(name for name in names if re.search("-[a-z]$", name))


class _MachineType(Record):
    name: str
    guest_cpus: int
    memory_mb: int
    gpu: str = at("accelerators", 0, "guestAcceleratorType")
    gpu_count: int = at("accelerators", 0, "guestAcceleratorCount", default=0)

    @property
    def series(self) -> str:
        return self.name.partition("-")[0]


_RATE = ("pricingInfo", 0, "pricingExpression", "tieredRates", 0, "unitPrice")


class _Sku(Record):
    description: str = ""
    service_regions: tuple[str, ...] = ()
    usage: str = at("category", "usageType")
    units: int = at(*_RATE, "units", default=0)
    nanos: int = at(*_RATE, "nanos", default=0)


class _SkuPage(Record):
    skus: tuple[_Sku, ...] = ()
    next_page_token: str = ""


class _BillingDialect(GceDialect):
    def connect(self) -> Connection:
        host = urlsplit(self._parameters.endpoint).hostname or ""
        is_googles = not host or host.endswith(".googleapis.com")
        return wire.PlainConnection(BILLING_URL if is_googles else self._parameters.endpoint)

    def authorize(self, connection: Connection) -> tuple[Mapping[str, str], str]:
        """A user's own login must name a project that has this API switched on."""
        headers, token = super().authorize(connection)
        if project := self._credentials and self._credentials.quota_project_id:
            headers = {**headers, "x-goog-user-project": project}
        return headers, token


async def read_catalog(api: GceApi, parameters: DriverParameters, region: str) -> Catalog:
    here, project = read(Scope, await api.get("regions", region)), read(Scope, await api.get())
    quotas = {quota.metric: quota.limit for quota in (*project.quotas, *here.quotas)}
    machines = {
        machine.name: machine
        for machine in await _machine_types(api, here.zones)
        if _NAMES.fullmatch(machine.name) and machine.gpu in ("", *_GPU_MODELS)
    }
    rates = await _rates(parameters, region)
    offerings = []
    for machine in machines.values():
        gpus = nvidia(_GPU_MODELS[machine.gpu], machine.gpu_count) if machine.gpu else Gpus()
        ram = machine.memory_mb * 2**20
        for spot in (False, True):
            if price := _price(machine, rates, spot):
                sold = instance_type(machine.name, machine.guest_cpus, ram, gpus, price, spot)
                offerings.append(Offering(sold, _needs(machine, sold, quotas)))
    return Catalog(offerings, quotas)


async def spot_prices_now(api: GceApi, parameters: DriverParameters) -> dict[str, float]:
    """By machine type, at the rates of the first zone's region."""
    machines = await _machine_types(api, parameters.zone)
    rates = await _rates(parameters, parameters.zone[0].rpartition("-")[0])
    return {it.name: price for it in machines if (price := _price(it, rates, spot=True))}


async def _machine_types(api: GceApi, zones: Sequence[str]) -> list[_MachineType]:
    return [
        machine
        for zone in zones
        for machine in await api.collect(Page[_MachineType], "zones", zone, "machineTypes")
    ]


def _price(machine: _MachineType, rates: Rates, spot: bool) -> float:
    """0 if any of its parts has no price."""
    parts = {
        f"{machine.series} core": machine.guest_cpus,
        f"{machine.series} ram": machine.memory_mb / 1024,
        **({machine.gpu: machine.gpu_count} if machine.gpu else {}),
    }
    costs = [rates.get((part, spot), 0) * amount for part, amount in parts.items()]
    return sum(costs) if all(costs) else 0


def _needs(
    machine: _MachineType, sold: InstanceType, quotas: Mapping[str, float]
) -> dict[str, float]:
    def spot_or(spot_quota: str, usual: str) -> str:
        """Spot VMs count against the usual quota, until a project is granted one for them."""
        return spot_quota if sold.preemptible and quotas.get(spot_quota) else usual

    own = f"{machine.series.upper()}_CPUS"
    cpus = spot_or("PREEMPTIBLE_CPUS", own if own in quotas else "CPUS")
    needs: dict[str, float] = {cpus: sold.vcpus, "CPUS_ALL_REGIONS": sold.vcpus}
    if machine.gpu:
        quota = f"NVIDIA_{_GPU_MODELS[machine.gpu]}_GPUS"
        needs[spot_or(f"PREEMPTIBLE_{quota}", quota)] = machine.gpu_count
        needs["GPUS_ALL_REGIONS"] = machine.gpu_count
    return needs | {"SSD_TOTAL_GB": system_gib(sold) + scratch_gib(sold)}


async def _rates(parameters: DriverParameters, region: str) -> Rates:
    async def fetch(cursor: str) -> tuple[Sequence[_Sku], str]:
        request = wire.Request("GET", SKUS_PATH, {"pageToken": cursor} if cursor else {})
        page = read(_SkuPage, await transport.send(request))
        return [sku for sku in page.skus if region in sku.service_regions], page.next_page_token

    rates = {}
    with closing(wire.Wire(_BillingDialect(parameters), 0)) as transport:
        for sku in await every_page(fetch):
            found = _PART_OF_VM.match(sku.description)
            if found and sku.usage in ("OnDemand", "Preemptible"):
                series, resource, gpu = found.groups()
                part = gpu.replace(" ", "-") if gpu else f"{series} {resource}"
                rates[part.lower(), sku.usage == "Preemptible"] = sku.units + sku.nanos / 1e9
    return rates
