"""The text of the config that `init` writes, and the part of it that `--refresh` writes again."""

import re
from collections.abc import Mapping, Sequence
from datetime import date
from math import inf
from textwrap import indent

import yaml

from dispatch.cloud.setup.account import GIB, Offering

BEGIN = "# BEGIN menu"
END = "# END menu"
_MENU = re.compile(rf"^( *){BEGIN}\b.*?^ *{END}\b[^\r\n]*", re.MULTILINE | re.DOTALL)

_TEMPLATE = """\
# Written by `dispatch init`. Try it with `dispatch cloudtest`, then run `dispatch serve`.
# It holds no secret: dispatch logs in to the cloud as the cloud's own tools do.
Clusters:
  local:
    Dispatch:
      # Dollars an hour for all VMs together. Disks, addresses and traffic cost extra.
      MaxPricePerHour: {max_price:g}
      # At first boot: install Docker, size the root disk, and switch off automatic upgrades.
      PrepareImage: true
    Containers:
      RuntimeEngine: docker
      CloudVMs:
        Driver: {driver}
        # Stock Ubuntu 24.04. The cloud finds its latest build for each new VM.
        ImageID: {image}
        MaxInstances: 32
        MaxConcurrentInstanceCreateOps: 8
        DriverParameters:
          # Set this to false if dispatch runs inside the VMs' network, and that has a NAT gateway.
          PublicIP: true
{parameters}
    InstanceTypes:
      # `dispatch init --refresh` rewrites the menu. To change one of its types for good, move that
      # line out of it. AddedScratch is the disk for containers and their images.
      {begin}
      {end}
"""


def new_config(driver: str, image: str, parameters: Mapping[str, object], max_price: float) -> str:
    """With an empty menu."""
    lines = "\n".join(f"{key}: {_flow(value)}" for key, value in parameters.items())
    return _TEMPLATE.format(
        driver=driver,
        image=image,
        parameters=indent(lines, " " * 10),
        max_price=max_price,
        begin=BEGIN,
        end=END,
    )


def menu_lines(config: str) -> range:
    """Their numbers, from 1. Empty unless there is exactly one menu."""
    menus = list(_MENU.finditer(config))
    if len(menus) != 1:
        return range(0)
    first, last = (config.count("\n", 0, offset) + 1 for offset in menus[0].span())
    return range(first, last + 1)


def with_menu(config: str, offerings: Sequence[Offering], gpu_image: str = "") -> str:
    """Every other character stays as it is."""
    lines = [f"{BEGIN}, with the prices of {date.today()}"]
    lines += [*(_entry(offering, gpu_image) for offering in offerings), END]
    newline = "\r\n" if "\r\n" in config else "\n"
    return _MENU.sub(lambda old: newline.join(old[1] + line for line in lines), config)


def _entry(offering: Offering, gpu_image: str) -> str:
    it = offering.type
    keys: dict[str, object] = {"VCPUs": it.vcpus, "RAM": _size(it.ram)}
    keys |= {"AddedScratch": _size(it.added_scratch), "Price": it.price}
    if it.preemptible:
        keys |= {"Preemptible": True, "ProviderType": it.provider_type}
    if gpus := it.gpus.count:
        device = {"HardwareTarget": it.gpus.hardware_target, "VRAM": _size(it.gpus.vram)}
        keys |= {"GPU": {"Stack": it.gpus.stack, "DeviceCount": gpus, **device}}
        keys |= {"ImageID": gpu_image}
    bid = f" # Price is a bid. It costs {offering.market_price:g} now."
    return f"{_flow(it.name)}: {_flow(keys)}{bid if offering.market_price else ''}"


def _size(size: int) -> str:
    return f"{size // 2**20}MiB" if size % GIB else f"{size // GIB}GiB"


def _flow(value: object) -> str:
    """YAML on one line, with quotes where they are needed."""
    return yaml.safe_dump([value], default_flow_style=True, width=inf, sort_keys=False)[1:-2]
