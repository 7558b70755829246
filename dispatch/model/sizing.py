"""From what a kind of container has used, the size that the next one needs."""

from collections.abc import Sequence
from itertools import accumulate
from math import ceil
from statistics import median
from typing import NamedTuple

from dispatch.model.resources import Request
from dispatch.model.text import counted
from dispatch.model.units import format_size
from dispatch.model.use import Use

MIN_SAMPLES = 3
MAX_SAMPLES = 100  # the latest are kept
# RAM is the largest peak times MARGIN + EARLY_MARGIN / samples. The first of a batch to finish
# tend to be its smallest, so a few samples are trusted less.
MARGIN = 1.2
EARLY_MARGIN = 2.0
RAM_STEPS = 8  # of the request. Coarse steps keep a kind's containers alike, and small ones safe.
MIN_RAM = 32 * 2**20
# One peak this many times the next is an outlier: running it twice costs less than sizing for it.
OUTLIER = 1.5
MIN_SAMPLES_FOR_OUTLIER = 5
WIDE = 3.0  # with a peak this many times the median, the past says too little of the next one
CPU_QUANTILE = 0.9  # of run time. Too few vCPUs only slow a container, so they have no margin.
CPU_STEP = 100  # millicores


class Profile(NamedTuple):
    """Containers that have this in common are expected to use about the same."""

    team: str
    kind: str
    millicores: int  # these two are what they ask for
    ram: int


class Sample(NamedTuple):
    """What one that succeeded needed."""

    ram: int
    millicores: int  # its mean
    seconds: float


class Size(NamedTuple):
    millicores: int
    ram: int
    reason: str = ""  # why it is not what was asked for, or why that was left alone

    def is_below(self, request: Request) -> bool:
        return self.millicores < request.millicores or self.ram < request.ram


def sample_of(profile: Profile, use: Use, failed_with: int = 0) -> Sample | None:
    """From an attempt that succeeded. `failed_with` is the RAM of a downsized one before it."""
    if use.peak_ram is None or use.cpu_seconds is None or use.run_seconds is None:
        return None
    # If its peak does not explain that failure, as a JVM's may not, only the request is safe.
    ram = profile.ram if failed_with and use.peak_ram <= failed_with else use.peak_ram
    # A brief command may have ended before its clock was started.
    millicores = round(1000 * use.cpu_seconds / use.run_seconds) if use.run_seconds else 0
    return Sample(ram, millicores, use.run_seconds)


def suggest(profile: Profile, samples: Sequence[Sample]) -> Size:
    """Never more than was asked for."""
    asked, runs = Size(profile.millicores, profile.ram), counted(len(samples), "run")
    if len(samples) < MIN_SAMPLES:
        return asked._replace(reason=f"too few have succeeded: it takes {MIN_SAMPLES}")
    peaks, step = sorted(it.ram for it in samples), profile.ram / RAM_STEPS
    if len(peaks) >= MIN_SAMPLES_FOR_OUTLIER and peaks[-1] > OUTLIER * peaks[-2]:
        peaks.pop()
    if peaks[-1] > WIDE * max(median(peaks), step):
        return asked._replace(reason="its use of RAM varies widely")
    needed = peaks[-1] * (MARGIN + EARLY_MARGIN / len(samples))
    ram = max(ceil(max(ceil(needed / step), 1) * step), MIN_RAM)
    busy = _usual_millicores(samples)
    millicores = max(ceil(busy / CPU_STEP), 1) * CPU_STEP
    used = f"{counted(round(busy / 1000, 2), 'vCPU')} and {format_size(peaks[-1])}"
    reason = f"its kind needed {used} in {runs}"
    return Size(min(millicores, profile.millicores), min(ram, profile.ram), reason)


def _usual_millicores(samples: Sequence[Sample]) -> int:
    ordered = sorted(samples, key=lambda it: it.millicores)
    elapsed = list(accumulate(it.seconds for it in ordered))
    enough = CPU_QUANTILE * elapsed[-1]
    return next(it.millicores for it, t in zip(ordered, elapsed, strict=True) if t >= enough)
