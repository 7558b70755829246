"""dispatch backup and restore"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from dispatch.cli.display import note, plain
from dispatch.cli.options import with_settings
from dispatch.client.discovery import require_builtin

if TYPE_CHECKING:
    from dispatch.config.settings import Settings


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@with_settings
def backup(settings: "Settings", file: Path) -> None:
    """Save the queue, its history and the credentials in FILE.

    The service may be running. FILE holds secrets, and only you can read it.
    """
    from dispatch.controller.backup import back_up

    require_builtin(settings)
    with _storage_errors():
        back_up(settings, file)


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@with_settings
def restore(settings: "Settings", file: Path) -> None:
    """Replace the database and the credentials with those in FILE.

    Stop the service first. What was there is kept in StateDirectory.
    """
    from dispatch.controller import backup
    from dispatch.service.locks import AlreadyRunning, file_lock

    require_builtin(settings)
    try:
        with file_lock(settings), _storage_errors():
            replaced = backup.restore(settings, file)
    except AlreadyRunning as error:
        raise click.ClickException(f"{plain(error)}; stop it first") from None
    if replaced:
        note(f"what was there before is now in {replaced}")
    note(
        "restored. When the service starts, it warns of any container that was submitted since "
        "the backup and then stops it, and runs again any that has ended since. "
        "Any token that was revoked since works again, until you revoke it again"
    )


@contextmanager
def _storage_errors() -> Iterator[None]:
    from dispatch.controller.errors import StorageError

    try:
        yield
    except StorageError as error:
        raise click.ClickException(plain(error)) from None
