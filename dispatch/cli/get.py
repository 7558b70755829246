"""dispatch get"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from dispatch.cli.client import controller_client
from dispatch.cli.display import note, plain
from dispatch.cli.options import with_settings
from dispatch.cli.records import why_it_ended
from dispatch.client import files, routes
from dispatch.client.routes import FINAL, Record

if TYPE_CHECKING:
    from dispatch.config.settings import Settings


@click.command()
@click.argument("uuid")
@click.argument(
    "directory", metavar="[DIR]", default=".", type=click.Path(file_okay=False, path_type=Path)
)
@click.option("--path", default="", metavar="PATH", help="Only this file or directory.")
@with_settings
def get(settings: "Settings", uuid: str, directory: Path, path: str) -> None:
    """Download a container's kept outputs, and print their paths.

    DIR is made if need be, and files of the same names in it are replaced.
    """
    client = controller_client(settings, patient=True)
    record = routes.record(client, uuid, ["state", "exit_code", "ending", "outputs"])
    if record["state"] not in FINAL:
        raise click.ClickException(f"{uuid} has not ended: see `dispatch wait`")
    try:
        written = files.download(client, uuid, directory, path)
    except OSError as error:
        where = error.filename2 or error.filename or directory
        raise click.ClickException(plain(f"cannot write {where}: {error.strerror}")) from None
    for place in written:
        click.echo(plain(str(place)))
    if not written:
        raise click.ClickException(plain(f"{uuid} has no kept file: {_why_none(record, path)}"))
    if record["exit_code"] != 0:
        note(f"{uuid} did not succeed, so some may be missing: {why_it_ended(record['ending'])}")


def _why_none(record: Record, path: str) -> str:
    if not record["outputs"]:
        return "it was submitted with no --output"
    if record["exit_code"] != 0:
        return why_it_ended(record["ending"])
    if all(urls := [it["url"] for it in record["outputs"]]):
        return f"its outputs went to {', '.join(urls[:5])}"
    return f"none is at {path}" if path else "it made none"
