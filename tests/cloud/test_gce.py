"""What is particular to Compute Engine."""

import pytest

from dispatch.model.cloud import (
    BadCredentials,
    BadRequest,
    CloudError,
    DiskQuotaExceeded,
    GpuQuotaExceeded,
    NoCapacity,
    Power,
    QuotaExceeded,
    RateLimited,
    VcpuQuotaExceeded,
)
from dispatch.model.resources import Gpus
from tests.cloud.conftest import only
from tests.cloud.orders import PUBLIC_KEY, SET_ID, order
from tests.support.fake_gce import error

pytestmark = only("gce")


def metadata(vm):
    return {item["key"]: item for item in vm.request["metadata"]["items"]}


async def test_the_key_and_script_survive_a_change_of_tags(fake, connect):
    cloud = connect(DriverParameters={"AdminUsername": "ubuntu"})
    wanted = order(fake.small)
    vm = await cloud.create(wanted)

    await cloud.set_tags(vm.id, {"Note": "x"})

    values = {key: item["value"] for key, item in metadata(fake.vms[vm.id]).items()}
    assert values["ssh-keys"] == f"ubuntu:{PUBLIC_KEY}"
    assert (values["enable-oslogin"], values["startup-script"]) == ("FALSE", wanted.user_data)


async def test_resource_tags_become_labels_that_a_bill_can_show(fake, connect):
    cloud = connect(ResourceTags={"Cost Centre": "R&D", "2024": "Yes", "dispatch-set": "mine"})

    request = fake.vms[(await cloud.create(order(fake.small))).id].request

    labels = {"cost_centre": "r_d", "dispatch-set": SET_ID}
    assert request["labels"] == request["disks"][0]["initializeParams"]["labels"] == labels


async def test_a_vm_whose_tags_were_spoilt_is_still_ours(fake, cloud):
    vm = await cloud.create(order(fake.small))
    metadata(fake.vms[vm.id])["dispatch-tags"]["value"] = "edited by hand"
    assert [vm.tags for vm in await cloud.list()] == [{"ArvadosInstanceSetID": SET_ID}]


@pytest.mark.parametrize("status", ["PROVISIONING", "STAGING", "STOPPING", "REPAIRING"])
async def test_a_vm_that_may_yet_be_at_work_is_on(fake, cloud, status):
    fake.vms[(await cloud.create(order(fake.small))).id].state = status
    assert [vm.power for vm in await cloud.list()] == [Power.ON]


async def test_only_gpu_and_spot_vms_give_up_live_migration(fake, cloud):
    orders = [{}, {"gpus": Gpus("cuda", count=1)}, {"preemptible": True}]

    vms = [await cloud.create(order(fake.small, **changes)) for changes in orders]

    scheduling = [fake.vms[vm.id].request["scheduling"] for vm in vms]
    assert [s.get("onHostMaintenance") for s in scheduling] == [None, "TERMINATE", "TERMINATE"]
    assert not any(s["automaticRestart"] for s in scheduling)


async def test_scratch_is_at_least_the_smallest_disk(fake, connect):
    cloud = connect(DriverParameters={"DiskType": "pd-ssd"})

    vm = fake.vms[(await cloud.create(order(fake.small, added_scratch=1))).id]

    scratch = vm.request["disks"][1]
    assert (vm.scratch_gib, scratch["deviceName"]) == (10, "scratch")
    assert scratch["initializeParams"]["diskType"] == "zones/us-central1-a/diskTypes/pd-ssd"


@pytest.mark.parametrize(
    ("parameters", "interface"),
    [
        ({}, {"network": "global/networks/default"}),
        ({"Network": "lab"}, {"network": "global/networks/lab"}),
        ({"Subnet": "lab"}, {"subnetwork": "regions/us-central1/subnetworks/lab"}),
        (
            {"Subnet": "projects/p/regions/r/subnetworks/s"},
            {"subnetwork": "projects/p/regions/r/subnetworks/s"},
        ),
    ],
)
async def test_networks_go_by_name_or_path(fake, connect, parameters, interface):
    vm = await connect(DriverParameters=parameters).create(order(fake.small))
    assert fake.vms[vm.id].request["networkInterfaces"] == [interface]


@pytest.mark.parametrize(
    ("refusal", "error_type"),
    [
        (error(403, "quotaExceeded", "Quota 'NVIDIA_L4_GPUS' exceeded."), GpuQuotaExceeded),
        (error(403, "quotaExceeded", "Quota 'CPUS_ALL_REGIONS' exceeded."), VcpuQuotaExceeded),
        (error(403, "quotaExceeded", "Quota 'SSD_TOTAL_GB' exceeded."), DiskQuotaExceeded),
        (error(400, "IP_SPACE_EXHAUSTED_WITH_DETAILS"), QuotaExceeded),
        (error(403, "RESOURCE_OPERATION_RATE_EXCEEDED"), RateLimited),
        (error(503, "ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS"), NoCapacity),
        (
            error(400, "invalid", "Machine type with name 'a' does not exist in zone 'b'."),
            NoCapacity,
        ),
        (
            error(403, "forbidden", "Required 'compute.instances.create' permission."),
            BadCredentials,
        ),
        (error(400, "invalid", "Invalid value for field 'resource.disks[0]'."), BadRequest),
    ],
)
async def test_refusals_are_sorted(fake, cloud, refusal, error_type):
    fake.upon("create", refusal)
    with pytest.raises(CloudError) as raised:
        await cloud.create(order(fake.small))
    assert type(raised.value) is error_type
