"""A workload: one CSV row for each container."""

import csv
import io
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from dispatch.model.resources import GpuRequest, Request

MAX_BYTES = 256 << 20
MAX_SECONDS = 10**8  # three years; virtual time must stay exact to well under a second
LINES_ABOVE_HEADER = 20
SEPARATORS = ",;\t|"
# Only separators that cannot be decimal points: 1,000 and 1.000 may each mean one.
_WHOLE = re.compile(
    r"\+?(\d{1,19}(?=$|[.,]0)|\d{1,3}(?:[ '\u2019\xa0\u202f]\d{3}){1,6}"
    r"|\d{1,3}(?:,\d{3}){2,6}|\d{1,3}(?:\.\d{3}){2,6})(?:[.,]00?)?"
)


class WorkloadError(Exception):
    """Names the place and the cause."""


class Row(NamedTuple):
    submit_s: int
    runtime_s: int
    vcpus: int
    ram_bytes: int
    scratch_bytes: int
    gpus: int
    priority: int
    kind: str

    def request(self) -> Request:
        gpu = GpuRequest("cuda", "12.0", ("7.0",), self.gpus) if self.gpus else GpuRequest()
        return Request(self.vcpus * 1000, self.ram_bytes, self.scratch_bytes, gpu=gpu)


def read_workload(path: Path) -> list[Row]:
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


def parse_workload(text: str) -> list[Row]:
    lines = io.StringIO(text, newline=None)
    above, separator, header = _find_header(lines)
    columns = [_column(header, name, above) for name in Row._fields]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    rows, line = [], above + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                rows.append(_row(cells, columns, len(header)))
            line = above + reader.line_num + 1
    except (csv.Error, ValueError) as error:
        raise WorkloadError(f"line {line}: {error}") from None
    return rows


def _find_header(lines: Iterator[str]) -> tuple[int, str, list[str]]:
    """The header's line number, separator and column names. A title may stand above it."""
    for number, line in zip(range(1, LINES_ABOVE_HEADER + 2), lines, strict=False):
        separator = max(SEPARATORS, key=line.count)
        cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
        names = [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells]
        if len(set(names) & set(Row._fields)) > 1:
            return number, separator, names
    raise WorkloadError(f"expected a header: {','.join(Row._fields)}")


def _column(header: list[str], name: str, line: int) -> int:
    if header.count(name) != 1:
        amount = "more than one" if name in header else "no"
        raise WorkloadError(f"line {line}: the header has {amount} column named {name}")
    return header.index(name)


def _row(cells: Sequence[str], columns: Sequence[int], width: int) -> Row:
    *numbered, kind = columns
    # Some programs leave out the last cell of a row if it is empty.
    if len(cells) <= max(numbered) or any(cell.strip() for cell in cells[width:]):
        raise ValueError(f"{len(cells)} cells, where the header has {width}")
    submit, runtime, vcpus, ram, scratch, gpus, priority = (
        _whole_number(name, cells[column].strip())
        for name, column in zip(Row._fields, numbered, strict=False)
    )
    name = sys.intern(cells[kind].strip()) if kind < len(cells) else ""
    return Row(submit, runtime, vcpus, ram, scratch, gpus, priority, name)


def _whole_number(name: str, cell: str) -> int:
    match = _WHOLE.fullmatch(cell)
    if not match:
        raise ValueError(f"{name} is {cell[:40]!r}: expected a whole number, in digits alone")
    number = int(match[1] if match[1].isdecimal() else re.sub(r"\D", "", match[1]))
    if name.endswith("_s") and number > MAX_SECONDS:
        raise ValueError(f"{name} is {number}: expected at most {MAX_SECONDS} seconds")
    return number
