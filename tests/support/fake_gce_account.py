"""A new Google Cloud project: a few machine types at made-up prices, and a default network."""

from tests.support.cloud_schemas import check_gce
from tests.support.fake_gce import BASE, PROJECT, ZONES, FakeGce, error

REGION = "us-central1"
# series: how the catalogue names it, and dollars for a core and a GiB
SERIES = {
    "e2": ("E2", 0.022, 0.003),
    "n2d": ("N2D AMD", 0.027, 0.0037),
    "g2": ("G2", 0.025, 0.003),
    "t2a": ("T2A Arm", 0.001, 0.001),  # these two are cheap, to tempt a menu
    "c4": ("C4", 0.001, 0.001),
}
L4 = 1.25
TYPES = {
    f"{series}-{ratio}-{vcpus}": (vcpus, vcpus * gib)
    for series in SERIES
    for ratio, gib in ({"standard": 4} | ({} if series == "g2" else {"highmem": 8})).items()
    for vcpus in (2, 4, 8, 16)
}


class FakeGceAccount(FakeGce):
    region = REGION

    def __init__(self, loopback=None):
        super().__init__(loopback)
        self.price_factor = 1
        self.limits = {"CPUS": 5, "N2D_CPUS": 0, "PREEMPTIBLE_CPUS": 0, "SSD_TOTAL_GB": 250}
        self.limits |= {"NVIDIA_L4_GPUS": 1, "GPUS_ALL_REGIONS": 0}
        self.has_network = True
        self.firewalls = []

    def login(self):
        return {"GOOGLE_APPLICATION_CREDENTIALS": str(self.key_file())}

    def raise_quotas(self):
        self.limits = dict.fromkeys(self.limits, 64) | {"SSD_TOTAL_GB": 4096}

    def ssh_sources(self, vm):
        assert all(f["allowed"] == [{"IPProtocol": "tcp", "ports": ["22"]}] for f in self.firewalls)
        tags = set(vm.request["tags"]["items"])
        return [s for f in self.firewalls if tags & set(f["targetTags"]) for s in f["sourceRanges"]]

    def price(self, name):
        (vcpus, gib), (_, core, ram) = TYPES[name], SERIES[name.partition("-")[0]]
        gpu = L4 if name.startswith("g2") else 0
        return round((vcpus * core + gib * ram + gpu) * self.price_factor, 6)

    def vcpus(self, name):
        return TYPES[name][0]

    def shortage(self, vm):
        used = sum(self.vcpus(other.type) for other in (*self.vms.values(), vm))
        return "group" if used > self.limits["CPUS"] else super().shortage(vm)

    def _quotas(self, is_global):
        return [
            {"metric": metric, "limit": float(limit)}
            for metric, limit in (self.limits or {}).items()
            if metric.endswith("ALL_REGIONS") == is_global
        ]

    def _listing(self, call, items, schema, key="items"):
        items, cursor = self.page(items, call.query.get("pageToken", ""))
        return check_gce({key: items, "nextPageToken": cursor}, schema)

    def projects_get(self, call):
        return check_gce({"name": PROJECT, "quotas": self._quotas(True)}, "Project")

    def regions_get(self, call, region):
        if region != REGION:
            raise error(404, "notFound", f"The resource 'regions/{region}' was not found")
        zones = [f"{BASE}/zones/{zone}" for zone in (*ZONES, f"{REGION}-ai1a")]
        return check_gce({"quotas": self._quotas(False), "zones": zones}, "Region")

    def machineTypes_list(self, call, zone):
        gpu = [{"guestAcceleratorType": "nvidia-l4", "guestAcceleratorCount": 1}]
        types = [
            {"name": name, "guestCpus": vcpus, "memoryMb": gib * 1024}
            | ({"accelerators": gpu} if name.startswith("g2") else {})
            for name, (vcpus, gib) in TYPES.items()
            if zone == ZONES[1] or not name.startswith("g2")
        ]
        return self._listing(call, types, "MachineTypeList")

    def skus_list(self, call, servicesId):
        assert servicesId == "6F81-5844-456A"
        skus = [self._sku("Nvidia L4 GPU running in Americas", "OnDemand", L4)]
        spot_gpu = "Nvidia L4 GPU attached to Spot Preemptible VMs running in Americas"
        skus.append(self._sku(spot_gpu, "Preemptible", L4 * 0.2))
        for name, *rates in SERIES.values():
            for part, rate in zip(("Core", "Ram"), rates, strict=True):
                plain = f"{name} Instance {part} running in Americas"
                skus += [
                    self._sku(plain, "OnDemand", rate),
                    self._sku(f"Spot Preemptible {plain}", "Preemptible", rate * 0.2),
                    self._sku(plain, "OnDemand", rate * 2, region="europe-west1"),
                    self._sku(plain.replace("Instance", "Custom Instance"), "OnDemand", rate * 3),
                    self._sku(plain, "Commit1Yr", rate / 2),
                ]
        return self._listing(call, skus, "ListSkusResponse", key="skus")

    def _sku(self, description, usage, dollars, region=REGION):
        units, nanos = divmod(round(dollars * self.price_factor * 1e9), 10**9)
        rates = {"tieredRates": [{"unitPrice": {"units": str(units), "nanos": nanos}}]}
        return {"description": description, "category": {"usageType": usage}} | {
            "serviceRegions": [region],
            "pricingInfo": [{"pricingExpression": rates}],
        }

    def networks_get(self, call, network):
        if not (self.has_network and network == "default"):
            raise error(404, "notFound")
        return {"name": network}

    def networks_insert(self, call):
        assert not self.has_network and call.json["autoCreateSubnetworks"]
        self.has_network = True
        self.created.append("network")
        return self._operation(call, operation=self._begin())

    def firewalls_list(self, call):
        return self._listing(call, self.firewalls, "FirewallList")

    def firewalls_insert(self, call):
        assert self.has_network
        self.firewalls.append(call.json | {"network": f"{BASE}/{call.json['network']}"})
        self.created.append("rule")
        return self._operation(call, operation=self._begin())
