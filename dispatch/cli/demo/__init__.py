"""dispatch demo"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from dispatch.cli.options import with_given_settings

if TYPE_CHECKING:
    from dispatch.config.settings import Settings


@click.command()
@click.option(
    "--results",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Save the pipeline's result there.",
)
@with_given_settings
def demo(settings: "Settings", results: Path | None) -> None:
    """Run a pipeline and other work on loopback VMs, and print the bill.

    It needs no cloud account and leaves nothing behind. Of --config it takes only InstanceTypes.
    """
    import asyncio

    from dispatch.cli.demo.run import run_demo

    raise SystemExit(asyncio.run(run_demo(settings, results)))
