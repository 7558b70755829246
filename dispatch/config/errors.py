"""What is wrong with a configuration, and where."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from pydantic_core import ErrorDetails

from dispatch.model.text import printable

# The path from a cluster's section down to one value: ("Dispatch", "ReservedPorts", "TCP", 0).
Key = tuple[str | int, ...]
Problems = Iterator[tuple[Key, str]]

MAX_SHOWN = 100


@dataclass(frozen=True, slots=True)
class Location:
    file: str
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


@dataclass(frozen=True, slots=True)
class Fault:
    """`problem` never quotes a value that could be a secret."""

    problem: str
    key: Key = ()
    location: Location | None = None

    def __str__(self) -> str:
        key = "".join(f"[{s}]" if isinstance(s, int) else f".{s:.100}" for s in self.key)
        text = ": ".join(str(part) for part in (self.location, key[1:], self.problem) if part)
        return printable(text)

    def as_warning(self) -> "Fault":
        return replace(self, problem=f"warning: {self.problem}")


@dataclass(frozen=True, slots=True)
class Locations:
    """Where each key was last written."""

    written: Mapping[Key, Location] = field(default_factory=dict)

    def fault(self, key: Key, problem: str) -> Fault:
        """A key that was never written is blamed on the nearest section that was."""
        outwards = (self.written.get(key[:length]) for length in range(len(key), -1, -1))
        return Fault(problem, key, next(filter(None, outwards), None))


class ConfigError(Exception):
    """Faults that a restart cannot fix, one to a line."""

    def __init__(self, *faults: Fault) -> None:
        self.faults = in_file_order(faults)
        lines = [str(fault) for fault in self.faults[:MAX_SHOWN]]
        if len(self.faults) > MAX_SHOWN:
            lines.append(f"and {len(self.faults) - MAX_SHOWN:,} more")
        super().__init__("\n".join(lines))


def in_file_order(faults: Iterable[Fault]) -> tuple[Fault, ...]:
    def position(fault: Fault) -> tuple[str, int]:
        return (fault.location.file, fault.location.line) if fault.location else ("", 0)

    return tuple(sorted(dict.fromkeys(faults), key=position))


# Pydantic's messages, reworded for people who write YAML or JSON and do not know Python's types.
_PROBLEMS = {
    "missing": "is required",
    **dict.fromkeys(["model_type", "dict_type"], "expected keys with values"),
    **dict.fromkeys(["tuple_type", "list_type"], "expected a list, such as [a, b]"),
    **dict.fromkeys(["string_type", "path_type"], "expected text"),
    **dict.fromkeys(
        ["int_type", "int_parsing", "int_parsing_size", "int_from_float"], "expected a whole number"
    ),
    **dict.fromkeys(["float_type", "float_parsing"], "expected a number, such as 0.25"),
    **dict.fromkeys(["bool_type", "bool_parsing"], "expected true or false"),
}
_PHRASES = {
    "Value error, ": "",
    "Input should be greater than or equal to": "expected at least",
    "Input should be less than or equal to": "expected at most",
    "Input should be greater than": "expected more than",
    "Input should be": "expected",
    "Invalid JSON": "not valid JSON",
}


def in_words(detail: ErrorDetails) -> tuple[Key, str]:
    """Where the fault is, and what."""
    words = _PROBLEMS.get(detail["type"], detail["msg"])
    for theirs, ours in _PHRASES.items():
        if words.startswith(theirs):
            words = ours + words.removeprefix(theirs)
    return tuple(step for step in detail["loc"] if step != "[key]"), words
