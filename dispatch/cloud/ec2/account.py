"""An AWS account, for `init`: VMs go in the default VPC, in a security group of their own."""

from collections.abc import Sequence
from ipaddress import IPv4Network
from xml.etree.ElementTree import Element

import tenacity

from dispatch.cloud.ec2.api import Ec2Api, Ec2Dialect, filters, text, whole_number
from dispatch.cloud.ec2.catalog import read_catalog
from dispatch.cloud.ec2.services import Services
from dispatch.cloud.remote.errors import Refusal, cloud_call
from dispatch.cloud.remote.replies import poll
from dispatch.cloud.remote.wire import Wire
from dispatch.cloud.setup.account import Catalog, Network, Plan
from dispatch.config.driver_parameters import DriverParameters
from dispatch.model.cloud import BadRequest

GROUP = "dispatch"
_PARAMETERS = "resolve:ssm:/aws/service"


class Ec2Account:
    image = f"{_PARAMETERS}/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id"
    gpu_image = (
        f"{_PARAMETERS}/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04"
        "/latest/ami-id"
    )

    def __init__(self, parameters: DriverParameters) -> None:
        self._region = parameters.ec2_region
        self._wire = Wire(Ec2Dialect(parameters), 0)
        self._api = Ec2Api(self._wire)
        self._services = Services(parameters)

    @cloud_call
    async def catalog(self) -> Catalog:
        return await read_catalog(self._api, self._services, self._region)

    @cloud_call
    async def set_up(self, ssh_from: Sequence[IPv4Network], plan: Plan) -> Network:
        vpc = await self._default_vpc(plan)
        subnets = await self._subnets(vpc) if vpc else []
        if vpc and not subnets:
            raise BadRequest(
                f"the default VPC {vpc} has no default subnet: make one with "
                "`aws ec2 create-default-subnet --availability-zone ZONE`"
            )
        group, rules = await self._security_group(vpc, plan)
        admitted = {source.text for rule in rules for source in rule.iterfind(".//cidrIp")}
        for source in map(str, ssh_from):
            if source not in admitted and plan.may(f"a rule that admits SSH from {source}"):
                await self._admit_ssh(group, source)
        parameters = {
            "Region": self._region,
            "SubnetID": subnets,
            "SecurityGroupIDs": [group],
            "AdminUsername": "ubuntu",
            "EBSVolumeType": "gp3",
        }
        return Network(parameters, admits_ssh=bool(rules or ssh_from))

    def close(self) -> None:
        self._wire.close()

    async def _default_vpc(self, plan: Plan) -> str:
        wanted = filters({"is-default": ["true"]})
        if found := await self._api.describe("DescribeVpcs", "vpcSet", Filter=wanted):
            return text(found[0], "vpcId")
        if not plan.may("a default VPC"):
            return ""
        vpc = text(await self._api.call("CreateDefaultVpc"), "vpc/vpcId")
        await poll(lambda: self._subnets(vpc), bool)
        return vpc

    async def _subnets(self, vpc: str) -> list[str]:
        wanted = filters({"vpc-id": [vpc], "default-for-az": ["true"]})
        found = await self._api.describe("DescribeSubnets", "subnetSet", Filter=wanted)
        found.sort(key=lambda subnet: text(subnet, "availabilityZone"))
        return [text(subnet, "subnetId") for subnet in found]

    async def _security_group(self, vpc: str, plan: Plan) -> tuple[str, list[Element]]:
        """Its id, and those of its rules that admit SSH."""
        if vpc:
            wanted = filters({"vpc-id": [vpc], "group-name": [GROUP]})
            for group in await self._api.describe(
                "DescribeSecurityGroups", "securityGroupInfo", Filter=wanted
            ):
                rules = group.iterfind("ipPermissions/item")
                return text(group, "groupId"), list(filter(_admits_ssh, rules))
        if not plan.may(f"a security group named {GROUP}, in the default VPC"):
            return "", []
        created = await self._api.call(
            "CreateSecurityGroup", GroupName=GROUP, GroupDescription="VMs of dispatch", VpcId=vpc
        )
        return text(created, "groupId"), []

    @tenacity.retry(  # the group may be too new to be seen everywhere
        retry=tenacity.retry_if_exception_message(match="InvalidGroup.NotFound.*"),
        wait=tenacity.wait_exponential(0.5),
        stop=tenacity.stop_after_attempt(6),
        reraise=True,
    )
    async def _admit_ssh(self, group: str, source: str) -> None:
        rule = {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "IpRanges": [{"CidrIp": source}]}
        try:
            await self._api.call(
                "AuthorizeSecurityGroupIngress", GroupId=group, IpPermissions=[rule]
            )
        except Refusal as refusal:
            if refusal.code != "InvalidPermission.Duplicate":  # the reply to a first try was lost
                raise


def _admits_ssh(rule: Element) -> bool:
    protocol = rule.findtext("ipProtocol")
    if protocol != "tcp":
        return protocol == "-1"  # all traffic
    return whole_number(rule, "fromPort") <= 22 <= whole_number(rule, "toPort")
