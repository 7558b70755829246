"""Text for people. What users wrote is shown as it is, and cannot steer the terminal."""

import json
from collections.abc import Iterable, Sequence
from itertools import islice, zip_longest

import click

from dispatch.model.text import printable

TABLE_CHUNK = 1000


def plain(value: object) -> str:
    return printable(str(value))


def note(text: str) -> None:
    click.echo(f"dispatch: {plain(text)}", err=True)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_table(heading: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    """Cuts and wraps nothing, so that a line can go to grep. An empty cell is "-", for awk.

    The first rows set the columns' widths, so that a long table need not fit in memory.
    """
    lines = ([plain(cell) or "-" for cell in row] for row in rows)
    chunk = [*([list(heading)] if heading else []), *islice(lines, TABLE_CHUNK)]
    widths = [min(max(map(len, column)), 40) for column in zip_longest(*chunk, fillvalue="")]
    while chunk:
        text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in chunk]
        if heading:
            text[0], heading = click.style(text[0], bold=True), None
        click.echo("\n".join(text))
        chunk = list(islice(lines, TABLE_CHUNK))


def dollars(amount: float) -> str:
    """With enough decimals to show what a few seconds cost."""
    return f"${amount:,.{2 if amount >= 10 or not amount else 4 if amount >= 0.01 else 6}f}"


def counted(count: int, noun: str = "container") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
