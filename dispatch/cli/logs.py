"""dispatch logs"""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from dispatch.cli.client import Client, controller_client
from dispatch.cli.display import note
from dispatch.cli.options import with_settings
from dispatch.cli.records import Record, is_wait, path_of, why_it_ended

if TYPE_CHECKING:
    from dispatch.config.settings import Settings

POLL_SECONDS = 5


@click.command()
@click.argument("uuid")
@click.option("--follow", "-f", is_flag=True, help="Go on until the container has ended.")
@with_settings
def logs(settings: "Settings", uuid: str, follow: bool) -> None:
    """Print a container's output.

    If it ran more than once, each attempt's comes in turn.
    """
    print_output(controller_client(settings, patient=follow), uuid, follow)


def print_output(
    client: Client, uuid: str, follow: bool, on_idle: Callable[[], None] = lambda: None
) -> None:
    path = f"{path_of(uuid, '/dispatch/v1')}/output"
    attempt, offset = 1, 0
    while True:
        params = {"attempt": attempt, "offset": offset, "wait": POLL_SECONDS if follow else 0}
        reply = client.send("GET", path, params)
        sys.stdout.buffer.write(reply.body)
        sys.stdout.buffer.flush()
        offset += len(reply.body)
        then = reply.headers["X-Dispatch-Then"]
        if then == "next":
            attempts = client.get(path_of(uuid), select=["attempts"])["attempts"]
            attempt, offset = _announce_next(attempts, attempt), 0
        elif then != "more" or not (follow or reply.body):
            return
        elif not reply.body:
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
