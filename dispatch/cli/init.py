"""dispatch init"""

from __future__ import annotations

import os
import re
import shlex
from ipaddress import IPv4Network
from pathlib import Path
from typing import TYPE_CHECKING

import click

from dispatch.cli.display import counted, note, plain, print_table

if TYPE_CHECKING:
    from dispatch.cloud.setup.menu import Menu
    from dispatch.config.driver_parameters import DriverParameters

REGION_KEYS = {"ec2": "Region", "azure": "Location", "gce": "Zone"}


def _source(text: str) -> IPv4Network:
    try:
        return IPv4Network(text.strip())
    except ValueError as error:
        raise ValueError(f"{error}; expected IPv4 addresses, such as 203.0.113.7/32") from None


def _region(text: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9-]{0,62}", name := text.lower().replace(" ", "")):
        raise ValueError("expected a name such as us-east-1, eastus or us-central1")
    return name


def _price(text: str) -> float:
    if not re.fullmatch(r"\$?[0-9]{1,6}(\.[0-9]+)?", text.strip()):
        raise ValueError("expected dollars an hour, such as 5 or 0.50")
    return float(text.replace("$", ""))


@click.command()
@click.option("--cloud", type=click.Choice(list(REGION_KEYS), case_sensitive=False))
@click.option("--region", type=_region, metavar="NAME", help="[default on ec2: the AWS profile's]")
@click.option(
    "--ssh-from",
    type=_source,
    metavar="CIDR",
    multiple=True,
    help="Let VMs admit SSH from here: the public address of the machine that will serve.",
)
@click.option("--gpus/--no-gpus", default=None, help="Whether the menu has GPU types.")
@click.option(
    "--max-price", type=_price, metavar="DOLLARS", help="For all VMs, an hour. [default: 5]"
)
@click.option("--subscription", metavar="ID", help="On azure. [default: the login's only one]")
@click.option("--project", metavar="ID", help="On gce. [default: the login's]")
@click.option("--endpoint", metavar="URL", help="Another URL for the cloud's API.")
@click.option("--refresh", is_flag=True, help="Update the menu in a file that init wrote.")
@click.option("--yes", "-y", is_flag=True, help="Create what is missing without asking.")
@click.option(
    "--config",
    "-config",
    "path",
    metavar="FILE",
    type=click.Path(path_type=Path, dir_okay=False),
    envvar="DISPATCH_CONFIG",
    default="dispatch.yml",
    help="The file to write. [default: $DISPATCH_CONFIG, or dispatch.yml]",
)
def init(
    path: Path,
    refresh: bool,
    ssh_from: tuple[IPv4Network, ...],
    gpus: bool | None,
    yes: bool,
    max_price: float | None,
    **account: str | None,
) -> None:
    """Write a config for a cloud account.

    It has the region's current types and prices, as far as the account's quotas allow, a stock
    image and a network. What has to be created in the account is shown first.
    """
    from dispatch.config.errors import ConfigError
    from dispatch.model.cloud import CloudError
    from dispatch.service.init import DEFAULT_MAX_PRICE, InitError, Initializer

    def confirm(changes: list[str]) -> None:
        click.echo("This will create:", err=True)
        click.echo("\n".join(f"  - {plain(change)}" for change in changes), err=True)
        if not (yes or _agrees()):
            raise click.ClickException("nothing was created or written; --yes skips the question")

    initializer = Initializer(path, list(dict.fromkeys(ssh_from)), gpus, confirm, note)
    if refresh and (max_price is not None or any(account.values())):
        raise click.UsageError("--refresh takes the account and the price cap from the file")
    try:
        if refresh:
            menu = initializer.refresh()
        else:
            cap = DEFAULT_MAX_PRICE if max_price is None else max_price
            menu = initializer.create(str(account["cloud"]), _parameters(**account), cap)
    except ConfigError as error:
        click.echo(error, err=True)
        raise SystemExit(2) from None
    except (CloudError, InitError) as error:
        raise click.ClickException(plain(error)) from None
    _print_menu(menu)
    if refresh:
        note(f"updated {path}; restart the service to use it")
    else:
        note(f"wrote {path}. Next:")
        export = f"export DISPATCH_CONFIG={shlex.quote(str(path.absolute()))}"
        click.echo(f"  {export}\n  dispatch cloudtest\n  dispatch serve", err=True)


def _agrees() -> bool:
    try:
        return click.confirm("Go ahead?", err=True)
    except click.Abort:  # Ctrl-C, or there is no input
        return False


def _parameters(
    cloud: str | None,
    region: str | None,
    subscription: str | None,
    project: str | None,
    endpoint: str | None,
) -> DriverParameters:
    from dispatch.config.driver_parameters import DriverParameters
    from dispatch.config.fields import checked_url

    if not cloud:
        raise click.UsageError("give --cloud and --region, or --refresh")
    if (subscription and cloud != "azure") or (project and cloud != "gce"):
        raise click.UsageError("--subscription is only for azure, and --project only for gce")
    if cloud == "ec2":  # botocore heeds this variable, so the calls that we sign must too
        endpoint = endpoint or os.environ.get("AWS_ENDPOINT_URL")
    try:
        keys = {"Endpoint": checked_url(endpoint or ""), REGION_KEYS[cloud]: region or ""}
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--endpoint") from None
    keys |= {"SubscriptionID": subscription or "", "Project": project or ""}
    parameters = DriverParameters.model_validate(keys)
    if not (region or (cloud == "ec2" and parameters.ec2_region)):
        raise click.UsageError("give --region")
    return parameters


def _print_menu(menu: Menu) -> None:
    from dispatch.model.units import format_size

    rows = [
        (it.name, it.vcpus, format_size(it.ram), it.gpus.count or "", f"{price:.4f}")
        for it, price in ((o.type, o.market_price or o.type.price) for o in menu.offerings)
    ]
    print_table(["TYPE", "VCPUS", "RAM", "GPUS", "$/HOUR"], rows)
    for limit, count in menu.left_out.most_common():
        note(f"left out {counted(count, 'type')}, for {limit}")
