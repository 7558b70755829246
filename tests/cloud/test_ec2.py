"""What is particular to EC2."""

import hashlib
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from structlog.testing import capture_logs

from dispatch.model.cloud import (
    BadRequest,
    CloudError,
    DiskQuotaExceeded,
    FamilyQuotaExceeded,
    NoCapacity,
    Power,
    QuotaExceeded,
)
from tests.cloud.conftest import only
from tests.cloud.orders import GIB, billed, order
from tests.support.fake_ec2 import ZONES, error

pytestmark = only("ec2")

WITH_ARVADOS = {"Dispatch": {"Controller": "arvados"}}
PREPARED = {"Dispatch": {"PrepareImage": True}}
SUBNETS = {"SubnetID": list(ZONES)}


async def test_a_launch_is_as_arvadoss_would_be(fake, connect):
    cloud = connect(sections=WITH_ARVADOS, DriverParameters={"SecurityGroupIDs": {"sg-2": {}}})

    vm = await cloud.create(order(fake.small, preemptible=True, price=0.1 * 0.3, added_scratch=1))

    request = fake.vms[vm.id].request
    assert request["InstanceInitiatedShutdownBehavior"] == "terminate"
    assert request["MetadataOptions"] == {"HttpEndpoint": "enabled", "HttpTokens": "required"}
    assert request["NetworkInterfaces"][0]["Groups"] == ["sg-2"]
    volume = {"VolumeSize": 1, "VolumeType": "gp2", "DeleteOnTermination": True}
    assert request["BlockDeviceMappings"] == [{"DeviceName": "/dev/xvdt", "Ebs": volume}]
    assert request["InstanceMarketOptions"]["SpotOptions"]["MaxPrice"] == "0.030000"


async def test_volumes_that_the_image_would_keep_go_with_their_vms(fake, cloud):
    fake.image_volumes = {"/dev/sda1": False, "/dev/sdb": True, "/dev/sdc": False}

    for scratch in (0, GIB):
        await cloud.destroy((await cloud.create(order(fake.small, added_scratch=scratch))).id)

    assert fake.resources() == []
    assert fake.count("DescribeImages") == 1


async def test_a_role_that_may_not_describe_images_launches_with_one_warning(fake, cloud):
    fake.upon("DescribeImages", error(403, "UnauthorizedOperation"))

    with capture_logs() as logs:
        vms = [await cloud.create(order(fake.small)) for _ in range(2)]

    assert fake.resources() == [vm.id for vm in vms]
    assert [line["log_level"] for line in logs] == ["warning"]


async def test_a_launch_that_ec2_kills_is_listed_with_its_reason(fake, cloud):
    reason = "Client.InvalidKMSKey.InvalidState: The KMS key provided is in an incorrect state"
    fake.kill((await cloud.create(order(fake.small))).id, reason)

    (vm,) = await cloud.list()

    assert (vm.power, vm.state_reason) == (Power.TERMINATED, reason)


async def test_an_alias_is_resolved_once_to_find_the_root_volume(fake, connect):
    fake.images = {alias := "resolve:ssm:/aws/service/some/image"}
    cloud = connect(sections=PREPARED, ImageID=alias)

    vms = [await cloud.create(order(fake.small)) for _ in range(2)]

    assert [(fake.vms[vm.id].image, fake.vms[vm.id].root_gib) for vm in vms] == [(alias, 30)] * 2
    assert fake.count("GetParameters") == 1
    with pytest.raises(BadRequest, match="resolve:ssm:/typo names no parameter"):
        await cloud.create(order(fake.small, image="resolve:ssm:/typo"))


async def test_standalone_containers_can_reach_the_role(fake, cloud):
    vm = await cloud.create(order(fake.small))
    assert fake.vms[vm.id].request["MetadataOptions"]["HttpPutResponseHopLimit"] == 2


@pytest.mark.parametrize(
    ("state", "power"),
    [("pending", Power.ON), ("stopping", Power.ON), ("shutting-down", Power.TERMINATED)],
)
async def test_states_in_between(fake, cloud, state, power):
    fake.vms[(await cloud.create(order(fake.small))).id].state = state
    assert [vm.power for vm in await cloud.list()] == [power]


async def test_an_empty_page_is_not_the_last(fake, connect, cloud):
    fake.page_size = 1
    await connect("another").create(order(fake.small))
    ours = await cloud.create(order(fake.small))
    assert list(await billed(cloud)) == [ours.id]


async def test_a_key_pair_is_imported_once_and_found_after_a_restart(fake, connect):
    for cloud in (connect(), connect()):
        for _ in range(2):
            await cloud.create(order(fake.small))

    ((name, (fingerprint, _)),) = fake.key_pairs.items()
    assert name == f"arvados-dispatch-keypair-SHA256:{fingerprint}"
    assert (fake.count("ImportKeyPair"), fake.count("DescribeKeyPairs")) == (1, 2)


@pytest.mark.parametrize("digest", ["md5", "sha1"])
async def test_an_rsa_pair_is_found_by_fingerprint_under_any_name(fake, cloud, digest):
    key = rsa.generate_private_key(65537, 2048).public_key()
    der = key.public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    text = key.public_bytes(
        serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    ).decode()
    fake.key_pairs["by hand"] = (hashlib.new(digest, der).digest().hex(":"), text)

    vm = await cloud.create(replace(order(fake.small), public_key=text))

    assert fake.vms[vm.id].request["KeyName"] == "by hand"


async def test_a_key_pair_that_was_deleted_is_imported_again(fake, cloud):
    await cloud.create(order(fake.small))
    fake.key_pairs.clear()

    vm = await cloud.create(order(fake.small))

    assert [fake.vms[vm.id].request["KeyName"]] == list(fake.key_pairs)


@pytest.mark.parametrize(
    ("code", "message", "error_type", "subnets_tried"),
    [
        ("InsufficientFreeAddressesInSubnet", "Full.", QuotaExceeded, 3),
        ("InsufficientVolumeCapacity", "None.", DiskQuotaExceeded, 3),
        ("InsufficientAddressCapacity", "None.", QuotaExceeded, 1),
        ("MaxSpotInstanceCountExceeded", "Too many.", FamilyQuotaExceeded, 1),
        ("SpotMaxPriceTooLow", "Too low.", NoCapacity, 3),
        ("Unsupported", "Your requested instance type (m5.large) is not here.", NoCapacity, 3),
        ("Unsupported", "The requested configuration is not supported.", BadRequest, 3),
        ("InvalidParameterValue", "No sufficient free Ipv4 addresses.", BadRequest, 3),
        ("InvalidParameter", "Group sg-1 and subnet subnet-a differ in network.", BadRequest, 3),
        ("InvalidParameterValue", "Invalid value 'm5' for InstanceType.", BadRequest, 1),
    ],
)
async def test_refusals_are_sorted(fake, connect, code, message, error_type, subnets_tried):
    fake.upon("create", *[error(400, code, message)] * 3)

    with pytest.raises(CloudError) as raised:
        await connect(DriverParameters=SUBNETS).create(order(fake.small))

    assert (type(raised.value), str(raised.value)) == (error_type, f"{code}: {message}")
    assert fake.count("create") == subnets_tried


async def test_a_lack_of_capacity_outranks_a_later_subnets_fault(fake, connect):
    fake.sold_out.add(fake.small)
    with pytest.raises(NoCapacity):
        await connect(DriverParameters={"SubnetID": ["subnet-a", "typo"]}).create(order(fake.small))


async def test_instances_and_starts_are_counted_by_subnet(fake, connect):
    cloud = connect(DriverParameters=SUBNETS)
    fake.sold_out.add((fake.small, "subnet-a"))
    vms = [await cloud.create(order(fake.small)) for _ in range(3)]
    await cloud.destroy(vms[0].id)

    await cloud.list()

    assert cloud.instances_by_subnet == {"": 0, "subnet-a": 0, "subnet-b": 2, "subnet-c": 0}
    assert +cloud.starts == {("subnet-a", False): 1, ("subnet-b", True): 3}
    assert len(cloud.starts) == 6


async def test_quota_groups_go_by_the_longest_prefix_that_covers_the_letters(connect):
    cloud = connect(DriverParameters={"InstanceTypeQuotaGroups": {"trn2": "new"}})
    groups = {
        "m5.large": "standard",
        "T3.micro": "standard",
        "trn1.2xlarge": "trn",
        "trn2.48xlarge": "new",
        "vt1.3xlarge": "g",
        "p4d.24xlarge": "p",
        "p5e.48xlarge": "p5",
        "u-6tb1.metal": "u",
    }
    assert {name: cloud.quota_group(order(name).type) for name in groups} == groups


class TestSpotPrices:
    @pytest.fixture
    def change(self, fake):
        def change(hours_from_now, price, subnet="subnet-a"):
            time = datetime.now(UTC) + timedelta(hours=hours_from_now)
            fake.spot_prices.append((fake.small, ZONES[subnet], time, price))

        return change

    async def prices(self, cloud):
        return [[round(p.per_hour, 6) for p in vm.prices] for vm in await cloud.list()]

    async def test_run_from_each_vms_launch_and_include_its_volume(self, fake, connect, change):
        types = {"small": {"VCPUs": 2, "RAM": "8GiB", "AddedScratch": "72GiB", "Price": 1}}
        cloud = connect(sections={"InstanceTypes": types})
        old = await cloud.create(order(fake.small, preemptible=True, added_scratch=72 * GIB))
        await cloud.create(order(fake.small, preemptible=True, name="no longer configured"))
        await cloud.create(order(fake.small))
        fake.vms[old.id].created_at -= timedelta(hours=5)
        fake.page_size = 2
        for hours, price in [(-9, 0.9), (-7, 0.03), (-3, 0.05), (-1, 0.04)]:
            change(hours, price)
        change(-2, 0.7, "subnet-b")

        assert await self.prices(cloud) == [[0.04, 0.06, 0.05], [0.04], []]

    @pytest.mark.parametrize(
        ("interval", "seen"), [("24h", [0.03]), ("1ns", [0.03, 0.05]), ("0", [])]
    )
    async def test_are_renewed_at_the_interval(self, fake, connect, change, interval, seen):
        cloud = connect(DriverParameters={"SpotPriceUpdateInterval": interval})
        await cloud.create(order(fake.small, preemptible=True))
        change(-1, 0.03)
        await cloud.list()

        change(0.01, 0.05)

        assert await self.prices(cloud) == [seen]

    async def test_are_fetched_at_once_for_a_new_market(self, fake, cloud, change):
        await cloud.create(order(fake.large, preemptible=True))
        await cloud.list()
        change(-1, 0.03)
        await cloud.create(order(fake.small, preemptible=True))
        assert await self.prices(cloud) == [[], [0.03]]

    async def test_that_cannot_be_had_do_not_spoil_a_listing(self, fake, connect, change):
        cloud = connect(DriverParameters={"SpotPriceUpdateInterval": "1ns"})
        await cloud.create(order(fake.small, preemptible=True))
        change(-1, 0.03)
        await cloud.list()
        fake.upon("DescribeSpotPriceHistory", error(403, "UnauthorizedOperation"))

        with capture_logs() as logs:
            assert await self.prices(cloud) == [[0.03]]
            change(0.01, float("nan"))
            assert await self.prices(cloud) == [[0.03]]

        assert [line["event"] for line in logs] == ["cannot get spot prices"] * 2
