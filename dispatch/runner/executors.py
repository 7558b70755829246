"""A container with several commands, each in an image of its own: the executors of a TES task.

The supervisor runs them in order, with one claim, one scratch directory and one output. The spec's
`executors` each override the fields of the spec that differ between them.
"""

from __future__ import annotations

import time
from collections.abc import Sequence

from .record import Ending, Record
from .wire import Json

# The spec holds secrets, so it is not on disk, and a later supervisor cannot start what is left.
REST_FORGOTTEN = Ending("vm_lost", None, "its supervisor was killed among its executors")
_COMMAND_ENDED = ("exit", "signal", "out_of_memory")


def specs_of(spec: Json) -> list[Json]:
    """One for each executor."""
    return [
        {**spec, **executor, "environment": {**executor["environment"], **spec["environment"]}}
        for executor in spec["executors"]
    ]


def begun(runs: Sequence[Json], offset: int) -> list[Json]:
    """`runs` have the fields of a model.container.ExecutorRun, once they have ended."""
    return [*runs, {"offset": offset, "started_at": time.time()}]


def ended(runs: Sequence[Json], ending: Ending, offset: int) -> list[Json]:
    """The last of them is left out if it has no exit code, as when it never started."""
    if ending.exit_code is None:
        return list(runs[:-1])
    end = {"finished_at": time.time(), "exit_code": ending.exit_code, "end_offset": offset}
    return [*runs[:-1], {**runs[-1], **end}]


def last_is_running(known: Record) -> bool:
    runs = known.executors
    return len(runs) == len(known.ignore_errors) and "exit_code" not in runs[-1]


def outcome(ending: Ending, number: int, count: int, ignore_error: bool) -> Ending:
    """What the end of an executor means to its container. Exit code 0 lets the next one start."""
    if ending.cause in _COMMAND_ENDED and (ignore_error or not ending.exit_code):
        return Ending("exit", 0)
    if count > 1 and ending.cause in _COMMAND_ENDED:
        detail = ending.detail or f"exited with {ending.exit_code}"
        return ending._replace(detail=f"executor {number} of {count}: {detail}")
    return ending
