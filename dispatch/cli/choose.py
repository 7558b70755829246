"""dispatch choose"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING

import click

from dispatch.cli.options import with_settings

if TYPE_CHECKING:
    from dispatch.config.settings import Settings
    from dispatch.model.resources import Request
    from dispatch.placement.capacity import Shape

MAX_LINE = 128 << 20  # the largest record that Arvados takes, by default


@click.command()
@with_settings
def choose(settings: Settings) -> None:
    """Show which instance types would run each container.

    Reads Arvados container records from standard input, one JSON object a line, and answers
    each with a line of its needs and its types, best first. Exits 1 if a line cannot be read.
    """
    from dispatch.placement.chooser import Chooser

    chooser = Chooser(settings)
    unreadable = 0
    for number, line in enumerate(_lines(sys.stdin.buffer), 1):
        if not line.strip():
            continue
        try:
            request = _request(line)
        except ValueError as error:
            unreadable += 1
            click.echo(json.dumps({"needs": None, "types": [], "error": f"line {number}: {error}"}))
        else:
            click.echo(json.dumps(_answer(chooser.choose(request))))
    if unreadable:
        raise click.ClickException(f"{unreadable} of the lines could not be read: see their errors")


def _lines(stream: IO[bytes]) -> Iterator[bytes]:
    """A line over MAX_LINE is cut just past that limit, so that the caller can refuse it."""
    while line := stream.readline(MAX_LINE + 1):
        rest = line
        while len(rest) > MAX_LINE and not rest.endswith(b"\n"):
            rest = stream.readline(MAX_LINE + 1)
        yield line


def _request(line: bytes) -> Request:
    from dispatch.backends.arvados.records import container_of

    if len(line) > MAX_LINE:
        raise ValueError(f"longer than {MAX_LINE >> 20}MiB")
    try:
        record = json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError("not UTF-8 text: save it as UTF-8") from None
    except json.JSONDecodeError as error:
        problem = f"column {error.pos + 1}: {error.msg}"
        raise ValueError(f"not one JSON object on one line ({problem})") from None
    except (RecursionError, ValueError):
        raise ValueError("nested too deeply, or with too long a number") from None
    container = container_of(record)
    if container.fault:
        raise ValueError(container.fault)
    return container.request


def _answer(shape: Shape) -> dict[str, object]:
    whole, fraction = divmod(shape.needs.millicores, 1000)
    vcpus = shape.needs.millicores / 1000 if fraction else whole
    return {
        "needs": {"vcpus": vcpus, "ram": shape.needs.ram, "scratch": shape.needs.scratch},
        "types": [it.name for it in shape.types.eligible],
        **({"error": shape.error} if shape.error else {}),
    }
