"""The volumes of an AMI, which a launch has to name in order to change them."""

from dataclasses import dataclass

import structlog

from dispatch.cloud.ec2.api import Ec2Api, text, whole_number
from dispatch.cloud.ec2.services import Services
from dispatch.cloud.remote.errors import Refusal
from dispatch.model.cloud import BadRequest

log = structlog.get_logger()

ALIAS = "resolve:ssm:"


@dataclass(frozen=True, slots=True)
class Volume:
    device: str
    gib: int
    is_root: bool
    is_retained: bool  # it outlives an instance, unless the launch says otherwise


async def image_volumes(api: Ec2Api, services: Services, image_id: str) -> list[Volume]:
    if image_id.startswith(ALIAS):
        found = await services.call("ssm", "get_parameters", Names=[image_id.removeprefix(ALIAS)])
        if not found.get("Parameters"):
            raise BadRequest(f"ImageID {image_id} names no parameter in this region")
        image_id = found["Parameters"][0]["Value"]
    image = (await api.call("DescribeImages", ImageId=[image_id])).find("imagesSet/item")
    if image is None:
        raise BadRequest(f"there is no image {image_id} that this account may use")
    return [
        Volume(
            device=text(mapping, "deviceName"),
            gib=whole_number(mapping, "ebs/volumeSize"),
            is_root=text(mapping, "deviceName") == image.findtext("rootDeviceName"),
            is_retained=mapping.findtext("ebs/deleteOnTermination") == "false",
        )
        for mapping in image.iterfind("blockDeviceMapping/item[ebs]")
    ]


async def image_volumes_if_known(api: Ec2Api, services: Services, image_id: str) -> list[Volume]:
    """Arvados never asks for these, so a role that was made for it may not allow it."""
    if not image_id.startswith("ami-"):
        return []
    try:
        return await image_volumes(api, services, image_id)
    except Refusal as refusal:
        if refusal.code != "UnauthorizedOperation":
            raise
        log.warning("cannot check that the image's volumes go with its VMs", error=str(refusal))
        return []
