"""Azure Resource Manager over HTTP, with Entra's token service and a managed identity."""

import base64
import re
from datetime import UTC, datetime
from functools import partial
from urllib.parse import urlencode

from tests.support.cloud_schemas import check_azure
from tests.support.fake_cloud import Answer, FakeCloud, FakeVm

SUBSCRIPTION = "/subscriptions/a-subscription"
GROUP = f"{SUBSCRIPTION}/resourceGroups/workers/providers"
AS_CREATED = GROUP.replace("workers", "Workers")  # ids in requests may be in any letter case
SUBNET = f"{GROUP}/Microsoft.Network/virtualNetworks/net/subnets/compute"
VMS, DISKS = "Microsoft.Compute/virtualMachines", "Microsoft.Compute/disks"
NICS, ADDRESSES = "Microsoft.Network/networkInterfaces", "Microsoft.Network/publicIPAddresses"
SCHEMAS = {NICS: "NetworkInterface", ADDRESSES: "PublicIPAddress"}
NAMES = {"PUT": "create", "PATCH": "set_tags", "DELETE": "destroy", "GET": "get", "LIST": "list"}
QUOTA = "Operation could not be completed as it results in exceeding approved {} Cores quota."
QUOTAS = {"quota": QUOTA.format("Total Regional"), "group": QUOTA.format("standardDSv3Family")}


def error(status, code, message="No.", **headers):
    return Answer(status, {"error": {"code": code, "message": message}}, headers)


class FakeAzure(FakeCloud):
    """Calls on a VM's parts are named like "PUT networkInterfaces" and "LIST disks"."""

    driver = "azure"
    image = "Canonical:ubuntu-24_04-lts:server:latest"
    small, large = "Standard_D2s_v3", "Standard_NC6s_v3"
    identity = {  # noqa: RUF012
        "ManagedIdentity": f"{GROUP}/Microsoft.ManagedIdentity/userAssignedIdentities/worker"
    }
    wrong_secret = {"ClientSecret": "not-the-secret"}  # noqa: RUF012

    def __init__(self, loopback=None):
        super().__init__(loopback)
        self.group, self.subnet = GROUP, SUBNET
        self.parts = {NICS: {}, ADDRESSES: {}, DISKS: {}}  # name: body
        self.operations_take = 0  # polls
        self._operations = {}

    def parameters(self):
        return {
            "SubscriptionID": "a-subscription",
            "TenantID": "a-tenant",
            "ClientID": "a-client",
            "ClientSecret": "the-secret-key",
            "ResourceGroup": "workers",
            "Network": "net",
            "Subnet": "compute",
        }

    def resources(self):
        with self.lock:
            return sorted(
                [
                    *self.vms,
                    *(name for resource_type in self.parts.values() for name in resource_type),
                ]
            )

    def stop(self, vm_id):
        self.halt(self.vms[vm_id], "ProvisioningState/succeeded PowerState/stopped")

    def reclaim(self, vm_id):
        with self.lock:
            self.stop(vm_id)
            if self.vms[vm_id].request["properties"].get("evictionPolicy") == "Delete":
                self._remove(vm_id)

    def throttled(self):
        return error(429, "OperationNotAllowed", "Too many requests.", **{"Retry-After": "0"})

    def route(self, call):
        if call.path == "/api/retail/prices":  # only FakeAzureAccount has any
            return "prices", lambda: Answer(200, {"Items": []})
        if call.path.endswith("/.well-known/openid-configuration"):
            base = f"{self.url.replace('http', 'https')}/{call.path.split('/')[1]}/oauth2/v2.0"
            urls = {
                "authorization_endpoint": f"{base}/authorize",
                "token_endpoint": f"{base}/token",
            }
            return "discovery", lambda: Answer(200, urls)
        if call.path.endswith(("/oauth2/token", "/oauth2/v2.0/token")):
            return "login", partial(self._log_in, call)
        assert re.fullmatch(r"20\d\d-\d\d-\d\d", call.query["api-version"])
        name, answer = self._route(call)

        def guarded():
            if not self.is_logged_in(call):
                raise error(401, "InvalidAuthenticationToken", "The access token is invalid.")
            return answer()

        return name, guarded

    def _route(self, call):
        if call.path.startswith(f"{SUBSCRIPTION}/operations/"):
            states = self._operations[call.path]
            return "operation", lambda: Answer(200, states.pop(0) if states[1:] else states[0])
        if call.path == f"{SUBSCRIPTION}/providers/{VMS}":
            assert call.query["statusOnly"] == "true"
            return "statuses", lambda: self._page(call, list(map(self._status, self.vms.values())))
        if not (match := re.fullmatch(rf"{self.group}/([^/]+/[^/]+)/?([^/]*)", call.path)):
            raise error(404, "ResourceGroupNotFound", "The resource group could not be found.")
        resource_type, name = match.groups()
        verb = call.method if name else "LIST"
        if resource_type == VMS:
            return NAMES[verb], partial(getattr(self, f"_{verb.lower()}_vm"), call, name)
        answer = partial(getattr(self, f"_{verb.lower()}_part"), call, resource_type, name)
        return f"{verb} {resource_type.partition('/')[2]}", answer

    def _log_in(self, call):
        if call.path.startswith("/metadata/identity/"):
            assert call.headers["Metadata"] == "true" and call.query["resource"]
        else:
            assert call.form["grant_type"] == "client_credentials"
            assert call.form["scope"] == "https://management.azure.com/.default"
            proof = call.form.get("client_secret") or call.form.get("client_assertion")
            claim = (call.path.split("/")[1], call.form.get("client_id"), proof.strip())
            if claim != ("a-tenant", "a-client", "the-secret-key"):
                why = f"AADSTS7000215: Invalid client secret provided: {proof}"
                return Answer(401, {"error": "invalid_client", "error_description": why})
        grant = {"access_token": self.grant(), "expires_in": self.token_lifetime}
        return Answer(200, {**grant, "token_type": "Bearer"})

    def _page(self, call, items):
        items, cursor = self.page(items, call.query.get("$skiptoken", ""))
        link = f"{self.url}{call.path}?{urlencode(call.query | {'$skiptoken': cursor})}"
        return Answer(200, {"value": items, **({"nextLink": link} if cursor else {})})

    def begin(self, status, body, **failure):
        end = {"status": "Failed", "error": failure} if failure else {"status": "Succeeded"}
        path = f"{SUBSCRIPTION}/operations/{next(self.numbers)}"
        self._operations[path] = [{"status": "InProgress"}] * self.operations_take + [end]
        link = f"{self.url}{path}?api-version=2024-07-01"
        return Answer(status, body, {"Azure-AsyncOperation": link})

    def _put_vm(self, call, name):
        body = check_azure(call.json, "compute", "VirtualMachine")
        if name in self.vms:
            self.vms[name].tags = body["tags"]
            return self.begin(200, self._describe(self.vms[name]))
        assert len(name) <= 64
        vm = self._vm_from(name, body)
        shortage = self.shortage(vm)
        if shortage in QUOTAS:
            raise error(409, "OperationNotAllowed", QUOTAS[shortage])
        storage = body["properties"]["storageProfile"]
        for disk in (storage["osDisk"], *storage.get("dataDisks", ())):
            source = {"createOption": disk["createOption"]}
            made = {"timeCreated": datetime.now(UTC).isoformat(), "creationData": source}
            self.parts[DISKS][disk["name"]] = {"properties": made}
        if shortage:
            vm.state = "ProvisioningState/failed/AllocationFailed"
            self.vms[name] = vm
            failure = {"code": "AllocationFailed", "message": "We do not have sufficient capacity."}
            return self.begin(201, self._describe(vm), **failure)
        self.boot(vm)
        return self.begin(201, self._describe(vm))

    def _vm_from(self, name, body):
        properties = body["properties"]
        storage, system = properties["storageProfile"], properties["osProfile"]
        if (image := ":".join(storage["imageReference"].values())) not in self.images:
            raise error(404, "PlatformImageNotFound", f"The image '{image}' is not available.")
        (nic,) = properties["networkProfile"]["networkInterfaces"]
        if not (nic := self.parts[NICS].get(_name(nic["id"]))):
            raise error(400, "NotFound", "The network interface was not found.")
        keys = system["linuxConfiguration"].get("ssh", {}).get("publicKeys", ())
        for key in keys:
            assert key["path"] == f"/home/{system['adminUsername']}/.ssh/authorized_keys"
        return FakeVm(
            id=name,
            type=properties["hardwareProfile"]["vmSize"],
            location=_ip(nic)["subnet"]["id"],
            tags=body["tags"],
            user_data=base64.b64decode(system["customData"]).decode(),
            key="".join(key["keyData"] for key in keys),
            spot=properties.get("priority") == "Spot",
            image=image,
            root_gib=storage["osDisk"].get("diskSizeGB", 0),
            scratch_gib=sum(disk["diskSizeGB"] for disk in storage.get("dataDisks", ())),
            identity="".join(body.get("identity", {}).get("userAssignedIdentities", ())),
            public="publicIPAddress" in _ip(nic),
            request=body,
        )

    def _describe(self, vm):
        return {**vm.request, "id": f"{self.group}/{VMS}/{vm.id}", "name": vm.id, "tags": vm.tags}

    def _status(self, vm):
        running = "ProvisioningState/succeeded PowerState/running"
        codes = (running if vm.state == "running" else vm.state).split()
        view = {"instanceView": {"statuses": [{"code": code} for code in codes]}}
        vm_id = (
            f"{self.group.replace('workers', 'WORKERS')}/{VMS}/{vm.id}"  # as this list really does
        )
        status = {"id": vm_id, "location": "centralus", "properties": view}
        return check_azure(status, "compute", "VirtualMachine")

    def _list_vm(self, call, name):
        vms = self.listed("$skiptoken" not in call.query)
        return self._page(call, list(map(self._describe, vms)))

    def _get_vm(self, call, name):
        if name not in self.vms:
            raise error(404, "ResourceNotFound", f"The Resource '{name}' was not found.")
        return Answer(200, self._describe(self.vms[name]))

    def _patch_vm(self, call, name):
        self._get_vm(call, name)
        self.vms[name].tags = check_azure(call.json, "compute", "VirtualMachineUpdate")["tags"]
        return self._get_vm(call, name)

    def _delete_vm(self, call, name):
        if name not in self.vms:
            return Answer(204)
        self._remove(name)
        return self.begin(202, "")

    def _remove(self, name):
        vm = self.vms.pop(name)
        self.halt(vm, "deleted")
        for resource_type, part, options in self._parts_of(vm):
            if options.get("deleteOption") == "Delete":
                del self.parts[resource_type][part]

    def _parts_of(self, vm):
        storage = vm.request["properties"]["storageProfile"]
        (nic,) = vm.request["properties"]["networkProfile"]["networkInterfaces"]
        disks = (storage["osDisk"], *storage.get("dataDisks", ()))
        parts = [(DISKS, disk["name"], disk) for disk in disks]
        if address := _ip(self.parts[NICS][_name(nic["id"])]).get("publicIPAddress"):
            parts.append((ADDRESSES, _name(address["id"]), address.get("properties", {})))
        return [*parts, (NICS, _name(nic["id"]), nic["properties"])]

    def _put_part(self, call, resource_type, name):
        body = check_azure(call.json, "network", SCHEMAS[resource_type])
        if resource_type == NICS and (subnet := _ip(body)["subnet"]["id"]) != self.subnet:
            raise error(400, "InvalidResourceReference", f"Resource {subnet} was not found.")
        self.parts[resource_type][name] = body
        if self.operations_take:
            return self.begin(201, self._describe_part(resource_type, name))
        return Answer(201, self._describe_part(resource_type, name))

    def _describe_part(self, resource_type, name):
        body = self.parts[resource_type][name]
        part = {
            "location": "centralus",
            **body,
            "id": f"{self.group.replace('workers', 'Workers')}/{resource_type}/{name}",
            "name": name,
        }
        part["properties"] = properties = dict(body["properties"])
        vm = self._vm_using(resource_type, name)
        if resource_type == DISKS:
            owner = {"managedBy": f"{self.group}/{VMS}/{vm.id}"} if vm else {}
            return check_azure(part | owner, "compute", "Disk")
        if resource_type == NICS and vm:
            properties["virtualMachine"] = {"id": f"{self.group}/{VMS}/{vm.id}"}
            address = {} if vm.unlisted_for else {"privateIPAddress": vm.private_address}
            properties["ipConfigurations"] = [{"properties": _ip(body) | address}]
        if resource_type == ADDRESSES and (nic := self._nic_using(name)):
            properties["ipConfiguration"] = {
                "id": f"{self.group}/{NICS}/{nic}/ipConfigurations/ip1"
            }
            properties["ipAddress"] = vm.public_address if vm else "203.0.113.255"
        return check_azure(part, "network", SCHEMAS[resource_type])

    def _vm_using(self, resource_type, name):
        vm = self.vms.get(name.rpartition("-")[0])
        return (
            vm
            if vm and any(part[:2] == (resource_type, name) for part in self._parts_of(vm))
            else None
        )

    def _nic_using(self, address):
        for name, nic in self.parts[NICS].items():
            if _name(_ip(nic).get("publicIPAddress", {}).get("id", "")) == address:
                return name
        return None

    def _list_part(self, call, resource_type, name):
        return self._page(
            call, [self._describe_part(resource_type, name) for name in self.parts[resource_type]]
        )

    def _get_part(self, call, resource_type, name):
        if name not in self.parts[resource_type]:
            raise error(404, "ResourceNotFound", f"The Resource '{name}' was not found.")
        return Answer(200, self._describe_part(resource_type, name))

    def _delete_part(self, call, resource_type, name):
        if self._vm_using(resource_type, name) or self._nic_using(name):
            raise error(400, "InUse", f"{name} is in use and cannot be deleted.")
        return self.begin(202, "") if self.parts[resource_type].pop(name, None) else Answer(204)


def _name(resource_id):
    return resource_id.rpartition("/")[2]


def _ip(nic):
    return nic["properties"]["ipConfigurations"][0]["properties"]
