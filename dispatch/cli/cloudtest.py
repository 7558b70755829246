"""dispatch cloudtest"""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

import click

from dispatch.cli.options import with_settings

if TYPE_CHECKING:
    from dispatch.config.settings import Settings
    from dispatch.model.resources import InstanceType


@click.command()
@click.option("--type", "type_name", metavar="NAME", help="The instance type. [default: cheapest]")
@click.option(
    "--image",
    metavar="IMAGE",
    help="Of the trial containers. [default: busybox, and ubuntu to try a GPU]",
)
@with_settings
def cloudtest(settings: Settings, type_name: str | None, image: str | None) -> None:
    """Check the cloud settings, on one VM that is then destroyed.

    Says which step failed, and what to check. It is safe beside a running service.
    """
    import asyncio

    from dispatch.config.credentials import ensure_credentials
    from dispatch.config.servable import check_servable
    from dispatch.service.cloudtest import CloudTest
    from dispatch.service.logs import configure_logging

    configure_logging(settings)
    check_servable(settings)
    instance_type = _choose(settings, type_name)
    credentials = ensure_credentials(settings)

    async def run() -> bool:
        return await CloudTest(settings, credentials, instance_type, image, _say).run()

    if not asyncio.run(run()):
        raise SystemExit(1)


def _choose(settings: Settings, name: str | None) -> InstanceType:
    types = settings.instance_types
    if name is None:
        return min(types.values(), key=lambda it: (it.price, it.name))
    if name not in types:
        raise click.BadParameter(f"{name!r} is none of {', '.join(types)}", param_hint="--type")
    return types[name]


def _say(line: str) -> None:
    with suppress(OSError):  # a closed pipe or terminal must not leave the VM behind
        click.echo(line)
