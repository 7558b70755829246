"""What is particular to Azure."""

import asyncio
import re
import threading
from datetime import UTC, datetime

import pytest

from dispatch.model.cloud import (
    BadCredentials,
    BadRequest,
    CloudError,
    FamilyQuotaExceeded,
    NoCapacity,
    Power,
    QuotaExceeded,
    RateLimited,
    VcpuQuotaExceeded,
)
from tests.cloud.conftest import only
from tests.cloud.orders import OTHER_SET_ID, SET_ID, billed, order
from tests.support.fake_azure import AS_CREATED, DISKS, GROUP, NICS, QUOTA, SUBSCRIPTION, error
from tests.support.fake_cloud import LOSE_REQUEST, Answer
from tests.support.waiting import eventually

pytestmark = only("azure")

AT_ONCE = {"DeleteDanglingResourcesAfter": "1ns"}
IN_USE = error(400, "NicReservedForAnotherVm", "Please retry in 180 seconds.")


async def as_arvados_makes_one(fake, cloud):
    """Its interface and disk will outlive it, and its time has nanoseconds."""
    vm = await cloud.create(order(fake.small))
    properties = fake.vms[vm.id].request["properties"]
    del properties["storageProfile"]["osDisk"]["deleteOption"]
    del properties["networkProfile"]["networkInterfaces"][0]["properties"]["deleteOption"]
    fake.parts[NICS][f"{vm.id}-nic"]["tags"]["created-at"] = "2024-05-06T07:08:09.123456789-04:00"
    return vm


async def test_names_and_tags_are_those_by_which_arvados_sweeps(fake, cloud):
    vm = await cloud.create(order(fake.small))

    assert re.fullmatch(f"compute-{SET_ID}-[a-z0-9]{{15}}", vm.id)
    assert fake.resources() == [vm.id, f"{vm.id}-nic", f"{vm.id}-os"]
    (nic,) = fake.vms[vm.id].request["properties"]["networkProfile"]["networkInterfaces"]
    assert nic["id"] == f"{AS_CREATED}/{NICS}/{vm.id}-nic"
    created_at = fake.parts[NICS][f"{vm.id}-nic"]["tags"]["created-at"]
    assert datetime.fromisoformat(created_at) == vm.created_at <= datetime.now(UTC)


async def test_what_arvadoss_vms_leave_is_swept_but_no_other_sets(fake, connect):
    cloud, other = connect(DriverParameters=AT_ONCE), connect(OTHER_SET_ID)
    gone, live, theirs = [await as_arvados_makes_one(fake, c) for c in (cloud, cloud, other)]
    await cloud.destroy(gone.id)
    await other.destroy(theirs.id)
    before = set(fake.resources())

    await cloud.sweep()

    assert before - set(fake.resources()) == {f"{gone.id}-nic", f"{gone.id}-os"}
    assert (await billed(cloud))[live.id].address
    assert fake.count("DELETE disks") == fake.count("DELETE networkInterfaces") == 1


async def test_interfaces_of_refused_vms_are_swept_once_old_after_a_restart_too(fake, connect):
    fake.quota = 0
    fake.upon("DELETE networkInterfaces", *[IN_USE] * 4)
    cloud = connect(DriverParameters={"PublicIP": True, "DeleteDanglingResourcesAfter": "1h"})
    for _ in range(3):
        with pytest.raises(QuotaExceeded):
            await cloud.create(order(fake.small))
    await cloud.sweep()
    assert len(fake.resources()) == 6

    restarted = connect(DriverParameters={"PublicIP": True, **AT_ONCE})
    await restarted.sweep()
    assert len(fake.resources()) == 2, "the one that is refused must not hold up the others"
    await restarted.sweep()
    assert fake.resources() == []


async def test_the_interface_of_a_vm_on_its_way_is_not_swept(fake, connect):
    cloud, swept = connect(DriverParameters=AT_ONCE), threading.Event()
    fake.upon("create", lambda: swept.wait(60))
    creating = asyncio.create_task(cloud.create(order(fake.small)))
    await eventually(lambda: fake.count("create"))

    await cloud.sweep()
    swept.set()

    assert (await creating).address


async def test_a_vm_whose_address_cannot_be_read_yet_is_still_a_success(fake, cloud):
    fake.upon("GET networkInterfaces", error(404, "ResourceNotFound"))
    vm = await cloud.create(order(fake.small))
    assert vm.address == "" != (await billed(cloud))[vm.id].address


async def test_a_failed_vm_that_cannot_be_deleted_is_owned_up_to_and_listed_as_off(fake, cloud):
    fake.sold_out.add(fake.small)
    fake.upon("destroy", *[LOSE_REQUEST] * 3)

    with pytest.raises(CloudError) as raised:
        await cloud.create(order(fake.small))

    assert type(raised.value) is CloudError
    (vm,) = await cloud.list()
    assert (vm.power, vm.state_reason) == (Power.OFF, "ProvisioningState/failed/AllocationFailed")


@pytest.mark.parametrize(
    ("state", "power"),
    [
        ("", Power.ON),
        ("ProvisioningState/creating PowerState/stopped", Power.ON),
        ("ProvisioningState/failed/InternalOperationError PowerState/running", Power.ON),
        ("ProvisioningState/deleting PowerState/running", Power.ON),
        ("ProvisioningState/succeeded PowerState/stopping", Power.ON),
        ("ProvisioningState/succeeded PowerState/deallocated", Power.OFF),
    ],
)
async def test_a_vm_is_off_only_if_it_can_run_nothing(fake, cloud, state, power):
    fake.vms[(await cloud.create(order(fake.small))).id].state = state
    assert [vm.power for vm in await cloud.list()] == [power]


async def test_a_role_that_may_not_read_power_states_can_still_list(fake, cloud):
    await cloud.create(order(fake.small))
    fake.upon("statuses", error(403, "AuthorizationFailed"))
    assert [len(await cloud.list()) for _ in range(2)] == [1, 1]
    assert fake.count("statuses") == 1


def slow_delete(fake, **failure):
    """Azure accepts the next DELETE, and the VM stays."""
    fake.operations_take = 3
    fake.upon("destroy", fake.begin(202, "", **failure))


async def test_a_delete_is_followed_and_sent_again_only_once_it_has_failed(fake, cloud):
    vm = await cloud.create(order(fake.small))
    slow_delete(fake, code="InternalDiskManagementError", message="Try again.")

    for _ in range(4):
        await cloud.destroy(vm.id)
    with pytest.raises(CloudError, match="InternalDiskManagementError"):
        await cloud.destroy(vm.id)
    assert fake.count("destroy") == 1

    await cloud.destroy(vm.id)
    assert fake.resources() == []


async def test_a_delete_that_cannot_be_followed_is_sent_again_after_a_while(
    fake, cloud, monkeypatch
):
    vm = await cloud.create(order(fake.small))
    slow_delete(fake)
    fake.upon("operation", *[error(403, "AuthorizationFailed")] * 3)

    for _ in range(3):
        await cloud.destroy(vm.id)
    assert fake.count("destroy") == 1

    monkeypatch.setattr("dispatch.cloud.azure.driver.RESEND_DELETE_AFTER", 0)
    await cloud.destroy(vm.id)
    assert fake.resources() == []


async def test_odd_resources_of_others_do_not_spoil_a_listing(fake, cloud):
    others = [{"id": "/a", "name": "a"}, {"id": "/b", "name": "b", "tags": None, "properties": {}}]
    for name in ("list", "LIST disks", "LIST networkInterfaces"):
        fake.upon(name, Answer(200, {"value": others, "nextLink": None}))
    assert await cloud.list() == []
    await cloud.sweep()


async def test_a_link_is_followed_on_our_own_connection(fake, cloud):
    path = f"{GROUP}/{DISKS}?api-version=2024-03-02"
    fake.upon("list", Answer(200, {"value": [], "nextLink": f"no-scheme://no-host{path}"}))
    assert await cloud.list() == []
    assert fake.count("LIST disks") == 1


@pytest.mark.parametrize(
    ("parameters", "image", "image_id"),
    [
        ({}, "mine", f"{GROUP}/Microsoft.Compute/images/mine"),
        ({}, "/subscriptions/other/image", "/subscriptions/other/image"),
        (
            {
                "ImageResourceGroup": "images",
                "SharedImageGalleryName": "shelf",
                "SharedImageGalleryImageVersion": "0.0.1",
            },
            "mine",
            f"{SUBSCRIPTION}/resourceGroups/images/providers/Microsoft.Compute"
            "/galleries/shelf/images/mine/versions/0.0.1",
        ),
    ],
)
async def test_images_are_found_by_name_id_or_gallery(fake, connect, parameters, image, image_id):
    fake.images = {image_id}
    vm = await connect(ImageID=image, DriverParameters=parameters).create(order(fake.small))
    assert fake.vms[vm.id].request["properties"]["storageProfile"]["imageReference"] == {
        "id": image_id
    }


@pytest.mark.parametrize(
    ("image", "parameters", "complaint"),
    [
        ("mine", {"SharedImageGalleryName": "shelf"}, "SharedImageGalleryImageVersion"),
        ("https://store.example/system/image.vhd", {}, "managed image"),
        ("mine", {"Subnet": "typo", "PublicIP": True}, "subnets/typo was not found"),
        ("mine", {"CloudEnvironment": "Mars"}, "AzureChinaCloud"),
    ],
)
async def test_a_config_that_cannot_work_is_explained(fake, connect, image, parameters, complaint):
    with pytest.raises(BadRequest, match=complaint):
        await connect(ImageID=image, DriverParameters=parameters).create(order(fake.small))
    assert fake.resources() == []


@pytest.mark.parametrize(
    ("refusal", "error_type"),
    [
        (error(409, "SkuNotAvailable", "Capacity Restrictions limit this size."), NoCapacity),
        (error(409, "OverconstrainedZonalAllocationRequest"), NoCapacity),
        (
            error(409, "OperationNotAllowed", QUOTA.format("LowPriority").replace("y C", "yC")),
            FamilyQuotaExceeded,
        ),
        (error(409, "OperationNotAllowed", "The disk is too small."), BadRequest),
        (error(409, "OperationNotAllowed", "Later.", **{"Retry-After": "1"}), RateLimited),
        (error(409, "OperationNotAllowed", QUOTA.format("Total Regional")), VcpuQuotaExceeded),
        (error(400, "SubnetIsFull"), QuotaExceeded),
        (error(400, "PublicIPCountLimitReached"), QuotaExceeded),
        (error(400, "InvalidParameter", "The name exceeds 64 characters."), BadRequest),
        (error(403, "LinkedAuthorizationFailed", "On group 'unlimited'."), BadCredentials),
        (error(403, "RequestDisallowedByPolicy", "Policy 'Limit sizes'."), BadRequest),
    ],
)
async def test_refusals_are_sorted(fake, cloud, refusal, error_type):
    fake.upon("create", refusal)
    with pytest.raises(CloudError) as raised:
        await cloud.create(order(fake.small))
    assert type(raised.value) is error_type


async def test_sizes_of_one_family_share_a_quota(cloud):
    sizes = ["Standard_E4as_v5", "Standard_E64-32as_v5", "Standard_E4s_v5"]
    first, second, third = (cloud.quota_group(order(size).type) for size in sizes)
    assert first == second != third
