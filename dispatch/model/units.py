"""Sizes and durations in Arvados's syntax. Sizes are bytes and durations are seconds."""

import re
from fractions import Fraction

_NUMBER = r"\d{1,20}(?:\.\d{0,20})?|\.\d{1,20}"
_PREFIXES = "KMGTPE"
_SIZE = re.compile(
    rf"\+?((?:{_NUMBER})(?:e[-+]?\d\d?)?) *(?:([{_PREFIXES}])(i?))?B?", re.IGNORECASE | re.ASCII
)
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_SPAN = re.compile(rf"({_NUMBER})({'|'.join(_SECONDS)})", re.ASCII)
_DURATION = re.compile(rf"\+?(?:0|(?:{_SPAN.pattern}){{1,8}})", re.ASCII)


def parse_size(text: str) -> int:
    match = _SIZE.fullmatch(re.sub(r"(?<=\d)_(?=\d)", "", text.strip()))
    if not match:
        raise ValueError("expected a size such as 512MiB, 3.75GiB or 16GB")
    number, prefix, binary = match.groups()
    power = _PREFIXES.index(prefix.upper()) + 1 if prefix else 0
    size = int(Fraction(number) * (1024 if binary else 1000) ** power)
    if size >= 2**63:
        raise ValueError("expected a size below 8EiB")
    return size


def parse_duration(text: str) -> float:
    text = text.replace("\N{GREEK SMALL LETTER MU}", "\N{MICRO SIGN}")
    if not _DURATION.fullmatch(text.strip()):
        raise ValueError("expected a duration with its unit, such as 30s, 1h30m or 500ms")
    return sum((float(number) * _SECONDS[unit] for number, unit in _SPAN.findall(text)), 0.0)


def format_size(size: int) -> str:
    """Rounded for people: in decimal units if the size is a round number of them."""
    base, suffix = (1000, "B") if size % 10**6 == 0 and size % 2**20 else (1024, "iB")
    for power in range(len(_PREFIXES), 0, -1):
        if abs(size) >= base**power:
            return f"{round(size / base**power, 2):g}{_PREFIXES[power - 1]}{suffix}"
    return f"{size}B"


def format_duration(seconds: float) -> str:
    """Rounded for people, to two units."""
    if round(seconds) < 60:
        return f"{seconds:.2g}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = [(hours, "h"), (minutes, "m")] if hours else [(minutes, "m"), (rest, "s")]
    return "".join(f"{count}{unit}" for count, unit in parts if count)
