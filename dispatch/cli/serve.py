"""dispatch serve"""

from typing import TYPE_CHECKING

import click

from dispatch.cli.options import with_settings

if TYPE_CHECKING:
    from dispatch.config.settings import Settings


@click.command()
@click.option(
    "--dry-run",
    is_flag=True,
    help="Take no lock and change nothing: print what it sees and would do, until interrupted.",
)
@with_settings
def serve(settings: "Settings", dry_run: bool) -> None:
    """Run the service. Stopping it leaves VMs and containers running."""
    import asyncio

    import structlog

    from dispatch.config.errors import ConfigError
    from dispatch.controller.errors import StorageError
    from dispatch.service import serve as service
    from dispatch.service.dry_run import dry_run as run_dry
    from dispatch.service.listen import CannotListen
    from dispatch.service.locks import AlreadyRunning, LockLost
    from dispatch.service.logs import configure_logging

    configure_logging(settings)
    try:
        asyncio.run(run_dry(settings, click.echo) if dry_run else service.serve(settings))
    except ConfigError:
        raise
    except (AlreadyRunning, CannotListen, LockLost, StorageError) as error:
        structlog.get_logger().error("exiting", error=str(error))
        raise SystemExit(1) from None
    except Exception:
        structlog.get_logger().exception("exiting after an internal error")
        raise SystemExit(1) from None
