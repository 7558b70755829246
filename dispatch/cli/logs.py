"""dispatch logs"""

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import click

from dispatch.cli.client import controller_client
from dispatch.cli.display import note
from dispatch.cli.options import with_settings
from dispatch.cli.records import is_wait, why_it_ended
from dispatch.client import routes
from dispatch.client.connection import Connection
from dispatch.client.routes import Record
from dispatch.model.printed import Stream

if TYPE_CHECKING:
    from dispatch.config.settings import Settings


@click.command()
@click.argument("uuid")
@click.option("--follow", "-f", is_flag=True, help="Go on until the container has ended.")
@click.option("--stream", type=click.Choice(["stdout", "stderr"]), help="Only this one.")
@with_settings
def logs(settings: "Settings", uuid: str, follow: bool, stream: Stream | None) -> None:
    """Print a container's output.

    If it ran more than once, each attempt's comes in turn.
    """
    print_output(controller_client(settings, patient=follow), uuid, follow, [stream])


def print_output(
    client: Connection,
    uuid: str,
    follow: bool,
    streams: Sequence[Stream | None],
    on_idle: Callable[[], None] = lambda: None,
) -> None:
    """The first of the streams goes to standard output, and any other to standard error."""

    def next_attempt(ended: int) -> int:
        return _announce_next(routes.record(client, uuid, ["attempts"])["attempts"], ended)

    chunks = routes.output(client, uuid, follow=follow, next_attempt=next_attempt, streams=streams)
    for stream, chunk in chunks:
        file = sys.stdout if stream == streams[0] else sys.stderr
        file.buffer.write(chunk)
        file.buffer.flush()
        if not chunk:
            on_idle()


def _announce_next(attempts: list[Record], ended: int) -> int:
    """Returns the number of the next attempt to read. A run of waits is announced only once."""
    numbered = {attempt["number"]: attempt for attempt in attempts}
    why, following = why_it_ended(numbered[ended]["ending"]), ended + 1
    if not is_wait(numbered[ended]):
        note(f"attempt {ended} ended ({why}); attempt {following} follows")
        return following
    if ended == 1 or not is_wait(numbered[ended - 1]):
        note(f"attempt {ended} ended ({why}); it is tried again until it can start")
    while following + 1 in numbered:
        if numbered[following]["output_size"] or not is_wait(numbered[following]):
            break
        following += 1
    return following
