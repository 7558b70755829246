"""Compute Engine over HTTP, with Google's token service and a metadata server."""

import base64
import functools
import json
import re
import tempfile
import uuid
from pathlib import Path

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from tests.support.cloud_schemas import check_gce, read_gce_request
from tests.support.fake_cloud import Answer, FakeCloud, FakeVm

PROJECT = "a-project"
ZONES = ("us-central1-a", "us-central1-b")
BASE = f"https://www.googleapis.com/compute/v1/projects/{PROJECT}"
NAMES = {"insert": "create", "setMetadata": "set_tags", "delete": "destroy"}
SHORTAGES = {
    "quota": (403, "QUOTA_EXCEEDED", "Quota 'INSTANCES' exceeded.  Limit: 24.0 in region."),
    "group": (403, "QUOTA_EXCEEDED", "Quota 'N2_CPUS' exceeded.  Limit: 8.0 in region."),
    "capacity": (503, "ZONE_RESOURCE_POOL_EXHAUSTED", "The zone does not have enough resources."),
}


def error(status, reason, message="No."):
    errors = [{"reason": reason, "message": message, "domain": "global"}]
    return Answer(status, {"error": {"code": status, "message": message, "errors": errors}})


@functools.cache
def _private_key(owner):
    return rsa.generate_private_key(65537, 2048)


class FakeGce(FakeCloud):
    driver = "gce"
    image = "projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64"
    small, large = "n2-standard-2", "g2-standard-4"
    identity = {"ServiceAccount": f"worker@{PROJECT}.iam.gserviceaccount.com"}  # noqa: RUF012

    def __init__(self, loopback=None):
        super().__init__(loopback)
        self.operations_take = 0  # polls
        self._operations = {}
        self._requests = {}
        self._files = tempfile.TemporaryDirectory()

    def __exit__(self, *_):
        self._files.cleanup()
        super().__exit__()

    def parameters(self):
        return {"Project": PROJECT, "Zone": ZONES[0], "CredentialsFile": str(self.key_file())}

    @property
    def wrong_secret(self):
        return {"CredentialsFile": str(self.key_file("stranger"))}

    def key_file(self, owner="dispatcher"):
        formats = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
        key = {
            "type": "service_account",
            "project_id": PROJECT,
            "client_email": f"dispatcher@{PROJECT}.iam.gserviceaccount.com",
            "private_key": _private_key(owner)
            .private_bytes(*formats, serialization.NoEncryption())
            .decode(),
            "token_uri": f"{self.url}/token",
        }
        path = Path(self._files.name, f"{owner}.json")
        if not path.exists():
            path.write_text(json.dumps(key))
        return path

    def stop(self, vm_id):
        self.halt(self.vms[vm_id], "TERMINATED")

    def reclaim(self, vm_id):
        with self.lock:
            self.stop(vm_id)
            if self.vms[vm_id].request["scheduling"].get("instanceTerminationAction") == "DELETE":
                del self.vms[vm_id]

    def throttled(self):
        return error(403, "rateLimitExceeded", "Quota exceeded for quota metric 'Queries'.")

    def machineTypes_list(self, call, zone):
        """Only FakeGceAccount has a catalogue."""
        raise error(403, "forbidden", "Required 'compute.machineTypes.list' permission")

    def route(self, call):
        if call.path == "/token":
            return "login", lambda: self._exchange(call.form["assertion"])
        if not call.path.startswith(("/compute/", "/v1/")):
            return "metadata", lambda: self._metadata(call)
        method, path = read_gce_request(call)
        resource, verb = method.split(".")[-2:]
        if resource.endswith("Operations"):
            name, handler = "operation", self._operation
        elif resource == "instances":
            name, handler = NAMES.get(verb, verb), getattr(self, f"_{verb}")
        else:
            name, handler = f"{resource}_{verb}", getattr(self, f"{resource}_{verb}")

        def answer():
            if not self.is_logged_in(call):
                raise error(401, "authError", "Invalid Credentials")
            if path.pop("project", PROJECT) != PROJECT or path.get("zone") not in (None, *ZONES):
                raise error(404, "notFound", "The project or zone was not found")
            return Answer(200, handler(call, **path))

        return name, answer

    def _token(self):
        return {"access_token": self.grant(), "expires_in": self.token_lifetime}

    def _exchange(self, assertion):
        signed, _, signature = assertion.rpartition(".")
        expected = _private_key("dispatcher").sign(
            signed.encode(), padding.PKCS1v15(), hashes.SHA256()
        )
        if base64.urlsafe_b64decode(signature + "==") != expected:
            return Answer(400, {"error": "invalid_grant", "error_description": "Invalid JWT."})
        return Answer(200, self._token())

    def _metadata(self, call):
        assert call.headers["Metadata-Flavor"] == "Google"
        answer = PROJECT
        if call.path.endswith("/token"):
            answer = self._token()
        elif "/service-accounts/" in call.path:
            answer = {"email": f"dispatcher@{PROJECT}.iam.gserviceaccount.com"}
        return Answer(200, answer, {"Metadata-Flavor": "Google"})

    def _insert(self, call, zone):
        request_id = uuid.UUID(call.query["requestId"])
        if request_id not in self._requests:
            self._requests[request_id] = self._launch(call.json, zone)
        return self._operation(call, zone, self._requests[request_id])

    def _launch(self, body, zone):
        if f"{body['name']}.{zone}" in self.vms:
            raise error(409, "alreadyExists")
        boot, *scratch = body["disks"]
        if (image := boot["initializeParams"]["sourceImage"]) not in self.images:
            raise error(404, "notFound", f"The resource '{image}' was not found")
        assert boot["boot"] and all(disk["autoDelete"] for disk in body["disks"])
        assert body["machineType"].startswith(f"zones/{zone}/machineTypes/")
        for key, value in body["labels"].items():
            if not re.fullmatch("[a-z][a-z0-9_-]{0,62}=[a-z0-9_-]{0,63}", f"{key}={value}"):
                raise error(400, "invalid", f"Invalid value for field 'resource.labels': {key}")
        metadata = {item["key"]: item["value"] for item in body["metadata"]["items"]}
        vm = FakeVm(
            id=f"{body['name']}.{zone}",
            type=body["machineType"].rpartition("/")[2],
            location=zone,
            tags={},
            user_data=metadata["startup-script"],
            key=metadata.get("ssh-keys", "").partition(":")[2],
            spot=body["scheduling"].get("provisioningModel") == "SPOT",
            image=image,
            root_gib=int(boot["initializeParams"].get("diskSizeGb", 0)),
            scratch_gib=sum(int(disk["initializeParams"]["diskSizeGb"]) for disk in scratch),
            identity="".join(account["email"] for account in body.get("serviceAccounts", ())),
            public="accessConfigs" in body["networkInterfaces"][0],
            request=body,
        )
        body["metadata"]["fingerprint"] = str(next(self.numbers))
        if shortage := self.shortage(vm):
            return self._begin(*SHORTAGES[shortage])
        self.boot(vm)
        return self._begin()

    def _begin(self, status=None, code=None, message=None):
        name = f"operation-{next(self.numbers)}"
        errors = {"errors": [{"code": code, "message": message}]}
        outcome = {"httpErrorStatusCode": status, "error": errors} if code else {}
        running = [{"name": name, "status": "RUNNING"}] * self.operations_take
        self._operations[name] = [*running, {"name": name, "status": "DONE", **outcome}]
        return name

    def _operation(self, call, zone=None, operation=None):
        states = self._operations[operation]
        return check_gce(states.pop(0) if len(states) > 1 else states[0], "Operation")

    def _list(self, call, zone):
        pattern = r'labels\.([\w-]+)(?::\*| = "([\w-]*)")'
        key, value = re.fullmatch(pattern, call.query["filter"]).groups()
        cursor = call.query.get("pageToken", "")
        vms = [
            vm
            for vm in self.listed(not cursor)
            if vm.location == zone
            and key in vm.request["labels"]
            and value in (None, vm.request["labels"][key])
        ]
        vms, cursor = self.page(vms, cursor)
        page = {"items": [self._describe(vm) for vm in vms], "nextPageToken": cursor}
        given = {name: part for name, part in page.items() if part}
        return check_gce({"kind": "compute#instanceList", **given}, "InstanceList")

    def _describe(self, vm):
        interface = {} if vm.unlisted_for else {"networkIP": vm.private_address}
        if vm.public and interface:
            interface["accessConfigs"] = [{"natIP": vm.public_address}]
        return {
            **{name: vm.request[name] for name in ("name", "labels", "metadata")},
            "zone": f"{BASE}/zones/{vm.location}",
            "machineType": f"{BASE}/{vm.request['machineType']}",
            "status": vm.state.upper(),
            "creationTimestamp": vm.created_at.isoformat(timespec="milliseconds"),
            "networkInterfaces": [interface],
        }

    def _find(self, zone, instance):
        if not (vm := self.vms.get(f"{instance}.{zone}")):
            raise error(404, "notFound", f"The resource '{instance}' was not found")
        return vm

    def _get(self, call, zone, instance):
        return check_gce(self._describe(self._find(zone, instance)), "Instance")

    def _setMetadata(self, call, zone, instance):
        request = self._find(zone, instance).request
        if call.json["fingerprint"] != request["metadata"]["fingerprint"]:
            raise error(412, "conditionNotMet", "Supplied fingerprint does not match.")
        request["metadata"] = call.json | {"fingerprint": str(next(self.numbers))}
        return self._operation(call, zone, self._begin())

    def _delete(self, call, zone, instance):
        self.halt(self.vms.pop(self._find(zone, instance).id), "deleted")
        return self._operation(call, zone, self._begin())
