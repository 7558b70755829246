"""Keeps Python's cycle collector from stalling the loop.

A full collection visits every object, which takes half a second with a long queue and a large pool.
So the objects that survive a slow collection are frozen, and later collections skip them. A frozen
object is still freed when its last reference goes, but not if it is part of a reference cycle. Only
if such garbage has piled up, so that the heap has grown by half with no more work to explain it,
is everything unfrozen and collected.
"""

import asyncio
import gc
import sys
import time
from collections.abc import Callable

SLOW = 0.01  # seconds of CPU
THRESHOLDS = (700, 5, 1)  # more frequent than the defaults, so that each collection is short
CHECK_INTERVAL = 3600.0
GROWTH = 1.5
OLDEST = 2


async def tend_heap(workload: Callable[[], int]) -> None:
    """`workload` counts the containers and instances that are being kept track of."""
    began = 0.0

    def freeze_if_slow(phase: str, info: dict[str, int]) -> None:
        nonlocal began
        if phase == "start":
            began = time.thread_time()
        elif info["generation"] == OLDEST and time.thread_time() - began > SLOW:
            gc.freeze()

    gc.freeze()  # imported modules are never garbage
    before = gc.get_threshold()
    gc.set_threshold(*THRESHOLDS)
    gc.callbacks.append(freeze_if_slow)
    try:
        await _collect_after_growth(workload)
    finally:
        gc.callbacks.remove(freeze_if_slow)
        gc.set_threshold(*before)
        gc.unfreeze()


async def _collect_after_growth(workload: Callable[[], int]) -> None:
    baseline, most_work = sys.getallocatedblocks(), workload()
    while True:
        await asyncio.sleep(CHECK_INTERVAL)
        if workload() > most_work:
            baseline, most_work = sys.getallocatedblocks(), workload()
        elif sys.getallocatedblocks() > GROWTH * baseline:
            gc.unfreeze()
            gc.collect()
            baseline, most_work = sys.getallocatedblocks(), workload()
