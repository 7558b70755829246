"""A new Azure subscription: no provider registered, no group, a few sizes at made-up prices."""

import re
from urllib.parse import urlencode

from tests.support.cloud_schemas import azure_operation, check_azure, check_azure_model
from tests.support.fake_azure import SUBSCRIPTION, FakeAzure, error
from tests.support.fake_cloud import Answer

REGION = "eastus"
# name: family, GiB a vCPU, dollars a vCPU, and what sets it apart
SERIES = {
    "Standard_D{}s_v5": ("standardDSv5Family", 4, 0.048, {}),
    "Standard_D{}as_v5": ("standardDASv5Family", 4, 0.043, {}),
    "Standard_E{}s_v5": ("standardESv5Family", 8, 0.063, {}),
    "Standard_F{}s_v2": ("standardFSv2Family", 2, 0.042, {"LowPriorityCapable": "False"}),
    "Standard_NC{}as_T4_v3": ("Standard NCASv3_T4 Family", 7, 0.13, {"GPUs": "1"}),
    # Cheap, to tempt a menu:
    "Standard_D{}ps_v5": ("standardDPSv5Family", 4, 0.01, {"CpuArchitectureType": "Arm64"}),
    "Standard_B{}ms": ("standardBSFamily", 4, 0.01, {}),
    "Standard_D{}s_v3": ("standardDSv3Family", 4, 0.01, {"HyperVGenerations": "V1"}),
    "Standard_D{}s_v4": ("standardDSv4Family", 4, 0.01, {"withheld": "True"}),
}
SIZES = {name.format(n): (n, *rest) for name, rest in SERIES.items() for n in (2, 4, 8, 16)}
del SIZES["Standard_NC2as_T4_v3"]
OPERATIONS = {
    "resource.subscriptions": "subscriptions_list",
    "resource.resources": "providers_get providers_register resource_groups_get "
    "resource_groups_create_or_update",
    "compute": "resource_skus_list usage_list",
    "network": "network_security_groups_get network_security_groups_create_or_update "
    "security_rules_create_or_update virtual_networks_get virtual_networks_create_or_update",
}


class FakeAzureAccount(FakeAzure):
    region = REGION

    def __init__(self, loopback=None):
        super().__init__(loopback)
        self.price_factor = 1
        self.limits = {"cores": 4, "lowPriorityCores": 3, "standardDASv5Family": 0}
        self.limits["Standard NCASv3_T4 Family"] = 0
        self.subscriptions = ["a-subscription"]
        self.registered = set()
        self.group = self.subnet = self.security_group = self.network = None

    def login(self):
        names = {"TenantID": "TENANT_ID", "ClientID": "CLIENT_ID", "ClientSecret": "CLIENT_SECRET"}
        return {f"AZURE_{name}": self.parameters()[key] for key, name in names.items()}

    def raise_quotas(self):
        self.limits = dict.fromkeys(self.limits, 64)

    def ssh_sources(self, vm):
        (subnet,) = self.network["properties"]["subnets"]
        assert vm.location == self.subnet
        assert subnet["properties"]["networkSecurityGroup"]["id"] == self.security_group["id"]
        rules = [rule["properties"] for rule in self.security_group["properties"]["securityRules"]]
        assert all(rule["destinationPortRange"] == "22" for rule in rules)
        return [rule["sourceAddressPrefix"] for rule in rules]

    def price(self, name):
        vcpus, _, _, rate, _ = SIZES[name]
        return round(vcpus * rate * self.price_factor, 6)

    def vcpus(self, name):
        return SIZES[name][0]

    def shortage(self, vm):
        used = sum(self.vcpus(other.type) for other in (*self.vms.values(), vm) if not other.spot)
        return "quota" if used > self.limits["cores"] else super().shortage(vm)

    def route(self, call):
        if call.path == "/api/retail/prices":
            assert "Authorization" not in call.headers
            return "prices", lambda: self._prices(call)
        return super().route(call)

    def _route(self, call):
        for package, names in OPERATIONS.items():
            for name in names.split():
                if (path := azure_operation(package, name, call)) is not None:
                    assert path.pop("subscription_id", "a-subscription") == "a-subscription"
                    return name, lambda: getattr(self, name)(call, **path)  # noqa: B023
        return super()._route(call)

    def _prices(self, call):
        terms = dict(re.findall(r"(\w+) eq '([^']*)'", call.query["$filter"]))
        assert (terms["serviceName"], terms["priceType"]) == ("Virtual Machines", "Consumption")
        variants = [
            ("", "", 1),
            ("", " Spot", 0.2),
            ("", " Low Priority", 0.1),
            (" Windows", "", 2),
        ]
        rows = [
            {"armSkuName": name, "skuName": name + suffix, "retailPrice": self.price(name) * share}
            | {"productName": f"Virtual Machines Some Series{system}"}
            for name in (SIZES if terms["armRegionName"] == REGION else ())
            for system, suffix, share in variants
        ]
        rows, cursor = self.page(rows, call.query.get("$skip", ""))
        link = f"{self.url}{call.path}?{urlencode(call.query | {'$skip': cursor})}"
        return Answer(200, {"Items": rows, "NextPageLink": link if cursor else None})

    def subscriptions_list(self, call):
        found = [{"subscriptionId": name, "state": "Enabled"} for name in self.subscriptions]
        model = "resource.subscriptions", "Subscription"
        return self._page(call, [check_azure_model(item, *model) for item in found])

    def resource_skus_list(self, call):
        skus = [{"resourceType": "disks", "name": "Premium_LRS"}]
        for name, (vcpus, family, gib, _, traits) in SIZES.items():
            usual = {"HyperVGenerations": "V1,V2", "LowPriorityCapable": "True"}
            facts = {"vCPUs": str(vcpus), "MemoryGB": str(vcpus * gib), **usual, **traits}
            skus.append(
                {"resourceType": "virtualMachines", "name": name, "family": family}
                | {"capabilities": [{"name": key, "value": value} for key, value in facts.items()]}
                | {"restrictions": [{"type": "Location" if "withheld" in traits else "Zone"}]}
            )
        skus = skus if call.query["$filter"] == f"location eq '{REGION}'" else []
        return self._page(call, [check_azure_model(sku, "compute", "ResourceSku") for sku in skus])

    def usage_list(self, call, location):
        if self.limits is None:
            raise error(403, "AuthorizationFailed")
        usages = [{"name": {"value": name}, "limit": limit} for name, limit in self.limits.items()]
        return self._page(call, [check_azure_model(usage, "compute", "Usage") for usage in usages])

    def providers_get(self, call, resource_provider_namespace):
        state = "Registered" if resource_provider_namespace in self.registered else "NotRegistered"
        provider = {"registrationState": state}
        return Answer(200, check_azure_model(provider, "resource.resources", "Provider"))

    def providers_register(self, call, resource_provider_namespace):
        self.registered.add(resource_provider_namespace)
        self.created.append("registration")
        return Answer(200, {"registrationState": "Registering"})

    def resource_groups_get(self, call, resource_group_name):
        if self.group != f"{SUBSCRIPTION}/resourceGroups/{resource_group_name}/providers":
            raise error(404, "ResourceGroupNotFound")
        return Answer(200, {"location": REGION})

    def resource_groups_create_or_update(self, call, resource_group_name):
        self.group = f"{SUBSCRIPTION}/resourceGroups/{resource_group_name}/providers"
        self.created.append("resource group")
        return Answer(201, check_azure_model(call.json, "resource.resources", "ResourceGroup"))

    def _found(self, call, resource):
        if not resource or resource["id"] != call.path:
            raise error(404, "ResourceNotFound" if self.group else "ResourceGroupNotFound")
        return Answer(200, resource)

    def _new(self, call, schema, what):
        assert call.path.startswith(self.group) and "Microsoft.Network" in self.registered
        self.created.append(what)
        return {"id": call.path, **check_azure(call.json, "network", schema)}

    def network_security_groups_get(self, call, **_):
        return self._found(call, self.security_group)

    def network_security_groups_create_or_update(self, call, **_):
        self.security_group = self._new(call, "NetworkSecurityGroup", "security group")
        self.security_group["properties"] = {"securityRules": []}  # a PUT replaces them
        return self.begin(201, self.security_group)

    def security_rules_create_or_update(self, call, **_):
        rules = self.security_group["properties"]["securityRules"]
        rule = self._new(call, "SecurityRule", "rule")
        if any(r["properties"]["priority"] == rule["properties"]["priority"] for r in rules):
            raise error(400, "SecurityRuleConflict")
        rules.append(rule)
        return self.begin(201, rule)

    def virtual_networks_get(self, call, **_):
        return self._found(call, self.network)

    def virtual_networks_create_or_update(self, call, **_):
        self.network = self._new(call, "VirtualNetwork", "network")
        self.subnet = f"{call.path}/subnets/{self.network['properties']['subnets'][0]['name']}"
        return self.begin(201, self.network)
