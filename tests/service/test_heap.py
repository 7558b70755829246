import asyncio
import gc
import weakref

from dispatch.service import heap
from dispatch.sim.loop import run_virtually


class Cycle:
    def __init__(self):
        self.itself = self


def test_frozen_garbage_is_passed_over_until_the_heap_has_grown(monkeypatch):
    monkeypatch.setattr(heap, "SLOW", -1)
    monkeypatch.setattr(heap.sys, "getallocatedblocks", lambda: blocks)
    blocks = 1000

    async def story():
        nonlocal blocks
        tending = asyncio.create_task(heap.tend_heap())
        await asyncio.sleep(1)
        cycle = Cycle()
        survivor = weakref.ref(cycle)
        gc.collect()
        del cycle
        newcomer = weakref.ref(Cycle())
        await asyncio.sleep(heap.CHECK_INTERVAL)
        gc.collect()
        assert survivor() and not newcomer()

        blocks *= 2
        await asyncio.sleep(heap.CHECK_INTERVAL)
        assert not survivor()

        tending.cancel()
        await asyncio.wait([tending])
        gc.collect()
        assert gc.get_freeze_count() == 0

    run_virtually(story())
