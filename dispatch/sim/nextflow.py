"""The lines of a Nextflow trace, with raw units or with those for people."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from math import ceil

from dispatch.sim.rows import MAX_SECONDS, Cells, Row, unexpected

COLUMNS = (
    *("task_id", "process", "name", "status", "submit", "start", "realtime", "duration"),
    *("cpus", "memory", "%cpu", "peak_rss"),
)
# A trace must have one of each group. The first that has a value is used.
KIND, SUBMIT, RUN_TIME = ("process", "name"), ("submit", "start"), ("realtime", "duration")
REQUIRED = (KIND, SUBMIT, RUN_TIME, ("cpus", "%cpu"), ("memory", "peak_rss"))
STATUSES = ("COMPLETED", "CACHED", "FAILED", "ABORTED", "NEW", "SUBMITTED", "RUNNING")
MIB = 2**20
DEFAULT_RAM = 256 * MIB  # as for `dispatch run`

# Nextflow writes a decimal comma in some locales, and never groups digits.
_NUMBER = r"(\d{1,19}(?:[.,]\d{1,20})?)"
_SECONDS: dict[str, Decimal | int] = {
    "ms": Decimal("0.001"),
    "s": 1,
    "m": 60,
    "h": 3600,
    "d": 86400,
}
_SPAN = re.compile(rf"{_NUMBER}\s*({'|'.join(_SECONDS)})\s*", re.ASCII)


def status_of(cells: Cells) -> str:
    status = cells.get("status", "COMPLETED").upper()
    if status not in STATUSES:
        raise unexpected("status", cells["status"], f"one of {', '.join(STATUSES)}")
    return status


def read_task(cells: Cells) -> tuple[Decimal, Row]:
    """When it was submitted, and its row. It asks for what it used, if the trace does not say."""

    def value(parse: Callable[[str, str], Decimal], *names: str) -> Decimal | None:
        known = (name for name in names if cells.get(name, "") not in ("", "-"))
        return next((parse(name, " ".join(cells[name].split())) for name in known), None)

    if (submitted := value(_moment, *SUBMIT)) is None:
        raise ValueError("a completed task has no submit time")
    seconds = max(round(value(_duration, *RUN_TIME) or 0), 1)
    percent, peak = value(_percentage, "%cpu"), value(_size, "peak_rss")
    vcpus = ceil(value(_count, "cpus") or (percent or 100) / 100)
    ram = int(value(_size, "memory") or ceil((peak or DEFAULT_RAM) / MIB) * MIB)
    process = cells.get("process", "-")
    kind = re.split(r"\s\(", cells.get("name", ""))[0] if process in ("", "-") else process
    return submitted, Row(
        submit_s=0,
        runtime_s=seconds,
        vcpus=vcpus,
        ram_bytes=ram,
        kind=kind,
        peak_ram=None if peak is None else ceil(peak),
        cpu_seconds=None if percent is None else float(percent / 100 * seconds),
    )


def with_whole_name(cells: list[str], header: list[str], separator: str) -> list[str]:
    """Nextflow quotes nothing, so a tag with a separator in it splits the task's name."""
    if "name" not in header or len(cells) <= len(header):
        return cells
    first = header.index("name")
    end = first + len(cells) - len(header) + 1
    name = separator.join(cells[first:end])
    return [*cells[:first], name, *cells[end:]] if name.rstrip().endswith(")") else cells


def _decimal(text: str) -> Decimal:
    return Decimal(text.replace(",", "."))


def _count(name: str, cell: str) -> Decimal:
    if not re.fullmatch(_NUMBER, cell, re.ASCII):
        raise unexpected(name, cell, "a number")
    return _decimal(cell)


def _percentage(name: str, cell: str) -> Decimal:
    return _count(name, cell.removesuffix("%").rstrip())


def _size(name: str, cell: str) -> Decimal:
    """To Nextflow, a KB is 1,024 bytes."""
    match = re.fullmatch(rf"{_NUMBER} ?(?:([KMGTP])I?)?B?", cell.upper(), re.ASCII)
    if not match:
        raise unexpected(name, cell, "bytes, or a size such as 3.1 MB")
    return _decimal(match[1]) * (1 << 10 * " KMGTP".index(match[2] or " "))


def _duration(name: str, cell: str) -> Decimal:
    text = f"{cell}ms" if re.fullmatch(_NUMBER, cell) else cell.lower()
    if len(text) > 100 or _SPAN.sub("", text):
        raise unexpected(name, cell, "milliseconds, or a duration such as 1h 2m 3s")
    spans = (_decimal(number) * _SECONDS[unit] for number, unit in _SPAN.findall(text))
    if (seconds := sum(spans, Decimal())) > MAX_SECONDS:
        raise unexpected(name, cell, f"at most {MAX_SECONDS} seconds")
    return seconds


def _moment(name: str, cell: str) -> Decimal:
    if re.fullmatch(r"\d{1,15}(\.0+)?", cell, re.ASCII):
        return Decimal(cell) / 1000
    with suppress(ValueError, OverflowError):
        date = datetime.fromisoformat(cell)
        return Decimal(f"{date.replace(tzinfo=date.tzinfo or UTC).timestamp():.3f}")
    raise unexpected(name, cell, "milliseconds since 1970, or a date such as 2024-01-31 16:08:23")
