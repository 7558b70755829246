"""Times any scheduler from outside, by when its processes last wrote to a file."""

import shlex
import time
from collections.abc import Callable
from pathlib import Path
from random import Random
from statistics import median
from typing import NamedTuple

from benchmarks.live import wait_for

AT_A_TIME = 16
WARM_UP = 2 * AT_A_TIME
BATCH = {"containers": 48, "processes": 160}
BATCHES = 3
SINGLES = 21

Submit = Callable[[list[str], int], object]  # a command, and how many times to run it


class Figures(NamedTuple):
    per_second: float
    seconds_to_start: float


def measure(submit: Submit, is_idle: Callable[[], bool], directory: Path, image: str) -> Figures:
    """Medians. `directory` is one that the processes may write in."""
    marks, rng = directory / "marks", Random(0)

    def seconds_until_all_ran(count: int) -> float:
        wait_for(is_idle, "the earlier work to end", pause=0.2)
        time.sleep(rng.uniform(0.3, 0.8))  # so as not to fall in step with any of its timers
        marks.unlink(missing_ok=True)
        submitted = time.time()
        submit(["/bin/sh", "-c", f"echo >> {shlex.quote(str(marks))}"], count)
        wait_for(
            lambda: marks.exists() and marks.stat().st_size >= count,
            f"{count} processes to run",
            pause=0.1,
        )
        return marks.stat().st_mtime - submitted

    seconds_until_all_ran(WARM_UP)
    to_start = median(seconds_until_all_ran(1) for _ in range(SINGLES))
    batch = BATCH["containers" if image else "processes"]
    return Figures(batch / median(seconds_until_all_ran(batch) for _ in range(BATCHES)), to_start)
