"""EC2 over HTTP. It checks signatures with botocore, and writes its XML by botocore's model."""

import base64
import hashlib
import re
from datetime import UTC, datetime, timedelta
from functools import partial
from xml.sax.saxutils import escape

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from tests.support.cloud_schemas import (
    check_aws_reply,
    read_aws_json_request,
    read_ec2_request,
    write_ec2_reply,
)
from tests.support.fake_cloud import Answer, FakeCloud, FakeVm

REGION = "mx-central-1"  # one that libcloud does not know
ZONES = {"subnet-a": f"{REGION}a", "subnet-b": f"{REGION}b", "subnet-c": f"{REGION}c"}
ROOT_DEVICE = "/dev/sda1"
ALIAS = "resolve:ssm:"
NAMES = {
    "RunInstances": "create",
    "DescribeInstances": "list",
    "CreateTags": "set_tags",
    "TerminateInstances": "destroy",
}
SHORTAGES = {
    "quota": (400, "InstanceLimitExceeded", "Your quota allows for 0 more running instance(s)."),
    "group": (400, "VcpuLimitExceeded", "You have requested more vCPU capacity than your limit."),
    "capacity": (500, "InsufficientInstanceCapacity", "We do not have sufficient capacity."),
}


def error(status, code, message="No."):
    detail = f"<Code>{code}</Code><Message>{escape(message)}</Message>"
    return Answer(status, f"<Response><Errors><Error>{detail}</Error></Errors></Response>")


def json_error(code, message="No."):
    return Answer(400, {"__type": code, "message": message})


class FakeEc2(FakeCloud):
    driver = "ec2"
    image = "ami-0123456789abcdef0"
    small, large = "m5.large", "g5.xlarge"
    identity = {"IAMInstanceProfile": "worker"}  # noqa: RUF012
    wrong_secret = {"SecretAccessKey": "not-the-secret"}  # noqa: RUF012

    def __init__(self, loopback=None):
        super().__init__(loopback)
        self.keys = {"AKIAFAKE": Credentials("AKIAFAKE", "the-secret-key")}
        self.key_pairs = {}  # name: (fingerprint, key)
        self.spot_prices = []  # (type, zone, time, price)
        self.image_volumes = {ROOT_DEVICE: True}  # whether each is deleted on termination
        self._left_volumes = []
        self._orders = {}

    def parameters(self):
        keys = {"AccessKeyID": "AKIAFAKE", "SecretAccessKey": "the-secret-key"}
        return {**keys, "Region": REGION, "SubnetID": "subnet-a", "SecurityGroupIDs": ["sg-1"]}

    def resources(self):
        with self.lock:
            live = [vm.id for vm in self.vms.values() if vm.state != "terminated"]
            return sorted(live + self._left_volumes)

    def stop(self, vm_id):
        self.halt(self.vms[vm_id], "stopped")

    def reclaim(self, vm_id):
        self.kill(vm_id, "Server.SpotInstanceTermination: Spot Instance interruption")

    def kill(self, vm_id, reason):
        self.vms[vm_id].state_reason = reason
        self.halt(self.vms[vm_id], "terminated")

    def throttled(self):
        return error(503, "RequestLimitExceeded", "Request limit exceeded.")

    def route(self, call):
        if call.path.startswith("/latest/"):
            return "login", partial(self._metadata, call)
        assert (call.method, call.path, call.query) == ("POST", "/", {})
        if "X-Amz-Target" in call.headers:
            return self._route_json(call)
        action, arguments = read_ec2_request(call.form)

        def answer():
            if not self._is_signed(call, "ec2", REGION):
                raise error(401, "AuthFailure", "AWS was not able to validate the credentials")
            return Answer(200, write_ec2_reply(action, getattr(self, action)(**arguments)))

        return NAMES.get(action, action), answer

    def _route_json(self, call):
        """The services beside EC2."""
        service, action, arguments = read_aws_json_request(call)

        def answer():
            if not self._is_signed(call, service, "us-east-1" if service == "pricing" else REGION):
                raise json_error("UnrecognizedClientException", "The security token is invalid.")
            return Answer(200, check_aws_reply(service, action, getattr(self, action)(**arguments)))

        return action, answer

    def _is_signed(self, call, service, region):
        pattern = r"AWS4-HMAC-SHA256 Credential=(\w*)/\S+, SignedHeaders=(\S+), Signature=(\w+)"
        key_id, signed, signature = re.fullmatch(pattern, call.headers["Authorization"]).groups()
        keys = self.keys.get(key_id)
        if not keys or keys.token != call.headers.get("x-amz-security-token"):
            return False
        headers = {name: call.headers[name] for name in signed.split(";")}
        assert headers.get("x-amz-content-sha256") in (None, hashlib.sha256(call.body).hexdigest())
        request = AWSRequest("POST", self.url + "/", headers, call.body)
        request.context["timestamp"] = headers["x-amz-date"]
        signer = SigV4Auth(keys, service, region)
        signer.headers_to_sign = lambda request: request.headers  # it would skip User-Agent
        text = signer.string_to_sign(request, signer.canonical_request(request))
        return signer.signature(text, request) == signature

    def _metadata(self, call):
        """The instance metadata service of a machine with a role."""
        if call.path == "/latest/api/token":
            return Answer(200, "session")
        if call.path.endswith("/security-credentials/"):
            return Answer(200, "dispatcher")
        keys = Credentials(f"ASIA{next(self.numbers)}", "temporary", self.grant())
        self.keys[keys.access_key] = keys
        expiry = datetime.now(UTC) + timedelta(seconds=self.token_lifetime)
        role = {"AccessKeyId": keys.access_key, "SecretAccessKey": keys.secret_key}
        return Answer(200, {**role, "Token": keys.token, "Expiration": f"{expiry:%FT%TZ}"})

    def RunInstances(self, **request):
        (interface,) = request["NetworkInterfaces"]
        subnet = interface.get("SubnetId", "subnet-a")
        if subnet not in ZONES:
            raise error(400, "InvalidSubnetID.NotFound", f"The subnet ID '{subnet}' does not exist")
        assert len(request["ClientToken"]) <= 64
        order = (request["ClientToken"], ZONES[subnet])  # a token holds only within a zone
        if not (vm := self._orders.get(order)):
            vm = self._orders[order] = self._launch(request, interface, subnet)
        if vm.request != request:
            raise error(400, "IdempotentParameterMismatch")
        return {"Instances": [self._describe(vm) | {"State": {"Name": "pending"}}]}

    def _launch(self, request, interface, subnet):
        self._check_image(request["ImageId"])
        if "KeyName" in request and request["KeyName"] not in self.key_pairs:
            raise error(400, "InvalidKeyPair.NotFound", "The key pair does not exist")
        volumes = {m["DeviceName"]: m["Ebs"] for m in request.get("BlockDeviceMappings", ())}
        assert all(part["DeleteOnTermination"] for part in (interface, *volumes.values()))
        added = [volume for name, volume in volumes.items() if name not in self.image_volumes]
        vm = FakeVm(
            id=f"i-{next(self.numbers):017x}",
            type=request["InstanceType"],
            location=subnet,
            tags={tag["Key"]: tag["Value"] for tag in request["TagSpecifications"][0]["Tags"]},
            user_data=base64.b64decode(request["UserData"]).decode(),
            key=self.key_pairs[request["KeyName"]][1] if "KeyName" in request else "",
            spot=request.get("InstanceMarketOptions", {}).get("MarketType") == "spot",
            image=request["ImageId"],
            root_gib=volumes.get(ROOT_DEVICE, {}).get("VolumeSize", 0),
            scratch_gib=sum(volume["VolumeSize"] for volume in added),
            identity=request.get("IamInstanceProfile", {}).get("Name", ""),
            public=interface.get("AssociatePublicIpAddress", True),
            request=request,
        )
        if shortage := self.shortage(vm):
            raise error(*SHORTAGES[shortage])
        self.boot(vm)
        lasting = [name for name, goes in self.image_volumes.items() if not goes]
        self._left_volumes += [vm.id + name for name in lasting if name not in volumes]
        return vm

    def _check_image(self, image):
        if image not in self.images and image not in self._amis().values():
            raise error(400, "InvalidAMIID.NotFound", f"The image id '[{image}]' does not exist")

    def _amis(self):
        """The ids that SSM holds for those of the images that are aliases, by parameter name."""
        names = (image.removeprefix(ALIAS) for image in self.images if image.startswith(ALIAS))
        return {name: f"ami-{hashlib.sha256(name.encode()).hexdigest()[:17]}" for name in names}

    def GetParameters(self, Names):
        amis = self._amis()
        return {"Parameters": [{"Name": n, "Value": amis[n]} for n in Names if n in amis]}

    def DescribeImages(self, ImageIds):
        (image,) = ImageIds
        assert image.startswith("ami-")
        self._check_image(image)
        mappings = [
            {"DeviceName": name, "Ebs": {"VolumeSize": 8, "DeleteOnTermination": goes}}
            for name, goes in self.image_volumes.items()
        ]
        described = {"RootDeviceName": ROOT_DEVICE, "BlockDeviceMappings": mappings}
        return {"Images": [{"ImageId": image, **described}]}

    def DescribeInstances(self, Filters, MaxResults, NextToken=""):
        assert 5 <= MaxResults <= 1000
        (condition,) = Filters
        name, values = condition["Name"], condition["Values"]

        def matches(tags):
            return tags.keys() & values if name == "tag-key" else tags.get(name[4:]) in values

        # EC2 filters each page after it has cut it, so one may be empty and yet not be the last.
        vms, cursor = self.page(self.listed(not NextToken), NextToken)
        reservations = [{"Instances": [self._describe(vm)]} for vm in vms if matches(vm.tags)]
        return {"Reservations": reservations, "NextToken": cursor or None}

    def _describe(self, vm):
        addressed = vm.state != "terminated" and not vm.unlisted_for
        reason = {"Code": vm.state_reason.partition(":")[0], "Message": vm.state_reason}
        return {
            "InstanceId": vm.id,
            "InstanceType": vm.type,
            "State": {"Name": vm.state},
            "StateReason": reason if vm.state_reason else None,
            "LaunchTime": vm.created_at,
            "Placement": {"AvailabilityZone": ZONES[vm.location]},
            "InstanceLifecycle": "spot" if vm.spot else None,
            "SubnetId": vm.location if addressed else None,
            "PrivateIpAddress": vm.private_address if addressed else None,
            "PublicIpAddress": vm.public_address if addressed and vm.public else None,
            "Tags": [{"Key": key, "Value": value} for key, value in vm.tags.items()],
        }

    def _find(self, vm_id):
        if vm_id not in self.vms:
            problem = "NotFound" if vm_id.startswith("i-") else "Malformed"
            raise error(400, f"InvalidInstanceID.{problem}", f"No instance has the ID '{vm_id}'")
        return self.vms[vm_id]

    def CreateTags(self, Resources, Tags):
        for vm in map(self._find, Resources):
            vm.tags.update({tag["Key"]: tag["Value"] for tag in Tags})

    def TerminateInstances(self, InstanceIds):
        for vm in map(self._find, InstanceIds):
            self.halt(vm, "terminated")
        return {}

    def DescribeKeyPairs(self, Filters):
        (condition,) = Filters
        assert condition["Name"] == "fingerprint"
        found = [name for name, pair in self.key_pairs.items() if pair[0] in condition["Values"]]
        return {"KeyPairs": [{"KeyName": name} for name in found]}

    def ImportKeyPair(self, KeyName, PublicKeyMaterial):
        if KeyName in self.key_pairs:
            raise error(400, "InvalidKeyPair.Duplicate", "The keypair already exists")
        key = base64.b64decode(PublicKeyMaterial).decode()
        digest = hashlib.sha256(base64.b64decode(key.split()[1])).digest()
        self.key_pairs[KeyName] = (base64.b64encode(digest).decode(), key)
        return {"KeyName": KeyName}

    def DescribeSpotPriceHistory(self, StartTime, Filters, MaxResults, NextToken=""):
        wanted = {condition["Name"]: condition["Values"] for condition in Filters}
        assert wanted["product-description"] == ["Linux/UNIX"]
        changes, complete = [], set()
        for instance_type, zone, time, price in sorted(
            self.spot_prices, key=lambda p: p[2], reverse=True
        ):
            asked = instance_type in wanted["instance-type"] and zone in wanted["availability-zone"]
            if asked and (instance_type, zone) not in complete:
                market = {"InstanceType": instance_type, "AvailabilityZone": zone}
                changes.append({**market, "Timestamp": time, "SpotPrice": f"{price:.6f}"})
            if time <= StartTime:  # the price then in force is the last that EC2 gives
                complete.add((instance_type, zone))
        changes, cursor = self.page(changes, NextToken)
        return {"SpotPriceHistory": changes, "NextToken": cursor}
