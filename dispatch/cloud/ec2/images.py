"""The volumes that an AMI would leave behind."""

import structlog

from dispatch.cloud.ec2.api import Ec2Api, text
from dispatch.cloud.remote.errors import Refusal

log = structlog.get_logger()


async def retained_volumes(api: Ec2Api, image_id: str) -> dict[str, str]:
    """The size, by device, of each that outlives an instance unless its launch says otherwise."""
    if not image_id.startswith("ami-"):
        return {}  # only a launch can resolve an alias
    try:
        found = await api.call("DescribeImages", ImageId=[image_id])
    except Refusal as refusal:
        if refusal.code != "UnauthorizedOperation":
            raise
        # Arvados never asks for this, so a role that was made for it may not allow it.
        log.warning("cannot check that the image's volumes go with its VMs", error=str(refusal))
        return {}
    return {
        text(mapping, "deviceName"): mapping.findtext("ebs/volumeSize", "")
        for mapping in found.iterfind("imagesSet/item/blockDeviceMapping/item")
        if mapping.findtext("ebs/deleteOnTermination") == "false"
    }
