"""What an attempt has used."""

from typing import NamedTuple


class Use(NamedTuple):
    """Of one attempt, so far. What has not been measured is None."""

    peak_ram: int | None = None  # without the cache that the kernel can reclaim
    cpu_seconds: float | None = None
    peak_scratch: int | None = None
    peak_vram: int | None = None  # of the fullest of its GPUs
    gpu_seconds: float | None = None  # for which its GPUs were busy, added up
    run_seconds: float | None = None  # since its command began, so without the image's pull
