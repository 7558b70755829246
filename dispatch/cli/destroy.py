"""dispatch destroy"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

import click

from dispatch.cli.display import counted, plain
from dispatch.cli.options import with_settings

if TYPE_CHECKING:
    from dispatch.config.settings import Settings
    from dispatch.model.cloud import Cloud, Vm

T = TypeVar("T")


@click.command()
@click.argument("instance", required=False)
@click.option("--all", "everything", is_flag=True, help="Every VM of this pool. Needs no service.")
@click.option("--yes", is_flag=True, help="With --all, do not ask first.")
@with_settings
def destroy(settings: Settings, instance: str | None, everything: bool, yes: bool) -> None:
    """Destroy an instance, or all, with whatever runs there."""
    if everything == (instance is not None):
        raise click.UsageError("give either an INSTANCE or --all")
    if instance is None:
        _destroy_all(settings, ask=not yes)
    else:
        from dispatch.cli.instances import act_on_instance

        act_on_instance(settings, "kill", instance)


def _destroy_all(settings: Settings, *, ask: bool) -> None:
    import asyncio

    from dispatch.cloud.drivers import make_cloud
    from dispatch.config.credentials import read_set_id
    from dispatch.model.cloud import CloudError
    from dispatch.service.locks import service_is_running
    from dispatch.service.logs import configure_logging
    from dispatch.service.teardown import billed

    async def with_cloud(work: Callable[[Cloud], Awaitable[T]]) -> T:
        cloud = make_cloud(settings, set_id)
        try:
            return await work(cloud)
        except CloudError as error:
            raise click.ClickException(plain(error)) from None
        finally:
            await cloud.close()

    configure_logging(settings)
    set_id = read_set_id(settings)
    if service_is_running(settings):
        _tell("Warning: a dispatcher is running, and will buy VMs again for whatever is queued.")
    if ask:
        _confirm(billed(asyncio.run(with_cloud(lambda cloud: cloud.list()))))
    asyncio.run(with_cloud(_tear_down))


def _confirm(vms: list[Vm]) -> None:
    for vm in vms:
        _tell(f"{vm.id}  {vm.provider_type}  {vm.address}")
    # Listings lag, so ask even if this listing is empty: a VM may appear in the next.
    question = f"Destroy every VM of this pool ({len(vms)} now), and whatever runs there?"
    click.confirm(question, abort=True, err=True)


async def _tear_down(cloud: Cloud) -> None:
    from dispatch.model.units import format_duration
    from dispatch.service.teardown import Teardown

    count = await Teardown(cloud, _tell).run()
    click.echo(f"Destroyed {counted(count, 'VM')}. The cloud lists none of ours.")
    if cloud.listing_lag:
        lag = format_duration(cloud.listing_lag)
        _tell(
            f"A VM bought in the last {lag} may not be listed yet. If in doubt, repeat this then."
        )


def _tell(line: str) -> None:
    click.echo(plain(line), err=True)
