"""What is known of one attempt, kept as lines that are only ever added.

An append is atomic enough, since an unfinished line is ignored. Unlike a rename it lets the session
and the supervisor both write, and it still works on a full disk, in the block that the file has.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .files import append_line, read_json
from .wire import Json, encode


class Ending(NamedTuple):
    cause: str
    exit_code: int | None = None
    detail: str = ""


class Record(NamedTuple):
    """Times are the monotonic clock's, and mean something only during `boot`."""

    boot: str = ""  # empty if the record is corrupt
    accepted: float = 0.0
    claim: Json | None = None
    engine: str = ""
    time_limit: float | None = None
    stop_timeout: float = 0.0
    image_digest: str = ""
    launched: bool = False  # from here on, its command may have run
    started: float | None = None
    main: list[Any] | None = None  # the Identity of its first process
    ignore_errors: Sequence[bool] = ()  # one for each executor, if it has any
    executors: Sequence[Json] = ()  # the runs of those that have been launched
    transfer: Json | None = None  # the fields of a model.host.Transfer
    transferrer: list[Any] | None = None  # the Identity of the process that moves its files
    transferred: list[Any] | None = None  # the Ending of its latest transfer; empty for success
    ran: list[Any] | None = None  # the Ending of its command, before its outputs are stored
    cancelled: bool = False
    stopping: float | None = None  # when TERM was sent
    stuck: bool = False
    health_check: Json | None = None
    health: str = "starting"
    health_detail: str = ""
    status: int | None = None  # of its first process, if the session had to reap that
    use: Json | None = None  # set with its ending
    ending: list[Any] | None = None
    seconds: float | None = None  # set last, once its processes and scratch have gone

    @property
    def exited(self) -> bool:
        return self.seconds is not None and self.ending is not None


def load(directory: Path) -> Record:
    facts = read_json(directory / "record")
    return Record(**{name: facts[name] for name in Record._fields if name in facts})


def add(directory: Path, **facts: object) -> None:
    append_line(directory / "record", encode(facts))
