"""A new AWS account: EC2's real shapes as moto records them, made-up prices, and a default VPC."""

import functools
import gzip
import importlib.resources
import json
from datetime import UTC, datetime

from tests.support.cloud_schemas import ec2_instance_types
from tests.support.fake_ec2 import REGION, ZONES, FakeEc2, error, json_error

STANDARD, STANDARD_SPOT, G_FAMILY = "L-1216C47A", "L-34B43A08", "L-DB2E81BA"
FAMILIES = {"c6i": 1, "c6a": 0.9, "m6i": 1, "r6i": 1, "g4dn": 1}  # and a factor of their prices
UNFIT = {"c6g": 0.5, "t3": 0.5, "m6id": 0.5, "g4ad": 0.5, "inf2": 0.5}  # cheap, to tempt a menu


@functools.cache
def _shapes():
    file = importlib.resources.files("moto") / "ec2/resources/instance_types.json.gz"
    return {
        name: shape
        for name, shape in json.loads(gzip.decompress(file.read_bytes())).items()
        if name in ec2_instance_types() and name.partition(".")[0] in FAMILIES | UNFIT
    }


def _values(filters):
    return {condition["Name"]: condition["Values"] for condition in filters}


class FakeEc2Account(FakeEc2):
    region = REGION

    def __init__(self, loopback=None):
        super().__init__(loopback)
        self.images = {
            "resolve:ssm:/aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm"
            "/ebs-gp3/ami-id"
        }
        self.price_factor = 1
        self.limits = {STANDARD: 5, STANDARD_SPOT: 5}  # any other is 0
        self.has_network = True
        self.groups = {}  # id: (name, rules)

    def login(self):
        return {"AWS_ACCESS_KEY_ID": "AKIAFAKE", "AWS_SECRET_ACCESS_KEY": "the-secret-key"}

    def raise_quotas(self):
        self.limits = dict.fromkeys([STANDARD, STANDARD_SPOT, G_FAMILY], 64)

    def ssh_sources(self, vm):
        rules = [r for g in vm.request["NetworkInterfaces"][0]["Groups"] for r in self.groups[g][1]]
        assert all((rule["FromPort"], rule["ToPort"]) == (22, 22) for rule in rules)
        return [source["CidrIp"] for rule in rules for source in rule["IpRanges"]]

    def price(self, name):
        shape = _shapes()[name]
        gpus = sum(gpu["Count"] for gpu in shape.get("GpuInfo", {}).get("Gpus", ()))
        parts = 0.03 * self.vcpus(name) + 0.004 * shape["MemoryInfo"]["SizeInMiB"] / 1024 + gpus / 4
        return round(parts * (FAMILIES | UNFIT)[name.partition(".")[0]] * self.price_factor, 6)

    def vcpus(self, name):
        return _shapes()[name]["VCpuInfo"]["DefaultVCpus"]

    def shortage(self, vm):
        live = [other for other in self.vms.values() if other.state != "terminated"]
        used = sum(self.vcpus(other.type) for other in (*live, vm) if other.spot == vm.spot)
        over = used > self.limits[STANDARD_SPOT if vm.spot else STANDARD]
        return "group" if over else super().shortage(vm)

    def DescribeInstanceTypes(self, Filters, MaxResults, NextToken=""):
        (architecture,) = _values(Filters)["processor-info.supported-architecture"]
        wanted = ("InstanceType", "VCpuInfo", "MemoryInfo", "GpuInfo")
        shapes = [
            {key: shape.get(key) for key in wanted}
            for shape in _shapes().values()
            if architecture in shape["ProcessorInfo"]["SupportedArchitectures"]
        ]
        shapes, cursor = self.page(shapes, NextToken)
        return {"InstanceTypes": shapes, "NextToken": cursor or None}

    def GetProducts(self, ServiceCode, Filters, NextToken=""):
        terms = {term["Field"]: term["Value"] for term in Filters}
        assert (terms["operatingSystem"], terms["tenancy"]) == ("Linux", "Shared")
        names, cursor = self.page(
            list(_shapes()) if terms["regionCode"] == REGION else [], NextToken
        )
        products = [json.dumps(self._product(name)) for name in names]
        return {"PriceList": products, **({"NextToken": cursor} if cursor else {})}

    def _product(self, name):
        def term(dollars):
            rate = {"unit": "Hrs", "pricePerUnit": {"USD": f"{dollars:.10f}"}}
            return {"SKU.TERM": {"priceDimensions": {"SKU.TERM.RATE": rate}}}

        terms = {"OnDemand": term(self.price(name)), "Reserved": term(self.price(name) / 2)}
        return {"product": {"attributes": {"instanceType": name}}, "terms": terms}

    def DescribeSpotPriceHistory(self, StartTime, Filters, MaxResults, NextToken=""):
        if "availability-zone" in _values(Filters):
            return super().DescribeSpotPriceHistory(StartTime, Filters, MaxResults, NextToken)
        prices = [
            {"InstanceType": name, "AvailabilityZone": zone, "Timestamp": datetime.now(UTC)}
            | {"SpotPrice": f"{self.price(name) * share:.6f}"}
            for name in _shapes()
            for zone, share in zip(ZONES.values(), (0.3, 0.9, 0.4), strict=True)
        ]
        prices, cursor = self.page(prices, NextToken)
        return {"SpotPriceHistory": prices, "NextToken": cursor}

    def GetServiceQuota(self, ServiceCode, QuotaCode):
        if self.limits is None:
            raise json_error("AccessDeniedException")
        return {"Quota": {"QuotaCode": QuotaCode, "Value": float(self.limits.get(QuotaCode, 0))}}

    def DescribeVpcs(self, Filters, MaxResults):
        assert _values(Filters) == {"is-default": ["true"]}
        return {"Vpcs": [{"VpcId": "vpc-1"}] * self.has_network}

    def CreateDefaultVpc(self):
        assert not self.has_network
        self.has_network = True
        self.created.append("network")
        return {"Vpc": {"VpcId": "vpc-1"}}

    def DescribeSubnets(self, Filters, MaxResults):
        assert _values(Filters)["vpc-id"] == ["vpc-1"]
        return {"Subnets": [{"SubnetId": s, "AvailabilityZone": z} for s, z in ZONES.items()]}

    def DescribeSecurityGroups(self, Filters, MaxResults):
        groups = [
            {"GroupId": group, "IpPermissions": rules}
            for group, (name, rules) in self.groups.items()
            if name in _values(Filters)["group-name"]
        ]
        return {"SecurityGroups": groups}

    def CreateSecurityGroup(self, GroupName, Description, VpcId):
        assert self.has_network and VpcId == "vpc-1"
        if any(name == GroupName for name, _ in self.groups.values()):
            raise error(400, "InvalidGroup.Duplicate")
        self.groups[group := f"sg-{next(self.numbers)}"] = (GroupName, [])
        self.created.append("security group")
        return {"GroupId": group}

    def AuthorizeSecurityGroupIngress(self, GroupId, IpPermissions):
        (rule,) = IpPermissions
        if rule in self.groups[GroupId][1]:
            raise error(400, "InvalidPermission.Duplicate")
        self.groups[GroupId][1].append(rule)
        self.created.append("rule")
        return {"Return": True}
