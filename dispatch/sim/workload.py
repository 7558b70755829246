"""Reading a workload: our own CSV, or a Nextflow trace."""

import csv
import io
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from dispatch.sim import nextflow
from dispatch.sim.rows import MAX_SECONDS, Cells, Row, unexpected

__all__ = ["Row", "Workload", "WorkloadError", "load_workload", "parse_workload", "read_workload"]

MAX_BYTES = 256 << 20
MAX_UNIX_TIME = 10**11  # a larger one is in milliseconds
LINES_ABOVE_HEADER = 20
SEPARATORS = ",;\t|"
REQUIRED = ("submit_s", "runtime_s", "vcpus", "ram_bytes")
OPTIONAL = ("scratch_bytes", "gpus", "priority", "kind")
# Only separators that cannot be decimal points: 1,000 and 1.000 may each mean one.
_WHOLE = re.compile(
    r"\+?(\d{1,19}(?=$|[.,]0)|\d{1,3}(?:[ '\u2019\xa0\u202f]\d{3}){1,6}"
    r"|\d{1,3}(?:,\d{3}){2,6}|\d{1,3}(?:\.\d{3}){2,6})(?:[.,]00?)?"
)
_FRACTION = re.compile(r"\+?\d{0,19}[.,]\d{1,20}|\d(\.\d{1,20})?[eE]-\d\d?")
_MAY_BE_THOUSANDS = re.compile(r"\+?[1-9]\d{0,2}([.,])\d{3}")


class WorkloadError(Exception):
    """Names the place and the cause."""


class Workload(NamedTuple):
    rows: list[Row]
    is_trace: bool
    notes: list[str]  # what was left out or assumed


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]
    is_trace: bool


def read_workload(path: Path) -> list[Row]:
    return load_workload(path).rows


def load_workload(path: Path) -> Workload:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise WorkloadError(f"larger than {MAX_BYTES >> 20}MiB")
        return parse_workload(data.decode("utf-8-sig"))
    except OSError as error:
        raise WorkloadError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise WorkloadError(f"{path}: not UTF-8 text: save it as CSV UTF-8") from None
    except WorkloadError as error:
        raise WorkloadError(f"{path}: {error}") from None


def parse_workload(text: str) -> Workload:
    lines = io.StringIO(text, newline=None)
    header = _find_header(lines)
    return (_read_trace if header.is_trace else _read_own)(lines, header)


def _read_own(lines: Iterator[str], header: _Header) -> Workload:
    _check_columns(header, [[name] for name in REQUIRED], Row._fields)
    moments, rows = [], []

    def take(cells: Cells) -> None:
        moments.append(_seconds("submit_s", cells["submit_s"], header.separator, MAX_UNIX_TIME))
        rows.append(_own_row(cells, header.separator))

    _each_line(lines, header, take)
    is_unix_time = max(moments, default=0) > MAX_SECONDS
    notes = [
        f"there is no column named {name}, so it is {Row._field_defaults[name]!r} in every row"
        for name in OPTIONAL
        if name not in header.names
    ]
    return Workload(_timed(rows, moments, min(moments) if is_unix_time else 0), False, notes)


def _read_trace(lines: Iterator[str], header: _Header) -> Workload:
    _check_columns(header, nextflow.REQUIRED, nextflow.COLUMNS)
    moments, rows, left_out = [], [], Counter[str]()

    def take(cells: Cells) -> None:
        if (status := nextflow.status_of(cells)) == "COMPLETED":
            moment, row = nextflow.read_task(cells)
            moments.append(moment)
            rows.append(row)
        else:
            left_out[status.lower()] += 1

    _each_line(lines, header, take)
    others = ", ".join(f"{count:,} {status}" for status, count in left_out.items())
    if others and not rows:
        raise WorkloadError(f"no task in it is COMPLETED: it has {others}")
    notes = [f"only completed tasks count, which leaves out {others}"] if others else []
    if not {"cpus", "memory"} <= set(header.names):
        notes.append(
            "it does not say what tasks asked for, so each asks for what it used: "
            "add cpus and memory to Nextflow's trace.fields"
        )
    return Workload(_timed(rows, moments, min(moments, default=0)), True, notes)


def _timed(rows: list[Row], moments: Sequence[Decimal | int], start: Decimal | int) -> list[Row]:
    if max(moments, default=0) - start > MAX_SECONDS:
        row = moments.index(max(moments)) + 1
        raise WorkloadError(f"row {row} is submitted over {MAX_SECONDS} seconds after the first")
    return [
        row._replace(submit_s=int(moment - start), kind=_kind(row.kind))
        for row, moment in zip(rows, moments, strict=True)
    ]


@lru_cache(maxsize=1024)
def _kind(text: str) -> str:
    """Names that look the same are one kind, whatever spaces and invisible marks they hold."""
    visible = "".join(char for char in text if unicodedata.category(char) != "Cf")
    return sys.intern(" ".join(unicodedata.normalize("NFC", visible).split()))


# The table


def _find_header(lines: Iterator[str]) -> _Header:
    """A title may stand above it."""
    for number, line in zip(range(1, LINES_ABOVE_HEADER + 2), lines, strict=False):
        separator = max(SEPARATORS, key=line.count)
        cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
        names = [re.sub(r"[\s-]+", "_", _kind(cell).lower()) for cell in cells]
        ours, theirs = (len({*names} & {*known}) for known in (Row._fields, nextflow.COLUMNS))
        if ours > 1 or theirs > 2:
            return _Header(number, separator, names, is_trace=ours <= 1)
    raise WorkloadError(
        f"expected a header: {','.join(REQUIRED + OPTIONAL)}, or a Nextflow trace's"
    )


def _check_columns(
    header: _Header, required: Sequence[Sequence[str]], known: Sequence[str]
) -> None:
    place = f"line {header.line}: the header has"
    for choices in required:
        if not set(choices) & set(header.names):
            raise WorkloadError(f"{place} no column named {' or '.join(choices)}")
    for name in known:
        if header.names.count(name) > 1:
            raise WorkloadError(f"{place} more than one column named {name}")


def _each_line(lines: Iterator[str], header: _Header, take: Callable[[Cells], None]) -> None:
    """Adds the line's number to a ValueError from `take`."""
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True, strict=True)
    names, line = header.names, header.line + 1
    # Some programs leave out the last cells of a row if they are empty.
    needed = nextflow.COLUMNS if header.is_trace else REQUIRED + OPTIONAL[:-1]
    least = max(column for column, name in enumerate(names, 1) if name in needed)
    try:
        for cells in reader:
            if header.is_trace:
                cells = nextflow.with_whole_name(cells, names, header.separator)
            if any(cells := [cell.strip() for cell in cells]):
                if len(cells) < least or any(cells[len(names) :]):
                    raise ValueError(f"{len(cells)} cells, where the header has {len(names)}")
                take(dict(zip(names, cells, strict=False)))
            line = header.line + reader.line_num + 1
    except (csv.Error, ValueError) as error:
        raise WorkloadError(f"line {line}: {error}") from None


# Our own columns


def _own_row(cells: Cells, separator: str) -> Row:
    runtime = _seconds("runtime_s", cells["runtime_s"], separator, MAX_SECONDS)
    given: dict[str, Any] = {
        name: _whole_number(name, cells[name])
        for name in ("vcpus", "ram_bytes", "scratch_bytes", "gpus", "priority", "peak_ram")
        if cells.get(name) or name in REQUIRED
    }
    if cell := cells.get("cpu_seconds"):
        given["cpu_seconds"] = float(_seconds("cpu_seconds", cell, separator, MAX_UNIX_TIME))
    return Row(0, max(round(runtime), int(runtime > 0)), kind=cells.get("kind", ""), **given)


def _seconds(name: str, cell: str, separator: str, most: int) -> Decimal | int:
    # Where semicolons separate, the comma is the decimal point, and a full stop may group digits.
    unsure = _MAY_BE_THOUSANDS.fullmatch(cell)
    if unsure and (unsure[1] == "," or separator == ";"):
        raise unexpected(name, cell, "seconds that cannot be read as thousands")
    if _FRACTION.fullmatch(cell):
        seconds: Decimal | int = Decimal(cell.replace(",", "."))
    else:
        seconds = _whole_number(name, cell, "seconds, such as 90 or 1.5")
    if seconds > most:
        raise ValueError(f"{name} is {seconds}: expected at most {most} seconds")
    return seconds


def _whole_number(name: str, cell: str, expected: str = "a whole number, in digits alone") -> int:
    match = _WHOLE.fullmatch(cell)
    if not match:
        raise unexpected(name, cell, expected)
    return int(match[1] if match[1].isdecimal() else re.sub(r"\D", "", match[1]))
